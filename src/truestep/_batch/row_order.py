"""Putting what sorted, trimmed or packed microbatches return back in the batch's order and width."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truestep._batch.token_rows import IGNORED, Piece, Row, ranges

# How many entries a row may have in a result that is not one for each row.
_SHARES: tuple[Callable[[Row], int], ...] = (
    lambda row: 1,
    lambda row: row.real,
    lambda row: max(row.real - 1, 0),
    lambda row: row.labels,
    lambda row: row.later_labels,
)


@dataclass
class Seen:
    """Of one result. A single microbatch cannot show these: 16 features look like 16 tokens."""

    # None while it has looked so at one width only, which is `width`.
    is_per_token: bool | None = None
    width: int = 0
    filler: int | None = None


def in_order(
    name: str, values: list[Any], pieces: Sequence[Piece], rows: Sequence[Row], seen: Seen, *, fills: bool = True
) -> list[Any]:
    """`values` has one result for each piece. Returns parts to be concatenated. Gradients pass through.

    Per-token results hold zeros outside a row's tokens. With `fills`, integers such as labels get their own padding.
    """
    if len(values) != len(pieces):
        raise ValueError(f"Only some microbatches returned '{name}', so Sequences cannot tell whose rows it holds.")
    gaps = {_gap(value, piece) for value, piece in zip(values, pieces, strict=True)}
    if gaps not in ({0}, {1}) or len({value.shape[2:] for value in values}) > 1:
        seen.is_per_token = False
    elif seen.is_per_token is None:
        seen.width = seen.width or pieces[0].width
        seen.is_per_token = any(piece.width != seen.width for piece in pieces) or None
    is_narrowed = any(piece.packed or piece.width != rows[piece.rows[0]].width for piece in pieces)
    if seen.is_per_token or (seen.is_per_token is None and is_narrowed):
        return [_widened(name, values, pieces, rows, seen, fills)]
    places = [row for piece in pieces for row in piece.rows]
    if places == sorted(places):
        return values
    for share in _SHARES:
        shares = [[share(rows[row]) for row in piece.rows] for piece in pieces]
        if all(len(value) == sum(each) for value, each in zip(values, shares, strict=True)):
            return _sorted(values, places, list(itertools.chain(*shares)))
    raise ValueError(
        f"Sequences reorders the rows, and cannot put '{name}' back: it has {[len(value) for value in values]} entries "
        f"for {[len(piece.rows) for piece in pieces]} rows. Return one entry for each row, in a list if they differ."
    )


def masked(value: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """A result with a value for each token, or for each but one, with zeros on the padding."""
    real = mask.to(value.device) != 0
    real = real if value.shape[:2] == real.shape else real[:, 1:] & real[:, :-1]
    shape = *real.shape, *[1] * (value.ndim - 2)
    return value.where(real.reshape(shape), 0) if value.shape[:2] == real.shape else value


def _gap(value: Any, piece: Piece) -> int | None:
    """By how much it is narrower than the microbatch. Shifted logits and labels are by one."""
    has_tokens = isinstance(value, torch.Tensor) and value.ndim > 1 and len(value) * piece.width == piece.tokens
    return piece.width - value.size(1) if has_tokens else None


def _sorted(values: list[Any], places: list[int], shares: list[int]) -> list[Any]:
    if len({value.shape[1:] if isinstance(value, torch.Tensor) else None for value in values}) > 1:
        return values  # They cannot be joined in any order, which whoever joins them will say.
    order = sorted(range(len(places)), key=places.__getitem__)
    starts = [0, *itertools.accumulate(shares)]
    _, indices = ranges([starts[at] for at in order], [shares[at] for at in order])
    if isinstance(values[0], torch.Tensor):
        return [torch.cat(values).index_select(0, indices.to(values[0].device))]
    items = list(itertools.chain(*values))
    return [[items[index] for index in indices.tolist()]]


def _widened(
    name: str, values: list[Any], pieces: Sequence[Piece], rows: Sequence[Row], seen: Seen, fills: bool
) -> torch.Tensor:
    gap, present = pieces[0].width - values[0].size(1), sorted({row for piece in pieces for row in piece.rows})
    place_of = {row: at for at, row in enumerate(present)}
    kept, places, padding = [], [], []
    for value, piece in zip(values, pieces, strict=True):
        spans = list(zip(piece.rows, piece.starts, piece.lengths, strict=True))
        firsts = [max(rows[row].start, start) for row, start, _ in spans]
        stops = [min(rows[row].stop, start + length) for row, start, length in spans]
        which, columns = ranges(firsts, [max(stop - gap - first, 0) for first, stop in zip(firsts, stops, strict=True)])
        offsets = [0, *itertools.accumulate(piece.lengths[:-1])] if piece.packed else [0] * len(spans)
        shifts = torch.tensor(
            [offset - start for offset, start in zip(offsets, piece.starts, strict=True)], device="cpu"
        )
        source = which * (not piece.packed), columns + shifts[which]
        kept.append(value[source])
        places.append(torch.stack([torch.tensor([place_of[row] for row in piece.rows], device="cpu")[which], columns]))
        if not value.is_floating_point() and not value.is_complex():
            is_padding = torch.ones(value.shape[:2], dtype=torch.bool, device="cpu")
            is_padding[source] = False
            padding.append(value[is_padding].flatten())
    real = torch.cat(kept)
    if padding and len(found := torch.cat(padding).unique()) == 1:
        seen.filler = int(found)
    elif padding and seen.filler is None and bool((real.long() == IGNORED).any()):
        seen.filler = IGNORED
    shape = len(present), max(row.width for row in rows) - gap, *real.shape[1:]
    tokens = tuple(torch.cat(places, dim=1))
    whole = real.new_full(shape, fills * (seen.filler or 0)).index_put_(tokens, real)
    if whole.requires_grad:
        whole.register_hook(functools.partial(_refuse_reading_padding, name, tokens))
    return whole


def _refuse_reading_padding(name: str, tokens: tuple[torch.Tensor, ...], gradient: torch.Tensor) -> None:
    sizes = gradient.abs().unsqueeze(-1).flatten(2).amax(2)
    largest = sizes.max()
    sizes[tokens] = 0
    if sizes.max() > 1e-6 * largest:
        raise ValueError(
            f"The objective reads the padding of '{name}', which Sequences has not computed. Return the mask as a Cat "
            "too and mask the padding out, or leave out split=Sequences()."
        )
