"""Each weight's sum of squares and count of zeros: this rank's part, and what the sum over the ranks says."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from truestep import _kernels
from truestep._comm.c10d import CPU
from truestep._layout.copies import Copies
from truestep._norm.measure import combine, rank_norms


@dataclass
class LocalGradients:
    """This rank's gradients once they are reduced. Times its factor, each is a piece of the summed gradient."""

    indices: tuple[int, ...] = ()
    tensors: list[torch.Tensor] = field(default_factory=list)
    factors: list[float] = field(default_factory=list)
    # The indices of the parameters that this rank's backward reached.
    reached: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class NormOptions:
    """What to take beside the L2 norms. The same on every rank, as it sets the size of the collective."""

    zeros: bool = False
    norm_type: float = 2.0


def local_sums(copies: Copies, gradients: LocalGradients, wanted: NormOptions) -> torch.Tensor:
    """A float64 vector to be summed over the ranks, and then read by `Sums`."""
    global_layout, norm_weights, tensors = (
        copies.global_layout,
        copies.norm_weights(gradients.indices),
        gradients.tensors,
    )
    factors = _on_device(gradients.factors, copies)
    if wanted.zeros:
        squares, zeros = _kernels.squares_and_zeros(tensors, copies.device)
    else:
        squares = _kernels.squares(tensors, copies.device)
    squares = squares * factors.square()
    reached, has_gradient = [0.0] * global_layout.wholes, [0.0] * len(global_layout.names)
    for placement in map(global_layout.placements.__getitem__, gradients.reached):
        reached[placement.whole] = has_gradient[placement.weight] = 1.0
    parts = [
        norm_weights.matrix @ squares,
        squares.new_zeros(len(global_layout.names)).index_add_(
            0, norm_weights.weights, squares * norm_weights.matrix[0]
        ),
        _on_device(reached + has_gradient, copies),
    ]
    if wanted.zeros:
        # Kept apart by whole, since the zeros that stand in for an unused parameter's gradient must not count.
        wholes = _on_device([global_layout.placements[index].whole for index in gradients.indices], copies).long()
        parts.append(squares.new_zeros(global_layout.wholes).index_add_(0, wholes, zeros * norm_weights.matrix[0]))
    if wanted.norm_type != 2:
        parts.append(rank_norms(copies, tensors, norm_weights.matrix[0], wanted.norm_type, factors))
    return torch.cat(parts)


def _on_device(values: list[float], copies: Copies) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64, device=CPU).to(copies.device, non_blocking=True)


class Sums:
    """The sum over the ranks of `local_sums`, on the host."""

    def __init__(self, vector: torch.Tensor, copies: Copies, wanted: NormOptions) -> None:
        self.names, wholes = copies.global_layout.names, copies.global_layout.wholes
        sizes = [3, len(self.names), wholes, len(self.names), wholes * wanted.zeros]
        watched, self.squares, reached, self._has_gradient, zeros, by_rank = vector.split(
            [*sizes, len(vector) - sum(sizes)]
        )
        self.total, self.drift, self.unchecked = watched.tolist()
        self.reached: list[float] = reached.tolist()
        self.zeros = round(float(zeros[reached > 0].sum())) if wanted.zeros else None
        # The norm of the wanted order.
        self.norm = math.sqrt(self.total) if wanted.norm_type == 2 else float(combine(by_rank, wanted.norm_type))

    def norms(self, factor: float = 1.0) -> dict[str, float]:
        """By name, for the weights that have a gradient."""
        found = zip(self.names, (self.squares.sqrt() * factor).tolist(), self._has_gradient.tolist(), strict=True)
        return {name: norm for name, norm, has_gradient in found if has_gradient}

    def nonfinite(self) -> list[str]:
        if math.isfinite(self.total):
            return []
        return [self.names[weight] for weight in (~self.squares.isfinite()).nonzero().flatten().tolist()]
