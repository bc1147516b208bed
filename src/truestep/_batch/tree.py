"""Walking a batch: which fields hold one entry per row, and taking some rows of all of them."""

from __future__ import annotations

import copy
import dataclasses
import enum
import sys
from collections.abc import Callable, Mapping, MutableMapping, Set
from numbers import Number
from typing import Any, TypeAlias

import torch

# The paths of the tuples, or of an outermost list, that are taken to hold one item per row. Others are structure.
Reading: TypeAlias = Set[str]
AS_STRUCTURE: Reading = frozenset()
SCALARS = (Number, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)


def _rebuild(
    node: Any,
    visit: Callable[[Any, str], Any],
    path: str = "batch",
    reading: Reading = AS_STRUCTURE,
    rows: slice | list[int] = slice(None),
) -> Any:
    """A copy of the structure, with `visit(leaf, path)` in place of each leaf."""
    if isinstance(node, Mapping):
        items = {key: _rebuild(value, visit, f"{path}[{key!r}]", reading, rows) for key, value in node.items()}
        if hasattr(type(node), "encodings"):  # A BatchEncoding also keeps a tokenizer's notes on each row.
            encoding: Any = node
            notes = encoding.encodings and _take(encoding.encodings, rows)
            return type(encoding)(items, encoding=notes or None, n_sequences=encoding.n_sequences)
        if type(node) is dict or not isinstance(node, MutableMapping):
            return items
        clone = copy.copy(node)
        for key, value in items.items():
            clone[key] = value
        return clone
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        record = copy.copy(node)
        for name in (field.name for field in dataclasses.fields(node) if hasattr(node, field.name)):
            object.__setattr__(record, name, _rebuild(getattr(node, name), visit, f"{path}.{name}", reading, rows))
        return record
    if isinstance(node, torch.nn.utils.rnn.PackedSequence) or path in reading:
        return visit(node, path)
    if isinstance(node, tuple) or (isinstance(node, list) and path == "batch"):
        children = [_rebuild(child, visit, f"{path}[{index}]", reading, rows) for index, child in enumerate(node)]
        return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)
    return visit(node, path)


def leaves(batch: Any, reading: Reading = AS_STRUCTURE, path: str = "batch") -> dict[str, Any]:
    """Every field that is not structure, by its path."""
    found: dict[str, Any] = {}
    _rebuild(batch, lambda leaf, path: found.setdefault(path, leaf), path, reading)
    return found


def children(node: Any, path: str) -> dict[str, Any]:
    """What lies directly in a piece of structure, by its path. Nothing for a field."""
    if isinstance(node, Mapping):
        return {f"{path}[{key!r}]": value for key, value in node.items()}
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = (field.name for field in dataclasses.fields(node) if hasattr(node, field.name))
        return {f"{path}.{name}": getattr(node, name) for name in names}
    is_tuple = isinstance(node, tuple) and not isinstance(node, torch.nn.utils.rnn.PackedSequence)
    if is_tuple or (isinstance(node, list) and path == "batch"):
        return {f"{path}[{index}]": child for index, child in enumerate(node)}
    return {}


def map_tensors(batch: Any, function: Callable[[torch.Tensor, str], torch.Tensor]) -> Any:
    """A copy of the batch with `function(tensor, path)` in place of each tensor, also of those in a row's item."""

    def visit(leaf: Any, path: str) -> Any:
        # A list of plain values, such as token ids, can be long and holds no tensor.
        if isinstance(leaf, list) and not (leaf and isinstance(leaf[0], Number | str)):
            return [_rebuild(item, visit, f"{path}[{index}]") for index, item in enumerate(leaf)]
        return function(leaf, path) if isinstance(leaf, torch.Tensor) else leaf

    return _rebuild(batch, visit)


def tensors(batch: Any) -> dict[str, torch.Tensor]:
    """All of them, by their paths."""
    found: dict[str, torch.Tensor] = {}
    map_tensors(batch, lambda tensor, path: found.setdefault(path, tensor))
    return found


def numpy_if_imported() -> Any:
    return sys.modules.get("numpy")


def is_array(value: object) -> bool:
    return (numpy := numpy_if_imported()) is not None and isinstance(value, numpy.ndarray)


def has_rows(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor) or is_array(leaf):
        return bool(leaf.ndim)
    return isinstance(leaf, list) or type(leaf) is tuple


def length(field: Any) -> int:
    return field.size(0) if isinstance(field, torch.Tensor) else len(field)


def _is_scalar(leaf: Any) -> bool:
    return isinstance(leaf, SCALARS) or getattr(leaf, "ndim", None) == 0


def count_rows(batch: Any, reading: Reading = AS_STRUCTURE) -> int:
    """The number of rows. Raises, naming the field, if the batch cannot be cut by rows."""
    found = leaves(batch, reading)
    lengths = {path: length(leaf) for path, leaf in found.items() if has_rows(leaf)}
    for path, leaf in found.items():
        if path not in lengths and not _is_scalar(leaf):
            raise TypeError(
                f"{path} is a {type(leaf).__name__}, which cannot be cut into rows. Make it a tensor, an array or a "
                "list with one item per row, or pass split= to Step."
            )
    if not lengths:
        if any(leaf is not None for leaf in found.values()):
            raise ValueError(
                "The batch has no field with rows. Give it a tensor, an array or a list with one item per row, or "
                "pass split= to Step."
            )
        return 0
    (first, rows), *others = lengths.items()
    for path, other in others:
        if other != rows:
            raise ValueError(
                f"{path} has {other} rows but {first} has {rows}. Every field needs one entry per row; for packed "
                "sequences and other fields that do not, pass split= to Step."
            )
    return rows


def own_copy(batch: Any) -> Any:
    """A copy whose containers, tensors and arrays can be changed without changing the batch's."""

    def visit(leaf: Any, path: str) -> Any:
        if isinstance(leaf, list):
            return [item if isinstance(item, SCALARS) else _rebuild(item, visit, "") for item in leaf]
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().clone().requires_grad_(leaf.requires_grad)
        return leaf.copy() if is_array(leaf) else leaf

    return _rebuild(batch, visit)


def take_rows(batch: Any, start: int | None = None, stop: int | None = None, reading: Reading = AS_STRUCTURE) -> Any:
    """Some rows, or all, in containers of their own. Tensors are views."""
    return pick_rows(batch, slice(start, stop), reading)


def pick_rows(batch: Any, rows: slice | list[int], reading: Reading = AS_STRUCTURE) -> Any:
    return _rebuild(batch, lambda leaf, _: _take(leaf, rows) if has_rows(leaf) else leaf, "batch", reading, rows)


def _take(field: Any, rows: slice | list[int]) -> Any:
    if isinstance(field, list | tuple):
        items = field[rows] if isinstance(rows, slice) else [field[row] for row in rows]
        return tuple(items) if isinstance(field, tuple) else items
    if isinstance(rows, slice) and rows.indices(length(field)) == (0, length(field), 1):
        return field
    if isinstance(field, torch.Tensor) and field.is_sparse:
        return field.index_select(0, torch.arange(len(field), device=field.device)[rows])
    return field[rows]
