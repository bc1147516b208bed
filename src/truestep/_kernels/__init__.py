"""Sums and scaling over many local tensors."""

from truestep._kernels._dispatch import any_wide, norms, scale_, squares, squares_and_zeros, surely_apart
from truestep._kernels._pinned import Pinned
from truestep._kernels._views import chunks

__all__ = ["Pinned", "any_wide", "chunks", "norms", "scale_", "squares", "squares_and_zeros", "surely_apart"]
