"""Counting what a call sends."""

import contextlib
from collections import Counter

import torch


@contextlib.contextmanager
def collectives():
    """Counts c10d operations by name, and under "control" the all-reduces on truestep's own CPU channel."""
    from truestep._engines.control import Control

    counts, all_reduce = Counter(), Control._all_reduce

    def counted(*args):
        counts["control"] += 1
        return all_reduce(*args)

    Control._all_reduce = counted
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            yield counts
    finally:
        Control._all_reduce = all_reduce
    counts.update(event.name.removeprefix("c10d::") for event in profile.events() if event.name.startswith("c10d::"))
