"""The two things that cross the control channel as more than numbers: a lent microbatch, and `Cat` metrics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from truestep._batch import packing
from truestep._comm import c10d
from truestep._layout.layout import Layout


def lend(layout: Layout, microbatch: Any, *, lender: int) -> Any:
    """Give the ranks without rows a real microbatch to pad with: models and tensor parallel refuse an empty one.

    `microbatch` is None on those ranks, and `lender` is an index among the layout's.
    """
    control, topic, packed = layout._control, "lending a microbatch", b""
    with control.raise_on_all(topic):
        try:
            packed = packing.pack(microbatch, "batch") if control.index == lender else b""
        except TypeError as error:
            raise TypeError(f"A rank has no rows and must borrow a microbatch, but {error}") from error
    received = control.send_bytes(topic, packed, sender=lender, receiving=microbatch is None)
    with control.raise_on_all(topic):
        return packing.unpack(received, c10d.accelerator()) if received else None


def join(layout: Layout, parts: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Each `Cat` metric over the data ranks, on every rank. `parts` has this rank's microbatches' values."""
    control, topic, packed = layout._control, "joining Cat metrics", b""
    with control.raise_on_all(topic):
        if control.rank in layout._global.reporting_ranks:
            packed = packing.pack(dict(parts), "metrics")
    joined: dict[str, list[Any]] = {}
    for payload in filter(None, control.gather_bytes(topic, packed)):
        for name, pieces in packing.unpack(payload, c10d.CPU).items():
            joined.setdefault(name, []).extend(pieces)
    return {name: concatenated(name, pieces) for name, pieces in joined.items()}


def concatenated(name: str, pieces: list[Any]) -> Any:
    if all(isinstance(piece, list) for piece in pieces):
        return [item for piece in pieces for item in piece]
    shapes = {tuple(piece.shape[1:]) if isinstance(piece, torch.Tensor) else "a list" for piece in pieces}
    if len(shapes) > 1:
        raise ValueError(
            f"The rows of the metric '{name}' have different shapes: {sorted(map(str, shapes))}. Pad them to one "
            "shape, or return a list of rows."
        )
    return torch.cat(pieces)
