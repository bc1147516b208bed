"""The images, videos and sounds of a Transformers batch, which its processor joins over all rows, as fields by row.

`Media.by_row` makes each such field a list with an item for each row, under a marked name, so that the batch can be cut
like any other. `collated` gives some of those rows the processor's form again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from truestep._batch import tree

_MARK = " of each row"
# Rotary positions of several axes have their rows second.
_POSITIONS = "position_ids"


class _Kind(NamedTuple):
    """The names that go with one kind of item. Never a pattern: `image_id` may be a field of the user's, by row."""

    # In a model's configuration, of the token that stands for a part of an item.
    tokens: tuple[str, ...]
    # Each item's time, height and width in patches. The pixels then have a row for each patch.
    grid: str
    # Each item's size in pixels, and each row's number of items.
    sizes: str
    counts: tuple[str, ...]
    pixels: tuple[str, ...]
    others: tuple[str, ...]


_IMAGES = _Kind(
    ("image_token_id", "image_token_index"),
    "image_grid_thw",
    "image_sizes",
    ("batch_num_images", "images_per_sample"),
    ("pixel_values", "pixel_values_images", "high_res_pixel_values"),
    ("pixel_attention_mask", "pixel_mask", "spatial_shapes", "image_merge_sizes", "image_position_ids"),
)
_VIDEOS = _Kind(
    ("video_token_id", "video_token_index"),
    "video_grid_thw",
    "image_sizes_videos",
    (),
    ("pixel_values_videos",),
    ("second_per_grid_ts", "video_second_per_grid", "video_merge_sizes", "video_position_ids", "num_frames_per_video"),
)
_SOUNDS = _Kind(
    ("audio_token_id", "audio_token_index"),
    "",
    "",
    (),
    ("input_features",),
    ("feature_attention_mask", "input_features_mask", "audio_feature_lengths"),
)
_KINDS = (_IMAGES, _VIDEOS, _SOUNDS)


