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

from truestep._comm import c10d, turns
from truestep._comm.control import Control
from truestep._errors import StepError, summary
from truestep._recovery import intercept, memory, signals, stand_ins
from truestep._recovery.standoffs import Standoffs
from truestep._recovery.watcher import Attempt, Watcher, forget

T = TypeVar("T")
_VOTE = "ending an attempt"


class Cause(NamedTuple):
    rank: int
    message: str
    out_of_memory: bool
    # The rank found that another was about to run a different unit of a sharded model.
    parted: bool = False
    # A signal's handler raised there. That says nothing about the work, and must reach the caller.
    interrupted: bool = False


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
    def interrupted(self) -> bool:
        return self.cause.interrupted

    @property
    def parted(self) -> bool:
        return self.cause.parted

    @property
    def cause(self) -> Cause:
        """The gravest: an interrupt, any other error, a parting, and last running out of memory."""
        return min(self.causes, key=lambda cause: (cause.out_of_memory, cause.parted, not cause.interrupted))

    def exception(self, note: str = "") -> BaseException:
        if self.parted:
            return StepError(f"{self.cause.message} {note}".rstrip())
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
        self._standoffs: Standoffs | None = None
        self.call_log = intercept.CallLog(self._ranks, self._routes)
        # A model on one rank of several needs no watcher, but its loss_fn may still communicate with the others.
        self._intercepting = len(c10d.world_ranks()) > 1
        if self._intercepting:
            if control.size > 1:
                self._watcher, self._standoffs = Watcher(control), Standoffs(control)
            intercept.install()
            # This also runs at exit, before the interpreter would kill the thread in the middle of a call.
            self._stop = weakref.finalize(self, _stop, self._watcher, self._standoffs)

    def is_alive(self) -> bool:
        return self._watcher is None or self._watcher.is_alive()

    def acquire(self) -> Guard:
        self._users += 1
        return self

    def release(self) -> None:
        self._users -= 1
        if not self._users and self._intercepting:
            self._stop()

    def run(self, work: Callable[[], T], release: Callable[[], None], *, undoable: bool = True) -> Done[T] | Failure:
        """One attempt. If it fails anywhere, `release` is called on every rank to drop what the work has built up.

        In work that is `undoable`, a signal's handler may run and raise.
        """
        control, handling = self._control, sys.exc_info()[1]
        control.attempts += 1
        self.call_log = intercept.CallLog(self._ranks, self._routes)
        attempt = Attempt(control.attempts, self.call_log)
        with self._watched(attempt) as order:
            outcome: Done[T] | BaseException
            control.in_attempt = True
            try:
                with signals.undoable(undoable):
                    outcome = Done(work())
                attempt.call_log.check()
            except BaseException as caught:
                attempt.stopped_frozen, outcome = attempt.call_log.frozen, caught
            finally:
                control.in_attempt = False
                attempt.stopped, attempt.call_log.thread = True, None
            if isinstance(outcome, Done) and not control.maximum(_VOTE, [False])[0]:
                order.succeeded = True
                return outcome
            voted = isinstance(outcome, Done)
            error = None if isinstance(outcome, Done) else outcome
            error, cause = (None, None) if error is None else self._judge(error, attempt, order, handling)
            held = stand_ins.hold_open_batches(attempt.call_log) if self._watcher is not None else []
            del outcome
            with _current(self.device):
                failure = self._abandon(attempt, error, cause, release, voted=voted)
                del held
                if failure.out_of_memory:
                    stand_ins.empty_cache()
            return failure

    def once(self, work: Callable[[], T], release: Callable[[], None], note: str = "") -> T:
        """Run work that is never tried again. If it fails on any rank, all raise."""
        outcome = self.run(work, release, undoable=False)
        if isinstance(outcome, Failure):
            raise outcome.exception(note)
        return outcome.value

    @contextlib.contextmanager
    def _watched(self, attempt: Attempt) -> Iterator[turns.Turns]:
        with contextlib.ExitStack() as stack:
            order = attempt.call_log.turns = stack.enter_context(turns.taken(self._control, attempt.call_log.check))
            if self._watcher is not None:
                self._watcher.watch(attempt)
                stack.callback(self._watcher.watch, None)
            if self._intercepting:  # The log outlasts the work, as a hook's callback may still try to make a call.
                stack.enter_context(intercept.recording_in(attempt.call_log))
            yield order

    def _judge(
        self, error: BaseException, attempt: Attempt, order: turns.Turns, handling: BaseException | None
    ) -> tuple[BaseException | None, Cause | None]:
        """What this rank has to raise and to tell, unless it only stopped because another rank failed."""
        rank = self._control.rank
        if (interrupt := signals.interrupt_behind(error)) is not None:
            return interrupt, Cause(rank, summary(interrupt), out_of_memory=False, interrupted=True)
        if order.parting is not None:
            return None, Cause(rank, order.parting, out_of_memory=False, parted=True)
        out_of_memory = memory.is_out_of_memory(error, ignoring=handling)
        # Once frozen, a rank may fail on the values of a stand-in. That says nothing about the step.
        if attempt.stopped_frozen and not out_of_memory:
            return None, None
        return error, Cause(rank, summary(error), out_of_memory)

    def _abandon(
        self,
        attempt: Attempt,
        error: BaseException | None,
        cause: Cause | None,
        release: Callable[[], None],
        *,
        voted: bool,
    ) -> Failure:
        control = self._control
        hopeless = error is not None and stand_ins.failed_inside_backend(error)
        if error is not None and cause is not None and cause.out_of_memory:
            memory.let_go(error)
        if self._watcher is None:
            release()
            memory.collect()
            return Failure(error, [cause] if cause else [], attempt.call_log.reached_outside)
        try:
            if hopeless:
                raise RuntimeError(f"gloo's own thread ran out of memory ({cause and cause.message})")
            if cause is not None and control.fatal_reason is None:
                self._raise_alarm(attempt, cause)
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

    def _raise_alarm(self, attempt: Attempt, cause: Cause) -> None:
        assert self._watcher is not None
        # After any other error the ranks run on for a moment, so that each may raise it as its own.
        at_once = cause.out_of_memory or cause.parted or cause.interrupted
        alarm = {"rank": cause.rank, "calls": len(attempt.call_log.calls), "out_of_memory": at_once}
        self._control.store.compare_set(attempt.key("alarm"), "", json.dumps(alarm))
        self._watcher.nudge()

    def _catch_up(self, attempt: Attempt) -> None:
        if self._control.fatal_reason is None:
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


def _stop(*helpers: Watcher | Standoffs | None) -> None:
    for helper in filter(None, helpers):
        helper.close()
    intercept.uninstall()
