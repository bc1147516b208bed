"""Resuming through Accelerate's and Lightning's own save and load, with the Step built before it or after."""

import itertools
import json
import shutil
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from framework_setup import accelerate_as_on_gpus
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from on_lightning import BATCHES, Automatic, fit
from safetensors import safe_open
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from harness.model import Net, loss_of, make_batch
from harness.oracle import whole_weights
from truestep import Step, policies

FILE = "truestep_steps.safetensors"
# Written by the first release that had it, and never to be written again.
FIXTURE = Path(__file__).parents[1] / "released" / "accelerate" / FILE


def adamw(params):
    return torch.optim.AdamW(params, lr=0.003)


def step_of(model, optimizer, **options):
    return Step(model, optimizer, **{"clip": policies.AutoClip(50), "grad_dtype": torch.float32, **options})


def outcome(step, net):
    state = step.state_dict()
    masters = {name: getattr(each, "full_tensor", each.clone)() for name, each in state.pop("masters").items()}
    assert masters
    return state, masters, whole_weights(net)


def assert_same(found, wanted):
    assert found[0] == wanted[0]
    torch.testing.assert_close(found[1:], wanted[1:], rtol=0, atol=0)


class Accelerated:
    def __init__(self, sharding=None):
        plugin = sharding and FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type=sharding, cpu_ram_efficient_loading=False
        )
        self.accelerator, self.net = Accelerator(fsdp_plugin=plugin), Net().bfloat16()
        self.model, self.optimizer = self.accelerator.prepare(self.net, adamw(self.net.parameters()))

    def build(self, registered=False, **options):
        self.step = step_of(self.model, self.optimizer, **options)
        if registered:
            self.accelerator.register_for_checkpointing(self.step)
        return self

    def take(self, *seeds):
        for seed in seeds:
            self.step(lambda rows: loss_of(self.model(rows["tokens"]), rows), make_batch(3, 2 * seed + dist.get_rank()))
        return self

    def save(self, folder, *, alone=False):
        if not alone or self.accelerator.is_main_process:
            self.accelerator.save_state(folder)
        dist.barrier()

    def load(self, folder):
        self.accelerator.load_state(folder)
        return self

    def outcome(self):
        return outcome(self.step, self.net)


def case_accelerate():
    for sharding, registered in [(None, 0), ("FULL_STATE_DICT", 0), ("SHARDED_STATE_DICT", 0), ("FULL_STATE_DICT", 1)]:
        with accelerate_as_on_gpus():
            unbroken, folder = Accelerated(sharding).build(registered).take(0, 1), f"{sharding}{registered}"
            unbroken.save(folder, alone=sharding is None)
            wanted = unbroken.take(2).outcome()
            assert Path(folder, FILE).exists() != registered
            assert_same(Accelerated(sharding).build(registered).load(folder).take(2).outcome(), wanted)
            assert_same(unbroken.load(folder).take(2).outcome(), wanted)
            if not registered:
                assert_same(Accelerated(sharding).load(folder).build().take(2).outcome(), wanted)


