"""Running work so that it either completes on every rank, or is abandoned on every rank with the groups intact."""

from __future__ import annotations

import contextlib
import json
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from truestep._comm import c10d
from truestep._comm.control import Control
from truestep._errors import StepError, summary
from truestep._recovery import intercept, memory, stand_ins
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
    # Whether the ranks were about to run different units of a sharded model.
    parted: bool = False
    # Whether a signal's handler raised on some rank. That says nothing about the work, and must reach the caller.
    interrupted: bool = False

    @property
    def out_of_memory(self) -> bool:
        return all(cause.out_of_memory for cause in self.causes)

    @property
    def cause(self) -> Cause:
        return min(self.causes, key=lambda cause: cause.out_of_memory)

    def exception(self, note: str = "") -> BaseException:
        if self.error is not None:
            if note and sys.version_info >= (3, 11):
                self.error.add_note(note)
            return self.error
        return StepError(f"The step failed on rank {self.cause.rank}: {self.cause.message} {note}".rstrip())


@dataclass
class Done(Generic[T]):
    value: T


_guards: weakref.WeakKeyDictionary[Control, weakref.ref[Guard]] = weakref.WeakKeyDictionary()


def guard_of(control: Control) -> Guard:
    """The guard that all Steps on these ranks share. Its thread and the interception last while one keeps it."""
    guard = _guards[control]() if control in _guards else None
    if guard is None or not guard.is_alive():
        guard = Guard(control)
        _guards[control] = weakref.ref(guard)
    return guard


class Guard:
    """Every rank of the control channel calls `run` and `once` together."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._ranks = frozenset(control.ranks)
        self._routes: dict[str, intercept.Route] = {}
        self._users = 0
        # Where stand-ins are made. It need not be the current device, and on another one NCCL would connect anew.
        self.device = c10d.CPU
        self._watcher: Watcher | None = None
        self.call_log = intercept.CallLog(self._ranks, self._routes)
        # A model on one rank of several needs no watcher, but its loss_fn may still communicate with the others.
        self._intercepting = len(c10d.world_ranks()) > 1
        if self._intercepting:
            self._watcher = Watcher(control) if control.size > 1 else None
            intercept.install()
            # This also runs at exit, before the interpreter would kill the thread in the middle of a call.
            self._stop = weakref.finalize(self, _stop, self._watcher)

    def is_alive(self) -> bool:
        return self._watcher is None or self._watcher.is_alive()

    def acquire(self) -> Guard:
        self._users += 1
        return self

    def release(self) -> None:
        self._users -= 1
        if not self._users and self._intercepting:
            self._stop()

    def run(self, work: Callable[[], T], release: Callable[[], None]) -> Done[T] | Failure:
        """One attempt. If it fails anywhere, `release` is called on every rank to drop what the work has built up."""
        control, handling = self._control, sys.exc_info()[1]
        control.attempts += 1
        self.call_log = intercept.CallLog(self._ranks, self._routes)
        attempt = Attempt(control.attempts, self.call_log)
        with self._watched(attempt):
            outcome: Done[T] | BaseException
            control.in_attempt = True
            try:
                outcome = Done(work())
                attempt.call_log.check()
            except BaseException as caught:
                attempt.stopped_frozen, outcome = attempt.call_log.frozen, caught
            finally:
                control.in_attempt = False
                attempt.stopped, attempt.call_log.thread = True, None
            if isinstance(outcome, Done) and not control.maximum(_VOTE, [False])[0]:
                return outcome
            voted = isinstance(outcome, Done)
            error = None if isinstance(outcome, Done) else outcome
            out_of_memory = error is not None and memory.is_out_of_memory(error, ignoring=handling)
            held = stand_ins.hold_open_batches(attempt.call_log) if self._watcher is not None else []
            # Once frozen, a rank may fail on the zeros of a stand-in. That says nothing about the step.
            if attempt.stopped_frozen and not out_of_memory and isinstance(error, Exception):
                error = None
            del outcome
            with _current(self.device):
                failure = self._abandon(attempt, error, out_of_memory, release, voted=voted)
                del held
                if failure.out_of_memory:
                    stand_ins.empty_cache()
            return failure

    def once(self, work: Callable[[], T], release: Callable[[], None], note: str = "") -> T:
        """Run work that is never tried again. If it fails on any rank, all raise."""
        outcome = self.run(work, release)
        if isinstance(outcome, Failure):
            raise outcome.exception(note)
        return outcome.value

    @contextlib.contextmanager
    def _watched(self, attempt: Attempt) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._watcher is not None:
                self._watcher.watch(attempt)
                stack.callback(self._watcher.watch, None)
            if self._intercepting:  # The log outlasts the work, as a hook's callback may still try to make a call.
                stack.enter_context(intercept.recording_in(attempt.call_log))
            yield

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
            return Failure(error, [cause] if cause else [], attempt.call_log.reached_outside)
        try:
            if hopeless:
                raise RuntimeError(f"gloo's own thread ran out of memory ({cause and cause.message})")
            if cause is not None:
                self._raise_alarm(attempt, out_of_memory)
            release()
            memory.collect()
            self._catch_up(attempt)
            if not voted:
                control.maximum(_VOTE, [True])
            stand_ins.drain(attempt.call_log, attempt.groups)
            told = control.gather("reporting a failed attempt", [cause, attempt.call_log.reached_outside])
        except BaseException as trouble:
            reason = control.diagnose(trouble, control.store, f"Rank {control.rank} could not undo a failed attempt")
            self._watcher.give_up(attempt, reason, control.store)
            if not isinstance(trouble, Exception):
                raise
            raise control.give_up(reason, control.store) from (error or trouble)
        self._watcher.watch(None)
        forget(attempt, control)
        return Failure(error, [Cause(*found) for found, _ in told if found], any(outside for _, outside in told))

    def _raise_alarm(self, attempt: Attempt, out_of_memory: bool) -> None:
        assert self._watcher is not None
        alarm = {"rank": self._control.rank, "calls": len(attempt.call_log.calls), "out_of_memory": out_of_memory}
        self._control.store.compare_set(attempt.key("alarm"), "", json.dumps(alarm))
        self._watcher.nudge()

    def _catch_up(self, attempt: Attempt) -> None:
        attempt.answered.wait()
        if self._control.fatal_reason is not None:
            raise StepError(self._control.fatal_reason)
        call_log = attempt.call_log
        calls = [*([call_log.owed] if call_log.owed else []), *attempt.stand_ins]
        if calls and stand_ins.may_block(call_log):
            stand_ins.empty_cache()  # NCCL allocates when a group first makes a kind of call.
        stand_ins.issue(stand_ins.close_open_batches(calls, call_log), call_log)


def _current(device: torch.device) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)


def _stop(watcher: Watcher | None) -> None:
    if watcher is not None:
        watcher.close()
    intercept.uninstall()
