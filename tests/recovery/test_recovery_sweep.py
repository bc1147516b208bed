"""A seeded sample of the sweep."""

import random

import pytest
from recovery_sweep import SWEPT, cases, run_layouts

from harness.ranks import run


@pytest.mark.parametrize(("world", "each"), [(2, 2), (4, 1)])
def test_a_sample_of_every_layout_recovers(world, each):
    generator = random.Random(world)
    chosen = {key: generator.sample(cases(*key), each) for key in SWEPT if key[0] == world}
    assert len(run(world, run_layouts, chosen, 2)[0]) == 2 * each * len(chosen)


def test_the_whole_sweep_has_2000_runs():
    assert 4 * sum(len(cases(*key)) for key in SWEPT) >= 2000
