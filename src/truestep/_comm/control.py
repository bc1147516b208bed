"""A private CPU channel on which the ranks of one model agree, apart from the groups that carry the training."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from truestep._comm import c10d
from truestep._comm.c10d import Ranks
from truestep._errors import StepError, name_ranks, summary

_SLOTS = 48
# The tag of what `send_bytes` sends.
_BYTES = 1
_SHORTEST_TIMEOUT = timedelta(minutes=30)
_FATAL_REASON = "verdict"
# Seconds within which all connections of a process that has ended are seen to close.
_CLOSING = 0.5

_controls: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[Ranks, Control]] = weakref.WeakKeyDictionary()
_connections: Counter[Ranks] = Counter()


def control_of(ranks: Iterable[int]) -> Control:
    """The channel of these ranks, which all of them open together on first use and share from then on."""
    members = tuple(sorted(ranks))
    if len(members) == 1:
        return Control(members)
    known = _controls.setdefault(c10d.world(), {})
    if members not in known:
        known[members] = Control(members)
    return known[members]


class Control:
    """Small collectives over a gloo backend that torch's dispatcher never sees. With one rank they are local.

    Every exchange opens with an all-reduce of one fixed size that carries its topic. Ranks that have gone separate
    ways therefore get an error, where collectives of different sizes would abort the process.
    """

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
        self._groups: dict[Ranks, dist.ProcessGroup] = {}
        if self.size > 1:
            self._connect()

    def _connect(self) -> None:
        self.timeout = max(_SHORTEST_TIMEOUT, c10d.timeout_of(c10d.world()))
        # The launcher's store outlives a restart of the job, and so would keys under a fixed name.
        _connections[self.ranks] += 1
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"truestep/{zlib.crc32(repr(self.ranks).encode())}/{restart}/{_connections[self.ranks]}"
        self.store: dist.Store = dist.PrefixStore(prefix, c10d.world_store())
        _require_real_ranks()
        with _without_preempting():
            self._backend: Any = dist.ProcessGroupGloo(self.store, self.index, self.size, self.timeout)
        (nonce,) = self.maximum("connecting", [secrets.randbits(62)])
        self.store = dist.PrefixStore(str(nonce), self.store)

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
        code = zlib.crc32(topic.encode())
        slots = torch.tensor([code, -code, *values, *[0] * (_SLOTS - len(values))], device=c10d.CPU)
        highest, lowest, *agreed = self._all_reduce(slots, dist.ReduceOp.MAX).tolist()
        if highest != -lowest:
            raise StepError(
                f"Rank {self.rank} is {topic} while another rank is doing something else. Every rank of the group "
                "must make the same truestep calls in the same order, also when it has no rows or no gradients."
            )
        return agreed[: len(values)]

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
        """The payload of the rank at index `sender`, on the ranks that are `receiving`. It goes to no others."""
        wanted = torch.zeros(self.size + 1, dtype=torch.int64, device=c10d.CPU)
        wanted[self.index], wanted[-1] = receiving, len(payload)
        *receivers, length = self.maximum_of(topic, wanted).tolist()
        if self.index == sender:
            sent = torch.frombuffer(bytearray(payload), dtype=torch.uint8)
            self._wait(lambda: [self._backend.send([sent], index, _BYTES) for index, on in enumerate(receivers) if on])
        received = bytearray(length if receiving else 0)
        if receiving:
            self._wait(lambda: [self._backend.recv([torch.frombuffer(received, dtype=torch.uint8)], sender, _BYTES)])
        return bytes(received)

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
        except Exception as caught:
            error = caught
        if self.maximum(topic, [error is not None])[0]:
            raise self.share(error, kind)

    def agree(self, topic: str, propose: Callable[[], Mapping[str, int]], keys: Sequence[str]) -> dict[str, int]:
        """`raise_on_all` and `maximum` in one collective: the largest value proposed for each key, 0 by default."""
        proposed: Mapping[str, int] = {}
        error = None
        try:
            proposed = propose()
        except Exception as caught:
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
        if (group := c10d.new_group(ranks, agreed_count=count)) is not None:
            self._groups[ranks] = group

    def lost(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` whose connection has closed. Unlike silence, that cannot be mistaken for slowness."""
        closed = []
        for rank in ranks:
            try:
                if rank != self.rank:
                    self._backend.recv([torch.zeros(1, device=c10d.CPU)], self.ranks.index(rank), c10d.UNUSED_TAG)
            except RuntimeError:
                closed.append(rank)
        return closed

    def read_fatal_reason(self, store: dist.Store) -> str | None:
        return store.get(_FATAL_REASON).decode() if store.check([_FATAL_REASON]) else None

    def give_up(self, reason: str, store: dist.Store) -> StepError:
        """End this channel for good. The first reason that any rank gives is the one that all ranks report."""
        if self.fatal_reason is None:
            with contextlib.suppress(RuntimeError):  # The lost rank may be the one that hosted the store.
                reason = store.compare_set(_FATAL_REASON, "", reason).decode()
            self.fatal_reason = reason
            c10d.sever(self._backend)
        return StepError(f"{self.fatal_reason} The process groups cannot be used again: restart from a checkpoint.")

    def diagnose(self, error: BaseException, store: dist.Store, otherwise: str = "") -> str:
        """Why the ranks cannot go on. `store` is the calling thread's own connection."""
        deadline = time.monotonic() + _CLOSING
        while not (lost := self.lost(self.ranks)) and time.monotonic() < deadline:
            time.sleep(0.01)
        if not lost:
            return f"{otherwise or f'Rank {self.rank} could not reach the others'} ({summary(error)})."
        how = "killed, crashed or exited while the others were still training."
        if lost[0] != 0 or _answers(store):
            return f"Lost {name_ranks(lost)}: {how}"
        # With no store to agree in, a rank that gave up a moment ago looks the same as the one that was lost.
        also = f" No answer from {name_ranks(lost[1:])} either, perhaps for that reason." if lost[1:] else ""
        return f"Lost rank 0, and the store with it: {how}{also}"

    def _all_reduce(self, tensor: torch.Tensor, op: Any) -> torch.Tensor:
        self._wait(lambda: [self._backend.allreduce(tensor, op)])
        return tensor

    def _wait(self, start: Callable[[], list[Any]]) -> None:
        if self.fatal_reason is not None:
            raise self.give_up(self.fatal_reason, self.store)
        started = time.perf_counter()
        try:
            for work in start():
                work.wait()
        except RuntimeError as error:
            raise self.give_up(self.fatal_reason or self.diagnose(error, self.store), self.store) from error
        finally:
            self.waited += time.perf_counter() - started


@contextlib.contextmanager
def _without_preempting() -> Iterator[None]:
    """Threads that start in here do not displace a running one when they wake.

    On a full machine gloo's would displace the thread that holds its lock, and then spin until the next tick.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has the policy.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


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
