"""Cutting a batch into microbatches."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep import Cat, Step, Sum
from truestep._batch.cutter import even_bounds

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Rollout:
    tokens: torch.Tensor
    rewards: list
    temperature: float


def microbatches(batch, size=2, **options):
    seen = []
    Step(torch.nn.Linear(1, 1), microbatch=size, **options).evaluate(lambda part: seen.append(part) or {}, batch)
    return seen


@settings(derandomize=True, deadline=None, database=None)
@given(rows=st.integers(0, 200), count=st.integers(1, 50))
def test_even_bounds_cover_each_row_once(rows, count):
    bounds = even_bounds(rows, count)
    sizes = [stop - start for start, stop in bounds]
    assert [row for start, stop in bounds for row in range(start, stop)] == list(range(rows))
    assert len(bounds) == min(rows, count)
    assert not sizes or (sizes == sorted(sizes, reverse=True) and 0 < sizes[-1] >= sizes[0] - 1)


def test_rows_are_split_evenly():
    assert [part.tolist() for part in microbatches(torch.arange(7), 3)] == [[0, 1, 2], [3, 4], [5, 6]]


def test_the_type_decides_what_is_cut():
    rollout = Rollout(torch.arange(3), [0.1, 0.2, 0.3], 0.7)
    fields = {"array": np.arange(3), "texts": ["a", "b", "c"], "name": "abc", "none": None, "one": torch.tensor(9)}
    # The outermost list has three items, as many as there are rows, and is still structure.
    _, (last, pair, last_fields) = microbatches([rollout, Pair(torch.arange(3), 5), fields])
    assert (last.tokens.tolist(), last.rewards, last.temperature) == ([2], [0.3], 0.7)
    assert (pair.left.tolist(), pair.right) == ([2], 5)
    assert last_fields | {"array": last_fields["array"].tolist()} == fields | {"array": [2], "texts": ["c"]}
    assert len(rollout.rewards) == 3


def test_a_batch_encoding_stays_one():
    transformers = pytest.importorskip("transformers")
    last = microbatches(transformers.BatchEncoding({"input_ids": torch.arange(6).view(3, 2), "lengths": [2, 2, 1]}))[-1]
    assert isinstance(last, transformers.BatchEncoding)
    assert (last.input_ids.tolist(), last.lengths) == ([[4, 5]], [1])


def test_sparse_fields_are_cut():
    assert microbatches(torch.eye(3).to_sparse())[-1].to_dense().tolist() == [[0, 0, 1]]


def test_taking_a_field_out_leaves_the_batch_whole():
    batch = {"x": torch.ones(2), "labels": torch.ones(2)}
    assert Step(torch.nn.Linear(1, 1)).evaluate(lambda part: {"n": Sum(part.pop("labels").sum())}, batch) == {"n": 2}
    assert list(batch) == ["x", "labels"]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (
            {"x": torch.ones(3), "extra": {"y": torch.ones(2)}},
            r"batch\['extra'\]\['y'\] has 2 rows but batch\['x'\] has 3",
        ),
        (Rollout(torch.ones(3), [1.0], 0.7), r"batch.rewards has 1 rows"),
        ({"x": torch.ones(3), "ids": {1, 2, 3}}, r"batch\['ids'\] is a set"),
        ({"name": "a"}, "no field with rows"),
    ],
)
def test_a_field_that_cannot_be_cut_is_named(batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        microbatches(batch)


def test_packed_sequences_through_split():
    def split(batch, size):
        pieces, current = [], []
        for sequence in batch["sequences"]:
            if current and sum(map(len, current)) + len(sequence) > size:
                pieces, current = [*pieces, current], []
            current.append(sequence)
        return [{"sequences": piece} for piece in [*pieces, current] if piece]

    def tokens(batch):
        return sum(map(len, batch["sequences"]))

    def fn(part):
        if tokens(part) > 5:
            raise torch.OutOfMemoryError("out of memory")
        return {"seen": Cat(part["sequences"])}

    batch = {"sequences": ["abc", "de", "fghi", "j", "klm"]}
    assert list(map(tokens, microbatches(batch, 5, split=split))) == [5, 5, 3]
    step = Step(torch.nn.Linear(1, 1), split=split, rows=tokens)
    assert step.evaluate(fn, batch) == {"seen": batch["sequences"]}
    assert step.evaluate(fn, {"sequences": []}) == {}
    with pytest.raises(torch.OutOfMemoryError, match="does not fit"):
        step.evaluate(fn, {"sequences": ["too long"]})
