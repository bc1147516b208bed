"""The step's last multiply, which a fused optimizer can do in the pass that it makes anyway."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from truestep import _kernels
from truestep._compat import patch

# Not their subclasses, whose step may read the gradients.
_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)


@contextlib.contextmanager
def multiplied(
    optimizer: Any, grads: Sequence[torch.Tensor], factors: Sequence[float], copied: Iterable[bool], *, watched: bool
) -> Iterator[None]:
    """Around a step that is to use each gradient times its factor.

    `copied`: other ranks hold the same values, and must end with the same bits. `watched`: hooks read them first.
    """
    if type(optimizer) not in _FUSABLE or not all(group.get("fused") for group in optimizer.param_groups):
        _kernels.scale_(grads, factors)
        yield
        return
    kinds = list(zip([grad.dtype for grad in grads], factors, copied, strict=True))
    # Adam and Adagrad copy the divisor to each other device without waiting, and the CPU's kernel reads it at once.
    on_one_device = len({grad.device for grad in grads}) == 1
    if on_one_device and not watched and all(kind[1] == factors[0] and _can_fuse(*kind) for kind in set(kinds)):
        # No found_inf goes with it: a step that is not finite never gets here.
        with patch(optimizer, grad_scale=_divisor(factors[0], grads[0].device)):
            yield
        return
    # Another rank's kernel may have divided, so copies are divided too. A product can differ in the last bit.
    divided = [is_copied and _can_fuse(dtype, factor, is_copied) for dtype, factor, is_copied in kinds]
    for grad, factor in itertools.compress(zip(grads, factors, strict=True), divided):
        grad.div_(_divisor(factor, grad.device))
    _kernels.scale_(grads, [1.0 if done else factor for factor, done in zip(factors, divided, strict=True)])
    yield


def _can_fuse(dtype: torch.dtype, factor: float, copied: bool) -> bool:
    """The kernels take a float32 divisor, and use a 16-bit gradient's quotient before it is rounded."""
    exact = dtype == torch.float32 or (dtype in (torch.bfloat16, torch.float16) and not copied)
    return exact and factor != 1 and 2.0**-126 < factor < 2.0**126


def _divisor(factor: float, device: torch.device) -> torch.Tensor:
    return torch.full((), 1 / factor, dtype=torch.float32, device=device)
