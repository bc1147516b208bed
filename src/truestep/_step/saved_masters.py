"""The master weights in a Step's state, under names that do not depend on the number of ranks."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from truestep._batch import packing
from truestep._comm import c10d
from truestep._engines.base import FlatUnit
from truestep._layout.layout import Layout
from truestep._layout.local_layout import LocalParam
from truestep._precision.masters import Masters
from truestep._step.plan import StepPlan
from truestep._torch import dtensor

logger = logging.getLogger("truestep")


class _Entry(NamedTuple):
    # Several are tied weights with the same values, or the parameters of one FSDP1 unit.
    members: list[tuple[Masters, torch.Tensor]]
    flat: FlatUnit | None


def saved(plan: StepPlan) -> dict[str, torch.Tensor]:
    entries, found = _entries(plan), {}
    for masters in plan.updater.masters:
        masters.allocate()
    for name, (members, flat) in entries.items():
        if tensors := {id(p): masters.tensors[id(p)] for masters, p in members if id(p) in masters.tensors}:
            found[name] = next(iter(tensors.values())) if flat is None else flat.join(tensors)
    return found


def whole(plan: StepPlan, *, writing: bool, together: bool) -> dict[str, torch.Tensor]:
    """Copies on the CPU that load under any sharding. See `checkpoints.Resumable`."""
    layout, found = plan.layout, {}
    # Whether some ranks have masters that others know nothing of.
    is_dealt = layout._global.stages > 1 or any(local_param.sharded for local_param in layout._local.local_params)
    gathers = together and (is_dealt or any(masters.is_one_ranks_part for masters in plan.updater.masters))
    for name, master in saved(plan).items():
        values = dtensor.whole(master.to(master.device_mesh.device_type) if isinstance(master, DTensor) else master)
        if writing or gathers:
            found[name] = values.detach().to(c10d.CPU, memory_format=torch.contiguous_format, copy=True)
    if gathers:
        for payload in layout._control.gather_bytes("saving master weights", packing.pack(found, "masters")):
            found |= packing.unpack(payload, c10d.CPU) if writing else {}
    return found


def usable(state: Mapping[str, torch.Tensor], plan: StepPlan) -> dict[str, torch.Tensor]:
    """Of a framework's checkpoint, which must resume under a Step with other dtypes too."""
    entries = _entries(plan)
    if state.keys() - entries.keys() and (not entries or entries.keys() - state.keys()):
        logger.warning(
            "This Step keeps other master weights than were saved. Those that it lacks start from the weights."
        )
    return {name: master for name, master in state.items() if name in entries}


def matched(state: Mapping[str, torch.Tensor], plan: StepPlan) -> list[tuple[Masters, torch.Tensor, torch.Tensor]]:
    """Each parameter that has a master in `state`, with this rank's values of it. Raises if they do not fit."""
    entries = _entries(plan)
    if state and not entries and plan.trained.params:
        raise ValueError(
            "The state has master weights, but this Step keeps none. Pass the grad_dtype it was saved with."
        )
    trains = (name for name, entry in entries.items() if any(param.requires_grad for _, param in entry.members))
    missing = [name for name in trains if name not in state]
    if missing and state.keys() - entries.keys():
        raise ValueError(
            f"The state has no master for '{missing[0]}', but has others that this rank lacks. Save and load each "
            "rank's own state, or use torch.distributed.checkpoint."
        )
    found = []
    for name in entries.keys() & state.keys():
        (members, flat), values, what = entries[name], state[name].detach(), f"The master of '{name}'"
        if flat is None:
            found += [(masters, param, dtensor.own_part(values, param, what)) for masters, param in members]
        else:
            pieces = flat.split(values, what)
            found += [(masters, param, pieces[id(param)]) for masters, param in members if param.requires_grad]
    return found


def _entries(plan: StepPlan) -> dict[str, _Entry]:
    """This rank's parameters that need a master. But for FSDP1's, their names are the same in every layout."""
    layout = plan.layout
    local_params, global_layout = layout._local.local_params, layout._global
    flats: dict[int, tuple[str, FlatUnit | None]] = {}
    for flat in (flat for engine in layout._local.engines for flat in engine.flat_units()):
        held = [local_params[layout._index[id(param)]] for param in flat.params]
        name = f"{held[0].owner}:{held[0].names[0]} and its FSDP1 unit"
        name += "".join(sorted({_piece(local_param, layout) for local_param in held}))
        flats |= dict.fromkeys(map(id, flat.params), (name, flat))
    entries: dict[str, _Entry] = {}
    for masters in plan.updater.masters:
        for param in filter(masters.needs_master, masters.params()):
            index = layout._index[id(param)]
            own_name = global_layout.names[global_layout.placements[index].weight] + _piece(local_params[index], layout)
            name, unit = flats.get(id(param), (own_name, None))
            if unit is not None:
                unit.require_sharded()
            entries.setdefault(name, _Entry([], unit)).members.append((masters, param))
    return entries


def _piece(local_param: LocalParam, layout: Layout) -> str:
    """A checkpoint takes plain tensors of one name for copies, and would keep only one."""
    ranks = local_param.sharded[1] if local_param.sharded else ()
    return f"[{ranks.index(layout._control.rank)} of {len(ranks)}]" if ranks else ""
