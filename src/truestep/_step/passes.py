"""What goes with every forward and backward of an attempt, in whatever order a loop or a schedule runs them."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from truestep._compat import patch, wrap
from truestep._precision import long_sums
from truestep._recovery.intercept import Call, CallLog
from truestep._recovery.snapshot import Snapshot
from truestep._recovery.watch import OperatorWatch
from truestep._step.context import Context, entered
from truestep._step.plan import StepPlan, Turn
from truestep._torch import aliases
from truestep._torch.graph import reaches_parameters
from truestep._torch.profiler import label

# Given what the user's function returned and whether the microbatch is real, returns the loss to call backward on, if
# any, and what it was multiplied by.
Take: TypeAlias = "Callable[[object, bool], tuple[torch.Tensor | None, float]]"
# Given a microbatch's index, what goes around its forward and its loss.
Around: TypeAlias = "Callable[[int], contextlib.AbstractContextManager[None]]"


IN_THE_OBJECTIVE = "in the objective"


class Watch(enum.IntEnum):
    # The passes of a probe.
    PROBING = -1
    NOTHING = 0
    # Hooks on activations and autograd Functions, which may start after a warm-up.
    GRAPH = 1
    # Also every operator, so that a tensor is copied before it is written.
    OPERATORS = 2


@dataclass
class Place:
    """Where an attempt is, or where it failed."""

    index: int = 0
    phase: str = "before the first forward"


class Passes:
    """The microbatches after the first `real` are padding.

    `snapshots` are from before the attempt, and `watch` says how closely to look at the user's code.
    """

    def __init__(
        self,
        plan: StepPlan,
        call_log: CallLog,
        snapshots: list[Snapshot],
        take: Take,
        real: int,
        watch: Watch,
        around: Around,
        context: Context | None,
    ) -> None:
        self.context = context
        self.call_log, self.real, self.place, self._around = call_log, real, Place(), around
        self._plan, self._snapshots, self._take, self._watch = plan, snapshots, take, watch
        self._declarations = plan.layout._declarations
        self._before_padding: list[Snapshot] = []
        self._padding_shared = self._in_forward = self._own_backward = self._saw_checkpoint = False
        self._written_in_forward: set[object] = set()
        # Whether a backward inside the user's function has left a gradient that cannot be weighed.
        self.unweighed = False
        self.wide_sums: long_sums.WideSums | None = None
        # Given a microbatch's index, the loss of one that had none at the end of its forward.
        self.before_backward: Callable[[int], torch.Tensor | None] = lambda index: None

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        self._training = torch.is_grad_enabled()
        self._without_grad = self._plan.accumulated_by_autograd if self._training else []
        self._declarations.start(driven=True)
        with register_optimizer_step_pre_hook(self._refuse_optimizer):
            yield
        self.place.phase = "after the last microbatch"
        if self._declarations.watching:
            self._declarations.used = set(self.call_log.members.values())
        self._undo_padding()

    def turn(self, index: int, count: int) -> Turn:
        """A probe's microbatches have different weights, so each stands alone."""
        alone = self._watch == Watch.PROBING
        return Turn(first=alone or index == 0, last=alone or index == count - 1, real=index < self.real, probing=alone)

    def _refuse_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        trained = set(map(id, self._plan.trained.params)) if self._training else ()
        if any(id(param) in trained for group in optimizer.param_groups for param in group["params"]):
            raise ValueError(
                f"{type(optimizer).__name__}.step() was called inside loss_fn or a gradient hook, where it would step "
                "on one microbatch's sum. Remove that call: the Step steps the optimizer."
            )

    @contextlib.contextmanager
    def around_microbatch(self, microbatch: Any, index: int) -> Iterator[Any]:
        """In a plain loop. Yields what to give the user's function."""
        self._keep_before_padding(None, index)
        if self.context is None:
            yield microbatch
            return
        self.place.index, self.place.phase = index, "in the forward"
        with entered(self.context, microbatch, self._before_write if self._watch == Watch.OPERATORS else None) as own:
            yield own

    def _keep_before_padding(self, stage: nn.Module | None, index: int) -> None:
        if index != self.real:
            return
        plan = self._plan
        self._snapshots[0].notice_writes()
        layers = plan.layers(stage)
        own = {id(param) for layer in layers for param in layer._parameters.values()}
        params = [param for param in plan.watched_params if id(param) in own]
        self._before_padding.append(
            Snapshot(plan.observed.writes, layers, params, first=self._watch == Watch.OPERATORS)
        )

    @contextlib.contextmanager
    def around_forward(self, stage: nn.Module | None, index: int) -> Iterator[Callable[[object], None]]:
        """Yields a function to call with the output."""
        plan, log, made = self._plan, self.call_log, len(self.call_log.calls)
        if stage is not None:
            self._keep_before_padding(stage, index)
        with self._forward_or_loss(index):
            yield plan.observed.note_graph if self._watch >= Watch.GRAPH and self._training else lambda output: None
        calls = log.calls[made:]
        if self._declarations.watching:
            for channel in {call.channel for call in calls if call.op.startswith("alltoall")}:
                self._declarations.note_all_to_all(log.members[channel])
        if index >= self.real:
            self._padding_shared |= any(map(self._shares_rows, calls))

    def _shares_rows(self, call: Call) -> bool:
        """Whether a row that is there twice changes what other data ranks get from this call."""
        # FSDP gathers weights, and experts are sent tokens that come back.
        sharing = ("allreduce", "reduce_", *(() if self._plan.gathers_weights else ("allgather", "_allgather")))
        is_extreme = call.args.get("reduce_op") in (dist.ReduceOp.MAX.value, dist.ReduceOp.MIN.value)
        among = set(self._plan.layout._global.data).intersection(self.call_log.members[call.channel])
        return call.op.startswith(sharing) and not is_extreme and len(among) > 1

    def _undo_padding(self) -> None:
        for snapshot in self._before_padding:
            changed = snapshot.restore()
            self._plan.require_kept([snapshot], "A padding microbatch cannot be undone")
            if changed and self._padding_shared and self._training:
                raise ValueError(
                    "This rank has too few rows and pads with a copy of some, but the model's forward both shares "
                    "values with the other ranks and keeps state, as SyncBatchNorm does, so the padding would be "
                    "counted. Give every data rank as many microbatches as the others."
                )

    @contextlib.contextmanager
    def _forward_or_loss(self, index: int) -> Iterator[None]:
        """In a plain loop the one lies within the other."""
        if self._in_forward:
            yield
            return
        self.place.index, self.place.phase, self._in_forward = index, "in the forward", True
        with label("forward", index), self._around(index), self.watched():
            yield
        self._in_forward = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        if self._watch < Watch.GRAPH:
            yield
            return
        observed, operators = self._plan.observed, OperatorWatch(self._before_write)
        try:
            with (
                operators if self._watch == Watch.OPERATORS else contextlib.nullcontext(),
                observed.noting_tensor_hooks(),
            ):
                yield
        finally:
            observed.saw_fp16 |= operators.saw_fp16
            self._saw_checkpoint |= operators.saw_checkpoint

    def _before_write(self, storage: int) -> None:
        for engine in self._plan.engines:
            engine.before_write(storage)
        for snapshot in (*self._snapshots, *self._before_padding):
            self._written_in_forward.update(snapshot.tensors.before_write(storage))

    @contextlib.contextmanager
    def around_loss(self, index: int) -> Iterator[Callable[[object], torch.Tensor | None]]:
        """Around the user's function. Yields a function that takes its result, and gives what to call backward on.

        The earlier microbatches' gradients are out of its reach meanwhile. So a `zero_grad()` in it does no harm, and
        what a backward of its own leaves can be weighed as the loss is.
        """
        plan, factor = self._plan, 1.0

        def take(result: object) -> torch.Tensor | None:
            nonlocal factor
            loss, factor = self._take(result, index < self.real)
            if self._watch >= Watch.GRAPH:
                plan.observed.note_graph(loss)
            return loss

        params = plan.hidden_from_loss if self._training else []
        earlier = [param.grad for param in params] if index else None
        flat = self._flat_gradients() if self._training and index else []
        for param in params if earlier else ():
            param.grad = None
        self._own_backward, plan.weighed_by = False, 1.0
        with wrap(torch.autograd, backward=self._note_backward), self._forward_or_loss(index):
            yield take
        factor = 1.0 if factor == plan.weighed_by else factor / (plan.weighed_by or 1)
        own = [(param, grad) for param in params if (grad := param.grad) is not None]
        for param, grad in zip(params, earlier, strict=True) if earlier else ():
            param.grad = grad
        for param, grad in own:
            weighed = grad if factor == 1 else grad * factor
            param.grad = weighed if not earlier or param.grad is None else param.grad + weighed
        self.unweighed |= self._own_backward and factor != 1 and plan.needs_every_backward
        if self.unweighed and self._watch != Watch.PROBING:
            raise ValueError(
                "loss_fn calls backward() itself, and under FSDP or ZeRO that gradient cannot be scaled with the loss, "
                "nor switched off for padding. Return the whole loss, and checkpoint the part that needs the memory."
            )
        if not self._own_backward and any(is_cleared() for is_cleared in flat):
            raise ValueError("loss_fn calls zero_grad(), which drops the earlier microbatches' gradients. Remove it.")

    def _flat_gradients(self) -> list[Callable[[], bool]]:
        """FSDP1's cannot be taken away from it. For each of its units, a test of whether they have been cleared."""
        units = self._plan.flat_units
        unused = set[int]().union(*(engine.usage().unused for engine in self._plan.engines)) if units else set()

        def is_cleared(held: list[tuple[torch.Tensor, torch.Tensor, int]], all_used: bool) -> bool:
            # FSDP1 itself drops an unused parameter's gradient, and writes zeros to the memory that they all share.
            return bool(held) and all(p.grad is None or (all_used and grad._version != then) for p, grad, then in held)

        held = [
            [(p, p.grad, p.grad._version) for p in unit if p.grad is not None and id(p) not in unused] for unit in units
        ]
        all_used = [all(p.requires_grad and id(p) not in unused for p in unit) for unit in units]
        return [functools.partial(is_cleared, *pair) for pair in zip(held, all_used, strict=True)]

    def _note_backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        trains = reaches_parameters(tensors, kwargs.get("inputs"))
        self._own_backward |= trains
        with contextlib.ExitStack() as stack:
            if trains:
                stack.enter_context(patch(torch.autograd, backward=backward))  # A checkpoint's own is part of this one.
                for engine in self._plan.engines:
                    stack.enter_context(engine.around_extra_backward())
            backward(tensors, *args, **kwargs)

    @contextlib.contextmanager
    def around_backward(self) -> Iterator[None]:
        # Some operators take another path under watch, and a checkpoint must run the forward again as it ran before.
        watched = self._watch == Watch.OPERATORS and (self._plan.observed.has_hooks or self._saw_checkpoint)
        self.place.phase = "in the backward"
        with label("backward"), OperatorWatch(self._refuse_write) if watched else contextlib.nullcontext():
            yield
        aliases.separate(self._without_grad)
        self._without_grad = [param for param in self._without_grad if param.grad is None]
        if self.wide_sums is not None:
            self.wide_sums.after_backward()

    def _refuse_write(self, storage: int) -> None:
        """A checkpoint runs the forward again, with whatever that writes."""
        written = set(self._snapshots[0].tensors.before_write(storage)) - self._written_in_forward
        if moved := [i for i in self._plan.trained.indices if id(self._plan.params[i]) in written] if written else []:
            raise ValueError(
                f"A gradient hook changes '{self._plan.name(moved[0])}' during the backward, where it sees one "
                "microbatch's sum. Remove it: the Step steps the optimizer."
            )
