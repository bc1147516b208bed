"""Stand-ins for the ranks that a fake process group lacks. This process is rank 0, and runs truestep's real code.

The others are taken to hold the same model and to agree with rank 0 in every vote and sum. In the set-up each gives
a record of its own, with its own piece. Nothing crosses a wire, so no time here includes a network's.
"""

import contextlib
import functools
import json
import sys
from collections import Counter
from unittest import mock

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: F401 (registers the backend)

from truestep._comm.checksums import zero_sum_weight
from truestep._comm.control import Control
from truestep._comm.turns import Turns
from truestep._layout.copies import Copies
from truestep._layout.global_layout import RankRecord


@contextlib.contextmanager
def fake_world(size, *, sharded):
    """Yields a count of the collectives that truestep makes itself, and of their bytes."""
    sent = Counter()

    class Agreeing:
        """In place of the control channel's tree. The largest of equal values is that value."""

        def __init__(self, *_):
            self.store, self.neighbours, self.successors = dist.HashStore(), {}, []

        def all_reduce(self, tensor, _):
            sent.update(collectives=1, bytes=tensor.nbytes)
            return iter(())

        def is_closed(self, _):
            return False

    def add_up(_, vector, op=dist.ReduceOp.SUM):
        sent.update(collectives=1, bytes=vector.nbytes)
        return vector.mul_(size) if op == dist.ReduceOp.SUM else vector

    def gather_bytes(control, topic, payload, gather=Control.gather_bytes):
        gathered = gather(control, topic, payload)
        if (records := _census_records(payload, size, sharded)) is None:
            return gathered
        sent.update(bytes=sum(map(len, records[1:])))
        return list(records)

    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=size)
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        stack.enter_context(mock.patch("truestep._comm.control.Tree", Agreeing))
        stack.enter_context(mock.patch("truestep._comm.control._require_real_ranks"))
        stack.enter_context(mock.patch.object(Control, "gather_bytes", gather_bytes))
        stack.enter_context(mock.patch.object(Turns, "_ask"))
        stack.enter_context(mock.patch.object(Copies, "add_up", add_up))
        # Over ranks that agree, sums with these weights come to zero.
        for name, module in list(sys.modules.items()):
            if name.startswith("truestep.") and getattr(module, "zero_sum_weight", None) is zero_sum_weight:
                stack.enter_context(mock.patch.object(module, "zero_sum_weight", _no_weight))
        yield sent


def _no_weight(index, size):
    return 0


@functools.cache
def _census_records(payload, size, sharded):
    """Cached, so that only the first set-up of each size pays for writing them."""
    own = json.loads(payload or "null")
    if not isinstance(own, list) or len(own) != len(RankRecord._fields) or not isinstance(own[0], str):
        return None
    place = RankRecord(*own)
    others = (place._replace(line=rank, pieces=[rank if sharded else 0] * len(place.pieces)) for rank in range(size))
    return [json.dumps(other).encode() for other in others]


class Store:
    """A rank's connection to a store in this process, which counts what it carries. Polls are left out."""

    def __init__(self, values, speaks_for):
        self._values, self._speaks_for, self.traffic = values, speaks_for, Counter()

    def clone(self):
        return self

    def check(self, keys):
        return all(key in self._values for key in reversed(keys))

    def multi_get(self, keys):
        values = [self._values[key] for key in keys]
        self._count(keys, values)
        return values

    def multi_set(self, keys, values):
        self._count(keys, values)
        for key, value in zip(keys, values, strict=True):
            stem = key.rpartition("/")[0]
            self._values.update(dict.fromkeys([f"{stem}/{rank}" for rank in self._speaks_for] or [key], value))

    def _count(self, keys, values):
        ranks = len(self._speaks_for) or 1
        self.traffic.update(requests=ranks, bytes=ranks * sum(map(len, [*keys, *values])))
