"""A tree of small gloo groups, so that a rank's connections and an exchange's hops grow with the log of the ranks.

Four ranks in a row form a group. The first of each joins three other firsts in a group one level up, and so on. Ranks
are named by their index.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from truestep._comm import c10d, rendezvous
from truestep._comm.c10d import Ranks
from truestep._compat import assign

WIDTH = 4


def groups_of(index: int, size: int) -> list[range]:
    """The groups of one rank, from the lowest. It is the first member of all but the last."""
    groups, stride = [], 1
    while stride < size and index % stride == 0:
        first = index - index % (stride * WIDTH)
        groups.append(range(first, min(first + stride * WIDTH, size), stride))
        stride *= WIDTH
    return [members for members in groups if len(members) > 1]


def successors_of(index: int, size: int) -> list[int]:
    """The next member of each group. If each rank watches these, any lost rank or set of ranks is seen."""
    return [members[(members.index(index) + 1) % len(members)] for members in groups_of(index, size)]


def all_reduce_route(index: int, size: int) -> list[tuple[str, range]]:
    """The collectives by which one rank takes part in an all-reduce: up to the highest group, and down again."""
    groups = groups_of(index, size)
    lower = [members for members in groups if members.step * WIDTH < size]
    up, down = [("reduce", members) for members in lower], [("broadcast", members) for members in reversed(lower)]
    return [*up, *(("allreduce", members) for members in groups[len(lower) :]), *down]


def send_route(index: int, size: int, sender: int, receivers: Sequence[int]) -> list[tuple[range, int]]:
    """The broadcasts, each with its source, by which one rank helps a message on to its receivers."""
    route = []
    for members in groups_of(index, size):
        below = range(members.start, members[-1] + members.step)
        source = sender - sender % members.step if sender in below else members.start
        covered = range(source, source + members.step)
        if any(other not in covered and (other in below or sender in below) for other in receivers):
            route.append((members, source))
    # It must have arrived before it is passed on.
    return sorted(route, key=lambda hop: hop[1] == index)


class Tree:
    """One rank's connections. Its exchanges yield gloo's pending work, and go on once the caller has waited for it."""

    def __init__(self, ranks: Ranks, index: int, timeout: timedelta) -> None:
        self._index, self._size = index, len(ranks)
        groups = groups_of(index, self._size)
        children = [child for members in groups if members.start == index for child in members[1:]]
        shared = dist.PrefixStore(f"truestep/{zlib.crc32(repr(ranks).encode())}", c10d.world_store())
        meeting = rendezvous.Rendezvous(shared, ranks, index, timeout)
        self.store = meeting.join(groups[-1].start if index else None, children)
        self._backends = {members: self._connect(members, meeting.hosts(members), timeout) for members in groups}
        self._route = all_reduce_route(index, self._size)
        # For each rank that this one is connected to: the backend, and that rank's place in it.
        self.neighbours = {
            other: (backend, place)
            for members, backend in self._backends.items()
            for place, other in enumerate(members)
            if other != index
        }
        self.successors = successors_of(index, self._size)

    def _connect(self, members: range, hosts: list[rendezvous.Host], timeout: timedelta) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        place = members.index(self._index)
        store = dist.PrefixStore(f"group/{members.start}/{members.step}", self.store)
        with _without_preempting():
            options = gloo._Options()
            device = rendezvous.gloo_device(rendezvous.address_among(hosts[place], hosts))
            assign(options, _devices=[device], _threads=1, _timeout=timeout)
            return gloo(store, place, len(members), options)

    def all_reduce(self, tensor: torch.Tensor, op: Any) -> Iterator[Any]:
        """Each element is finished on one rank and copied from there, so all ranks get the same bits."""
        for kind, members in self._route:
            arguments = {"reduce": (0, op), "allreduce": (op,), "broadcast": (0,)}[kind]
            yield getattr(self._backends[members], kind)(tensor, *arguments)

    def send(self, message: bytearray, length: int, sender: int, receivers: Sequence[int]) -> Iterator[Any]:
        """Fills an empty `message` on the receivers, and on the ranks whose groups it crosses."""
        route = send_route(self._index, self._size, sender, receivers)
        message += bytes(length - len(message) if route else 0)
        for members, source in route:
            yield self._backends[members].broadcast(_as_tensor(message), members.index(source))

    def is_closed(self, neighbour: int) -> bool:
        backend, place = self.neighbours[neighbour]
        try:
            backend.recv([torch.zeros(1, device=c10d.CPU)], place, c10d.UNUSED_TAG)
        except RuntimeError:
            return True
        return False

    def sever(self) -> None:
        for backend in self._backends.values():
            c10d.sever(backend)


class Bell:
    """One short message to each neighbour, which any thread there can look for at no cost.

    The receives are posted ahead, and gloo's own thread fills their buffers. It has no way to ask whether a receive is
    complete without blocking, so a message ends in a mark.
    """

    def __init__(self, tree: Tree, tag: int, length: int = 0) -> None:
        self._neighbours, self._tag, self._length = tree.neighbours, tag, length
        self._listen()

    def _listen(self) -> None:
        self._inbox = {other: bytearray(self._length + 1) for other in self._neighbours}
        self._pending = [
            backend.recv([_as_tensor(self._inbox[other])], place, self._tag)
            for other, (backend, place) in self._neighbours.items()
        ]
        self._rung = False

    def heard(self) -> dict[int, str]:
        arrived = {other: message for other, message in self._inbox.items() if message[-1]}
        return {other: message[:-1].rstrip(b"\0").decode(errors="ignore") for other, message in arrived.items()}

    def ring(self, text: str = "") -> None:
        if self._rung:
            return
        message = _as_tensor(
            bytearray(text.encode(errors="replace")[: self._length].ljust(self._length, b"\0") + b"\1")
        )
        self._rung = True
        for backend, place in self._neighbours.values():
            with contextlib.suppress(RuntimeError):  # The others must hear it even if one is gone.
                self._pending.append(backend.send([message], place, self._tag))

    def reset(self) -> None:
        """Listen again. Only once this rank and all its neighbours have rung."""
        while self._pending:
            self._pending.pop().wait()
        self._listen()


def _as_tensor(buffer: bytearray) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)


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
