"""What this rank holds, read from the model and the keywords, and the exchange of that with the other ranks."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from truestep._comm import c10d
from truestep._comm.c10d import Group, Ranks
from truestep._comm.control import Control
from truestep._engines import find_engines, refuse_without_wrapper, unwrapped_parameters
from truestep._engines.base import Engine, Wrapping
from truestep._errors import LayoutError
from truestep._layout.global_layout import Cut, Description, GlobalLayout, ParamRecord, RankRecord, global_layout_of
from truestep._torch import dtensor

_TOPIC = "building a Layout"


@dataclass
class LocalParam:
    """One of this rank's parameters, and what the model and the keywords say of it."""

    param: torch.Tensor
    owner: int
    names: list[str]
    wrapping: Wrapping | None = None
    sparse: bool = False
    spread: dtensor.Spread | None = None
    tie: int | None = None
    # The pattern that matched, and its group.
    sharded: tuple[str, Ranks] | None = None
    partial: tuple[str, Ranks] | None = None

    @property
    def is_in_unit(self) -> bool:
        """Whether its wrapper, as FSDP does, takes the gradient away and reduces it during the backward."""
        return self.wrapping is not None and self.wrapping.engine.communicates_in_backward

    def matches(self, pattern: str) -> bool:
        return any(fnmatchcase(name, pattern) or fnmatchcase(f"{self.owner}:{name}", pattern) for name in self.names)

    def cut(self) -> tuple[Cut, int | None]:
        """How the parameter is cut, and which piece this rank holds."""
        spread, rank = self.spread, c10d.own_rank()
        pieces, piece, span = (1, 0, 1) if spread is None else (spread.pieces, spread.piece, len(spread.ranks))
        declared = self.sharded[1] if self.sharded else ()
        for ranks in (self.wrapping.shards if self.wrapping else (), declared):
            if ranks:
                piece = None if piece is None else ranks.index(rank) * pieces + piece
                pieces, span = pieces * len(ranks), span * len(ranks)
        summed = len(self.partial[1]) if self.partial else 1
        return Cut(pieces, span, len(declared) or 1, spread.along if spread else "", summed), piece


