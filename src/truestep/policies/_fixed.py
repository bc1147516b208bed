"""Clipping rules without a history."""

from __future__ import annotations

import math
from collections.abc import Mapping

from truestep._norm.clip import checked_limit, clip_factor
from truestep._norm.gradients import Gradients, Weights
from truestep._norm.scope import checked_order
from truestep._norm.units import UnitClipper
from truestep.policies._base import Clip


class Norm(Clip):
    """Clip the global norm of any order, as `clip_grad_norm_` does. The report's norms stay L2.

    >>> report = Step(model, optimizer, clip=policies.Norm(0.01, norm_type=float("inf")))(loss_fn, batch)
    >>> report.clipped_norm < report.grad_norm
    True
    """

    def __init__(self, limit: float, norm_type: float = 2.0) -> None:
        self._limit, self._norm_type = checked_limit(limit, "clip"), checked_order(norm_type)
        super().__init__(limit=self._limit, norm_type=self._norm_type)

    def _clip(self, gradients: Gradients) -> None:
        gradients.multiply(clip_factor(gradients.ordered_norm, self._limit))


class Groups(Clip):
    """`clip={pattern: limit}`. A parameter belongs to the first pattern that matches it, or is left alone."""

    def __init__(self, limits: Mapping[str, float]) -> None:
        if not limits or not all(isinstance(pattern, str) for pattern in limits):
            raise ValueError("clip= as a dict takes patterns and limits, such as {'encoder.*': 1.0, '*': 5.0}.")
        self._limits = {pattern: checked_limit(limit, f"clip['{pattern}']") for pattern, limit in limits.items()}
        self._members: dict[str, list[str]] = {}
        super().__init__(limits=self._limits)

    def _bind(self, weights: Weights) -> None:
        weights.require_apart("clip={pattern: limit}")
        taken: set[str] = set()
        for pattern in self._limits:
            self._members[pattern] = [name for name in weights.matching(pattern) if name not in taken]
            if not self._members[pattern]:
                raise ValueError(f"All that '{pattern}' matches in clip= belongs to earlier patterns. Put it first.")
            taken.update(self._members[pattern])

    def _clip(self, gradients: Gradients) -> None:
        norms, factors = gradients.norms(), dict[str, float]()
        for pattern, names in self._members.items():
            norm = math.hypot(*(norms.get(name, 0.0) for name in names))
            factors |= dict.fromkeys(names, clip_factor(norm, self._limits[pattern]))
        gradients.multiply_each(factors)


class Value(Clip):
    """Clamp every element to [-limit, limit]. The norm afterwards costs a second read and collective.

    >>> Step(model, optimizer, clip=policies.Value(0.01))(loss_fn, batch).clipped_norm <= 0.01 * 4**0.5
    True
    """

    def __init__(self, limit: float) -> None:
        self._limit = checked_limit(limit, "limit")
        super().__init__(limit=self._limit)

    def _clip(self, gradients: Gradients) -> None:
        gradients.clamp(self._limit)


class AGC(Clip):
    """Adaptive gradient clipping (arXiv 2102.06171): cap each output unit's gradient norm by that of its weights.

    A unit is a slice along dimension 0; a vector or a scalar is one unit. The cap is `ratio * max(‖weights‖, floor)`.

    Args:
        ratio: The paper's λ.
        floor: Lets a unit that starts at zero move.
        cut_along: `{pattern: dim}` for the parameters in the layout's `sharded=`, whose tensors do not say how they
            are cut. `None` for a dim means that each rank holds tensors of its own, such as whole experts.

    >>> report = Step(model, optimizer, clip=policies.AGC())(loss_fn, batch)
    >>> report.clipped_norm < report.grad_norm
    True
    """

    def __init__(
        self, ratio: float = 0.01, *, floor: float = 1e-3, cut_along: Mapping[str, int | None] | None = None
    ) -> None:
        self._ratio, self._floor = checked_limit(ratio, "ratio"), checked_limit(floor, "floor")
        self._cut_along = dict(cut_along or {})
        self._clipper: UnitClipper | None = None
        super().__init__(ratio=self._ratio, floor=self._floor, cut_along=self._cut_along)

    def _bind(self, weights: Weights) -> None:
        weights.require_apart("AGC")
        for pattern in self._cut_along:
            weights.matching(pattern)
        self._clipper = weights.unit_clipper(self._cut_along)

    def _clip(self, gradients: Gradients) -> None:
        assert self._clipper is not None
        gradients.cap_units(self._clipper, self._ratio, self._floor)
