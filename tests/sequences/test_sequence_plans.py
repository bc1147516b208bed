"""The plan and the budget of `Sequences`, as pure functions."""

import itertools
import random

import pytest
from uneven import LENGTHS

from truestep._batch import grouping
from truestep._batch.sequence_cutter import costs_of
from truestep._batch.sizer import Budget


def widths_of(lengths):
    widest = max(lengths)
    return [min(-(-length // 8) * 8, widest) for length in lengths]


def tokens(groups, widths):
    return [len(group) * max(widths[row] for row in group) for group in groups]


def cases(count=300):
    draw = random.Random(0)
    for _ in range(count):
        longest = draw.choice([3, 40, 3000])
        yield [draw.randint(1, longest) for _ in range(draw.randint(0, 40))], draw.choice([0, 1, 50, 2048]), draw


def test_each_row_is_in_one_group_and_the_budget_holds():
    for widths, budget, draw in cases():
        groups = grouping.by_width(widths, budget, draw.choice([1, 64, 640]))
        assert sorted(itertools.chain(*groups)) == list(range(len(widths)))
        sizes = zip(groups, tokens(groups, widths), strict=True)
        assert all(len(group) == 1 or not budget or size <= budget for group, size in sizes)
        packs = grouping.into_packs(widths, budget)
        assert sorted(itertools.chain(*packs)) == list(range(len(widths)))
        assert all(
            pack and (len(pack) == 1 or not budget or sum(widths[row] for row in pack) <= budget) for pack in packs
        )


def test_no_other_plan_costs_less():
    draw = random.Random(1)
    for _ in range(200):
        widths = sorted((8 * draw.randint(1, 12) for _ in range(draw.randint(1, 8))), reverse=True)
        budget, overhead = draw.choice([0, 100, 250]), draw.choice([8, 64])

        def cost(groups, widths=widths, budget=budget, overhead=overhead):
            sizes = tokens(groups, widths)
            fits = all(
                len(group) == 1 or not budget or size <= budget for group, size in zip(groups, sizes, strict=True)
            )
            return sum(sizes) + overhead * len(groups) if fits else float("inf")

        inner = range(1, len(widths))
        cuts = (each for count in range(len(widths)) for each in itertools.combinations(inner, count))
        plans = ([range(*ends) for ends in itertools.pairwise([0, *each, len(widths)])] for each in cuts)
        assert cost(grouping.by_width(widths, budget, overhead)) == min(map(cost, plans))


def test_packed_rows_part_only_between_sequences():
    for lengths, budget, _ in cases():
        ends = [0, *itertools.accumulate(lengths)]
        ranges = grouping.between(ends, budget or 7)
        assert [0, *(stop for _, stop in ranges)] == [*(start for start, _ in ranges), ends[-1]]
        assert all(stop - start <= (budget or 7) or ends.index(stop) == ends.index(start) + 1 for start, stop in ranges)


def test_a_finer_plan_has_the_same_rows_in_the_same_order():
    def halves(group):
        return [group[: len(group) // 2], group[len(group) // 2 :]] if len(group) > 1 else [group]

    for sizes, _, draw in cases():
        ends = [0, *itertools.accumulate(size % 5 + 1 for size in sizes)]
        groups, count = [list(range(*each)) for each in itertools.pairwise(ends)], draw.randint(0, 90)
        finer = grouping.finer(groups, count, len, halves)
        assert list(itertools.chain(*finer)) == list(range(ends[-1]))
        assert len(finer) == max(min(count, ends[-1]), len(groups))


@pytest.mark.parametrize("name", LENGTHS)
def test_little_is_wasted_on_real_lengths(name):
    for on_cpu, gathers in itertools.product([True, False], repeat=2):
        overhead = costs_of(on_cpu=on_cpu, gathers_weights=gathers, skips_other_sequences=False).overhead
        for start in range(0, 1536, 64):
            widths = widths_of(lengths := LENGTHS[name][start : start + 64])
            assert sum(tokens(grouping.by_width(widths, 2048, overhead), widths)) <= 1.35 * sum(lengths)


def retries_of_step(budget, lengths, fits):
    widths = widths_of(lengths)
    for retries in itertools.count():
        groups = grouping.by_width(widths, budget.size, 64)
        shapes = sorted(((len(g), widths[g[0]]) for g in groups), key=lambda s: -s[0] * s[1] * (512 + s[1]))
        failing = [rows * width for rows, width in shapes if rows > 1 and not fits(rows, width)]
        if not failing:
            budget.succeeded(max(tokens(groups, widths)))
            return retries
        budget.failed(failing[0], again=retries > 0)


@pytest.mark.parametrize("linear", [10**9, 512, 64], ids=["linear", "both", "mostly square"])
@pytest.mark.parametrize("name", LENGTHS)
def test_the_budget_settles(name, linear):
    for limit in (500, 700, 1000, 1500):
        draw, budget = random.Random(limit), Budget()

        def fits(rows, width, limit=limit):
            return rows * width * (linear + width) <= limit * (linear + 128)

        retries = [retries_of_step(budget, draw.sample(LENGTHS[name], 64), fits) for _ in range(240)]
        assert max(sum(retries[at : at + 60]) for at in range(20, 180)) <= 2
        assert not budget.size or budget.size > limit / (2 if linear > 512 else 5)


def test_the_budget_comes_back_after_a_spike():
    draw, budget = random.Random(0), Budget()
    for limit in [100, *[1000] * 130]:
        retries_of_step(budget, draw.sample(LENGTHS["gsm8k"], 64), lambda rows, width, most=limit: rows * width <= most)
    assert 600 < budget.size <= 1100
