"""Summing gradients over one group, in buckets that can start while the last backward is still running."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from truestep._comm import c10d, turns, wire
from truestep._engines.base import Dtypes
from truestep._layout.reused import Reused
from truestep._torch import dtensor, grad_hooks

_BUCKET_BYTES = 25 * 2**20
# How many later buckets leave before the second half of a bucket's sum, which has to wait for the first.
_LAG = 2
# A gradient of so many elements moves into its bucket as it arrives: it is still in the cache, and its memory then
# serves the next one. Smaller ones move together, which takes fewer calls.
_LARGE = 2**15


def _wire_dtype(dtype: torch.dtype, dtypes: Dtypes) -> torch.dtype:
    return dtype if dtypes.wire is None or dtype.is_complex else dtypes.wire


class Reducer:
    """Sums the gradients of `params`, which every rank of the group lists in the same order. None counts as zero."""

    def __init__(
        self, params: Sequence[torch.Tensor], sparse: Sequence[torch.Tensor], group: dist.ProcessGroup, dtypes: Dtypes
    ) -> None:
        self.group = group
        self.unused: set[int] = set()
        # Set when a gradient grew after it had gone into its bucket, as a weight shared by reentrant checkpoints does.
        self.sent_too_soon = False
        self._params, self._sparse, self._dtypes = params, sparse, dtypes
        self._buckets = [_Bucket(members, group, dtypes) for members in _fill_buckets(params, dtypes)]
        self._bucket_of = {id(param): index for index, bucket in enumerate(self._buckets) for param in bucket.params}
        self._started = self._advanced = 0
        self._lock = threading.Lock()

    def reset(self) -> None:
        self.unused, self.sent_too_soon, self._started, self._advanced = set(), False, 0, 0
        for bucket in self._buckets:
            bucket.release()

    def free(self) -> None:
        """Give back the memory that is kept for the next step."""
        for bucket in self._buckets:
            bucket.free()

    def overlapping(self, *, may_wait: bool = False) -> contextlib.AbstractContextManager[None]:
        """Around the last backward: start each bucket, in order, as soon as its gradients are complete.

        `may_wait` is for a backward with no collectives of its own. In any other, a rank that waits for a bucket could
        keep a peer, which starts that bucket later, from ever getting there.
        """
        awaited = [set(map(id, bucket.params)) for bucket in self._buckets]

        def arrived(param: torch.Tensor) -> None:
            index = self._bucket_of[id(param)]
            waiting = awaited[index]
            if id(param) in waiting and param.numel() >= _LARGE:
                with self._lock:
                    self._buckets[index].take(param)
            waiting.discard(id(param))
            if not waiting or self._started - self._advanced > _LAG:
                with self._lock, turns.aside():
                    self._proceed(lambda index: not awaited[index], may_wait=may_wait)

        return grad_hooks.after_accumulating([param for param in self._params if param.requires_grad], arrived)

    def _proceed(self, is_complete: Callable[[int], bool], *, may_wait: bool) -> None:
        """Make as many calls as can be made now. Ranks get there at different times, but in one order."""
        while self._started < len(self._buckets):
            if self._started - self._advanced > _LAG:
                if not may_wait and self._buckets[self._advanced].would_wait():
                    return
                self._buckets[self._advanced].advance()
                self._advanced += 1
            elif is_complete(self._started):
                self.unused |= self._buckets[self._started].start()
                self._started += 1
            else:
                return

    def start(self) -> None:
        """Start the buckets that are still waiting."""
        self._proceed(lambda _: True, may_wait=True)
        self.sent_too_soon = any(param.grad is not None for param in self._params)
        for bucket in self._buckets:
            bucket.advance()

    def finish(self) -> None:
        for bucket in self._buckets:
            bucket.finish()
        for param in self._sparse:
            if param.grad is None:
                self.unused.add(id(param))
            _sum_sparse(param, self.group, self._dtypes)


def _fill_buckets(params: Sequence[torch.Tensor], dtypes: Dtypes) -> list[list[torch.Tensor]]:
    """Buckets of one dtype and device each, in the order in which a backward usually completes them."""
    full: list[list[torch.Tensor]] = []
    filling: dict[object, tuple[list[torch.Tensor], int]] = {}
    for param in reversed(params):
        dtype, values = dtypes.kept(param), dtensor.local(param)
        members, size = filling.pop((dtype, values.device), ([], 0))
        members.append(param)
        size += values.numel() * dtype.itemsize
        if size >= _BUCKET_BYTES:
            full.append(members)
        else:
            filling[dtype, values.device] = members, size
    return full + [members for members, _ in filling.values()]


class _Bucket:
    def __init__(self, params: list[torch.Tensor], group: dist.ProcessGroup, dtypes: Dtypes) -> None:
        self.params, self._group = params, group
        self._dtype = dtypes.kept(params[0])
        self._wire = _wire_dtype(self._dtype, dtypes)
        self._narrow = wire.is_narrower(self._wire, self._dtype)
        self._slots, self._position = [], {id(param): position for position, param in enumerate(params)}
        offset = 0
        for values in map(dtensor.local, params):
            # A gradient is laid out as its parameter is, and starts on a boundary: fused optimizers rely on both.
            self._slots.append((values.shape, torch.empty_like(values, device="meta").stride(), offset))
            offset += values.numel() + -values.numel() % 8
        size = offset + -offset % group.size()
        # Gaps are sent too, and garbage in them would trip NCCL's check for NaN.
        self._sent = Reused(size, self._wire, zeroed=size > sum(shape.numel() for shape, _, _ in self._slots))
        self._converted = Reused(size, self._dtype)
        self.release()

    def free(self) -> None:
        self._sent.free()
        self._converted.free()

    def release(self) -> None:
        self._flat = self._received = torch.empty(0)
        self._views: list[torch.Tensor] = []
        self._taken: set[int] = set()
        self._work: Any = None
        self._advanced = True

    def _cut(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return [flat.as_strided(*slot) for slot in self._slots]

    def _open(self) -> None:
        if not self._views:
            self._flat = self._sent.on(c10d.carrier(self._group, dtensor.local(self.params[0]).device))
            self._views = self._cut(self._flat)

    def take(self, param: torch.Tensor) -> None:
        """Move one gradient in ahead of the others."""
        if type(grad := param.grad) is torch.Tensor and grad.layout is torch.strided:
            self._open()
            self._views[self._position[id(param)]].copy_(grad.detach())
            self._taken.add(id(param))
            param.grad = None

    @torch.no_grad()
    def start(self) -> set[int]:
        """Move the gradients in and send them. Returns the ids of the parameters that had none."""
        self._open()
        unused, views, grads = set(), [], []
        for param, view in zip(self.params, self._views, strict=True):
            if id(param) in self._taken:
                continue
            if (grad := dtensor.local_grad(param)) is None:
                unused.add(id(param))
                view.zero_()
            else:
                views.append(view)
                grads.append(grad.to_dense() if grad.layout is not torch.strided else grad)
                param.grad = None
        if views:
            torch._foreach_copy_(views, grads)
        if self._narrow:
            self._received, self._work = wire.scatter(self._flat, self._wire, self._group, async_op=True)
        else:
            self._work = dist.all_reduce(self._flat, group=self._group, async_op=True)
        self._advanced = self._wire == self._dtype
        return unused

    def would_wait(self) -> bool:
        return not self._advanced and not self._work.is_completed()

    def advance(self) -> None:
        """Do the second half of a narrow sum, or give back the memory of a wide one."""
        if self._advanced:
            return
        self._advanced = True
        self._work.wait()
        if self._narrow:
            ranks = self._group.size()
            piece = wire.add_up(self._received, ranks, self._flat.new_empty(len(self._flat) // ranks))
            self._received, self._work = piece, wire.gather(piece, self._flat, self._group)
        else:
            self._convert()

    def _convert(self) -> None:
        """Bring the finished sum to the gradients' dtype and device."""
        device, self._work = dtensor.local(self.params[0]).device, None
        if (self._flat.device, self._flat.dtype) != (device, self._dtype):
            self._flat = self._converted.on(device).copy_(self._flat)
            self._views = self._cut(self._flat)

    def finish(self) -> None:
        if self._work is not None:
            self._work.wait()
        self._convert()
        for param, view in zip(self.params, self._views, strict=True):
            param.grad = dtensor.like(param, view)
        self.release()


