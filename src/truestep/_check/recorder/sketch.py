"""A few numbers that stand for a tensor of any size.

Each element is added, with a seeded sign, to a seeded bucket; both depend only on its index in the whole parameter.
So a sketch is linear: those of shards add up to that of the whole, however it was cut, and the distance between two
sketches estimates the distance between the tensors. A tensor with no more elements than buckets is kept exactly.
Changing anything here changes the recording format.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterator

import torch

WIDEST, NARROWEST = 256, 8
# In front of the buckets: the exact sum of squares, the largest magnitude, and the number of faint elements.
SQUARES, PEAK, FAINT, HEAD = 0, 1, 2, 3
# Prime, so that it lines up with no matrix's rows.
_PERIOD = 8191
_CHUNK = 64 * _PERIOD
# The sketches of one recording, over all its ranks.
_BUDGET = 64_000_000


def width_for(sketches: int) -> int:
    """The most buckets that keep this many sketches within the budget."""
    width = WIDEST
    while width > NARROWEST and sketches * 8 * (HEAD + width) > _BUDGET:
        width //= 2
    return width


def narrowed(sketch: torch.Tensor, width: int) -> torch.Tensor:
    """What it would be with fewer buckets."""
    return torch.cat([sketch[..., :HEAD], sketch[..., HEAD:].unflatten(-1, (-1, width)).sum(-2)], dim=-1)


def scaled(sketch: torch.Tensor, factor: float) -> torch.Tensor:
    """What it would be of the tensor times `factor`."""
    result = sketch * factor
    result[SQUARES], result[PEAK], result[FAINT] = result[SQUARES] * factor, result[PEAK].abs(), sketch[FAINT]
    return result


@functools.lru_cache(maxsize=32)
def _random_bytes(seed: bytes, count: int) -> torch.Tensor:
    # Not torch's generator, whose stream may change between versions.
    return torch.frombuffer(bytearray(hashlib.shake_128(b"truestep " + seed).digest(count)), dtype=torch.uint8)


@functools.cache
def _tables() -> tuple[torch.Tensor, torch.Tensor]:
    """The signs, in which each run of `_PERIOD` is as likely as its negative, and the buckets."""
    signs = (_random_bytes(b"signs", 2**15) & 1).double() * 2 - 1
    buckets = _random_bytes(b"buckets", _PERIOD).long()
    buckets[:WIDEST] = torch.arange(WIDEST, device="cpu")
    return torch.cat([signs, -signs, signs[:_PERIOD]]), buckets


def _shifts(elements: int) -> torch.Tensor:
    """Where in the signs each period starts. With one start for all, equal periods would cancel or pile up."""
    high, low = _random_bytes(b"shifts", 2 * (elements // _PERIOD + 1)).long().view(-1, 2).unbind(1)
    return 256 * high + low


def _chunks(values: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """Flat float64 runs of bounded length with their offsets. A strided tensor is copied a few rows at a time."""
    rows = values.view(-1) if values.is_contiguous() else values
    offset = 0
    for block in rows.split(max(_CHUNK * len(rows) // values.numel(), 1)):
        for chunk in block.reshape(-1).split(_CHUNK):
            chunk = chunk.cpu()
            yield offset, chunk.real.double() + math.e * chunk.imag.double() if chunk.is_complex() else chunk.double()
            offset += len(chunk)


def _as_start(place: list[torch.Tensor], shape: tuple[int, ...]) -> int | None:
    """Where the piece starts, if it is one run of whole rows."""
    if not shape:
        return 0
    whole_rows = all(len(indices) == size for indices, size in zip(place[1:], shape[1:], strict=True))
    return int(place[0][0]) * math.prod(shape[1:]) if whole_rows and bool((place[0].diff() == 1).all()) else None


def flat_indices(place: list[torch.Tensor], shape: tuple[int, ...], offset: int, count: int) -> torch.Tensor:
    rest = torch.arange(offset, offset + count, device="cpu")
    flat, stride = torch.zeros_like(rest), 1
    for indices, size in zip(reversed(place), reversed(shape), strict=True):
        flat += indices[rest % len(indices)] * stride
        rest, stride = rest // len(indices), stride * size
    return flat


@torch.no_grad()
def sketch(
    values: torch.Tensor, shape: tuple[int, ...], place: int | list[torch.Tensor], width: int, faint: float = 0.0
) -> torch.Tensor:
    """Of `values`, which lie at `place` in a parameter of `shape`.

    An element is faint if it is not zero but under `faint` times the root mean square.
    """
    result = torch.zeros(HEAD + width, dtype=torch.float64, device="cpu")
    if not values.numel():
        return result
    if isinstance(place, list) and [len(indices) for indices in place] != list(values.shape):
        raise ValueError(f"Cannot tell where a shard of {list(values.shape)} lies in a parameter of {list(shape)}.")
    start = _as_start(place, shape) if isinstance(place, list) else place
    (signs, buckets), shifts = _tables(), _shifts(math.prod(shape))
    folded = result.new_zeros(_PERIOD)
    for offset, chunk in _chunks(values):
        if start is not None:
            first, before = divmod(start + offset, _PERIOD)
            rows = torch.nn.functional.pad(chunk, (before, -(before + len(chunk)) % _PERIOD)).view(-1, _PERIOD)
            folded += signs.unfold(0, _PERIOD, 1).index_select(0, shifts[first : first + len(rows)]).mul_(rows).sum(0)
        elif isinstance(place, list):
            flat = flat_indices(place, shape, offset, len(chunk))
            folded.index_add_(0, flat % _PERIOD, chunk * signs[shifts[flat // _PERIOD] + flat % _PERIOD])
        squares, sizes = chunk @ chunk, chunk.abs()
        result[SQUARES] += squares
        result[PEAK] = torch.maximum(result[PEAK], sizes.max())
        if faint:
            result[FAINT] += ((sizes > 0) & (sizes < faint * (squares / len(chunk)).sqrt())).sum()
    result[HEAD:].index_add_(0, buckets % width, folded)
    return result
