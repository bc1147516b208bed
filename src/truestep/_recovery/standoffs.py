"""Ending the waits in which ranks would otherwise stay for good, each in another place."""

from __future__ import annotations

import time

import torch.distributed as dist

from truestep._comm import turns
from truestep._comm.control import Control
from truestep._recovery.absence import Presence
from truestep._recovery.lookout import lookout

# All ranks together look into the store at most so often in a second.
_LOOKS = 1000


class Standoffs:
    """Has the side thread look for them on one control channel. It uses the store only while the rank is stalled."""

    def __init__(self, control: Control) -> None:
        self._control, self._presence = control, Presence(control)
        self._own_store: dist.Store | None = None
        self._progress: object = None
        self._next_look = 0.0
        lookout.add(self._look)

    def close(self) -> None:
        self._presence.close()
        lookout.remove(self._look)

    def _store(self) -> dist.Store:
        # The main thread may be blocked on the shared connection.
        if self._own_store is None:
            self._own_store = self._control.store.clone()  # type: ignore[attr-defined]
        return self._own_store

    def _look(self) -> None:
        control, order, now = self._control, turns.current, time.monotonic()
        if now < self._next_look or control.fatal_reason is not None:
            return
        self._next_look = now + control.size / _LOOKS
        try:
            self._presence.look(self._store)
            if order is not None and order.control is control and (count := order.count()):
                if (control.attempts, count) == self._progress:
                    order.answer(self._store())
                self._progress = control.attempts, count
        except (RuntimeError, ValueError):
            # The store or a group is gone, which the main thread learns by itself. torch logs every further try.
            self._next_look = now + 60