def case_accelerate_with_other_steps_and_files():
    first = Accelerated().build().take(0, 1)
    first.step.close()
    first.save("saved")
    other = Accelerated().load("saved").build(skip=policies.Spikes(), clip=1.0)
    torch.testing.assert_close(other.outcome()[1:], first.outcome()[1:], rtol=0, atol=0)
    narrow = Accelerated().build(grad_dtype=None).load("saved").take(2)
    assert narrow.step.state_dict()["counters"]["steps"] == 3

    dist.barrier()
    Accelerated().save("saved")  # The stock checkpoint does not inherit the file.
    assert Accelerated().build().load("saved").take(0).outcome()[0]["counters"]["steps"] == 1

    own = shutil.copytree("saved", f"rank{dist.get_rank()}")
    shutil.copy(FIXTURE, own)
    state, masters, _ = Accelerated().build().load(own).outcome()
    assert (state["counters"]["steps"], len(json.loads(state["policies"])["clip"][1]["norms"])) == (2, 2)
    with safe_open(FIXTURE, "pt") as saved:
        assert all(torch.equal(master.cpu(), saved.get_tensor(f"0/{name}")) for name, master in masters.items())
    Path(own, FILE).write_bytes(FIXTURE.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{FILE} is damaged"):
        Accelerated().load(own)


def case_torchs_own_checkpoint_is_loaded_before_the_step_is_built():
    def start(wrap):
        model = wrap(net := Net().bfloat16())
        return net, model, adamw(model.parameters())

    def take(step, model, *seeds):
        for seed in seeds:
            step(lambda rows: loss_of(model(rows["tokens"]), rows), make_batch(3, 2 * seed + dist.get_rank()))

    for folder, wrap in (("sharded", fully_shard), ("copied", torch.nn.parallel.DistributedDataParallel)):
        net, model, optimizer = start(wrap)
        take(step := step_of(model, optimizer), model, 0, 1)
        dcp.save({"own": list(get_state_dict(model, optimizer)), "step": step}, checkpoint_id=folder)
        take(step, model, 2)
        wanted = outcome(step, net)

        net, model, optimizer = start(wrap)
        dcp.load(state := {"own": list(get_state_dict(model, optimizer))}, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["own"][0], optim_state_dict=state["own"][1])
        assert all(each["exp_avg"].dtype == torch.bfloat16 for each in optimizer.state.values())
        dcp.load({"step": (step := step_of(model, optimizer))}, checkpoint_id=folder)
        take(step, model, 2)
        assert_same(outcome(step, net), wanted)


class Resumed(Automatic):
    def __init__(self, layout, optimizer, built_in):
        super().__init__(layout, optimizer)
        self.net.bfloat16()
        self.automatic_optimization = False
        setattr(self, built_in, self.build)

    def build(self):
        self.step = step_of(self.trainer.model, self.optimizers())

    def training_step(self, batch):
        self.step(lambda rows: loss_of(self.net(rows["tokens"]), rows), self.share(batch))

    def on_train_end(self):
        self.outcome = outcome(self.step, self.net)


def case_lightning():
    def in_parts(params):
        return ZeroRedundancyOptimizer(params, torch.optim.SGD, lr=0.01)

    def sharded(distributed):
        return {"strategy": ModelParallelStrategy(2, 1, save_distributed_checkpoint=distributed)}

    settings = [("ddp", adamw, dict), ("ddp", in_parts, dict)]
    settings += [("fsdp2", adamw, lambda: sharded(True)), ("fsdp2", adamw, lambda: sharded(False))]
    hooks = itertools.cycle([("on_train_start", "on_fit_start"), ("on_train_start",)])
    for at, ((layout, optimizer, strategy), built_in) in enumerate(zip(settings, hooks, strict=False)):
        saver = ModelCheckpoint(str(at), "{step}", every_n_train_steps=2, save_top_k=-1)
        unbroken, options = Resumed(layout, optimizer, "on_train_start"), {"batches": BATCHES[:2], "max_epochs": 2}
        fit(unbroken, callbacks=saver, enable_checkpointing=True, **options, **strategy())
        for hook in built_in:
            resumed = Resumed(layout, optimizer, hook)
            fit(resumed, checkpoint=Path(str(at), "step=2.ckpt"), **options, **strategy())
            assert_same(resumed.outcome, unbroken.outcome)

    checkpoint = torch.load("0/step=2.ckpt", weights_only=True)
    assert checkpoint.pop("truestep_steps")["version"] == 1
    torch.save(checkpoint, stock := f"stock{dist.get_rank()}.ckpt")
    resumed = Resumed("ddp", adamw, "on_train_start")
    assert isinstance(fit(resumed, checkpoint=stock, batches=BATCHES[:2], max_epochs=2), lightning.Trainer)
    assert resumed.outcome[0]["counters"]["steps"] == 2
