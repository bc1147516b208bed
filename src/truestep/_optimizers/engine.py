"""Stepping the engines that keep the gradients and their optimizer themselves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from truestep import _kernels
from truestep._engines.base import OptimizerEngine, Scaler
from truestep._norm.sums import LocalGradients
from truestep._optimizers.updater import Trained, settings_checksum
from truestep._precision.masters import Masters
from truestep._recovery import memory
from truestep._torch.optimizers import Span
from truestep.policies import LossScale


class EngineUpdater:
    """The `Updater` of `OptimizerEngine`s. `optimizers` are those that the user passed, if any."""

    masters: Sequence[Masters] = ()

    def __init__(self, engines: Sequence[OptimizerEngine], optimizers: Sequence[object], **_: object) -> None:
        self._engines = engines
        if not {id(own) for engine in engines for own in engine.optimizers()}.issuperset(map(id, optimizers)):
            raise ValueError(
                f"A {engines[0].name} engine steps its own optimizer, and no other can be stepped with it. Call "
                "Step(engine) with no optimizer."
            )

    def clip(self) -> float | None:
        """The limit that the engines' configs state, if they state one."""
        limits = {engine.configured_clip for engine in self._engines}
        if len(limits) > 1:
            raise ValueError(
                f"The {self._engines[0].name} engines differ in their gradient_clipping, and a Step takes one norm of "
                "them all. Pass clip=, with a limit for each pattern if need be, or give each engine its own Step."
            )
        return limits.pop()

    def loss_scale(self) -> LossScale | None:
        """The one that the engines are configured with."""
        scaler = next(filter(None, (engine.scaler() for engine in self._engines)), None)
        return None if scaler is None else LossScale() if scaler == "dynamic" else _EngineScale(scaler)

    def parameters(self) -> list[list[torch.Tensor]]:
        return [engine.trained() for engine in self._engines]

    def plan(self, trained: Trained) -> None:
        self._indices, self._ids = trained.indices, list(map(id, trained.params))

    def settings_checksum(self) -> int:
        groups = ((engine, group) for engine in self._engines for group in engine.param_groups())
        return settings_checksum(
            (group, engine.zero_sum_weight * number) for number, (engine, group) in enumerate(groups, 1)
        )

    def reserve_state(self) -> list[torch.Tensor]:
        return memory.reserve_optimizer_state([engine.master_optimizer() for engine in self._engines], set())

    def gradients(self) -> list[torch.Tensor | None]:
        kept = {key: grad for engine in self._engines for key, grad in engine.gradients().items()}
        return list(map(kept.get, self._ids))

    @contextlib.contextmanager
    def hand_over(self, gradients: LocalGradients, reached: Sequence[float]) -> Iterator[LocalGradients]:
        factors = dict(zip(gradients.indices, gradients.factors, strict=True))
        gradients.tensors = []  # So that each is freed once its master has it.
        used = {key for key, is_used in zip(self._ids, reached, strict=True) if is_used}
        handed = {key: grad for engine in self._engines for key, grad in engine.hand_over(used).items()}
        held = {index: handed[key] for index, key in zip(self._indices, self._ids, strict=True) if key in handed}
        yield LocalGradients(tuple(held), list(held.values()), [factors.get(index, 1.0) for index in held])

    def step(self, gradients: LocalGradients, idle: Sequence[Span]) -> None:
        _kernels.scale_(gradients.tensors, gradients.factors)
        for engine in self._engines:
            engine.step()

    def record(self, *, applied: bool, norm: float, loss: float | None) -> None:
        for engine in self._engines:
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
