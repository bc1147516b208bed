"""The sums that no wrapper takes (over data ranks, partial gradients and tied weights), and the factor left over."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
import torch.distributed as dist

from truestep import _kernels
from truestep._engines import dtensor
from truestep._engines.base import Dtypes, Reduction
from truestep._engines.c10d import Ranks
from truestep._layout.census import Census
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
        groups: Mapping[Ranks, dist.ProcessGroup],
        indices: Sequence[int],
        dtypes: Dtypes,
        mode: Mode,
    ) -> None:
        self.factors: list[float] = []
        self._holdings = [survey.holdings[index] for index in indices]
        self._ties: dict[int, list[tuple[torch.Tensor, float]]] = defaultdict(list)
        rounds: list[dict[tuple[Ranks, object], list[Holding]]] = [defaultdict(list) for _ in range(3)]
        plans: dict[object, tuple[float, Ranks, Ranks]] = {}
        for index, holding in zip(indices, self._holdings, strict=True):
            done = _wrapper_reduction(holding, dtypes, mode)
            key = id(done.ranks), done.divisor, done.chosen, id(routes.data[index]), holding.partial
            if key not in plans:
                plans[key] = _plan(done, census.data, routes.data[index], routes.partial[index], mode)
            factor, over_data, over_partial = plans[key]
            # Gradients of DTensors are settled after the backward, so they stay out of buckets that overlap it.
            rounds[0][over_data, holding.spread is not None].append(holding)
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
        plain = [reducer for (_, placed), reducer in self._rounds[0].items() if not placed]
        self.early: Reducer | None = max(plain, key=lambda reducer: reducer.group.size(), default=None)

    @property
    def left_early(self) -> bool:
        return self.early is not None and self.early.left_early

    def unused(self) -> set[int]:
        return {param for reducer in self._reducers for param in reducer.unused}

    def reset(self) -> None:
        for reducer in self._reducers:
            reducer.reset()

    @torch.no_grad()
    def finish(self) -> None:
        if self.early is not None:
            self.early.start()
        for holding in self._holdings:
            if holding.spread is not None:
                dtensor.local_grad(holding.param)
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
    sums = []
    for ranks in (over_data, over_partial):
        needed = not equal.issuperset(ranks)
        sums.append(ranks if needed else ())
        if needed:
            # Ranks that already agree bring the same sum along once each.
            factor /= len(equal.intersection(ranks)) or 1
            equal.update(ranks)
    return factor, sums[0], sums[1]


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
