"""One rank's set-up and host time from 8 to 16,384 ranks, and what agreeing on a recovery costs there.

It runs under torch's fake process group, with stand-ins for the other ranks' answers: see scale_ranks.py.
"""

import argparse
import copy
import threading
import time
import types
from datetime import timedelta

import torch
from _timing import CLOCKS, OwnClock, add_clock, hardware, ms, print_table, race, size
from scale_ranks import Store, fake_world
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import truestep
from truestep._recovery.watcher import Attempt, Watcher

BLOCKS, PER_BLOCK, ROWS = 8, 12, 16384
# The calls by which the other ranks are ahead of the one that fails.
AHEAD = 2


class Block(nn.Module):
    """Next to no arithmetic, and parameters that every number of ranks divides."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(ROWS) for _ in range(PER_BLOCK))

    def forward(self, x):
        return x + sum(weight[0] for weight in self.weights)


def build(layout, ranks):
    model = nn.Sequential(*(Block() for _ in range(BLOCKS)))
    if layout == "unwrapped":
        return model
    if layout == "DDP":
        return DistributedDataParallel(model, init_sync=False)
    mesh = init_device_mesh("cpu", (ranks,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def measure(layout, ranks, options):
    """The times and the traffic, and the calls of one attempt."""
    with fake_world(ranks, sharded=layout == "FSDP2") as sent:
        model = build(layout, ranks)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        optimizer.step = options.engine.without(optimizer.step)
        batch, params, call_logs = torch.ones(2), list(model.parameters()), []

        def fill_gradients(*_):
            for param in params:
                param.grad = torch.ones_like(param)

        def set_up():
            sent.clear()
            data = torch.distributed.group.WORLD if layout == "unwrapped" else None
            return truestep.Step(model, optimizer, layout=truestep.Layout(model, data=data), microbatch=2, clip=1.0)

        def loss_fn(microbatch):
            call_logs[:] = [step._guard.call_log]
            return truestep.Mean(options.engine.without(model)(microbatch).sum(), len(microbatch))

        times = race({"set-up": lambda: set_up().close()}, 3, options.clock)
        with set_up() as step:
            traffic = {"set-up": sent["bytes"]}
            times |= race({"step": lambda: step(loss_fn, batch)}, options.rounds, "own")
            sent.clear()
            assert step(loss_fn, batch).applied
            traffic |= {"collectives": sent["collectives"], "step": sent["bytes"]}
            times |= race({"apply": step.apply}, options.rounds, "own", fill_gradients)
        fill_gradients()
        times |= race({"clip": lambda: truestep.clip_grad_norm_(params, 1e9)}, options.rounds, options.clock)
        return times, traffic, call_logs[0]


def recovery(call_log, ranks):
    """Rank 0 fails in mid-backward and coordinates. One more real watcher answers, and is copied for all others."""
    values, made = {}, len(call_log.calls) * 3 // 4
    alarm = {"rank": 0, "calls": made, "out_of_memory": True}
    stores, seconds, attempts = [Store(values, ()), Store(values, range(1, ranks))], {}, {}

    def answer(rank):
        control = types.SimpleNamespace(rank=rank, index=rank, ranks=tuple(range(ranks)), size=ranks)
        control.store, control.timeout = stores[rank], timedelta(minutes=1)
        control.is_broken, control.lost = lambda: False, lambda ranks: []
        control.alarm = types.SimpleNamespace(reset=lambda: None)
        own = copy.copy(call_log)
        own.calls = call_log.calls[: made + AHEAD * rank]
        attempts[rank], watcher = Attempt(1, own, stopped=True), Watcher(control)
        start = time.thread_time()
        watcher._answer(attempts[rank], alarm)
        seconds[rank] = time.thread_time() - start
        watcher.close()

    others = threading.Thread(target=answer, args=(1,))
    others.start()
    answer(0)
    others.join()
    assert [len(attempts[rank].stand_ins) for rank in (0, 1)] == [AHEAD, 0]
    return seconds[0], stores[0].traffic + stores[1].traffic


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 128, 2048, 16384])
    parser.add_argument("--rounds", type=int, default=18)
    add_clock(parser)
    options = parser.parse_args()
    torch.set_num_threads(1)
    CLOCKS["own"] = options.engine = OwnClock(options.clock)
    torch.Tensor.backward = options.engine.without(torch.Tensor.backward)
    print(hardware(clock=options.clock))
    rows, recoveries = [], []
    for layout in ("unwrapped", "DDP", "FSDP2"):
        for ranks in options.ranks:
            times, traffic, call_log = measure(layout, ranks, options)
            sizes = size(traffic["set-up"]), traffic["collectives"], size(traffic["step"])
            rows.append([layout, f"{ranks:,}", *map(ms, times.values()), *sizes])
            if layout == "FSDP2":
                seconds, store = min((recovery(call_log, ranks) for _ in range(3)), key=lambda found: found[0])
                recoveries.append([f"{ranks:,}", ms(seconds), f"{store['requests']:,}", size(store["bytes"])])
    header = ["layout", "ranks", "set-up, ms", "step, ms", "apply, ms", "clip_grad_norm_, ms", "bytes in set-up"]
    header += ["collectives a step", "bytes a step"]
    print_table(f"truestep's own work on one rank, {BLOCKS * PER_BLOCK} parameters", header, rows)
    header = ["ranks", "the coordinator's CPU time, ms", "requests to the store", "bytes through the store"]
    print_table(f"Agreeing on a recovery under FSDP2, the other ranks {AHEAD} collectives ahead", header, recoveries)


if __name__ == "__main__":
    main()
