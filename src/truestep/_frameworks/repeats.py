"""The rows that a framework's loader repeats to fill its last batches, and loaders that leave a rank a batch short."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map

from truestep._batch import tree
from truestep._comm import c10d
from truestep._frameworks import collators
from truestep._recovery import intercept
from truestep._torch import dtensor


class Share(NamedTuple):
    """Of a batch of `rows`, the first `real` ones are no repeats."""

    real: int
    rows: int


class Loop:
    """A loop over a framework's loader. Most never meet a Step, so what it is asked is worked out only then."""

    # The one that the loop is at.
    batch: Any = None
    # The loader whose collator has been given the repeats with the other rows, if any.
    collating: Any = None

    @functools.cached_property
    def has_repeats_last(self) -> bool:
        return self.collating is None or not collators.reorders(self.collating)

    def share(self) -> Share | None:
        """None if the batch is not known to have repeats."""
        return None

    def leaves_a_rank_short(self) -> bool:
        return False


# Those under way, each by what runs it, the innermost last.
loops: dict[object, Loop] = {}


def require_even_loops() -> None:
    """Every rank that has a batch raises this at its first, with no collective."""
    if any(loop.leaves_a_rank_short() for loop in list(loops.values())):
        raise ValueError(
            "With even_batches=False this loader gives some ranks one batch less, and the others would wait for them "
            "in their last step. Leave even_batches at True: a Step counts each row once all the same."
        )


class Repeats:
    """Leaves them out of one model's batches, unless its forward needs a full batch on every rank."""

    def __init__(self) -> None:
        # The forward has gathered something that could go by row, in a batch of this many rows or more.
        self._gathers_from = math.inf

    def left_out(self, batch: Any, layers: Callable[[], Iterable[nn.Module]]) -> tuple[Any, float]:
        """The rest of the batch, or None if there is none, and what part of it that is."""
        share = _share_of(batch)
        if share is None or share.rows >= self._gathers_from:
            return batch, 1.0
        # BatchNorm refuses a single row, and SyncBatchNorm would count the padding of a rank that has none.
        norm = nn.modules.batchnorm._BatchNorm if share.real else nn.SyncBatchNorm
        if share.real <= 1 and any(isinstance(layer, norm) and layer.training for layer in layers()):
            return batch, 1.0
        return _first_rows(batch, share) if share.real else None, share.real / share.rows

    def watched(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """For a function that runs while collectives are recorded."""
        if not loops or not self._gathers_from or not callable(forward):
            return forward

        @functools.wraps(forward, updated=())
        def watching(*args: Any) -> Any:
            if (log := intercept._call_log) is None:
                return forward(*args)
            made, result = len(log.calls), forward(*args)
            for call in log.calls[made:]:
                if "allgather" in call.op and len(log.members[call.channel]) == c10d.world_size():
                    _, given, *_ = call.args.values()
                    self._note_gather((given[0] if isinstance(given, list) else given)["shape"])
            return result

        return watching

    def _note_gather(self, shape: tuple[int, ...]) -> None:
        """Sharded weights and SyncBatchNorm's statistics are gathered flat, and a loss as one value."""
        if math.prod(shape) > 1:
            self._gathers_from = min(self._gathers_from, 0 if len(shape) > 1 else shape[0])


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """For a forward that no Step runs."""
    intercept.install()
    try:
        with intercept.recording_in(intercept.CallLog(frozenset(c10d.world_ranks()), {})):
            yield
    finally:
        intercept.uninstall()


def _share_of(batch: Any) -> Share | None:
    """None unless this is a loader's own batch with repeats, and it is known which rows they are."""
    shares = {loop: loop.share() for loop in list(loops.values())[::-1]}
    if not any(share and share.real < share.rows for share in shares.values()):
        return None
    fields = _fields(batch)
    # A batch that was moved to a device or cast has only the values of the loader's.
    tests = _shares_a_field, _copies_a_field
    loop = next((loop for test in tests for loop in shares if test(fields, _fields(loop.batch))), None)
    if loop is None or (share := shares[loop]) is None or share.real >= share.rows:
        return None
    return share if not share.real or (_rows_of(batch) == share.rows and loop.has_repeats_last) else None


def _first_rows(batch: Any, share: Share) -> Any:
    def is_texts(node: object) -> bool:
        """torch collates the texts of a row that is a tuple into a tuple, which looks like structure."""
        return type(node) is tuple and len(node) == share.rows and all(isinstance(each, str | bytes) for each in node)

    cut = tree.take_rows(batch, 0, share.real)
    return tree_map(lambda node: node[: share.real] if is_texts(node) else node, cut, is_leaf=is_texts)


def _rows_of(batch: Any) -> int:
    try:
        return tree.count_rows(batch)
    except (TypeError, ValueError):
        return 0


def _fields(batch: Any) -> list[Any]:
    return list(tree.leaves(batch).values())


def _shares_a_field(fields: list[Any], originals: list[Any]) -> bool:
    return any(_has_same_rows(field, original) for field in fields for original in originals)


def _has_same_rows(field: Any, original: Any) -> bool:
    """A view of some columns has them too."""
    if _is_plain(field) and _is_plain(original):
        places = {(dtensor.storage_of(each), len(each), each.stride(0)) for each in (field, original)}
        return len(places) == 1 and bool(0 <= field.storage_offset() - original.storage_offset() < original.stride(0))
    return field is original and isinstance(field, Sized) and not isinstance(field, str | bytes | torch.Tensor)


def _copies_a_field(fields: list[Any], originals: list[Any]) -> bool:
    """The one whose values vary most, as a mask may be the same in any batch."""
    tensors = filter(_is_plain, originals)
    telling = max(tensors, key=lambda tensor: int((tensor != tensor.flatten()[0]).sum()), default=None)
    return telling is not None and any(
        _is_plain(field) and field.shape == telling.shape and torch.equal(field, telling.to(field)) for field in fields
    )


def _is_plain(field: Any) -> bool:
    return isinstance(field, torch.Tensor) and dtensor.has_memory(field) and bool(field.ndim and field.numel())
