"""The rows that a framework's loader repeats to fill its last batches, and loaders that leave a rank a batch short."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any, NamedTuple

import torch

from truestep._batch import tree
from truestep._torch import dtensor


class Share(NamedTuple):
    """Of a batch of `rows`, the first `real` ones are no repeats."""

    real: int
    rows: int


class Loop:
    """A loop over a framework's loader. Most never meet a Step, so what it is asked is worked out only then."""

    # The one that the loop is at.
    batch: Any = None

    def share(self) -> Share | None:
        """None if the batch is not known to have repeats."""
        return None

    def leaves_a_rank_short(self) -> bool:
        return False


# Those under way, each by what runs it.
loops: dict[object, Loop] = {}


def share_of(batch: Any) -> Share | None:
    """None unless this is a loader's own batch with repeats, and it is known which rows they are."""
    for loop in list(loops.values()):
        if (share := loop.share()) is not None and share.real < share.rows:
            rows = _rows_of(batch)
            if rows and (rows == share.rows or not share.real) and _is_made_of(batch, loop.batch):
                return Share(share.real, rows)
    return None


def left_out(batch: Any) -> Any:
    share = share_of(batch)
    return batch if share is None else tree.take_rows(batch, 0, share.real)


def require_even_loops() -> None:
    """Every rank that has a batch raises this at its first, with no collective."""
    if any(loop.leaves_a_rank_short() for loop in list(loops.values())):
        raise ValueError(
            "With even_batches=False this loader gives some ranks one batch less, and the others would wait for them "
            "in their last step. Leave even_batches at True: a Step counts each row once all the same."
        )


def _rows_of(batch: Any) -> int:
    try:
        return tree.count_rows(batch)
    except (TypeError, ValueError):
        return 0


def _is_made_of(batch: Any, whole: Any) -> bool:
    """Whether it has one of the other's fields or a view of it, or else a copy of the one that says most."""
    fields, originals = (list(tree.leaves(each).values()) for each in (batch, whole))
    if any(_has_same_rows(field, original) for field in fields for original in originals):
        return True
    tensors = [each for each in originals if _is_plain(each)]
    telling = max(tensors, key=lambda tensor: int((tensor != tensor.flatten()[0]).sum()), default=None)
    return telling is not None and any(
        _is_plain(field) and field.shape == telling.shape and torch.equal(field, telling.to(field)) for field in fields
    )


def _has_same_rows(field: Any, original: Any) -> bool:
    if _is_plain(field) and _is_plain(original):
        places = {(dtensor.storage_of(each), len(each), each.stride(0)) for each in (field, original)}
        return len(places) == 1
    return field is original and isinstance(field, Sized) and not isinstance(field, str | bytes)


def _is_plain(field: Any) -> bool:
    return isinstance(field, torch.Tensor) and dtensor.has_memory(field) and bool(field.ndim and field.numel())
