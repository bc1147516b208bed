"""What a step asks of whatever moves the weights."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, Protocol

import torch

from truestep._comm.checksums import PRIME
from truestep._engines.base import Dtypes
from truestep._norm.sums import LocalGradients
from truestep._precision.masters import Masters
from truestep._torch.optimizers import Span


class Trained(NamedTuple):
    """The optimizers' parameters that require a gradient, in the layout's order."""

    # Into the layout's parameters.
    indices: tuple[int, ...]
    params: list[torch.Tensor]
    dtypes: Dtypes
    # The indices of those of which other ranks hold the same values.
    copied: frozenset[int]
    # For each, a number that sums to zero over the ranks that train it.
    zero_sum_weights: list[int]


class Updater(Protocol):
    """Torch optimizers, or the engines that step their own. A step calls the last four methods in their order."""

    masters: Sequence[Masters]

    def parameters(self) -> list[list[torch.Tensor]]:
        """Each optimizer's parameters as they are now, frozen ones included."""

    def plan(self, trained: Trained) -> None:
        """Called before the first step, and whenever the trained parameters have changed."""

    def settings_checksum(self) -> int:
        """Sums to a multiple of `PRIME` over the ranks, if each weight has one learning rate and decay on all."""

    def reserve_state(self) -> list[torch.Tensor]:
        """Blocks as large as the state that the optimizers have yet to allocate."""

    def gradients(self) -> list[torch.Tensor | None]:
        """This rank's values of each trained parameter's reduced gradient."""

    def hand_over(
        self, gradients: LocalGradients, reached: Sequence[float]
    ) -> contextlib.AbstractContextManager[LocalGradients]:
        """Give the optimizers what one process would: no gradient for a parameter that no rank `reached`."""

    def step(self, gradients: LocalGradients, idle: Sequence[Span]) -> None:
        """Step on what was handed over, each gradient times its factor. The `idle` spans do not move."""

    def record(self, *, applied: bool, norm: float, loss: float | None) -> None:
        """End a step, applied or skipped."""


def settings_checksum(groups: Iterable[tuple[Mapping[str, Any], int]]) -> int:
    """Of parameter groups, each with a weight. A setting on an accelerator is left out, as reading it would wait."""
    total = 0
    for group, weight in groups:
        settings = [group.get(key) for key in ("lr", "weight_decay")] if weight else []
        numbers = [
            float(each)
            for each in settings
            if isinstance(each, Real) or (isinstance(each, torch.Tensor) and each.is_cpu)
        ]
        total += weight * zlib.crc32(f"{[f'{number:.6g}' for number in numbers]}".encode())
    return total % PRIME
