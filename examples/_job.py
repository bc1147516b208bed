"""The processes of a job: joining them, stopping them together, and making one short of memory."""

import argparse
import contextlib
import ctypes
import math
import os
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm import tqdm

_M_MMAP_THRESHOLD = -3


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def say(message):
    if rank() == 0:
        tqdm.write(message)


def at_least(lowest):
    """An argparse type for numbers of the same kind as `lowest`."""

    def number(text):
        if not lowest <= (value := type(lowest)(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be finite and {lowest} or more, not {text}")
        return value

    return number


def _claim_device():
    """A GPU where there is one. Ranks share GPUs if there are too few."""
    gpus, here = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    has_nccl = "nccl" in dist.get_backend() if dist.is_initialized() else dist.is_nccl_available()
    if not torch.cuda.is_available() or (not has_nccl and (dist.is_initialized() or dist.is_torchelastic_launched())):
        return torch.device("cpu")
    if here > gpus:
        # NCCL refuses two ranks on one GPU of one host. As hosts of their own, they talk through sockets.
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus)
    torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def joined():
    """Join the ranks that torchrun started, if any. Yields this rank's device."""
    device = _claim_device()
    joining = dist.is_torchelastic_launched() and not dist.is_initialized()
    if joining:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    yield device
    if joining:
        dist.destroy_process_group()


@contextlib.contextmanager
def together():
    """Run local code. If a file or a setting is wrong on any rank, every rank says so and ends."""
    problem = None
    try:
        yield
    except (OSError, ValueError) as error:
        problem = str(error)
    problems = [problem] * ranks()
    if ranks() > 1:
        dist.all_gather_object(problems, problem)
    if found := [(where, text) for where, text in enumerate(problems) if text is not None]:
        sys.stderr.write(f"error: {problem}\n" if problem else "error on rank {}: {}\n".format(*found[0]))
        if ranks() > 1:
            dist.barrier()  # torchrun ends all ranks when one exits, whether or not they have spoken.
        raise SystemExit(1)


class MemoryCap:
    """Holds the last rank to `room` MiB more than it has in use when the cap is first applied."""

    def __init__(self, room, device):
        if room and device.type == "cpu" and sys.platform != "linux":
            say("Memory is not capped: on the CPU, that needs Linux.")
            room = None
        self._room, self._device, self._limit = room, device, None
        self._here = room and rank() == ranks() - 1
        if self._here and device.type == "cpu":
            # Freed tensors must go back to the system, or they would still count against the limit.
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**18)

    @contextlib.contextmanager
    def applied(self):
        if self._room and self._limit is None:
            say(f"From here on, rank {ranks() - 1} has only {self._room} MiB of memory to spare.")
            self._limit = self._in_use() + self._room * 2**20
        before = self._swap(self._limit) if self._here else None
        try:
            yield
        finally:
            if self._here:
                self._swap(before)

    def _in_use(self):
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.memory_reserved(self._device)
        return int(re.search(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024

    def _swap(self, limit):
        """Set the limit in bytes, and return the one before."""
        if self._device.type == "cuda":
            total = torch.cuda.get_device_properties(self._device).total_memory
            before = torch.cuda.get_per_process_memory_fraction(self._device) * total
            torch.cuda.set_per_process_memory_fraction(min(limit / total, 1.0), self._device)
            return before
        import resource  # Not on Windows.

        before, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))
        return before
