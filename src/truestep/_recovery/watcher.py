"""The side thread that answers an alarm for a rank whose main thread may be stuck in a collective.

It never touches the device, and turns to the store only once the alarm has rung. The rank that raised the alarm
coordinates: it reads how many calls each rank has made, then the few calls that some rank lacks, and hands each rank
its stand-ins. A failure's traffic in the store is therefore linear in the number of ranks.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.distributed as dist

from truestep._comm import c10d, rendezvous
from truestep._comm.control import Control
from truestep._errors import name_ranks, summary
from truestep._recovery import launcher, plan
from truestep._recovery.intercept import POINT_TO_POINT, Call, CallLog

# Seconds that a rank runs on after another rank's error, so that the same error on both is raised as each one's own.
_GRACE = 1.0
_TICK = 0.02
# While the ranks are agreeing on a recovery.
_PROBE_EVERY = 0.2
_PARK_AFTER = 1.0


class GivenUp(Exception):
    """The attempt cannot be recovered from. The message says why."""


@dataclass
class Attempt:
    """What the main thread and the watcher share."""

    number: int
    call_log: CallLog
    # This rank has set the alarm's key, or found it set.
    alarmed: bool = False
    # The main thread has left the attempt's work, and makes no more calls.
    stopped: bool = False
    stopped_frozen: bool = False
    given_up: bool = False
    answered: threading.Event = field(default_factory=threading.Event)
    stand_ins: list[Call] = field(default_factory=list)
    # The groups to drain afterwards.
    groups: list[str] = field(default_factory=list)

    def key(self, *parts: object) -> str:
        return "/".join(map(str, (self.number, *parts)))


class _Told(NamedTuple):
    """What each rank tells the one that coordinates, as it comes out of JSON."""

    tail: Sequence[Any]
    sequence: list[str]
    members: dict[str, Any]
    # The group and channel of each group that it has made a collective on.
    collectives: Sequence[Sequence[str]]


class Watcher:
    def __init__(self, control: Control) -> None:
        self._control = control
        # The main thread may be blocked on the shared connection, as it is while NCCL sets up.
        self._store: dist.Store = control.store.clone()  # type: ignore[attr-defined]
        self._attempt: Attempt | None = None
        self._closed = False
        self._awake, self._nudged = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="truestep-watcher", daemon=True)
        self._thread.start()
        launcher.use_tritons()

    def watch(self, attempt: Attempt | None) -> None:
        self._attempt = attempt
        if attempt is not None and not self._awake.is_set():
            self._awake.set()

    def nudge(self) -> None:
        """After setting the alarm's key."""
        if (attempt := self._attempt) is not None:
            attempt.alarmed = True
        self._nudged.set()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._closed, self._attempt = True, None
        self._awake.set()
        self._nudged.set()
        if self._thread is not threading.current_thread():
            self._thread.join(5)

    def _run(self) -> None:
        active = time.monotonic()
        while self._awake.wait() and not self._closed:
            self._nudged.wait(_TICK)
            self._nudged.clear()
            attempt, now = self._attempt, time.monotonic()
            if attempt is None:
                if now - active > _PARK_AFTER:
                    self._awake.clear()
                    if self._attempt is not None or self._closed:
                        self._awake.set()
                continue
            active = now
            try:
                self._look(attempt)
            except MemoryError:
                continue  # The main thread is about to fail, and will then make room.
            except Exception as error:
                if self._attempt is attempt:
                    known = isinstance(error, GivenUp)
                    self.give_up(attempt, str(error) if known else self._control.diagnose(error, self._store))

    def _look(self, attempt: Attempt) -> None:
        control, answered = self._control, attempt.answered.is_set()
        if attempt.given_up:
            return
        if control.is_broken():  # NCCL may wait for a killed rank without ever noticing.
            raise RuntimeError("connection closed")
        # A neighbour that is ahead may ring for the next attempt.
        if not answered and (attempt.alarmed or control.alarm.heard()) and self._store.check([attempt.key("alarm")]):
            control.alarm.ring()
            self._answer(attempt, json.loads(self._store.get(attempt.key("alarm"))))

    def give_up(self, attempt: Attempt, reason: str, store: dist.Store | None = None) -> None:
        """Break every connection that this rank may be waiting on. Its peers then fail too, and do the same."""
        attempt.given_up = True
        calls = attempt.call_log.freeze()
        used = {(call.group, device) for call in calls for device in _devices_in(list(call.args.values()))}
        self._control.give_up(reason, store or self._store)
        for name, group in list(attempt.call_log.groups.items()):
            for device, backend in c10d.backends(group).items():
                # A lazy gloo backend that idles beside NCCL would first connect to all its ranks.
                if (name, device) in used or not c10d.is_lazy_gloo(backend):
                    c10d.sever(backend)
        attempt.answered.set()

    def _answer(self, attempt: Attempt, alarm: Mapping[str, Any]) -> None:
        call_log, me, leader = attempt.call_log, self._control.rank, alarm["rank"]
        deadline = time.monotonic() + (0 if alarm["out_of_memory"] else _GRACE)
        while not attempt.stopped and len(call_log.calls) <= alarm["calls"] and time.monotonic() < deadline:
            time.sleep(0.005)
        calls = call_log.freeze()
        self._put({attempt.key("counts", me): plan.count(calls, call_log.members)})
        if me == leader:
            self._put({attempt.key("floors"): plan.floors(self._collect(attempt, "counts").values())})
        floors = self._await({leader: attempt.key("floors")})[leader]
        members = {channel: _packed(call_log.members[channel]) for channel in {call.channel for call in calls}}
        collectives = sorted({(call.group, call.channel) for call in calls if call.op not in POINT_TO_POINT})
        told = _Told(plan.tail(calls, floors), plan.sequence(calls, floors), members, collectives)
        self._put({attempt.key("tail", me): told})
        if me == leader:
            self._hand_out(attempt)
        calls_owed, attempt.groups = self._await({leader: attempt.key("plan", me)})[leader]
        attempt.stand_ins = [Call(*call) for call in calls_owed]
        self._control.alarm.reset()
        attempt.answered.set()

    def _hand_out(self, attempt: Attempt) -> None:
        told = {rank: _Told(*parts) for rank, parts in self._collect(attempt, "tail").items()}
        tails = {rank: [(position, Call(*call)) for position, call in own.tail] for rank, own in told.items()}
        packed = {channel: ranks for own in told.values() for channel, ranks in own.members.items()}
        members = {channel: _unpacked(ranks) for channel, ranks in packed.items()}
        groups = defaultdict(list)
        for group, channel in sorted({tuple(pair) for own in told.values() for pair in own.collectives}):
            for rank in members[channel]:
                groups[rank].append(group)
        try:
            owed = plan.stand_ins(tails, {rank: own.sequence for rank, own in told.items()}, members)
        except plan.Disagreement as error:
            raise GivenUp(f"A failed attempt could not be undone: {summary(error)}.") from error
        self._put({attempt.key("plan", rank): [owed.get(rank, []), groups[rank]] for rank in self._control.ranks})

    def _put(self, values: Mapping[str, object]) -> None:
        self._store.multi_set(list(values), [json.dumps(value) for value in values.values()])  # type: ignore[attr-defined]

    def _collect(self, attempt: Attempt, topic: str) -> dict[int, Any]:
        return self._await({rank: attempt.key(topic, rank) for rank in self._control.ranks})

    def _await(self, keys: Mapping[int, str]) -> dict[int, Any]:
        """The value that each rank puts under its key."""
        started = probed = time.monotonic()
        control, pauses = self._control, rendezvous.pauses(self._control.size)
        while not self._store.check(list(keys.values())):
            time.sleep(next(pauses))
            if (now := time.monotonic()) - probed > _PROBE_EVERY:
                probed = now
                if control.is_broken() or control.lost(control.ranks):
                    raise RuntimeError("connection closed")
            is_late = self._closed or now - started > control.timeout.total_seconds()
            if is_late and (silent := [rank for rank, key in keys.items() if not self._store.check([key])]):
                raise GivenUp(f"No answer from {name_ranks(silent)} in {now - started:.0f} s.")
        return dict(zip(keys, map(json.loads, self._store.multi_get(list(keys.values()))), strict=True))


def forget(attempt: Attempt, control: Control) -> None:
    """Delete the attempt's keys, once every rank is done with them."""
    keys = [attempt.key(topic, control.rank) for topic in ("counts", "tail", "plan")]
    with contextlib.suppress(RuntimeError):  # Not every store can delete.
        for key in keys + ([attempt.key("alarm"), attempt.key("floors")] if control.index == 0 else []):
            control.store.delete_key(key)


def _devices_in(described: object) -> set[str]:
    if isinstance(described, list):
        return {device for item in described for device in _devices_in(item)}
    return {described["device"]} if isinstance(described, dict) else set()


def _packed(ranks: Sequence[int]) -> object:
    """Evenly spaced ranks, as most groups' are, in constant space."""
    step = ranks[1] - ranks[0] if len(ranks) > 2 else 0
    even = step and list(ranks) == list(range(ranks[0], ranks[-1] + step, step))
    return {"range": [ranks[0], ranks[-1] + step, step]} if even else ranks


def _unpacked(ranks: Any) -> Sequence[int]:
    return range(*ranks["range"]) if isinstance(ranks, dict) else list(ranks)
