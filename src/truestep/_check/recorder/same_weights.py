"""Filling a model's parameters from one seed, by name and by index in the whole parameter, however it is sharded."""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from . import models, sketch
from .errors import CheckError
from .part import Part

_CHUNK = 2**19


class SameWeights:
    """A model is filled at its first forward, when the script is done with initialising, loading and sharding it."""

    def __init__(self) -> None:
        self._met: dict[int, nn.Module] = {}
        self._filled: dict[int, torch.Tensor] = {}
        self._eager = contextlib.ExitStack()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with self._eager, nn.modules.module.register_module_forward_pre_hook(self._before_forward):
            self._eager.enter_context(torch.compiler.set_stance("force_eager"))  # Compiled code calls no hook.
            yield

    def require_filled(self, parts: list[Part]) -> None:
        """At a step, from which on compiled code runs compiled."""
        self._eager.close()
        if left := [part for part in parts if id(part.holder) not in self._filled]:
            raise CheckError(
                f"--same-weights could not fill {left[0].names[0]!r}: no module that holds it was called after its "
                "optimizer was built. Load one checkpoint in both runs instead."
            )

    def _before_forward(self, module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling() or id(module) in self._met or torch.utils.data.get_worker_info():
            return
        self._met |= {id(each): each for each in module.modules()}
        if next(module.parameters(), None) is None:
            return
        for optimizer in models.living()[1]:
            held = [tensor for group in optimizer.param_groups for tensor in group["params"]]
            # Between its steps, ZeRO 3 leaves the optimizer's groups empty.
            if held and all(id(tensor) in self._filled for tensor in held):
                continue
            found = models.Models(optimizer, held, [module])
            if any(each is module for each in found.modules):
                self._met |= {id(each): each for each in found.modules}
                fresh = [part for part in found.parts if id(part.holder) not in self._filled]
                for part in (*fresh, *found.working_copies) if fresh else ():
                    fill(part)
                self._filled |= {id(part.holder): part.holder for part in found.parts}


@torch.no_grad()
def fill(part: Part) -> None:
    """With a size that keeps activations near 1, and values that any float dtype holds exactly."""
    name, target = part.names[0], models.values(part, part.holder)
    if len(part.shape) > 1:
        centre, spread = 0.0, max(math.prod(part.shape[1:]), 1) ** -0.5
    else:
        centre, spread = (0.0, 0.02) if "bias" in name.rpartition(".")[2] else (1.0, 0.1)
    grain = 2.0 ** (math.ceil(math.log2(centre + spread)) - 8)
    values = torch.empty(target.numel(), dtype=target.dtype, device="cpu")
    for offset in range(0, len(values), _CHUNK):
        count = min(_CHUNK, len(values) - offset)
        if isinstance(part.place, list):
            indices = sketch.flat_indices(part.place, part.shape, offset, count)
        else:
            indices = torch.arange(count, device="cpu") + (part.place + offset)
        drawn = centre + spread * _uniform(indices, zlib.crc32(name.encode()))
        values[offset : offset + count] = (drawn / grain).round() * grain
    target.copy_(values.view(target.shape))


def _uniform(indices: torch.Tensor, seed: int) -> torch.Tensor:
    """From -1 to 1. A hash of each index, as a generator's stream cannot be entered in the middle."""
    bits = indices ^ (indices >> 32)
    for salt in (seed, 0x9E3779B9, seed >> 7):
        bits = ((bits ^ salt) & 0xFFFFFFFF) * 0x2C1B3C6D & 0xFFFFFFFF
        bits ^= bits >> 15
    return bits.double() / 2**31 - 1
