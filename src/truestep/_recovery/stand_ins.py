"""Zero-filled c10d calls that answer what other ranks are waiting for, and the clean-up around them."""

from __future__ import annotations

import contextlib
import itertools
import traceback
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d

from truestep._comm import c10d
from truestep._recovery.intercept import POINT_TO_POINT, Call, CallLog

# A ReduceOp cannot be passed to torch.ops from Python, so reductions go through the group's methods.
_REDUCTIONS = {
    "allreduce_": ("allreduce", "AllreduceOptions"),
    "allreduce_coalesced_": ("allreduce_coalesced", "AllreduceCoalescedOptions"),
    "reduce_": ("reduce", "ReduceOptions"),
    "reduce_scatter_": ("reduce_scatter", "ReduceScatterOptions"),
    "_reduce_scatter_base_": ("_reduce_scatter_base", "ReduceScatterOptions"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor_coalesced", "ReduceScatterOptions"),
}


def group_named(name: str) -> dist.ProcessGroup:
    return native._resolve_process_group(name)  # type: ignore[arg-type]


def issue(calls: Iterable[Call], call_log: CallLog) -> None:
    """Make the calls in order. Sends and receives are left pending; each collective is waited for."""
    for (name, is_transfer, batched), run in itertools.groupby(
        calls, key=lambda call: (call.group, call.op in POINT_TO_POINT, call.batched)
    ):
        group = call_log.groups.setdefault(name, group_named(name))
        if is_transfer:
            call_log.transfers += _transfer(group, list(run), batched)
        else:
            for call in run:
                _collective(group, call)


def _transfer(group: dist.ProcessGroup, calls: list[Call], batched: bool) -> list[Any]:
    ops = [_transfer_op(group, call) for call in calls]
    # NCCL carries batched and single transfers on different communicators.
    return dist.batch_isend_irecv(ops) if batched else [_start(op) for op in ops]


def _transfer_op(group: dist.ProcessGroup, call: Call) -> dist.P2POp:
    function, peer = (dist.isend, call.args["dst"]) if call.op == "send" else (dist.irecv, call.args["src"])
    return dist.P2POp(function, _zeros(call.args["tensors"][0]), group=group, tag=call.args["tag"], group_peer=peer)


def _start(op: Any) -> Any:
    return (op.group.send if op.op is dist.isend else op.group.recv)([op.tensor], op.group_peer, op.tag)


def _collective(group: dist.ProcessGroup, call: Call) -> None:
    args = {name: _zeros(value) for name, value in call.args.items()}
    if call.op in _REDUCTIONS:
        method, options_type = _REDUCTIONS[call.op]
        options = getattr(native, options_type)()
        kind = dist.ReduceOp.RedOpType(args["reduce_op"])
        options.reduceOp = dist._make_nccl_premul_sum(1.0) if kind == dist.ReduceOp.PREMUL_SUM else kind
        if call.op == "reduce_":
            options.rootRank = args["root_rank"]
        args.pop("sparse_indices", None)
        work = getattr(group, method)(*(v for v in args.values() if isinstance(v, torch.Tensor | list)), options)
    else:
        args.pop("async_op", None)  # Only an asynchronous call is sure to return something to wait for.
        result = getattr(torch.ops.c10d, call.op)(process_group=group.boxed(), **args)
        work = native.Work.unbox(result[-1] if isinstance(result, tuple) else result)
    work.wait()


def _zeros(value: Any) -> Any:
    if isinstance(value, list):
        return [_zeros(item) for item in value]
    if not isinstance(value, dict):
        return value
    dtype = getattr(torch, value["dtype"].removeprefix("torch."))
    device = c10d.CPU if value["device"] == "cpu" else c10d.accelerator()
    if "sparse_dim" not in value:
        return torch.zeros(value["shape"], dtype=dtype, device=device)
    dims = value["sparse_dim"]
    indices = torch.zeros(dims, 0, dtype=torch.int64, device=device)
    values = torch.zeros(0, *value["shape"][dims:], dtype=dtype, device=device)
    return torch.sparse_coo_tensor(indices, values, value["shape"], check_invariants=False)


def hold_open_batches(call_log: CallLog) -> list[torch.UntypedStorage | None]:
    """The memory that a batch cut short will use once it is ended. To be kept until then."""
    refs = call_log.batched if distributed_c10d._world.pg_coalesce_state else []
    return [torch.UntypedStorage._new_with_weak_ptr(ref.cdata) for ref in refs]


def close_open_batches(calls: list[Call], call_log: CallLog) -> list[Call]:
    """End batches that an exception cut short, as they would swallow later calls. Returns the calls left to make.

    Their group's transfers go into them. Two ranks that each ended a batch after its send, and received in a later
    one, would wait for each other.
    """
    open_batches = distributed_c10d._world.pg_coalesce_state
    groups = {str(group.group_name): group for group in [*open_batches, *call_log.unfinished]}
    joining = [call for call in calls if call.group in groups and call.op in POINT_TO_POINT and call.batched]
    ops = [_transfer_op(groups[call.group], call) for call in joining]
    call_log.transfers += filter(None, map(_start, ops))
    for group in groups.values():
        for device_type, backend in c10d.backends(group).items():
            if backend.supports_coalescing:
                with contextlib.suppress(RuntimeError):  # A batch of collectives need not be open in the backend.
                    group._end_coalescing(torch.device(device_type))
    open_batches.clear()
    return [call for call in calls if call not in joining]


def may_block(call_log: CallLog) -> bool:
    """Whether waiting for the device is safe before catching up. A receive that was posted early may never end."""
    transfers = any(call.op in POINT_TO_POINT for call in call_log.calls)
    return not (transfers or call_log.unfinished or distributed_c10d._world.pg_coalesce_state)


def failed_inside_backend(error: BaseException) -> bool:
    """Whether gloo's own thread ran out of memory in a call that it had accepted. No stand-in can replace that call."""
    frames = traceback.extract_tb(error.__traceback__)
    on_the_host = "can't allocate memory" in str(error) or "bad_alloc" in str(error)
    return on_the_host and bool(frames) and ".wait()" in (frames[-1].line or "")


def drain(call_log: CallLog, groups: Iterable[str]) -> None:
    """Wait until nothing of the attempt is in flight. Every member of each group calls this, after catching up."""
    for work in call_log.transfers:
        if not work.is_completed():  # On gloo a second wait never returns.
            work.wait()
    call_log.transfers.clear()
    gloo = [next(filter(c10d.is_gloo, c10d.backends(group_named(name)).values()), None) for name in groups]
    for work in [backend.barrier(native.BarrierOptions()) for backend in gloo if backend is not None]:
        work.wait()
    synchronize()
    # torch keeps the result of a functional collective alive until somebody waits for it.
    for output in call_log.outputs if native._get_work_registry_size() else ():
        storage = torch.UntypedStorage._new_with_weak_ptr(output.cdata)
        if storage is not None:
            view = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            torch.ops._c10d_functional.wait_tensor(view)


def synchronize() -> None:
    if accelerator_in_use():
        torch.accelerator.synchronize()


def empty_cache() -> None:
    """Hand freed memory back to the device, for NCCL and cuBLAS, which allocate outside torch. Waits for the device."""
    if accelerator_in_use():
        torch.accelerator.empty_cache()


def accelerator_in_use() -> bool:
    device = torch.accelerator.current_accelerator()
    return device is not None and getattr(torch.get_device_module(device), "is_initialized", bool)()
