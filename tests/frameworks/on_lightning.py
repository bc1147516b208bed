"""TruestepPrecision, and Step under manual optimization."""

import math
import os
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.precision import MixedPrecision
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from harness.device import DEVICE, ON_GPU, on_cpu
from harness.faults import Fault
from harness.model import Block, Net, loss_of, make_batch, summed_loss
from harness.oracle import Oracle, sgd, whole_weights
from truestep import Layout, Step, StepError
from truestep.integrations.lightning import TruestepPrecision

BATCHES = [on_cpu(make_batch(8, seed)) for seed in range(3)]
TOLERANCES = {"32-true": 2e-5, "bf16-mixed": 4e-2, "16-mixed": 5e-3}
CLIP = 0.1


class FsdpOnCpu(FSDPStrategy):
    """Lightning allows FSDPStrategy itself on GPUs only, and names the device by its index."""

    def _setup_model(self, model):
        options = {"mixed_precision": self.mixed_precision_config, "device_id": torch.device("cpu"), **self.kwargs}
        return FullyShardedDataParallel(model, **options)


STRATEGIES = {
    "ddp": lambda: "ddp",
    "fsdp1": lambda: (FSDPStrategy if ON_GPU else FsdpOnCpu)(auto_wrap_policy={Block}),
    "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
    "by hand": lambda: ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2),
    "tp": lambda: ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2),
}


class Automatic(lightning.LightningModule):
    def __init__(self, layout, optimizer=sgd):
        super().__init__()
        self.net, self.layout, self.make_optimizer = Net(), layout, optimizer
        self.norms, self.seen, self.dtypes = [], [], set()
        self.net.head.register_forward_hook(lambda module, inputs, output: self.dtypes.add(output.dtype))

    def configure_model(self):
        for block in self.net.blocks.values():
            if self.layout == "tp":  # The other weights stay plain tensors, which torch's clip refuses to mix in.
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(block, self.device_mesh["tensor_parallel"], plan)
            if self.layout == "fsdp2":
                fully_shard(block, mesh=self.device_mesh["data_parallel"])
        if self.layout == "fsdp2":
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())

    def share(self, batch, cut=4):
        rows = slice(None) if self.layout == "tp" else slice(cut, None) if self.global_rank else slice(cut)
        return {name: values[rows] for name, values in batch.items()}

    def loss(self, batch):
        """Weighted so that Lightning's mean over the ranks is the mean over the tokens."""
        share, ranks = self.share(batch), 1 if self.layout == "tp" else 2
        return summed_loss(self.net(share["tokens"]), share["labels"]) * ranks / (batch["labels"] != -100).sum()

    def training_step(self, batch):
        return self.loss(batch)

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(self.net.head.weight.grad is not None)

    def on_train_batch_end(self, *_):
        self.norms.append(float(self.trainer.callback_metrics.get("grad_norm", -1)))

    def on_train_end(self):
        with FullyShardedDataParallel.summon_full_params(self.trainer.model, writeback=False):
            weights = whole_weights(self.net)
        self.weights = {name.replace("_fsdp_wrapped_module.", ""): weight for name, weight in weights.items()}


class Manual(Automatic):
    def __init__(self, layout):
        super().__init__(layout)
        self.automatic_optimization, self.reports = False, []

    def on_train_start(self):
        self.step = Step(self.trainer.model, self.optimizers(), clip=CLIP)

    def training_step(self, batch):
        report = self.step(lambda part: loss_of(self.net(part["tokens"]), part), self.share(batch, cut=5))
        self.log_dict(report.as_dict())
        self.reports.append(report)


def plugin(precision="32-true", scale=256.0, **options):
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=scale, growth_interval=2) if precision == "16-mixed" else None
    return TruestepPrecision(precision, scaler=scaler, **options)


