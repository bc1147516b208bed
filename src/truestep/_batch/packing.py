"""A microbatch or a metric as bytes for another rank: JSON for its structure, and then its tensors' memory."""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import sys
from collections import defaultdict
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from truestep._batch import tree

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set}


def pack(value: Any, path: str) -> bytes:
    """Raises `TypeError`, with its path, for a part that is neither structure nor a tensor nor a plain value."""
    blobs: list[bytes] = []
    header = json.dumps(_describe(value, path, blobs)).encode()
    return b"".join(len(part).to_bytes(8, "little") + part for part in (header, *blobs))


def unpack(packed: bytes, accelerator: torch.device) -> Any:
    """Tensors that lay on an accelerator are put on `accelerator`. No module is imported."""
    parts, at = [], 0
    while at < len(packed):
        size = int.from_bytes(packed[at : at + 8], "little")
        parts.append(bytearray(packed[at + 8 : at + 8 + size]))
        at += 8 + size
    return _build(json.loads(parts[0]), parts[1:], accelerator)


def _describe(value: Any, path: str, blobs: list[bytes]) -> Any:
    def of(part: Any, step: str = "") -> Any:
        return _describe(part, path + step, blobs)

    kind, numpy = type(value), tree.numpy_if_imported()
    if value is None or kind in (bool, int, float, str) or (numpy is not None and kind is numpy.str_):
        return value
    if kind is bytes:
        blobs.append(value)
        return ["bytes", len(blobs) - 1]
    if isinstance(value, torch.dtype | torch.device):
        return [kind.__name__, str(value).removeprefix("torch.")]
    if kind in (torch.Tensor, torch.nn.Parameter) and not value.is_nested and value.layout == torch.strided:
        # A view would bring along all that it is a view of, which may be the whole data set.
        flat = (
            value.detach().resolve_conj().resolve_neg().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        )
        memory = bytearray(flat.nbytes)
        if memory:
            torch.frombuffer(memory, dtype=flat.dtype).copy_(flat)
        return ["tensor", of(bytes(memory)), of(value.dtype), value.shape, value.is_cpu, value.requires_grad]
    if kind is torch.Tensor and value.is_sparse:
        return ["sparse", of(value.coalesce().indices()), of(value.coalesce().values()), value.shape]
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic) and not value.dtype.names:
        items = of(value.ravel().tolist()) if value.dtype.hasobject else of(value.tobytes())
        return ["array", items, value.dtype.str, value.shape, isinstance(value, numpy.generic)]
    if kind in _SEQUENCES.values():
        return [kind.__name__, *(of(item, f"[{index}]") for index, item in enumerate(value))]
    name = [kind.__module__, kind.__qualname__] if _class_named(kind.__module__, kind.__qualname__) is kind else None
    if isinstance(value, Mapping):
        items = [[of(key), of(item, f"[{key!r}]")] for key, item in value.items()]
        return [
            "mapping",
            name if isinstance(value, MutableMapping) and not isinstance(value, defaultdict) else None,
            items,
        ]
    if name and isinstance(value, enum.Enum):
        return ["enum", name, of(value.value)]
    if name and isinstance(value, tuple):
        return ["named", name, of(tuple(value))]
    if name and dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return ["record", name, {each: of(getattr(value, each), f".{each}") for each in names}]
    raise TypeError(
        f"{path} is a {kind.__name__}, which cannot be sent to another rank. Use tensors, arrays, numbers and strings, "
        "in dicts, lists, tuples or dataclasses that are defined at the top of a module."
    )


def _class_named(module: str, name: str) -> Any:
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))


def _build(described: Any, blobs: list[bytearray], accelerator: torch.device) -> Any:
    def of(part: Any) -> Any:
        return _build(part, blobs, accelerator)

    match described:
        case ["bytes", index]:
            return bytes(blobs[index])
        case ["dtype", name]:
            return getattr(torch, name)
        case ["device", name]:
            return torch.device(name) if name == "cpu" else accelerator
        case ["tensor", ["bytes", index], dtype, shape, on_cpu, requires_grad]:
            memory, dtype = blobs[index], of(dtype)
            flat = (
                torch.frombuffer(memory, dtype=dtype).clone() if memory else torch.empty(0, dtype=dtype, device="cpu")
            )
            return flat.view(shape).to("cpu" if on_cpu else accelerator).requires_grad_(requires_grad)
        case ["sparse", indices, values, shape]:
            return torch.sparse_coo_tensor(of(indices), of(values), shape, check_invariants=False)
        case ["array", items, dtype, shape, is_scalar]:
            import numpy

            items = of(items)
            array = numpy.frombuffer(items, dtype).copy() if isinstance(items, bytes) else numpy.fromiter(items, object)
            return array[0] if is_scalar else array.reshape(shape)
        case ["mapping", name, items]:
            kind, built = _class_named(*name) if name else dict, {of(key): of(item) for key, item in items}
            if not issubclass(kind, dict):
                return kind(built)
            mapping = kind.__new__(kind)  # A subclass's constructor may take anything.
            for key, item in built.items():
                mapping[key] = item
            return mapping
        case ["enum", name, value]:
            return _class_named(*name)(of(value))
        case ["named", name, items]:
            kind = _class_named(*name)
            return tuple.__new__(kind, of(items)) if hasattr(kind, "_fields") else kind(of(items))
        case ["record", name, fields]:
            record = object.__new__(_class_named(*name))
            for field, value in fields.items():
                object.__setattr__(record, field, of(value))
            return record
        case [kind, *items]:
            return _SEQUENCES[kind](map(of, items))
    return described
