"""The sums that no wrapper takes (over data ranks, partial gradients and tied weights), and the factor left over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
import torch.distributed as dist

from truestep import _kernels
from truestep._engines import c10d, dtensor
from truestep._engines.base import Dtypes, Reduction
from truestep._engines.c10d import Ranks
from truestep._layout.census import Census
from truestep._layout.doubts import Doubts
from truestep._layout.reducer import Reducer
from truestep._layout.survey import Holding, Survey

# driven: a step runs the backward. sum and mean: the user did, and asks for the sum or the mean over the data ranks.
# declared: the user also reduces over the data ranks.
Mode = Literal["driven", "sum", "mean", "declared"]


class Routes:
    """For each of this rank's parameters, the ranks whose gradients add up to its own."""

    def __init__(self, survey: Survey, census: Census) -> None:
        data, line = frozenset(census.data), frozenset(survey.stages)
        known: dict[int, tuple[Ranks, Ranks]] = {}
        for holders in (standing.holders for standing in census.standings):
            if id(holders) not in known:
                known[id(holders)] = (
                    tuple(sorted(data.intersection(holders))),
                    tuple(sorted(line.intersection(holders))),
                )
        pairs = list(zip(survey.holdings, census.standings, strict=True))
        self.data = [known[id(standing.holders)][0] for _, standing in pairs]
        self.partial = [tuple(sorted(holding.partial[1])) if holding.partial else () for holding, _ in pairs]
        self.tied = [() if holding.tie is None else known[id(standing.holders)][1] for holding, standing in pairs]


class Sync:
    """Completes the reduction of some parameters' gradients. Each is then the wanted one divided by its factor."""

    def __init__(
        self,
        survey: Survey,
        census: Census,
        routes: Routes,
        doubts: Doubts,
        groups: Mapping[Ranks, dist.ProcessGroup],
        indices: Sequence[int],
        dtypes: Dtypes,
        mode: Mode,
    ) -> None:
        self.factors: list[float] = []
        self._mode = mode
        self._holdings = [survey.holdings[index] for index in indices]
        self._doubts = doubts
        # Each DTensor, with the dimensions of its mesh that the sums below cover.
        self._placed: list[tuple[Holding, list[dist.ProcessGroup]]] = []
        self._ties: dict[int, list[tuple[torch.Tensor, float]]] = defaultdict(list)
        rounds: list[dict[tuple[Ranks, object], list[Holding]]] = [defaultdict(list) for _ in range(3)]
        plans: dict[object, tuple[float, Ranks, Ranks]] = {}
        for index, holding in zip(indices, self._holdings, strict=True):
            done = _wrapper_reduction(holding, dtypes, mode)
            key = id(done.ranks), done.divisor, done.chosen, id(routes.data[index]), holding.partial
            if key not in plans:
                plans[key] = _plan(done, census.data, routes.data[index], routes.partial[index], mode)
            factor, over_data, over_partial = plans[key]
            if holding.spread is not None:
                self._placed.append((holding, _covered(holding.param, over_data, over_partial)))
            rounds[0][over_data, _is_settled_late(holding)].append(holding)
            rounds[1][over_partial, False].append(holding)
            if holding.tie is not None:
                if holding.tie not in self._ties:
                    rounds[2][routes.tied[index], holding.tie].append(holding)
                self._ties[holding.tie].append((holding.param, factor))
            self.factors.append(factor if holding.tie is None else 1.0)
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
    def left_early(self) -> bool:
        return self.early is not None and self.early.left_early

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
        if self._mode != "driven":
            self._doubts.start(driven=False)
        if self._doubts.watching:
            undeclared = [(h, group) for h, groups in self._placed for group in groups if _is_unaccounted(h)]
            self._doubts.check_not_summed(undeclared)
        for holding, groups in self._placed:
            dtensor.leave_to_sum(holding.param, groups)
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


def _is_settled_late(holding: Holding) -> bool:
    """Gradients of DTensors and of FSDP's parameters are final only after the backward, and so cannot overlap it."""
    wrapping = holding.wrapping
    return holding.spread is not None or (wrapping is not None and wrapping.engine.communicates_in_backward)


def _is_unaccounted(holding: Holding) -> bool:
    return not holding.partial and (holding.wrapping is None or holding.wrapping.ignored)


def _covered(param: torch.Tensor, *sums: Ranks) -> list[dist.ProcessGroup]:
    groups = dtensor.copying_groups(param) if any(len(ranks) > 1 for ranks in sums) else []
    return [group for group in groups if any(set(ranks).issuperset(c10d.ranks_of(group)) for ranks in sums)]


def wrapper_reductions(holdings: Sequence[Holding], dtypes: Dtypes, mode: Mode) -> list[Reduction]:
    """All that a `Sync` takes from the wrappers' settings."""
    return [_wrapper_reduction(holding, dtypes, mode) for holding in holdings]


def _wrapper_reduction(holding: Holding, dtypes: Dtypes, mode: Mode) -> Reduction:
    if holding.wrapping is None or holding.wrapping.ignored or mode == "declared":
        return Reduction()
    return holding.wrapping.engine.reduction(holding.param, dtypes, driven=mode == "driven")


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


def _reducer(holdings: list[Holding], group: dist.ProcessGroup, dtypes: Dtypes, *, dense: bool) -> Reducer:
    sparse = [holding.param for holding in holdings if holding.sparse and not dense]
    return Reducer([holding.param for holding in holdings if dense or not holding.sparse], sparse, group, dtypes)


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
