"""Calling off a call that some ranks wait in and another will never make.

A rank that is interrupted between two calls goes on to its handler, and may wait there for the others, which already
wait for it in their next call. Its side thread then answers their exchange in its place, and they raise.
"""

from __future__ import annotations

import contextlib
import json
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from truestep._comm import c10d
from truestep._comm.control import Control
from truestep._errors import StepError, summary
from truestep._recovery import intercept, signals, stand_ins

# Seconds without progress before the store is used at all.
_STALLED = 0.5
# How many ranks one look asks about. Whichever rank finds one that waits tells all.
_SAMPLE = 8


class _Waiting(NamedTuple):
    """What a rank says of itself once it has waited a while in the first exchange of a call."""

    exchanges: int
    # Its collectives on each group since the last call.
    made: dict[str, int]
    holds_signal: bool


# Taken by the main thread to enter a call, and by the side thread for as long as it answers in its place.
_door = threading.Lock()
_inside = False
_presences: dict[Control, Presence] = {}


class Presence:
    """This rank's comings and goings on one control channel."""

    def __init__(self, control: Control) -> None:
        self.control = control
        self._before = dict(intercept.made_outside)
        # The number of the exchange that opens the call under way, and since when it has been open.
        self._opening: tuple[int, float] | None = None
        self._told: _Waiting | None = None
        self._progress: object = None
        self._progressed = 0.0
        _presences[control] = self

    def close(self) -> None:
        if _presences.get(self.control) is self:
            del _presences[self.control]

    def _made(self) -> dict[str, int]:
        counts = intercept.made_outside.copy().items()
        return {group: more for group, count in counts if (more := count - self._before.get(group, 0))}

    def look(self, store: Callable[[], dist.Store]) -> None:
        """For the side thread. `store()` gives its own connection."""
        control, opening, now = self.control, self._opening, time.monotonic()
        if opening is not None and opening[0] == control.exchanges and now - opening[1] > _STALLED:
            held = signals.current is not None and bool(signals.current.pending)
            waiting = _Waiting(opening[0], self._made(), held)
            if waiting != self._told:
                self._told = waiting
                store().set(f"waiting/{control.rank}", json.dumps(waiting))
        progress = _inside or (control.exchanges, self._made())
        if _inside or progress != self._progress:
            self._progress, self._progressed = progress, now
        elif now - self._progressed > _STALLED and self._is_called_off(store):
            self._answer_in_place(progress)

    def _is_called_off(self, store: Callable[[], dist.Store]) -> bool:
        control, handling, made = self.control, _handled_by_main_thread(), self._made()
        group = intercept.last_outside
        # On an accelerator a collective returns at once, and the host waits elsewhere.
        is_blocked = group in made and (handling is not None or _main_thread_is_in("torch.distributed"))
        is_leaving = not isinstance(handling, Exception | None)
        if not is_blocked and not is_leaving:
            return False
        key = _reason_key(control.exchanges)
        if store().check([key]):
            return True
        members = c10d.ranks_of(stand_ins.group_named(group)) if is_blocked else control.ranks
        for rank in _sampler.sample(members, min(len(members), _SAMPLE)):
            if rank == control.rank or not store().check([f"waiting/{rank}"]):
                continue
            other = _Waiting(*json.loads(store().get(f"waiting/{rank}")))
            waits_for_it = is_blocked and other.made.get(group, 0) < made[group]
            if other.exchanges == control.exchanges and (waits_for_it or (is_leaving and other.holds_signal)):
                store().compare_set(key, "", self._reason(handling))
                return True
        return False

    def _reason(self, raised: BaseException | None) -> str:
        if raised is not None:
            return f"Rank {self.control.rank} left its loop between two calls, with {summary(raised).rstrip(': ')}."
        return (
            f"Rank {self.control.rank} has not made this call, and waits for the others in a collective of its own: "
            "it was interrupted, or its data has ended. A rank without rows calls step(loss_fn, None), which "
            "DDP.join() cannot do for it."
        )

    def _answer_in_place(self, progress: object) -> None:
        with _door:
            if not _inside and progress == (self.control.exchanges, self._made()):
                Control.note = signals.Note.ABSENT
                try:
                    with contextlib.suppress(StepError):  # The others are in an exchange of another topic.
                        self.control.maximum("elsewhere", [])
                finally:
                    Control.note = 0


@contextlib.contextmanager
def present(control: Control) -> Iterator[None]:
    """Around a call that starts with an exchange on `control`."""
    global _inside
    presence = _presences.get(control)
    try:
        with _door:
            _inside, control.heard = True, 0
        if presence is not None:
            presence._opening = presence.control.exchanges, time.monotonic()
        yield
    finally:
        _inside = False
        if presence is not None:
            presence._opening = None


def returned(control: Control) -> None:
    """All ranks of `control` are at the end of one call, from where their collectives can be counted alike."""
    if (presence := _presences.get(control)) is not None:
        presence._before = dict(intercept.made_outside)


def called_off(control: Control) -> StepError:
    """The error for the exchange that has just ended, in which a rank was absent."""
    reason = control.store.get(_reason_key(control.exchanges - 1)).decode()
    return StepError(f"{reason} This call has changed nothing, and the process groups can still be used.")


def _reason_key(exchange: int) -> str:
    return f"called off/{exchange}"


# The global generator belongs to the user's program.
_sampler = random.SystemRandom()


def _handled_by_main_thread() -> BaseException | None:
    found: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error: BaseException | None = found[1] if isinstance(found, tuple) else found  # A tuple before Python 3.12.
    return error


def _main_thread_is_in(package: str) -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(package)
