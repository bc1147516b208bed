"""A Step under a framework: its wrapped optimizers, its loss scale, its batches and its checkpoints."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from truestep._compat import patch
from truestep._engines.base import OptimizerEngine
from truestep._frameworks import checkpoints, repeats
from truestep._optimizers import accelerate, lightning
from truestep.policies import LossScale


class GradScalerScale(LossScale):
    """A loss scale that is kept in a framework's `GradScaler`, so that the framework's checkpoints hold it."""

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        self._scaler = scaler
        self._read()

    def _read(self) -> None:
        state = self._scaler.state_dict()
        growth, backoff, interval = state["growth_factor"], state["backoff_factor"], state["growth_interval"]
        super().__init__(state["scale"], growth=growth, backoff=backoff, interval=interval)
        self._quiet = state["_growth_tracker"]

    def _write(self) -> None:
        self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": self.scale, "_growth_tracker": self._quiet})

    def _update(self, *, overflow: bool) -> None:
        super()._update(overflow=overflow)
        self._write()

    def _load(self, state: Mapping[str, Any]) -> None:
        super()._load(state)
        self._write()

    def __copy__(self) -> LossScale:
        """A trial load goes into a copy, and must not reach the scaler."""
        return LossScale(self.scale, growth=self._growth, backoff=self._backoff)


class Wrappers:
    """The frameworks around a Step's optimizers. With plain optimizers there are none, and this does nothing."""

    def __init__(self, given: list[Any], loss_scale: LossScale | None) -> None:
        found = [accelerate.find(each) or lightning.find(each) for each in given]
        self._wrappers = [wrapper for wrapper in found if wrapper is not None]
        pairs = zip(given, found, strict=True)
        self.optimizers = [
            wrapper.optimizer if wrapper else each
            for each, wrapper in pairs
            if not wrapper or wrapper.optimizer is not None
        ]
        self._scaler = next(
            (wrapper.scaler for wrapper in self._wrappers if wrapper.scaler and wrapper.scaler.is_enabled()), None
        )
        self.loss_scale = GradScalerScale(self._scaler) if loss_scale is None and self._scaler else loss_scale
        self._scaling: contextlib.ExitStack | None = None
        # Set by an adapter whose batches are whole accumulation windows, with each row once.
        self.under_adapter = False
        self.repeats = repeats.Repeats()
        self._engines: Sequence[OptimizerEngine] = ()
        self._saved: tuple[checkpoints.Steps, checkpoints.Resumable] | None = None

    def attach(self, state: checkpoints.Resumable, engines: Sequence[OptimizerEngine]) -> None:
        """Put the Step's state into the framework's checkpoints, and take it from one that has just been loaded."""
        self._engines = engines
        saved = [engine.optimizers()[-1] for engine in engines] or self.optimizers
        # A script may pass the optimizer that is inside the framework's wrapper.
        if saved and saved[0] is not None and (engines or sys.modules.keys() & {"accelerate", "lightning"}):
            self._saved = checkpoints.steps_of(saved[0], keep=True), state
            self._saved[0].add(state)

    def own_rows(self, batch: Any, layers: Callable[[], Iterable[nn.Module]], *, training: bool) -> Any:
        """The batch without the rows that a loader has repeated. Raises on all ranks if it is no whole share."""
        if self.under_adapter:
            return batch
        configured = [each.accumulation_steps() for each in self._wrappers]
        steps = max(configured + [engine.accumulation_steps() for engine in self._engines], default=1)
        if training and steps > 1:
            raise ValueError(
                f"gradient_accumulation_steps is {steps}, but step(...) updates the weights at every call. Set it to "
                f"1, remove accumulate() if you use it, and enlarge the batch {steps} times: the step splits it."
            )
        repeats.require_even_loops()
        return self.repeats.left_out(batch, layers)[0]

    def start(self) -> None:
        """Before a step's first loss is scaled. Until `stop`, the framework's `backward` does not scale it again."""
        if self._scaler is not None and self._scaling is None:
            if isinstance(self.loss_scale, GradScalerScale):
                self.loss_scale._read()  # The framework may have loaded a checkpoint.
            self._scaling = contextlib.ExitStack()
            self._scaling.enter_context(patch(self._scaler, scale=lambda loss: loss))

    def stop(self) -> None:
        if self._scaling is not None:
            self._scaling.close()
            self._scaling = None

    def check(self, *, counted: bool = False) -> None:
        if not self.under_adapter:
            repeats.require_even_loops()
        for wrapper in self._wrappers:
            wrapper.check(counted=counted)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for wrapper in self._wrappers:
                stack.enter_context(wrapper.stepping())
            yield

    def finished(self, *, applied: bool) -> None:
        if self._saved is not None:
            self._saved[0].stepped(self._saved[1])
        for wrapper in self._wrappers:
            wrapper.finished(applied=applied)
