"""Intercepting every c10d operation, to record the calls of an attempt and to refuse further ones.

It is a Python kernel on the dispatch key `BackendSelect`, so it also sees collectives made from C++ and from
compiled graphs. Outside an attempt it passes every call straight on.
"""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Work
from torch.distributed import distributed_c10d
from torch.multiprocessing.reductions import StorageWeakRef

from truestep._comm import c10d
from truestep._comm.c10d import Ranks
from truestep._comm.turns import Turns
from truestep._compat import assign, torch_names
from truestep._recovery import signals

POINT_TO_POINT = ("send", "recv_")
_GATHERS = ("_allgather_base_", "allgather_", "allgather_coalesced_", "allgather_into_tensor_coalesced_")


class Halted(RuntimeError):
    """Stops this rank's attempt because another rank has failed."""


class Call(NamedTuple):
    """One c10d call, without its data. All fields survive a trip through JSON."""

    # Calls on one channel are matched in order: it is a group, or one direction and tag between two of its ranks.
    channel: str
    group: str
    op: str
    args: dict[str, Any]
    batched: bool = False


class CallLog:
    """The calls that one rank made in one attempt."""

    def __init__(self, ranks: frozenset[int], routes: dict[str, Route]) -> None:
        self.calls: list[Call] = []
        self.members: dict[str, Ranks] = {}
        self.groups: dict[str, dist.ProcessGroup] = {}
        self.frozen = False
        # A call that the other ranks were told of, and that then raised before it reached the backend.
        self.owed: Call | None = None
        self.reached_outside = False
        # gloo hangs if a pending send or receive is dropped.
        self.transfers: list[Work] = []
        self.outputs: list[StorageWeakRef] = []
        # The tensors of batched sends and receives, which reach the device only when their batch ends.
        self.batched: list[StorageWeakRef] = []
        # Groups whose batch of collectives was refused as it ended, which leaves the backend's own batch open.
        self.unfinished: list[dist.ProcessGroup] = []
        # By group: the thread that last began a batch in the backend, and the batch's device.
        self.batch_openers: dict[str, tuple[int, torch.device]] = {}
        # The thread that runs the attempt's work, while it does.
        self.thread: int | None = threading.get_ident()
        self.turns: Turns | None = None
        self._ranks = ranks
        self._routes = routes
        self._lock = threading.Lock()

    def freeze(self) -> list[Call]:
        """Refuse all further calls, and return those made."""
        with self._lock:
            self.frozen = True
            return list(self.calls)

    def check(self) -> None:
        if self.frozen:
            raise Halted("Another rank failed, so this attempt was stopped.")

    def used(self, group: dist.ProcessGroup, since: int = 0) -> bool:
        return any(call.group == group.group_name for call in self.calls[since:])

    def covers_this_thread(self) -> bool:
        return _works_for(self.thread)

    def record(self, group: dist.ProcessGroup, op: str, args: dict[str, Any]) -> Call | None:
        name = group.group_name
        route = self._routes.get(name) or self._routes.setdefault(name, Route.of(group, self._ranks))
        channel, members, inside = route.channel, route.members, route.inside
        if op in POINT_TO_POINT:
            me, args["own"] = c10d.own_rank(), group.rank()
            members = (me, members[args["dst"]]) if op == "send" else (members[args["src"]], me)
            channel, inside = f"{channel}/{members[0]}>{members[1]}#{args['tag']}", self._ranks.issuperset(members)
        call = Call(channel, name, op, args, group in distributed_c10d._world.pg_coalesce_state)
        try:
            if signals.current is not None:
                signals.current.require_rest()
            if self.turns is not None and op not in POINT_TO_POINT:
                self.turns.before_call(name, channel, members, op)
            with self._lock:
                self.check()
                if not inside:
                    self.reached_outside = True
                    return None
                self.members[channel], self.groups[name] = members, group
                self.calls.append(call)
        except BaseException:
            if "coalesced" in op:
                self.unfinished.append(group)
            raise
        return call

    def retract(self, call: Call) -> None:
        with self._lock:
            if self.frozen:
                self.owed = call
            else:
                # Not always the last: another thread may have made a call since.
                self.calls = [other for other in self.calls if other is not call]


def _works_for(thread: int | None) -> bool:
    # Threads that Python did not start are autograd's, or a backend's running a communication hook's callback.
    # Others, such as a checkpoint writer's, go their own way.
    return threading.get_ident() == thread or isinstance(threading.current_thread(), threading._DummyThread)


