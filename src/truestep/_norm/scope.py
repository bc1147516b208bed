"""What a call of the norm covers: this rank's parameters, and who else holds each of them."""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef

from truestep._comm import c10d
from truestep._comm.control import Control, control_of
from truestep._engines import Pipeline, optimizer_engines_in, refuse_kept_elsewhere
from truestep._errors import LayoutError
from truestep._layout.copies import Copies
from truestep._layout.layout import Layout, count_copies
from truestep._layout.local_layout import LocalLayout
from truestep._torch import dtensor, join

Parameters: TypeAlias = "torch.Tensor | Iterable[torch.Tensor] | nn.Module | Iterable[nn.Module] | Pipeline"


class Scope:
    """A call's arguments, as this rank reads them. A fault in them waits in `error` until all ranks can raise it.

    `check` raises on the arguments that are not given here.
    """

    def __init__(
        self,
        parameters: Parameters,
        layout: Layout | None,
        norm_type: float = 2.0,
        check: Callable[[], object] = lambda: None,
    ) -> None:
        self.norm_type = 2.0
        self.layout = layout if isinstance(layout, Layout) else None
        if not self.is_alone():
            join.refuse_inside()
        # Those that keep the gradients themselves, or None. Looking for them must not use up an iterator.
        self.engines = optimizer_engines_in(parameters if isinstance(parameters, list | tuple) else [parameters])
        self.params: list[torch.Tensor] = []
        # Empty unless the caller passed modules.
        self.modules: list[nn.Module] = []
        # Of the parameters in `layout`.
        self.indices: tuple[int, ...] = ()
        self.error: Exception | None = None
        try:
            self.norm_type = checked_order(norm_type)
            check()
            require_layout(layout)
            params, modules = _params_and_modules(parameters)
            if self.engines is None:
                refuse_kept_elsewhere(params)
            self.indices = () if layout is None else _indices_in(layout, params)
            self.params, self.modules = params, modules
        except Exception as caught:
            self.error = caught

    def is_alone(self) -> bool:
        return (c10d.world_size() if self.layout is None else self.layout._control.size) == 1

    def advice(self) -> str:
        return "" if self.layout is None else self.layout._advice()

    def raise_error(self) -> None:
        if self.error is not None:
            raise self.error

    def agree(self, topic: str) -> tuple[Copies, tuple[int, ...]]:
        """Who holds the parameters, and their indices there. One small CPU collective, which also raises `error`."""
        control, cache = world_cache() if self.layout is None else (self.layout._control, LayoutCache())
        found = cache.find(self)

        def propose() -> dict[str, int]:
            self.raise_error()
            return {} if found is None else {"highest": found.serial, "lowest": -found.serial}

        agreed = control.agree(topic, propose, ["highest", "lowest"])
        if self.layout is not None:
            return self.layout._copies, self.indices
        if found is None or agreed["highest"] != -agreed["lowest"]:
            found = cache.infer(self, control)
        return found.copies, found.indices


def checked_order(norm_type: float | str) -> float:
    p = float(norm_type)
    if p == 0 or math.isnan(p):
        raise ValueError(f"norm_type must be a number other than 0, or inf, not {p}.")
    return p


def require_layout(layout: object) -> None:
    if not isinstance(layout, Layout | None):
        raise TypeError(f"layout= takes a truestep.Layout, not {type(layout).__name__}.")


def listed(items: Iterable[Any]) -> list[Any]:
    """Raises for an iterator that is empty because it was used before. A stage without parameters gives a fresh one."""
    # filter() and map() hold the generator that they read, and chain() lets go of what it has read.
    sources = (
        [each for each in gc.get_referents(items) if isinstance(each, Iterator)]
        if isinstance(items, filter | map | itertools.chain)
        else [items]
    )
    used_up = not sources or any(inspect.isgenerator(each) and each.gi_frame is None for each in sources)
    found = list(items)
    if used_up and not found:
        raise ValueError("These tensors come from an iterator that has been used up. Make a list of them, once.")
    return found


def _params_and_modules(parameters: Any) -> tuple[list[torch.Tensor], list[nn.Module]]:
    """Each parameter once, however it was passed."""
    if isinstance(parameters, Pipeline):
        parameters = parameters._modules
    whole = isinstance(parameters, torch.Tensor | nn.Module) or not isinstance(parameters, Iterable)
    items = [parameters] if whole else listed(parameters)
    kinds = set(map(type, items))
    if all(issubclass(kind, torch.Tensor) for kind in kinds):
        params, modules = items, []
        if items and not any(
            isinstance(each, nn.Parameter) or each.requires_grad or each.grad is not None for each in items
        ):
            raise ValueError(
                "None of these tensors has or requires a gradient. Pass the parameters, not their gradients, or call "
                "get_total_norm(gradients)."
            )
    elif all(issubclass(kind, nn.Module) for kind in kinds):
        params, modules = [param for module in items for param in module.parameters()], items
    else:
        found = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"Expected a tensor, tensors, a module or modules, but got {found}.")
    if len(set(map(id, params))) < len(params):
        params = list({id(param): param for param in params}.values())
    return params, modules


