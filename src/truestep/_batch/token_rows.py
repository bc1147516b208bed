"""Padded or packed batches as rows of tokens: where each row's tokens lie, and taking some of them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from truestep._batch import forms, tree
from truestep._batch.sequences import Sequences
from truestep._torch.dynamo import expect_any_size

IGNORED = -100
POSITIONS = "position_ids"
_LABELS, _LOSS_MASKS = ("labels", "shift_labels"), ("loss_mask", "completion_mask", "assistant_masks")
_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", POSITIONS, "token_type_ids", "mm_token_type_ids", "seq_idx")
USUAL = (*_INPUTS, *_LABELS, *_LOSS_MASKS, "global_attention_mask", "special_tokens_mask", "offset_mapping")
# What FlashAttention is told of a packed row.
_ENDS, _LONGEST = ("cu_seq_lens_q", "cu_seq_lens_k"), ("max_length_q", "max_length_k")
OF_A_PACK = (*_ENDS, *_LONGEST)


class Piece(NamedTuple):
    """Some columns of some rows. Unless they are to be packed, they are equally many in each."""

    rows: list[int]
    starts: list[int]
    lengths: list[int]
    packed: bool = False

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def width(self) -> int:
        return self.tokens if self.packed else self.lengths[0]


class Row(NamedTuple):
    # The index of its batch, and that batch's width.
    batch: int
    width: int
    # The columns that cannot be left out.
    start: int
    stop: int
    # Its numbers of real tokens, of labels that count, and of those after the first column.
    real: int
    labels: int
    later_labels: int
    # Whether it can do without a mask, as it must in a pack.
    is_solid: bool
    # Whether a label lies on its padding, or is predicted from there.
    reads_padding: bool


def ranges(starts: Sequence[int], lengths: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """For each number in these ranges, which range it is in, and the number."""
    sizes = torch.tensor(lengths, dtype=torch.int64, device="cpu")
    which = torch.repeat_interleave(sizes)
    shifts = torch.tensor(starts, dtype=torch.int64, device="cpu") - (sizes.cumsum(0) - sizes)
    return which, torch.arange(len(which), device="cpu") + shifts[which]


class TokenRows:
    """The rows of one batch, or of a list of them, counted through. Making it reads from the device once for each."""

    def __init__(self, batch: Any, options: Sequences, *, has_decoder: bool = False) -> None:
        given = [] if batch is None else list(batch) if isinstance(batch, list | tuple) else [batch]
        self._mask, self.batches, self.rows = options.mask, list[Any](), list[Row]()
        self.fields: list[tuple[str, ...]] = []
        self.readings: list[tree.Reading] = []
        self.firsts = [0]
        for each in given:
            fields = _fields_along_tokens(each, options, has_decoder)
            by_row = {name: field for name, field in each.items() if self._mask in fields or name not in OF_A_PACK}
            reading = forms.readings(by_row, tried=False)[0]
            if each[fields[0]].numel():
                self.rows += _rows_of(each, fields, options.mask, len(self.batches))
                self.batches.append(each)
                self.fields.append(fields)
                self.readings.append(reading)
                self.firsts.append(len(self.rows))
        self.is_padded = all(options.mask in fields for fields in self.fields)

    def whole(self, rows: Sequence[int]) -> Piece:
        """Rows of one batch, as they were given."""
        return Piece(list(rows), [0] * len(rows), [self.rows[row].width for row in rows])

    def as_given(self) -> list[Piece]:
        return [self.whole(range(first, stop)) for first, stop in itertools.pairwise(self.firsts)]

    def lacks_labels(self, row: int, start: int, stop: int) -> bool:
        """Whether the batch says which tokens count, and none in these columns does."""
        index = self.rows[row].batch
        batch, place = self.batches[index], (row - self.firsts[index], slice(start, stop))
        scored = (name for name in self.fields[index] if name in (*_LABELS, *_LOSS_MASKS))
        return any((batch[name][place] == (IGNORED if name in _LABELS else 0)).all() for name in scored)

    def take(self, piece: Piece) -> Any:
        indices = {self.rows[row].batch for row in piece.rows}
        index, first = min(indices), self.firsts[min(indices)]
        batch, fields, width = self.batches[index], self.fields[index], self.rows[first].width
        if piece == self.whole(range(first, self.firsts[index + 1])) and len(indices) == 1:
            return tree.take_rows(batch)
        if len(indices) > 1 or piece.lengths[0] > width:
            batch, first = self.joined, 0
        rows, apart = [row - first for row in piece.rows], (*fields, *(() if self._mask in fields else OF_A_PACK))
        emptied = _updated(batch, dict.fromkeys(name for name in apart if name in batch))
        microbatch = tree.pick_rows(emptied, rows, self.readings[index])
        which, columns = ranges(piece.starts, piece.lengths)
        places = torch.tensor(rows, device="cpu")[which], columns
        for name in fields:
            field = batch[name][places].unflatten(0, (-1, piece.width))
            microbatch[name] = expect_any_size(field, dims=(0, 1))
        if piece.packed:
            self._mark_sequences(microbatch, columns - torch.tensor(piece.starts, device="cpu")[which], fields)
        elif self._mask not in fields:
            microbatch.update(_of_a_part(batch, microbatch, piece))
        return microbatch

    def _mark_sequences(self, microbatch: Any, positions: torch.Tensor, fields: Sequence[str]) -> None:
        positions = positions[None].to(microbatch.pop(self._mask).device)
        if POSITIONS not in fields:
            microbatch[POSITIONS] = expect_any_size(positions, dims=(1,))
        if "labels" in fields:  # The model shifts them, and would have a row's last token predict the next row's first.
            microbatch["labels"][positions == 0] = IGNORED

    @functools.cached_property
    def joined(self) -> Any:
        """All rows as one batch, padded on the right. None if the batches differ in more than their rows and widths."""
        first, *others = self.batches
        if len({(frozenset(each), fields) for each, fields in zip(self.batches, self.fields, strict=True)}) > 1:
            return None
        joined = {name: self._join(name) for name in first if others}
        if any(field is NotImplemented for field in joined.values()):
            return None
        # A BatchEncoding's notes are of its own rows only.
        return type(first)(joined) if others and hasattr(type(first), "encodings") else _updated(first, joined)

    def _join(self, name: str) -> Any:
        first, *others = fields = [each[name] for each in self.batches]
        if all(isinstance(field, list) for field in fields):
            return list(itertools.chain(*fields))
        if not all(isinstance(field, torch.Tensor) and field.ndim and not field.is_sparse for field in fields):
            is_same = all(isinstance(each, tree.SCALARS) for each in fields) and all(first == each for each in others)
            return first if is_same else NotImplemented
        along = name in self.fields[0]
        if len({(field.shape[1 + along :], field.dtype, field.device) for field in fields}) > 1:
            return NotImplemented
        if not along:
            return torch.cat(fields)
        width, filler = max(field.size(1) for field in fields), self._filler(name)
        gaps = (filler.expand(len(field), width - field.size(1), *field.shape[2:]) for field in fields)
        return torch.cat([torch.cat([field, gap], dim=1) for field, gap in zip(fields, gaps, strict=True)])

    def _filler(self, name: str) -> torch.Tensor:
        """What the collator pads this field with, where that shows."""
        like: torch.Tensor = self.batches[0][name]
        index = next((at for at, row in enumerate(self.rows) if row.real < row.width), None)
        if index is None or name in (*_LABELS, *_LOSS_MASKS):
            return like.new_full((), IGNORED if name in _LABELS else 0)
        batch, row = self.batches[self.rows[index].batch], index - self.firsts[self.rows[index].batch]
        filler: torch.Tensor = batch[name][row][batch[self._mask][row] == 0][-1].detach()
        return filler

    def kin(self, order: Sequence[int]) -> Iterator[list[int]]:
        """For each field with a number or a name for each row, the first two rows in `order` that share one."""
        for field in self.joined.values():
            values = field.tolist() if getattr(field, "ndim", 0) == 1 and not getattr(field, "is_sparse", 0) else field
            if isinstance(values, list | tuple) and len(values) == len(self.rows):
                firsts = dict[object, int]()
                named = (row for row in order if isinstance(values[row], int | float | str))
                pairs = ([firsts.setdefault(values[row], row), row] for row in named)
                yield from itertools.islice((pair for pair in pairs if pair[0] != pair[1]), 1)

    @functools.cached_property
    def can_pack(self) -> bool:
        """Positions that were given must start again at each row."""
        if not all(row.is_solid for row in self.rows) or POSITIONS not in self.fields[0]:
            return all(row.is_solid for row in self.rows) and POSITIONS not in self.batches[0]
        firsts = self.joined[POSITIONS][range(len(self.rows)), [row.start for row in self.rows]]
        return bool((firsts == firsts[0]).all())

    @functools.cached_property
    def ends(self) -> list[list[int]]:
        """For each row, the columns at which it may be cut, with 0 and its width."""
        found = []
        for batch, fields in zip(self.batches, self.fields, strict=True):
            height, width = batch[fields[0]].shape[:2]
            ends = [[0] for _ in range(height)]
            for row, column in () if self._mask in fields else _starts_of_sequences(batch, fields).nonzero().tolist():
                ends[row] += [column] * (column > 0)
            found += [[*each, width] for each in ends]
        return found


def _updated(batch: Any, fields: Mapping[str, Any]) -> Any:
    copy = tree.map_tensors(batch, lambda tensor, _: tensor)
    copy.update(fields)
    return copy


def _fields_along_tokens(batch: Any, options: Sequences, has_decoder: bool) -> tuple[str, ...]:
    """The mask comes first, or in a packed batch the positions."""
    if not isinstance(batch, Mapping):
        raise TypeError(f"Sequences takes a dict of fields, or a list of such batches, not a {type(batch).__name__}.")
    lead = options.mask if batch.get(options.mask) is not None else POSITIONS
    if (marks := batch.get(lead)) is None:
        raise ValueError(
            f"The batch has no '{options.mask}', and no '{POSITIONS}' as a packed one has. Its fields are "
            f"{list(batch)}. Name the one that marks real tokens: Sequences(mask=...)."
        )
    if not isinstance(marks, torch.Tensor) or marks.ndim != 2:
        found = f"has shape {list(marks.shape)}" if isinstance(marks, torch.Tensor) else f"is a {type(marks).__name__}"
        raise ValueError(
            f"Sequences needs a tensor of [rows, tokens] in '{lead}', which {found}. Pass that, and build any other "
            "mask from it in loss_fn. Or leave out split=Sequences()."
        )

    def fits(name: str) -> bool:
        return isinstance(batch.get(name), torch.Tensor) and batch[name].shape[:2] == marks.shape

    if options.fields is None:
        has_decoder |= any(str(name).startswith("decoder_") for name in batch)
        names = [name for name in USUAL if fits(name) and not (has_decoder and name in _LABELS)]
    elif wrong := [name for name in options.fields if name != options.mask and not fits(name)]:
        raise ValueError(
            f"fields= names '{wrong[0]}', but the batch has no such tensor whose shape starts with "
            f"{list(marks.shape)}, as that of '{lead}' does. Its fields are {list(batch)}."
        )
    else:
        names = [name for name in options.fields if fits(name)]
    return tuple(dict.fromkeys([lead, *names]))


def _rows_of(batch: Mapping[str, Any], fields: Sequence[str], mask: str, index: int) -> list[Row]:
    marks = batch[fields[0]]
    width, real = marks.size(1), marks != 0 if mask in fields else torch.ones_like(marks, dtype=torch.bool)
    counted, needed = torch.zeros_like(real), real.clone()
    for name in (scored := [name for name in fields if name in (*_LABELS, *_LOSS_MASKS)]):
        own = (batch[name] != (IGNORED if name in _LABELS else 0)).unsqueeze(-1).flatten(2).any(2).to(real.device)
        counted |= own
        needed[:, :-1] |= own[:, 1:] & (name != "shift_labels")  # A label may be predicted from the column before it.
    # Without labels there is no telling whether a row without tokens counts, and what it gives goes by its width.
    needed |= counted if scored else ~real.any(1, keepdim=True)
    columns = torch.arange(width, device=real.device)
    stops = torch.where(needed, columns + 1, 1).amax(1)
    # Leading padding shifts the positions, unless they are given.
    starts = torch.where(needed, columns, stops[:, None] - 1).amin(1) * (POSITIONS in fields)
    inside = (columns >= starts[:, None]) & (columns < stops[:, None])
    solid = ((marks == 1) | ~inside).all(1)
    if POSITIONS in fields:
        positions = batch[POSITIONS].to(real.device)
        solid &= positions.ndim == 2 and ((positions.diff() == 1) | ~(inside[:, 1:] & inside[:, :-1])).all(1)
    counts = real.sum(1), counted.sum(1), counted[:, 1:].sum(1)
    facts = torch.stack([starts, stops, *counts, solid, (needed & ~real).any(1)], dim=1)
    return [Row(index, width, *row) for row in facts.tolist()]


def _starts_of_sequences(batch: Mapping[str, Any], fields: Sequence[str]) -> torch.Tensor:
    """Not where a label counts, as the token before it predicts that one."""
    positions = batch[POSITIONS]
    starts: torch.Tensor = positions == positions.amin(1, keepdim=True)
    if "labels" in fields:
        starts &= (batch["labels"] == IGNORED).unsqueeze(-1).flatten(2).all(2).to(starts.device)
    for name in (name for name in _ENDS if batch.get(name) is not None):
        columns = torch.arange(starts.size(1), device=starts.device)
        starts &= torch.isin(columns, torch.as_tensor(batch[name], device=starts.device))
    return starts


def _of_a_part(batch: Mapping[str, Any], part: Mapping[str, Any], piece: Piece) -> dict[str, Any]:
    """The fields that describe a packed row's sequences, for some of them."""
    found, start = {name: batch[name] for name in OF_A_PACK if name in batch}, piece.starts[0]
    for name, longest in zip(_ENDS, _LONGEST, strict=True):
        if found.get(name) is not None:
            if len(batch[POSITIONS]) > 1:
                raise ValueError(f"A batch with '{name}' must be one packed row, and this one has several.")
            ends = torch.as_tensor(found[name])
            found[name] = ends = ends[(ends >= start) & (ends <= start + piece.width)] - start
            if longest in found:
                found[longest] = int(ends.diff().max())
    if isinstance(numbers := part.get("seq_idx"), torch.Tensor):
        found["seq_idx"] = numbers - numbers[:, :1]
    return found