def fit(module, plugins=None, checkpoint=None, batches=BATCHES, loader=None, strategy=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 1, "enable_checkpointing": False, "use_distributed_sampler": False, **quiet, **options}
    strategy = strategy or STRATEGIES[module.layout]()
    devices = int(os.environ["LOCAL_WORLD_SIZE"])
    options |= {"accelerator": DEVICE.type, "devices": devices, "num_nodes": 2 // devices}
    trainer = lightning.Trainer(strategy=strategy, plugins=plugins, **options)
    trainer.fit(module, loader or DataLoader(batches, batch_size=None), ckpt_path=checkpoint)
    return trainer


def clips_and_skips(layout):
    for precision, tolerance in TOLERANCES.items():
        module, oracle = Automatic(layout), Oracle(Net(), clip=CLIP)

        def spoil(*_, module=module):  # After the reduction, so that no other rank holds the NaN.
            if module.global_step == 1 and module.global_rank == 1:
                grad = next(p.grad for p in module.net.blocks.parameters() if p.grad is not None and p.grad.numel())
                getattr(grad, "_local_tensor", grad).fill_(math.nan)

        module.on_after_backward = spoil
        trainer = fit(module, plugin(precision), gradient_clip_val=CLIP)
        norms = [oracle.step(batch)[1] for batch in BATCHES[::2]]
        assert min(norms) > CLIP
        oracle.assert_same_change(module.weights, tolerance)
        assert module.norms == pytest.approx([norms[0], math.nan, norms[1]], rel=tolerance, nan_ok=True)
        assert module.dtypes == {{"32": torch.float32, "bf": torch.bfloat16, "16": torch.float16}[precision[:2]]}
        assert len(module.seen) == 3
        assert precision != "16-mixed" or trainer.scaler.get_scale() == 128


def case_plugin_under_ddp():
    clips_and_skips("ddp")


def case_plugin_under_fsdp1():
    clips_and_skips("fsdp1")


def case_plugin_under_fsdp2():
    clips_and_skips("fsdp2")


def case_plugin_under_tensor_parallel():
    clips_and_skips("tp")


def case_plugin_logs_the_norm_without_clipping_and_over_accumulated_batches():
    module, oracle = Automatic("ddp"), Oracle(Net())
    fit(module, plugin("16-mixed"), batches=BATCHES[:1] * 2, accumulate_grad_batches=2)
    assert module.norms[-1] == pytest.approx(oracle.step(BATCHES[0])[1], rel=5e-3)
    oracle.assert_same_change(module.weights, 5e-3)


def case_plugin_clips_a_fused_optimizer_in_fp16():
    module = Automatic("ddp", lambda params: torch.optim.SGD(params, lr=0.5, fused=True))
    oracle = Oracle(Net(), lambda params: torch.optim.SGD(params, lr=0.5), CLIP)
    fit(module, plugin("16-mixed"), gradient_clip_val=CLIP)
    for batch in BATCHES:
        oracle.step(batch)
    oracle.assert_same_change(module.weights, 5e-3)


def case_plugin_clips_by_value_and_still_sees_an_infinity():
    module, oracle = Automatic("tp"), Oracle(Net())
    module.on_after_backward = lambda: module.global_step == 1 and module.net.head.weight.grad.fill_(math.inf)
    oracle.optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_value_(oracle.model.parameters(), 0.01))
    fit(module, plugin(), gradient_clip_val=0.01, gradient_clip_algorithm="value")
    for batch in BATCHES[::2]:
        oracle.step(batch)
    oracle.assert_same_change(module.weights)


def case_plugin_with_two_optimizers_stepped_by_hand():
    class Two(Automatic):
        def configure_optimizers(self):
            *others, head = self.parameters()
            return sgd(others), sgd([head])

        def training_step(self, batch):
            self.manual_backward(self.loss(batch))
            for optimizer in self.optimizers():
                self.clip_gradients(optimizer, 1e3, "norm")  # This would bite on scaled gradients.
                optimizer.step()
                optimizer.zero_grad()

    module, oracle = Two("ddp"), Oracle(Net())
    module.automatic_optimization = False
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024.0, growth_interval=3)  # It grows between two optimizers.
    trainer = fit(module, TruestepPrecision("16-mixed", scaler=scaler))
    norm = [oracle.step(batch)[1] for batch in BATCHES][-1]
    oracle.assert_same_change(module.weights, 5e-3)
    assert math.hypot(*(trainer.callback_metrics[f"grad_norm/{i}"] for i in (0, 1))) == pytest.approx(norm, rel=5e-3)


