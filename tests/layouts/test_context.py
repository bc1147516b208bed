"""`context=` goes around every microbatch's forward and backward, also where it resizes the batch in place."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from layout_tools import Staged, chain, half_of
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel
from torch.utils.flop_counter import FlopCounterMode

from harness.faults import out_of_memory
from harness.layouts import mesh_of
from harness.model import LENGTH, WIDTH, Block, Net, loss_of, make_batch
from harness.oracle import Oracle, sgd, whole_weights
from harness.ranks import run
from truestep import Layout, Step


class Placed(Net):
    """Adds a table of positions, which context parallelism must shard with the batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("places", torch.linspace(-1, 1, LENGTH * WIDTH).view(LENGTH, WIDTH))
        self.embed.register_forward_hook(_add_places)
        self.embed.owner = [self]


def _add_places(embed, _, output):
    return output * embed.owner[0].places


class Watched:
    """A loss that fails unless it, and its backward, run inside the context of its own microbatch."""

    def __init__(self, model, inner=lambda microbatch: contextlib.nullcontext(), rows=99):
        self.model, self.inner, self.rows, self.open, self.entered = model, inner, rows, None, 0

    @contextlib.contextmanager
    def context(self, microbatch):
        assert self.open is None
        self.open, self.entered = microbatch, self.entered + 1
        try:
            with self.inner(microbatch):
                yield
        finally:
            self.open = None

    def loss_fn(self, microbatch):
        def require_open(_=None):
            assert self.open is microbatch

        require_open()
        logits = self.model(microbatch["tokens"])
        if logits.requires_grad:
            logits.register_hook(require_open)  # A hook also makes the Step probe the backward.
            if len(logits) > self.rows and torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
                raise out_of_memory()
        return loss_of(logits, microbatch)

    def metrics(self, microbatch):
        return {"loss": self.loss_fn(microbatch)[0]}


def shifted(rows, seed):
    """Tokens and labels that overlap in memory."""
    text = make_batch(rows, seed, LENGTH + 1)["tokens"]
    return {"tokens": text[:, :-1], "labels": text[:, 1:]}


def sharded_in_place():
    mesh = mesh_of(a=2, b=2)
    for wrapped, restores, rows in ((True, False, 2), (False, True, 0)):
        model = Placed()
        oracle = Oracle(model, clip=0.5)
        if wrapped:
            fully_shard(model, mesh=mesh)

        def shard(microbatch, model=model, restores=restores):
            fields = [microbatch["tokens"], microbatch["labels"]]
            kept = set() if restores else set(fields)
            return context_parallel(
                mesh["b"], buffers=[*fields, model.places], buffer_seq_dims=[1, 1, 0], no_restore_buffers=kept
            )

        watched = Watched(model, shard, rows if dist.get_rank() == 1 else 99)
        step = Step(model, sgd(model.parameters()), layout=Layout(model, data=mesh), clip=0.5)
        # With five rows one pair of ranks pads, and with one it has none.
        for seed, count in enumerate((5, 1, 5)):
            batch = shifted(count, seed)
            share = half_of(batch, mesh["a"].get_local_rank())
            evaluated = step.evaluate(watched.metrics, share, context=watched.context)
            report = step(watched.loss_fn, share, context=watched.context)
            torch.testing.assert_close(batch, shifted(count, seed))
            oracle.follow(report, batch)
            assert evaluated["loss"] == pytest.approx(report.loss)
            assert report.retries or seed
        assert bool(report.spilled) == (not rows and dist.get_rank() == 1)
        torch.testing.assert_close(model.places, Placed().places)
        oracle.assert_same_change(whole_weights(model))
        step.close()

    staged = Staged(chain(Block()), [1, 2], group=mesh.get_group("a"))
    context = (lambda microbatch: contextlib.nullcontext()) if dist.get_rank() == 2 else None
    with pytest.raises(Exception, match=r"around the whole step.*keywords="):
        staged.step(loss_of, make_batch(4), context=context)


@pytest.mark.slow
def test_torchs_context_parallelism_with_cuts_padding_and_spilling():
    run(4, sharded_in_place)


def alone(watched, steps=2, **options):
    model = watched.model
    oracle, step = Oracle(model, clip=0.5), Step(model, sgd(model.parameters()), clip=0.5, **options)
    for seed in range(steps):
        report = step(watched.loss_fn, make_batch(4, seed), context=watched.context)
        oracle.follow(report, make_batch(4, seed))
    oracle.assert_same_change(whole_weights(model))
    return report


def test_a_context_cannot_swallow_a_failure():
    assert alone(Watched(Net(), lambda _: contextlib.suppress(Exception), rows=2)).microbatch == 2


def test_a_context_may_be_a_dispatch_mode():
    counter = FlopCounterMode(display=False)
    alone(Watched(Net(), lambda _: counter), microbatch=2)
    assert counter.get_total_flops()


def test_what_a_context_left_half_done_is_put_back():
    model = Net()
    model.table = torch.ones(2**17)  # Too large to be copied in case.

    @contextlib.contextmanager
    def halving(microbatch):
        model.table.resize_(2**16).zero_()
        if len(microbatch["tokens"]) > 2:
            raise out_of_memory()
        yield
        model.table.resize_(2**17)[: 2**16] += 1

    alone(Watched(model, halving))
    assert torch.equal(model.table, torch.ones(2**17))


@pytest.mark.parametrize("context", [torch.no_grad(), 3, lambda microbatch: None])
def test_anything_but_a_maker_of_context_managers_is_refused(context):
    model = Net()
    with pytest.raises(TypeError, match="context=lambda microbatch"):
        Step(model, sgd(model.parameters()))(Watched(model).loss_fn, make_batch(2), context=context)
