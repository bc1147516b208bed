"""A private CPU channel on which the ranks of one model agree, apart from the groups that carry the training."""

from __future__ import annotations

import contextlib
import json
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from truestep._comm import c10d, rendezvous
from truestep._comm.c10d import Ranks
from truestep._comm.tree import WIDTH, Bell, Tree
from truestep._errors import StepError, name_ranks, summary

_SLOTS = 52
# In place of a topic's checksum, and above any.
_ELSEWHERE = 2**32
_SHORTEST_TIMEOUT = timedelta(minutes=30)
_FATAL_REASON = "verdict"
# Seconds within which all connections of a process that has ended are seen to close.
_CLOSING = 0.5
_PROBE_EVERY = 2.0
# A wait returns to Python this often, where signal handlers can run.
_SLICE = timedelta(seconds=0.1)

_controls: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[Ranks, Control]] = weakref.WeakKeyDictionary()


def control_of(ranks: Iterable[int]) -> Control:
    """The channel of these ranks, which all of them open together on first use and share from then on."""
    members = tuple(sorted(ranks))
    if len(members) == 1:
        return Control(members)
    known = _controls.setdefault(c10d.world(), {})
    if members not in known:
        known[members] = Control(members)
    return known[members]


def open_controls() -> list[Control]:
    """The channels between several ranks that this rank has in the current world."""
    return list(_controls.get(c10d.world(), {}).values()) if c10d.is_running() else []


class Attendant:
    """Follows one rank's exchanges, and may mend one that another rank has not come to. This one does nothing."""

    def waiting(self) -> None:
        """An exchange is about to open."""

    def met(self) -> None:
        """All ranks have come to it."""

    def catch_up(self, *, called_off: bool) -> bool:
        """Some rank has not. Returns whether this one has since done what that one may have been waiting for."""
        return False