def _indices_in(layout: Layout, params: list[torch.Tensor]) -> tuple[int, ...]:
    try:
        return tuple(map(layout._index.__getitem__, map(id, params)))
    except KeyError:
        stranger = next(param for param in params if id(param) not in layout._index)
        raise LayoutError(
            f"A parameter of shape {list(stranger.shape)} is not in the layout's model. Build the Layout from the "
            "whole model, after it has been wrapped, sharded and moved to its device."
        ) from None


@contextlib.contextmanager
def owners_of(
    grads: list[torch.Tensor], layout: Layout | None
) -> Iterator[tuple[list[torch.Tensor], Callable[[], None]]]:
    """Parameters that have these gradients: the layout's, or else empty ones. With a check to raise on all ranks."""
    owners = (
        {id(each.param.grad): each.param for each in layout._local.local_params} if isinstance(layout, Layout) else {}
    )
    strangers = [
        grad for grad in grads if not isinstance(grad, torch.Tensor) or (layout is not None and id(grad) not in owners)
    ]

    def check() -> None:
        if strangers:
            raise TypeError("get_total_norm takes tensors, and with layout= the gradients of that layout's parameters.")

    if strangers or layout is not None:
        yield [] if strangers else [owners[id(grad)] for grad in grads], check
        return
    # The same ones serve for like tensors, so that their layout is worked out once.
    key = [(g.shape, g.dtype, g.device, isinstance(g, DTensor) and dtensor.spread_key(g)) for g in grads]
    if _stand_ins[0] != key:
        empty = (
            torch.zeros((), dtype=own.dtype, device=own.device).expand(own.shape) for own in map(dtensor.local, grads)
        )
        _stand_ins[:] = key, [dtensor.like(grad, own).requires_grad_() for grad, own in zip(grads, empty, strict=True)]
    for param, grad in zip(params := _stand_ins[1], grads, strict=True):
        param.grad = grad.detach()
    try:
        yield params, check
    finally:
        for param in params:
            param.grad = None


_stand_ins: list[Any] = [None, []]


class InferredLayout(NamedTuple):
    """The layout of parameters that came without one."""

    serial: int
    copies: Copies
    indices: tuple[int, ...]
    # An id can be reused. A weak reference to a tensor would tell, but would make `swap_tensors` refuse that tensor.
    first_storage: StorageWeakRef | None


class LayoutCache:
    """The layouts inferred lately on this rank. It keeps no parameter alive."""

    def __init__(self) -> None:
        self._known: dict[object, InferredLayout] = {}
        self.latest: InferredLayout | None = None
        self.on_accelerator = False

    def find(self, scope: Scope) -> InferredLayout | None:
        found = None if scope.error or not self._known else self._known.get(_key(scope))
        return None if found is None or (found.first_storage and found.first_storage.expired()) else found

    def infer(self, scope: Scope, control: Control) -> InferredLayout:
        """A collective."""
        local_layout = LocalLayout(control.ranks)
        with control.raise_on_all("working out a layout", LayoutError):
            if scope.modules:
                local_layout.read_modules(scope.modules, range(len(scope.modules)))
                # Reading them has put sharded parameters back in the place of gathered ones.
                scope.params, _ = _params_and_modules(scope.modules)
            else:
                local_layout.read_tensors(scope.params)
            position = {id(local_param.param): index for index, local_param in enumerate(local_layout.local_params)}
            indices = tuple(position[id(param)] for param in scope.params)
        first = next((v for v in map(dtensor.local, scope.params) if v.layout == torch.strided), None)
        storage = None if first is None else StorageWeakRef(first.untyped_storage())
        serial = 1 if self.latest is None else self.latest.serial % 4093 + 1
        self.latest = InferredLayout(serial, count_copies(local_layout, control), indices, storage)
        self.on_accelerator |= self.latest.copies.device.type != "cpu"
        if len(self._known) >= 16:
            del self._known[next(iter(self._known))]
        self._known[_key(scope)] = self.latest
        return self.latest


def _key(scope: Scope) -> object:
    spreads = {dtensor.spread_key(param) for param in scope.params[:1] if isinstance(param, DTensor)}
    return tuple(map(id, scope.params)), tuple(map(id, scope.modules)), *spreads


_cache_alone = LayoutCache()
_world_caches: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[Control, LayoutCache]] = weakref.WeakKeyDictionary()


def world_cache() -> tuple[Control, LayoutCache]:
    """With the world's control, since listing its ranks at every call would take time in proportion to their number."""
    if c10d.world_size() == 1:
        return control_of((0,)), _cache_alone
    if (world := c10d.world()) not in _world_caches:
        _world_caches[world] = control_of(c10d.world_ranks()), LayoutCache()
    return _world_caches[world]
