"""The norm of the whole model's gradient, from one read of the local gradients and one collective."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from truestep import _kernels
from truestep._comm.c10d import CPU
from truestep._engines import refuse_kept_elsewhere
from truestep._errors import StepError
from truestep._layout.copies import Copies
from truestep._layout.layout import Layout
from truestep._norm.scope import (
    Listed,
    Parameters,
    indices_in,
    listed,
    memory_of,
    require_layout,
    resolve,
    world_control,
    world_size,
)
from truestep._torch import dtensor

_TOPIC = "taking the gradient norm"
# On an accelerator, so many calls wait for the device while some copies have had only zero gradients.
_PATIENT_CALLS = 8


class Measured(NamedTuple):
    # 0-d, in float64.
    norm: torch.Tensor
    params: list[torch.Tensor]
    grads: list[torch.Tensor]
    has_float64: bool


def checked_order(norm_type: float | str) -> float:
    p = float(norm_type)
    if p == 0 or math.isnan(p):
        raise ValueError(f"norm_type must be a number other than 0, or inf, not {p}.")
    return p


def local_grads(params: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    plain = torch.Tensor
    return [
        grad if (grad := param.grad) is None or type(grad) is plain else dtensor.local_grad(param) for param in params
    ]


def _present(grads: list[torch.Tensor | None]) -> _kernels.Pinned:
    return _kernels.Pinned([grad for grad in grads if grad is not None])


def measure(
    parameters: Parameters, norm_type: float, layout: Layout | None, validate: Callable[[], object]
) -> Measured:
    """`validate` raises on bad arguments. Its error, like any in listing the parameters, is raised on every rank."""
    alone = (layout._control.size if isinstance(layout, Layout) else world_size()) == 1
    given, indices, error = Listed([], []), tuple[int, ...](), None
    p = 2.0
    try:
        p = checked_order(norm_type)
        validate()
        require_layout(layout)
        given = listed(parameters)
        refuse_kept_elsewhere(given.params)
        if layout is not None:
            indices = indices_in(layout, given.params)
    except Exception as caught:
        if alone:
            raise
        given, error = Listed([], []), caught
    if alone:
        return _alone(given.params, p)
    if isinstance(layout, Layout):
        return _Call(layout._copies, given.params, indices, p, flag=error is not None).finish(error, layout._advice)
    return _without_layout(given, p, error)


def _alone(params: list[torch.Tensor], p: float) -> Measured:
    grads = _present(local_grads(params))
    device = CPU if not grads or grads[0].device.type == "mps" else grads[0].device
    norm = _kernels.squares(grads, device).sum().sqrt() if p == 2 else combine(_kernels.norms(grads, p, device), p)
    return Measured(norm, params, grads, _kernels.any_wide(grads))


def _without_layout(given: Listed, p: float, error: Exception | None) -> Measured:
    """Use the layout that was inferred for these parameters before, if every rank recalls the same one."""
    control = world_control()
    memory = memory_of(control)
    # Whether they do rides in the norm's own collective, unless reading that would mean waiting for a device.
    if memory.latest is not None and not memory.on_accelerator:
        recalled = None if error else memory.recall(given)
        if recalled is None:
            _Call(memory.latest.copies, [], (), p, flag=0)
        elif (call := _Call(recalled.copies, given.params, recalled.indices, p, recalled.serial)).flags_agree():
            return call.finish(None, str, flagged=False)
    copies, params, indices = resolve(given.modules or given.params, None, _TOPIC, error)
    return _Call(copies, params, indices, p, flag=0).finish(None, str)


class _Call:
    """One all-reduce of: the squares, two sums that watch the copies, a flag and its square, and for p ≠ 2 a norm
    for each rank. Those norms are combined afterwards, since their p-th powers could overflow even float64.
    """

    def __init__(self, copies: Copies, params: list[torch.Tensor], indices: tuple[int, ...], p: float, flag: int):
        self._copies, self._params, self._p = copies, params, p
        found = local_grads(params)
        self._grads = _present(found)
        if len(self._grads) < len(found):
            indices = tuple(index for index, grad in zip(indices, found, strict=True) if grad is not None)
        self._indices = indices
        matrix = copies.norm_weights(indices).matrix
        parts = [matrix @ _kernels.squares(self._grads, copies.device), matrix.new_full((1,), flag)]
        parts.append(parts[-1].square())
        if p != 2:
            parts.append(rank_norms(copies, self._grads, matrix[0], p))
        self._sums = copies.add_up(torch.cat(parts))

    def flags_agree(self) -> bool:
        flags, squares = self._sums[3:5].tolist()
        return bool(flags * flags == squares * self._copies.control.size)

    def finish(self, error: Exception | None, advice: Callable[[], str], *, flagged: bool = True) -> Measured:
        """Act on what the sums say of errors and of the copies, and return the norm."""
        copies, watched = self._copies, self._sums[:4]
        norm = self._sums[0].sqrt() if self._p == 2 else combine(self._sums[5:], self._p)
        copies.calls += 1
        if watched.is_cpu or (copies.calls <= _PATIENT_CALLS and not copies.all_checked):
            total, drift, unchecked, failed = watched.tolist()
            if flagged and failed:
                raise copies.control.share(error)
        else:
            # The device is not waited for: the last call's sums are read in place of this call's.
            total, drift, unchecked, failed = copies.exchange_last(watched)
            if failed and error is None:
                raise StepError("The previous call of the norm failed on one of the ranks, so its result was wrong.")
            if failed:
                total = math.nan
        if copies.in_doubt(total, drift, unchecked):
            copies.check_gradients(self._indices, self._grads, advice())
        if error is not None:
            raise error
        return Measured(norm, self._params, self._grads, copies.global_layout.has_float64)


def rank_norms(
    copies: Copies,
    grads: Sequence[torch.Tensor],
    norm_weights: torch.Tensor,
    p: float,
    factors: torch.Tensor | float = 1.0,
) -> torch.Tensor:
    """Zeros, but for this rank's part of the p-norm at its index. `combine` takes the sum of these over the ranks."""
    norms = _kernels.norms(grads, p, copies.device) * factors * norm_weights ** (1 / p)
    slots = norms.new_zeros(copies.control.size)
    slots[copies.control.index] = combine(norms, p, empty=math.inf if p < 0 else 0.0)
    return slots


def combine(norms: torch.Tensor, p: float, empty: float = 0.0) -> torch.Tensor:
    """The p-norm of p-norms."""
    return _kernels.norms([norms], p, norms.device)[0] if len(norms) else norms.new_full((), empty)
