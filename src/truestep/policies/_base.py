"""What all policies have in common."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from truestep._norm.clip import clip_factor
from truestep._norm.gradients import Gradients, Weights


class Policy:
    """A rule with a history that is the same on every rank, and is saved as JSON in `Step.state_dict()`."""

    def __init__(self, **settings: object) -> None:
        self._settings = settings

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._settings.items())})"

    def _state(self) -> dict[str, Any]:
        return {}

    def _load(self, state: Mapping[str, Any]) -> None:
        pass


class Clip(Policy):
    """Sees only the steps that are applied."""

    _norm_type = 2.0

    def _bind(self, weights: Weights) -> None:
        """Called on every rank when the Step is built."""

    def _clip(self, gradients: Gradients) -> None:
        raise NotImplementedError


def factor_above(norm: float, limit: float) -> float:
    """For a limit that is often the norm itself, where torch's 1e-6 would shrink a gradient that is within it."""
    return clip_factor(norm, limit) if norm > limit else 1.0


def number(value: Any, keyword: str, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise ValueError(f"{keyword} must be a number from {least:g} to {most:g}, not {value!r}.")
    return float(value)


def whole_number(value: Any, keyword: str, least: int, also: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{keyword} must be a whole number from {least} up{also}, not {value!r}.")
    return int(value)
