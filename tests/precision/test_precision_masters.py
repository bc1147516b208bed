"""Master weights: any optimizer steps on them as it would on an fp32 model."""

import copy
import itertools
import logging
from functools import partial

import pytest
import torch
import torch.distributed as dist
from precision_cases import BF16, FP16, FP32, Dot, WideBackward, descent, exact_weights, if_supported, summed
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

from harness.device import DEVICE
from harness.ranks import run
from truestep import Step, StepError, Sum

OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=1e-3, momentum=0.9, weight_decay=0.1),
    "AdamW": optim.AdamW,
    "Adam": partial(optim.Adam, amsgrad=True),
    "Adagrad": optim.Adagrad,
    **{name: getattr(optim, name) for name in ("Adadelta", "Adafactor", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")},
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True),
}
OPTIMIZERS |= {f"{name} foreach": partial(make, foreach=True) for name, make in OPTIMIZERS.items()}
OPTIMIZERS |= {f"{name} fused": partial(OPTIMIZERS[name], fused=True) for name in ("SGD", "AdamW", "Adam", "Adagrad")}
OPTIMIZERS["Muon"] = optim.Muon


class Pair(nn.Module):
    """Its gradients do not depend on the weights, so they are the same in every dtype."""

    def __init__(self, dtype):
        super().__init__()
        values = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0)).to(BF16).to(DEVICE, dtype)
        self.a, self.b = nn.Parameter(values[0].clone()), nn.Parameter(values[1].clone())

    def forward(self, rows):
        return WideBackward.apply(self.a, rows) + WideBackward.apply(self.b, -2 * rows)


def rows_at(index):
    return torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(index))


class Run:
    def __init__(self, dtype, make, **options):
        self.model = Pair(dtype)
        self.optimizer = if_supported(make(self.model.parameters()))
        self.step = Step(self.model, self.optimizer, grad_dtype=FP32, **options)

    def take(self, *indices):
        for index in indices:
            assert self.step(summed(self.model), rows_at(index)).applied
        return self

    def weights(self):
        return {name: weight.tolist() for name, weight in exact_weights(self.step, self.model).items()}

    def parts(self):
        return {"model": self.model, "optimizer": self.optimizer, "step": self.step}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_masters_move_as_fp32_weights_do_and_resume_bit_for_bit(name, tmp_path):
    wanted = Run(FP32, OPTIMIZERS[name], clip=1.0).take(0, 1, 2, 3).weights()
    first = Run(BF16, OPTIMIZERS[name], clip=1.0).take(0, 1)
    held = first.optimizer.param_groups[0]["params"]
    assert [id(param) for param in held] == [id(param) for param in first.model.parameters()]
    assert {id(param) for param in first.optimizer.state} == {id(param) for param in held}
    torch.save({key: part.state_dict() for key, part in first.parts().items()}, tmp_path / "saved")
    assert first.take(2, 3).weights() == wanted
    for order in itertools.permutations(first.parts()) if name == "AdamW" else [first.parts()]:
        saved, resumed = torch.load(tmp_path / "saved", weights_only=True), Run(BF16, OPTIMIZERS[name], clip=1.0)
        for key in order:
            resumed.parts()[key].load_state_dict(saved[key])
        assert resumed.take(2, 3).weights() == wanted


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_small_updates_add_up(dtype):
    model = Dot(1, dtype, start=1.0)
    step = Step(model, descent(model), grad_dtype=FP32)
    for _ in range(32):
        step(summed(model), torch.full((1, 1), 2.0**-13))
    assert model.weight.item() == 1 - 2.0**-8


def test_schedulers_groups_and_groups_added_later():
    def train(dtype):
        trial = Run(dtype, lambda params: optim.AdamW([next(params)], lr=0.01))
        trial.take(0).optimizer.add_param_group({"params": [trial.model.b], "lr": 0.1, "weight_decay": 0.5})
        # The rate starts at 0, as in a warm-up.
        scheduler = optim.lr_scheduler.LambdaLR(trial.optimizer, [lambda index: index / 3, lambda index: 0.5**index])
        for index in range(1, 4):
            trial.take(index)
            scheduler.step()
        return trial.weights()

    assert train(BF16) == train(FP32)


def test_a_group_added_later_resumes():
    def build():
        trial = Run(BF16, lambda params: optim.AdamW([next(params)]))
        trial.optimizer.add_param_group({"params": [trial.model.b]})
        return trial

    first, resumed = build().take(0), build()
    assert resumed.step.state_dict()["masters"].keys() == {"a", "b"}
    for key, part in first.parts().items():
        resumed.parts()[key].load_state_dict(copy.deepcopy(part.state_dict()))
    assert resumed.take(1).weights() == first.take(1).weights()


def test_a_weight_that_is_unfrozen_gets_a_master():
    def train(dtype):
        trial = Run(dtype, optim.AdamW)
        trial.model.b.requires_grad_(False)
        trial.take(0).model.b.requires_grad_(True)
        return trial.take(1, 2).weights()

    assert train(BF16) == train(FP32)


