"""Wherever memory runs out, the step that follows is the one-process step, and nothing of the failure remains."""

import dataclasses
import functools
import gc
import random
import sys
import weakref
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from recovery_sweep import prefetching
from recovery_trials import PHASES, Strike, Trial
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils._python_dispatch import TorchDispatchMode

from harness import layouts
from harness.faults import out_of_memory
from harness.model import WIDTH, Block, Net, loss_of, make_batch
from harness.ranks import run
from truestep import Mean, Step, StepError, _kernels


class Allocations(TorchDispatchMode):
    """Lists the allocations of a step's first attempt, by the function that makes each, and fails the one `at`."""

    def __init__(self, step, at=None):
        super().__init__()
        self.control, self.at, self.sites = step.layout._control, at, []
        self.attempt = self.control.attempts + 1
        resize = torch.UntypedStorage.resize_

        def resizing(storage, size):  # FSDP allocates the gathered weights so.
            if size:
                self.allocate("resize_")
            return resize(storage, size)

        self.resizing = mock.patch.object(torch.UntypedStorage, "resize_", resizing)

    def allocate(self, op):
        if self.control.in_attempt and self.control.attempts == self.attempt:
            self.sites.append((op, calling_function()))
            if len(self.sites) - 1 == self.at:
                raise out_of_memory()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fsdp" or (op.namespace == "aten" and not any(r.alias_info for r in op._schema.returns)):
            self.allocate(str(op))
        return op(*args, **(kwargs or {}))


def calling_function():
    frame = sys._getframe(3)
    while not any(part in frame.f_code.co_filename for part in ("_fully_shard", "truestep", "harness")):
        frame = frame.f_back
    return frame.f_code.co_filename.rsplit("/", 1)[-1]


def fail_allocations(lay_out, files):
    """Fails the first and the last allocation in each of `files`, at step 0 for the first and later for the last."""

    def step(trial, at=None):
        with Allocations(trial.step, at if dist.get_rank() == 1 else None) as mode, mode.resizing:
            return trial.follow(rows=2), mode.sites

    later = Trial(lay_out)
    # The second and the fourth step also compare the ranks' weights.
    at_first, _, afterwards = (step(later)[1] for _ in range(3))
    for wanted in files:
        found = [[i for i, site in enumerate(sites) if wanted in " ".join(site)] for sites in (at_first, afterwards)]
        assert all(found), (wanted, sorted(set(afterwards)))
        fresh = Trial(lay_out)
        assert step(fresh, found[0][0])[0].retries == 1
        fresh.check_weights()
        assert step(later, found[1][-1])[0].retries == 1
    later.check_weights()


def in_the_librarys_own_buffers():
    fail_allocations(
        prefetching, ["empty.memory_format _fsdp_collectives", "split_with_sizes_copy", "chunk_cat", "resize_"]
    )
    fail_allocations(layouts.ddp, ["reducer.py", "totals.py"])


def in_the_norm():
    trial, squares = Trial(layouts.fsdp), _kernels.squares
    errors = [out_of_memory()] * dist.get_rank()

    def failing(*args):
        if errors:
            raise errors.pop()
        return squares(*args)

    with mock.patch.object(_kernels, "squares", failing):
        assert trial.follow().retries == 1
    trial.check_weights()


def on_both_ranks_and_again():
    trial = Trial(layouts.fsdp)
    with Strike(trial.part("blocks.1"), "backward", [0, 1]):
        assert trial.follow(rows=2).retries == 1
    with Strike(trial.part("blocks.0"), "after forward", [0]), Strike(trial.part("head"), "backward", [1]):
        assert trial.follow(rows=5, size=5).retries == 2
    with Strike(trial.part("blocks.2"), "before forward", [1], [0, 2]):
        report = trial.follow(rows=4, size=4)
    assert (report.retries, report.microbatch) == (2, 1)
    trial.check_weights()


def in_an_evaluation():
    for lay_out in (layouts.fsdp, layouts.ddp):
        trial, batch = Trial(lay_out), make_batch(8)

        def measure(microbatch, model=trial.setup.model):
            loss, metrics = loss_of(model(microbatch["tokens"]), microbatch)
            return metrics | {"loss": loss}

        with Strike(trial.part("blocks.2"), "after forward", [1]) as strike:
            results = trial.step.evaluate(measure, trial.setup.share(batch))
        total, count = trial.oracle.loss(trial.oracle.model, batch)
        assert strike.fired == dist.get_rank()
        assert (results["loss"], results["counted"]) == pytest.approx(((total / count).item(), count.item()), rel=1e-12)
        assert trial.step.state_dict()["evaluation_microbatch"]["size"] == 2
        assert trial.follow(rows=4, size=None).microbatch == 4
        trial.check_weights()


def in_a_model_that_step_was_not_given():
    """The healthy rank's copy of it gathers a stand-in's zeros, and would keep them."""
    trial, tokens = Trial(layouts.fsdp), make_batch(2)["tokens"]
    reference = layouts.fsdp(Net().double(), reshard_after_forward=False).model
    expected, seen = Net().double()(tokens), []

    def loss_fn(microbatch):
        with torch.no_grad():
            seen.append(reference(tokens))
        return trial.setup.loss_fn(microbatch)

    with Strike(reference.blocks["1"], "before forward", [0]):
        assert trial.follow(loss_fn, rows=2).retries == 1
    torch.testing.assert_close(seen[-2:], [expected, expected])
    trial.check_weights()


def under_fsdp():
    in_the_norm()
    on_both_ranks_and_again()
    in_an_evaluation()
    in_a_model_that_step_was_not_given()


