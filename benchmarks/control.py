"""The control channel's tree beside one gloo group of all ranks: measured on real processes, and counted at any size.

The processes are forked by the tests' harness and talk on loopback. Where they outnumber the cores, a time is mostly
that of all ranks' work in turn.
"""

import argparse
import contextlib
import math
import os
import signal
import statistics
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from _timing import hardware, laps, ms, print_table

from truestep import Layout, Step, StepError, Sum
from truestep._comm import c10d, tree
from truestep._comm.control import control_of

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness.ranks import run

# Timed together, since one exchange ends at another moment on each rank.
EXCHANGES = 5
# gloo reduces round a ring, and broadcasts down a binary tree.
HOPS = {
    "reduce": lambda members: members,
    "allreduce": lambda members: 2 * (members - 1),
    "broadcast": lambda members: math.ceil(math.log2(members)),
}


def open_sockets():
    folder = Path("/proc/self/fd")
    return sum(os.readlink(entry).startswith("socket:") for entry in list(folder.iterdir()) if entry.is_symlink())


def connected(connect):
    """What `connect` returns, and how many sockets it opens, listening ones too."""
    before, channel = open_sockets(), connect()
    return channel, open_sockets() - before


def exchanges(rounds):
    rank, size, slots = dist.get_rank(), dist.get_world_size(), torch.zeros(51, dtype=torch.int64)
    control, tree_sockets = connected(lambda: control_of(range(size)))
    control.maximum("timing", [])  # No rank connects to the next group before all have counted.
    store = dist.PrefixStore("one group", c10d.world_store())
    group, group_sockets = connected(lambda: dist.ProcessGroupGloo(store, rank, size, timedelta(minutes=5)))
    rivals = {
        "tree": lambda: [control.maximum("timing", [rank]) for _ in range(EXCHANGES)],
        "one group": lambda: [group.allreduce(slots, dist.ReduceOp.MAX).wait() for _ in range(EXCHANGES)],
    }
    times = laps(rivals, rounds, before=lambda _: control.maximum("timing", []))
    return [tree_sockets, group_sockets, *(statistics.median(own) / EXCHANGES for own in times.values())]


def failures():
    """Seconds from the last rank's death until this rank raises with its name. Before that it recovers once."""
    model, last = torch.nn.Linear(1, 1), dist.get_world_size() - 1
    step = Step(model, torch.optim.SGD(model.parameters()), layout=Layout(model, data=dist.group.WORLD))

    def loss_fn(rows):
        if dist.get_rank() == last and len(rows) > 1:
            raise torch.OutOfMemoryError
        return Sum(model(rows).sum())

    def dying(rows):
        if dist.get_rank() == last:
            c10d.world_store().set("died", repr(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)
        return loss_fn(rows)

    report = step(loss_fn, torch.ones(2, 1))
    assert (report.retries, report.applied) == (1, True)
    try:
        step(dying, torch.ones(1, 1))
    except StepError as error:
        if f"Lost rank {last}:" not in str(error):
            raise
    return time.time() - float(c10d.world_store().get("died"))


def on_each_rank(rounds):
    return *exchanges(rounds), failures()


def measured(size, rounds):
    with contextlib.redirect_stdout(None):
        results = run(size, on_each_rank, rounds, timeout=900, backend="gloo", killed=[size - 1])
    tree_sockets, group_sockets, tree_time, group_time, naming = map(max, zip(*results[:-1], strict=True))
    return size, tree_sockets, group_sockets, ms(tree_time), ms(group_time), f"{naming:.2f}"


def counted(size):
    """Plays an exchange through on all ranks' routes: up the levels, and down again."""
    calls = {call for index in range(size) for call in tree.all_reduce_route(index, size)}
    up = sorted((call for call in calls if call[0] != "broadcast"), key=lambda call: call[1].step)
    down = sorted((call for call in calls if call[0] == "broadcast"), key=lambda call: -call[1].step)
    reached = [0] * size
    for kind, members in [*up, *down]:
        done = max(reached[member] for member in members) + HOPS[kind](len(members))
        for member in members:
            reached[member] = done
    peers = [sum(len(members) - 1 for members in tree.groups_of(index, size)) for index in range(size)]
    figures = size, max(peers), size - 1, sum(peers) // 2, size * (size - 1) // 2, max(reached), HOPS["allreduce"](size)
    return [f"{figure:,}" for figure in figures]


def header(*columns):
    return ["ranks", *(f"{column}: {rival}" for column in columns for rival in ("tree", "one group"))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="*", type=int, default=[2, 4, 8, 16, 32, 64])
    parser.add_argument("--counted", nargs="*", type=int, default=[64, 1024, 4096, 16384])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(hardware())
    rows = [measured(size, options.rounds) for size in options.ranks]
    print_table("Measured", [*header("most sockets", "an exchange, ms"), "all name a killed rank, s"], rows)
    print_table("Counted", header("most connections", "all connections", "hops"), map(counted, options.counted))


if __name__ == "__main__":
    main()
