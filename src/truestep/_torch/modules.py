"""What a module keeps besides its parameters."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn


def module_buffers(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, dict[str, torch.Tensor | None]]]:
    """Each module with the live dict of its own buffers."""
    return [(module, module._buffers) for module in modules]