def two_rounds_hook(group, bucket):
    """Makes its second call from the backend's thread, as PowerSGD does."""

    def again(future):
        dist.all_reduce(future.value(), dist.ReduceOp.MAX)
        return future.value()

    return allreduce_hook(group, bucket).then(again)


def under_ddp():
    def hooked(net, hook=allreduce_hook):
        setup = layouts.ddp(net)
        setup.model.register_comm_hook(None, hook)
        return setup

    def with_a_mask(net):
        net.register_buffer("mask", torch.ones(1024, 1024, dtype=torch.bool))
        return layouts.ddp(net)

    options = ("static_graph", "find_unused_parameters", "gradient_as_bucket_view")
    for lay_out in (*(partial(layouts.ddp, **{option: True}) for option in options), hooked, with_a_mask):
        trial = Trial(lay_out)
        for rank, phase in enumerate(("backward", "before forward")):
            with Strike(trial.part("blocks.1"), phase, [rank]):
                assert trial.follow().retries == 1
        trial.check_weights()

    # Rank 0 fails before it has sent its buffers, so that rank 1 receives zeros.
    errors, sync = [out_of_memory()] * (dist.get_rank() == 0), trial.setup.model._sync_buffers

    def failing():
        if errors:
            raise errors.pop()
        sync()

    with mock.patch.object(trial.setup.model, "_sync_buffers", failing):
        assert trial.follow().retries == 1
    assert trial.setup.modules[0].mask.all()

    def failing_hook(group, bucket):
        if errors:
            raise errors.pop()
        return two_rounds_hook(group, bucket)

    trial, errors = Trial(partial(hooked, hook=failing_hook)), [out_of_memory()] * dist.get_rank()
    with pytest.raises(torch.OutOfMemoryError if errors else StepError, match="out of memory"):
        trial.take()
    trial.follow()
    trial.check_weights()


class Stateful(Block):
    """Draws from every global generator, and keeps running statistics."""

    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        x = self.statistics(x.flatten(0, 1)).view_as(x) * (1 + random.random()) * (1 + np.random.rand())
        return super().forward(nn.functional.dropout(x, 0.3))


def assert_same_as_a_clean_step(lay_out, block=Block, phases=PHASES):
    """Bit for bit: weights, buffers, reports and the generators."""
    ends = []
    for failing in (True, False):
        trial = Trial(lay_out, lambda: Net(block=block))
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(dist.get_rank())
        reports = []
        for index, phase in enumerate(phases):
            trial.start_at(2 if failing else 1)
            with Strike(trial.part("blocks.2"), phase, [index % 2] * failing):
                report = trial.take(rows=2)
            assert report.retries == failing
            reports.append(dataclasses.replace(report, retries=0))
        tensors = trial.setup.weights() | dict(trial.setup.modules[0].named_buffers())
        ends.append((tensors, [reports, torch.rand(()).item(), random.random(), np.random.rand()]))
    torch.testing.assert_close(ends[0][0], ends[1][0], rtol=0, atol=0)
    assert ends[0][1] == ends[1][1]


def without_a_trace():
    assert_same_as_a_clean_step(layouts.ddp, Stateful)
    mixed = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    assert_same_as_a_clean_step(partial(layouts.fsdp, mp_policy=mixed), phases=PHASES[1:])
    for phase in PHASES[1:]:
        assert_memory_is_released(Trial(layouts.fsdp), phase)


def assert_memory_is_released(trial, phase):
    """When the retry begins, no activation or gradient of the failed attempt is alive, on the healthy rank either."""
    activations, alive = [], []
    trial.part("blocks.0.up").register_forward_hook(
        lambda *call: activations.append(weakref.ref(call[2].untyped_storage()))
    )

    def loss_fn(microbatch):
        alive.append(
            [ref() for ref in activations if ref()] + [p for p in trial.setup.parameters() if p.grad is not None]
        )
        return trial.setup.loss_fn(microbatch)

    gc.disable()
    with Strike(trial.part("blocks.2"), phase, [dist.get_world_size() - 1]):
        assert trial.follow(loss_fn, rows=2).retries == 1
    gc.enable()
    assert alive[1] == []


def compiled():
    def lay_out(net):
        for block in net.blocks.values():
            block.compile(backend="aot_eager", dynamic=False)
        return layouts.fsdp(net)

    trial = Trial(lay_out)
    for rank, (part, phase) in enumerate([("head", "before forward"), ("embed", "backward")]):
        with Strike(trial.part(part), phase, [rank]):
            assert trial.follow(rows=2).retries == 1
    trial.check_weights()


@pytest.mark.parametrize(
    "check",
    [
        in_the_librarys_own_buffers,
        under_fsdp,
        under_ddp,
        without_a_trace,
        pytest.param(compiled, marks=pytest.mark.slow),
    ],
)
def test_two_ranks_recover(check):
    run(2, check, reuse=True)


def one_process():
    assert_same_as_a_clean_step(layouts.alone, Stateful, phases=["backward"])
    assert_memory_is_released(Trial(layouts.alone), "backward")


def test_one_process_recovers():
    run(1, one_process)


def late_in_a_run():
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    step = Step(model, torch.optim.SGD(model.parameters(), lr=1))
    take = functools.partial(step, lambda x: Mean(model(x).sum(), len(x)), torch.arange(2.0).double()[:, None])
    reports = [take() for _ in range(500)]
    with Strike(model, "backward", [0]):
        reports.append(take())
    assert [report.retries for report in reports] == [0] * 500 + [1]
    assert model.weight.item() == -501 * 0.5


def test_a_failure_at_step_500():
    run(1, late_in_a_run)
