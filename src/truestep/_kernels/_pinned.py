"""A list of tensors whose addresses and sizes are looked up once for several operations."""

from typing import Any

from torch import Tensor


class Pinned(list[Tensor]):
    """For use within one call, in which neither the list nor any tensor's memory, shape or dtype is replaced."""

    # The CPU kernel's, once it has been made.
    description: Any = None
