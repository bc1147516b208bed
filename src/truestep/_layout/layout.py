"""The public `Layout`."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from truestep._comm import c10d
from truestep._comm.c10d import CPU, Group, Ranks
from truestep._comm.control import Control, control_of
from truestep._engines import Pipeline, find_engines
from truestep._engines.base import Dtypes
from truestep._errors import LayoutError
from truestep._layout.copies import Copies
from truestep._layout.declarations import DeclarationChecks, check_declarations
from truestep._layout.explain import explain
from truestep._layout.local_layout import LocalLayout, exchange
from truestep._layout.sync import Mode, Routes, Sync
from truestep._layout.warm_up import Use, uses_by_parameters, warm_up
from truestep._recovery import signals
from truestep._torch import dtensor
from truestep._torch.dynamo import eager

_TOPIC = "building a Layout"


class Layout:
    """Which ranks hold copies of each parameter, which hold pieces, and which see different tokens.

    All ranks of `group` construct it together. DTensor placements and the groups of DDP and FSDP are read from the
    model; the keywords say only what cannot be read. Ranks that nothing accounts for are taken to hold copies, which
    is checked. A group is a `ProcessGroup` or a `DeviceMesh`; patterns are `fnmatch` patterns on unwrapped names.

    Args:
        model: A module, a list of modules, or a `Pipeline`.
        group: All ranks that train this model. The world by default.
        data: The ranks that see different tokens, context-parallel ones included. By default DDP's or FSDP's.
        stages: The pipeline's group, whose ranks hold different parameters even under equal names.
        tied: Tuples of names, each one weight that several stages hold. `()` says that there is none.
        sharded: `{pattern: group}` for plain tensors of which each rank of the group holds its own piece.
        partial: `{pattern: group}` for copies whose gradients still need summing over the group.

    >>> print(Layout(torch.nn.Linear(3, 2)).explain())
    Rank 0 of 1. Data: rank 0.
    parameter  shape  this rank holds  copies  from
    weight     2 × 3  all of it        none    the only holder
    bias       2      all of it        none    the only holder
    """

    @eager
    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module] | Pipeline,
        *,
        group: Group | None = None,
        data: Group | None = None,
        stages: Group | None = None,
        tied: Iterable[Sequence[str]] | None = None,
        sharded: Mapping[str, Group] | None = None,
        partial: Mapping[str, Group] | None = None,
    ) -> None:
        self._control = control_of(c10d.world_ranks() if group is None else c10d.ranks_of(group))
        local_layout = self._local = LocalLayout(self._control.ranks)
        with self._control.raise_on_all(_TOPIC, LayoutError):
            self._modules = modules_of(model)
            if isinstance(model, Pipeline):
                if stages is not None and c10d.ranks_of(stages, "stages") != c10d.ranks_of(model._group):
                    raise LayoutError("stages= is not the Pipeline's group. Leave it out: a Pipeline implies it.")
                stages, local_layout.last = model._group, model._last_rank
            if stages is not None:
                local_layout.stages = local_layout.ranks(stages, "stages")
            local_layout.read_modules(self._modules, _owners(model, len(self._modules), local_layout.stages))
            if data is not None:
                local_layout.data = local_layout.ranks(data, "data")
            local_layout.declare("sharded", sharded)
            local_layout.declare("partial", partial)
            local_layout.tie(tied)
            if group is not None:
                local_layout.ranks(group, "group")
        checksum = model._checksum() if isinstance(model, Pipeline) else 0
        if sum(self._control.maximum(_TOPIC, [checksum, -checksum])):
            raise LayoutError(
                "The ranks' Pipelines differ, so they would wait for each other. Give each the same schedule, the "
                "same number of stages and the same dynamic_shapes, and keywords= on all or none."
            )
        self._copies = count_copies(local_layout, self._control)
        self._global = self._copies.global_layout
        with self._control.raise_on_all(_TOPIC, LayoutError):
            check_declarations(local_layout, self._global)
        self._declarations = DeclarationChecks(local_layout, self._copies)
        self._index = {id(local_param.param): index for index, local_param in enumerate(local_layout.local_params)}
        self._routes = Routes(local_layout, self._global)
        self._groups: dict[Ranks, dist.ProcessGroup] = {}
        self._make_groups([self._global.data, *self._routes.partial, *self._routes.tied])
        self._pipeline_group = model._group if isinstance(model, Pipeline) else None
        # Where a pipeline's stages leave each other the shapes of what they send.
        self._stage_store = None
        if self._pipeline_group is not None and self._control.size > 1:
            self._stage_store = self._control.store_for(local_layout.stages)
        # The gradients that sync_grads() last summed, each with its version then.
        self._synced: list[tuple[weakref.ref[torch.Tensor], int]] = []

    def explain(self) -> str:
        """A table of this rank's parameters: what was concluded about each, and from what. Not a collective."""
        return explain(self._control.rank, self._local, self._global)

    @eager
    def sync_grads(self) -> None:
        """Sum tied and partial gradients. Every rank calls this once, after its last backward. `Step` does so too."""
        local_params = self._local.local_params
        indices = [i for i, h in enumerate(local_params) if (h.partial or h.tie is not None) and h.param.requires_grad]
        params = [local_params[index].param for index in indices]
        wholes = [self._global.placements[index].whole for index in indices]
        used = torch.zeros(self._global.wholes + 1, dtype=torch.uint8, device=CPU)
        used[[whole for whole, param in zip(wholes, params, strict=True) if param.grad is not None]] = 1
        used[-1] = self._already_synced()
        if self._control.maximum_of("summing tied and partial gradients", used)[-1]:
            raise LayoutError("sync_grads() has already summed these gradients. Call it once, after the last backward.")
        dtypes = Dtypes({id(param): param.grad_dtype for param in params if param.grad_dtype != param.dtype})
        self._sync(indices, dtypes, "declared").finish()
        for param, whole in zip(params, wholes, strict=True):
            if not used[whole]:
                param.grad = None
        self._synced = [(weakref.ref(param.grad), param.grad._version) for param in params if param.grad is not None]

    @eager
    def sum(self, value: torch.Tensor | float) -> torch.Tensor:
        """The sum of a number or tensor over the data ranks, which all call this. It raises inside `loss_fn`.

        >>> Layout(torch.nn.Linear(3, 2)).sum(7)
        tensor(7)
        """
        if self._control.in_attempt:
            if signals.current is not None:
                signals.current.require_rest()
            raise RuntimeError(
                "layout.sum() was called inside loss_fn, where it would see one microbatch and not the batch. Call it "
                "on the whole batch before the step, or return Mean(total, count) and let the step count."
            )
        if not isinstance(value, torch.Tensor):
            value = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        value = dtensor.whole(value.detach())
        inexact = value.is_floating_point() or value.is_complex()
        result_dtype = torch.promote_types(value.dtype, torch.float32) if inexact else torch.int64
        if (group := self._groups.get(self._global.data)) is None:
            return value.to(result_dtype, copy=True)
        # One dtype on the wire, whatever each rank passed: an empty share's count is often a plain 0.
        total = value.to(c10d.carrier(group, self._copies.device), torch.complex128, copy=True).contiguous()
        dist.all_reduce(torch.view_as_real(total), group=group)
        if value.is_complex() or (not inexact and total.imag.any()):
            return total.to(value.device, torch.promote_types(result_dtype, torch.complex64))
        exact = inexact or bool((total.real == total.real.round()).all())
        return total.real.to(value.device, result_dtype if exact else torch.float32).contiguous()

    def _require_model(self, model: object) -> None:
        """Raise unless this layout was built from `model` as it is now."""
        modules = modules_of(model)
        for engine in self._local.engines:
            engine.reshard()
        params = {id(param) for module in modules for param in module.parameters()}
        engines = sum(len(find_engines(module)) for module in modules)
        staged = not isinstance(model, Pipeline) or self._global.stages == model._group.size()
        if params != self._index.keys() or engines != len(self._local.engines) or not staged:
            raise LayoutError(
                "The layout was built from another model, or from this one before it was wrapped. Pass Layout the "
                "same model, list or Pipeline that Step gets."
            )

    def _make_groups(self, wanted: Iterable[Ranks]) -> None:
        distinct = {id(ranks): ranks for ranks in wanted}.values()
        self._groups |= self._control.groups_for(distinct, self._local.groups)

    def _warm_up(self, dtypes: Dtypes) -> None:
        """Connect the groups that a step will use. A collective."""
        uses = [(group, Use.COLLECTIVES) for group in filter(None, [*self._groups.values(), self._copies.group])]
        if self._pipeline_group is not None:
            uses.append((self._pipeline_group, Use.NEIGHBOURS | Use.LOOP if len(self._modules) > 1 else Use.NEIGHBOURS))
        uses += uses_by_parameters(self._local, self._routes, self._groups, dtypes)
        warm_up(uses, self._copies.device, self._control)

    def _sync(self, indices: Sequence[int], dtypes: Dtypes, mode: Mode) -> Sync:
        return Sync(self._local, self._global, self._routes, self._declarations, self._groups, indices, dtypes, mode)

    def _copied_weights(self) -> tuple[tuple[int, ...], list[torch.Tensor]]:
        """The trained parameters that have copies. Their summed gradients are equal even if they have drifted apart."""
        copied = (index for index in sorted(self._copies.trained) if self._global.placements[index].copied is not None)
        weights = {index: dtensor.local(self._local.local_params[index].param).detach() for index in copied}
        weights = {index: weight for index, weight in weights.items() if not dtensor.is_opaque(weight)}
        return tuple(weights), list(weights.values())

    def _already_synced(self) -> bool:
        return any((grad := reference()) is not None and grad._version == then for reference, then in self._synced)

    def _advice(self) -> str:
        declared = any(local_param.partial or local_param.tie is not None for local_param in self._local.local_params)
        return "If it is tied or partial, call layout.sync_grads() after the last backward. " if declared else ""


def count_copies(local_layout: LocalLayout, control: Control) -> Copies:
    global_layout, device = exchange(local_layout, control)
    if control.size == 1:
        return Copies(global_layout, control, None, device)
    local_layout.offer([c10d.world()])
    group = control.groups_for([control.ranks], local_layout.groups)[control.ranks]
    return Copies(global_layout, control, group, c10d.carrier(group, device))


def modules_of(model: object) -> list[nn.Module]:
    if isinstance(model, Pipeline):
        return model._modules
    modules: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if wrong := [type(module).__name__ for module in modules if not isinstance(module, nn.Module)]:
        raise TypeError(f"The model must be a module, a list of modules or a Pipeline, not {wrong[0]}.")
    return modules


def _owners(model: object, count: int, stages: Ranks) -> Sequence[int]:
    """The index of each module: of its stage in a pipeline, else in the list."""
    if isinstance(model, Pipeline):
        return model._stage_indices
    return [index * len(stages) + stages.index(c10d.own_rank()) for index in range(count)] if stages else range(count)
