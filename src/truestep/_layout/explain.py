"""A layout's conclusions as a table."""

from __future__ import annotations

from truestep._comm.c10d import Ranks
from truestep._engines import whole_shape
from truestep._errors import name_ranks
from truestep._layout.global_layout import GlobalLayout, ParamPlacement
from truestep._layout.local_layout import LocalLayout, LocalParam


def explain(rank: int, local_layout: LocalLayout, global_layout: GlobalLayout) -> str:
    rows = [("parameter", "shape", "this rank holds", "copies", "from")]
    for local_param, placement in zip(local_layout.local_params, global_layout.placements, strict=True):
        name = local_param.names[0] if local_param.tie is not None else global_layout.names[placement.weight]
        shape = " × ".join(map(str, whole_shape(local_param.param))) or "scalar"
        rows.append((name, shape, _holds(local_param), _copies(placement), "; ".join(_sources(local_param, placement))))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    stage = f", stage {global_layout.stage} of {global_layout.stages}" if global_layout.stages > 1 else ""
    heading = f"Rank {rank} of {len(local_layout.within)}{stage}. Data: {_ranks(global_layout.data)}."
    return "\n".join([heading, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def _ranks(ranks: Ranks) -> str:
    return name_ranks(sorted(set(ranks)))


def _holds(local_param: LocalParam) -> str:
    cut, piece = local_param.cut()
    if piece is None:
        return "nothing"
    return "all of it" if cut.pieces == 1 else f"piece {piece} of {cut.pieces}"


def _copies(placement: ParamPlacement) -> str:
    return "none" if len(placement.holders) == 1 else f"{len(placement.holders)}, on {_ranks(placement.holders)}"


def _sources(local_param: LocalParam, placement: ParamPlacement) -> list[str]:
    sources = []
    accounted = 1
    if wrapping := local_param.wrapping:
        engine = wrapping.engine.name
        sources.append(f"ignored by {engine}" if wrapping.ignored else f"{engine} over {_ranks(wrapping.ranks)}")
        accounted = 1 if wrapping.ignored else len(wrapping.ranks)
    if local_param.spread:
        sources.append(f"DTensor {local_param.spread.text}")
        accounted = len(local_param.spread.ranks)
    if local_param.sharded:
        sources.append(f"sharded='{local_param.sharded[0]}' over {_ranks(local_param.sharded[1])}")
        accounted *= len(local_param.sharded[1])
    if local_param.partial:
        sources.append(f"partial='{local_param.partial[0]}', summed over {_ranks(local_param.partial[1])}")
        accounted *= len(local_param.partial[1])
    if local_param.tie is not None:
        sources.append("tied=")
    elif len(placement.holders) * local_param.cut()[0].pieces > accounted and len(placement.holders) > 1:
        sources.append("copies assumed, and checked on the first steps")
    return sources or ["the only holder"]
