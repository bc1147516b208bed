"""What the recorder knows of a parameter: which of its values this rank holds, and where they lie."""

from __future__ import annotations

import dataclasses

import torch


@dataclasses.dataclass(eq=False)
class Part:
    """This rank's part of one of the model's parameters."""

    names: list[str]
    shape: tuple[int, ...]
    # The tensor that an optimizer is given. A flat buffer is the holder of many parts.
    holder: torch.Tensor
    # The model's own, where the holder is a wider master copy.
    dtype: torch.dtype
    # The ranks whose parts make one whole copy. Empty: this rank alone.
    ranks: tuple[int, ...] = ()
    # The part's range in the flattened holder. None: all of it.
    window: slice | None = None
    # Where that lies in the flattened parameter, or else the indices that it covers along each dimension.
    place: int | list[torch.Tensor] = 0
