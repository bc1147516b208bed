"""The gradients under Lightning's plugin: the loss scale that each carries, and the sums that no wrapper has taken."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from truestep import _kernels
from truestep._comm import c10d
from truestep._engines.base import Dtypes
from truestep._layout.layout import Layout
from truestep._layout.reducer import Reducer
from truestep._torch import aliases, dtensor


class Scales:
    """A clip or a step unscales some gradients, and moves the scale, while others are still being added to."""

    def __init__(self) -> None:
        # That of the last backward.
        self.scale = 1.0
        self._unscaled: set[int] = set()

    def before_backward(self, scale: float, params: Iterable[torch.Tensor]) -> None:
        """Bring the gradients that it will add to onto its scale."""
        if self._unscaled or scale != self.scale:
            by_factor = defaultdict(list)
            for param in params:
                by_factor[scale / (1 if id(param) in self._unscaled else self.scale)].append(param)
            for factor, alike in by_factor.items():
                multiply(alike, factor)
        self.scale, self._unscaled = scale, set()

    def unscale(self, params: list[torch.Tensor]) -> None:
        if self.scale != 1:
            multiply([param for param in params if id(param) not in self._unscaled], 1 / self.scale)
            self._unscaled.update(map(id, params))


def multiply(params: list[torch.Tensor], factor: float) -> None:
    if factor != 1 and (params := [param for param in params if param.grad is not None]):
        aliases.separate_if_needed(params)
        _kernels.scale_([grad for grad in map(dtensor.local_grad, params) if grad is not None], factor)


class Sums:
    """For a model that has just been wrapped. DDP never reduces a layer that is thawed or added after that."""

    def __init__(self, model: nn.Module, make_layout: Callable[[nn.Module], Layout]) -> None:
        self._model, self._make_layout = model, make_layout
        self._first = {id(param): param for param in model.parameters()}
        self._wrapped = {key for key, param in self._first.items() if param.requires_grad}
        self._outside: dict[int, torch.Tensor] = {}
        self._layout: Layout | None = None
        self._compared: set[int] = set()
        # Whether the tied and partial gradients have been summed, and not yet stepped on.
        self.is_synced = False

    def layout(self, params: list[torch.Tensor]) -> Layout:
        """One that has these parameters. A collective if it is new."""
        if self._layout is None or not self._layout._index.keys() >= set(map(id, params)):
            # An optimizer may hold more than the module has, such as a callback's layer.
            inside = set(map(id, self._model.parameters()))
            self._outside |= {id(param): param for param in params if id(param) not in inside}
            model: Any = [self._model, _holder_of(self._outside.values())] if self._outside else self._model
            self._layout, self._compared = self._make_layout(model), set()
        return self._layout

    def sync(self, params: list[torch.Tensor]) -> None:
        layout = self.layout(params)
        if self._make_layout is not Layout:
            layout.sync_grads()
            self.is_synced = any(each.partial or each.tie is not None for each in layout._local.local_params)

    def average_the_rest(self, params: list[torch.Tensor]) -> None:
        """A collective. Doing it again changes nothing."""
        layout = self.layout(params)
        data, local_params = layout._global.data, layout._local.local_params
        indices = [layout._index[id(param)] for param in params if id(param) in layout._index and len(data) > 1]
        indices = [
            index
            for index in indices
            if not ((each := local_params[index]).is_in_unit or each.spread or each.sharded or each.partial)
            and (each.wrapping is None or id(each.param) not in self._wrapped)
        ]
        if not indices:
            return
        if fresh := [index for index in indices if index not in self._compared]:
            for index in (index for index in fresh if id(local_params[index].param) not in self._first):
                layout._copies.undeclared.pop(index, None)  # DDP was not told to ignore it: it came later.
            layout._copies.check_weights(fresh, [local_params[index].param.detach() for index in fresh])
            self._compared.update(fresh)
        reached = torch.tensor([local_params[i].param.grad is not None for i in indices], device=c10d.CPU).byte()
        reached = layout._control.maximum_of("averaging gradients", reached)
        used = [local_params[index] for index, is_used in zip(indices, reached.tolist(), strict=True) if is_used]
        dense, sparse = ([each.param for each in used if bool(each.sparse) == kind] for kind in (False, True))
        reducer = Reducer(dense, sparse, layout._groups[data], Dtypes())
        with torch.no_grad():
            reducer.start()
            reducer.finish()
        multiply(dense + sparse, 1 / len(data))


def _holder_of(params: Iterable[torch.Tensor]) -> nn.Module:
    """A plain tensor is left out, and so refused by the norm."""
    return nn.ModuleDict({"outside": nn.ParameterList(each for each in params if isinstance(each, nn.Parameter))})
