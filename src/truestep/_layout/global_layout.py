"""From what every rank says that it holds: who holds copies, who holds pieces, and who sees which tokens.

Pure functions of the same gathered input, so that all ranks reach the same conclusions and the same errors.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from truestep._comm.c10d import Ranks
from truestep._errors import LayoutError, name_ranks


class ParamRecord(NamedTuple):
    """One parameter, as a rank describes it."""

    # The index of its stage, or of its module in a list.
    owner: int
    name: str
    # The index of its entry in `tied=`.
    tie: int | None
    shape: Sequence[int]
    dtype: str
    # An index into the rank's cuts.
    cut: int


class Cut(NamedTuple):
    """One way in which parameters are cut into pieces."""

    pieces: int
    # How many ranks the mesh or the wrapper spans.
    span: int
    # The pieces that `sharded=` declares. The parameter's piece is declared piece × the rest + the rest's piece.
    declared: int
    # The placements that cut a DTensor.
    along: str = ""
    # The number of ranks that `partial=` sums over.
    summed: int = 1


class Description(NamedTuple):
    """What a rank holds. Most ranks of a job share one, so it is exchanged apart from the rank's `RankRecord`."""

    records: Sequence[ParamRecord]
    cuts: Sequence[Cut]


class RankRecord(NamedTuple):
    """Where a rank stands."""

    description: str
    # Its piece under each cut; None outside the mesh.
    pieces: Sequence[int | None]
    stage: int
    stages: int
    # The lowest rank of its pipeline.
    line: int
    # The lowest rank of its data group, where a keyword or a wrapper says, and that group's size.
    data: int | None
    data_size: int
    # The `stage` that computes the loss. A V-shaped schedule ends where it began.
    last: int = -1


@dataclass(frozen=True)
class ParamPlacement:
    """What was concluded about one of this rank's parameters."""

    # Its index among the weights of the whole model.
    weight: int
    # The ranks that hold the same values; a rank with two tied parameters is in it twice.
    holders: Ranks
    # Its index among the holders.
    position: int
    # Its index among all pieces that have copies, or None if it has none.
    copied: int | None
    # Its index among all things that one process would see as a parameter: declared pieces count apart.
    whole: int


@dataclass(frozen=True)
class GlobalLayout:
    names: list[str]
    placements: list[ParamPlacement]
    # For each piece that has copies, its weight.
    copied_weights: list[int]
    wholes: int
    has_float64: bool
    # All ranks of this rank's stage that see different tokens.
    data: Ranks
    # Which of the stage's data groups that is, of how many. The groups repeat each other's tokens.
    data_copy: int
    data_copies: int
    # The data group that speaks for the last stage.
    reporting_ranks: Ranks
    stage: int
    stages: int


