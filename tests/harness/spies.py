"""Counting what a call sends."""

import contextlib
from collections import Counter

import torch


@contextlib.contextmanager
def collectives():
    """Counts c10d operations by name, and under "control" the all-reduces on truestep's own CPU channel."""
    from truestep._comm.control import Control

    counts, all_reduce = Counter(), Control._all_reduce

    def counted(*args):
        counts["control"] += 1
        return all_reduce(*args)

    Control._all_reduce = counted
    try:
        with torch.autograd.profiler.profile() as profile:
            yield counts
    finally:
        Control._all_reduce = all_reduce
    # The raw events, since building torch's tree of them takes longer than the step.
    names = (event.name() for event in profile.kineto_results.events())
    counts.update(name.removeprefix("c10d::") for name in names if name.startswith("c10d::"))
