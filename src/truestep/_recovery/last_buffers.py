"""Undoing a skipped step's forwards in a loop of the user's own."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from truestep._recovery.tensors import LARGE, are_equal, is_dense
from truestep._torch import dtensor


class LastBuffers:
    """The buffers as the last step left them, for a loop in which truestep hears of a forward only afterwards."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._kept = [
            (layer, name, buffer, buffer._version, dtensor.local(buffer).detach().clone())
            for layer in layers
            for name, buffer in layer._buffers.items()
            if buffer is not None and is_dense(buffer) and not buffer.is_inference() and buffer.numel() < LARGE
        ]

    @torch.no_grad()
    def undo_skipped_step(self) -> None:
        """The user may have loaded or set a buffer since. So a layer's are put back only if a forward shows in one:
        it is no longer finite, or has changed as under BatchNorm's kernel, with no new version.
        """
        pairs, touched = [], set()
        for layer, name, buffer, version, values in self._kept:
            if (now := dict(layer._buffers.items()).get(name)) is not None and dtensor.local(now).shape == values.shape:
                current = dtensor.local(now).detach()
                pairs.append((layer, current, values := values.to(current)))
                unsigned = now is buffer and now._version == version and not are_equal(current, values)
                if unsigned or (values.isfinite().all() and not current.isfinite().all()):
                    touched.add(id(layer))
        for layer, current, values in pairs:
            if id(layer) in touched:
                current.copy_(values)
