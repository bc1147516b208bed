"""A step's time on this rank, and how much of it went to waiting for the others. It never waits for the device."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist


class Clock:
    def __init__(self, device: torch.device, ranks: int) -> None:
        self._device, self._is_alone, self._start = device, ranks == 1, time.perf_counter()
        self._blocked = 0.0
        self._spans: list[tuple[torch.Event, torch.Event]] = []

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    @property
    def waited(self) -> float:
        on_device = sum(start.elapsed_time(end) for start, end in self._spans if end.query()) / 1000
        return min(self._blocked + on_device, self.seconds)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Times every wait of this thread for a collective, the wrappers' own included."""
        if self._is_alone:
            yield
            return
        wait, thread = vars(dist.Work)["wait"], threading.get_ident()

        def timed(work: dist.Work, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            try:
                return wait.__get__(work)(*args, **kwargs)
            finally:
                self._blocked += time.perf_counter() - start if threading.get_ident() == thread else 0

        dist.Work.wait = timed  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            dist.Work.wait = wait  # type: ignore[method-assign]

    @contextlib.contextmanager
    def reducing(self) -> Iterator[None]:
        """With NCCL it is the device that waits, and not the host."""
        if self._is_alone or self._device.type != "cuda":
            yield
            return
        start, end = (torch.Event(self._device, enable_timing=True) for _ in range(2))
        stream = torch.accelerator.current_stream(self._device)
        start.record(stream)
        yield
        end.record(stream)
        self._spans.append((start, end))
