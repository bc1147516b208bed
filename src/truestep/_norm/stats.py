"""Statistics of each parameter's gradient, for the whole model on every rank."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import dataclass

from truestep._layout.layout import Layout
from truestep._norm.measure import sums_on_host
from truestep._norm.scope import Parameters, Scope
from truestep._norm.sums import NormOptions, Sums
from truestep._torch.dynamo import eager


@dataclass(frozen=True)
class GradStats:
    """Plain Python values, equal on every rank. Copies count once, and parameters without a gradient are left out.

    Attributes:
        norm: The L2 norm of the whole gradient.
        norms: Each parameter's L2 norm, by its name in the unwrapped model.
        zeros: The number of elements that are exactly zero.
        nonfinite: The names of the parameters whose gradient holds an inf or a NaN.

    >>> GradStats(5.0, {"mlp.up.weight": 3.0, "mlp.down.weight": 4.0}, 0, []).modules
    {'mlp': 5.0, 'mlp.up': 3.0, 'mlp.down': 4.0}
    """

    norm: float
    norms: dict[str, float]
    zeros: int
    nonfinite: list[str]

    @functools.cached_property
    def modules(self) -> dict[str, float]:
        """The norms rolled up into every module that contains them."""
        inside: dict[str, list[float]] = defaultdict(list)
        for name, norm in self.norms.items():
            for end in (position for position, letter in enumerate(name) if letter == "."):
                inside[name[:end]].append(norm)
        return {module: math.hypot(*norms) for module, norms in inside.items()}


def stats_of(sums: Sums, factor: float = 1.0) -> GradStats:
    assert sums.zeros is not None
    return GradStats(math.sqrt(sums.total) * factor, sums.norms(factor), sums.zeros, sums.nonfinite())


@eager
def grad_stats(model: Parameters, *, layout: Layout | None = None) -> GradStats:
    """Norms per parameter, the count of zeros, and the non-finite parameters, from one read and one all-reduce.

    Every rank of the layout's group (the world, without a layout) calls this. No gradient is gathered.

    >>> layer = torch.nn.Linear(2, 1)
    >>> layer(torch.tensor([0.0, 3.0])).backward()
    >>> stats = grad_stats(layer)
    >>> stats.norms, stats.zeros, stats.nonfinite
    ({'weight': 3.0, 'bias': 1.0}, 1, [])
    """
    sums, _ = sums_on_host(Scope(model, layout), NormOptions(zeros=True), "taking gradient statistics")
    return stats_of(sums)
