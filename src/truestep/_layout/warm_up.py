"""Making a group's first calls before the first step.

NCCL connects and allocates when a group first makes a kind of call, or one of a size that takes another algorithm.
Meanwhile the host waits for all members. In mid-backward a member may itself be waiting for this rank in another group,
and torch's cache may hold all of the device's memory.

A lazy gloo group is connected too. Severing it after a lost rank would start the connections that it lacks, and gloo
aborts the process when one of those completes after the group was closed.
"""

from __future__ import annotations

import enum
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import torch
import torch.distributed as dist

from truestep._comm import c10d, wire
from truestep._comm.c10d import Ranks
from truestep._comm.control import Control
from truestep._engines.base import Dtypes, Wrapping
from truestep._layout.local_layout import LocalLayout, LocalParam
from truestep._layout.sync import Routes
from truestep._torch import dtensor

_TOPIC = "connecting process groups"
# Elements of fp32: NCCL picks trees for small sums and rings for large ones.
_SIZES = (1, 2**16, 2**23)


class Use(enum.IntFlag):
    COLLECTIVES = enum.auto()
    # These need connections of their own, all-to-all one for each pair of ranks.
    ALL_TO_ALL = enum.auto()
    NEIGHBOURS = enum.auto()
    # The last rank and the first are neighbours too.
    LOOP = enum.auto()


_warm: weakref.WeakKeyDictionary[dist.ProcessGroup, Use] = weakref.WeakKeyDictionary()


def uses_by_parameters(
    local_layout: LocalLayout, routes: Routes, summing: Mapping[Ranks, dist.ProcessGroup], dtypes: Dtypes
) -> Iterator[tuple[dist.ProcessGroup, Use]]:
    """The groups that hold the parameters' pieces and copies. A sum on a narrow wire is an all-to-all."""
    for index, each in enumerate(local_layout.local_params):
        wrapping, meshed = each.wrapping, each.spread.groups if each.spread else ()
        declared = local_layout.groups.get(tuple(sorted(each.sharded[1]))) if each.sharded else None
        for group in filter(None, [*(wrapping.groups if wrapping else ()), *meshed, declared]):
            yield group, Use.COLLECTIVES
        if not wire.is_narrower(dtypes.wire, dtypes.kept(each.param)):
            continue
        sums = [routes.partial[index], routes.tied[index], () if wrapping else routes.data[index]]
        narrow = [summing.get(ranks) for ranks in sums]
        if wrapping and each.is_in_unit:
            narrow += _scattering_groups(each, wrapping)
        yield from ((group, Use.ALL_TO_ALL) for group in filter(None, narrow))


def _scattering_groups(local_param: LocalParam, wrapping: Wrapping) -> list[dist.ProcessGroup]:
    if local_param.spread is None:
        return [group for group in wrapping.groups if c10d.ranks_of(group) == wrapping.shards]
    copying = dtensor.copying_groups(local_param.param)
    return [group for group in local_param.spread.groups if group not in copying]


def warm_up(uses: Iterable[tuple[dist.ProcessGroup, Use]], device: torch.device, control: Control) -> None:
    """Every rank of `control` calls this, with its own groups."""
    wanted: dict[dist.ProcessGroup, Use] = {}
    for group, use in uses:
        if group.size() > 1 and _connects_at_first_use(group, device):
            wanted[group] = wanted.get(group, Use.COLLECTIVES) | use
    if not control.maximum(_TOPIC, [any(use & ~_warm.get(group, Use(0)) for group, use in wanted.items())])[0]:
        return
    # Groups that were split from one parent can share a name.
    groups = {f"{group.group_name}@{dist.get_global_rank(group, 0)}": group for group in wanted}
    members, agreed = Counter[str](), dict.fromkeys(groups, Use(0))
    for told in control.gather(_TOPIC, {key: wanted[group] for key, group in groups.items()}):
        for key in told.keys() & groups.keys():
            members[key] += 1
            agreed[key] |= told[key]
    with control.raise_on_all(_TOPIC):
        zeros = torch.zeros(2, _SIZES[-1] + control.size, dtype=torch.float32, device=device)
    with control.raise_on_all(_TOPIC):
        # In one order on all ranks, and not in a group that some member would leave out.
        for key, group in sorted(groups.items()):
            if members[key] == group.size():
                _make_calls(group, agreed[key], zeros[0], zeros[1])
                _warm[group] = _warm.get(group, Use(0)) | agreed[key]


def _connects_at_first_use(group: dist.ProcessGroup, device: torch.device) -> bool:
    backend = c10d.backends(group).get(device.type)
    return c10d.is_lazy_gloo(backend) or (device.type != "cpu" and backend is not None and not c10d.is_gloo(backend))


def _make_calls(group: dist.ProcessGroup, use: Use, sent: torch.Tensor, received: torch.Tensor) -> None:
    ranks = group.size()
    if c10d.is_lazy_gloo(c10d.backends(group)[sent.device.type]):
        dist.all_to_all_single(received[:ranks], sent[:ranks], group=group)
        return
    for size in _SIZES:
        share = -(-size // ranks)
        whole, piece = sent[: share * ranks], received[:share]
        dist.all_reduce(whole, group=group)
        wire.reduce_scatter(whole, whole.dtype, piece, group)
        wire.gather(piece, whole, group).wait()
        if use & Use.ALL_TO_ALL:
            dist.all_to_all_single(received[: len(whole)], whole, group=group)
    if use & Use.NEIGHBOURS:
        _greet_neighbours(group, sent[:1], received[:1], looped=Use.LOOP in use)


def _greet_neighbours(group: dist.ProcessGroup, sent: torch.Tensor, received: torch.Tensor, *, looped: bool) -> None:
    """In both directions, batched and singly: NCCL carries the two on different communicators."""
    own, ranks = group.rank(), group.size()
    for step, first, last in ((1, 0, ranks - 1), (-1, ranks - 1, 0)):
        after, before = (own + step) % ranks, (own - step) % ranks
        send = dist.P2POp(dist.isend, sent, group=group, group_peer=after)
        receive = dist.P2POp(dist.irecv, received, group=group, group_peer=before)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        if own != first:
            dist.recv(received, group=group, group_src=before)
        if own != last or looped:
            dist.send(sent, group=group, group_dst=after)
        if own == first and looped:
            dist.recv(received, group=group, group_src=before)
