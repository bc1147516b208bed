"""A layout's conclusions as a table."""

from __future__ import annotations

from truestep._engines import deepspeed
from truestep._engines.c10d import Ranks
from truestep._errors import name_ranks
from truestep._layout.census import Census, Standing
from truestep._layout.survey import Holding, Survey


def explain(rank: int, survey: Survey, census: Census) -> str:
    rows = [("parameter", "shape", "this rank holds", "copies", "from")]
    for holding, standing in zip(survey.holdings, census.standings, strict=True):
        name = holding.names[0] if holding.tie is not None else census.names[standing.weight]
        shape = " × ".join(map(str, deepspeed.shape_of(holding.param))) or "scalar"
        rows.append((name, shape, _holds(holding), _copies(standing), "; ".join(_sources(holding, standing))))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    stage = f", stage {census.stage} of {census.stages}" if census.stages > 1 else ""
    heading = f"Rank {rank} of {len(survey.within)}{stage}. Data: {_ranks(census.data)}."
    return "\n".join([heading, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def _ranks(ranks: Ranks) -> str:
    return name_ranks(sorted(set(ranks)))


def _holds(holding: Holding) -> str:
    cut, piece = holding.cut()
    if piece is None:
        return "nothing"
    return "all of it" if cut.pieces == 1 else f"piece {piece} of {cut.pieces}"


def _copies(standing: Standing) -> str:
    return "none" if len(standing.holders) == 1 else f"{len(standing.holders)}, on {_ranks(standing.holders)}"


def _sources(holding: Holding, standing: Standing) -> list[str]:
    sources = []
    accounted = 1
    if wrapping := holding.wrapping:
        engine = wrapping.engine.name
        sources.append(f"ignored by {engine}" if wrapping.ignored else f"{engine} over {_ranks(wrapping.ranks)}")
        accounted = 1 if wrapping.ignored else len(wrapping.ranks)
    if holding.spread:
        sources.append(f"DTensor {holding.spread.text}")
        accounted = len(holding.spread.ranks)
    if holding.sharded:
        sources.append(f"sharded='{holding.sharded[0]}' over {_ranks(holding.sharded[1])}")
        accounted *= len(holding.sharded[1])
    if holding.partial:
        sources.append(f"partial='{holding.partial[0]}', summed over {_ranks(holding.partial[1])}")
        accounted *= len(holding.partial[1])
    if holding.tie is not None:
        sources.append("tied=")
    elif len(standing.holders) * holding.cut()[0].pieces > accounted and len(standing.holders) > 1:
        sources.append("copies assumed, and checked on the first steps")
    return sources or ["the only holder"]
