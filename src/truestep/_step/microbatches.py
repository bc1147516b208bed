"""The forwards and backwards of one attempt."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import nn

from truestep._engines import Job, Pipeline, reset_unlisted
from truestep._engines.base import Dtypes
from truestep._layout import aliases
from truestep._layout.layout import Layout
from truestep._layout.reducer import Reducer
from truestep._recovery.guard import Guard
from truestep._recovery.snapshot import Buffers
from truestep._torch.autocast import without_autocast

AroundForward: TypeAlias = "Callable[[nn.Module | None, int], contextlib.AbstractContextManager[None]]"
# Given what the user's function returned and whether the microbatch is real, returns what to call backward on.
Take: TypeAlias = "Callable[[object, bool], torch.Tensor | None]"


@dataclass
class Microbatches:
    """This rank's microbatches for one attempt. Those after the first `real` are padding, and count for nothing."""

    microbatches: list[Any]
    real: int


class Passes:
    def __init__(self, model: object, layout: Layout, guard: Guard) -> None:
        self.pipeline = model if isinstance(model, Pipeline) else None
        self.modules, self.engines = layout._modules, layout._local.engines
        self._layout, self._guard = layout, guard
        local_params = layout._local.local_params
        self.params = [local_param.param for local_param in local_params]
        sharded = {id(h.param) for h in local_params if h.wrapping and h.wrapping.engine.communicates_in_backward}
        self._accumulated_by_autograd = [param for param in self.params if id(param) not in sharded]
        self._accumulated_by_wrapper = [param for param in self.params if id(param) in sharded]

    @property
    def needs_every_backward(self) -> bool:
        return any(param.requires_grad for param in self._accumulated_by_wrapper)

    def allowed(self, count: int) -> int:
        """The fewest microbatches, from `count` up, that the layout can run."""
        return count if self.pipeline is None else self.pipeline._allowed(count)

    def prepare(self) -> None:
        for engine in self.engines:
            engine.prepare()
        if self.pipeline is not None:
            self.pipeline._prepare([self._layout._copies.device])

    def evaluate(self, fn: Callable[..., object], share: Microbatches, take: Take) -> None:
        with torch.no_grad(), self._driving(Dtypes()):
            self._run(fn, share, take, None)

    def train(
        self, fn: Callable[..., object], share: Microbatches, take: Take, dtypes: Dtypes, early: Reducer | None
    ) -> None:
        """`early` is the reducer that may start during the last backward."""
        with torch.inference_mode(False), torch.enable_grad(), self._driving(dtypes):
            self._run(fn, share, take, early)

    def clear_gradients(self) -> None:
        for param in self.params:
            param.grad = None
        for engine in self.engines:
            engine.clear_gradients()

    def reset(self) -> None:
        """After a failed attempt."""
        for engine in self.engines:
            engine.reset()
        reset_unlisted(self.modules)
        self.forget_shapes()

    def forget_shapes(self) -> None:
        if self.pipeline is not None:
            self.pipeline._forget_shapes()

    @contextlib.contextmanager
    def _driving(self, dtypes: Dtypes) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # An autocast around the whole loop would keep casts of old weights, or ones made without a graph.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            for engine in self.engines:
                stack.enter_context(engine.attempt(dtypes))
            yield
            for engine in self.engines:
                engine.finish()

    def _run(self, fn: Callable[..., object], share: Microbatches, take: Take, early: Reducer | None) -> None:
        before_padding: list[Buffers] = []
        without_grad = [param for param in self._accumulated_by_autograd if param.requires_grad]

        call_log, declarations = self._guard.call_log, self._layout._declarations
        declarations.start(driven=True)

        @contextlib.contextmanager
        def forward(module: nn.Module | None, index: int) -> Iterator[None]:
            if index == share.real:
                before_padding.append(Buffers(self.modules if module is None else [module]))
            made = len(call_log.calls)
            yield
            if declarations.watching:
                for channel in {call.channel for call in call_log.calls[made:] if call.op.startswith("alltoall")}:
                    declarations.note_all_to_all(call_log.members[channel])

        def after_backward() -> None:
            aliases.separate(without_grad)
            without_grad[:] = [param for param in without_grad if param.grad is None]

        if self.pipeline is None:
            self._loop(fn, share, take, early, forward, after_backward)
        else:
            self._schedule(self.pipeline, fn, share, take, forward, after_backward)
        if declarations.watching:
            declarations.used = set(call_log.members.values())
        for buffers in before_padding:
            buffers.restore()

    def _loop(
        self,
        fn: Callable[..., object],
        share: Microbatches,
        take: Take,
        early: Reducer | None,
        forward: AroundForward,
        after_backward: Callable[[], None],
    ) -> None:
        call_log = self._guard.call_log
        calls_before = len(call_log.calls)
        for index, microbatch in enumerate(share.microbatches):
            call_log.check()
            last = index == len(share.microbatches) - 1
            for engine in self.engines:
                engine.before_microbatch(last=last)
            with forward(None, index):
                loss = take(fn(microbatch), index < share.real)
            if loss is None:
                continue
            with without_autocast(), contextlib.ExitStack() as stack:
                # If the model communicates on the reducer's group, ranks could interleave the two differently.
                if last and early is not None and not call_log.used(early.group, since=calls_before):
                    stack.enter_context(early.overlapping(may_wait=len(call_log.calls) == calls_before))
                loss.backward()
            del loss
            after_backward()

    def _schedule(
        self,
        pipeline: Pipeline,
        fn: Callable[..., object],
        share: Microbatches,
        take: Take,
        forward: AroundForward,
        after_backward: Callable[[], None],
    ) -> None:
        control, training = self._layout._control, torch.is_grad_enabled()
        for engine in self.engines if training else ():
            engine.hold_gradients()
        inputs = [pipeline._arguments(microbatch) for microbatch in share.microbatches]
        job = Job(
            inputs=inputs,
            signatures=[pipeline._signature(arguments) for arguments in inputs],
            loss=lambda output, index: take(fn(output, share.microbatches[index]), index < share.real),
            around_forward=forward,
            after_backward=after_backward,
            engines=self.engines,
            training=training,
            store=dist.PrefixStore(f"{control.attempts}/shapes", control.store) if control.size > 1 else None,
            check=self._guard.call_log.check,
        )
        pipeline._run(job)
