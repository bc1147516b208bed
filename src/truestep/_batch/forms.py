"""What kind of batch this is: the ways to read it as rows, its form, and its size."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import torch

from truestep._batch import tree
from truestep._batch.tree import AS_STRUCTURE, Reading
from truestep._torch.graph import nodes_behind

_INDEX = re.compile(r"\[\d+\]")


def readings(batch: Any, *, tried: bool = True) -> list[Reading]:
    """Those under which all fields have as many rows, the likeliest first. Raises if there is none.

    A tuple as long as the other fields holds rows, as the strings of torch's default collate do. One of numbers may be
    an image's size, so it goes first only where it will be `tried`.
    """
    containers = dict(_alike_items(batch, "batch"))
    candidates: list[Reading] = [AS_STRUCTURE]
    for count in sorted({len(items) for path, items in containers.items() if path != "batch"}):
        paths = [path for path, items in containers.items() if len(items) == count and path != "batch"]
        candidates.append(frozenset(_outermost(paths)))
    # A data set of single tensors is collated as a list of one.
    if "batch" in containers and (len(batch) > 1 or not tree.has_rows(batch[0]) or isinstance(batch[0], list | tuple)):
        candidates.append(frozenset({"batch"}))
    rows, errors = {}, []
    for reading in candidates:
        try:
            rows[reading] = tree.count_rows(batch, reading)
        except (TypeError, ValueError) as error:
            errors.append(error)
    if not rows:
        raise errors[0]

    def goes_first(reading: Reading) -> bool:
        fits = bool(reading) and "batch" not in reading and rows[reading] == rows.get(AS_STRUCTURE)
        return fits and (tried or all(isinstance(containers[path][0], str | bytes) for path in reading))

    return sorted(rows, key=lambda reading: not goes_first(reading))


def _alike_items(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The plain tuples, and an outermost list, whose items are all of one form. Outer ones come first."""
    is_sequence = type(node) is tuple or (isinstance(node, list) and path == "batch")
    if is_sequence and _are_alike([item for item in node if item is not None]):
        yield path, node
    for child_path, child in tree.children(node, path).items():
        yield from _alike_items(child, child_path)


def _are_alike(items: list[Any]) -> bool:
    """Samples may have optional fields."""
    if items and all(isinstance(item, Mapping) for item in items):
        return any(all(key in item for item in items) for key in items[0])
    return len(set(map(_kinds, items))) == 1


def _outermost(paths: list[str]) -> Iterator[str]:
    last = None
    for path in paths:
        if last is None or not path.startswith(last):
            yield (last := path)


def form(batch: Any) -> object:
    """Equal for batches that differ in lengths and values alone."""
    return type(batch), _kinds(batch, "batch")


def _kinds(node: Any, path: str = "") -> frozenset[object]:
    return frozenset((_INDEX.sub("[]", at), _kind(leaf)) for at, leaf in tree.leaves(node, path=path).items())


def _kind(leaf: Any) -> object:
    if isinstance(leaf, torch.Tensor) or tree.is_array(leaf):
        return leaf.dtype, leaf.ndim
    return Number if isinstance(leaf, Number) else type(leaf)


def size(node: Any) -> int:
    """The number of values and characters in it."""
    if isinstance(node, torch.Tensor):
        return node.numel()
    if tree.is_array(node) and not node.dtype.hasobject:
        return math.prod(node.shape)
    if isinstance(node, str | bytes) or (isinstance(node, list) and node and isinstance(node[0], Number)):
        return len(node)
    return sum(map(size, node if tree.has_rows(node) else tree.children(node, "").values())) or 1


def row_size(batch: Any, reading: Reading) -> int:
    """The size of the largest row of the largest field."""
    fields = (leaf for leaf in tree.leaves(batch, reading).values() if tree.has_rows(leaf) and tree.length(leaf))
    return max(map(_largest_row, fields), default=1)


def _largest_row(field: Any) -> int:
    if isinstance(field, list | tuple):
        return 1 if isinstance(field[0], Number) else max(map(size, field))
    return size(field) // tree.length(field)


def fields_passed_whole(batch: Any, reading: Reading) -> dict[str, Any]:
    """The numbers that every microbatch gets."""
    return {path: leaf for path, leaf in tree.leaves(batch, reading).items() if _is_number(leaf)}


def _is_number(leaf: Any) -> bool:
    if getattr(leaf, "ndim", None) == 0:  # NumPy's may hold a string, a date or any object.
        return getattr(getattr(leaf, "dtype", None), "kind", "f") in "iuf"
    return isinstance(leaf, Number) and not isinstance(leaf, bool)


def spent_graph(batch: Any) -> str | None:
    """Why a backward may reach the batch only once: a field's graph has saved tensors, which the first one frees."""
    for path, tensor in tree.tensors(batch).items():
        if any(name.startswith("_raw_saved_") for node in nodes_behind(tensor) for name in dir(node)):
            return (
                f"{path} carries a graph, through which a backward can run only once. Compute it inside loss_fn, or "
                "detach it."
            )
    return None
