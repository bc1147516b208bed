"""The sums that no wrapper takes (over data ranks, partial gradients and tied weights), and the factor left over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import torch
import torch.distributed as dist

from truestep import _kernels
from truestep._comm import c10d
from truestep._comm.c10d import Ranks
from truestep._engines.base import Dtypes, Engine, Reduction
from truestep._layout.declarations import DeclarationChecks
from truestep._layout.global_layout import GlobalLayout
from truestep._layout.local_layout import LocalLayout, LocalParam
from truestep._layout.reducer import Reducer
from truestep._torch import dtensor

# driven: a step runs the backward. sum and mean: the user did, and asks for the sum or the mean over the data ranks.
# declared: the user also reduces over the data ranks.
Mode = Literal["driven", "sum", "mean", "declared"]


class Routes:
    """For each of this rank's parameters, the ranks whose gradients add up to its own."""

    def __init__(self, local_layout: LocalLayout, global_layout: GlobalLayout) -> None:
        data, line = frozenset(global_layout.data), frozenset(local_layout.stages)
        known: dict[int, tuple[Ranks, Ranks]] = {}
        for holders in (placement.holders for placement in global_layout.placements):
            if id(holders) not in known:
                known[id(holders)] = (
                    tuple(sorted(data.intersection(holders))),
                    tuple(sorted(line.intersection(holders))),
                )
        pairs = list(zip(local_layout.local_params, global_layout.placements, strict=True))
        self.data = [known[id(placement.holders)][0] for _, placement in pairs]
        self.partial = [
            tuple(sorted(local_param.partial[1])) if local_param.partial else () for local_param, _ in pairs
        ]
        self.tied = [
            () if local_param.tie is None else known[id(placement.holders)][1] for local_param, placement in pairs
        ]


class Sync:
    """Completes the reduction of some parameters' gradients. Each is then the wanted one divided by its factor."""

    def __init__(
        self,
        local_layout: LocalLayout,
        global_layout: GlobalLayout,
        routes: Routes,
        declarations: DeclarationChecks,
        groups: Mapping[Ranks, dist.ProcessGroup],
        indices: Sequence[int],
        dtypes: Dtypes,
        mode: Mode,
    ) -> None:
        self.factors: list[float] = []
        self.mode = mode
        self._local_params = [local_layout.local_params[index] for index in indices]
        self._declarations = declarations
        # Each DTensor, with the dimensions of its mesh that the sums below cover.
        self._placed: list[tuple[LocalParam, list[dist.ProcessGroup]]] = []
        self._ties: dict[int, list[tuple[torch.Tensor, float]]] = defaultdict(list)
        rounds: list[dict[tuple[Ranks, object], list[LocalParam]]] = [defaultdict(list) for _ in range(3)]
        engines = local_layout.engines
        by_engine = zip(engines, wrapper_reductions(engines, dtypes, mode), strict=True)
        reduced: dict[object, Reduction] = {
            (engine, key): done for engine, units in by_engine for ids, done in units for key in ids
        }
        plans: dict[object, tuple[float, Ranks, Ranks]] = {}
        for index, local_param in zip(indices, self._local_params, strict=True):
            done = reduced.get(
                (local_param.wrapping and local_param.wrapping.engine, id(local_param.param)), Reduction()
            )
            key = id(done.ranks), done.divisor, done.chosen, id(routes.data[index]), local_param.partial
            if key not in plans:
                plans[key] = _plan(done, global_layout.data, routes.data[index], routes.partial[index], mode)
            factor, over_data, over_partial = plans[key]
            if local_param.spread is not None:
                self._placed.append((local_param, _covered(local_param.param, over_data, over_partial)))
            rounds[0][over_data, _is_settled_late(local_param)].append(local_param)
            rounds[1][over_partial, False].append(local_param)
            if local_param.tie is not None:
                if local_param.tie not in self._ties:
                    rounds[2][routes.tied[index], local_param.tie].append(local_param)
                self._ties[local_param.tie].append((local_param.param, factor))
            self.factors.append(factor if local_param.tie is None else 1.0)
        # Sorted, so that ranks start their groups in one order whatever the order of their parameters.
        self._rounds = [
            {key: _reducer(found[key], groups[key[0]], dtypes, dense=last) for key in sorted(found) if len(key[0]) > 1}
            for found, last in zip(rounds, (False, False, True), strict=True)
        ]
        self._reducers = [reducer for found in self._rounds for reducer in found.values()]
        # Two reducers could interleave their buckets differently on different ranks, so only the widest starts early.
        plain = [reducer for (_, late), reducer in self._rounds[0].items() if not late]
        self.early: Reducer | None = max(plain, key=lambda reducer: reducer.group.size(), default=None)

    @property
    def sent_too_soon(self) -> bool:
        return self.early is not None and self.early.sent_too_soon

    def unused(self) -> set[int]:
        return {param for reducer in self._reducers for param in reducer.unused}

    def reset(self) -> None:
        for reducer in self._reducers:
            reducer.reset()

    def free(self) -> None:
        for reducer in self._reducers:
            reducer.free()

    @torch.no_grad()
    def finish(self) -> None:
        if self.early is not None:
            self.early.start()
        if self.mode != "driven":
            self._declarations.start(driven=False)
        if self._declarations.watching:
            undeclared = [(h, group) for h, groups in self._placed for group in groups if _is_unaccounted(h)]
            self._declarations.check_not_summed(undeclared)
        for local_param, groups in self._placed:
            dtensor.leave_to_sum(local_param.param, groups)
        self._run(self._rounds[0])
        self._run(self._rounds[1])
        for members in self._ties.values():
            _fold(members)
        self._run(self._rounds[2])
        for (first, _), *others in self._ties.values():
            for param, _ in others:
                param.grad = None if first.grad is None else first.grad.clone()

    def _run(self, reducers: Mapping[tuple[Ranks, object], Reducer]) -> None:
        for reducer in reducers.values():
            if reducer is not self.early:
                reducer.start()
        for reducer in reducers.values():
            reducer.finish()


