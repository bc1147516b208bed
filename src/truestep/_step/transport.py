"""The two things that cross the control channel as more than numbers: a lent microbatch, and `Cat` metrics."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import torch

from truestep._batch import tree
from truestep._comm import c10d
from truestep._comm.c10d import Ranks
from truestep._comm.control import Control


def lend(control: Control, microbatch: Any, *, lending: bool, borrowing: bool) -> Any:
    """Give the ranks without rows a real microbatch to pad with: models and tensor parallel refuse an empty one."""
    topic, packed = "lending a microbatch", io.BytesIO()
    with control.raise_on_all(topic):
        try:
            if lending:
                # A view would bring along all that it is a view of, which may be the whole data set.
                torch.save(tree.map_tensors(microbatch, lambda tensor, _: tensor.detach().clone()), packed)
        except Exception as error:
            raise TypeError(
                f"A rank has no rows and must borrow a microbatch, but this one cannot be sent to it: {error}"
            ) from error
    received = b"".join(control.gather_bytes(topic, packed.getvalue()))
    with control.raise_on_all(topic):
        # These bytes were written a moment ago by the lines above, on a rank of this job. They are never a file's.
        return torch.load(io.BytesIO(received), map_location=_place, weights_only=False) if borrowing else None


def _place(storage: Any, location: str) -> Any:
    return storage if location == "cpu" else storage.to(device=c10d.accelerator())


def join(control: Control, reporting_ranks: Ranks, parts: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Each `Cat` metric over the data ranks, on every rank."""
    topic, packed = "joining Cat metrics", io.BytesIO()
    with control.raise_on_all(topic):
        if control.rank in reporting_ranks:
            torch.save(dict(parts), packed)
    joined: dict[str, list[Any]] = {}
    for payload in filter(None, control.gather_bytes(topic, packed.getvalue())):
        try:
            loaded = torch.load(io.BytesIO(payload), weights_only=True)
        except Exception as error:
            raise TypeError("The items of a Cat's list must be numbers, strings, tensors or lists of them.") from error
        for name, pieces in loaded.items():
            joined.setdefault(name, []).extend(pieces)
    return {name: _concatenated(name, pieces) for name, pieces in joined.items()}


def _concatenated(name: str, pieces: list[Any]) -> Any:
    if all(isinstance(piece, list) for piece in pieces):
        return [item for piece in pieces for item in piece]
    shapes = {tuple(piece.shape[1:]) if isinstance(piece, torch.Tensor) else "a list" for piece in pieces}
    if len(shapes) > 1:
        raise ValueError(
            f"The rows of the metric '{name}' have different shapes: {sorted(map(str, shapes))}. Pad them to one "
            "shape, or return a list of rows."
        )
    return torch.cat(pieces)
