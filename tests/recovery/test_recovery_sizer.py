"""The search for a size, simulated against limits that are steady, spike, or vary."""

import dataclasses
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep._batch.sizer import Ladder, Sizer

seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None, suppress_health_check=["too_slow"])


@st.composite
def rows_and_limit(draw):
    rows = draw(st.integers(1, 4096))
    return rows, draw(st.integers(1, rows))


def step(sizer, rows, limit, allowed=int, strain=math.inf):
    """The size that the step was taken at, and its wasted attempts."""
    ladder, wasted = Ladder(rows, allowed), 0
    while (tried := ladder.at_most(sizer.size or rows)) > limit:
        assert sizer.failed(tried)
        assert sizer.size < tried
        wasted += 1
    sizer.succeeded(tried, ladder, memory_tight=tried > strain)
    return tried, wasted


def best(rows, limit):
    return math.ceil(rows / math.ceil(rows / limit))


@seeded
@given(rows_and_limit())
def test_it_searches_down_in_log_attempts_and_settles_on_the_largest_even_split(case):
    rows, limit = case
    sizer = Sizer()
    sizes, wasted = zip(*(step(sizer, rows, limit) for _ in range(60)), strict=True)
    assert wasted[0] <= math.ceil(math.log2(rows / limit)) + 1
    assert sum(wasted) <= 2 * math.log2(rows) + 1
    assert sizes[-1] == best(rows, limit)


@pytest.mark.parametrize(("rows", "limit"), [(2, 1), (16, 7), (64, 23), (1000, 333), (4096, 100)])
def test_a_steady_limit_wastes_under_one_attempt_in_a_hundred(rows, limit):
    sizer = Sizer()
    assert sum(step(sizer, rows, limit)[1] for _ in range(4000)) < 40


@seeded
@given(rows_and_limit(), st.integers(1, 4096), st.sampled_from([1, 5, 95, 130, 255, 300]))
def test_it_grows_back_within_200_steps_of_a_spike(case, spike, duration):
    (rows, limit), sizer = case, Sizer()
    for now in [limit] * 60 + [min(spike, limit)] * duration:
        step(sizer, rows, now)
    assert best(rows, limit) in [step(sizer, rows, limit)[0] for _ in range(200)]


def test_batches_that_vary_in_rows_and_length_waste_little():
    sizer, generator = Sizer(), random.Random(0)
    steps = [step(sizer, generator.randint(48, 64), generator.randint(12, 24)) for _ in range(4000)]
    sizes, wasted = zip(*steps, strict=True)
    assert sum(wasted) < 0.05 * len(steps)
    assert sum(sizes) / len(steps) > 0.8 * 12


def test_a_short_batch_leaves_the_size_alone():
    sizer = Sizer()
    for rows in [64] * 30 + [3]:
        step(sizer, rows, 23)
    assert step(sizer, 64, 23) == (22, 0)


def test_a_short_first_batch_is_not_taken_for_the_limit():
    sizer = Sizer()
    step(sizer, 1, 40)
    assert step(sizer, 64, 40) == (32, 1)


def test_only_counts_that_the_layout_allows_are_tried():
    sizer = Sizer()
    assert [step(sizer, 48, 11, lambda count: count + -count % 4)[0] for _ in range(30)][-1] == 6


def test_repeated_allocator_retries_shrink_the_next_step_and_redo_none():
    sizer = Sizer()
    assert [step(sizer, 12, 12, strain=4) for _ in range(6)] == [(12, 0), (12, 0), (6, 0), (6, 0), (4, 0), (4, 0)]
    once = Sizer()
    assert [step(once, 12, 12, strain=strain)[0] for strain in (4, 12, 4, 12)] == [12] * 4


def test_one_row_is_the_end():
    assert not Sizer().failed(1)


def test_a_saved_search_goes_on_alike():
    sizer = Sizer()
    for _ in range(100):
        resumed = Sizer(**dataclasses.asdict(sizer))
        assert (step(sizer, 100, 37), sizer) == (step(resumed, 100, 37), resumed)
