"""Loss scaling for fp16."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any


class LossScale:
    """A loss scale that backs off on overflow and grows again after a quiet stretch.

    The scale applies to the mean loss, so the value needed depends neither on the token count nor on the microbatch.

    Args:
        initial: The first scale.
        growth: The factor after `interval` applied steps in a row.
        backoff: The factor after an overflow.
        interval: See `growth`.
        hysteresis: The overflows needed, since the scale last grew, before it backs off.
        floor: The scale never backs off below this. By default 1, or the first scale if that is less.

    >>> step = Step(model, optimizer, loss_scale=LossScale(1024, interval=1))
    >>> [step(loss_fn, batch).loss_scale for _ in range(2)]
    [1024.0, 2048.0]
    """

    def __init__(
        self,
        initial: float = 2.0**16,
        *,
        growth: float = 2.0,
        backoff: float = 0.5,
        interval: int = 2000,
        hysteresis: int = 1,
        floor: float | None = None,
    ) -> None:
        floor = min(1.0, initial) if floor is None else floor
        requirements = {
            f"The loss scale must be above 0 and finite, not {initial}.": 0 < initial < math.inf,
            f"growth must be 1 or more, not {growth}.": 1 <= growth < math.inf,
            f"backoff must be above 0 and at most 1, not {backoff}.": 0 < backoff <= 1,
            f"interval must be 1 or more, not {interval}.": interval >= 1,
            f"hysteresis must be 1 or more, not {hysteresis}.": hysteresis >= 1,
            f"floor must be above 0 and at most the first scale, not {floor}.": 0 < floor <= initial,
        }
        if broken := [message for message, met in requirements.items() if not met]:
            raise ValueError(broken[0])
        self.scale = float(initial)
        self._growth, self._backoff, self._interval = growth, backoff, interval
        self._hysteresis, self._floor = hysteresis, float(floor)
        self._quiet = self._overflows = 0

    @property
    def _is_dynamic(self) -> bool:
        return (self._growth, self._backoff) != (1, 1)

    def _update(self, *, overflow: bool) -> None:
        if overflow:
            self._quiet, self._overflows = 0, self._overflows + 1
            if self._overflows >= self._hysteresis:
                self.scale = max(self.scale * self._backoff, self._floor)
            return
        self._quiet += 1
        if self._quiet >= self._interval:
            self._quiet = self._overflows = 0
            if self.scale * self._growth < 2.0**127:  # Beyond that the scaled loss overflows float32 itself.
                self.scale *= self._growth

    def _state(self) -> dict[str, Any]:
        return {"scale": self.scale, "quiet": self._quiet, "overflows": self._overflows} if self._is_dynamic else {}

    def _load(self, state: Mapping[str, Any]) -> None:
        if not self._is_dynamic:
            return
        scale, quiet, overflows = float(state["scale"]), int(state["quiet"]), int(state["overflows"])
        if not 0 < scale < math.inf:
            raise ValueError(f"its loss scale is {scale}")
        self.scale, self._quiet, self._overflows = max(scale, self._floor), quiet, overflows
