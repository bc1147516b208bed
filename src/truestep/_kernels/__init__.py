"""Sums and scaling over many local tensors."""

from truestep._kernels._dispatch import norms, scale_, squares, squares_and_zeros
from truestep._kernels._views import chunks

__all__ = ["chunks", "norms", "scale_", "squares", "squares_and_zeros"]