def _is_settled_late(local_param: LocalParam) -> bool:
    """Gradients of DTensors and of FSDP's parameters are final only after the backward, and so cannot overlap it."""
    return local_param.spread is not None or local_param.is_in_unit


def _is_unaccounted(local_param: LocalParam) -> bool:
    return not local_param.partial and (local_param.wrapping is None or local_param.wrapping.ignored)


def _covered(param: torch.Tensor, *sums: Ranks) -> list[dist.ProcessGroup]:
    groups = dtensor.copying_groups(param) if any(len(ranks) > 1 for ranks in sums) else []
    return [group for group in groups if any(set(ranks).issuperset(c10d.ranks_of(group)) for ranks in sums)]


def wrapper_reductions(
    engines: Sequence[Engine], dtypes: Dtypes, mode: Mode
) -> list[list[tuple[Collection[int], Reduction]]]:
    """All that a `Sync` takes from the wrappers' settings."""
    return [[] if mode == "declared" else engine.reductions(dtypes, driven=mode == "driven") for engine in engines]


def _plan(
    done: Reduction, data: Ranks, over_data: Ranks, over_partial: Ranks, mode: Mode
) -> tuple[float, Ranks, Ranks]:
    """The factor, and the ranks to sum over for the data and for `partial=`, given what the wrapper has done."""
    if mode == "declared":
        return 1.0, (), over_partial
    equal = set(done.ranks)
    factor = done.divisor
    if equal:
        # A wrapper that spans more than the ranks with different gradients has added some of them several times.
        distinct = len(equal.intersection(data)) * (len(equal.intersection(over_partial)) or 1)
        factor *= distinct / (len(equal.intersection(data, over_partial)) or 1) / len(equal)
    if mode == "mean":
        factor /= done.divisor if done.chosen else len(data)
    # Ranks that already agree bring the same sum along once each.
    agreeing = len(equal.intersection(over_data)) or 1
    if agreeing < len(over_data):
        factor /= agreeing
    # Groups are axes of one grid, so the ranks that agree by now are the product of the wrapper's and the data's.
    by_wrapper, by_data = equal.intersection(over_partial), set(over_data).intersection(over_partial)
    agreeing_then = (len(by_wrapper) or 1) * (len(by_data) or 1) // (len(by_wrapper & by_data) or 1)
    if agreeing_then < len(over_partial):
        factor /= agreeing_then
    return (
        factor,
        over_data if agreeing < len(over_data) else (),
        over_partial if agreeing_then < len(over_partial) else (),
    )


def _reducer(local_params: list[LocalParam], group: dist.ProcessGroup, dtypes: Dtypes, *, dense: bool) -> Reducer:
    sparse = [local_param.param for local_param in local_params if local_param.sparse and not dense]
    return Reducer(
        [local_param.param for local_param in local_params if dense or not local_param.sparse], sparse, group, dtypes
    )


def _fold(members: list[tuple[torch.Tensor, float]]) -> None:
    """Add this rank's parameters of one tied weight into the first. Their factors go in now, as stages' may differ."""
    first = members[0][0]
    for param, factor in members:
        if (grad := dtensor.local_grad(param)) is None:
            continue
        _kernels.scale_([grad], factor)
        if param is not first:
            so_far = dtensor.local_grad(first)
            first.grad = dtensor.like(first, grad.to_dense() if so_far is None else so_far.to_dense() + grad)
