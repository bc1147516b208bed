"""Keeping the ranks of a sharded model from pairing one unit's collective with another's.

Each collective is a turn, which is described by the units that the rank has reached since its last one. A rank takes a
turn unasked only if it is the one that the ranks' common history predicts. For any other it first asks, through the
store, whether all have come to the same. So two calls that do not match never reach the backend, and a step that goes
as an earlier one did costs no communication.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import time
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from truestep._comm.c10d import Ranks
from truestep._comm.control import Control
from truestep._errors import StepError

Turn: TypeAlias = tuple[str, ...]
Note: TypeAlias = "Callable[[str], None]"

# How many exceptions to the usual order are remembered.
_MOST_KEPT = 2**16
# Seconds after which a rank that asks suspects that another has gone ahead.
_SUSPECT_AFTER = 0.05


class History:
    """Predicts a turn from those before it. Ranks that have added the same turns predict the same."""

    def __init__(self) -> None:
        # By the last two turns, what first followed them. By a hash of all turns of the phase, the exceptions.
        self._usual: dict[tuple[Turn, Turn], Turn] = {}
        self._exceptions: dict[int, Turn] = {}
        self._undo: list[tuple[dict[Any, Turn], object, Turn | None]] = []
        self.start(keep=True)

    def start(self, *, keep: bool) -> None:
        """Go back to the start of an attempt. One that failed is not kept, as each rank got to another point."""
        for table, key, before in () if keep else reversed(self._undo):
            if before is None:
                del table[key]
            else:
                table[key] = before
        if len(self._usual) + len(self._exceptions) > _MOST_KEPT:
            self._usual, self._exceptions = {}, {}
        self._undo, self._all = [], 0
        self._last: tuple[Turn, Turn] = (), ()

    def enter(self, phase: Hashable) -> None:
        """Start a part of the attempt that is expected to go as the last one of that name did."""
        self._all = hash(phase)

    def predicted(self) -> Turn | None:
        return self._exceptions.get(self._all) or self._usual.get(self._last)

    def add(self, turn: Turn) -> None:
        if (predicted := self.predicted()) != turn:
            table: dict[Any, Turn] = self._usual if predicted is None else self._exceptions
            key = self._last if predicted is None else self._all
            self._undo.append((table, key, table.get(key)))
            table[key] = turn
        self._last, self._all = (self._last[1], turn), hash((self._all, turn))


class _Party:
    """The ranks that share some units, and must run them in one order."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.name = frozenset(ranks), zlib.crc32(repr(ranks).encode())
        self.history = History()
        self._within: dict[str, bool] = {}
        self.start(keep=True)

    def start(self, *, keep: bool) -> None:
        self.history.start(keep=keep)
        self.notes: list[str] = []
        self.groups: set[str] = set()
        self.asked: set[int] = set()
        self.taken = self.running = 0

    def is_within(self, name: str, ranks: Iterable[int]) -> bool:
        if name not in self._within:
            self._within[name] = self.ranks.issubset(ranks)
        return self._within[name]


_parties: weakref.WeakKeyDictionary[Control, dict[Ranks, _Party]] = weakref.WeakKeyDictionary()
current: Turns | None = None


