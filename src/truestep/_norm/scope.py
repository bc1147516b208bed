"""What a call of the norm covers: this rank's parameters, and who else holds each of them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef

from truestep._comm import c10d
from truestep._comm.control import Control, control_of
from truestep._engines import Pipeline
from truestep._errors import LayoutError
from truestep._layout.copies import Copies
from truestep._layout.layout import Layout, count_copies
from truestep._layout.local_layout import LocalLayout
from truestep._torch import dtensor

Parameters: TypeAlias = "torch.Tensor | Iterable[torch.Tensor] | nn.Module | Iterable[nn.Module] | Pipeline"


class Listed(NamedTuple):
    params: list[torch.Tensor]
    # Empty unless the caller passed modules.
    modules: list[nn.Module]


def listed(parameters: Parameters) -> Listed:
    """Each parameter once, however it was passed."""
    if isinstance(parameters, Pipeline):
        parameters = parameters._modules
    whole = isinstance(parameters, torch.Tensor | nn.Module) or not isinstance(parameters, Iterable)
    items = [parameters] if whole else list(parameters)  # type: ignore[arg-type]
    kinds = set(map(type, items))
    if all(issubclass(kind, torch.Tensor) for kind in kinds):
        params, modules = items, list[Any]()
    elif all(issubclass(kind, nn.Module) for kind in kinds):
        params, modules = [param for module in items for param in module.parameters()], items  # type: ignore[union-attr]
    else:
        found = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"Expected a tensor, tensors, a module or modules, but got {found}.")
    if len(set(map(id, params))) < len(params):
        params = list({id(param): param for param in params}.values())
    return Listed(params, modules)  # type: ignore[arg-type]


def indices_in(layout: Layout, params: list[torch.Tensor]) -> tuple[int, ...]:
    try:
        return tuple(map(layout._index.__getitem__, map(id, params)))
    except KeyError:
        stranger = next(param for param in params if id(param) not in layout._index)
        raise LayoutError(
            f"A parameter of shape {list(stranger.shape)} is not in the layout's model. Build the Layout from the "
            "whole model, after it has been wrapped, sharded and moved to its device."
        ) from None


@dataclass
class Inferred:
    """The layout of parameters that came without one."""

    serial: int
    copies: Copies
    indices: tuple[int, ...]
    # An id can be reused. A weak reference to a tensor would tell, but would make `swap_tensors` refuse that tensor.
    first_storage: StorageWeakRef | None


@dataclass
class Memory:
    """The layouts inferred lately on this rank. It keeps no parameter alive."""

    known: dict[object, Inferred] = field(default_factory=dict)
    latest: Inferred | None = None
    on_accelerator: bool = False

    def recall(self, given: Listed) -> Inferred | None:
        found = self.known.get(_key(given))
        return None if found is None or (found.first_storage and found.first_storage.expired()) else found

    def infer(self, given: Listed, control: Control) -> Inferred:
        """A collective."""
        local_layout = LocalLayout(control.ranks)
        with control.raise_on_all("working out a layout", LayoutError):
            if given.modules:
                local_layout.read_modules(given.modules, range(len(given.modules)))
            else:
                local_layout.read_tensors(given.params)
            position = {id(local_param.param): index for index, local_param in enumerate(local_layout.local_params)}
            if given.modules:  # Reading the modules has put FSDP's sharded parameters back.
                given.params[:] = listed(given.modules).params
            indices = tuple(position[id(param)] for param in given.params)
        first = next((v for v in map(dtensor.local, given.params) if v.layout == torch.strided), None)
        storage = None if first is None else StorageWeakRef(first.untyped_storage())
        serial = 1 if self.latest is None else self.latest.serial % 4093 + 1
        self.latest = Inferred(serial, count_copies(local_layout, control), indices, storage)
        self.on_accelerator |= self.latest.copies.device.type != "cpu"
        if len(self.known) >= 16:
            del self.known[next(iter(self.known))]
        self.known[_key(given)] = self.latest
        return self.latest


def _key(given: Listed) -> object:
    spreads = {dtensor.spread_key(param) for param in given.params[:1] if isinstance(param, DTensor)}
    return tuple(map(id, given.params)), tuple(map(id, given.modules)), *spreads


_memories: weakref.WeakKeyDictionary[Control, Memory] = weakref.WeakKeyDictionary()
_memory_alone = Memory()
_world_controls: weakref.WeakKeyDictionary[dist.ProcessGroup, Control] = weakref.WeakKeyDictionary()


def world_size() -> int:
    return dist.get_world_size() if c10d.is_running() else 1


def world_control() -> Control:
    """Remembered, since listing the world's ranks at every call would take time in proportion to their number."""
    if world_size() == 1:
        return control_of((0,))
    if (world := c10d.world()) not in _world_controls:
        _world_controls[world] = control_of(c10d.world_ranks())
    return _world_controls[world]


def memory_of(control: Control) -> Memory:
    return _memories.setdefault(control, Memory()) if control.size > 1 else _memory_alone


def resolve(
    parameters: Parameters, layout: Layout | None, topic: str, error: Exception | None = None
) -> tuple[Copies, list[torch.Tensor], tuple[int, ...]]:
    """The parameters, with who holds them and their indices there. Costs one small CPU collective.

    `error`, like any in listing the parameters, is raised on every rank.
    """
    control = layout._control if isinstance(layout, Layout) else world_control()
    memory, given, indices, recalled = memory_of(control), Listed([], []), tuple[int, ...](), None

    def propose() -> dict[str, int]:
        nonlocal given, indices, recalled
        if error is not None:
            raise error
        require_layout(layout)
        given = listed(parameters)
        if layout is not None:
            indices = indices_in(layout, given.params)
        recalled = memory.recall(given) if layout is None else None
        serial = 0 if recalled is None else recalled.serial
        return {"highest": serial, "lowest": -serial}

    agreed = control.agree(topic, propose, ["highest", "lowest"])
    if layout is not None:
        return layout._copies, given.params, indices
    if recalled is None or agreed["highest"] != -agreed["lowest"]:
        recalled = memory.infer(given, control)
    return recalled.copies, given.params, recalled.indices


def require_layout(layout: object) -> None:
    if not isinstance(layout, Layout | None):
        raise TypeError(f"layout= takes a truestep.Layout, not {type(layout).__name__}.")
