"""Adding up many microbatches' gradients in 16 bits, without an error that grows with their number.

In bf16, 256 + 1 is 256. So a batch that had to be cut finely would take another step than one that fitted whole.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from truestep._torch import dtensor

# So many microbatches are added up in the gradients' own dtype.
SHORT = 16
_CHUNK = 2**20


class WideSums:
    """Moves the gradients into fp32 sums after every `SHORT` backwards, and rounds them back at the end."""

    def __init__(self, params: Sequence[torch.Tensor]) -> None:
        self._params, self._backwards = params, 0
        self._sums: dict[int, torch.Tensor] = {}

    def _gradients(self) -> Iterator[tuple[int, torch.Tensor]]:
        found = ((id(param), dtensor.local(param.grad).detach()) for param in self._params if param.grad is not None)
        return ((key, grad) for key, grad in found if _is_narrow(grad))

    def after_backward(self) -> None:
        self._backwards += 1
        for key, grad in self._gradients() if self._backwards % SHORT == 0 else ():
            self._sums[key] = self._sums[key].add_(grad) if key in self._sums else grad.float()
            grad.zero_()

    def round_back(self) -> None:
        for key, grad in self._gradients():
            if key in self._sums:
                grad.copy_(self._sums.pop(key).add_(grad))


@contextlib.contextmanager
def rounding_at_random(params: Sequence[torch.Tensor], seed: int) -> Iterator[None]:
    """Where the wide sums do not fit: round each addition up or down so that it is right on average."""
    with contextlib.ExitStack() as hooks:
        for position, param in enumerate(params):
            if param.requires_grad:
                # Ranks that hold copies must draw the same numbers, whatever else each of them holds.
                seeds = (
                    hash((seed, position, turn)) % 2**63
                    for position, turn in zip(itertools.repeat(position), itertools.count())
                )
                hooks.enter_context(param.register_hook(functools.partial(_add, param, seeds)))
        yield


def _add(param: torch.Tensor, seeds: Iterator[int], grad: torch.Tensor | None) -> torch.Tensor | None:
    """Add `grad` to the parameter's, and leave autograd zeros to add."""
    if grad is None or param.grad is None or not dtensor.placed_alike(grad, param.grad):
        return None
    total, addend = dtensor.local(param.grad), dtensor.local(grad)
    if not _is_narrow(total) or addend.layout != torch.strided:
        return None
    generator = torch.Generator(total.device).manual_seed(next(seeds))
    rows = max(1, _CHUNK * len(total) // total.numel()) if total.numel() > _CHUNK else 0
    for sums, addends in zip(total.split(rows), addend.split(rows), strict=True) if rows else [(total, addend)]:
        exact = sums.float() + addends
        nearest = exact.to(sums.dtype)
        error = exact - nearest
        other = nearest.nextafter(torch.full_like(nearest, math.inf).copysign_(error))
        draws = torch.rand(exact.shape, generator=generator, dtype=torch.float32, device=exact.device)
        sums.copy_(torch.where(draws < error / (other.float() - nearest), other, nearest))
    return dtensor.like(grad, torch.zeros_like(addend))


def _is_narrow(grad: torch.Tensor) -> bool:
    return grad.dtype in (torch.bfloat16, torch.float16) and grad.layout == torch.strided
