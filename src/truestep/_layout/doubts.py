"""Wrong or missing declarations that comparing copies cannot show, because the step's own sums make copies equal."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist

from truestep._engines import c10d, dtensor
from truestep._engines.c10d import CPU, Ranks
from truestep._errors import LayoutError, name_ranks
from truestep._layout.census import Census
from truestep._layout.copies import Copies, fingerprint
from truestep._layout.survey import Holding, Survey


def check_declarations(survey: Survey, census: Census) -> None:
    """Raise where a keyword contradicts the model or another keyword."""
    for (pattern, tie), holding in itertools.product(survey.ties, survey.holdings):
        if holding.tie != tie and holding.matches(pattern):
            raise LayoutError(
                f"Another rank ties '{pattern}', but rank {c10d.own_rank()} does not tie its '{holding.names[0]}' "
                "in the same entry. Pass the same tied= on every rank."
            )
    checked = set()
    for holding, standing in zip(survey.holdings, census.standings, strict=True):
        key = id(holding.wrapping), id(standing.holders), id(holding.sharded), id(holding.partial)
        if key in checked:
            continue
        checked.add(key)
        name, wrapping = holding.names[0], holding.wrapping
        if holding.sharded and wrapping and not wrapping.ignored:
            shared = sorted(set(holding.sharded[1]).intersection(wrapping.ranks))
            if len(shared) > 1:
                raise LayoutError(
                    f"sharded= says that {name_ranks(shared)} hold different pieces of '{name}', but "
                    f"{wrapping.engine.name} takes them for one weight. Have it ignore the parameter, or wrap the "
                    "parameter over the ranks that hold the same piece."
                )
        if holding.partial and (others := sorted(set(holding.partial[1]).difference(standing.holders))):
            reduced = wrapping is not None and not wrapping.ignored and set(wrapping.ranks) >= set(holding.partial[1])
            if not reduced:
                raise LayoutError(
                    f"partial= would add the gradient of '{name}' on rank {c10d.own_rank()} to that on "
                    f"{name_ranks(others)}, where another piece or weight is held. Narrow '{holding.partial[0]}' or "
                    "its group to the copies of one weight."
                )


class Doubts:
    """Watches the first steps. What it finds is raised on every rank when the copies are next compared."""

    def __init__(self, survey: Survey, copies: Copies) -> None:
        self._survey, self._copies, self._data = survey, copies, frozenset(copies.census.data)
        # The groups on which the model communicated in this attempt. None where the user runs the backward.
        self.used: set[Ranks] | None = None
        self._assumed: list[Holding] = []
        summed: dict[int, bool] = {}
        for index, (holding, standing) in enumerate(zip(survey.holdings, copies.census.standings, strict=True)):
            if id(standing.holders) not in summed:
                summed[id(standing.holders)] = len(self._data.intersection(standing.holders)) > 1
            if not summed[id(standing.holders)] or holding.sharded or holding.partial or holding.spread:
                continue
            if holding.wrapping is None:
                self._assumed.append(holding)
            elif holding.wrapping.ignored:
                name = holding.names[0]
                copies.undeclared[index] = (
                    f"{holding.wrapping.engine.name} ignores '{name}', and nothing says why. If each rank holds its "
                    f"own, such as its own experts, pass sharded={{'{name}': group}} to Layout. If the ranks hold "
                    f"copies whose gradients are to be summed, pass partial={{'{name}': group}}."
                )

    @property
    def watching(self) -> bool:
        return not self._copies.all_checked

    def start(self, *, driven: bool) -> None:
        """Forget what an earlier attempt showed."""
        self.used, self._copies.objection = set() if driven else None, None

    def note_all_to_all(self, ranks: Iterable[int]) -> None:
        """A forward has exchanged tensors among `ranks`. Experts built from one seed look just like copies."""
        among = self._data.intersection(ranks)
        trained = [holding.names[0] for holding in self._assumed if holding.param.requires_grad]
        if len(among) < 2 or not trained or self._survey.names_pieces:
            return
        if not any(_is_expert(holding, among) for holding in self._survey.holdings):
            name = next((name for name in trained if "expert" in name), trained[0])
            self._copies.objection = (
                f"The model sends tokens among {name_ranks(sorted(among))} by all-to-all, yet parameters such as "
                f"'{name}' were taken to be copies on them. If each rank holds its own experts, pass "
                "sharded={pattern: group} to Layout. If the model has none, pass sharded={}."
            )

    def check_not_summed(self, replicated: Sequence[tuple[Holding, dist.ProcessGroup]]) -> None:
        """For DTensors about to be summed over data ranks on which they are `Replicate`. A collective of those ranks.

        `to_local()` labels a rank's own part of a gradient `Replicate`, as the finished sum would be labelled.
        """
        by_group: dict[Ranks, list[tuple[Holding, dist.ProcessGroup]]] = defaultdict(list)
        for holding, group in replicated:
            by_group[c10d.ranks_of(group)].append((holding, group))
        for ranks, members in sorted(by_group.items(), key=lambda item: item[0]):
            group = members[0][1]
            marks = torch.stack([_mark(holding.param, group) for holding, _ in members])
            extremes = torch.stack([marks, -marks]).to(c10d.carrier(group, self._copies.device))
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
            highest, negated_lowest = extremes.cpu()
            equal = (highest + negated_lowest).amax(1) < 1e-6 * highest[:, 0]
            # Ranks that never spoke to each other cannot have summed anything.
            if equal.any() and (self.used is None or any(len(set(ranks) & set(used)) > 1 for used in self.used)):
                name = members[int(equal.nonzero()[0])][0].names[0]
                self._copies.objection = (
                    f"The gradient of '{name}' is equal on {name_ranks(sorted(ranks))} before it is summed over them "
                    "as data ranks. If they see the same tokens, leave them out of data=. If the model has summed it, "
                    "leave that to the step: use to_local() with no redistribute(). If it is equal by chance, pass "
                    f"partial={{'{name}': group}} to Layout."
                )


def _mark(param: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    if param.grad is None or not dtensor.is_replicated_over(param.grad, group):
        return torch.zeros(3, dtype=torch.float64, device=CPU)
    return fingerprint(dtensor.local(param.grad))


def _is_expert(holding: Holding, among: frozenset[int]) -> bool:
    """Whether a DTensor is cut over some of these ranks by more than its wrapper."""
    wrapped = holding.wrapping.ranks if holding.wrapping and not holding.wrapping.ignored else ()
    cut_over = {rank for group in dtensor.cutting_groups(holding.param) for rank in c10d.ranks_of(group)}
    return bool(among.intersection(cut_over).difference(wrapped, [c10d.own_rank()]))