def case_plugin_clips_between_accumulated_backwards():
    class ByHand(Automatic):
        def training_step(self, batch):
            for _ in range(2):
                self.manual_backward(self.loss(batch) / 2)
                self.clip_gradients(self.optimizers(), 1e3, "norm")
            self.optimizers().step()

    class InAHook(Automatic):
        def on_after_backward(self):
            self.clip_gradients(self.optimizers(), 1e3, "norm")

    oracle, by_hand = Oracle(Net()), ByHand("ddp")
    oracle.step(BATCHES[0])
    by_hand.automatic_optimization = False
    for module, length in ((by_hand, 1), (InAHook("fsdp1"), 2), (InAHook("fsdp2"), 2)):
        fit(module, plugin("16-mixed"), batches=BATCHES[:1] * length, accumulate_grad_batches=length)
        oracle.assert_same_change(module.weights, 5e-3)
    module = InAHook("by hand")
    partial = plugin(layout=lambda model: Layout(model, partial={"*": dist.group.WORLD}))
    with pytest.raises(RuntimeError, match="Clip after the last backward"):
        fit(module, partial, accumulate_grad_batches=2)


def case_plugin_trains_layers_that_come_later():
    def extend(net, optimizer):
        net.blocks["4"] = Net().blocks["0"].to(net.head.weight.dtype)
        optimizer.add_param_group({"params": [*net.blocks["4"].parameters(), *net.embed.requires_grad_().parameters()]})

    for layout in ("ddp", "fsdp2"):
        module = Automatic(layout, lambda params: sgd(each for each in params if each.requires_grad))
        module.net.embed.requires_grad_(False)
        oracle = Oracle(module.net, clip=CLIP)
        module.on_train_batch_start = lambda _, at, m=module: extend(m.net, m.optimizers()) if at == 1 else None
        fit(module, plugin(), gradient_clip_val=CLIP)
        oracle.step(BATCHES[0])
        extend(oracle.model, oracle.optimizer)
        oracle.start |= {
            f"blocks.4.{name}": p.detach().clone() for name, p in oracle.model.blocks["4"].named_parameters()
        }
        for batch in BATCHES[1:]:
            oracle.step(batch)
        oracle.assert_same_change(module.weights)


def case_plugin_trains_a_layer_outside_the_module():
    module, oracle = Automatic("ddp"), Oracle(Net(), clip=CLIP)
    head, module.net.head = module.net.head, None
    module.net.register_forward_hook(lambda net, inputs, output: head(output))
    module.on_before_optimizer_step = lambda _: None
    module.on_train_start = lambda: module.optimizers().add_param_group({"params": head.parameters()})
    fit(module, plugin(), gradient_clip_val=CLIP)
    for batch in BATCHES:
        oracle.step(batch)
    oracle.assert_same_change(module.weights | {"head.weight": head.weight})


def case_a_compiled_module_calls_a_step():
    class Compiled(Manual):
        def __init__(self):
            super().__init__("ddp")
            self.net.blocks.clear()
            self.net.head._forward_hooks.clear()

        def training_step(self, batch):
            self.reports.append(self.step(lambda part: loss_of(self.net(part["tokens"]), part), self.share(batch)))

    traced = []

    def backend(graph, _):
        traced.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph

    module = Compiled()
    oracle = Oracle(module.net, clip=CLIP)
    fit(torch.compile(module, backend=backend))
    for report, batch in zip(module.reports, BATCHES, strict=True):
        oracle.follow(report, batch)
    oracle.assert_same_change(module.weights)
    assert any("x = x if part is None else part(x)" in trace for trace in traced)
    assert not any("truestep/_step" in trace or "truestep/_norm" in trace for trace in traced)


