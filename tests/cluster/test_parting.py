"""Ranks that run different units of a sharded model raise together, and can go on."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

from harness.device import DEVICE
from harness.faults import out_of_memory
from harness.layouts import mesh_of
from harness.oracle import Oracle, sgd, whole_weights
from harness.ranks import run
from truestep import Cat, Mean, Pipeline, Step, StepError
from truestep._comm.turns import History, Turns
from truestep._recovery import lookout
from truestep._recovery.guard import Failure, Guard


class Tower(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4))


class Model(nn.Module):
    """A row's first value says whether it has an image, and its second which head it trains."""

    def __init__(self, width=9):
        super().__init__()
        torch.manual_seed(0)
        self.vision, self.text, self.heads = Tower(width), Tower(5), nn.ModuleList([Tower(5), Tower(width)])
        self.scale = nn.Parameter(torch.ones(4))
        self.to(DEVICE, torch.float64)

    def forward(self, rows):
        seen = self.vision(rows) * rows[:, :1] if rows[:, 0].any() else 0
        hidden = self.text(rows + seen) * self.scale
        return [head(hidden) for head in self.heads][int(rows[0, 1])]


def loss_of(model, rows):
    return model(rows).square().sum(), len(rows)


def fsdp2(model, **mesh):
    for tower in [module for module in model.modules() if isinstance(module, Tower)]:
        fully_shard(tower, mesh=mesh_of(**mesh))
    return fully_shard(model, mesh=mesh_of(**mesh)), lambda: whole_weights(model)


def fsdp1(model, **options):
    if dist.get_world_size() == 4:
        groups = mesh_of(a=2, b=2).get_group("b"), mesh_of(a=2, b=2).get_group("a")
        options |= {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "process_group": groups}
    model = FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([Tower]), device_id=DEVICE, **options)

    def weights():
        with FullyShardedDataParallel.summon_full_params(model, writeback=False):
            return whole_weights(model)

    return model, weights


def zero3(model):
    from deepspeed_cases import initialize, model_weights

    engine = initialize(model.float(), 3, **{} if model.training else {"optimizer": None})
    return engine, lambda: model_weights(engine)


WRAPPERS = {
    "fsdp2": lambda model: fsdp2(model, a=2),
    "fsdp1": fsdp1,
    "fsdp1 ahead": lambda model: fsdp1(model, use_orig_params=True, forward_prefetch=True),
    "hsdp": lambda model: fsdp2(model, a=2, b=2),
    "zero3": zero3,
}


def rows_of(images, head=0):
    rows = torch.rand(len(images), 4, dtype=torch.float64, generator=torch.Generator().manual_seed(len(images)))
    rows[:, 0], rows[:, 1] = torch.tensor(images), head
    return rows.to(DEVICE)


def parting(wrapper, width):
    model, weights = WRAPPERS[wrapper](Model(width))
    is_zero = wrapper == "zero3"
    oracle, tolerance = Oracle(Model(width), loss=loss_of), 1e-4 if is_zero else 1e-9
    step = Step(model, None if is_zero else sgd(model.parameters()), microbatch=1, clip=0)
    # Under HSDP a whole replica, whose own shards agree.
    is_odd, world = dist.get_rank() >= dist.get_world_size() // 2, dist.get_world_size()

    def take(rows):
        return step(lambda rows: Mean(*loss_of(model, rows)), rows.float() if is_zero else rows)

    def follow(rows):
        oracle.follow(take(rows), rows.repeat(world, 1), tolerance)

    failures, run_guarded = [], Guard.run

    def noting(*args, **kwargs):
        failures.append(outcome := run_guarded(*args, **kwargs))
        return outcome

    with mock.patch.object(lookout, "_TICK", 0.02), mock.patch.object(Guard, "run", noting):
        for _ in ("before any order is known", "after"):
            for unit, rows in (("vision", rows_of([1, not is_odd])), (r"heads\.", rows_of([1], head=is_odd))):
                with pytest.raises(StepError, match=f"different FSDP units.*'{unit}"):
                    take(rows)
                assert isinstance(failures[-1], Failure)
                assert (failures[-1].parted, failures[-1].out_of_memory) == (True, False)
                follow(rows_of([1, 1]))
    # All ranks may change their order together.
    for images in ([0, 1], [1], [0, 0, 1]) if wrapper != "fsdp1 ahead" else ():
        follow(rows_of(images))
    for count in (3, 3, 1):
        follow(rows_of([1] * count))
    with mock.patch.object(Turns, "_ask", side_effect=AssertionError("A step like an earlier one asked the others.")):
        for count in (4, 1, 2):
            follow(rows_of([1] * count))
    oracle.assert_same_change(weights(), 10 * tolerance)


@pytest.mark.parametrize(("wrapper", "width"), [("fsdp2", 9), ("fsdp2", 5), ("fsdp1", 9), ("fsdp1 ahead", 5)])
def test_the_unit_is_named_whatever_its_size(wrapper, width):
    run(2, parting, wrapper, width, reuse=True)