class Route(NamedTuple):
    """What a `CallLog` needs to know of a group, worked out once."""

    channel: str
    members: Ranks
    inside: bool

    @classmethod
    def of(cls, group: dist.ProcessGroup, ranks: frozenset[int]) -> Route:
        members = c10d.ranks_of(group)
        # Groups that were split from one parent can share a name.
        return cls(f"{group.group_name}@{members[0]}", members, ranks.issuperset(members))


_library: torch.library.Library | None = None
_users = 0
_call_log: CallLog | None = None
_start_batch = dist.ProcessGroup._start_coalescing
# By group: how many collectives the main thread has made outside attempts. And the group of the last one.
made_outside: Counter[str] = Counter()
last_outside = ""


def require_names() -> None:
    """Raise unless every c10d operation can be intercepted."""
    if len(c10d.world_ranks()) > 1:
        torch_names.C10D_OPS.require(torch.ops.c10d)
        c10d.require_names()


def install() -> None:
    global _library, _users
    _users += 1
    if _library is None:
        _library = torch.library.Library("c10d", "IMPL")
        for op in (op.name for op in torch_names.C10D_OPS.names if hasattr(torch.ops.c10d, op.name)):
            _library.impl(op, torch.compiler.disable(_kernel(op)), "BackendSelect", with_keyset=True)
        assign(dist.ProcessGroup, _start_coalescing=_note_batch)


def uninstall() -> None:
    global _library, _users
    _users -= 1
    if not _users and _library is not None:
        _library._destroy()
        _library = None
        assign(dist.ProcessGroup, _start_coalescing=_start_batch)


def _note_batch(group: dist.ProcessGroup, device: torch.device) -> None:
    if (call_log := _call_log) is not None and call_log.covers_this_thread():
        call_log.batch_openers[group.group_name] = threading.get_ident(), device
    _start_batch(group, device)


@contextlib.contextmanager
def recording_in(call_log: CallLog) -> Iterator[None]:
    global _call_log
    before, _call_log = _call_log, call_log
    try:
        yield
    finally:
        _call_log = before


def _kernel(op: str) -> Callable[..., Any]:
    overload = getattr(torch.ops.c10d, op).default
    names = [argument.name for argument in overload._schema.arguments]
    at_group = names.index("process_group")
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys: torch._C.DispatchKeySet, *args: Any) -> Any:
        keys, call_log = keys & below, _call_log
        if call_log is None and op not in POINT_TO_POINT and not keys.has(torch._C.DispatchKey.Meta):
            _count_outside(args[at_group])
        if call_log is None or keys.has(torch._C.DispatchKey.Meta) or not call_log.covers_this_thread():
            return overload.redispatch(keys, *args)
        described = {
            name: value.op() if name == "reduce_op" else _describe(value)
            for name, value in zip(names, args, strict=False)
            if name != "process_group"
        }
        written = _flatten(args[0])
        if op in _GATHERS and written and written[0].is_cpu:
            # gloo stages an all-gather in a buffer that its own thread allocates, where a failure is beyond repair.
            # Trying the allocation first moves the failure here.
            written[0].new_empty(sum(tensor.numel() for tensor in written))
        call = call_log.record(dist.ProcessGroup.unbox(args[at_group]), op, described)
        if call is None:
            return overload.redispatch(keys, *args)
        try:
            result = overload.redispatch(keys, *args)
        except Exception:  # An interrupt comes from no backend, and so only once the call has been made.
            call_log.retract(call)
            raise
        if op not in POINT_TO_POINT:
            call_log.outputs += [StorageWeakRef(t.untyped_storage()) for t in written if not t.is_sparse]
        elif written[0].is_cpu:
            call_log.transfers = [work for work in call_log.transfers if not work.is_completed()] + [Work.unbox(result)]
        elif call.batched:
            call_log.batched += [StorageWeakRef(t.untyped_storage()) for t in written]
        return result

    return kernel


def _count_outside(group: Any) -> None:
    global last_outside
    if _works_for(threading.main_thread().ident):
        last_outside = dist.ProcessGroup.unbox(group).group_name
        made_outside[last_outside] += 1


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        spec = {"shape": tuple(value.shape), "dtype": str(value.dtype), "device": value.device.type}
        return spec | {"sparse_dim": value.sparse_dim()} if value.is_sparse else spec
    return [_describe(item) for item in value] if isinstance(value, list | tuple) else value


def _flatten(value: Any) -> list[torch.Tensor]:
    return [value] if isinstance(value, torch.Tensor) else [tensor for item in value for tensor in _flatten(item)]
