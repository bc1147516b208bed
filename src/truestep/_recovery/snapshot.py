"""What a forward changes besides gradients, kept so that running it again leaves no trace."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import random
import sys
import types
from collections import UserDict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from truestep._batch.tree import is_array
from truestep._recovery.tensors import LARGE, WatchedTensors, Writes, is_dense

# A module's longer containers hold a vocabulary or a data set. They are copied, but not searched for more.
_LONG = 1024
# A first step copies tensors of fewer elements in any case, as compiled code and NumPy write them unseen.
_SMALL = 2**16
_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, types.FunctionType})
_CONTAINERS = (dict, list, set, deque, tuple)
_EVERY_MODULE_HAS = frozenset(vars(nn.Module()))
_HOOK_TABLES = [name for name in _EVERY_MODULE_HAS if "_hooks" in name]


class Snapshot:
    """The state of some layers and their parameters, or of a batch, as it is now.

    Attributes, containers and buffers are always copied, and other tensors as `WatchedTensors` decides.
    """

    def __init__(
        self,
        writes: Writes,
        layers: list[nn.Module],
        params: list[torch.Tensor],
        *,
        batch: Any = None,
        first: bool = False,
        all_buffers: bool = False,
    ) -> None:
        # A scripted module keeps its state outside Python, where only its buffers can be reached.
        scripted = [layer for layer in layers if isinstance(layer, torch.jit.ScriptModule)]
        layers = [layer for layer in layers if not isinstance(layer, torch.jit.ScriptModule)] if scripted else layers
        self._thawed = [param for param in params if param.requires_grad]
        self._layers, self._params, self._first_hook = layers, params, RemovableHandle.next_id
        self._attributes = [vars(layer).copy() for layer in layers]
        # By id, each with its items. A table of hooks is among them only if its layer has a hook on its forward.
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._hook_tables: dict[int, list[tuple[Any, list[Any]]]] = {}
        self._arrays: list[tuple[Any, Any]] = []
        # The slots of dataclasses, and whether the batch's tensors require a gradient.
        self._fields: list[tuple[object, str, object]] = []
        self._found, self._keys = list(params), list[object](map(id, params))
        self._buffers: dict[int, list[int]] = {}
        for layer, attributes in zip(layers, self._attributes, strict=True):
            self._visit_layer(layer, attributes)
        for module in scripted:
            self._visit_buffers(module, dict(module.named_buffers(recurse=False)))
        self._visit(batch, ("batch",), in_batch=True)
        self.tensors = WatchedTensors(self._found, self._keys, writes, first=first)
        others = range(len(params), len(self._found))
        self._copied_in_case = [index for index in others if self._found[index].numel() < _SMALL] if first else []
        # Kernels such as BatchNorm's write buffers without a sign.
        for index in itertools.chain(self._copied_in_case, *self._buffers.values()):
            if all_buffers or self._found[index].is_floating_point() or self._found[index].numel() < LARGE:
                self.tensors.keep(index)

    def _visit_layer(self, layer: nn.Module, attributes: dict[str, Any]) -> None:
        for name in attributes.keys() - _EVERY_MODULE_HAS:
            value = attributes[name]
            if type(value) not in _ATOMS and not (type(value) is tuple and _ATOMS.issuperset(map(type, value))):
                self._visit(value, (id(layer), type(layer).__name__, name), in_batch=False)
        if children := attributes["_modules"]:
            self._containers[id(children)] = children, _items(children)
        if attributes["_forward_pre_hooks"] or attributes["_forward_hooks"]:
            tables = (attributes.get(name) for name in _HOOK_TABLES)
            self._hook_tables[id(layer)] = [(table, _items(table)) for table in tables if table]
        if buffers := attributes["_buffers"]:
            self._containers[id(buffers)] = buffers, _items(buffers)
            self._visit_buffers(layer, buffers)

    def _visit_buffers(self, layer: nn.Module, buffers: dict[str, Any]) -> None:
        dense = {name: buffer for name, buffer in buffers.items() if buffer is not None and is_dense(buffer)}
        self._buffers[id(layer)] = list(range(len(self._found), len(self._found) + len(dense)))
        self._found += dense.values()
        self._keys += [(id(layer), type(layer).__name__, name) for name in dense]

    def _visit(self, value: Any, place: tuple[object, ...], *, in_batch: bool) -> None:
        if isinstance(value, torch.Tensor):
            if is_dense(value) and (in_batch or not (value.requires_grad or isinstance(value, nn.Parameter))):
                self._found.append(value)
                self._keys.append(place)
                if in_batch and value.is_leaf:
                    self._fields.append((value, "requires_grad", value.requires_grad))
        elif isinstance(value, _CONTAINERS):
            if id(value) not in self._containers:
                items = _items(value)
                self._containers[id(value)] = value, items
                if (in_batch or len(value) <= _LONG) and not _ATOMS.issuperset(map(type, items)):
                    # All rows of a list share a place, as their number varies.
                    for name, item in value.items() if isinstance(value, dict) else ((..., item) for item in value):
                        self._visit(item, (*place, name), in_batch=in_batch)
        elif is_array(value):
            if value.flags.writeable and (in_batch or value.size < LARGE):
                self._arrays.append((value, value.copy()))
        elif isinstance(value, type | nn.Module | types.ModuleType):
            return
        elif hasattr(value, "__dict__"):
            is_record = isinstance(value, types.SimpleNamespace | UserDict) or dataclasses.is_dataclass(value)
            # An object of a batch that holds no tensor may be an image that loads itself lazily.
            if is_record or (in_batch and _holds_tensors(vars(value), depth=2)):
                self._visit(vars(value), place, in_batch=in_batch)
        elif dataclasses.is_dataclass(value):
            for name in (field.name for field in dataclasses.fields(value) if hasattr(value, field.name)):
                self._fields.append((value, name, getattr(value, name)))
                self._visit(getattr(value, name), (*place, name), in_batch=in_batch)

    def notice_writes(self) -> None:
        """Have later snapshots keep the tensors that were changed since this one."""
        self.tensors.notice_writes()
        self.tensors.notice_changed_values(self._copied_in_case)

    def changes(self) -> Iterator[tuple[object, Any, Any]]:
        """The layers' tensors and floats that have changed: where each lies, and its value then and now."""
        yield from self.tensors.changes()
        for layer, attributes in zip(self._layers, self._attributes, strict=True):
            _, items = self._containers.get(id(layer._buffers), (None, []))
            before = attributes | dict(zip(items, items[len(items) // 2 :], strict=False))
            for name, now in (vars(layer) | layer._buffers).items():
                if now is not before.get(name) and type(now) is not int and _is_state(now):
                    yield (id(layer), type(layer).__name__, name), before.get(name), now

    def restore(self) -> bool:
        """Put back all but the tensors that are lost. Returns whether a value that the layers keep had changed."""
        self.notice_writes()
        moved = self.tensors.put_back()
        containers_changed = sum(_refill(container, items) for container, items in self._containers.values()) > 0
        changed = [bool(moved), containers_changed]
        for array, values in self._arrays:
            changed.append(array.tobytes() != values.tobytes())
            array[...] = values
        for owner, name, value in self._fields:
            if getattr(owner, name) is not value:
                object.__setattr__(owner, name, value)
        for param in self._thawed:
            param.requires_grad_(True)
        attributes_changed = False
        weights_moved = any(index < len(self._params) for index in moved)
        for layer, attributes in zip(self._layers, self._attributes, strict=True):
            changed += [_is_state(old) for name, old in attributes.items() if vars(layer).get(name) is not old]
            refilled = [self._refill_own(layer._modules), self._refill_own(layer._buffers)]
            rebound = _refill(vars(layer), _items(attributes)) or any(refilled)
            attributes_changed |= rebound
            if rebound or weights_moved:
                # A hook that ran once and removed itself has had its work undone.
                for table, items in self._hook_tables.get(id(layer), ()):
                    _refill(table, items)
        # Otherwise no flag has been put back, and a hook that is registered only once would be gone for good.
        if attributes_changed or containers_changed:
            self._remove_new_hooks()
        return any(changed)

    def redo(self, earlier: Mapping[nn.Module, dict[str, Any]]) -> None:
        """After it has been undone: put back its tensors and containers, and the attributes that were set since the
        layers had those of `earlier`. The others, which engines count in, and all hooks stay as they are.
        """
        self.tensors.put_back()
        for container, items in self._containers.values():
            _refill(container, items)
        for array, values in self._arrays:
            array[...] = values
        found = set(map(id, self._found))
        for layer, now in zip(self._layers, self._attributes, strict=True):
            then = earlier.get(layer, {})
            is_set = {name for name, value in now.items() if name not in then or then[name] is not value}
            vars(layer).update({name: value for name, value in now.items() if name in is_set or id(value) in found})

    def has_new_floats(self, earlier: Snapshot) -> bool:
        """Whether the layers keep such a tensor that they did not keep then, other than as a buffer."""
        buffers = (self._found[index] for indices in self._buffers.values() for index in indices)
        known = set(map(id, itertools.chain(earlier._found, buffers)))
        return any(id(tensor) not in known and tensor.is_floating_point() for tensor in self._found)

    def restore_buffers(self) -> None:
        """Only those, and their layers' attributes, which describe a cache such as that of rotary embeddings."""
        self.notice_writes()
        moved = self.tensors.put_back([index for indices in self._buffers.values() for index in indices])
        for layer, attributes in zip(self._layers, self._attributes, strict=True):
            if self._refill_own(layer._buffers) or not moved.isdisjoint(self._buffers.get(id(layer), ())):
                _refill(vars(layer), _items(attributes))

    def _refill_own(self, table: dict[str, Any]) -> bool:
        """For a layer's buffers or children, of which no note was made if there were none."""
        return _refill(*self._containers.get(id(table), (table, [])))

    def _remove_new_hooks(self) -> None:
        tables = [attributes.get(name) for attributes in self._attributes for name in _HOOK_TABLES]
        tables += [table for p in self._params for table in (p._backward_hooks, p._post_accumulate_grad_hooks)]
        for table in filter(None, tables):
            for key in [key for key in table if isinstance(key, int) and key >= self._first_hook]:
                del table[key]


def describe(place: Any) -> str:
    """A key of `WatchedTensors.lost` that is no parameter's."""
    start, rest = ("batch", place[1:]) if place[0] == "batch" else (f"{place[1]}.{place[2]}", place[3:])
    return start + "".join("[…]" if part is ... else f"[{part!r}]" for part in rest)


def _is_state(value: object) -> bool:
    """A number or a tensor of values. FSDP1 binds its views of the weights anew in every forward."""
    return (
        is_dense(value) and not value.requires_grad if isinstance(value, torch.Tensor) else type(value) in (int, float)
    )


def _holds_tensors(value: Any, depth: int) -> bool:
    if depth and isinstance(value, _CONTAINERS):
        return any(_holds_tensors(item, depth - 1) for item in _items(value))
    return isinstance(value, torch.Tensor) or is_array(value)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> bool:
    """Returns whether it held anything else."""
    now = _items(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return False
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
    return True


class RandomState:
    """The global generators of torch, Python and NumPy, as they are now."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._cpu, self._python = torch.get_rng_state(), random.getstate()
        self._devices = {
            d: torch.get_device_module(d).get_rng_state(d) for d in devices if d.type not in ("cpu", "meta")
        }
        self._numpy = sys.modules["numpy.random"].get_state() if "numpy.random" in sys.modules else None

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        random.setstate(self._python)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)
