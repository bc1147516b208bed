"""Optimizers that Accelerate or Lightning has wrapped: stepping what is inside, and scaling the loss only once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from truestep._compat import patch
from truestep._optimizers import accelerate, lightning
from truestep._report import Report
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


# A saved state names its policies' classes, and is to load with or without a framework.
GradScalerScale.__name__ = LossScale.__name__


class Hosts:
    """The frameworks around a Step's optimizers. With plain optimizers there are none, and this does nothing."""

    def __init__(self, optimizer: Any, loss_scale: LossScale | None) -> None:
        given = [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        found = [accelerate.find(each) or lightning.find(each) for each in given]
        self._hosts = [host for host in found if host is not None]
        pairs = zip(given, found, strict=True)
        inner = [host.optimizer if host else each for each, host in pairs if not host or host.optimizer is not None]
        self.optimizers: list[Any] | None = inner or None
        self._scaler = next((host.scaler for host in self._hosts if host.scaler and host.scaler.is_enabled()), None)
        self.loss_scale = GradScalerScale(self._scaler) if loss_scale is None and self._scaler else loss_scale
        self._scaling: contextlib.ExitStack | None = None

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
        for host in self._hosts:
            host.check(counted=counted)

    def around(self, update: Callable[[], Report]) -> Report:
        """Run the update, and tell the frameworks how it went."""
        with contextlib.ExitStack() as stack:
            for host in self._hosts:
                stack.enter_context(host.stepping())
            report = update()
        for host in self._hosts:
            host.finished(applied=report.applied)
        return report
