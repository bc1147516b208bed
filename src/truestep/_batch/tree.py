"""Walking a batch: which fields hold one entry per row, and taking some rows of all of them."""

from __future__ import annotations

import copy
import dataclasses
import enum
import sys
from collections.abc import Callable, Mapping, MutableMapping
from numbers import Number
from typing import Any

import torch

_SCALARS = (Number, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)


def _rebuild(node: Any, visit: Callable[[Any, str], Any], rows: slice, path: str = "batch") -> Any:
    """A copy of the structure, with `visit(leaf, path)` in place of each leaf."""
    if isinstance(node, Mapping):
        items = {key: _rebuild(value, visit, rows, f"{path}[{key!r}]") for key, value in node.items()}
        if hasattr(type(node), "encodings"):  # A BatchEncoding also keeps a tokenizer's notes on each row.
            encoding: Any = node
            notes = encoding.encodings and encoding.encodings[rows]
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
            object.__setattr__(record, name, _rebuild(getattr(node, name), visit, rows, f"{path}.{name}"))
        return record
    if isinstance(node, torch.nn.utils.rnn.PackedSequence):
        return visit(node, path)
    if isinstance(node, tuple) or (isinstance(node, list) and path == "batch"):
        children = [_rebuild(child, visit, rows, f"{path}[{index}]") for index, child in enumerate(node)]
        return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)
    return visit(node, path)


def leaves(batch: Any) -> dict[str, Any]:
    """Every field that is not structure, by its path."""
    found: dict[str, Any] = {}
    _rebuild(batch, lambda leaf, path: found.setdefault(path, leaf), slice(None))
    return found


def map_tensors(batch: Any, function: Callable[[torch.Tensor, str], torch.Tensor]) -> Any:
    """A copy of the batch with `function(tensor, path)` in place of each tensor, also of those in a row's item."""

    def visit(leaf: Any, path: str) -> Any:
        # A list of plain values, such as token ids, can be long and holds no tensor.
        if isinstance(leaf, list) and not (leaf and isinstance(leaf[0], Number | str)):
            return [_rebuild(item, visit, slice(None), f"{path}[{index}]") for index, item in enumerate(leaf)]
        return function(leaf, path) if isinstance(leaf, torch.Tensor) else leaf

    return _rebuild(batch, visit, slice(None))


def _has_rows(leaf: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if isinstance(leaf, torch.Tensor) or (numpy is not None and isinstance(leaf, numpy.ndarray)):
        return bool(leaf.ndim)
    return isinstance(leaf, list)


def _is_scalar(leaf: Any) -> bool:
    return isinstance(leaf, _SCALARS) or getattr(leaf, "ndim", None) == 0


def count_rows(batch: Any) -> int:
    """The number of rows. Raises, naming the field, if the batch cannot be cut by rows."""
    found = leaves(batch)
    lengths = {path: len(leaf) for path, leaf in found.items() if _has_rows(leaf)}
    for path, leaf in found.items():
        if path not in lengths and not _is_scalar(leaf):
            raise TypeError(
                f"{path} is a {type(leaf).__name__}, which cannot be cut into rows. Make it a tensor, an array or a "
                "list with one item per row, or pass split= to Step."
            )
    if not lengths:
        if any(leaf is not None for leaf in found.values()):
            raise ValueError(
                "The batch has no field with rows. An outermost list is structure: for a list with one item per row, "
                "pass it in a dict, such as {'items': items}."
            )
        return 0
    (first, rows), *others = lengths.items()
    for path, length in others:
        if length != rows:
            raise ValueError(
                f"{path} has {length} rows but {first} has {rows}. Every field needs one entry per row; for packed "
                "sequences and other fields that do not, pass split= to Step."
            )
    return rows


def own_copy(batch: Any) -> Any:
    """A copy whose containers, tensors and arrays can be changed without changing the batch's."""

    def visit(leaf: Any, path: str) -> Any:
        if isinstance(leaf, list):
            return [item if isinstance(item, _SCALARS) else _rebuild(item, visit, slice(None), "") for item in leaf]
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().clone().requires_grad_(leaf.requires_grad)
        return leaf.copy() if _has_rows(leaf) else leaf

    return _rebuild(batch, visit, slice(None))


def take_rows(batch: Any, start: int | None = None, stop: int | None = None) -> Any:
    """Some rows, or all, in containers of their own. Tensors are views."""
    rows = slice(start, stop)

    def take(leaf: Any, path: str) -> Any:
        if not _has_rows(leaf):
            return leaf
        if isinstance(leaf, torch.Tensor) and leaf.is_sparse:
            return leaf.index_select(0, torch.arange(len(leaf), device=leaf.device)[rows])
        whole = rows.indices(len(leaf)) == (0, len(leaf), 1)
        return leaf if whole and not isinstance(leaf, list) else leaf[rows]

    return _rebuild(batch, take, rows)
