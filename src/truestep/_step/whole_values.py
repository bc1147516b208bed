"""The values that an objective is given: kept without their graphs, and combined over microbatches and data ranks."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from truestep._batch import packing
from truestep._comm import c10d
from truestep._step import transport
from truestep._step.objective import Slot

# An objective's number, and a slot.
Key = tuple[int, Slot]
# Each tensor starts at a multiple of this many bytes, so that it can be viewed in any dtype.
_ALIGNED = 16


class _Described(NamedTuple):
    """One rank's value, for the others. A list stands here whole."""

    group: int
    name: str
    kind: str
    dtype: Any
    shape: list[int]
    on_cpu: bool
    differentiable: bool
    items: list[Any] | None


class Values:
    """This rank's real microbatches'. With `may_have_gradients`, every float is taken to carry one."""

    def __init__(self, *, may_have_gradients: bool = False) -> None:
        self._may_have_gradients = may_have_gradients
        # By the microbatch's index.
        self.rows: dict[Key, dict[int, Any]] = defaultdict(dict)
        self.sums: dict[Key, torch.Tensor] = {}
        self._dtypes: dict[Key, torch.dtype] = {}
        self._differentiable: set[Key] = set()
        # After `whole`: what each microbatch's value has become a part of. All share one for a sum.
        self.leaves: dict[tuple[Key, int | None], torch.Tensor] = {}

    def add(self, group: int, index: int, slots: Mapping[Slot, Any]) -> None:
        for slot, value in slots.items():
            key, is_tensor = (group, slot), isinstance(value, torch.Tensor)
            if is_tensor and (value.requires_grad or (self._may_have_gradients and _is_inexact(value.dtype))):
                self._differentiable.add(key)
            if slot.kind == "Cat":
                # A view, such as the first token's, would keep all that it is a view of.
                self.rows[key][index] = (
                    value.detach().clone(memory_format=torch.contiguous_format) if is_tensor else value
                )
                continue
            so_far = self.sums.get(key)
            if so_far is not None and so_far.shape != value.shape:
                raise _uneven(slot, {tuple(so_far.shape), tuple(value.shape)})
            self._dtypes[key] = torch.promote_types(self._dtypes.get(key, value.dtype), value.dtype)
            self.sums[key] = value.detach().double() + (0 if so_far is None else so_far)

    def whole(
        self, ranks: dist.ProcessGroup | None, device: torch.device, in_order: Callable[[str, list[Any]], list[Any]]
    ) -> dict[int, dict[str, Any]]:
        """Each objective's argument. Over `ranks` it is three or four collectives."""
        own: dict[Key, Any] = dict(self.sums)
        for key, pieces in self.rows.items():
            leaves = [self._leaf(key, index, piece) for index, piece in pieces.items()]
            own[key] = transport.concatenated(key[1].name, in_order(key[1].name, leaves))
        told = [[self._describe(key, value) for key, value in own.items()]]
        if ranks is not None:
            told = [[_Described(*each) for each in found] for found in _gather(told[0], ranks, device)]
        by_key: dict[Key, list[_Described]] = defaultdict(list)
        for each in itertools.chain(*told):
            by_key[each.group, Slot(each.name, each.kind)].append(each)
        _require_alike(by_key)
        self._differentiable = {key for key, found in by_key.items() if any(each.differentiable for each in found)}
        sums = {key: by_key[key] for key in sorted(by_key) if key[1].kind != "Cat"}
        found = {key: self._leaf(key, None, total) for key, total in _add_up(own, sums, ranks, device).items()}
        found |= {key: own[key] for key in self.rows} if ranks is None else _join(own, told, ranks, device)
        for key in self._differentiable.intersection(found).difference(self.rows, sums):
            # Other ranks' rows alone. With a graph, it shows whether the objective uses them.
            found[key] = self._leaf(key, -1, found[key]).clone()
        arguments: dict[int, dict[str, Any]] = defaultdict(dict)
        for (group, (name, kind)), value in sorted(found.items(), key=lambda item: item[0]):
            if kind == "total":
                count = found[group, Slot(name, "count")]
                arguments[group][name] = value / (count.to(value.device) if count.ndim else count)
            elif kind != "count":
                arguments[group][name] = value.clone() if kind == "Sum" else value  # It may be changed in place.
        return arguments

    def _leaf(self, key: Key, index: int | None, value: Any) -> Any:
        if key in self._differentiable and torch.is_grad_enabled() and _is_inexact(value.dtype):
            value = self.leaves[key, index] = value.detach().requires_grad_()
        return value

    def _describe(self, key: Key, value: Any) -> _Described:
        if isinstance(value, list):
            return _Described(key[0], *key[1], None, [], True, False, value)
        dtype = self._dtypes.get(key, value.dtype)
        return _Described(key[0], *key[1], dtype, list(value.shape), value.is_cpu, key in self._differentiable, None)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _uneven(slot: Slot, shapes: set[tuple[int, ...]]) -> ValueError:
    what = "The rows of '{}' have" if slot.kind == "Cat" else "'{}' has"
    return ValueError(f"{what.format(slot.name)} different shapes in one batch: {sorted(shapes)}. Pad them to one.")


def _require_alike(by_key: Mapping[Key, list[_Described]]) -> None:
    names = [(group, slot.name) for group, slot in by_key if slot.kind != "count"]
    if twice := [name for (group, name) in names if names.count((group, name)) > 1]:
        raise ValueError(f"'{twice[0]}' has different reducers in one batch. Give it one.")
    for (_, slot), found in by_key.items():
        if len(shapes := {tuple(each.shape[slot.kind == "Cat" :]) for each in found}) > 1:
            raise _uneven(slot, shapes)


