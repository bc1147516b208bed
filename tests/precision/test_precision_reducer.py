"""truestep's own reducer, and DDP's communication hooks."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from precision_cases import BF16, FP16, FP32, Dot, descent, error, exact_weights, on_the_wire, summed
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from harness.device import DEVICE
from harness.faults import Fault
from harness.oracle import Oracle, sgd, whole_weights
from harness.ranks import run
from truestep import Mean, Step
from truestep._layout import reducer
from truestep._layout.reused import Reused


def follow(net, batch_of, loss, *, steps=2, optimizer=sgd, tolerance=2e-5, hook=None, **options):
    """Train `net` under DDP beside the oracle. `loss(model, batch)` is summed, and `batch_of(rank)` is a rank's."""
    ranks = range(dist.get_world_size())

    def whole_loss(model, batches):
        return sum(loss(model, batch) for batch in batches), sum(map(len, batches))

    oracle, model = Oracle(net, optimizer, loss=whole_loss), DistributedDataParallel(net.to(DEVICE))
    if hook:
        model.register_comm_hook(*hook)
    step = Step(model, optimizer(model.parameters()), **{"microbatch": 2} | options)
    for _ in range(steps):
        report = step(lambda rows: Mean(loss(model, rows), len(rows)), batch_of(dist.get_rank()))
        batches = [batch_of(rank) for rank in ranks]
        oracle.follow(report, [b.double() if b.is_floating_point() else b for b in batches], tolerance)
    weights = whole_weights(net)
    oracle.assert_same_change(weights, tolerance)
    for weight in weights.values():
        first = weight.contiguous().clone()
        dist.broadcast(first, 0)
        assert torch.equal(first, weight)
    return report


def rows_of(rank, shape=(3, 5)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rank)).to(DEVICE)


def squares(model, rows):
    return model(rows).square().mean(-1).sum() / 4


def layers(count=6):
    return nn.Sequential(*(nn.Linear(5, 5) for _ in range(count))).to(DEVICE)


def buckets_leave_during_the_last_backward():
    for wire in (None, BF16):
        net, sent = layers(), []
        model = DistributedDataParallel(net)
        step = Step(model, descent(model), microbatch=2, reduce_dtype=wire)
        with on_the_wire() as calls:
            net[0].weight.register_hook(lambda _, sent=sent: sent.append(sum(op != "broadcast" for op, _ in calls)))
            step(lambda rows, model=model: Mean(squares(model, rows), len(rows)), rows_of(dist.get_rank()))
        assert sent[0] == 0
        assert sent[1] >= (3 if wire else 5)
        follow(layers(), rows_of, squares, reduce_dtype=wire, tolerance=1e-2 if wire else 2e-5)


def buckets_do_not_mix_dtypes():
    net = nn.ModuleList(Dot(5, dtype) for dtype in (BF16, FP32, FP16, BF16, FP32))
    net.forward = lambda rows: sum(part(rows) for part in net)
    model = DistributedDataParallel(net)
    step = Step(model, descent(model))
    with on_the_wire() as calls:
        step(summed(model), torch.full((1, 5), 1 + 2.0**-12))
    assert sorted(str(dtype) for op, dtype in calls if op == "allreduce") == sorted(map(str, (BF16, FP16, FP32)))
    for part in net:
        assert part.weight.tolist() == [-3 - 3 * 2.0**-12 if part.weight.dtype == FP32 else -3] * 5


class Routed(nn.Module):
    """A batch whose first value is k uses expert k. No batch uses the last."""

    def __init__(self, group=None):
        super().__init__()
        self.first, self.middle, self.experts = nn.Linear(5, 5), layers(), layers(4)
        self.meet = lambda _: group and dist.barrier(group)

    def forward(self, rows):
        hidden = self.first(rows)
        if hidden.dtype == FP32:
            self.meet(None)
            hidden.register_hook(lambda grad: self.meet(grad) and None)
        return self.experts[int(rows[0, 0])](self.middle(hidden))


def routed_rows(rank):
    return rows_of(rank).index_fill(1, torch.tensor(0, device=DEVICE), rank)


def unused_parameters_differ_by_rank():
    for wire in (None, BF16):
        follow(Routed(), routed_rows, squares, reduce_dtype=wire, tolerance=1e-2 if wire else 2e-5)


def a_backward_with_collectives_of_its_own_is_never_blocked():
    # Rank 0 uses every expert, and so has buckets under way that the others start only after their backward.
    def loss(model, rows):
        output = model(rows)
        experts = getattr(model, "module", model).experts
        return (output if rows[0, 0] else experts(output)).square().sum() / 20

    follow(Routed(dist.new_group()), routed_rows, loss, reduce_dtype=BF16, tolerance=1e-2)


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, rows):
        once = checkpoint(self.shared, self.first(rows), use_reentrant=True)
        return checkpoint(self.shared, once, use_reentrant=True)


def a_weight_shared_by_reentrant_checkpoints():
    assert follow(Recomputed(), rows_of, squares).retries == 0


def running_out_of_memory_with_buckets_under_way():
    for wire in (None, BF16):
        net, tolerance = layers(), 1e-2 if wire else 2e-5
        failures = iter([dist.get_rank() == 1])  # Once, which is before the oracle's first backward.
        Fault(net[0], "backward", lambda _, failures=failures: next(failures, False))
        assert follow(net, rows_of, squares, steps=1, microbatch="auto", reduce_dtype=wire, tolerance=tolerance).retries