class Media:
    """For one model, whose configuration tells which tokens stand for each kind of item."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        configs = {id(config): config for layer in layers if (config := vars(layer).get("config")) is not None}
        names = [name for kind in _KINDS for name in kind.tokens]
        self._configs = [config for config in configs.values() if any(hasattr(config, name) for name in names)]

    def by_row(self, batch: Any) -> Any:
        """Where there is no telling which row an item belongs to, the fields stay as they are."""
        found = [self._fields_by_row(each) for each in _mappings(batch)] if self._configs else []
        if not any(found):
            return batch
        batch = tree.take_rows(batch)
        for inputs, fields in zip(list(_mappings(batch)), found, strict=True):
            for name, rows in fields.items():
                del inputs[name]
                inputs[name + _MARK] = rows
        return batch

    def collated(self, microbatch: Any) -> Any:
        """Like a processor, it leaves out the fields of a kind of item that these rows have none of."""
        if not self._configs or not any(map(marked, _mappings(microbatch))):
            return microbatch
        microbatch = tree.take_rows(microbatch)
        for inputs in list(_mappings(microbatch)):
            for key in marked(inputs):
                name, rows = key.removesuffix(_MARK), inputs.pop(key)
                if name == _POSITIONS:
                    inputs[name] = torch.stack(rows, dim=1)
                elif (rows := [row for row in rows if len(row)]) and not self._is_blank(name, rows[0], inputs):
                    inputs[name] = _joined(rows)
        return microbatch

    def _is_blank(self, name: str, part: Any, inputs: Mapping[str, Any]) -> bool:
        """Idefics fails on images that are all padding. Mllama attends to them, and has a sixth dimension."""
        may_be_padding = name == _IMAGES.pixels[0] and getattr(part, "ndim", 0) == 5
        return may_be_padding and not (inputs["input_ids"] == self._token_of(_IMAGES)).any()

    def _fields_by_row(self, inputs: Mapping[str, Any]) -> dict[str, list[Any]]:
        ids, fields = inputs.get("input_ids"), dict[str, list[Any]]()
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or not ids.numel():
            return {}
        for kind in _KINDS:
            if any(inputs.get(name) is not None for name in kind.pixels):
                token = self._token_of(kind)
                if token is None or (own := _items_by_row(inputs, kind, ids == token)) is None:
                    return {}
                fields |= own
        positions = inputs.get(_POSITIONS)
        if isinstance(positions, torch.Tensor) and positions.shape[1:] == ids.shape:
            fields[_POSITIONS] = list(positions.unbind(1))
        return fields

    def _token_of(self, kind: _Kind) -> int | None:
        tokens = (getattr(config, name, None) for config in self._configs for name in kind.tokens)
        return next((token for token in tokens if isinstance(token, int)), None)


def _mappings(node: Any, path: str = "batch") -> Iterator[Any]:
    if isinstance(node, Mapping):
        yield node
    for child_path, child in tree.children(node, path).items():
        yield from _mappings(child, child_path)


def marked(inputs: Mapping[Any, Any]) -> list[str]:
    """The names of the fields that `by_row` has made."""
    return [name for name in inputs if isinstance(name, str) and name.endswith(_MARK)]


def _joined(parts: list[Any]) -> Any:
    first = parts[0]
    if not isinstance(first, torch.Tensor):
        return list(itertools.chain(*parts))
    ends = itertools.accumulate((part.nbytes for part in parts), initial=first.data_ptr())
    storage = first.untyped_storage().data_ptr()
    are_adjacent = all(
        (part.data_ptr(), part.untyped_storage().data_ptr()) == (start, storage) and part.is_contiguous()
        for part, start in zip(parts, ends, strict=False)
    )
    if are_adjacent and not first.requires_grad:  # As after a plain cut, which so copies no pixels.
        shape = (sum(map(len, parts)), *first.shape[1:])
        return first.as_strided((math.prod(shape),), (1,)).view(shape)
    return torch.cat(parts)


def _items_by_row(inputs: Mapping[str, Any], kind: _Kind, marks: torch.Tensor) -> dict[str, list[Any]] | None:
    """None if there is no telling which row an item belongs to. `marks` are the kind's tokens."""
    names = (*kind.pixels, kind.grid, kind.sizes, *kind.others)
    fields = {name: inputs[name] for name in names if inputs.get(name) is not None}
    if not all(isinstance(field, torch.Tensor | list) and tree.has_rows(field) for field in fields.values()):
        return None
    pixels, grid = next(iter(fields.values())), _volumes(fields.get(kind.grid))
    items, sizes = len(grid or pixels), _volumes(fields.get(kind.sizes))
    # Idefics and Mllama pad each row's images to one number.
    is_padded = kind is _IMAGES and not grid and not sizes and items == len(marks) and getattr(pixels, "ndim", 0) > 4
    given = [_numbers(inputs.get(name)) for name in kind.counts]
    if not (counts := [1] * items if is_padded else _counts(marks, items, grid, sizes, given)):
        return None
    item_ends = [0, *itertools.accumulate(counts)]
    patches = [0, *itertools.accumulate(grid)]
    found = {}
    for name, field in fields.items():
        by_patch = bool(grid) and name in kind.pixels and len(field) == patches[-1]
        if not by_patch and len(field) != items:
            return None
        ends = [patches[end] for end in item_ends] if by_patch else item_ends
        found[name] = [field[start:stop] for start, stop in itertools.pairwise(ends)]
    return found


def _counts(marks: torch.Tensor, items: int, grid: list[int], sizes: list[int], given: list[list[int]]) -> list[int]:
    """Each row's number of items. A wrong guess is no silent one: a model checks its features against its tokens."""
    starts = marks & ~torch.nn.functional.pad(marks[:, :-1], (1, 0))
    tokens, runs = torch.stack([marks.sum(1), starts.sum(1)]).tolist()
    if grid:
        guesses = [_in_proportion(tokens, grid)]
    else:
        alike = _in_proportion(tokens, [1] * items)
        # Images of several sizes may be tiled, so that their tokens are in proportion to nothing.
        likely = [runs, _in_proportion(tokens, sizes), alike] if sizes else [runs, alike]
        guesses = [[min(count, 1) for count in tokens], *given, *likely]
    having = list(map(bool, tokens))
    return next((each for each in guesses if sum(each) == items and list(map(bool, each)) == having), [])


def _in_proportion(tokens: Sequence[int], weights: Sequence[int]) -> list[int]:
    """How many items each row has, if an item has tokens in proportion to its weight. Empty if that cannot be."""
    all_tokens, total = sum(tokens), sum(weights)
    items_up_to = {end * all_tokens: count for count, end in enumerate(itertools.accumulate(weights, initial=0))}
    ends = [items_up_to.get(end * total, -1) for end in itertools.accumulate(tokens, initial=0)]
    return [] if -1 in ends else [stop - start for start, stop in itertools.pairwise(ends)]


def _numbers(field: Any) -> list[Any]:
    return list(field.tolist() if hasattr(field, "tolist") else field) if tree.has_rows(field) else []


def _volumes(shapes: Any) -> list[int]:
    return [math.prod(map(int, _numbers(shape))) for shape in _numbers(shapes)]