def with_a_teacher(wrapper, is_sharded):
    """The Step is not given the teacher, whose vision tower runs only for rows with images."""
    plain, (teacher, _), net = Model().cpu(), WRAPPERS[wrapper](Model().eval()), Model().text
    dtype, tolerance = (torch.float32, 1e-4) if wrapper == "zero3" else (torch.float64, 1e-9)
    oracle = Oracle(net, loss=lambda model, rows: ((model(rows) - plain(rows).detach()).square().sum(), len(rows)))
    student = fully_shard(net, mesh=mesh_of(a=2)) if is_sharded else DistributedDataParallel(net)
    step, rank, failures = Step(student, sgd(student.parameters())), dist.get_rank(), [out_of_memory]

    def loss_fn(rows):
        with torch.no_grad():
            target = teacher(rows.to(dtype)) if rows[:, 2].any() else 0
        if failures:
            raise failures.pop()()
        return Mean((student(rows) - target).square().sum(), len(rows))

    rows, ask_none = rows_of([1, 1, 1, 0]), torch.tensor([1, 1, 1 - rank, 1], device=DEVICE)
    with mock.patch.object(lookout, "_TICK", 0.02):
        # Only the cut that follows the failure leaves rank 1 a microbatch without an image.
        oracle.follow(report := step(loss_fn, rows.chunk(2)[rank]), rows, tolerance)
        assert (report.retries, report.microbatch) == (1, 2)
        step = Step(student, step._wrappers.optimizers, microbatch=2)
        oracle.follow(step(loss_fn, rows.chunk(2)[rank]), rows, tolerance)
        # A rank that runs the teacher at all starts with DeepSpeed's own broadcast.
        first = "broadcast" if wrapper == "zero3" else "the weights of"
        for odd, where in ((rows_of([1 - rank] * 2), "the weights of"), (rows_of([1, 1]) * ask_none, first)):
            with pytest.raises(StepError, match=f"different FSDP units.*{where}"):
                step(loss_fn, odd)
            oracle.follow(step(loss_fn, rows.chunk(2)[rank]), rows, tolerance)
    oracle.assert_same_change(whole_weights(net), 10 * tolerance)


@pytest.mark.parametrize(("wrapper", "is_sharded"), [("fsdp2", True), ("fsdp2", False), ("fsdp1", False)])
def test_units_of_a_model_that_was_not_listed(wrapper, is_sharded):
    run(2, with_a_teacher, wrapper, is_sharded, reuse=True, timeout=60)


def in_two_passes():
    model, _ = WRAPPERS["fsdp2"](Model())
    step = Step(model, sgd(model.parameters()), microbatch=1)

    def take(images):
        return step(lambda rows: {"out": Cat(model(rows))}, rows_of(images), objective=lambda whole: whole["out"].var())

    with mock.patch.object(lookout, "_TICK", 0.02):
        assert take([1, 1]).applied
        with pytest.raises(StepError, match="the forward of 'vision' where"):
            take([1, 1 - dist.get_rank()])
        for _ in range(2):
            take([1, 1, 1])
        with mock.patch.object(Turns, "_ask", side_effect=AssertionError("A step like an earlier one asked.")):
            assert take([1] * 5).applied


def test_under_an_objective():
    run(2, in_two_passes, reuse=True, timeout=60)


def pipelined():
    """The unit is the last thing in its stage, after which a rank waits for the next stage."""

    class First(nn.Module):
        def __init__(self):
            super().__init__()
            self.text, self.vision = Tower(5), Tower(9)

        def forward(self, rows):
            return self.vision(self.text(rows)) if rows[0, 0] else self.text(rows)

    mesh = mesh_of(a=2, b=2)
    stage = (Model() if mesh["a"].get_local_rank() else First()).to(DEVICE, torch.float64)
    stage = stage.text if isinstance(stage, Model) else stage
    for module in [*(each for each in stage.children() if isinstance(each, Tower)), stage]:
        fully_shard(module, mesh=mesh["b"])
    step = Step(Pipeline([stage], group=mesh["a"], inputs=lambda rows: rows), sgd(stage.parameters()), microbatch=1)

    def take(images):
        return step(lambda output, rows: Mean(output.square().sum(), len(rows)), rows_of(images))

    assert take([1, 1]).applied
    with pytest.raises(StepError, match="'vision'"):
        take([1, mesh["b"].get_local_rank()])
    assert take([1, 1]).applied


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["hsdp", "fsdp1"])
def test_replicas_that_differ(wrapper):
    run(4, parting, wrapper, 9, reuse=True)


def test_in_a_pipeline():
    run(4, pipelined, reuse=True)


@pytest.mark.slow
def test_zero_3(monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parents[1] / "deepspeed_engine")
    run(2, parting, "zero3", 9, frameworks=True, reuse=True)
    run(2, with_a_teacher, "zero3", False, frameworks=True, reuse=True)


def surprises(history, turns, *, keep=True):
    count = 0
    for turn in turns:
        count += history.predicted() != turn
        history.add(turn)
    history.start(keep=keep)
    return count


@pytest.mark.parametrize("seed", range(20))
def test_a_history_learns_any_order_and_forgets_a_failed_attempt(seed):
    generator, history = random.Random(seed), History()
    for _ in range(5):
        turns, other = ([(generator.choice("abcd"),) for _ in range(40)] for _ in range(2))
        before = copy.deepcopy(vars(history))
        surprises(history, other, keep=False)
        assert vars(history) == before
        surprises(history, turns)
        assert surprises(history, turns) == 0
