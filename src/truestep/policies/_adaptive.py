"""Clipping rules that learn their limit from earlier norms.

None of them records a norm of zero. It says nothing about the scale of the gradients, and a limit of zero that was
learnt from it would never rise again.
"""

from __future__ import annotations

import bisect
import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any

from truestep._norm.clip import checked_limit
from truestep._norm.gradients import Gradients, Weights
from truestep.policies._base import Clip, factor_above, number, whole_number


class AutoClip(Clip):
    """AutoClip (arXiv 2007.14469): clip to a percentile of the last `window` unclipped norms, this one included.

    >>> step = Step(model, optimizer, clip=policies.AutoClip(percentile=10))
    >>> first = step(loss_fn, batch)
    >>> first.clipped_norm == first.grad_norm
    True
    """

    def __init__(self, percentile: float = 10.0, *, window: int = 10_000) -> None:
        self._percentile = number(percentile, "percentile", 0, 100)
        self._window = whole_number(window, "window", 1)
        self._load({"norms": []})
        super().__init__(percentile=self._percentile, window=self._window)

    def _clip(self, gradients: Gradients) -> None:
        if not gradients.norm:
            return
        if len(self._norms) == self._window:
            del self._sorted[bisect.bisect_left(self._sorted, self._norms[0])]
        self._norms.append(gradients.norm)
        bisect.insort(self._sorted, gradients.norm)
        position = (len(self._sorted) - 1) * self._percentile / 100
        below, above = self._sorted[math.floor(position)], self._sorted[math.ceil(position)]
        gradients.multiply(factor_above(gradients.norm, below + (above - below) * (position % 1)))

    def _state(self) -> dict[str, Any]:
        return {"norms": list(self._norms)}

    def _load(self, state: Mapping[str, Any]) -> None:
        self._norms: deque[float] = deque(map(float, state["norms"]), self._window)
        self._sorted: list[float] = sorted(self._norms)


class ZClip(Clip):
    """ZClip (arXiv 2504.02507): pull a norm that is far above its moving average back towards it.

    Args:
        alpha: How much of the moving mean and variance each step keeps.
        threshold: The z-score above which a norm is a spike.
        warmup: The steps from which the mean and variance start. They are clipped at `max_norm` alone.
        max_norm: A fixed limit on top.

    >>> Step(model, optimizer, clip=policies.ZClip())(loss_fn, batch).clipped_norm <= 1
    True
    """

    def __init__(self, alpha: float = 0.97, *, threshold: float = 2.5, warmup: int = 25, max_norm: float = 1.0) -> None:
        self._alpha, self._threshold = number(alpha, "alpha", 0, 1), checked_limit(threshold, "threshold")
        self._warmup, self._max_norm = whole_number(warmup, "warmup", 1), checked_limit(max_norm, "max_norm")
        self._first_norms: list[float] = []
        self._moments: tuple[float, float] | None = None
        super().__init__(alpha=self._alpha, threshold=self._threshold, warmup=self._warmup, max_norm=self._max_norm)

    def _clip(self, gradients: Gradients) -> None:
        if norm := gradients.norm:
            gradients.multiply(factor_above(norm, min(self._record(norm), self._max_norm)))

    def _record(self, norm: float) -> float:
        """Returns the norm with any spike taken out."""
        if self._moments is None:
            self._first_norms.append(norm)
            if len(self._first_norms) >= self._warmup:
                self._moments = statistics.fmean(self._first_norms), statistics.pvariance(self._first_norms)
                self._first_norms = []
            return norm
        (mean, variance), alpha = self._moments, self._alpha
        z = (norm - mean) / (math.sqrt(variance) + 1e-6)
        kept = mean + self._threshold**2 * math.sqrt(variance) / z if z > self._threshold else norm
        mean = alpha * mean + (1 - alpha) * kept
        self._moments = mean, alpha * variance + (1 - alpha) * (kept - mean) ** 2
        return kept

    def _state(self) -> dict[str, Any]:
        return {"first_norms": self._first_norms, "moments": self._moments}

    def _load(self, state: Mapping[str, Any]) -> None:
        moments = state["moments"]
        self._first_norms = list(map(float, state["first_norms"]))
        self._moments = moments and (float(moments[0]), float(moments[1]))


class AdaGC(Clip):
    """AdaGC (arXiv 2502.11034): clip each parameter to a moving average of its own clipped norms.

    A parameter whose first gradient comes after the warm-up is clipped at `max_norm` once, and starts from there.

    Args:
        ratio: How far above its average a parameter's norm may be.
        beta: How much of the average each step keeps.
        warmup: The steps that are clipped globally, and whose smallest clipped norms start the averages.
        max_norm: The limit in those steps.

    >>> Step(model, optimizer, clip=policies.AdaGC())(loss_fn, batch).clipped_norm <= 1
    True
    """

    def __init__(self, ratio: float = 1.04, *, beta: float = 0.99, warmup: int = 100, max_norm: float = 1.0) -> None:
        self._ratio, self._beta = number(ratio, "ratio", 1, math.inf), number(beta, "beta", 0, 1)
        self._warmup, self._max_norm = whole_number(warmup, "warmup", 0), number(max_norm, "max_norm", 1e-30, math.inf)
        self._load({"steps": 0, "references": {}})
        super().__init__(ratio=self._ratio, beta=self._beta, warmup=self._warmup, max_norm=self._max_norm)

    def _bind(self, weights: Weights) -> None:
        weights.require_apart("AdaGC")

    def _clip(self, gradients: Gradients) -> None:
        references, norms = self._references, {name: norm for name, norm in gradients.norms().items() if norm}
        self._steps += 1
        if self._steps <= self._warmup:
            factor = factor_above(gradients.norm, self._max_norm)
            references |= {name: min(norm * factor, references.get(name, math.inf)) for name, norm in norms.items()}
            gradients.multiply(factor)
            return
        clipped = {
            name: min(norm, self._ratio * references[name] if name in references else self._max_norm)
            for name, norm in norms.items()
        }
        for name, norm in clipped.items():
            references[name] = self._beta * references.get(name, norm) + (1 - self._beta) * norm
        gradients.multiply_each({name: clipped[name] / norm for name, norm in norms.items()})

    def _state(self) -> dict[str, Any]:
        return {"steps": self._steps, "references": self._references}

    def _load(self, state: Mapping[str, Any]) -> None:
        self._steps: int = int(state["steps"])
        self._references: dict[str, float] = {name: float(norm) for name, norm in dict(state["references"]).items()}