def global_layout_of(
    rank: int, rank_records: Mapping[int, RankRecord], descriptions: Mapping[str, Description]
) -> GlobalLayout:
    stage_ranks = _stages(rank_records)
    data_groups = _data_groups(rank_records, stage_ranks)
    sharers: dict[str, list[int]] = defaultdict(list)
    for other, rank_record in rank_records.items():
        sharers[rank_record.description].append(other)
    records: dict[object, list[tuple[str, ParamRecord]]] = defaultdict(list)
    for digest in sorted(sharers, key=lambda digest: rank_records[sharers[digest][0]].stage):
        for record in descriptions[digest].records:
            records[_identity(record)].append((digest, record))
    names = _names([found[0][1] for found in records.values()])

    spreads: dict[object, _Spread] = {}
    offsets: dict[object, tuple[int, int, int, _Spread]] = {}
    copied_weights: list[int] = []
    wholes = 0
    for weight, (identity, found) in enumerate(records.items()):
        _check_alike(names[weight], found, descriptions, sharers, rank_records)
        signature = tuple((digest, record.cut) for digest, record in found)
        if signature not in spreads:
            spreads[signature] = _Spread(signature, descriptions, sharers, rank_records)
            spreads[signature].check_complete(names[weight], stage_ranks, rank_records)
        spread = spreads[signature]
        offsets[identity] = weight, len(copied_weights), wholes, spread
        copied_weights += [weight] * len(spread.copied)
        wholes += spread.cut.declared

    mine, seen = rank_records[rank], Counter[object]()
    placements = []
    for record in descriptions[mine.description].records:
        weight, first_copied, first_whole, spread = offsets[_identity(record)]
        piece = mine.pieces[record.cut]
        if piece is None:
            placements.append(ParamPlacement(weight, (rank,), 0, None, first_whole))
            continue
        holders, copied = spread.holders[piece], spread.copied.get(piece)
        position = spread.first_position[piece][rank] + seen[weight]
        seen[weight] += 1
        whole = first_whole + piece * spread.cut.declared // spread.cut.pieces
        placements.append(
            ParamPlacement(weight, holders, position, None if copied is None else first_copied + copied, whole)
        )

    groups = data_groups[mine.stage]
    data_copy = next(index for index, group in enumerate(groups) if rank in group)
    has_float64 = any(found[0][1].dtype in ("float64", "complex128") for found in records.values())
    return GlobalLayout(
        names=names,
        placements=placements,
        copied_weights=copied_weights,
        wholes=wholes,
        has_float64=has_float64,
        data=groups[data_copy],
        data_copy=data_copy,
        data_copies=len(groups),
        reporting_ranks=data_groups[mine.last][0],
        stage=mine.stage,
        stages=mine.stages,
    )


def _identity(record: ParamRecord) -> object:
    return (record.owner, record.name) if record.tie is None else record.tie


def _names(records: list[ParamRecord]) -> list[str]:
    uses = Counter(record.name for record in records)
    return [f"{record.owner}:{record.name}" if uses[record.name] > 1 else record.name for record in records]


def _stages(rank_records: Mapping[int, RankRecord]) -> list[list[int]]:
    counts = {rank_record.stages for rank_record in rank_records.values()}
    ranks: list[list[int]] = [[] for _ in range(max(counts))]
    for rank, rank_record in rank_records.items():
        ranks[rank_record.stage].append(rank)
    if len(counts) > 1 or len(set(map(len, ranks))) > 1:
        raise LayoutError(
            "The ranks do not split evenly into stages. Pass stages= on every rank, each its own pipeline's group."
        )
    return ranks


def _data_groups(rank_records: Mapping[int, RankRecord], stage_ranks: list[list[int]]) -> list[list[Ranks]]:
    # A stage without a wrapper, such as one without parameters, is grouped as the rest of its pipeline is.
    by_line = {
        rank_record.line: rank_record.data for rank_record in rank_records.values() if rank_record.data is not None
    }
    grouped = []
    for ranks in stage_ranks:
        groups: dict[int, list[int]] = defaultdict(list)
        for rank in ranks:
            rank_record = rank_records[rank]
            groups[by_line.get(rank_record.line, rank) if rank_record.data is None else rank_record.data].append(rank)
        for group in groups.values():
            if wrong := [
                r for r in group if rank_records[r].data is not None and rank_records[r].data_size != len(group)
            ]:
                raise LayoutError(
                    f"The data group of rank {wrong[0]} has {rank_records[wrong[0]].data_size} ranks, but only "
                    f"{name_ranks(group)} of its stage name that group. Pass data= on every rank: the ranks of the "
                    "same stage that see different tokens."
                )
        grouped.append([tuple(group) for group in groups.values()])
    if len({len(group) for groups in grouped for group in groups}) > 1:
        raise LayoutError("The data groups differ in size. Pass data= on every rank, each its own group.")
    return grouped