def case_plugin_sums_what_its_layout_declares_partial():
    module, oracle = Automatic("by hand"), Oracle(Net(), clip=CLIP)
    module.training_step = lambda batch: module.loss(batch) / 2
    fit(
        module,
        plugin("16-mixed", layout=lambda model: Layout(model, partial={"*": dist.group.WORLD})),
        gradient_clip_val=CLIP,
    )
    assert module.norms == pytest.approx([oracle.step(batch)[1] for batch in BATCHES], rel=5e-3)
    oracle.assert_same_change(module.weights, 5e-3)


def case_plugin_with_16_bit_weights():
    for precision, dtype in (("bf16-true", torch.bfloat16), ("16-true", torch.float16)):
        module, oracle = Automatic("ddp"), Oracle(Net().to(dtype), clip=CLIP)
        fit(module, plugin(precision), batches=BATCHES[:1], gradient_clip_val=CLIP)
        assert module.norms == pytest.approx([oracle.step(BATCHES[0])[1]], rel=2e-2)
        assert {weight.dtype for weight in module.weights.values()} == {dtype}


def case_an_untested_version_is_named():
    with mock.patch("lightning.__version__", "9.0.1"), pytest.warns(UserWarning, match="lightning .* not 9.0.1"):
        plugin()


def case_plugin_gives_up_after_endless_skips():
    module = Automatic("ddp")
    Fault(module.net.head, "backward", lambda _: dist.get_rank() == 1, error=None)
    with pytest.raises(StepError, match="2 steps in a row"):
        fit(module, plugin(max_skips=1))


def case_step_under_manual_optimization():
    settings = [(layout, "32-true", None) for layout in ("ddp", "fsdp2", "tp")]
    settings += [("fsdp2", "bf16-mixed", plugin("bf16-mixed")), ("tp", "16-mixed", plugin("16-mixed"))]
    settings += [("ddp", "16-mixed", MixedPrecision("16-mixed", DEVICE.type, plugin("16-mixed").scaler))]
    for layout, precision, plugins in settings:
        module, oracle = Manual(layout), Oracle(Net(), clip=CLIP)
        Fault(module.net.blocks["1"], "backward", lambda rows: rows > 2 and dist.get_rank() == 1)
        trainer = fit(module, plugins, max_epochs=5, max_steps=3)
        for report, batch in zip(module.reports, BATCHES, strict=True):
            oracle.follow(report, batch, TOLERANCES[precision])
        oracle.assert_same_change(module.weights, TOLERANCES[precision])
        assert module.reports[0].retries
        assert module.reports[-1].loss_scale == (512 if precision == "16-mixed" else 1)
        assert (trainer.global_step, module.seen) == (3, [True] * 3)


def case_checkpoints_are_written_and_hold_the_loss_scale():
    for kind, options in ((Automatic, {"gradient_clip_val": CLIP}), (Manual, {})):
        saver = ModelCheckpoint(kind.__name__, "{step}", every_n_train_steps=3, save_top_k=-1)
        whole, resumed = kind("ddp"), kind("ddp")
        fit(whole, plugin("16-mixed"), max_epochs=2, callbacks=saver, enable_checkpointing=True, **options)
        trainer = fit(resumed, plugin("16-mixed", 1.0), Path(kind.__name__, "step=3.ckpt"), max_epochs=2, **options)
        assert trainer.scaler.get_scale() == 2048
        assert all(torch.equal(weight, resumed.weights[name]) for name, weight in whole.weights.items())


def case_what_would_be_wrong_is_refused():
    module = Manual("ddp")
    module.automatic_optimization = True
    with pytest.raises(ValueError, match="automatic_optimization = False"):
        fit(module)
    with pytest.raises(ValueError, match="ModelParallelStrategy with fully_shard"):
        fit(Manual("fsdp1"))
    with pytest.raises(TypeError, match="LBFGS"):
        fit(Automatic("ddp", torch.optim.LBFGS), plugin())
    with pytest.raises(ValueError, match="Only '16-mixed'"):
        TruestepPrecision(scaler=torch.amp.GradScaler(DEVICE.type))
