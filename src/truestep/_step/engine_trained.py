"""The trained parameters where an engine keeps the gradients and steps its optimizer itself."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from truestep import _kernels
from truestep._engines.base import OptimizerEngine, Scaler, optimizer_engines
from truestep._layout.layout import Layout
from truestep._layout.sync import Mode, Sync
from truestep._norm.sums import LocalGradients
from truestep._recovery import memory
from truestep._step.totals import Totals
from truestep._step.trained import Trained
from truestep.policies import LossScale


def trained_by(
    layout: Layout, optimizer: Any, grad_dtype: torch.dtype | None, reduce_dtype: torch.dtype | None
) -> Trained:
    """By the engines, if any has an optimizer of its own, and else by `optimizer`."""
    engines = optimizer_engines(layout._local.engines)
    if not engines:
        return Trained(layout, optimizer, grad_dtype, reduce_dtype)
    given = [] if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    if not {id(own) for engine in engines for own in engine.optimizers()}.issuperset(map(id, given)):
        raise ValueError(
            f"A {engines[0].name} engine steps its own optimizer, and no other can be stepped with it. Call "
            "Step(engine) with no optimizer."
        )
    return EngineTrained(layout, engines, grad_dtype, reduce_dtype)


class EngineTrained(Trained):
    def __init__(
        self,
        layout: Layout,
        engines: Sequence[OptimizerEngine],
        grad_dtype: torch.dtype | None,
        wire: torch.dtype | None,
    ) -> None:
        self._steppers = engines
        super().__init__(layout, None, grad_dtype, wire)

    def listed(self) -> list[torch.Tensor]:
        return [param for engine in self._steppers for param in engine.trained()]

    def require_optimizer(self) -> None:
        pass

    def configured(self, clip: object, loss_scale: LossScale | None) -> LossScale | None:
        for engine in self._steppers:
            if clip is None and engine.configured_clip:
                warnings.warn(
                    f"{engine.name}'s config asks for clipping at {engine.configured_clip}, which a Step does not "
                    f"apply. Pass clip={engine.configured_clip}, or clip=float('inf') for none.",
                    stacklevel=3,
                )
        scaler = next(filter(None, (engine.scaler() for engine in self._steppers)), None)
        if loss_scale is not None or scaler is None:
            return loss_scale
        return LossScale() if scaler == "dynamic" else _EngineScale(scaler)

    def sync(self, mode: Mode) -> Sync:
        if mode != "driven":
            self._steppers[0].before_own_backward(self.dtypes)
        return super().sync(mode)

    def reserve_state(self) -> list[torch.Tensor]:
        return memory.reserve_optimizer_state([engine.master_optimizer() for engine in self._steppers], set())

    def local_gradients(self, sync: Sync, *, driven: bool) -> LocalGradients:
        kept = {key: grad for engine in self._steppers for key, grad in engine.gradients().items()}
        reached = set(kept).union(*(engine.usage().reached for engine in self._steppers))
        reached.difference_update(sync.unused(), *(engine.usage().unused for engine in self._steppers))
        found = self._collect(kept, dict(zip(self.indices, sync.factors, strict=True)))
        found.reached = [index for index, param in zip(self.indices, self.params, strict=True) if id(param) in reached]
        return found

    def _collect(self, gradients: dict[int, torch.Tensor], factors: dict[int, float]) -> LocalGradients:
        held = {i: gradients[id(p)] for i, p in zip(self.indices, self.params, strict=True) if id(p) in gradients}
        return LocalGradients(tuple(held), list(held.values()), [factors.get(index, 1.0) for index in held])

    @contextlib.contextmanager
    def as_in_one_process(self, totals: Totals) -> Iterator[LocalGradients]:
        before, placements = totals.gradients, self._layout._global.placements
        reached = {id(p) for i, p in zip(self.indices, self.params, strict=True) if totals.reached[placements[i].whole]}
        before.tensors.clear()  # So that each is freed once its master has it.
        handed = {key: grad for engine in self._steppers for key, grad in engine.hand_over(reached).items()}
        yield self._collect(handed, dict(zip(before.indices, before.factors, strict=True)))

    def step(self, gradients: LocalGradients) -> None:
        _kernels.scale_(gradients.tensors, gradients.factors)
        for engine in self._steppers:
            engine.step()

    def record(self, *, applied: bool, norm: float, loss: float | None) -> None:
        for engine in self._steppers:
            engine.record(applied=applied, norm=norm, loss=loss)


class _EngineScale(LossScale):
    """It has no state: the engine's checkpoints hold that."""

    def __init__(self, scaler: Scaler) -> None:
        self._scaler, self._growth, self._backoff = scaler, 1, 1

    @property
    def scale(self) -> float:  # type: ignore[override]
        return self._scaler.read()

    def _update(self, *, overflow: bool) -> None:
        self._scaler.update(overflow)
