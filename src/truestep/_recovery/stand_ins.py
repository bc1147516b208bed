"""c10d calls that answer what other ranks are waiting for, and the clean-up around them.

Kernels that those ranks have already queued will read what a stand-in sends, and an assert on a GPU ends the process.
So a stand-in leaves a reduction as it is, and elsewhere sends floats that can be normalised, and index 0.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import traceback
from collections.abc import Callable, Iterable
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


# Positive, unequal, with squares that fp16 can hold, and too small to make a layer overflow if they are its weights.
_HARMLESS = (2.0**-10, 2.0**-9)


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
    return dist.P2POp(
        function, _filled(call.args["tensors"][0], _harmless), group=group, tag=call.args["tag"], group_peer=peer
    )


def _start(op: Any, through: Any = None) -> Any:
    through = through or op.group
    return (through.send if op.op is dist.isend else through.recv)([op.tensor], op.group_peer, op.tag)


def _collective(group: dist.ProcessGroup, call: Call) -> None:
    kind = dist.ReduceOp.RedOpType(call.args["reduce_op"]) if call.op in _REDUCTIONS else None
    fill = _harmless if kind is None else functools.partial(_neutral, kind)
    args = {name: _filled(value, fill) for name, value in call.args.items()}
    if args.get("device_ids"):  # A barrier's, which name the device of the rank that made it.
        args["device_ids"] = [c10d.accelerator().index or 0]
    if call.op in _REDUCTIONS:
        method, options_type = _REDUCTIONS[call.op]
        options = getattr(native, options_type)()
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


def _filled(value: Any, fill: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_filled(item, fill) for item in value]
    if not isinstance(value, dict):
        return value
    dtype = getattr(torch, value["dtype"].removeprefix("torch."))
    device = c10d.CPU if value["device"] == "cpu" else c10d.accelerator()
    if "sparse_dim" not in value:
        return fill(torch.zeros(value["shape"], dtype=dtype, device=device))
    dims = value["sparse_dim"]
    indices = torch.zeros(dims, 0, dtype=torch.int64, device=device)
    values = torch.zeros(0, *value["shape"][dims:], dtype=dtype, device=device)
    return torch.sparse_coo_tensor(indices, values, value["shape"], check_invariants=False)


def _harmless(zeros: torch.Tensor) -> torch.Tensor:
    if not (zeros.is_floating_point() or zeros.is_complex()):
        return zeros
    if zeros.itemsize == 1:  # 8-bit floats have few kernels. In each format these bits are a small positive number.
        return zeros.view(torch.uint8).fill_(8).view(zeros.dtype)
    return zeros.uniform_(*_HARMLESS, generator=torch.Generator(zeros.device))


def _neutral(kind: Any, zeros: torch.Tensor) -> torch.Tensor:
    ops = dist.ReduceOp
    if kind == ops.PRODUCT or (zeros.dtype == torch.bool and kind in (ops.MIN, ops.BAND)):
        return zeros.fill_(1)
    if kind == ops.BAND:
        return zeros.bitwise_not_()
    if kind in (ops.MIN, ops.MAX) and zeros.dtype != torch.bool:
        limits = torch.finfo(zeros.dtype) if zeros.is_floating_point() else torch.iinfo(zeros.dtype)
        return zeros.fill_(limits.max if kind == ops.MIN else limits.min)
    return zeros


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
    for name, group in groups.items():
        ops = [_transfer_op(group, call) for call in joining if call.group == name]
        end = functools.partial(_end_batch, group, ops, call_log)
        # NCCL keeps an open batch with the thread that began it.
        thread, device = call_log.batch_openers.get(name, (threading.get_ident(), c10d.CPU))
        if thread == threading.get_ident():
            end()
        else:
            _on_autograds_thread(device, end)
    open_batches.clear()
    return [call for call in calls if call not in joining]


def _end_batch(group: dist.ProcessGroup, ops: list[dist.P2POp], call_log: CallLog) -> None:
    backends = c10d.backends(group)
    # Past the dispatcher, which refuses the calls of autograd's threads by now.
    call_log.transfers += filter(None, (_start(op, backends[op.tensor.device.type]) for op in ops))
    for device_type, backend in backends.items():
        if backend.supports_coalescing:
            with contextlib.suppress(RuntimeError):  # A batch of collectives need not be open in the backend.
                group._end_coalescing(torch.device(device_type))


def _on_autograds_thread(device: torch.device, work: Callable[[], None]) -> None:
    """Autograd has one thread for each device, which runs the hooks of that device's tensors."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(True):
        output = torch.ones((), device=device, requires_grad=True) * 1
        output.register_hook(lambda _: work())
        output.backward()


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