def _sum_sparse(param: torch.Tensor, group: dist.ProcessGroup, dtypes: Dtypes) -> None:
    """Sum an embedding's sparse gradient by gathering its rows. NCCL has no sparse all-reduce."""
    grad, device, dtype = param.grad, c10d.carrier(group, param.device), dtypes.kept(param)
    rows = None if grad is None or not grad.is_sparse else grad.to(wire.at_least_fp32(grad.dtype)).coalesce()
    own = 0 if rows is None else len(rows.values())
    sizes = torch.tensor([own, grad is not None and rows is None], device=device)
    dist.all_reduce(sizes, dist.ReduceOp.MAX, group)
    most, dense = sizes.tolist()
    if dense:  # The weight is also used densely, as a tied output layer is.
        bucket = _Bucket([param], group, dtypes)
        bucket.start()
        bucket.advance()
        bucket.finish()
        return
    indices = torch.full((group.size() + 1, most), -1, device=device)
    values = torch.zeros(group.size() + 1, most, *param.shape[1:], dtype=_wire_dtype(dtype, dtypes), device=device)
    if rows is not None:
        indices[0, :own], values[0, :own] = rows.indices()[0], rows.values()
    for gathered in (indices, values) if most else ():
        dist.all_gather(list(gathered[1:]), gathered[0], group)
    real = indices[1:] >= 0
    addends = values[1:][real].to(wire.at_least_fp32(dtype))
    total = torch.sparse_coo_tensor(indices[1:][real][None], addends, param.shape, check_invariants=False)
    param.grad = total.coalesce().to(param.device, dtype)
