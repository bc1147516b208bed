"""What a step asks of whatever moves the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from truestep._engines.base import Dtypes
from truestep._norm.sums import LocalGradients
from truestep._precision.masters import Masters


class Trained(NamedTuple):
    """The optimizers' parameters that require a gradient, in the layout's order."""

    # Into the layout's parameters.
    indices: tuple[int, ...]
    params: list[torch.Tensor]
    dtypes: Dtypes
    # The indices of those of which other ranks hold the same values.
    copied: frozenset[int]


class Updater(Protocol):
    """Torch optimizers, or the engines that step their own. A step calls the last four methods in their order."""

    masters: Sequence[Masters]

    def parameters(self) -> list[list[torch.Tensor]]:
        """Each optimizer's parameters as they are now, frozen ones included."""

    def plan(self, trained: Trained) -> None:
        """Called before the first step, and whenever the trained parameters have changed."""

    def reserve_state(self) -> list[torch.Tensor]:
        """Blocks as large as the state that the optimizers have yet to allocate."""

    def gradients(self) -> list[torch.Tensor | None]:
        """This rank's values of each trained parameter's reduced gradient."""

    def hand_over(
        self, gradients: LocalGradients, reached: Sequence[float]
    ) -> contextlib.AbstractContextManager[LocalGradients]:
        """Give the optimizers what one process would: no gradient for a parameter that no rank `reached`."""

    def step(self, gradients: LocalGradients) -> None:
        """Step on what was handed over, each gradient times its factor."""

    def record(self, *, applied: bool, norm: float, loss: float | None) -> None:
        """End a step, applied or skipped."""
