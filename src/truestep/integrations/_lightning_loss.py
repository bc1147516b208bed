"""Reading from autograd's graph how many terms a module's loss is a mean over."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import torch

from truestep.integrations import _loss_graph

_ENTROPIES = ("NllLoss", "NllLoss2D")
# torch's losses with one term for each element or target.
_LOSSES = (*_ENTROPIES, "MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits")
_UNREDUCED, _MEAN = 0, 1
_REDUCTIONS = ("Sum", "Mean")
# These pass values on as they are, or negated.
_MOVES = ("ToCopy", "Clone", "Alias", "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Neg")
# These pick terms, or change each by a constant.
_MASKS = ("Mul", "Div", "Add", "Sub", "MaskedFill", "Index", "MaskedSelect", "Where", "Slice", "Gather")
_SMOOTHING = ["Sum", "MaskedFill", "Neg", "Sum"]
# Reading each one waits for the device.
_MOST_TERMS = 16

# A node, and which of its forward's outputs is meant.
Edge: TypeAlias = tuple[Any, int]


class _Scaled(NamedTuple):
    edge: Edge
    factor: float
    divisor: float | None


class Reading(NamedTuple):
    # None if the loss is not known to be a mean.
    counted: float | None
    # What the user has multiplied the mean of this batch's own terms by.
    factor: float
    # The same for losses that could be parts of one mean.
    kind: str = ""


def read(loss: torch.Tensor, known: Mapping[Edge, float]) -> Reading:
    """It has a count where each of its terms is a mean of errors or cross-entropies, by torch or by hand.

    `known` has the counts of compiled models' losses. Terms add up together while their counts keep in proportion.
    """
    first = _skip_constants(_Scaled(edge_of(loss) if type(loss) is torch.Tensor else (None, 0), 1.0, None))
    unread, pending, terms = Reading(None, first.factor / (first.divisor or 1)), [first], list[Reading]()
    while pending:
        (node, _), factor, divisor = scaled = pending.pop()
        if node is None or len(pending) + len(terms) >= _MOST_TERMS:
            return unread
        if _kind(node) in ("Add", "Sub") and len(_inputs(node)) == 2:
            pending += [_skip_constants(scaled._replace(edge=edge)) for edge in node.next_functions[::-1]]
            continue
        if scaled.edge in known:
            term: Reading | None = Reading(known[scaled.edge], by := factor / (divisor or 1), f"labels {by:.6g}")
        else:
            term = _reduction(node, factor, divisor)
        if term is None or term.counted is None or not 0 <= term.counted < math.inf:
            return unread
        terms.append(term)
    counts = [term.counted or 0.0 for term in terms]
    if any(counts) and not all(counts):
        return unread
    kinds = (f"{term.kind} {count / (counts[0] or 1):.6g}" for term, count in zip(terms, counts, strict=True))
    return terms[0]._replace(kind=" + ".join(kinds))


def edge_of(loss: torch.Tensor) -> Edge:
    return loss.grad_fn, loss.output_nr


def _skip_constants(scaled: _Scaled) -> _Scaled:
    edge, factor, divisor = scaled
    while (node := edge[0]) is not None and len(_inputs(node)) == 1:
        kind = _kind(node)
        if kind in ("Mul", "Div") and (constant := _constant(node)) is not None:
            # The division that is nearest to the sum is the one by its count.
            factor, divisor = (factor * constant, divisor) if kind == "Mul" else (factor / (divisor or 1), constant)
        elif kind not in ("Add", *_MOVES) and not (kind in _REDUCTIONS and not _input_shape(node)):
            break
        edge = next(each for each in node.next_functions if each[0] is not None)
    return _Scaled(edge, factor, divisor)


def _reduction(node: Any, factor: float, divisor: float | None) -> Reading | None:
    kind = _kind(node)
    terms = node if kind in _LOSSES else _terms_below(node) if kind in _REDUCTIONS else None
    if terms is None:
        return None
    is_entropy, elements = _kind(terms) in (*_ENTROPIES, "LogSoftmax"), math.prod(_input_shape(node))
    targets = _loss_graph._counted(terms) if _kind(terms) in _ENTROPIES else None
    # Other numbers of classes are other tasks, or the rows of a contrastive loss.
    name = f"{_classes(terms)} classes" if is_entropy else _kind(terms)
    if kind == "Mean" or (kind in _LOSSES and node._saved_reduction == _MEAN):
        count = elements if kind not in _ENTROPIES else None if targets is None else float(targets)
        return Reading(count, factor / (divisor or 1), f"{name} {factor / (divisor or 1):.6g}")
    # An error may be divided by a variance, say, which is no count.
    if divisor is None or not (is_entropy or (abs(divisor - round(divisor, 0)) < 1e-3 and divisor < elements + 1)):
        return None
    own = divisor if targets is None else float(targets)
    # A module that weighs for itself divides by the whole window's count, and multiplies Lightning's mean away.
    part = own / divisor if factor > 1 and divisor > max(own, 1) else 1
    # A count may be clamped, or have a little added, so that nothing is divided by 0.
    return Reading(divisor if own or divisor > 1 else 0.0, factor * part, f"{name} {factor:.6g}")


def _terms_below(node: Any) -> Any:
    """What gives the terms of a reduction by hand: one of torch's losses, a `log_softmax`, or a power of an error."""
    while len(inputs := _inputs(node)) == 1:
        kind = _kind(node := inputs[0])
        if kind == "LogSoftmax" or (kind in _LOSSES and node._saved_reduction == _UNREDUCED):
            return node
        if kind in ("Pow", "Abs"):
            return node if [_kind(each) for each in _inputs(node)] == ["Sub"] else None
        is_within_rows = kind in _REDUCTIONS and node.name().endswith("1") and min(node._saved_dim, default=0) > 0
        if not (is_within_rows or kind in (*_MOVES, *_MASKS)) or (kind == "Div" and not node.next_functions[0][0]):
            break
    return None


def _classes(terms: Any) -> int:
    shape = _input_shape(terms) or (1,)
    # torch hands a negative dimension back unsigned.
    dim = (terms._saved_dim + 2**63) % 2**64 - 2**63 if _kind(terms) == "LogSoftmax" else min(1, len(shape) - 1)
    return int(shape[dim])


def _inputs(node: Any) -> list[Any]:
    """Without the second term of a cross-entropy with `label_smoothing`, which has the count of the first."""
    inputs = [each for each, _ in node.next_functions if each is not None]
    return inputs[:1] if _kind(node) == "Add" and len(inputs) == 2 and _is_smoothing(inputs[1]) else inputs


def _is_smoothing(node: Any) -> bool:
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


def _input_shape(node: Any) -> tuple[int, ...]:
    source, output = next(edge for edge in node.next_functions if edge[0] is not None)
    return tuple(source._input_metadata[output].shape)


def _kind(node: Any) -> str:
    return str(node.name()).partition("Backward")[0]
