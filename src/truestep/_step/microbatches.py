"""The forward and backward of each microbatch, in a plain loop or in a pipeline's schedule."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import nn

from truestep._engines import Job, Pipeline
from truestep._engines.base import Dtypes
from truestep._layout.reducer import Reducer
from truestep._recovery.intercept import CallLog
from truestep._recovery.snapshot import Buffers
from truestep._step.plan import StepPlan
from truestep._torch import aliases
from truestep._torch.autocast import without_autocast

# Given what the user's function returned and whether the microbatch is real, returns what to call backward on.
Take: TypeAlias = "Callable[[object, bool], torch.Tensor | None]"


class Microbatches(NamedTuple):
    """This rank's for one attempt. Those after the first `real` are padding, and count for nothing."""

    items: list[Any]
    real: int


def run(
    fn: Callable[..., object],
    microbatches: Microbatches,
    plan: StepPlan,
    take: Take,
    call_log: CallLog,
    early: Reducer | None = None,
) -> None:
    """Call `fn` on each microbatch, and backward where `take` gives a loss. `early` may start in the last backward."""
    with _driving_engines(plan), _Hooks(plan, microbatches.real, call_log) as hooks:
        if plan.pipeline is not None:
            _run_schedule(plan.pipeline, fn, microbatches, plan, take, hooks)
            return
        calls_before = len(call_log.calls)
        for index, microbatch in enumerate(microbatches.items):
            call_log.check()
            last = index == len(microbatches.items) - 1
            for engine in plan.engines:
                engine.before_microbatch(last=last)
            with hooks.around_forward(None, index):
                loss = take(fn(microbatch), index < microbatches.real)
            if loss is None:
                continue
            with without_autocast(), contextlib.ExitStack() as stack:
                # If the model communicates on the reducer's group, ranks could interleave the two differently.
                if last and early is not None and not call_log.used(early.group, since=calls_before):
                    stack.enter_context(early.overlapping(may_wait=len(call_log.calls) == calls_before))
                loss.backward()
            del loss
            hooks.after_backward()


def _run_schedule(
    pipeline: Pipeline, fn: Callable[..., object], microbatches: Microbatches, plan: StepPlan, take: Take, hooks: _Hooks
) -> None:
    control, training = plan.layout._control, torch.is_grad_enabled()
    for engine in plan.engines if training else ():
        engine.hold_gradients()
    inputs = [pipeline._arguments(microbatch) for microbatch in microbatches.items]
    job = Job(
        inputs=inputs,
        signatures=[pipeline._signature(arguments) for arguments in inputs],
        loss=lambda output, index: take(fn(output, microbatches.items[index]), index < microbatches.real),
        around_forward=hooks.around_forward,
        after_backward=hooks.after_backward,
        engines=plan.engines,
        training=training,
        store=dist.PrefixStore(f"{control.attempts}/shapes", control.store) if control.size > 1 else None,
        check=hooks.call_log.check,
    )
    pipeline._run(job)


@contextlib.contextmanager
def _driving_engines(plan: StepPlan) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # An autocast around the whole loop would keep casts of old weights, or ones made without a graph.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        for engine in plan.engines:
            stack.enter_context(engine.attempt(plan.trained.dtypes if torch.is_grad_enabled() else Dtypes()))
        yield
        for engine in plan.engines:
            engine.finish()


class _Hooks:
    """What goes with every forward and backward, in whatever order they run."""

    def __init__(self, plan: StepPlan, real: int, call_log: CallLog) -> None:
        self.call_log, self._real, self._modules = call_log, real, plan.layout._modules
        self._declarations = plan.layout._declarations
        self._without_grad = plan.accumulated_by_autograd if torch.is_grad_enabled() else []
        self._before_padding: list[Buffers] = []

    def __enter__(self) -> _Hooks:
        self._declarations.start(driven=True)
        return self

    @contextlib.contextmanager
    def around_forward(self, stage: nn.Module | None, index: int) -> Iterator[None]:
        if index == self._real:
            self._before_padding.append(Buffers(self._modules if stage is None else [stage]))
        log, made = self.call_log, len(self.call_log.calls)
        yield
        if self._declarations.watching:
            for channel in {call.channel for call in log.calls[made:] if call.op.startswith("alltoall")}:
                self._declarations.note_all_to_all(log.members[channel])

    def after_backward(self) -> None:
        aliases.separate(self._without_grad)
        self._without_grad = [param for param in self._without_grad if param.grad is None]

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            if self._declarations.watching:
                self._declarations.used = set(self.call_log.members.values())
            for buffers in self._before_padding:
                buffers.restore()
