"""A rank that fails before any kind of c10d call in loss_fn stands in for it."""

import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

from harness.faults import out_of_memory
from harness.ranks import run
from truestep import Layout, Step, StepError, Sum
from truestep._compat.torch_names import C10D_OPS

WORLD = 3


def ones(*shape):
    return torch.ones(shape or (2,))


def many():
    return [ones() for _ in range(WORLD)]


def uneven_all_to_all(rank):
    dist.all_to_all_single(ones((rank + 1) * WORLD), ones(6), [rank + 1] * WORLD, [1, 2, 3])


def ring(rank):
    return [dist.P2POp(dist.isend, ones(), (rank + 1) % WORLD), dist.P2POp(dist.irecv, ones(), (rank - 1) % WORLD)]


def coalesced(call):
    with dist._coalescing_manager():
        call()
        call()


def objects(rank):
    gathered = [None] * WORLD
    dist.all_gather_object(gathered, "x" * rank)
    assert gathered == ["", "x", "xx"]


CALLS = {
    "all_reduce": lambda rank: dist.all_reduce(ones(), dist.ReduceOp.MIN),
    "sparse all_reduce": lambda rank: dist.all_reduce(ones(2, 2).to_sparse(1)),
    "reduce": lambda rank: dist.reduce(ones(), 1),
    "broadcast": lambda rank: dist.broadcast(ones(), 1),
    "all_gather": lambda rank: dist.all_gather(many(), ones()),
    "all_gather_into_tensor": lambda rank: dist.all_gather_into_tensor(ones(2 * WORLD), ones()),
    "all_gather_coalesced": lambda rank: dist.all_gather_coalesced([[tensor] for tensor in many()], [ones()]),
    "gather": lambda rank: dist.gather(ones(), many() if rank == 1 else None, 1),
    "scatter": lambda rank: dist.scatter(ones(), many() if rank == 1 else None, 1),
    "reduce_scatter": lambda rank: dist.reduce_scatter(ones(), many()),
    "reduce_scatter_tensor": lambda rank: dist.reduce_scatter_tensor(ones(), ones(2 * WORLD)),
    "all_to_all_single": lambda rank: dist.all_to_all_single(ones(WORLD), ones(WORLD)),
    "uneven all_to_all_single": uneven_all_to_all,
    "barrier": lambda rank: dist.barrier(),
    "send and recv": lambda rank: [dist.send, dist.recv][rank](ones(), 1 - rank, tag=5) if rank < 2 else None,
    "batch_isend_irecv": lambda rank: [work.wait() for work in dist.batch_isend_irecv(ring(rank))],
    "coalesced all_reduce": lambda rank: coalesced(lambda: dist.all_reduce(ones())),
    "coalesced all_gather": lambda rank: coalesced(lambda: dist.all_gather_into_tensor(ones(2 * WORLD), ones())),
    "coalesced reduce_scatter": lambda rank: coalesced(lambda: dist.reduce_scatter_tensor(ones(), ones(2 * WORLD))),
    "functional": lambda rank: functional.all_reduce(ones(), "sum", dist.group.WORLD).wait(),
    "objects": objects,
}
if torch.__version__ >= "2.13":  # Earlier, gloo lacks it.
    CALLS["all_to_all"] = lambda rank: dist.all_to_all(many(), many())


class Job:
    def __init__(self, **layout):
        self.model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(self.model.weight)
        optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        self.step = Step(self.model, optimizer, layout=Layout(self.model, **(layout or {"data": dist.group.WORLD})))
        self.fresh = self.step.state_dict()

    def take(self, body, failing):
        """`body(fail)` runs in loss_fn. On the ranks that are `failing`, `fail` raises once."""
        errors = [out_of_memory()] * (dist.get_rank() in failing)

        def fail():
            if errors:
                raise errors.pop()

        def loss_fn(rows):
            body(fail)
            return Sum(self.model(rows).sum())

        before = self.model.weight.item()
        self.step.load_state_dict(self.fresh)
        assert self.step(loss_fn, ones(2, 1)).retries == 1
        assert self.model.weight.item() == before - 2 * WORLD


def late(fail):
    """Fail once the other ranks have had time to make their call."""
    try:
        fail()
    except torch.OutOfMemoryError:
        threading.Event().wait(0.03)
        raise


def every_kind():
    job, rank = Job(), dist.get_rank()
    for name, call in CALLS.items():
        rooted = name in ("reduce", "broadcast", "gather", "scatter", "send and recv", "uneven all_to_all_single")
        for failing in ([1], [0, 2]) if rooted else ([1],):
            print(name, failing, flush=True)
            job.take(lambda fail, call=call: (late(fail), call(rank)), failing)

    def inside_a_batch(fail):
        with dist._coalescing_manager():
            dist.all_reduce(ones())
            late(fail)

    def inside_a_batch_of_transfers(fail):
        with dist._coalescing_manager():
            works = [dist.isend(ones(), (rank + 1) % WORLD)]
            late(fail)
            works.append(dist.irecv(ones(), (rank - 1) % WORLD))
        for work in works:
            work.wait()

    def never_waited_for(fail):
        result = functional.all_reduce(ones(), "sum", dist.group.WORLD)
        fail()
        dist.barrier()
        result.wait()

    def caught_by_the_user(fail):
        fail()
        for _ in range(3):
            try:
                dist.all_reduce(ones())
            except RuntimeError:
                return

    for body in (inside_a_batch, inside_a_batch_of_transfers, never_waited_for, caught_by_the_user):
        print(body.__name__, flush=True)
        job.take(body, [0, 1])
    assert torch._C._distributed_c10d._get_work_registry_size() == 0

    # A thread of the user's own, such as a checkpoint writer, is left alone.
    side, sums = dist.new_group(), []

    def write():
        dist.all_reduce(total := ones(1), group=side)
        sums.append(total.item())

    writer = threading.Thread(target=write)
    job.take(lambda fail: (writer.ident or writer.start(), fail()), [1])
    writer.join()
    assert sums == [WORLD]

    # Ranks outside the layout would not repeat their half of a call.
    pair = dist.new_group([0, 1])
    if rank == 2:
        dist.barrier()
    else:
        with pytest.raises(StepError, match="outside the layout's group"):
            Job(group=pair, data=pair).take(outside, [1])


def outside(fail):
    dist.barrier()
    fail()


def test_every_kind_of_call_has_a_stand_in():
    run(WORLD, every_kind)


def test_every_operation_of_this_torch_is_intercepted():
    names = (name.removeprefix("c10d::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::"))
    known = {op.name for op in C10D_OPS.names}
    assert set(names) - known <= {"monitored_barrier_", "recv_any_source_", "check_for_nan"}