class Bag(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.embed, self.tied = nn.Embedding(9, 5, sparse=True).to(DEVICE), tied

    def forward(self, tokens):
        hidden = self.embed(tokens)
        return hidden @ self.embed.weight.T / 3 if self.tied else hidden


def tokens_of(rank):
    return torch.tensor([[0, 1, 1], [1, 5], []][rank], dtype=torch.int64, device=DEVICE)


def sparse_embeddings():
    plain = functools.partial(torch.optim.SGD, lr=0.5)
    for tied in (False, True):
        for dtype, grad_dtype, wire in ((FP32, None, None), (FP32, None, BF16), (BF16, FP32, None)):
            net = Bag(tied).to(dtype)
            reference = copy.deepcopy(net).cpu().double()
            (squares(reference, torch.cat([tokens_of(rank) for rank in range(3)]).cpu()) / 5).backward()
            start, model = net.embed.weight.detach().double(), DistributedDataParallel(net)
            step = Step(model, plain(model.parameters()), microbatch=2, grad_dtype=grad_dtype, reduce_dtype=wire)
            with on_the_wire() as calls:
                step(lambda tokens, model=model: Mean(squares(model, tokens), len(tokens)), tokens_of(dist.get_rank()))
            assert {dtype for op, dtype in calls if op != "broadcast"} == {wire or FP32}
            change = exact_weights(step, net)["embed.weight"] - start
            wanted = -0.5 * reference.embed.weight.grad.to_dense()
            assert error(change, wanted) < (1e-2 if BF16 in (dtype, wire) else 2e-5)


def channels_last_with_a_fused_optimizer():
    def fused(params):
        return torch.optim.SGD(params, lr=0.1, fused=True)

    for hook in (None, (None, default_hooks.allreduce_hook)):
        net = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        follow(net, functools.partial(rows_of, shape=(3, 3, 3, 3)), squares, optimizer=fused, hook=hook)


def communication_hooks():
    calls = []

    def counted(state, bucket):
        calls.append(bucket.index())
        return default_hooks.allreduce_hook(state, bucket)

    follow(Routed(), routed_rows, squares, hook=(None, counted))
    assert calls == [0, 0]
    follow(layers(), rows_of, squares, hook=(None, default_hooks.fp16_compress_hook), tolerance=2e-3)
    # Matrices this small are sent as they are, so the result is exact.
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=100)
    follow(layers(), rows_of, squares, hook=(state, powerSGD_hook.powerSGD_hook), steps=3)
    assert state.iter == 3

    # The summed gradient, 300,000, is beyond fp16. The mean is not.
    model = DistributedDataParallel(Dot(1, FP32))
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    assert Step(model, descent(model))(lambda rows: Mean(model(rows), len(rows)), torch.full((1000, 1), 100.0)).applied
    assert model.module.weight.item() == pytest.approx(-100, rel=2e-3)
    with pytest.raises(ValueError, match="Remove the hook"):
        Step(model, descent(model), reduce_dtype=BF16)

    model = DistributedDataParallel(Bag(tied=False))
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    with pytest.raises(ValueError, match=r"sparse.*Remove the hook"):
        Step(model, descent(model))


def gradients_that_a_hook_keeps_are_not_overwritten():
    for wire in (None, BF16):
        model, kept = DistributedDataParallel(Dot(5, FP32)), []
        optimizer, weight = descent(model), model.module.weight
        step = Step(model, optimizer, reduce_dtype=wire)
        step(summed(model), torch.ones(1, 5))
        optimizer.register_step_pre_hook(lambda *_, w=weight, kept=kept: kept.append(w.grad[1:]))
        for value in (2.0, 3.0, 4.0):
            step(summed(model), torch.full((1, 5), value))
        assert [grad.tolist() for grad in kept] == [[6] * 4, [9] * 4, [12] * 4]
        assert weight.tolist() == [-30] * 5


def in_small_buckets(check):
    reducer._BUCKET_BYTES = 100
    check()


@pytest.mark.parametrize(
    "check",
    [
        buckets_leave_during_the_last_backward,
        buckets_do_not_mix_dtypes,
        unused_parameters_differ_by_rank,
        a_backward_with_collectives_of_its_own_is_never_blocked,
        a_weight_shared_by_reentrant_checkpoints,
        running_out_of_memory_with_buckets_under_way,
        sparse_embeddings,
        channels_last_with_a_fused_optimizer,
        communication_hooks,
        gradients_that_a_hook_keeps_are_not_overwritten,
    ],
)
def test_on_three_ranks(check):
    run(3, in_small_buckets, check, reuse=True, timeout=60)


def test_memory_is_lent_again_once_the_last_loan_has_ended():
    memory, cpu = Reused(4, BF16, zeroed=True), torch.device("cpu")
    memory.on(cpu).fill_(1)
    view = memory.on(cpu)[1:]
    assert view.tolist() == [1] * 3
    assert memory.on(cpu).add_(2).tolist() == [2] * 4
    assert view.tolist() == [1] * 3
    memory.free()
    assert memory.on(cpu).tolist() == [0] * 4
