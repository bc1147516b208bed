"""Why a step is skipped, in words that are the same on every rank."""

from __future__ import annotations

import math

from truestep._comm.control import Control
from truestep._step.totals import Totals


def reason_to_skip(totals: Totals, control: Control) -> str | None:
    """For a step that no policy should see. A collective if the loss is not finite."""
    if not totals["sums"] and totals.count in (None, 0):
        return "empty batch (nothing was counted on any rank)"
    if totals.is_finite:
        return None
    names = totals.sums.nonfinite()
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    if math.isfinite(totals["loss"] + totals["count"]):
        return f"non-finite gradient in {listed or 'the sum of squares'}"
    return f"non-finite loss{_first_bad_loss(totals, control)}" + (
        f"; non-finite gradient in {listed}" if names else ""
    )


def _first_bad_loss(totals: Totals, control: Control) -> str:
    bad = (~totals.tally.stacked(totals.tally.losses).isfinite()).nonzero().flatten().tolist()
    firsts = control.gather("explaining a skipped step", bad[0] if bad else None)
    found = [(index, rank) for rank, index in zip(control.ranks, firsts, strict=True) if index is not None]
    return ", first in microbatch {} on rank {}".format(*min(found)) if found else ""
