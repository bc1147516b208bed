"""Sums over ranks whose traffic is narrower than the sum.

An all-reduce in bf16 rounds after every addition, so its error grows with the ranks. Here each rank receives one slice
from every rank and adds the slices in fp32. The bytes sent are the same.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

# On the CPU a sum in a wider dtype first widens all of its input. So many elements stay in the cache.
_CPU_CHUNK = 2**18


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def is_narrower(dtype: torch.dtype | None, than: torch.dtype) -> bool:
    return dtype is not None and not than.is_complex and dtype.itemsize < than.itemsize


def scatter(
    flat: torch.Tensor, dtype: torch.dtype, group: dist.ProcessGroup, *, async_op: bool
) -> tuple[torch.Tensor, Any]:
    """Send slice i of `flat` to rank i as `dtype`. Returns the slices received, and the pending work."""
    sent = flat.to(dtype)
    received = torch.empty_like(sent)
    return received, dist.all_to_all_single(received, sent, group=group, async_op=async_op)


def add_up(received: torch.Tensor, ranks: int, out: torch.Tensor) -> torch.Tensor:
    """Sum the ranks' slices into `out`."""
    if ranks == 2 and out.dtype == received.dtype:  # One addition is rounded once, as a wider sum would be.
        return torch.add(received[: len(out)], received[len(out) :], out=out)
    width = max(_CPU_CHUNK // ranks, 64) if received.is_cpu else max(len(out), 1)
    for columns, sums in zip(received.view(ranks, len(out)).split(width, 1), out.split(width), strict=True):
        sums.copy_(columns.sum(0, dtype=at_least_fp32(received.dtype)))
    return out


def gather(piece: torch.Tensor, out: torch.Tensor, group: dist.ProcessGroup) -> Any:
    """Start an all-gather of equal pieces into one flat tensor."""
    # The public name of this call differs between versions of torch.
    return group._allgather_base(out, piece)


def reduce_scatter(flat: torch.Tensor, sent: torch.dtype, out: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Send `flat` as `sent`, and leave the sum of slice i in `out` on rank i. `out` has that dtype, or a wider one."""
    if is_narrower(sent, out.dtype):
        return add_up(scatter(flat, sent, group, async_op=False)[0], group.size(), out)
    group._reduce_scatter_base(out, flat.to(sent), dist.ReduceScatterOptions()).wait()
    return out
