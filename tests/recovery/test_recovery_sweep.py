"""A seeded sample of the sweep."""

import random

import pytest
from recovery_sweep import SWEPT, cases, run_cases

from harness.ranks import run


def sample(world, each):
    generator = random.Random(world)
    return {key: generator.sample(cases(*key), each) for key in SWEPT if key[0] == world}


SAMPLE = sample(2, each=2) | sample(4, each=1)


@pytest.mark.parametrize("key", SAMPLE, ids=str)
def test_a_sample_of_every_layout_recovers(key):
    assert len(run(key[0], run_cases, key, SAMPLE[key], steps=2, reuse=True)[0]) == 2 * len(SAMPLE[key])


def test_the_whole_sweep_has_2000_runs():
    assert 4 * sum(len(cases(*key)) for key in SWEPT) >= 2000
