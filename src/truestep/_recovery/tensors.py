"""Watching tensors for writes, copying those that are written, and putting their values back."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from truestep._torch import dtensor

# Integer buffers and arrays of so many elements are quantised weights or tables, too large to copy for nothing.
LARGE = 2**20
_version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


@dataclass
class Writes:
    """The tensors that forwards were seen to change: a parameter by its id, any other by where it lies."""

    in_place: set[object] = field(default_factory=set)
    # By an assignment to `.data`, which leaves the old values whole.
    replaced: set[object] = field(default_factory=set)


class _Kept(NamedTuple):
    # The tensor's memory and shape as they were, and a copy of its values unless nothing writes that memory.
    alias: torch.Tensor
    values: torch.Tensor | None


class WatchedTensors:
    """Only those that `writes` has are copied at once. With `first`, the others can be until they are written."""

    def __init__(self, tensors: list[torch.Tensor], keys: list[object], writes: Writes, *, first: bool) -> None:
        self._tensors, self._keys, self._writes = tensors, keys, writes
        are_plain = {torch.Tensor, nn.Parameter}.issuperset(map(type, tensors))
        self._locals = tensors if are_plain else list(map(dtensor.local, tensors))
        self._kept: dict[int, _Kept] = {}
        self._by_storage: dict[int, list[int]] | None = None
        # The keys of those that were changed before they had been copied.
        self.lost: list[object] = []
        for index, key in enumerate(keys) if first or writes.in_place or writes.replaced else ():
            if first or key in writes.in_place or key in writes.replaced:
                self.keep(index, copy=key in writes.in_place)
        self._marks = self._read_marks()

    def keep(self, index: int, *, copy: bool = True) -> None:
        tensor, kept = self._tensors[index], self._kept.get(index)
        if tensor.grad_fn is None and (kept is None or (copy and kept.values is None)) and is_dense(tensor):
            alias = dtensor.local(tensor).data if kept is None else kept.alias
            self._kept[index] = _Kept(alias, alias.clone() if copy else None)

    def detach(self) -> None:
        """From the graph of what was written into them."""
        for tensor in self._tensors:
            if tensor.grad_fn is not None and tensor._base is None:
                tensor.detach_()

    def before_write(self, storage: int) -> list[object]:
        """Copy the tensors that lie in the storage at this address. Returns their keys."""
        if self._by_storage is None:
            self._by_storage = {}
            for index, kept in self._kept.items():
                self._by_storage.setdefault(dtensor.storage_of(kept.alias), []).append(index)
        indices = self._by_storage.get(storage, ()) if storage else ()
        for index in indices:
            self.keep(index)
        keys = [self._keys[index] for index in indices]
        self._writes.in_place.update(keys)
        return keys

    def _read_marks(self) -> tuple[list[int], list[int]]:
        """Each tensor's version, and the address of its values."""
        try:
            versions = list(map(_version, self._tensors))
            if self._locals is self._tensors:
                return versions, list(map(torch.Tensor.data_ptr, self._tensors))
            versions = list(map(operator.add, versions, map(_version, self._locals)))
        except RuntimeError:  # An inference tensor has no version, and a sparse one no address.
            versions = [0 if each.is_inference() else each._version for each in self._tensors]
        return versions, [each.data_ptr() if dtensor.has_memory(each) else 0 for each in self._locals]

    def notice_writes(self) -> None:
        """Have later steps keep the tensors that were changed since this was made."""
        (versions, addresses), self._marks = self._marks, self._read_marks()
        for index, key in enumerate(self._keys) if (versions, addresses) != self._marks else ():
            written, kept = versions[index] != self._marks[0][index], self._kept.get(index)
            if written or addresses[index] != self._marks[1][index]:
                (self._writes.in_place if written else self._writes.replaced).add(key)
                if kept is None or (written and kept.values is None):
                    self.lost.append(key)

    def notice_changed_values(self, indices: list[int]) -> None:
        """For copies that were made in case: a write through NumPy or by a kernel leaves no other sign."""
        kept = ((self._keys[index], self._kept[index]) for index in indices if index in self._kept)
        changed = (key for key, (alias, values) in kept if values is not None and not are_equal(alias, values))
        self._writes.in_place.update(changed)

    def changes(self) -> Iterator[tuple[object, torch.Tensor, torch.Tensor]]:
        """Of the kept tensors that have changed: the key, and the values then and now."""
        for index, (alias, values) in self._kept.items():
            now, then = dtensor.local(self._tensors[index]).detach(), alias if values is None else values
            is_alike = (now.device, now.dtype) == (then.device, then.dtype) and is_dense(now) and is_dense(then)
            if is_alike and dtensor.storage_of(now) != dtensor.storage_of(then) and not are_equal(now, then):
                yield self._keys[index], then, now

    def put_back(self, indices: list[int] | None = None) -> set[int]:
        """Those, or all, unless they are `lost`. Returns the indices of the ones that had changed."""
        kept = self._kept.keys() if indices is None else self._kept.keys() & indices
        changed = {index for index in kept if _put_back(self._tensors[index], *self._kept[index])}
        self._marks = self._read_marks() if changed else self._marks
        return changed


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it has values that `clone` and `copy_` can carry. FSDP's views of its weights have none between uses."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return not dtensor.has_memory(tensor) or not tensor.numel() or tensor.untyped_storage().size() > 0


def are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """NaN equals NaN."""
    if first.shape != second.shape or torch.equal(first, second):
        return first.shape == second.shape
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _put_back(tensor: torch.Tensor, alias: torch.Tensor, values: torch.Tensor | None) -> bool:
    """Returns whether it had changed."""
    now = dtensor.local(tensor).data
    # One that was only moved, cast or packed stays so: FSDP1 casts its buffers once, in its first forward.
    was_converted = (now.device, now.dtype) != (alias.device, alias.dtype) or not dtensor.has_memory(tensor)
    target = now if was_converted else alias
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        written = values is not None and values.shape == target.shape and not are_equal(target, values.to(target))
        if values is not None and written:
            target.copy_(values)
        if was_converted or (now.data_ptr(), now.shape, now.stride()) == (
            alias.data_ptr(),
            alias.shape,
            alias.stride(),
        ):
            return written
        if values is None and are_equal(now, alias):
            return False
        tensor.data = alias
    return True