class Turns:
    """The turns of one attempt. `check` raises once the attempt has failed on another rank."""

    def __init__(self, control: Control, check: Callable[[], None]) -> None:
        self.control, self._check, self._attempt = control, check, control.attempts
        # The smallest first: a rank that waited in a larger party would keep a smaller one from seeing that it parted.
        self._parties: list[_Party] = []
        self._own_keys: list[str] = []
        self._aside = self.succeeded = False
        self._announcer: object = None
        # What this rank found, if the ranks have parted.
        self.parting: str | None = None

    def join(self, ranks: Ranks) -> _Party:
        known = _parties.setdefault(self.control, {})
        party = known.get(ranks) or known.setdefault(ranks, _Party(ranks))
        if party not in self._parties:
            self._parties = sorted([*self._parties, party], key=lambda each: (len(each.ranks), each.name))
        return party

    def before_call(self, group: str, channel: str, members: Ranks, op: str) -> None:
        """A collective is a turn of the parties that it takes in whole, and of one whose units it serves."""
        if not self._parties or self._aside:
            return
        served = [party for party in self._parties if party.notes and group in party.groups]
        for party in self._parties:
            if party.is_within(channel, members) or any(party.is_within(str(p.name), p.ranks) for p in served):
                self.take(party, f"a collective ({op.strip('_')})")

    def meet(self, where: str, within: _Party | None = None) -> None:
        for party in self._parties:
            if within is None or party.is_within(str(within.name), within.ranks):
                self.take(party, where)

    def announce(self, announcer: object, what: Hashable) -> None:
        if self._announcer is None or self._announcer is announcer:  # Each engine of a Step says the same.
            self.meet("its next microbatch")
            for party in self._parties:
                party.history.enter((what, self._announcer is None, torch.is_grad_enabled()))
            self._announcer = announcer

    def take(self, party: _Party, what: str) -> None:
        if not party.running:
            return
        if self.parting is not None:  # The user's code may have caught the error.
            raise StepError(self.parting)
        turn = (*party.notes, what)
        party.notes.clear()
        if (predicted := party.history.predicted()) != turn:
            party.asked.add(party.taken)
            self._ask(party, turn, predicted)
        party.history.add(turn)
        party.taken += 1

    def _ask(self, party: _Party, turn: Turn, predicted: Turn | None) -> None:
        """Return once all of the party have asked about this same turn."""
        self._check()
        store, size, key = self.control.store, len(party.ranks), self._key(party, party.taken)
        own = [self.control.rank, list(turn)]
        first = json.loads(store.compare_set(key, "", json.dumps(own)))
        if first[1] != own[1]:
            self._object(store, party, party.taken, own)
            raise self._part(first, own)
        if first == own:
            self._own_keys += [key, f"{key}/count", f"{key}/other"]
        started, pause, count = time.monotonic(), size / 20_000, store.add(f"{key}/count", 1)
        suspects = first == own and predicted is not None
        while count < size:
            self._check()
            time.sleep(pause)
            pause, waited = min(pause * 1.5, max(size / 5000, 0.01)), time.monotonic() - started
            if suspects and waited > _SUSPECT_AFTER:
                store.append(self._key(party, "open"), f"{party.taken} ")  # type: ignore[attr-defined]
                self._own_keys.append(self._key(party, "open"))
                suspects = False
            if waited > self.control.timeout.total_seconds():
                raise StepError(f"The other ranks did not reach {turn[0]} in {waited:.0f} s.")
            count = store.add(f"{key}/count", 0)
        if count > size:
            rank, other = json.loads(store.get(f"{key}/other"))
            raise self._part(own, [rank, other or predicted])

    def _object(self, store: dist.Store, party: _Party, position: int, own: list[Any]) -> None:
        key = self._key(party, position)
        store.compare_set(f"{key}/other", "", json.dumps(own))
        store.add(f"{key}/count", len(party.ranks) + 1)

    def _part(self, one: list[Any], other: list[Any]) -> StepError:
        (rank, turn), (other_rank, other_turn) = sorted([one, other], key=lambda told: int(told[0]))
        pairs = itertools.zip_longest(turn, other_turn, fillvalue="its next call")
        what, other_what = next(pair for pair in pairs if pair[0] != pair[1])
        self.parting = (
            f"The ranks ran different FSDP units or ZeRO 3 modules, or in different orders: rank {rank} came to {what} "
            f"where rank {other_rank} came to {other_what}. Run each on every rank, in every microbatch: give an idle "
            "one a dummy input and add 0 × its output, or under FSDP leave it in the root unit."
        )
        return StepError(self.parting)

    @property
    def is_running(self) -> bool:
        return any(party.running for party in self._parties)

    def count(self) -> int:
        return sum(party.taken for party in self._parties)

    def answer(self, store: dist.Store) -> None:
        """For a side thread: object to the turns that others ask about, and that this rank took as predicted."""
        for party in self._parties:
            if store.check([key := self._key(party, "open")]):
                for position in map(int, store.get(key).split()):
                    if position < party.taken and position not in party.asked:
                        self._object(store, party, position, [self.control.rank, None])

    def end(self) -> None:
        """Once all ranks have left the attempt."""
        parties, self._parties = self._parties, []
        for party in parties:
            party.start(keep=self.succeeded)
        with contextlib.suppress(RuntimeError):  # Not every store can delete.
            for key in self._own_keys if self.control.fatal_reason is None else ():
                self.control.store.delete_key(key)

    def _key(self, party: _Party, part: object) -> str:
        return f"{self._attempt}/turns/{party.name}/{part}"


@contextlib.contextmanager
def taken(control: Control, check: Callable[[], None]) -> Iterator[Turns]:
    """Around an attempt, until all ranks know how it has ended."""
    global current
    before, turns = current, Turns(control, check)
    current = turns
    try:
        yield turns
    finally:
        current = before
        turns.end()


@contextlib.contextmanager
def among(ranks: Ranks, groups: Iterable[dist.ProcessGroup]) -> Iterator[Note]:
    """Around the passes of a model whose units these ranks share, and send over these groups.

    Yields a function to call with what a unit is about to do, before it communicates.
    """
    turns = current
    if turns is None or len(ranks) < 2:
        yield lambda _: None
        return
    party = turns.join(ranks)
    party.groups.update(group.group_name for group in groups)
    party.running += 1
    notes, model = party.notes, party.running
    try:
        yield notes.append if model == 1 else lambda what: notes.append(f"{what} in sharded model {model}")
        turns.meet("the end of its microbatches", within=party)
    finally:
        party.running -= 1


def are_taken() -> bool:
    return current is not None and current.is_running


def can_take(ranks: Ranks) -> bool:
    """Whether these ranks are all in the attempt under way."""
    return current is not None and set(current.control.ranks).issuperset(ranks)


def meet(where: str) -> None:
    """A turn without a collective, for a rank that may next wait in a way that is no turn."""
    if current is not None:
        current.meet(where)


def announce(announcer: object, what: Hashable) -> None:
    """Before a microbatch or a schedule, with what all ranks know of it. Another number of them is then no surprise."""
    if current is not None:
        current.announce(announcer, what)


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Around collectives that nobody waits for yet, and that each rank starts at a moment of its own."""
    turns = current
    if turns is not None:
        turns._aside = True
    try:
        yield
    finally:
        if turns is not None:
            turns._aside = False


def unit_name(path: str, module: object) -> str:
    return f"'{path}'" if path else f"the root {type(module).__name__}"
