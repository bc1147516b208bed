"""What one pass of a trial has shown, in a few numbers, and whether two kinds of pass differ beyond their noise."""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from truestep._batch import tree
from truestep._comm.c10d import CPU
from truestep._layout.copies import fingerprint
from truestep._recovery.noise import FP32, Noise
from truestep._recovery.snapshot import Snapshot, describe
from truestep._step.plan import StepPlan
from truestep._step.results import LocalResults
from truestep._torch import dtensor

# Random projections of each tensor. They give a distance to within about a fifth.
_WIDTH = 16
# Sums of many terms in fp32 differ by this much with their order.
_LEAST_TOLERANCE = 100 * FP32
# A gradient that should be zero is all rounding, so none is measured against less than this share of the whole.
_FLOOR = 0.01


class Kind(enum.IntEnum):
    """In the order in which they are reported."""

    COUNT = 0
    VALUE = 1
    GRADIENT = 2
    # These depend on the order of the rows: a `Cat`, and what a checkpoint holds.
    ROWS = 3
    STATE = 4
    # Another attribute of a layer. It matters only if the next forward reads it.
    ATTRIBUTE = 5


class Mark(NamedTuple):
    values: list[float]
    # What a difference is measured against, and what is allowed whatever the tolerance.
    size: float
    slack: float = 0.0
    # Of the rows in a list, which may be padded as their microbatch happens to be. Only equal ones are compared.
    shapes: tuple[object, ...] = ()


_NOTHING = Mark([], 0.0)


class Difference(NamedTuple):
    kind: Kind
    # Negative, so that the largest comes first.
    order: float
    text: str


@dataclass
class Evidence:
    noise: Noise
    counts: list[float]
    marks: dict[tuple[Kind, str], Mark] = field(default_factory=dict)
    # By the layout's `whole`: this rank's part of each gradient's projections, until `share` has summed them.
    sketches: torch.Tensor | None = None
    reached: set[int] = field(default_factory=set)
    has_gradient: bool = False
    # Whether the backward would have run on into a graph that came with the batch.
    reached_graph: bool = False

    @property
    def is_blind(self) -> bool:
        """Whether NaN or an overflow has taken a gradient's place, or that of all values."""
        finite = [(kind, math.isfinite(sum(mark.values))) for (kind, _), mark in self.marks.items()]
        values = [is_finite for kind, is_finite in finite if kind in (Kind.VALUE, Kind.ROWS)]
        return (Kind.GRADIENT, False) in finite or (bool(values) and not any(values))

    def share(self, plan: StepPlan, topic: str) -> None:
        """A collective after a pass with gradients."""
        if self.sketches is not None:
            sketches = plan.layout._control.sum_of(topic, self.sketches)
            norms = sketches.norm(dim=1)
            whole = float(norms.nan_to_num(0, 0, 0).norm())
            for index, row in zip(plan.trained.indices, plan.wholes, strict=True):
                mark = Mark(sketches[row].tolist(), max(float(norms[row]), _FLOOR * whole))
                self.marks[Kind.GRADIENT, f"the gradient of '{plan.name(index)}'"] = mark
            self.has_gradient = whole > 0


def of_pass(plan: StepPlan, noise: Noise, results: LocalResults, snapshot: Snapshot, *, training: bool) -> Evidence:
    """Called before the pass is undone. A step's metrics are left out, as they move no weight."""
    evidence = Evidence(noise, [float(count) for count in results.counts])
    marks = evidence.marks
    if not training or results.are_values:
        marks |= _of_metrics(results)
    if not training:
        return evidence
    count = sum(evidence.counts)
    marks[Kind.COUNT, "the count"] = Mark([count], abs(count))
    marks[Kind.VALUE, "the summed loss"] = _of_sum(results.losses, count)
    marks |= _of_state(plan, snapshot)
    if torch.is_grad_enabled():
        evidence.sketches = torch.zeros(plan.layout._global.wholes, _WIDTH, dtype=torch.float64, device=CPU)
        evidence.reached = _sketch_gradients(plan, evidence.sketches)
    return evidence


def _sketch_gradients(plan: StepPlan, sketches: torch.Tensor) -> set[int]:
    """Returns the indices of the parameters that the backward has reached."""
    usages, reached = [engine.usage() for engine in plan.engines], set()
    for index, param, grad in zip(*plan.trained[:2], plan.unreduced_gradients(), strict=True):
        placement = plan.layout._global.placements[index]
        if grad is not None and grad.numel() and not dtensor.is_opaque(grad):
            # Copies add up as they will in the step. Different pieces must not cancel.
            sketches[placement.whole] += _sketch(grad) * _signs(min(placement.holders))
        is_used = grad is not None and not any(id(param) in usage.unused for usage in usages)
        if is_used or any(id(param) in usage.reached for usage in usages):
            reached.add(index)
    return reached


def _sketch(tensor: torch.Tensor) -> torch.Tensor:
    """Linear, and about as long as the tensor."""
    values = tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()
    return fingerprint(values, _WIDTH)[1:] / math.sqrt(_WIDTH)


@functools.cache
def _signs(seed: int) -> torch.Tensor:
    return torch.randn(_WIDTH, generator=torch.Generator(CPU).manual_seed(seed), device=CPU).sign()


