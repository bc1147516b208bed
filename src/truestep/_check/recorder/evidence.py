"""What the forward passes show: the dtype that they compute in, the rows that go in, and whether they draw lots."""

from __future__ import annotations

import array
import contextlib
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from . import hooks, identity, models

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
MOST_ROWS = 4096
# How many elements of a row go into its hash.
_SAMPLE = 512


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype.to_real()).removeprefix("torch.")


def _kernel(module: nn.Module) -> str:
    return "conv" if isinstance(module, _CONVOLUTIONS) else "rnn" if isinstance(module, nn.RNNBase) else "matmul"


class Evidence:
    """The dtypes and the rows bear on a verdict. The rest helps to name its cause."""

    def __init__(self, counts: Callable[[], bool]) -> None:
        """`counts` tells whether the pass that is running is part of a step."""
        self._counts = counts
        self.dtypes: set[str] = set()
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.scaler_calls = 0
        self.forget()

    def forget(self) -> None:
        self._rows: list[list[int]] | None = []
        self._random = self._is_later_stage = False
        # The first module with weights to run, which starts each later pass too, and the generator's state there.
        self._entry: int | None = None
        self._lots: torch.Tensor | None = None

    def take(self, most_rows: int, key: str) -> dict[str, Any]:
        """What has been seen since the last call. `rows` is None if there were too many."""
        rows = self._rows if self._rows is not None and len(self._rows) <= most_rows else None
        rows = rows and [[identity.keyed(key, checksum) for checksum in row] for row in rows]
        seen = {"dtypes": sorted(self.dtypes), "random": self._random, "rows": rows, "stage": self._is_later_stage}
        self.forget()
        return seen

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        handle = nn.modules.module.register_module_forward_hook(self._after_forward, with_kwargs=True)
        try:
            with (
                hooks.after_each_call(torch.autocast, "__enter__", self._note_autocast),
                hooks.after_each_call(torch.amp.GradScaler, "step", self._note_scaler),
            ):
                yield
        finally:
            hooks.forget_hook(handle)

    def note_tf32(self, modules: Iterable[nn.Module], held: Iterable[torch.Tensor]) -> None:
        """From the settings alone, since the hook sees neither compiled code nor an RNN's output."""
        # cuDNN's are on by default, and must not loosen the check of a model that has no use for them.
        kernels = {"matmul", *map(_kernel, modules)}
        devices = {tensor.device for tensor in held if tensor.dtype in (torch.float32, torch.complex64)}
        if any(kernels & hooks.uses_tf32(device) for device in devices):
            self.dtypes.add("tf32")

    def _note_scaler(self, _: object) -> None:
        self.scaler_calls += 1

    def _note_autocast(self, _: object) -> None:
        accelerator = torch.accelerator.current_accelerator()
        for device in ("cpu", *([accelerator.type] if accelerator else ())):
            if torch.is_grad_enabled() and torch.is_autocast_enabled(device):
                self.dtypes.add(dtype_name(torch.get_autocast_dtype(device)))

    def _after_forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or torch.utils.data.get_worker_info():
            return
        self.modules[id(module)] = module
        if isinstance(module, _DROPOUTS) and module.training and module.p > 0:
            self._random = True
        if not (isinstance(output, torch.Tensor) and models.has_weights(module)) or output.is_meta:
            return
        if output.is_floating_point():
            self.dtypes.add(dtype_name(output.dtype))
        if _kernel(module) in hooks.uses_tf32(output.device):
            self.dtypes.add("tf32")
        lots = torch.cuda.get_rng_state(output.device) if output.is_cuda else torch.get_rng_state()
        if self._entry in (None, id(module)):
            self._entry, self._lots = id(module), lots
            self._note_rows(next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)), None))
        elif self._lots is not None and not torch.equal(lots, self._lots):
            self._random = True

    def _note_rows(self, batch: torch.Tensor | None) -> None:
        if batch is None or not self._counts():
            return
        self._is_later_stage |= batch.requires_grad and batch.is_leaf
        if self._rows is None:
            return
        plain = type(batch) is torch.Tensor and batch.layout == torch.strided and not batch.is_nested
        if not plain or batch.is_complex() or not batch.dim() or len(self._rows) + len(batch) > MOST_ROWS:
            self._rows = None
        elif batch.numel():
            # Inside torch.func's transforms a tensor has no values to read.
            with contextlib.suppress(RuntimeError):
                self._rows += hashes(batch.detach().reshape(len(batch), -1))


def hashes(rows: torch.Tensor) -> list[list[int]]:
    """For each row, hashes of which an equal row shares one, also after a cast or with other padding on the right."""
    if rows.is_floating_point():
        sample = rows[:, :: -(-rows.shape[1] // _SAMPLE)].cpu().bfloat16().contiguous().view(torch.int16)
        return [[zlib.crc32(array.array("q", row))] for row in sample.tolist()]
    runs = [array.array("q", row.unique_consecutive().tolist()) for row in rows[:, :_SAMPLE].long().cpu()]
    return [[zlib.crc32(run), zlib.crc32(run[:-1] or run)] for run in runs]