def test_masters_follow_weights_that_were_changed_and_keep_the_rest():
    model = Dot(2, BF16, start=1.0)
    step, rows = Step(model, descent(model), grad_dtype=FP32), torch.full((1, 2), 2.0**-12)
    step(summed(model), rows)
    model.weight.data[0] = 2
    step(summed(model), rows)
    assert exact_weights(step, model)["weight"].tolist() == [2 - 2.0**-12, 1 - 2.0**-11]


def test_masters_follow_a_change_of_memory_format():
    def train(dtype):
        trial = Run(dtype, partial(optim.SGD, lr=1e-3, fused=True)).take(0)
        trial.model.a.data = trial.model.a.data.T.contiguous().T
        return trial.take(1).weights()

    assert train(BF16) == train(FP32)


def test_steps_that_share_an_optimizer_share_its_masters():
    def train(dtype):
        trial = Run(dtype, optim.AdamW)
        steps = [trial.step, Step(trial.model, trial.optimizer, grad_dtype=FP32)]
        for index in range(4):
            steps[index % 2](summed(trial.model), rows_at(index))
        steps[0].close()
        trial.step = steps[1]
        return trial.take(4).weights()

    assert train(BF16) == train(FP32)


def test_a_later_step_without_masters_takes_the_state_back():
    trial = Run(BF16, optim.AdamW).take(0)
    trial.step.close()
    assert Step(trial.model, trial.optimizer)(summed(trial.model), rows_at(1)).applied
    assert trial.optimizer.state[trial.model.a]["exp_avg"].dtype == BF16


def test_other_hooks_see_the_model_s_parameters_up_to_date():
    model, seen = Dot(1, BF16), []
    optimizer = descent(model)
    optimizer.register_step_post_hook(lambda *_: seen.append(model.weight.item()))
    step = Step(model, optimizer, grad_dtype=FP32)
    optimizer.register_step_pre_hook(lambda *_: seen.append(optimizer.param_groups[0]["params"][0] is model.weight))
    step(summed(model), torch.ones(1, 1))
    assert seen == [True, -1]


def test_the_optimizer_gets_its_parameters_back_when_its_step_raises():
    class Broken(optim.SGD):
        def step(self):
            raise ArithmeticError

    model = Dot(1, BF16)
    optimizer = Broken(model.parameters())
    with pytest.raises((ArithmeticError, StepError)):
        Step(model, optimizer, grad_dtype=FP32)(summed(model), torch.ones(1, 1))
    assert optimizer.param_groups[0]["params"][0] is model.weight


@pytest.mark.parametrize("rounded", [False, True])
def test_state_that_was_loaded_before_the_step_was_built(rounded, caplog):
    saved, model = Run(BF16, optim.AdamW).take(0).optimizer.state_dict(), Pair(BF16)
    optimizer = optim.AdamW(model.parameters())
    optimizer.load_state_dict(saved)
    if rounded:  # As torch.distributed.checkpoint hands it over.
        narrow, optimizer = optimizer.state_dict(), optim.AdamW(model.parameters())
        optimizer.load_state_dict(narrow)
    with caplog.at_level(logging.WARNING, "truestep"):
        Run(BF16, optim.Adagrad)
        assert not caplog.text
        Step(model, optimizer, grad_dtype=FP32)
    assert ("build the Step first" in caplog.text) == rounded
    assert torch.equal(optimizer.state_dict()["state"][0]["exp_avg"], saved["state"][0]["exp_avg"]) != rounded


def test_sparse_adam():
    def train(dtype):
        model = nn.Embedding.from_pretrained(torch.ones(3, 2).to(DEVICE, dtype), freeze=False, sparse=True)
        step = Step(model, optim.SparseAdam(model.parameters()), grad_dtype=FP32, microbatch=1)
        for _ in range(2):
            step(lambda tokens: Sum(model(tokens).sum()), torch.tensor([0, 0, 2], device=DEVICE))
        return exact_weights(step, model)["weight"].tolist()

    assert train(BF16) == train(FP32) != [[1, 1]] * 3


def with_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer  # Slow to import.

    def build(dtype, sharded):
        model = DistributedDataParallel(Pair(dtype))
        params = model.parameters()
        optimizer = ZeroRedundancyOptimizer(params, optim.AdamW, lr=0.01) if sharded else optim.AdamW(params, lr=0.01)
        return model, optimizer, Step(model, optimizer, grad_dtype=FP32, clip=1.0)

    def take(parts, *indices):
        for index in indices:
            parts[2](summed(parts[0]), rows_at(2 * index + dist.get_rank()))

    def check(parts):
        (name, master), *others = parts[2].state_dict()["masters"].items()
        assert not others
        assert torch.equal(master, getattr(plain[0].module, name))
        assert all(
            torch.equal(a, b.to(BF16)) for a, b in zip(parts[0].parameters(), plain[0].parameters(), strict=True)
        )

    plain, first, resumed = build(FP32, False), build(BF16, True), build(BF16, True)
    take(plain, 0, 1, 2)
    take(first, 0, 1)
    for rank in range(2):
        first[1].consolidate_state_dict(rank)
        if rank == dist.get_rank():
            saved = copy.deepcopy([part.state_dict() for part in first])
    for part, state in zip(resumed, saved, strict=True):
        part.load_state_dict(state)
    for parts in (first, resumed):
        take(parts, 2)
        check(parts)


def test_zero_redundancy_optimizer_keeps_only_its_share_of_the_masters():
    run(2, with_zero)
