"""What a forward changes besides gradients: buffers and random state."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from truestep._torch import dtensor
from truestep._torch.modules import all_modules

# Integer buffers of this many elements are quantised weights or masks, too large to copy at every step.
_LARGE = 2**20


class Buffers:
    """The buffers of some modules, as they are now."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._layers = layers = all_modules(models)
        self._bound = {id(layer): (dict(held), _numbers(layer)) for layer in layers if (held := layer._buffers)}
        self._copied: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._watched: list[tuple[torch.Tensor, int]] = []
        # DDP overwrites its buffers with rank 0's at every step, and after a failure on rank 0 with a stand-in's zeros.
        wrappers = [layer for layer in layers if isinstance(layer, DistributedDataParallel)] if self._bound else []
        overwritten = {id(b) for ddp in wrappers for b in ddp.buffers()}
        for buffer in {id(b): b for held, _ in self._bound.values() for b in held.values() if b is not None}.values():
            if nn.parameter.is_lazy(buffer) or buffer.is_meta or buffer.layout != torch.strided:
                continue
            values = dtensor.local(buffer).detach() if type(buffer) is not torch.Tensor else buffer
            if (
                values.is_floating_point()
                or values.numel() < _LARGE
                or values.is_inference()
                or id(buffer) in overwritten
            ):
                self._copied.append((values, values.detach().clone()))
            else:
                self._watched.append((values, values._version))

    @torch.no_grad()
    def restore(self) -> None:
        for layer in self._layers:
            current, (held, numbers) = layer._buffers, self._bound.get(id(layer), ({}, {}))
            if rebound := [name for name in current if name not in held or current[name] is not held[name]]:
                # A cache that was replaced, such as rotary embeddings', comes with attributes that describe it.
                if not layer.state_dict().keys() & set(rebound):
                    vars(layer).update(numbers)
                current.clear()
                current.update(held)
        for buffer, saved in self._copied:
            if buffer.shape != saved.shape:
                buffer.resize_(saved.shape).copy_(saved)
            elif not torch.equal(buffer, saved.to(buffer)):
                buffer.copy_(saved)
        for buffer, version in self._watched:
            if buffer._version != version:
                raise RuntimeError(
                    f"A forward changed an integer buffer of shape {list(buffer.shape)} in place, and such buffers "
                    "are not copied, so it cannot be undone. Assign a new tensor to the buffer instead."
                )


def _numbers(layer: nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(layer).items() if type(value) in (int, float)}


class RandomState:
    """The global generators of torch, Python and NumPy, as they are now."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._cpu, self._python = torch.get_rng_state(), random.getstate()
        self._devices = {
            d: torch.get_device_module(d).get_rng_state(d) for d in devices if d.type not in ("cpu", "meta")
        }
        self._numpy = sys.modules["numpy.random"].get_state() if "numpy.random" in sys.modules else None

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        random.setstate(self._python)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)