@dataclass
class LocalLayout:
    """This rank's side of a layout."""

    within: Ranks
    local_params: list[LocalParam] = field(default_factory=list)
    engines: list[Engine] = field(default_factory=list)
    # What `data=` says.
    data: Ranks | None = None
    # Whether `sharded=` was passed, even empty.
    names_pieces: bool = False
    # The same for `tied=`.
    names_ties: bool = False
    stages: Ranks = ()
    # The index in `stages` of the rank that computes the loss.
    last: int = -1
    # Existing process groups by their sorted ranks.
    groups: dict[Ranks, dist.ProcessGroup] = field(default_factory=dict)
    # Each pattern, with its keyword, and whether it matched on this rank.
    patterns: dict[str, bool] = field(default_factory=dict)

    # Each name in `tied=` with its entry's index: this rank's, and after the exchange every rank's.
    ties: list[tuple[str, int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._inside = frozenset(self.within)
        self._spreads: dict[object, dtensor.Spread] = {}

    def read_modules(self, modules: Sequence[nn.Module], owners: Sequence[int]) -> None:
        by_id: dict[int, LocalParam] = {}
        for module, owner in zip(modules, owners, strict=True):
            engines = find_engines(module)
            for engine in engines:
                engine.reshard()
            self.engines += engines
            wrappings = {key: wrapping for engine in engines for key, wrapping in engine.parameters().items()}
            sparse = {
                id(getattr(layer, "weight", None))
                for layer in module.modules()
                if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
            }
            for name, param in unwrapped_parameters(module):
                local_param = by_id.setdefault(id(param), LocalParam(param, owner, [], sparse=id(param) in sparse))
                local_param.names.append(name)
                local_param.wrapping = wrappings.get(id(param), local_param.wrapping)
        self._add(by_id.values())

    def read_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        self._add(LocalParam(tensor, 0, [f"parameter {index}"]) for index, tensor in enumerate(tensors))

    def _add(self, local_params: Iterable[LocalParam]) -> None:
        self.local_params = list(local_params)
        for local_param in self.local_params:
            name, param = local_param.names[0], local_param.param
            if nn.parameter.is_lazy(param):
                raise LayoutError(f"'{name}' has no shape yet. Run the lazy module once first.")
            if local_param.wrapping is None:
                refuse_without_wrapper(name, param)
            if isinstance(param, DTensor):
                key = dtensor.spread_key(param)
                if key not in self._spreads:
                    self._spreads[key] = dtensor.spread(param)
                    self._require_inside(self._spreads[key].ranks, f"The mesh of '{name}'")
                local_param.spread = self._spreads[key]
        for wrapping in self.wrappings():
            self._require_inside(wrapping.ranks + wrapping.column, f"{wrapping.engine.name}'s group")
            self.offer(wrapping.groups)
        self.offer(group for spread in self._spreads.values() for group in spread.groups)

    def wrappings(self) -> list[Wrapping]:
        return list(dict.fromkeys(local_param.wrapping for local_param in self.local_params if local_param.wrapping))

    def offer(self, groups: Iterable[dist.ProcessGroup]) -> None:
        for group in groups:
            self.groups.setdefault(tuple(sorted(c10d.ranks_of(group))), group)

    def ranks(self, group: Group, keyword: str) -> Ranks:
        ranks = c10d.ranks_of(group, keyword)
        self._require_inside(ranks, f"The group given as {keyword}=")
        self.offer(c10d.process_groups(group))
        return ranks

    def _require_inside(self, ranks: Ranks, what: str) -> None:
        if outside := [rank for rank in ranks if rank not in self._inside]:
            raise LayoutError(f"{what} has rank {outside[0]}, which group= lacks. Pass all ranks that train the model.")

    def declare(self, keyword: str, groups: Mapping[str, Group] | None) -> None:
        """Apply `sharded=` or `partial=`."""
        if not isinstance(groups, Mapping | None):
            raise TypeError(f"{keyword}= takes a dict of patterns and groups, such as {{'experts.*': group}}.")
        self.names_pieces |= keyword == "sharded" and groups is not None
        for pattern, group in (groups or {}).items():
            ranks = self.ranks(group, keyword)
            declaration = pattern, ranks
            for local_param in self._matching(keyword, pattern):
                if (earlier := getattr(local_param, keyword)) is not None and earlier[1] != ranks:
                    raise LayoutError(
                        f"'{local_param.names[0]}' matches both '{earlier[0]}' and '{pattern}' in {keyword}=, with "
                        "different groups. Give it one group that spans both."
                    )
                setattr(local_param, keyword, declaration)

    def tie(self, tied: Iterable[Sequence[str]] | None) -> None:
        self.names_ties = tied is not None
        for index, names in enumerate(tied or ()):
            if isinstance(names, str) or not names:
                raise TypeError("tied= takes a list of tuples of names, such as [('embed.weight', 'head.weight')].")
            for local_param in (local_param for name in names for local_param in self._matching("tied", name)):
                if local_param.tie not in (None, index):
                    raise LayoutError(
                        f"'{local_param.names[0]}' is in two entries of tied=. Merge them into one tuple."
                    )
                local_param.tie = index
            self.ties += [(name, index) for name in names]

    def _matching(self, keyword: str, pattern: str) -> list[LocalParam]:
        if not isinstance(pattern, str):
            raise TypeError(f"{keyword}= takes names or patterns as strings, not {type(pattern).__name__}.")
        found = [local_param for local_param in self.local_params if local_param.matches(pattern)]
        self.patterns[f"'{pattern}' in {keyword}="] = bool(found)
        return found

    def describe(self) -> tuple[Description, list[int | None]]:
        """This rank's description, and its piece under each of the description's cuts."""
        cuts: dict[object, tuple[int, Cut, int | None]] = {}
        records = []
        for local_param in self.local_params:
            key = id(local_param.spread), id(local_param.wrapping), id(local_param.sharded), id(local_param.partial)
            if key not in cuts:
                cuts[key] = len(cuts), *local_param.cut()
            dtype = str(local_param.param.dtype).removeprefix("torch.")
            records.append(
                ParamRecord(
                    local_param.owner,
                    local_param.names[0],
                    local_param.tie,
                    local_param.param.shape,
                    dtype,
                    cuts[key][0],
                )
            )
        return Description(records, [cut for _, cut, _ in cuts.values()]), [piece for _, _, piece in cuts.values()]


def _complete_grids(local_layout: LocalLayout, control: Control) -> None:
    """Give each wrapper that knows one row and one column of its ranks the rows of all ranks in that column."""
    grids = [wrapping for wrapping in local_layout.wrappings() if wrapping.column]
    rows = control.gather(_TOPIC, {str(len(grid.ranks)): min(grid.ranks) for grid in grids} or None)
    for grid in grids:
        row_of = {rank: (own or {}).get(str(len(grid.ranks))) for rank, own in zip(control.ranks, rows, strict=True)}
        crossed = {row_of[rank] for rank in grid.column}
        grid.ranks, grid.column = tuple(rank for rank, row in row_of.items() if row in crossed), ()


def exchange(local_layout: LocalLayout, control: Control) -> tuple[GlobalLayout, torch.device]:
    """Tell the other ranks what this one holds. Returns the conclusions, and the device for the norm's collective."""
    _complete_grids(local_layout, control)
    description, pieces = local_layout.describe()
    stages = local_layout.stages or (control.rank,)
    data = local_layout.data or {rank for wrapping in local_layout.wrappings() for rank in wrapping.ranks} or None
    stage = stages.index(control.rank)
    devices = [
        local_param.param.device
        for local_param in local_layout.local_params
        if local_param.param.device.type not in ("cpu", "meta")
    ]
    details = [description, local_layout.patterns, local_layout.ties, bool(devices), stage]
    digest = hashlib.sha1(json.dumps(details).encode(), usedforsecurity=False).hexdigest()[:16]
    lowest = None if data is None else min(data)
    rank_record = RankRecord(
        digest, pieces, stage, len(stages), min(stages), lowest, len(data or ()), local_layout.last
    )

    rank_records = {
        rank: RankRecord(*item) for rank, item in zip(control.ranks, control.gather(_TOPIC, rank_record), strict=True)
    }
    reporter = next(rank for rank, other in rank_records.items() if other.description == digest)
    told = control.gather(_TOPIC, [digest, *details] if reporter == control.rank else None)
    descriptions, patterns, on_accelerator = {}, dict[str, bool](), False
    for other, (records, cuts), matched, ties, has_devices, _ in filter(None, told):
        descriptions[other] = Description([ParamRecord(*record) for record in records], [Cut(*cut) for cut in cuts])
        patterns |= {pattern: found or patterns.get(pattern, False) for pattern, found in matched.items()}
        local_layout.ties = list(dict.fromkeys([*local_layout.ties, *map(tuple, ties)]))
        on_accelerator |= has_devices
    global_layout = global_layout_of(control.rank, rank_records, descriptions)
    if unmatched := [pattern for pattern, found in patterns.items() if not found]:
        raise LayoutError(
            f"{unmatched[0]} matches no parameter on any rank. Patterns match the names of the unwrapped model, "
            f"such as {', '.join(map(repr, global_layout.names[:3]))}."
        )
    device = (devices[0] if devices else c10d.accelerator()) if on_accelerator else c10d.CPU
    return global_layout, c10d.CPU if device.type == "mps" else device  # MPS has no float64.
