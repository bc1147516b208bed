"""Wrappers that the Step does not drive: a teacher that it was not given, and DDP's join."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import truestep
from harness.device import DEVICE
from harness.faults import out_of_memory
from harness.layouts import mesh_of
from harness.oracle import Oracle, sgd, whole_weights
from harness.ranks import run
from truestep import Mean, Step

ROWS = torch.linspace(-1, 1, 24, dtype=torch.float64).view(8, 3)


def linear(seed):
    torch.manual_seed(seed)
    return nn.Linear(3, 3).to(DEVICE, torch.float64)


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.visit = linear(1), linear(2), lambda where: None
        self.register_buffer("shift", torch.full((3,), 7.0, dtype=torch.float64, device=DEVICE))

    def forward(self, rows):
        hidden = self.first(rows)
        self.visit("inside")
        return self.second(hidden) + self.shift


def fsdp1(teacher):
    teacher.second = FullyShardedDataParallel(teacher.second, device_id=DEVICE)
    return FullyShardedDataParallel(teacher, device_id=DEVICE)


def fsdp2(teacher):
    fully_shard(teacher.second, mesh=mesh_of(a=2))
    return fully_shard(teacher, mesh=mesh_of(a=2))


def zero3(teacher):
    from deepspeed_cases import initialize

    engine = initialize(teacher.float(), 3, optimizer=None, zero={"stage3_param_persistence_threshold": 4})
    return lambda rows: engine(rows.float()).double()


WRAPPERS = {"ddp": DistributedDataParallel, "replicate": replicate, "fsdp1": fsdp1, "fsdp2": fsdp2}


def distilling(wrapper, where, rank, warm):
    plain, inner, net = Teacher().cpu(), Teacher(), linear(0)
    oracle = Oracle(net, loss=lambda model, rows: ((model(rows) - plain(rows).detach()).square().sum(), len(rows)))
    student = DistributedDataParallel(net)
    step, armed = Step(student, sgd(student.parameters()), check_cuts=(where, warm) == ("inside", None)), []
    teacher, tolerance = (zero3(inner), 1e-5) if wrapper == "zero3" else (WRAPPERS[wrapper](inner), 1e-9)
    if warm == "outside":
        with torch.no_grad():
            teacher(ROWS.to(DEVICE))

    def visit(here):
        if here == where and armed and dist.get_rank() == rank:
            raise armed.pop()()

    def loss_fn(rows):
        visit("before")
        with torch.no_grad():
            target = teacher(rows)
        visit("after")
        return Mean((student(rows) - target).square().sum(), len(rows))

    inner.visit = visit
    for fails in [False] * (warm == "inside") + [True, False]:
        armed[:] = [out_of_memory] * fails
        report = step(loss_fn, ROWS.to(DEVICE).chunk(2)[dist.get_rank()])
        assert report.retries == fails
        oracle.follow(report, ROWS, tolerance)
    oracle.assert_same_change(whole_weights(net), tolerance)
    assert inner.shift.tolist() == [7] * 3


def teachers(wrapper):
    """`warm` says where the teacher has run before: nowhere, inside a step, or outside."""
    cases = [("before", 0, None), ("before", 1, None), ("inside", 1, None), ("inside", 0, "inside")]
    for where, rank, warm in [*cases, ("before", 0, "inside"), ("before", 1, "outside")]:
        # replicate() builds its DDP in its first forward, which cannot be begun again.
        if warm or wrapper != "replicate":
            distilling(wrapper, where, rank, warm)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_teacher_that_was_not_listed(wrapper):
    run(2, teachers, wrapper, reuse=True, timeout=60)


@pytest.mark.slow
def test_a_teacher_under_zero_3(monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parents[1] / "deepspeed_engine")
    run(2, teachers, "zero3", frameworks=True)


def a_critic_with_gradients():
    student, critic = DistributedDataParallel(linear(0)), DistributedDataParallel(Teacher())
    step, armed = Step(student, sgd(student.parameters())), [out_of_memory] * dist.get_rank()

    def loss_fn(rows):
        total = critic(student(rows)).sum()
        if armed:
            raise armed.pop()()
        return Mean(total, len(rows))

    with pytest.raises(ValueError, match=r"Step\(\[model, other\]"):
        step(loss_fn, ROWS.to(DEVICE))
    gone, critic = weakref.ref(critic), DistributedDataParallel(Teacher())
    gc.collect()
    assert gone() is None
    armed += [out_of_memory] * dist.get_rank()
    assert Step([student, critic], sgd(student.parameters()))(loss_fn, ROWS.to(DEVICE)).retries == 1


def test_one_whose_reducer_ran_is_refused_and_not_kept_alive():
    run(2, a_critic_with_gradients, reuse=True, timeout=60)


def joining():
    net, rank = linear(0), dist.get_rank()
    model, oracle = DistributedDataParallel(net), Oracle(net, loss=lambda model, rows: (model(rows).sum(), len(rows)))
    step = Step(model, sgd(model.parameters()))

    def loss_fn(rows):
        return Mean(model(rows).sum(), len(rows))

    calls = [lambda: step(loss_fn, ROWS), step.apply, lambda: truestep.clip_grad_norm_(model.parameters(), 1.0)]
    for call in calls:
        with pytest.raises(ValueError, match="passes None"), model.join():
            call()
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.raises(ValueError, match="passes None"))
        stack.enter_context(kept := Join([model]))
        step.evaluate(dict, ROWS)

    # What the error says to do, after a join that has ended and inside one that is off.
    for context in (contextlib.nullcontext, lambda: model.join(enable=False)):
        batches, wholes = iter([ROWS[:2], ROWS[4:]] if rank else [ROWS[2:4]]), [ROWS[:4], ROWS[4:]]
        with context():
            while step.layout.sum((batch := next(batches, None)) is not None):
                oracle.follow(step(loss_fn, batch if batch is None else batch.to(DEVICE)), wholes.pop(0), 1e-9)
        assert not wholes
    oracle.assert_same_change(whole_weights(net), 1e-9)
    del kept


def test_join_is_refused_and_none_takes_its_place():
    run(2, joining, reuse=True, timeout=60)
