"""The vector of the norm's one all-reduce: this rank's part of it, and what the sum over the ranks says."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from truestep import _kernels
from truestep._layout.copies import Copies, NormWeights


@dataclass
class LocalGradients:
    """This rank's gradients once they are reduced. Times its factor, each is a piece of the summed gradient."""

    indices: tuple[int, ...] = ()
    tensors: list[torch.Tensor] = field(default_factory=list)
    factors: list[float] = field(default_factory=list)
    # The indices of the parameters that this rank's backward reached.
    reached: Sequence[int] = field(default_factory=list)


class NormOptions(NamedTuple):
    """What to take beside the L2 norm. The same on every rank, as it sets the size of the collective."""

    zeros: bool = False
    norm_type: float = 2.0
    # Each weight's sum of squares, and whether a backward reached it. `zeros` needs this.
    by_weight: bool = True


class _Slots(NamedTuple):
    """Where each part of the vector lies."""

    # The sum of squares, and the two sums that `Copies.in_doubt` takes.
    totals: slice
    # For p ≠ 2, each rank's own p-norm. They are combined afterwards, as their p-th powers could overflow float64.
    by_rank: slice
    squares: slice
    has_gradient: slice
    reached: slice
    # By whole, since the zeros that stand in for an unused parameter's gradient must not count.
    zeros: slice


def _slots(copies: Copies, options: NormOptions) -> _Slots:
    weights, wholes = (len(copies.global_layout.names), copies.global_layout.wholes) if options.by_weight else (0, 0)
    sizes = 3, copies.control.size * (options.norm_type != 2), weights, weights, wholes, wholes * options.zeros
    return _Slots(*itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))


class _Plan:
    """All that `local_sums` needs beside the gradients' values. It serves for as long as `key` stays the same."""

    def __init__(self, copies: Copies, weights: NormWeights, gradients: LocalGradients, options: NormOptions) -> None:
        self.key, self.slots = (list(gradients.factors), tuple(gradients.reached)), _slots(copies, options)
        placements, device, slots = copies.global_layout.placements, copies.device, self.slots
        factors = _kernels.upload(gradients.factors, torch.float64, device)
        self.matrix = weights.matrix * factors.square()
        self.shares, self.norm_factors = self.matrix[0], factors * weights.matrix[0] ** (1 / options.norm_type)
        blank = [0.0] * slots.zeros.stop
        if options.by_weight:
            for placement in map(placements.__getitem__, gradients.reached):
                blank[slots.has_gradient.start + placement.weight] = blank[slots.reached.start + placement.whole] = 1.0
            self.square_slots = weights.weights + slots.squares.start
        if options.zeros:
            self.wholes = _kernels.upload([placements[index].whole for index in gradients.indices], torch.int64, device)
        self.blank = _kernels.upload(blank, torch.float64, device)


def local_sums(copies: Copies, gradients: LocalGradients, options: NormOptions) -> torch.Tensor:
    """A float64 vector to be summed over the ranks, and then read by `Sums` or `norm_in`."""
    weights, tensors, p = copies.norm_weights(gradients.indices), gradients.tensors, options.norm_type
    plan: _Plan | None = weights.plans.get(options)
    if plan is None or plan.key != (gradients.factors, tuple(gradients.reached)):
        plan = weights.plans[options] = _Plan(copies, weights, gradients, options)
    vector = plan.blank.clone()
    if options.zeros:
        squares, zeros = _kernels.squares_and_zeros(tensors, copies.device)
        vector[plan.slots.zeros].index_add_(0, plan.wholes, zeros * weights.matrix[0])
    else:
        squares = _kernels.squares(tensors, copies.device)
    vector[plan.slots.totals].addmv_(plan.matrix, squares)
    if options.by_weight:
        vector.index_add_(0, plan.square_slots, squares * plan.shares)
    if p != 2:
        norms = _kernels.norms(tensors, p, copies.device) * plan.norm_factors
        vector[plan.slots.by_rank][copies.control.index] = combine(norms, p, empty=math.inf if p < 0 else 0.0)
    return vector


def norm_in(vector: torch.Tensor, copies: Copies, options: NormOptions) -> torch.Tensor:
    """The norm of the order that was asked for, from the sum of `local_sums` and on its device."""
    p = options.norm_type
    return vector[0].sqrt() if p == 2 else combine(vector[_slots(copies, options).by_rank], p)


def combine(norms: torch.Tensor, p: float, empty: float = 0.0) -> torch.Tensor:
    """The p-norm of p-norms."""
    return _kernels.norms([norms], p, norms.device)[0] if len(norms) else norms.new_full((), empty)


class Sums:
    """The sum over the ranks of `local_sums`, on the host."""

    def __init__(self, vector: torch.Tensor, copies: Copies, options: NormOptions) -> None:
        slots = _slots(copies, options)
        self._vector, self._slots, self._names = vector, slots, copies.global_layout.names
        self.total, self.drift, self.unchecked = vector[slots.totals].tolist()
        self.reached: list[float] = vector[slots.reached].tolist()
        self.zeros = round(float(vector[slots.zeros][vector[slots.reached] > 0].sum())) if options.zeros else None
        # Of the order that was asked for.
        self.norm = math.sqrt(self.total) if options.norm_type == 2 else float(norm_in(vector, copies, options))

    def norms(self, factor: float = 1.0) -> dict[str, float]:
        """By name, for the weights that have a gradient."""
        norms = zip(self._names, (self._vector[self._slots.squares].sqrt() * factor).tolist(), strict=True)
        return dict(itertools.compress(norms, self._vector[self._slots.has_gradient].tolist()))

    def nonfinite(self) -> list[str]:
        if math.isfinite(self.total):
            return []
        return list(itertools.compress(self._names, (~self._vector[self._slots.squares].isfinite()).tolist()))
