"""The longest row that trains under a cap on memory, with and without spilling, and what spilling costs."""

import argparse
import ctypes
import logging
import resource

import psutil
import torch
from _timing import add_clock, hardware, ms, print_table, race, size
from torch import nn

from truestep import Mean, Step


def build(options, **keywords):
    torch.manual_seed(0)
    layers = (
        nn.TransformerEncoderLayer(options.width, 4, 4 * options.width, dropout=0, batch_first=True, norm_first=True)
        for _ in range(options.layers)
    )
    model = nn.Sequential(*layers).to(options.device)
    step = Step(model, torch.optim.SGD(model.parameters(), lr=1e-3), **keywords)

    def take(length):
        row = torch.randn(1, length, options.width, device=options.device)
        return step(lambda x: Mean(model(x).square().sum(), x.shape[1]), row)

    take(16)
    return take


def leave_only(room, device):
    """None lifts the cap."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(
            1.0 if room is None else (torch.cuda.memory_reserved() + room) / total
        )
    else:
        limit = resource.RLIM_INFINITY if room is None else psutil.Process().memory_info().data + room
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))


def longest(take, options):
    """To within a factor of √2."""
    length = 128
    leave_only(options.room * 2**20, options.device)
    try:
        while True:
            take(longer := round(length * 2**0.5))
            length = longer
    except torch.OutOfMemoryError:
        return length
    finally:
        leave_only(None, options.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--room", type=int, default=32, help="MiB left beside the weights")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add_clock(parser)
    options = parser.parse_args()
    logging.getLogger("truestep").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    ctypes.CDLL(None).mallopt(-3, 2**16)  # M_MMAP_THRESHOLD, so that a freed tensor goes back to the system.
    plain, spilling = build(options, spill=False), build(options)
    without, spilled = longest(plain, options), longest(spilling, options)
    rows, wait = [], torch.cuda.synchronize if options.device.type == "cuda" else lambda: None
    for length in (2 * without, 4 * without):
        rivals = {"plain": lambda n=length: plain(n), "spilled": lambda n=length: spilling(n)}
        times, moved = race(rivals, options.rounds, options.clock, wait=wait), spilling(length).spilled
        rows.append([f"{length:,}", size(moved), *map(ms, times.values()), f"{times['spilled'] / times['plain']:.2f}×"])
    print(hardware(options.device, options.clock))
    print(f"\nThe longest row in {options.room} MiB: {without:,} tokens without spilling, and {spilled:,} with it.")
    print_table("Time of a step", ["tokens", "spilled", "with room, ms", "spilling, ms", "slow-down"], rows)


if __name__ == "__main__":
    main()
