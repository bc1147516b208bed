"""Weighing the batches of Lightning's accumulation window by what their losses are a mean over."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from truestep._comm import c10d
from truestep._comm.control import Control
from truestep.integrations import _loss_graph

_ENTROPIES = ("NllLossBackward0", "NllLoss2DBackward0")
_UNREDUCED, _MEAN = 0, 1
# These pass values on as they are.
_MOVES = ("ToCopy", "Clone", "Alias", "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze")
_MASKS = ("Mul", "MaskedFill", "Index", "MaskedSelect", "Where", "Slice")
_SMOOTHING = ["Sum", "MaskedFill", "Neg", "Sum"]


class Reading(NamedTuple):
    """The loss is `factor` times a mean over `counted`."""

    counted: float
    factor: float


def read(loss: torch.Tensor) -> Reading | None:
    """None unless one cross-entropy is all of the loss, and it was averaged by torch or by hand."""
    node: Any = loss.grad_fn if type(loss) is torch.Tensor else None
    factor, divisor = 1.0, None
    while node is not None and (kind := _kind(node)) not in ("NllLoss", "NllLoss2D", "Sum", "Mean"):
        inputs = _inputs(node)
        if kind == "Add" and len(inputs) == 2 and _is_smoothing(inputs[1]):
            inputs.pop()
        if len(inputs) != 1 or kind not in ("Add", "Mul", "Div", *_MOVES):
            return None
        if kind in ("Mul", "Div"):
            if (constant := _constant(node)) is None:
                return None
            # The division that is nearest to the sum is the one by its count.
            factor, divisor = (factor * constant, divisor) if kind == "Mul" else (factor / (divisor or 1), constant)
        node = inputs[0]
    reading = None if node is None else _reduction(node, factor, divisor)
    return reading if reading and 0 <= reading.counted < math.inf and math.isfinite(reading.factor) else None


def _reduction(node: Any, factor: float, divisor: float | None) -> Reading | None:
    if node.name() in _ENTROPIES:
        if (counted := _loss_graph._counted(node)) is None:
            return None
        if node._saved_reduction == _MEAN:
            return Reading(float(counted), factor / (divisor or 1))
        # A count that is clamped, or has a little added, so that nothing is divided by 0.
        return None if divisor is None else Reading(0.0 if divisor <= 1 and not counted else divisor, factor)
    if not _is_masked_entropy(node):
        return None
    if node.name() == "MeanBackward0":
        return Reading(node._saved_self_sym_numel, factor / (divisor or 1))
    return None if divisor is None else Reading(divisor, factor)


def _is_masked_entropy(reduction: Any) -> bool:
    inputs = _inputs(reduction) if reduction.name().endswith("0") else []  # The others reduce some dimensions only.
    while len(inputs) == 1 and _kind(inputs[0]) in (*_MOVES, *_MASKS):
        inputs = _inputs(inputs[0])
    return len(inputs) == 1 and inputs[0].name() in _ENTROPIES and inputs[0]._saved_reduction == _UNREDUCED


def _is_smoothing(node: Any) -> bool:
    """The second term of a cross-entropy with `label_smoothing`, which has the count of the first."""
    kinds: list[str] = []
    while len(inputs := _inputs(node)) == 1 and len(kinds) < len(_SMOOTHING):
        if kinds or _kind(node) not in ("Mul", "Div"):
            kinds.append(_kind(node))
        node = inputs[0]
    return kinds == _SMOOTHING


def _constant(node: Any) -> float | None:
    """What a product or a quotient has besides the loss."""
    loss_is_first = node.next_functions[0][0] is not None
    if _kind(node) == "Div" and not loss_is_first:
        return None
    if node.name().endswith("1"):  # Its other operand is a number.
        return float(node._saved_other)
    constant = _loss_graph._saved(node, "other" if loss_is_first else "self") if node.name().endswith("0") else None
    return None if constant is None or constant.numel() != 1 else float(constant)


def _kind(node: Any) -> str:
    return str(node.name()).partition("Backward")[0]


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


class Window:
    """The batches of one optimizer step, on all ranks. Lightning takes their mean as if the window were full.

    They are weighed by their counts as long as each has one, and all have the same factor: a factor that differs is
    the user's own weighing. From then on they weigh alike.
    """

    def __init__(self, control: Control, length: int) -> None:
        self._control, self._length = control, length
        self._by_count = True
        # What a batch of weight 1 counts, and later what a batch weighs.
        self._unit = 0.0
        # Over the batches so far: their weights, their real parts, and the moments of their factors.
        self._weights = self._parts = 0.0
        self._moments = torch.zeros(3, dtype=torch.float64, device=c10d.CPU)

    def weigh(self, reading: Reading | None, part: float) -> float:
        """What to multiply this batch's loss by. `part` is how much of it is no repeat. A collective."""
        is_read = reading is not None and part > 0
        count, factor = reading if reading is not None and is_read else (0.0, 0.0)
        own = [count, part, reading is None and part > 0, is_read, factor, factor**2]
        sums = self._control.sum_of("weighing a batch", torch.tensor(own, dtype=torch.float64, device=c10d.CPU))
        counts, parts, unread = sums[:3].tolist()
        self._moments += sums[3:]
        batches, factors, squares = self._moments.tolist()
        if self._by_count and (unread or batches * squares > factors**2 * (1 + 1e-10)):
            self._by_count, self._unit = False, self._weights / self._parts if self._weights else 1.0
            self._weights = self._unit * self._parts
        self._parts += parts
        if not self._by_count:
            self._weights += self._unit * parts
            return self._unit * part
        self._unit = self._unit or counts / self._control.size
        self._weights += counts and counts / self._unit
        return count and count / self._unit

    def correction(self) -> float:
        """What turns Lightning's mean of the weighted batches into their weighted mean."""
        factor = self._length * self._control.size / self._weights if self._weights else 1.0
        return 1.0 if math.isclose(factor, 1) else factor
