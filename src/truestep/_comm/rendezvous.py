"""How ranks find each other through the job's store, and the address at which they can be reached."""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from truestep._comm.c10d import Ranks
from truestep._errors import StepError, name_ranks


class Host(NamedTuple):
    name: str
    # The one from which it reaches the store. None for a store that is not on the network.
    address: str | None


def pauses(ranks: int) -> Iterator[float]:
    """Seconds between looks into the store. In the end all ranks together look 5,000 times a second, or each once."""
    longest = min(max(ranks / 5000, 0.02), 1.0)
    return itertools.accumulate(itertools.repeat(1.5), lambda pause, by: min(pause * by, longest), initial=0.0005)


class Rendezvous:
    """Gives the ranks a part of the store that no earlier run has used. Ranks are named by their index in `ranks`.

    A launcher's store outlives a restart, with all its keys, and no count of restarts is the same on every node. So the
    first rank draws a name, and it travels down a tree. A child trusts only an answer to the token that it has just
    drawn, and a parent answers each token that it finds until the child has signed in under the name.
    """

    def __init__(self, store: dist.Store, ranks: Ranks, index: int, timeout: timedelta) -> None:
        self._shared, self._ranks, self._index = store, ranks, index
        self._deadline = time.monotonic() + timeout.total_seconds()

    def join(self, parent: int | None, children: Sequence[int]) -> dist.Store:
        self._name = secrets.token_hex(8) if parent is None else self._ask(parent)
        self._store = dist.PrefixStore(self._name, self._shared)
        self._until(children, self._answer)
        self._store.set(f"host/{self._index}", json.dumps(own_host(self._shared)))
        return self._store

    def hosts(self, members: Sequence[int]) -> list[Host]:
        """Waits until the members have joined."""
        self._until(members, self._has_joined)
        return [Host(*json.loads(self._store.get(f"host/{member}"))) for member in members]

    def _ask(self, parent: int) -> str:
        token, key = secrets.token_hex(8), f"answer/{self._index}"
        self._shared.set(key, "none")
        self._shared.set(f"token/{self._index}", token)
        self._until([parent], lambda _: self._shared.get(key).decode().startswith(token))
        return self._shared.get(key).decode().removeprefix(token)

    def _answer(self, child: int) -> bool:
        if self._has_joined(child):
            return True
        if self._shared.check([f"token/{child}"]):
            self._shared.set(f"answer/{child}", self._shared.get(f"token/{child}").decode() + self._name)
        return False

    def _has_joined(self, member: int) -> bool:
        return self._store.check([f"host/{member}"])

    def _until(self, awaited: Sequence[int], is_done: Callable[[int], bool]) -> None:
        # The store's own wait would not return to Python for a signal.
        pause = pauses(len(self._ranks))
        while awaited := [member for member in awaited if not is_done(member)]:
            if time.monotonic() > self._deadline:
                missing = name_ranks([self._ranks[member] for member in awaited])
                raise StepError(
                    f"Rank {self._ranks[self._index]} waited in vain for {missing}. Every rank of the group must build "
                    "the Layout or the Step."
                )
            time.sleep(next(pause))


def own_host(store: dist.Store) -> Host:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return Host(socket.gethostname(), _address_towards(store.host) if isinstance(store, dist.TCPStore) else None)


def address_among(own: Host, others: Iterable[Host]) -> str | None:
    """Where the others can reach this rank, if that is known. Beside the store, it may reach the store by loopback."""
    if own.address is None or not _is_loopback(own.address):
        return own.address
    others = list(others)
    if remote := next((host.address for host in others if host.address and not _is_loopback(host.address)), None):
        return _address_towards(remote)
    return own.address if all(host.name == own.name for host in others) else None


def gloo_device(address: str | None) -> Any:
    """Left to itself gloo takes the address of the host's name, which other hosts often cannot reach.

    It is never lazy: a connection that is first made when a rank is sought would wait for that rank.
    """
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        return dist.ProcessGroupGloo.create_device(interface=interface, lazy_init=False)
    if address is None:
        return dist.ProcessGroupGloo.create_default_device(lazy_init=False)
    return dist.ProcessGroupGloo.create_device(hostname=address, lazy_init=False)


def serve_store(address: str, timeout: timedelta) -> dist.TCPStore:
    """A new store, which listens at that address alone."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _address_towards(host: str) -> str | None:
    with contextlib.suppress(OSError):
        # gloo needs one family on all ranks, so IPv4 goes first whatever each host prefers.
        for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # This only looks the route up. Nothing is sent.
                return str(probe.getsockname()[0])
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
