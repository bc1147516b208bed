"""The forward and backward of each microbatch, in a plain loop or in a pipeline's schedule."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.utils import parametrize

from truestep._batch import tree
from truestep._comm import turns
from truestep._engines import Job, Pipeline
from truestep._engines.base import Dtypes
from truestep._layout.reducer import Reducer
from truestep._precision import long_sums
from truestep._recovery.intercept import CallLog
from truestep._step.passes import Passes
from truestep._step.plan import StepPlan
from truestep._torch.autocast import without_autocast
from truestep._torch.profiler import label

_Context = Callable[[], contextlib.AbstractContextManager[object]]


def run(
    fn: Callable[..., object],
    microbatches: Sequence[Any],
    plan: StepPlan,
    passes: Passes,
    early: Reducer | None = None,
    after: Callable[[], None] = lambda: None,
) -> None:
    """Call `fn` on each microbatch, and backward on each loss.

    `early` may start in the last backward. `after` is called once padding is undone, with the engines still set up.
    """
    with _keeping_long_sums(plan, passes, len(microbatches)) as long, _driving_engines(plan, long):
        with passes.attempt():
            if plan.pipeline is not None:
                _run_schedule(plan.pipeline, fn, list(map(plan.media.collated, microbatches)), plan, passes)
            else:
                _run_loop(fn, microbatches, plan, passes, None if long else early)
        after()


def _run_loop(
    fn: Callable[..., object], microbatches: Sequence[Any], plan: StepPlan, passes: Passes, early: Reducer | None
) -> None:
    call_log, calls_before = passes.call_log, len(passes.call_log.calls)
    for index, microbatch in enumerate(microbatches):
        call_log.check()
        is_quiet = len(call_log.calls) == calls_before and not call_log.reached_outside
        if index >= max(passes.real, 1) and is_quiet and not (plan.always_pads or plan.needs_last_turn):
            return  # Padding is only there to answer collectives.
        last, plan.turn = index == len(microbatches) - 1, passes.turn(index, len(microbatches))
        for engine in plan.engines:
            engine.before_microbatch(last=last)
        # Until a context has been left once, there is no telling whether it communicates after the backward.
        may_start = last and (index > 0 or passes.context is None)
        overlapping = functools.partial(_overlapping, early if may_start else None, call_log, calls_before)
        with label("microbatch", index), passes.around_microbatch(plan.media.collated(microbatch), index) as given:
            _run_one(fn, given, index, plan, passes, overlapping)
        parametrize._cache.clear()  # Under a `cached()` around the step, their graph is spent, or they have none.


def _run_one(
    fn: Callable[..., object], microbatch: Any, index: int, plan: StepPlan, passes: Passes, overlapping: _Context
) -> None:
    with contextlib.ExitStack() as forward:
        forward.enter_context(passes.around_forward(None, index))
        take = forward.enter_context(passes.around_loss(index))

        def finish(result: object, around: _Context = contextlib.nullcontext) -> None:
            """Called from within `fn`, it starts no reduction, since `fn` may communicate afterwards."""
            plan.finish_microbatch, loss = None, take(result)
            del result  # Its metrics may hold activations.
            forward.close()
            loss = passes.before_backward(index) if loss is None else loss
            if loss is not None:
                with without_autocast(), passes.around_backward(), around():
                    loss.backward()

        plan.finish_microbatch = finish
        try:
            returned = [fn(microbatch)]
            if plan.finish_microbatch is not None:
                finish(returned.pop(), overlapping)
        finally:
            plan.finish_microbatch = None


def _overlapping(early: Reducer | None, call_log: CallLog, since: int) -> contextlib.AbstractContextManager[object]:
    # If the model communicates on the reducer's group, ranks could interleave the two differently.
    if early is None or call_log.used(early.group, since=since):
        return contextlib.nullcontext()
    is_quiet = len(call_log.calls) == since
    # This rank may have skipped a sharded model for which another is about to use that group.
    return contextlib.nullcontext() if is_quiet and turns.are_taken() else early.overlapping(may_wait=is_quiet)


def _run_schedule(
    pipeline: Pipeline, fn: Callable[..., object], microbatches: Sequence[Any], plan: StepPlan, passes: Passes
) -> None:
    control, training = plan.layout._control, torch.is_grad_enabled()

    def loss(output: Any, index: int) -> torch.Tensor | None:
        with passes.around_loss(index) as take:
            return take(fn(output, microbatches[index]))

    for engine in plan.engines if training else ():
        engine.hold_gradients()
    inputs = [pipeline._arguments(microbatch) for microbatch in microbatches]
    store = plan.layout._stage_store
    job = Job(
        inputs=inputs,
        signatures=[
            pipeline._signature(arguments, functools.partial(_dense_fields, microbatch))
            for arguments, microbatch in zip(inputs, microbatches, strict=True)
        ],
        keywords=lambda index: pipeline._keywords_for(microbatches[index]),
        loss=loss,
        around_forward=passes.around_forward,
        around_backward=passes.around_backward,
        engines=plan.engines,
        training=training,
        store=None if store is None else dist.PrefixStore(f"{control.attempts}/shapes", store),
        check=passes.call_log.check,
    )
    pipeline._run(job)


def _dense_fields(microbatch: Any) -> list[torch.Tensor]:
    return [field for field in tree.tensors(microbatch).values() if not field.is_nested]


@contextlib.contextmanager
def _keeping_long_sums(plan: StepPlan, passes: Passes, count: int) -> Iterator[bool]:
    """Yields whether there are gradients in 16 bits, and too many microbatches to add them up in that."""
    if count <= long_sums.SHORT or not plan.in_16_bits or not torch.is_grad_enabled():
        yield False
        return
    by_autograd = set() if plan.wide_sums_fit else set(map(id, plan.accumulated_by_autograd))
    passes.wide_sums = long_sums.WideSums([param for param in plan.in_16_bits if id(param) not in by_autograd])
    with long_sums.rounding_at_random([param for param in plan.in_16_bits if id(param) in by_autograd], plan.steps):
        yield True
    passes.wide_sums.round_back()


@contextlib.contextmanager
def _driving_engines(plan: StepPlan, long: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # An autocast around the whole loop would keep casts of old weights, or ones made without a graph.
        torch.clear_autocast_cache()
        parametrize._cache.clear()
        stack.callback(torch.clear_autocast_cache)
        for engine in (*plan.engines, plan.unlisted):
            stack.enter_context(engine.attempt(plan.trained.dtypes if torch.is_grad_enabled() else Dtypes()))
            if long and plan.wide_sums_fit:
                engine.widen_sums()
        yield
        for engine in plan.engines:
            engine.finish()
