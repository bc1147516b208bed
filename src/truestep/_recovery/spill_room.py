"""Where spilled storages go: from an accelerator to host memory, and from the CPU to a file that has no name."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import psutil
import torch

# Left for the rest of the job, and for ranks on this machine that spill at the same moment.
_SPARE_MEMORY, _SPARE_DISK = 2**29, 2**26
# Room is looked up for at least so many bytes at a time.
_AHEAD = 2**24
# For each version of control groups: where they are mounted, the limit, the usage, and what of that can be dropped.
_GROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class CannotSpill(torch.OutOfMemoryError):
    """There is no room, or the user's code allows no hooks."""


class Room:
    """It is given back with the last of the storages in it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._granted = {"file": 0, "host": 0}

    def put(self, memory: torch.UntypedStorage) -> Callable[[], torch.UntypedStorage]:
        """Returns a function that makes a copy of it, on its device."""
        return self._to_file(memory) if memory.device.type == "cpu" else self._to_host(memory)

    def _to_host(self, memory: torch.UntypedStorage) -> Callable[[], torch.UntypedStorage]:
        size, device = memory.nbytes(), memory.device
        is_pinned = device.type == "cuda"
        # The allocator of pinned memory rounds up to a power of two.
        self._require("host", 1 << (size - 1).bit_length() if is_pinned else size, _require_host_room)
        kept = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
        kept.copy_(torch.empty(0, dtype=torch.uint8, device=device).set_(memory))
        return lambda: kept.to(device, non_blocking=is_pinned).untyped_storage()

    def _to_file(self, memory: torch.UntypedStorage) -> Callable[[], torch.UntypedStorage]:
        try:
            self._require("file", memory.nbytes(), _require_file_room)
            with self._lock:
                start = self._file.seek(0, os.SEEK_END)
                self._file.write(_bytes_of(memory))
                self._file.flush()
        except OSError as error:
            raise CannotSpill(
                f"There is no room to spill saved tensors ({error}). Set TMPDIR to a folder on a disk with room."
            ) from None
        return functools.partial(self._read, start, memory.nbytes())

    def _read(self, start: int, size: int) -> torch.UntypedStorage:
        memory = torch.UntypedStorage(size, device="cpu")
        with self._lock:
            self._file.seek(start)
            if self._file.readinto(_bytes_of(memory)) != size:  # type: ignore[attr-defined]
                raise OSError("The file of spilled tensors has lost its end.")
        return memory

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.raw.close)  # What a full disk has left in the buffer is dropped.
        return file

    def _require(self, place: str, size: int, check: Callable[[int], None]) -> None:
        if size > self._granted[place]:
            check(size)
            self._granted[place] = max(size, _AHEAD)
        self._granted[place] -= size


def _bytes_of(memory: torch.UntypedStorage) -> Any:
    return (ctypes.c_char * memory.nbytes()).from_address(memory.data_ptr())


def _require_file_room(size: int) -> None:
    folder = tempfile.gettempdir()
    free = shutil.disk_usage(folder).free - _SPARE_DISK
    if _is_in_memory(folder):
        free = min(free, free_host_memory() - _SPARE_MEMORY)
    if size > free:
        raise OSError(f"{size:,} more bytes are needed in {folder}, which can spare {max(free, 0):,}")


@functools.cache
def _is_in_memory(folder: str) -> bool:
    above = [
        each for each in psutil.disk_partitions(all=True) if Path(folder).resolve().is_relative_to(each.mountpoint)
    ]
    innermost = max(reversed(above), key=lambda each: len(each.mountpoint), default=None)
    return innermost is not None and innermost.fstype in ("tmpfs", "ramfs")


def _require_host_room(size: int) -> None:
    if size > free_host_memory() - _SPARE_MEMORY and torch.cuda.is_initialized():
        torch._C._host_emptyCache()  # Pinned memory of earlier microbatches counts as used.
    if size > (free := free_host_memory() - _SPARE_MEMORY):
        raise CannotSpill(
            f"There is no room to spill saved tensors: {size:,} more bytes of host memory are needed, and it can spare "
            f"{max(free, 0):,}. Give the job more host memory."
        )


def free_host_memory() -> int:
    """Of the machine, or under the limit of a container or a scheduler, past which the kernel kills the process."""
    return min(int(psutil.virtual_memory().available), *_free_in_control_groups(), 2**62)


def _free_in_control_groups() -> Iterator[int]:
    own = Path("/proc/self/cgroup")
    for _, controller, path in (line.split(":", 2) for line in own.read_text().splitlines()) if own.exists() else ():
        if controller in _GROUPS:
            mount, limit, usage, cache = _GROUPS[controller]
            group = Path(path.lstrip("/"))
            for folder in (Path(mount, each) for each in (group, *group.parents)):
                with contextlib.suppress(OSError, ValueError):  # It is not mounted here, or its limit is "max".
                    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    used = int((folder / usage).read_text()) - int(counts.get(cache, 0))
                    yield int((folder / limit).read_text()) - used
