"""Masters through torch.distributed.checkpoint."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from precision_cases import BF16, FP32, Dot, exact_weights, summed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from harness.layouts import mesh_of
from harness.ranks import run
from truestep import Step
from truestep.policies import LossScale

OPTIMIZERS = {"AdamW": torch.optim.AdamW, "Adagrad": torch.optim.Adagrad, "SGD": torch.optim.SGD}


class Training:
    def __init__(self, kind, optimizer, start=1.0):
        self.net = self.model = Dot(7, BF16, start)
        if kind == "fsdp":
            fully_shard(self.net, mesh=mesh_of(a=dist.get_world_size()))
        elif kind == "ddp":
            self.model = DistributedDataParallel(self.net)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters(), lr=1e-3)
        self.step = Step(self.model, self.optimizer, grad_dtype=FP32, loss_scale=LossScale(4, interval=3))

    def take(self, *indices):
        for index in indices:
            # Sums of these are exact, so the gradient is the same on any number of ranks that is a power of two.
            rows = torch.randint(-999, 999, (4, 7), generator=torch.Generator().manual_seed(index)) / 64
            report = self.step(summed(self.model), rows.chunk(dist.get_world_size())[dist.get_rank()])
        return exact_weights(self.step, self.net)["weight"].tolist(), report.loss_scale

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load(self, state):
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def save(folder):
    ends = {}
    for name in OPTIMIZERS:
        training = Training("fsdp", name)
        training.take(0, 1)
        dcp.save(training.state(), checkpoint_id=folder / name)
        ends[name] = training.take(2, 3)
    return ends


def resume(folder, kind):
    ends = {}
    for name in OPTIMIZERS:
        training = Training(kind, name, start=5.0)
        state = training.state()
        dcp.load(state, checkpoint_id=folder / name)
        training.load(state)
        ends[name] = training.take(2, 3)

        # The masters come first, and then torch steps a fresh optimizer that still has the old weights.
        loaded = Training(kind, name, start=5.0).state()
        dcp.load(loaded, checkpoint_id=folder / name)
        training = Training(kind, name, start=5.0)
        training.step.load_state_dict(loaded["step"].state_dict())
        training.load(loaded)
        assert training.take(2, 3) == ends[name]
    return ends


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    return folder, run(2, save, folder)[0]


@pytest.mark.parametrize(("ranks", "kind"), [(4, "fsdp"), (2, "ddp"), (1, "alone")])
def test_a_run_on_two_ranks_resumes_bit_for_bit(saved, ranks, kind):
    folder, ends = saved
    assert run(ranks, resume, folder, kind) == [ends] * ranks
