"""Calling off an exchange that some ranks wait in and another will never make.

A rank that is interrupted between two calls goes on to its handler, and may wait there for the others, which already
wait for it in their next call. Its side thread then answers their exchange in its place. They run the handlers that
they have held back and try again, or else they raise.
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
from truestep._comm.control import Attendant, Control
from truestep._errors import summary
from truestep._recovery import intercept, signals, stand_ins

# Seconds without progress before the store is used at all.
_STALLED = 0.5
# After so many times that, a rank may be waiting for a collective in any code, as it does on an accelerator.
_LONG = 6
# How many ranks one look asks about. Whichever rank finds one that waits tells all.
_SAMPLE = 8


class _Waiting(NamedTuple):
    """What a rank says of itself once it has waited a while in an exchange that another may not come to."""

    exchanges: int
    # Its collectives on each group since the ranks last met.
    made: dict[str, int]
    holds_signal: bool


class _Opening(NamedTuple):
    exchange: int
    since: float
    made: dict[str, int]


# Whether a call is under way, and whether all of its ranks are known to be in it.
_inside = _all_inside = False


class Presence(Attendant):
    """This rank's comings and goings on one control channel."""

    def __init__(self, control: Control) -> None:
        self.control = control
        self._before = dict(intercept.made_outside)
        self._opening: _Opening | None = None
        self._told: _Waiting | None = None
        self._progress: object = None
        self._progressed = 0.0
        control.attendant = self

    def close(self) -> None:
        if self.control.attendant is self:
            self.control.attendant = Attendant()

    def waiting(self) -> None:
        self._opening = None if _all_inside else _Opening(self.control.exchanges, time.monotonic(), self._made())

    def met(self) -> None:
        global _all_inside
        _all_inside, self._before = _inside, dict(intercept.made_outside)

    def catch_up(self, *, called_off: bool) -> bool:
        hold, opening = signals.current, self._opening
        if opening is None:
            return False
        if hold is None or not _inside:  # Any handler has run while the exchange was open.
            return opening.made != self._made()
        if called_off:
            hold.await_own()
        if not hold.pending:
            return False
        _leave()
        try:
            run_handlers(hold)
        finally:
            _enter(self.control)
        return True

    def _made(self) -> dict[str, int]:
        counts = intercept.made_outside.copy().items()
        return {group: more for group, count in counts if (more := count - self._before.get(group, 0))}

    def look(self, store: Callable[[], dist.Store]) -> None:
        """For the side thread. `store()` gives its own connection."""
        control, opening, now = self.control, self._opening, time.monotonic()
        if opening is not None and opening.exchange == control.exchanges and now - opening.since > _STALLED:
            held = signals.current is not None and bool(signals.current.pending)
            waiting = _Waiting(opening.exchange, self._made(), held)
            if waiting != self._told:
                self._told = waiting
                store().set(f"waiting/{control.rank}", json.dumps(waiting))
        exchange = control.exchanges
        progress = _inside or (exchange, self._made())
        if _inside or progress != self._progress:
            self._progress, self._progressed = progress, now
        elif (stalled := now - self._progressed) > _STALLED and self._is_called_off(store, exchange, stalled):
            control.call_off(exchange)

    def _is_called_off(self, store: Callable[[], dist.Store], exchange: int, stalled: float) -> bool:
        control, handling, made = self.control, _handled_by_main_thread(), self._made()
        group = intercept.last_outside
        may_wait = handling is not None or stalled > _LONG * _STALLED or _main_thread_is_in("torch.distributed")
        is_blocked, is_leaving = group in made and may_wait, not isinstance(handling, Exception | None)
        if not is_blocked and not is_leaving:
            return False
        key = control.reason_key(exchange)
        if store().check([key]):
            return True
        members = c10d.ranks_of(stand_ins.group_named(group)) if is_blocked else control.ranks
        for rank in _sampler.sample(members, min(len(members), _SAMPLE)):
            if rank == control.rank or not store().check([f"waiting/{rank}"]):
                continue
            other = _Waiting(*json.loads(store().get(f"waiting/{rank}")))
            waits_for_it = is_blocked and other.made.get(group, 0) < made[group]
            if other.exchanges == exchange and (waits_for_it or (is_leaving and other.holds_signal)):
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


@contextlib.contextmanager
def present(control: Control) -> Iterator[None]:
    """Around a call that starts with an exchange on `control`."""
    try:
        _enter(control)
        yield
    finally:
        _leave()


def is_in_call() -> bool:
    return _inside


def have_met(control: Control) -> bool:
    """Whether all ranks have come to the call under way."""
    return _all_inside or control.size == 1


def _enter(control: Control) -> None:
    global _inside, _all_inside
    _inside, _all_inside, control.heard = True, False, 0


def _leave() -> None:
    global _inside, _all_inside
    _inside = _all_inside = False


def run_handlers(hold: signals.Hold) -> None:
    """Their signals are then no news to tell."""
    Control.note = 0
    hold.deliver()


# The global generator belongs to the user's program.
_sampler = random.SystemRandom()


def _handled_by_main_thread() -> BaseException | None:
    found: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error: BaseException | None = found[1] if isinstance(found, tuple) else found  # A tuple before Python 3.12.
    return error


def _main_thread_is_in(package: str) -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and str(frame.f_globals.get("__name__")).startswith(package)
