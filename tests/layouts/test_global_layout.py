"""The global layout on random grids of ranks, against what the grid itself says."""

import itertools
import math
from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep import LayoutError
from truestep._comm.checksums import zero_sum_weight
from truestep._engines.base import Reduction
from truestep._layout.global_layout import Cut, Description, ParamRecord, RankRecord, global_layout_of
from truestep._layout.sync import _plan

quick = settings(derandomize=True, deadline=None, database=None, max_examples=60)
STAGE, DATA, OTHER = range(3)


@st.composite
def jobs(draw):
    """Each rank's point on a grid of stages × data × other, and weights as (the axes that cut it, whether tied)."""
    shape = [draw(st.integers(1, 3)) for _ in range(3)]
    points = draw(st.permutations(list(itertools.product(*map(range, shape)))))
    axes = st.sampled_from([(), (DATA,), (OTHER,), (DATA, OTHER)])
    return shape, points, draw(st.lists(st.tuples(axes, st.booleans()), min_size=1, max_size=3))


def told(shape, points, weights):
    def lowest(point, free):
        return min(r for r, other in enumerate(points) if all(other[a] == point[a] for a in range(3) if a != free))

    def piece(point, axes):
        return sum(point[axis] * math.prod(shape[later] for later in axes[i + 1 :]) for i, axis in enumerate(axes))

    cuts = [Cut(n := math.prod(shape[axis] for axis in axes), n, n) for axes, _ in weights]
    descriptions = {
        str(stage): Description(
            [
                ParamRecord(stage, f"w{i}", i if tied else None, [2], "float32", i)
                for i, (_, tied) in enumerate(weights)
            ],
            cuts,
        )
        for stage in range(shape[STAGE])
    }
    rank_records = {
        rank: RankRecord(
            description=str(point[STAGE]),
            pieces=[piece(point, axes) for axes, _ in weights],
            stage=point[STAGE],
            stages=shape[STAGE],
            line=lowest(point, STAGE),
            data=lowest(point, DATA),
            data_size=shape[DATA],
        )
        for rank, point in enumerate(points)
    }
    return rank_records, descriptions


@quick
@given(jobs())
def test_every_piece_is_counted_once(job):
    shape, points, weights = job
    rank_records, descriptions = told(*job)
    censuses = [global_layout_of(rank, rank_records, descriptions) for rank in rank_records]
    holders = defaultdict(list)
    for rank, point in enumerate(points):
        for index, (axes, tied) in enumerate(weights):
            holders[index, None if tied else point[STAGE], tuple(point[axis] for axis in axes)].append(rank)
    copied, wholes = Counter(), Counter()
    for (index, *_), ranks in holders.items():
        placements = [censuses[rank].placements[index] for rank in ranks]
        assert {placement.holders for placement in placements} == {tuple(ranks)}
        assert sum(zero_sum_weight(placement.position, len(ranks)) for placement in placements) == 0
        assert len({(placement.weight, placement.copied, placement.whole) for placement in placements}) == 1
        assert (placements[0].copied is None) == (len(ranks) == 1)
        copied[placements[0].copied] += len(ranks) > 1
        wholes[placements[0].whole] += 1
    assert +copied == Counter(range(len(censuses[0].copied_weights)))
    assert wholes == Counter(range(censuses[0].wholes))
    assert len(set(censuses[0].names)) == sum(1 if tied else shape[STAGE] for _, tied in weights)
    for global_layout, (stage, _, other) in zip(censuses, points, strict=True):
        assert global_layout.data == tuple(r for r, point in enumerate(points) if point[::2] == (stage, other))
        assert (global_layout.names, global_layout.reporting_ranks) == (censuses[0].names, censuses[0].reporting_ranks)
        assert global_layout.data_copies == shape[OTHER]


@quick
@given(jobs().filter(lambda job: job[0][DATA] * job[0][OTHER] > 1), st.sampled_from(["shape", "dtype", "name"]))
def test_one_rank_that_differs_gives_every_rank_the_same_error(job, what):
    shape, points, weights = job
    rank_records, descriptions = told(shape, points, [((), False), *weights])
    (first, *records), cuts = descriptions[rank_records[0].description]
    descriptions["odd"] = Description([first._replace(**{what: [3] if what == "shape" else "other"}), *records], cuts)
    rank_records[0] = rank_records[0]._replace(description="odd")
    messages = set()
    for rank in rank_records:
        with pytest.raises(LayoutError, match="stages=group") as caught:
            global_layout_of(rank, rank_records, descriptions)
        messages.add(str(caught.value))
    assert len(messages) == 1


AXES = st.sets(st.integers(0, 3))


@settings(quick, max_examples=400)
@given(AXES, AXES, AXES, AXES)
def test_the_sums_and_the_factor_give_each_contribution_once(data, cut, wrapped, partial):
    """On a 2 × 2 × 2 × 2 grid. Gradients differ along data and partial axes; pieces have had their own sum."""
    cut, grid = cut & data, list(itertools.product(range(2), repeat=4))
    wrapped, partial = wrapped - cut, partial - cut
    differing = (data | partial) - cut

    def along(axes, point=grid[0]):
        return tuple(r for r, other in enumerate(grid) if all(other[a] == point[a] for a in range(4) if a not in axes))

    def summed(values, axes):
        return [sum(values[rank] for rank in along(axes, point)) for point in grid]

    own = [3.0 ** sum(point[axis] << axis for axis in differing) for point in grid]
    done = Reduction(along(wrapped), 2 ** len(wrapped)) if wrapped else Reduction()
    factor, over_data, over_partial = _plan(
        done, along(data), along(data - cut), along(partial) if partial else (), "sum"
    )
    values = [value / done.divisor for value in summed(own, wrapped)]
    values = summed(values, data - cut if over_data else set())
    values = summed(values, partial if over_partial else set())
    assert [value * factor for value in values] == pytest.approx(summed(own, differing), rel=1e-12)