def _of_sum(terms: Sequence[Any], count: float) -> Mark:
    """Terms of both signs may leave next to nothing, so the count sets a floor."""
    values = [float(term) for term in terms]
    return Mark([sum(values)], 2 * sum(map(abs, values)) + 0.1 * abs(count))


def _of_metrics(results: LocalResults) -> Iterator[tuple[tuple[Kind, str], Mark]]:
    for (name, kind), values in results.values.items():
        what, count = f"the metric '{name}'", sum(map(float, results.weights[name, kind]))
        if kind in ("Mean", "Sum"):
            yield (Kind.COUNT, f"the count of '{name}'"), Mark([count], abs(count))
            yield (Kind.VALUE, what), _of_sum(values, count)
        elif values:
            extreme = (max if kind == "Max" else min)(map(float, values))
            yield (Kind.ROWS, what), Mark([extreme], 2 * abs(extreme))
    for name, pieces in results.joined.items():
        rows = sum(map(len, pieces))
        yield (Kind.COUNT, f"the number of rows of '{name}'"), Mark([rows], 0)
        if tensors := list(_tensors_in(pieces)):
            flat = torch.cat([tensor.cpu().flatten() for tensor in tensors])
            sketch = _sketch(flat.masked_fill(flat.isinf(), 0))  # Masked scores would hide the others.
            shapes = [tuple(each.shape) for piece in pieces if _are_items(piece) for each in _tensors_in(piece)]
            yield (Kind.ROWS, f"the metric '{name}'"), Mark(sketch.tolist(), 2 * float(sketch.norm()), 0, (*shapes,))


def _tensors_in(node: Any) -> Iterator[torch.Tensor]:
    if isinstance(node, torch.Tensor):
        yield from [node] if node.layout == torch.strided and not node.is_nested else []
    elif _are_numbers(node):
        yield torch.tensor(node, device=CPU)
    else:
        for child in node if isinstance(node, list) else tree.children(node, "").values():
            yield from _tensors_in(child)


def _are_items(piece: object) -> bool:
    return isinstance(piece, list) and not _are_numbers(piece)


def _are_numbers(items: object) -> bool:
    return isinstance(items, list) and all(
        type(item) is float or (type(item) is int and abs(item) < 2**53) for item in items
    )


def _of_state(plan: StepPlan, snapshot: Snapshot) -> Iterator[tuple[tuple[Kind, str], Mark]]:
    layers = {id(layer): (number, layer) for number, layer in enumerate(plan.layers())}
    for key, then, now in snapshot.changes():
        new = dtensor.local(now).detach() if isinstance(now, torch.Tensor) else torch.tensor(now, dtype=torch.float64)
        if dtensor.is_opaque(new) or new.is_quantized:
            continue
        old = dtensor.local(then).detach() if isinstance(then, torch.Tensor) else then
        old = torch.tensor(old, dtype=torch.float64) if isinstance(old, float | int) else old
        after = _sketch(new)
        change = after - _sketch(old) if isinstance(old, torch.Tensor) and old.shape == new.shape else after
        rounding = torch.finfo(new.dtype).eps if new.is_floating_point() else 0.0
        mark = Mark(change.tolist(), float(change.norm()), 4 * rounding * float(after.norm()))
        if isinstance(key, tuple):
            number, layer = layers.get(key[0], (-1, None))
            is_saved = layer is not None and key[2] in layer._buffers.keys() - layer._non_persistent_buffers_set
            yield (Kind.STATE if is_saved else Kind.ATTRIBUTE, f"the change in {describe(key)} (module {number})"), mark
        else:
            yield (Kind.STATE, f"the change in '{plan.name(plan.layout._index[key])}'"), mark  # type: ignore[index]


def differences(
    firsts: Sequence[Evidence], seconds: Sequence[Evidence], rounding: float, *, may_overflow: bool
) -> dict[tuple[Kind, str], Difference]:
    """Each side has one pass, and then those that were disturbed, which show its noise."""
    tolerance, found = max(rounding, _LEAST_TOLERANCE), {}
    for key in {key for evidence in (*firsts, *seconds) for key in evidence.marks}:
        kind, name = key
        like = next(evidence.marks[key] for evidence in (*firsts, *seconds) if key in evidence.marks)
        if kind == Kind.ROWS and any(
            each.marks.get(key, _NOTHING).shapes != like.shapes for each in (*firsts, *seconds)
        ):
            continue
        unchanged = Mark([0.0] * len(like.values), 0.0)
        one, other = ([each.marks.get(key, unchanged) for each in side] for side in (firsts, seconds))
        one, other = ([mark for mark in side if math.isfinite(sum(mark.values))] for side in (one, other))
        if not one or not other:
            if (one or other) and not (may_overflow and kind == Kind.GRADIENT):
                found[key] = Difference(kind, -math.inf, f"{name} is finite in only one of the two")
            continue
        apart = min(math.dist(a.values, b.values) for a, b in itertools.product(one, other))
        within = (math.dist(a.values, b.values) for side in (one, other) for a, b in itertools.combinations(side, 2))
        size = max(one[0].size, other[0].size)
        if apart > tolerance * size + max(one[0].slack, other[0].slack) + 2 * max(within, default=0):
            share = apart / (size or apart)
            numbers = f"is {one[0].values[0]:.6g} against {other[0].values[0]:.6g}"
            text = numbers if len(like.values) == 1 else f"differs by about {share:.2g} of its size"
            found[key] = Difference(kind, -share, f"{name} {text}")
    return found
