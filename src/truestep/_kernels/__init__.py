"""Sums and scaling over many local tensors."""

from truestep._kernels._common import Pinned, move, upload
from truestep._kernels._dispatch import any_wide, norms, scale_, squares, squares_and_zeros, surely_apart
from truestep._kernels._views import chunks, is_ordinary

__all__ = [
    "Pinned",
    "any_wide",
    "chunks",
    "is_ordinary",
    "move",
    "norms",
    "scale_",
    "squares",
    "squares_and_zeros",
    "surely_apart",
    "upload",
]
