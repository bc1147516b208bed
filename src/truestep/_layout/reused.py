"""Memory for a buffer that every step needs again."""

from __future__ import annotations

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import from_dlpack


class Reused:
    """An accelerator's allocator keeps freed memory. On the CPU it goes back to the system, and touching it anew costs
    several times as much as filling it. So there it is kept here, and lent again once nobody refers to the last loan.
    """

    def __init__(self, size: int, dtype: torch.dtype, *, zeroed: bool = False) -> None:
        """`zeroed`: elements that are never written must read as zero."""
        self._size, self._dtype, self._make = size, dtype, torch.zeros if zeroed else torch.empty
        self._kept: tuple[torch.Tensor, StorageWeakRef] | None = None

    def on(self, device: torch.device) -> torch.Tensor:
        if device.type != "cpu" or not self._size:
            return self._make(self._size, dtype=self._dtype, device=device)
        if self._kept is not None and self._kept[1].expired():
            memory = self._kept[0]
        else:  # A hook may have kept the last step's gradients, and they must not change under it.
            memory = self._make(self._size, dtype=self._dtype, device=device)
        loan = from_dlpack(memory)  # The same bytes in a storage of their own, whose end can be seen.
        self._kept = memory, StorageWeakRef(loan.untyped_storage())
        return loan

    def free(self) -> None:
        self._kept = None
