"""How a value of one microbatch combines with those of all other microbatches and data ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch


@dataclass(frozen=True, eq=False)
class Mean:
    """Σ total ÷ Σ count. As a loss, `total` is the microbatch's summed loss and `count` the tokens that it covers.

    >>> losses = torch.tensor([2.0, 4.0])
    >>> Mean(losses.sum(), count=len(losses))
    Mean(total=tensor(6.), count=2)
    """

    total: torch.Tensor | float
    count: torch.Tensor | float

    def __add__(self, other: object) -> NoReturn:
        raise TypeError(
            "A Mean cannot be added or scaled, as its count is known only once the whole batch has run. Return the "
            'terms as {"a": Mean(...), "b": Mean(...)}, and pass objective=lambda whole: whole["a"] + whole["b"].'
        )

    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __add__


@dataclass(frozen=True, eq=False)
class Sum:
    """Σ value. As a loss, it serves for terms that have each been divided by their own global count.

    >>> Sum(torch.tensor(0.25))
    Sum(value=tensor(0.2500))
    """

    value: torch.Tensor | float


@dataclass(frozen=True, eq=False)
class Max:
    """The largest value, over all elements if it has several.

    >>> Max(torch.tensor([1.0, 5.0]))
    Max(value=tensor([1., 5.]))
    """

    value: torch.Tensor | float


@dataclass(frozen=True, eq=False)
class Min:
    """The smallest value, over all elements if it has several.

    >>> Min(3)
    Min(value=3)
    """

    value: torch.Tensor | float


@dataclass(frozen=True, eq=False)
class Cat:
    """Tensors joined along dimension 0, or lists joined, by data rank and then by row. Metrics come on the CPU.

    With `local`, only this rank's rows are joined, and tensors stay on their device.

    >>> Cat(["yes", "no"])
    Cat(value=['yes', 'no'], local=False)
    """

    value: torch.Tensor | Sequence[Any]
    local: bool = field(default=False, kw_only=True)
