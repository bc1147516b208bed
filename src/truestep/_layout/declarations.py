"""Wrong or missing declarations that comparing copies cannot show, because the step's own sums make copies equal."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import nn

from truestep._comm import c10d
from truestep._comm.c10d import CPU, Ranks
from truestep._comm.control import Control
from truestep._errors import LayoutError, name_ranks
from truestep._layout.copies import Copies, fingerprint
from truestep._layout.global_layout import GlobalLayout
from truestep._layout.local_layout import LocalLayout, LocalParam
from truestep._torch import dtensor


def check_declarations(local_layout: LocalLayout, global_layout: GlobalLayout) -> None:
    """Raise where a keyword contradicts the model or another keyword."""
    for (pattern, tie), local_param in itertools.product(local_layout.ties, local_layout.local_params):
        if local_param.tie != tie and local_param.matches(pattern):
            raise LayoutError(
                f"Another rank ties '{pattern}', but rank {c10d.own_rank()} does not tie its '{local_param.names[0]}' "
                "in the same entry. Pass the same tied= on every rank."
            )
    checked = set()
    for local_param, placement in zip(local_layout.local_params, global_layout.placements, strict=True):
        key = id(local_param.wrapping), id(placement.holders), id(local_param.sharded), id(local_param.partial)
        if key in checked:
            continue
        checked.add(key)
        name, wrapping = local_param.names[0], local_param.wrapping
        if local_param.sharded and wrapping and not wrapping.ignored:
            shared = sorted(set(local_param.sharded[1]).intersection(wrapping.ranks))
            if len(shared) > 1:
                raise LayoutError(
                    f"sharded= says that {name_ranks(shared)} hold different pieces of '{name}', but "
                    f"{wrapping.engine.name} takes them for one weight. Have it ignore the parameter, or wrap the "
                    "parameter over the ranks that hold the same piece."
                )
        if local_param.partial and (others := sorted(set(local_param.partial[1]).difference(placement.holders))):
            reduced = (
                wrapping is not None and not wrapping.ignored and set(wrapping.ranks) >= set(local_param.partial[1])
            )
            if not reduced:
                raise LayoutError(
                    f"partial= would add the gradient of '{name}' on rank {c10d.own_rank()} to that on "
                    f"{name_ranks(others)}, where another piece or weight is held. Narrow "
                    f"'{local_param.partial[0]}' or its group to the copies of one weight."
                )


def check_untied(local_layout: LocalLayout, modules: Sequence[nn.Module], control: Control) -> None:
    """A collective. Cutting a model into stages unties its embedding from its output layer, and leaves them equal."""
    embeddings = {
        id(layer.weight) for module in modules for layer in module.modules() if isinstance(layer, nn.Embedding)
    }
    trained = [each for each in local_layout.local_params if each.param.requires_grad and not local_layout.names_ties]

    def mark(each: LocalParam) -> list[float]:
        """Empty for one whose values are all the same, as they are where it starts at zero."""
        values = dtensor.local(each.param).detach()
        return fingerprint(values).tolist() if values.numel() and values.min() < values.max() else []

    own = [[list(e.param.shape), mark(e), e.owner, e.names[0]] for e in trained if id(e.param) in embeddings]
    found = [entry for entries in control.gather("looking for tied weights", own or None) for entry in entries or ()]
    with control.raise_on_all("looking for tied weights", LayoutError):
        for each in trained:
            alike = [
                entry for entry in found if entry[0] == list(each.param.shape) and entry[1] and entry[2] != each.owner
            ]
            values = mark(each) if alike else []
            if name := next((name for _, other, _, name in alike if other == values), None):
                raise LayoutError(
                    f"'{name}' and '{each.names[0]}' are equal but on different stages, where they would train apart. "
                    f"If they are one weight, pass tied=[('{name}', '{each.names[0]}')] to Layout. If not, pass "
                    "tied=()."
                )


class DeclarationChecks:
    """Watches the first steps. What it finds is raised on every rank when the copies are next compared."""

    def __init__(self, local_layout: LocalLayout, copies: Copies) -> None:
        self._local, self._copies, self._data = local_layout, copies, frozenset(copies.global_layout.data)
        # The groups on which the model communicated in this attempt. None where the user runs the backward.
        self.used: set[Ranks] | None = None
        self._assumed: list[LocalParam] = []
        summed: dict[int, bool] = {}
        for index, (local_param, placement) in enumerate(
            zip(local_layout.local_params, copies.global_layout.placements, strict=True)
        ):
            if id(placement.holders) not in summed:
                summed[id(placement.holders)] = len(self._data.intersection(placement.holders)) > 1
            if not summed[id(placement.holders)] or local_param.sharded or local_param.partial or local_param.spread:
                continue
            if local_param.wrapping is None:
                self._assumed.append(local_param)
            elif local_param.wrapping.ignored:
                name = local_param.names[0]
                copies.undeclared[index] = (
                    f"{local_param.wrapping.engine.name} ignores '{name}', and nothing says why. If each rank holds "
                    f"its own, such as its own experts, pass sharded={{'{name}': group}} to Layout. If the ranks hold "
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
        trained = [local_param.names[0] for local_param in self._assumed if local_param.param.requires_grad]
        if len(among) < 2 or not trained or self._local.names_pieces:
            return
        if not any(_is_expert(local_param, among) for local_param in self._local.local_params):
            name = next((name for name in trained if "expert" in name), trained[0])
            self._copies.objection = (
                f"The model sends tokens among {name_ranks(sorted(among))} by all-to-all, yet parameters such as "
                f"'{name}' were taken to be copies on them. If each rank holds its own experts, pass "
                "sharded={pattern: group} to Layout. If the model has none, pass sharded={}."
            )

    def check_not_summed(self, replicated: Sequence[tuple[LocalParam, dist.ProcessGroup]]) -> None:
        """For DTensors about to be summed over data ranks on which they are `Replicate`. A collective of those ranks.

        `to_local()` labels a rank's own part of a gradient `Replicate`, as the finished sum would be labelled.
        """
        by_group: dict[Ranks, list[tuple[LocalParam, dist.ProcessGroup]]] = defaultdict(list)
        for local_param, group in replicated:
            by_group[c10d.ranks_of(group)].append((local_param, group))
        for ranks, members in sorted(by_group.items(), key=lambda item: item[0]):
            group = members[0][1]
            marks = torch.stack([_mark(local_param.param, group) for local_param, _ in members])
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


def _is_expert(local_param: LocalParam, among: frozenset[int]) -> bool:
    """Whether a DTensor is cut over some of these ranks by more than its wrapper."""
    wrapped = local_param.wrapping.ranks if local_param.wrapping and not local_param.wrapping.ignored else ()
    cut_over = {rank for group in dtensor.cutting_groups(local_param.param) for rank in c10d.ranks_of(group)}
    return bool(among.intersection(cut_over).difference(wrapped, [c10d.own_rank()]))
