"""Process groups: their ranks, their backends, and making new ones."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from truestep._compat import torch_names

Group: TypeAlias = "dist.ProcessGroup | DeviceMesh"
Ranks: TypeAlias = tuple[int, ...]

CPU = torch.device("cpu")
# No program sends under this tag, so a receive that waits on it is never matched.
UNUSED_TAG = 0x7E57E9


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_rank() -> int:
    return dist.get_rank() if is_running() else 0


def world() -> dist.ProcessGroup:
    return distributed_c10d._get_default_group()


def world_ranks() -> Ranks:
    return tuple(range(dist.get_world_size())) if is_running() else (0,)


def world_size() -> int:
    return dist.get_world_size() if is_running() else 1


def all_groups() -> list[dist.ProcessGroup]:
    return list(distributed_c10d._world.pg_map)


def world_store() -> dist.Store:
    store: dist.Store = distributed_c10d._get_default_store()
    return store


def ranks_of(group: Group, keyword: str = "group") -> Ranks:
    """The global ranks of a group that this rank belongs to, in the group's own order."""
    if isinstance(group, DeviceMesh):
        ranks = tuple(group.mesh.flatten().tolist())
    elif isinstance(group, dist.ProcessGroup):
        ranks = tuple(dist.get_process_group_ranks(group))
    elif isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        ranks = ()
    else:
        raise TypeError(f"{keyword}= takes a ProcessGroup or a DeviceMesh, not {type(group).__name__}.")
    if own_rank() not in ranks:
        raise ValueError(f"Rank {own_rank()} is not in the group given as {keyword}=. Give each rank its own group.")
    return ranks


def process_groups(group: Group) -> list[dist.ProcessGroup]:
    """The process groups that a group brings with it: itself, or one for each dimension of a mesh."""
    return group.get_all_groups() if isinstance(group, DeviceMesh) else [group]


def backends(group: dist.ProcessGroup) -> dict[str, Any]:
    """A group's backend for each type of device that it carries."""
    return {device.type: group._get_backend(device) for device in group._device_types}


def require_names() -> None:
    """Raise unless torch's backends have the private names that are read and set on them."""
    native: Any = torch._C._distributed_c10d
    torch_names.GLOO_BACKEND.require(native.ProcessGroupGloo)
    torch_names.GLOO_OPTIONS.require(native.ProcessGroupGloo._Options)
    torch_names.PROCESS_GROUP.require(native.ProcessGroup)
    torch_names.BACKEND_OPTIONS.require(native.Backend.Options)
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        torch_names.DEBUG_BACKEND.require(native._ProcessGroupWrapper)


def is_gloo(backend: object) -> bool:
    return isinstance(getattr(backend, "wrapped_pg", backend), dist.ProcessGroupGloo)


def is_lazy_gloo(backend: object) -> bool:
    """Whether it connects two ranks only when they first talk."""
    return is_gloo(backend) and os.environ.get("TORCH_GLOO_LAZY_INIT", "").lower() in ("1", "y", "yes", "t", "true")


def accelerator() -> torch.device:
    """This rank's current accelerator, or the CPU where there is none."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return CPU if device is None else torch.device(device.type, torch.accelerator.current_device_index())


def carrier(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Where a tensor of `device` must be to cross `group`: an NCCL-only group cannot carry offloaded gradients."""
    carried = {device.type for device in group._device_types}
    if device.type in carried or not carried:
        return device
    return accelerator() if device.type == "cpu" else CPU


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    limits = (getattr(getattr(backend, "options", None), "_timeout", None) for backend in backends(group).values())
    return max((limit for limit in limits if limit is not None), default=timedelta(0))


def group_count() -> int:
    return len(distributed_c10d._world.pg_names)


def new_group(ranks: Sequence[int], store: dist.Store, *, agreed_count: int | None) -> dist.ProcessGroup | None:
    """Make a group whose members meet in `store`; None on a rank outside it.

    The whole world calls this, or else only the members do and pass the largest `group_count()` among them.
    """
    timeout = timeout_of(world()) or None
    with _meeting_in(store):
        if agreed_count is None:
            group = dist.new_group(list(ranks), timeout=timeout)
        else:
            with _as_many_groups_as(agreed_count), _without_splitting() as device:
                group = dist.new_group(list(ranks), timeout=timeout, use_local_synchronization=True, device_id=device)
    return group if isinstance(group, dist.ProcessGroup) else None


@contextlib.contextmanager
def _meeting_in(store: dist.Store) -> Iterator[None]:
    """After a restart, the world's store still has the addresses that a group of the same name left there."""
    known = distributed_c10d._world.pg_map
    before = known[world()]
    known[world()] = before[0], store
    try:
        yield
    finally:
        known[world()] = before


@contextlib.contextmanager
def _as_many_groups_as(count: int) -> Iterator[None]:
    # torch names a locally made group after the number of groups that the rank has. Members that differ in that
    # number would wait for each other under different names.
    names: dict[Any, Any] = distributed_c10d._world.pg_names
    fillers = [object() for _ in range(count - len(names))]
    names.update(dict.fromkeys(fillers, ""))
    try:
        yield
    finally:
        for filler in fillers:
            del names[filler]


@contextlib.contextmanager
def _without_splitting() -> Iterator[torch.device | None]:
    """In a world that is bound to a device, a new group splits the world's communicator, which takes all its ranks."""
    device, world().bound_device_id = world().bound_device_id, None
    try:
        yield device
    finally:
        world().bound_device_id = device


def sever(backend: Any) -> None:
    """Break a backend's connections, so that every rank that waits in it raises."""
    if not is_gloo(backend):
        with contextlib.suppress(RuntimeError):
            backend.abort()
        return
    # gloo's abort() leaves pending calls waiting, but a receive that times out closes all its connections.
    for _ in range(backend.size()):
        try:
            work = backend.recv_anysource([torch.zeros(1, device=CPU)], UNUSED_TAG)
        except RuntimeError:
            continue  # A lazy group asks the store, which may be gone, once for each rank that it has yet to meet.
        with contextlib.suppress(RuntimeError):
            work.wait(timedelta(milliseconds=1))
        return