def _home(found: list[_Described]) -> torch.device:
    return c10d.CPU if all(each.on_cpu for each in found) else c10d.accelerator()


def _add_up(
    own: Mapping[Key, Any], sums: Mapping[Key, list[_Described]], ranks: dist.ProcessGroup | None, device: torch.device
) -> dict[Key, torch.Tensor]:
    totals = [
        own[key] if key in own else torch.zeros(found[0].shape, dtype=torch.float64) for key, found in sums.items()
    ]
    if ranks is not None and totals:
        flat = torch.cat([total.flatten().to(c10d.carrier(ranks, device)) for total in totals])
        dist.all_reduce(flat, group=ranks)
        parts = flat.split([total.numel() for total in totals])
        totals = [part.view(each[0].shape).to(_home(each)) for part, each in zip(parts, sums.values(), strict=True)]
    dtypes = (functools.reduce(torch.promote_types, (each.dtype for each in found)) for found in sums.values())
    wide = (torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64 for dtype in dtypes)
    return {key: total.to(dtype) for key, total, dtype in zip(sums, totals, wide, strict=True)}


def _join(
    own: Mapping[Key, Any], told: list[list[_Described]], ranks: dist.ProcessGroup, device: torch.device
) -> dict[Key, Any]:
    """Every `Cat` in the order of the ranks. This rank's part keeps its graph."""
    rank, carrier = ranks.rank(), c10d.carrier(ranks, device)
    cats = [[each for each in found if each.kind == "Cat"] for found in told]
    sizes = [
        [0 if each.dtype is None else math.prod(each.shape) * each.dtype.itemsize for each in found] for found in cats
    ]
    starts = [[0, *itertools.accumulate(size + -size % _ALIGNED for size in found)] for found in sizes]
    sent = torch.zeros(max(found[-1] for found in starts), dtype=torch.uint8, device=carrier)
    for each, start, size in zip(cats[rank], starts[rank], sizes[rank], strict=False):
        if size:
            sent[start : start + size] = own[each.group, Slot(each.name, "Cat")].detach().reshape(-1).view(torch.uint8)
    received = _all_gather(sent, ranks)
    parts: dict[Key, list[Any]] = defaultdict(list)
    for other, found in enumerate(cats):
        for each, start, size in zip(found, starts[other], sizes[other], strict=False):
            key = each.group, Slot(each.name, "Cat")
            if other == rank or each.items is not None:
                parts[key].append(own[key] if other == rank else each.items)
            else:
                parts[key].append(
                    received[other, start : start + size].view(each.dtype).view(each.shape).to(_home([each]))
                )
    return {key: transport.concatenated(key[1].name, found) for key, found in parts.items()}


def _gather(described: list[_Described], ranks: dist.ProcessGroup, device: torch.device) -> list[Any]:
    """Over the data ranks' own group: the control channel is not used in an attempt, where a rank may have failed."""
    packed, carrier = packing.pack([list(each) for each in described], "the values"), c10d.carrier(ranks, device)
    lengths = _all_gather(torch.tensor([len(packed)], device=carrier), ranks).flatten().tolist()
    own = torch.frombuffer(bytearray(packed.ljust(max(lengths))), dtype=torch.uint8).to(carrier)
    received = bytearray(len(lengths) * len(own))
    torch.frombuffer(received, dtype=torch.uint8).copy_(_all_gather(own, ranks).flatten())
    starts = range(0, len(received), len(own))
    return [
        packing.unpack(bytes(received[at : at + size]), c10d.accelerator())
        for at, size in zip(starts, lengths, strict=True)
    ]


def _all_gather(own: torch.Tensor, ranks: dist.ProcessGroup) -> torch.Tensor:
    received = own.new_empty(ranks.size(), len(own))
    if len(own):
        dist.all_gather(list(received), own, group=ranks)
    return received


class Replay:
    """How far the second pass's values lie from the first's."""

    def __init__(self, first: Values) -> None:
        self._first, self._again = first, Values()
        self._apart: dict[Slot, Any] = defaultdict(float)
        self._size: dict[Slot, Any] = defaultdict(float)
        self._seen: set[tuple[Key, int]] = set()

    def add(self, group: int, index: int, slots: Mapping[Slot, Any]) -> None:
        self._again.add(group, index, {slot: value for slot, value in slots.items() if slot.kind != "Cat"})
        for slot, value in slots.items():
            if isinstance(value, torch.Tensor):
                self._size[slot] += _norm(value.detach().nan_to_num(0, 0, 0))
            if slot.kind == "Cat":
                self._seen.add(((group, slot), index))
                self._apart[slot] += _distance(self._first.rows.get((group, slot), {}).get(index), value)

    def worst(self) -> list[Any]:
        """For each slot, relative to its size."""
        for key in self._first.sums.keys() | self._again.sums.keys():
            self._apart[key[1]] += _distance(self._first.sums.get(key), self._again.sums.get(key))
        is_whole = all((key, index) in self._seen for key, pieces in self._first.rows.items() for index in pieces)
        shares = [apart / (self._size[slot] + 1e-300) for slot, apart in self._apart.items()]
        return shares if is_whole else [math.inf]


def _norm(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float64)).abs().square().sum().sqrt()


def _distance(first: Any, again: Any) -> Any:
    if not isinstance(first, torch.Tensor) or not isinstance(again, torch.Tensor):
        return 0.0 if isinstance(first, list) and isinstance(again, list) and len(first) == len(again) else math.inf
    if first.shape != again.shape:
        return math.inf
    first, again = (each.detach().to(torch.promote_types(first.dtype, torch.float32)) for each in (first, again))
    is_same = (first == again) | (first.isnan() & again.isnan())
    return _norm(torch.where(is_same, 0, first - again).nan_to_num(math.inf))