class Control:
    """Small collectives over a tree of gloo groups that torch's dispatcher never sees. With one rank they are local.

    Every exchange opens with an all-reduce of one fixed size that carries its topic. Ranks that have gone separate
    ways therefore get an error, where collectives of different sizes would abort the process.
    """

    # Every exchange of this process carries it, whatever its topic.
    note: ClassVar[int] = 0

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.size = len(ranks)
        self.rank = c10d.own_rank()
        self.index = ranks.index(self.rank)
        self.attempts = 0
        self.in_attempt = False
        # Seconds that this rank has spent blocked in exchanges, in all.
        self.waited = 0.0
        self.fatal_reason: str | None = None
        # The largest note that any exchange has brought, and their number.
        self.heard = self.exchanges = 0
        self.attendant = Attendant()
        # Held by the thread that is in an exchange.
        self._turn = threading.RLock()
        self._groups: dict[Ranks, dist.ProcessGroup] = {}
        if self.size > 1:
            self._connect()

    def _connect(self) -> None:
        self.timeout = max(_SHORTEST_TIMEOUT, c10d.timeout_of(c10d.world()))
        _require_real_ranks()
        self._tree = Tree(self.ranks, self.index, self.timeout)
        self.store: dist.Store = self._tree.store
        # Rung when an attempt has failed, so that nobody needs to poll the store.
        self.alarm = Bell(self._tree, tag=1)
        # Why a neighbour gave up. Without it, that rank would look the same as a lost one.
        self._last_words = Bell(self._tree, tag=2, length=2400)
        self._giving_up = threading.RLock()
        self._next_probe, self._seen_closed = time.monotonic() + _PROBE_EVERY, False
        self._stores: dict[Ranks, dist.Store] = {}
        self.maximum("connecting", [])

    def require_idle(self, topic: str) -> None:
        if self.in_attempt:
            raise RuntimeError(
                f"This rank is {topic} inside loss_fn, which ranks may run different numbers of times. "
                "Do that before or after the step."
            )

    def maximum(self, topic: str, values: Sequence[int]) -> list[int]:
        """The largest of each value over the ranks, in one collective. `topic` completes "This rank is ..."."""
        self.require_idle(topic)
        if self.size == 1:
            return list(values)
        code, is_second_try = zlib.crc32(topic.encode()), False
        while True:
            self.attendant.waiting()
            highest, lowest, note, is_last, *agreed = self._open([code, -code, self.note, is_second_try, *values])
            if highest == -lowest:
                self.heard = max(self.heard, note)
                self.attendant.met()
                return agreed[: len(values)]
            if highest == _ELSEWHERE:
                reason = self._why_called_off()
                if not self.attendant.catch_up(called_off=True):
                    raise StepError(
                        f"{reason} This call has changed nothing, and the process groups can still be used."
                    )
            elif is_last:
                raise StepError(
                    f"Rank {self.rank} is {topic} while another rank is doing something else. Every rank of the group "
                    "must make the same truestep calls in the same order, also when it has no rows or no gradients."
                )
            else:  # One rank may be in a signal's handler that another has yet to run.
                self.attendant.catch_up(called_off=False)
                is_second_try = True

    def _open(self, values: list[int]) -> list[int]:
        slots = torch.tensor([*values, *[0] * (_SLOTS - len(values))], device=c10d.CPU)
        with self._turn:
            agreed: list[int] = self._all_reduce(slots, dist.ReduceOp.MAX).tolist()
            self.exchanges += 1
        return agreed

    @staticmethod
    def reason_key(exchange: int) -> str:
        """Where the store has why an exchange is called off."""
        return f"called off/{exchange}"

    def call_off(self, exchange: int) -> None:
        """For a side thread, once the store has the reason: answer the others in place of a rank that will not come."""
        if self._turn.acquire(blocking=False):
            try:
                if exchange == self.exchanges:
                    self._open([_ELSEWHERE])
            finally:
                self._turn.release()

    def _why_called_off(self) -> str:
        try:
            return self.store.get(self.reason_key(self.exchanges - 1)).decode()
        except RuntimeError:  # The rank that has left may have hosted the store.
            return "Another rank has left its loop."

    def maximum_of(self, topic: str, tensor: torch.Tensor) -> torch.Tensor:
        """The same for a CPU tensor whose size the ranks already agree on."""
        self.maximum(topic, [])
        return tensor if self.size == 1 else self._all_reduce(tensor, dist.ReduceOp.MAX)

    def sum_of(self, topic: str, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks of such a tensor, in place. Every rank gets the same bits."""
        self.maximum(topic, [])
        return tensor if self.size == 1 else self._all_reduce(tensor, dist.ReduceOp.SUM)

    def gather_bytes(self, topic: str, payload: bytes) -> list[bytes]:
        """Every rank's payload, in the order of `ranks`."""
        lengths = torch.zeros(self.size, dtype=torch.int64, device=c10d.CPU)
        lengths[self.index] = len(payload)
        ends = [0, *self.maximum_of(topic, lengths).cumsum(0).tolist()]
        joined = bytearray(ends[-1])
        joined[ends[self.index] : ends[self.index + 1]] = payload
        if joined and self.size > 1:
            self._all_reduce(torch.frombuffer(joined, dtype=torch.uint8), dist.ReduceOp.SUM)
        return [bytes(joined[ends[i] : ends[i + 1]]) for i in range(self.size)]

    def send_bytes(self, topic: str, payload: bytes, *, sender: int, receiving: bool) -> bytes:
        """The payload of the rank at index `sender`, on those that are `receiving`. It crosses only their branches."""
        wanted = torch.zeros(self.size + 1, dtype=torch.int64, device=c10d.CPU)
        wanted[self.index], wanted[-1] = receiving, len(payload)
        *flags, length = self.maximum_of(topic, wanted).tolist()
        message = bytearray(payload if self.index == sender else b"")
        if self.size > 1 and length:
            with self._turn:
                self._wait(self._tree.send(message, length, sender, [index for index, on in enumerate(flags) if on]))
        return bytes(message) if receiving else b""

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Every rank's JSON value, in the order of `ranks`."""
        payload = b"" if value is None else json.dumps(value).encode()
        return [json.loads(item) if item else None for item in self.gather_bytes(topic, payload)]

    @contextlib.contextmanager
    def raise_on_all(self, topic: str, kind: type[Exception] = StepError) -> Iterator[None]:
        """Run local code so that an exception on any rank is raised on all: there as itself, elsewhere as `kind`."""
        error = None
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as caught:
            error = caught
        if self.maximum(topic, [error is not None])[0]:
            raise self.share(error, kind)

    def agree(self, topic: str, propose: Callable[[], Mapping[str, int]], keys: Sequence[str]) -> dict[str, int]:
        """`raise_on_all` and `maximum` in one collective: the largest value proposed for each key, 0 by default."""
        proposed: Mapping[str, int] = {}
        error = None
        try:
            proposed = propose()
        except BaseException as caught:
            error = caught
        failed, *agreed = self.maximum(topic, [error is not None, *(proposed.get(key, 0) for key in keys)])
        if failed:
            raise self.share(error)
        return dict(zip(keys, agreed, strict=True))

    def share(self, error: BaseException | None, kind: type[Exception] = StepError) -> BaseException:
        """What this rank should raise, once all ranks know that at least one has an error."""
        messages = self.gather("reporting an error", None if error is None else summary(error))
        if error is not None:
            return error
        rank, message = next((rank, text) for rank, text in zip(self.ranks, messages, strict=True) if text)
        return kind(f"Failed on rank {rank}: {message}")

    def groups_for(
        self, wanted: Iterable[Ranks], known: Mapping[Ranks, dist.ProcessGroup]
    ) -> dict[Ranks, dist.ProcessGroup]:
        """A process group for each sorted set of ranks, made unless it is known. Each rank names the sets it is in."""
        sets = sorted({ranks for ranks in wanted if len(ranks) > 1})
        # One member speaks for a set, so that what is gathered stays linear in the number of ranks.
        missing = [r for r in sets if r[0] == self.rank and r not in known and r not in self._groups]
        if self.maximum("making process groups", [bool(missing)])[0]:
            for asked in self.gather("making process groups", missing or None):
                for ranks in asked or ():
                    self._make_group(tuple(ranks))
        return {ranks: known[ranks] if ranks in known else self._groups[ranks] for ranks in sets}

    def _make_group(self, ranks: Ranks) -> None:
        count = None
        if self.size < dist.get_world_size():
            (count,) = self.maximum("making process groups", [c10d.group_count()])
        if (group := c10d.new_group(ranks, dist.PrefixStore("groups", self.store), agreed_count=count)) is not None:
            self._groups[ranks] = group

    def store_for(self, ranks: Ranks) -> dist.Store:
        """A store for what these ranks tell each other in every step. Each rank names the one set it is in.

        The job's store would have to serve all sets, so the first rank of each hosts one.
        """
        if len(ranks) in (1, self.size):
            return self.store
        topic, own, offer = "opening stores", rendezvous.own_host(self.store), None
        hosts = dict(zip(self.ranks, self.gather(topic, own), strict=True))
        address = rendezvous.address_among(own, (rendezvous.Host(*hosts[rank]) for rank in ranks))
        with self.raise_on_all(topic):
            if self.rank == ranks[0] and ranks not in self._stores and address is not None:
                self._stores[ranks] = server = rendezvous.serve_store(address, self.timeout)
                offer = address, server.port
        offer = self.gather(topic, offer)[self.ranks.index(ranks[0])]
        with self.raise_on_all(topic):
            if offer is not None and ranks not in self._stores:
                self._stores[ranks] = dist.TCPStore(*offer)
        return self._stores.get(ranks, self.store)

    def lost(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` that are this rank's neighbours in the tree, and whose connection has closed without a word.

        Unlike silence, that cannot be mistaken for slowness.
        """
        closed = {self.ranks[other] for other in self._tree.neighbours if self._tree.is_closed(other)}
        closed -= {self.ranks[other] for other in self._last_words.heard()}
        return sorted(closed.intersection(ranks)) if closed else []

    def is_broken(self) -> bool:
        """Whether a rank has given up or was lost, as far as this one can see. It is cheap enough to ask often."""
        if self.fatal_reason is not None or self._last_words.heard():
            return True
        if time.monotonic() < self._next_probe:
            return False
        # A rank that has finished the job's last exchange may exit a moment before this one has.
        seen_before, self._seen_closed = self._seen_closed, any(map(self._tree.is_closed, self._tree.successors))
        self._next_probe = time.monotonic() + (_CLOSING if self._seen_closed else _PROBE_EVERY)
        return seen_before and self._seen_closed

    def give_up(self, reason: str, store: dist.Store | None) -> StepError:
        """End this channel for good. The first reason that any rank leaves in the store is the one that all report."""
        with self._giving_up:
            if self.fatal_reason is None:
                with contextlib.suppress(RuntimeError):  # The lost rank may be the one that hosted the store.
                    reason = reason if store is None else store.compare_set(_FATAL_REASON, "", reason).decode()
                self.fatal_reason = reason
                self._last_words.ring(reason)
                self._tree.sever()
        return StepError(f"{self.fatal_reason} The process groups cannot be used again: restart from a checkpoint.")

    def diagnose(self, error: BaseException, store: dist.Store, otherwise: str = "") -> str:
        """Why the ranks cannot go on. `store` is the calling thread's own connection."""
        # A lost rank in another branch must first be missed there.
        deadline = time.monotonic() + (_CLOSING if self.size <= WIDTH else _PROBE_EVERY + 3 * _CLOSING)
        while True:
            lost = self.lost(self.ranks)
            with self._giving_up:
                if known := self.fatal_reason or next(iter(self._last_words.heard().values()), None):
                    return known
            if lost:
                with_store = lost[0] == 0 and not _answers(store)
                who = "rank 0, and the store with it" if with_store else name_ranks(lost)
                return f"Lost {who}: killed, crashed or exited while the others were still training."
            if time.monotonic() > deadline:
                return f"{otherwise or f'Rank {self.rank} could not reach the others'} ({summary(error)})."
            time.sleep(0.01)

    def _all_reduce(self, tensor: torch.Tensor, op: Any) -> torch.Tensor:
        with self._turn:
            self._wait(self._tree.all_reduce(tensor, op))
        return tensor

    def _wait(self, works: Iterator[Any]) -> None:
        if self.fatal_reason is not None:
            raise self.give_up(self.fatal_reason, self.store)
        started = time.monotonic()
        try:
            for work in works:
                while not _ends_soon(work):
                    if self.is_broken():
                        raise RuntimeError("connection closed")
        except RuntimeError as error:
            raise self.give_up(self.diagnose(error, self.store), self.store) from error
        except BaseException as error:
            # An exchange that is left half done can be neither finished nor begun again.
            self.give_up(f"Rank {self.rank} was interrupted while it waited for the others ({summary(error)}).", None)
            raise
        finally:
            now = time.monotonic()
            self.waited += now - started
        self._next_probe, self._seen_closed = now + _PROBE_EVERY, False


def _ends_soon(work: Any) -> bool:
    """A collective, unlike a send or a receive, runs on unharmed after a wait for it has timed out."""
    try:
        work.wait(_SLICE)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()
    return True


def _require_real_ranks() -> None:
    if dist.get_backend() == "fake":
        raise StepError(
            "truestep needs answers from the other ranks, and torch's fake process group has none. Run real ranks "
            "(gloo needs no GPU), or one process without a process group."
        )


def _answers(store: dist.Store) -> bool:
    try:
        store.check([_FATAL_REASON])
    except RuntimeError:
        return False
    return True