def _check_alike(
    name: str,
    found: list[tuple[str, ParamRecord]],
    descriptions: Mapping[str, Description],
    sharers: Mapping[str, list[int]],
    rank_records: Mapping[int, RankRecord],
) -> None:
    """Copies have one shape, and all holders cut a weight the same way."""
    first_digest, first = found[0]
    first_cut = descriptions[first_digest].cuts[first.cut]
    shapes: dict[int | None, tuple[str, ParamRecord]] = {}
    for digest, record in found if len(found) > 1 else ():
        cut = descriptions[digest].cuts[record.cut]
        if (cut.pieces, cut.declared) != (first_cut.pieces, first_cut.declared):
            raise LayoutError(
                f"'{name}' is in {first_cut.pieces} piece(s) on rank {sharers[first_digest][0]} but in {cut.pieces} "
                f"on rank {sharers[digest][0]}. Shard it alike on both, or pass stages= if they are different weights."
            )
        if cut.summed != first_cut.summed and record.owner == first.owner:
            raise LayoutError(
                f"The gradient of '{name}' is summed over {first_cut.summed} rank(s) on rank "
                f"{sharers[first_digest][0]} but over {cut.summed} on rank {sharers[digest][0]}. Pass the same "
                "partial= on every rank."
            )
        if cut.along != first_cut.along and record.tie is not None:
            raise LayoutError(
                f"'{name}' is cut as [{first_cut.along}] on rank {sharers[first_digest][0]} but as [{cut.along}] on "
                f"rank {sharers[digest][0]}. Shard tied weights along the same dimensions."
            )
        for piece in {rank_records[rank].pieces[record.cut] for rank in sharers[digest]}:
            other_digest, other = shapes.setdefault(piece, (digest, record))
            if (list(other.shape), other.dtype) != (list(record.shape), record.dtype):
                remedy = (
                    "Tie only weights of one shape and dtype."
                    if record.tie is not None
                    else f"If they are pipeline stages, pass stages=group. If each holds its own piece, pass "
                    f"sharded={{'{name}': group}}. If they train different models, pass group=."
                )
                raise LayoutError(
                    f"'{name}' is {other.dtype}{list(other.shape)} on rank {sharers[other_digest][0]} but "
                    f"{record.dtype}{list(record.shape)} on rank {sharers[digest][0]}, which were taken to hold "
                    f"copies. {remedy}"
                )


class _Spread:
    """Which ranks hold each piece, for all weights that the same ranks cut the same way."""

    def __init__(
        self,
        signature: Sequence[tuple[str, int]],
        descriptions: Mapping[str, Description],
        sharers: Mapping[str, list[int]],
        rank_records: Mapping[int, RankRecord],
    ) -> None:
        self.cut = descriptions[signature[0][0]].cuts[signature[0][1]]
        self.owners = {rank for digest, _ in signature for rank in sharers[digest]}
        by_piece: dict[int, list[int]] = defaultdict(list)
        for digest, cut in signature:
            for rank in sharers[digest]:
                if (piece := rank_records[rank].pieces[cut]) is not None:
                    by_piece[piece].append(rank)
        self.holders = {piece: tuple(sorted(ranks)) for piece, ranks in sorted(by_piece.items())}
        self.first_position = {
            piece: {rank: position for position, rank in reversed(list(enumerate(ranks)))}
            for piece, ranks in self.holders.items()
        }
        self.copied = {piece: i for i, piece in enumerate(p for p, ranks in self.holders.items() if len(ranks) > 1)}

    def check_complete(self, name: str, stage_ranks: list[list[int]], rank_records: Mapping[int, RankRecord]) -> None:
        """A rank may lack a weight only where something says that the weight is spread over that rank too."""
        for stage in {rank_records[rank].stage for rank in self.owners}:
            absent = [rank for rank in stage_ranks[stage] if rank not in self.owners]
            accounted = self.cut.declared > 1 or self.cut.pieces >= self.cut.span >= len(stage_ranks[stage])
            if absent and not accounted:
                raise LayoutError(
                    f"'{name}' is on rank {min(self.owners)} but not on {name_ranks(absent)}, which were taken to "
                    f"hold copies. If they are pipeline stages, pass stages=group. If each holds its own experts, "
                    f"pass sharded={{'{name}': group}}. If they train different models, pass group=."
                )
