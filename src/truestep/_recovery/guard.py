"""Running work so that it either completes on every rank, or is abandoned on every rank with the groups intact."""

from __future__ import annotations

import json
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from truestep._engines import gate, stand_ins
from truestep._engines.control import Control
from truestep._errors import StepError, summary
from truestep._recovery import memory
from truestep._recovery.watcher import Attempt, Watcher, forget

T = TypeVar("T")
_VOTE = "ending an attempt"


class Cause(NamedTuple):
    rank: int
    message: str
    out_of_memory: bool


@dataclass
class Failure:
    """How an attempt failed. But for `error`, it is the same on every rank."""

    # This rank's own exception, unless it only stopped because another rank failed.
    error: BaseException | None
    causes: list[Cause]
    # Whether a rank made a collective with ranks outside the layout, which would not be repeated.
    reached_outside: bool = False

    @property
    def out_of_memory(self) -> bool:
        return all(cause.out_of_memory for cause in self.causes)

    @property
    def cause(self) -> Cause:
        return min(self.causes, key=lambda cause: cause.out_of_memory)

    def exception(self, note: str = "") -> BaseException:
        if self.error is not None:
            return self.error
        return StepError(f"The step failed on rank {self.cause.rank}: {self.cause.message} {note}".rstrip())


@dataclass
class Done(Generic[T]):
    value: T


_guards: weakref.WeakKeyDictionary[Control, weakref.ref[Guard]] = weakref.WeakKeyDictionary()


def guard_of(control: Control) -> Guard:
    """The guard that all Steps on these ranks share. Its thread and the gate last as long as one of them keeps it."""
    guard = _guards[control]() if control in _guards else None
    if guard is None or not guard.is_alive():
        guard = Guard(control)
        _guards[control] = weakref.ref(guard)
    return guard


class Guard:
    def __init__(self, control: Control) -> None:
        self._control = control
        self._ranks = frozenset(control.ranks)
        self._routes: dict[str, gate.Route] = {}
        self._users = 0
        self._watcher: Watcher | None = None
        self.ledger = gate.Ledger(self._ranks, self._routes)
        if control.size > 1:
            self._watcher = Watcher(control)
            gate.install()
            # This also runs at exit, before the interpreter would kill the thread in the middle of a call.
            self._stop = weakref.finalize(self, _stop, self._watcher)

    def is_alive(self) -> bool:
        return self._watcher is None or self._watcher.is_alive()

    def acquire(self) -> Guard:
        self._users += 1
        return self

    def release(self) -> None:
        self._users -= 1
        if not self._users and self._watcher is not None:
            self._stop()

    def run(self, work: Callable[[], T], release: Callable[[], None]) -> Done[T] | Failure:
        """One attempt. If it fails anywhere, `release` is called on every rank to drop what the work has built up."""
        control, handling = self._control, sys.exc_info()[1]
        control.attempts += 1
        self.ledger = gate.Ledger(self._ranks, self._routes)
        attempt = Attempt(control.attempts, self.ledger)
        try:
            outcome = self._work(attempt, work)
            if isinstance(outcome, Done):
                if not control.maximum(_VOTE, [False])[0]:
                    return outcome
                return self._abandon(attempt, None, False, release, voted=True)
            out_of_memory = memory.is_out_of_memory(outcome, ignoring=handling)
            # Once frozen, a rank may fail on the zeros of a stand-in. That says nothing about the step.
            if attempt.stopped_frozen and not out_of_memory and isinstance(outcome, Exception):
                outcome = None  # type: ignore[assignment]
            return self._abandon(attempt, outcome, out_of_memory, release, voted=False)
        finally:
            if self._watcher is not None:
                self._watcher.watch(None)

    def _work(self, attempt: Attempt, work: Callable[[], T]) -> Done[T] | BaseException:
        if self._watcher is not None:
            self._watcher.watch(attempt)
            gate.record_in(attempt.ledger)
        self._control.in_attempt = True
        try:
            value = work()
            attempt.ledger.check()
            return Done(value)
        except BaseException as error:
            attempt.stopped_frozen = attempt.ledger.frozen
            return error
        finally:
            self._control.in_attempt = False
            attempt.stopped = True
            if self._watcher is not None:
                gate.record_in(None)

    def _abandon(
        self,
        attempt: Attempt,
        error: BaseException | None,
        out_of_memory: bool,
        release: Callable[[], None],
        *,
        voted: bool,
    ) -> Failure:
        control = self._control
        cause = None if error is None else Cause(control.rank, summary(error), out_of_memory)
        hopeless = error is not None and stand_ins.failed_inside_backend(error)
        if error is not None and out_of_memory:
            memory.let_go(error)
        if self._watcher is None:
            release()
            memory.collect()
            return Failure(error, [cause] if cause else [])
        try:
            if hopeless:
                raise RuntimeError(f"gloo's own thread ran out of memory ({cause and cause.message})")
            stand_ins.close_open_batches()
            if cause is not None:
                self._raise_alarm(attempt, out_of_memory)
            release()
            memory.collect()
            self._catch_up(attempt)
            if not voted:
                control.maximum(_VOTE, [True])
            stand_ins.drain(attempt.ledger, attempt.groups)
            told = control.gather("reporting a failed attempt", [cause, attempt.ledger.reached_outside])
        except BaseException as trouble:
            reason = control.diagnose(trouble, f"Rank {control.rank} could not recover from a failed attempt")
            self._watcher.give_up(attempt, reason, control.store)
            if not isinstance(trouble, Exception):
                raise
            raise control.give_up(reason, control.store) from (error or trouble)
        self._watcher.watch(None)
        forget(attempt, control)
        return Failure(error, [Cause(*found) for found, _ in told if found], any(outside for _, outside in told))

    def _raise_alarm(self, attempt: Attempt, out_of_memory: bool) -> None:
        assert self._watcher is not None
        alarm = {"rank": self._control.rank, "calls": len(attempt.ledger.calls), "out_of_memory": out_of_memory}
        self._control.store.compare_set(attempt.key("alarm"), "", json.dumps(alarm))
        self._watcher.nudge()

    def _catch_up(self, attempt: Attempt) -> None:
        attempt.answered.wait()
        if self._control.verdict is not None:
            raise StepError(self._control.verdict)
        owed = attempt.ledger.owed
        stand_ins.issue([*([owed] if owed else []), *attempt.stand_ins], attempt.ledger)


def _stop(watcher: Watcher) -> None:
    watcher.close()
    gate.uninstall()
