"""Timing rivals in turn, and printing the results as Markdown."""

import os
import platform
import socket
import statistics
import time
from pathlib import Path

import torch

# CPU time leaves out other programs' load, but also all waiting, and it adds up threads.
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


class OwnClock:
    """A clock that stands still during the functions given to `without`, such as the forward and the backward."""

    def __init__(self, clock):
        self._now, self._spent = CLOCKS[clock], 0.0

    def __call__(self):
        return self._now() - self._spent

    def without(self, function):
        def untimed(*args, **kwargs):
            start = self._now()
            try:
                return function(*args, **kwargs)
            finally:
                self._spent += self._now() - start

        return untimed


def add_clock(parser):
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits one thread on a busy machine")


def race(rivals, rounds, clock="wall", before=lambda name: None, wait=lambda: None):
    """Each rival's shortest time in seconds."""
    return {name: min(times) for name, times in laps(rivals, rounds, clock, before, wait).items()}


def laps(rivals, rounds, clock="wall", before=lambda name: None, wait=lambda: None):
    """Each rival's time in each round. They take turns, so that a slow spell of the machine hits all alike.

    `before(name)` runs untimed ahead of every call. `wait` returns when a device has finished.
    """
    now, times, names = CLOCKS[clock], {name: [] for name in rivals}, list(rivals)
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            before(name)
            wait()
            start = now()
            rivals[name]()
            wait()
            times[name].append(now() - start)
    return times


def ratio(times, others):
    """The median over the rounds of one rival's time ÷ another's, with that median's 95% confidence interval."""
    ratios = sorted(mine / theirs for mine, theirs in zip(times, others, strict=True))
    beyond = max(0, int(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5) - 1)
    return f"{statistics.median(ratios):.3f} ({ratios[beyond]:.2f} to {ratios[-1 - beyond]:.2f})"


def hardware(device=None, clock="wall"):
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    gpu = f"{torch.cuda.get_device_name(device)}, " if device is not None and device.type == "cuda" else ""
    return f"{gpu}{cpu}, {os.cpu_count()} cores, torch {torch.__version__}, {clock} time"


def stay_on_loopback():
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}


def print_table(title, header, rows):
    print(f"\n**{title}**\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def ms(seconds):
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def size(count):
    for unit, bytes_in_it in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * bytes_in_it:
            return f"{count / bytes_in_it:.3g} {unit}"
    return f"{count} B"
