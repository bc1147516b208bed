"""Counting, on a CPU, the reads that would make the host wait for an accelerator."""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from truestep._kernels import _dispatch

_READS = {"cpu", "item", "tolist", "numpy", "nonzero", "equal", "__bool__", "__float__", "__int__", "__index__"}


def on_device(value):
    """Mark the tensors in `value` as lying on the device. Whatever is computed from them does too."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            leaf.pretends_device = True
    return value


class _Mode(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not any(getattr(leaf, "pretends_device", False) for leaf in tree_leaves((args, kwargs))):
            return result
        if func == torch.Tensor.is_cpu.__get__:
            return False
        if func.__name__ not in _READS:
            return on_device(result)
        self.reads.append(func.__name__)
        return result.clone() if func.__name__ == "cpu" else result


@contextlib.contextmanager
def host_reads():
    """Yields the names of the calls that read a marked tensor. All that the kernels find in the gradients is marked."""

    def marking(tensors, *args, fold=_dispatch._fold):
        # The model's gradients are narrower than the float64 sums that the host combines with the same kernel.
        on_host = tensors and all(tensor.dtype == torch.float64 and tensor.is_cpu for tensor in tensors)
        return fold(tensors, *args) if on_host else on_device(fold(tensors, *args))

    with mock.patch.object(_dispatch, "_fold", marking), _Mode() as mode:
        yield mode.reads
