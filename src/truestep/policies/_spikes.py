"""Skipping a step whose loss or norm stands out."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from truestep.policies._base import Policy, number, whole_number


class Spikes(Policy):
    """Skip a step whose loss or norm is over `sigmas` standard deviations above the mean of the last `window`.

    It starts once the window is half full. Skipped values stay in the window, so that a lasting rise is soon accepted.
    The rule is OLMo-core's.

    >>> Step(model, optimizer, skip=policies.Spikes())(loss_fn, batch).applied
    True
    """

    def __init__(self, window: int = 128, *, sigmas: float = 6.0) -> None:
        self._window, self._sigmas = whole_number(window, "window", 2), number(sigmas, "sigmas", 0, math.inf)
        self._load({"loss": [], "norm": []})
        super().__init__(window=self._window, sigmas=self._sigmas)

    def _reason(self, loss: float | None, norm: float) -> str | None:
        """Record a finite step, and say why to skip it."""
        values = {"norm": norm} if loss is None else {"loss": loss, "norm": norm}
        spikes = [reason for what, value in values.items() if (reason := self._spike(what, value))]
        for what, value in values.items():
            self._history[what].append(value)
        return f"spike ({'; '.join(spikes)})" if spikes else None

    def _spike(self, what: str, value: float) -> str | None:
        earlier = self._history[what]
        if len(earlier) < max(2, self._window // 2):
            return None
        mean = math.fsum(earlier) / len(earlier)
        deviation = math.sqrt(math.fsum((other - mean) ** 2 for other in earlier) / (len(earlier) - 1))
        limit = mean + self._sigmas * deviation
        spiked = value > limit and not math.isclose(value, limit)
        return f"the {what} is {value:.4g}, against a mean of {mean:.4g} and a limit of {limit:.4g}" if spiked else None

    def _state(self) -> dict[str, Any]:
        return {what: list(values) for what, values in self._history.items()}

    def _load(self, state: Mapping[str, Any]) -> None:
        self._history: dict[str, deque[float]] = {
            what: deque(map(float, state[what]), self._window) for what in ("loss", "norm")
        }
