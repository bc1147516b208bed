"""How much of each backward's gradient is in the optimizer's. Sketches are linear, so that is a least-squares fit."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

# A fit with fewer equations to spare would fit anything.
SPARE = 4
_SIGMAS = 5


class Fit(NamedTuple):
    coefficients: torch.Tensor
    # How far from its value one could be without showing, as a share of the largest.
    error: float
    # Whether they are all one number or zero, so that rounding has not moved them apart.
    is_plain: bool
    # Whether some gradients are equal, so that only the sum of their coefficients is known.
    has_twins: bool


def is_determined(columns: torch.Tensor) -> bool:
    used = columns != 0
    return int(used.any(1).sum()) >= int(used.any(0).sum()) + SPARE


def _basis(columns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    left, sizes, right = torch.linalg.svd(columns, full_matrices=False)
    kept = sizes > 1e-7 * sizes[0]
    return left[:, kept], sizes[kept], right[kept]


def _alike(columns: torch.Tensor, target: torch.Tensor, among: torch.Tensor) -> torch.Tensor:
    """The best fit with one coefficient for those `among` the columns, and zero for the rest."""
    total = columns[:, among].sum(1)
    return (total @ target / (total @ total)).nan_to_num(0.0) * among


def fit(columns: torch.Tensor, target: torch.Tensor) -> Fit:
    """The plainest coefficients that fit within rounding."""
    left, sizes, right = _basis(columns)
    solver = right.T @ (left / sizes).T
    equal = _alike(columns, target, torch.ones_like(columns[0], dtype=torch.bool))
    free = equal + solver @ (target - columns @ equal)
    equations = int(columns.any(1).sum())
    rounding = (target - columns @ free) * math.sqrt(equations / max(equations - len(sizes), 1))
    # Rounding is largest in the largest buckets, so each equation has its own error.
    errors = _SIGMAS * (solver * rounding).norm(dim=1)
    error, has_twins = float((errors.max() / free.abs().max()).nan_to_num(0.0)), len(sizes) < columns.any(0).sum()
    for plain in (equal, _alike(columns, target, free.abs() > errors)):
        if ((plain - free).abs() <= errors).all() and (target - columns @ plain).norm() <= 2 * rounding.norm():
            return Fit(plain, error, True, bool(has_twins))
    return Fit(free, error, False, bool(has_twins))


def share_of(extra: torch.Tensor, columns: torch.Tensor, target: torch.Tensor) -> float:
    """The coefficient of one more column, or 0 unless it explains most of what the others leave."""
    left = _basis(columns)[0]
    rest, own = (each - left @ (left.T @ each) for each in (target, extra))
    if own.norm() <= 1e-6 * extra.norm():
        return 0.0
    share = float(own @ rest / (own @ own))
    remains, spare = float((rest - share * own).norm()), max(int(columns.any(1).sum()) - left.shape[1] - 1, 1)
    is_clear = remains < 0.5 * rest.norm() and abs(share) * own.norm() > 2.5 * _SIGMAS * remains / math.sqrt(spare)
    return share if is_clear and abs(share) * extra.norm() > 1e-5 * target.norm() else 0.0
