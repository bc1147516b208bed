"""The factors by which a user's loss makes up for stock Trainer's averaging over ranks and summing over batches.

truestep does both itself, so such a factor must go. A weight may equal it by chance, so the loss's graph has to show
the factor, and its code has to name it.
"""

from __future__ import annotations

import functools
import inspect
import math
import re
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import torch

from truestep.integrations._loss_graph import Term, number_of, same

_RANKS = re.compile(r"n(um)?_?(proc|gpu|device)|world|ranks", re.IGNORECASE)
_LIBRARIES = ("transformers", "truestep", "torch", "accelerate")


class LossCode:
    """The names in the user's own `compute_loss`, `training_step` and loss function, and in the helpers beside them."""

    def __init__(self, trainer: Any) -> None:
        owners = [vars(owner) for owner in (trainer, *type(trainer).__mro__)]
        losses = [owner.get("compute_loss") for owner in owners]
        others = [trainer.compute_loss_func, *(owner.get("training_step") for owner in owners)]
        of_losses = names_in(losses, trainer)
        self.names = of_losses | names_in(others, trainer)
        # Stock's compute_loss makes up for the ranks by itself, if it runs.
        self._replaces_stock = bool(of_losses) and "compute_loss" not in of_losses

    def multiplies_by_ranks(self, terms: list[Term], offered: torch.Tensor | None, ranks: int) -> bool:
        """Whether a sum is divided by `num_items_in_batch / ranks`, in whatever order."""
        if ranks == 1 or offered is None or not any(map(_RANKS.search, self.names)):
            return False
        # While that option is off, as it is for truestep's microbatches, a copy of stock's code has no such factor.
        could_be_merged = self._replaces_stock and "average_tokens_across_devices" not in self.names
        for term in terms:
            numbers = [(divides, number_of(by)) for divides, by in term.scalings if by is not None]
            if not term.is_mean and any(divides and same(by * ranks, offered) for divides, by in numbers):
                return True
            is_exact = (False, ranks) in numbers
            if term.is_divided_by(offered) and (is_exact or (could_be_merged and len(numbers) > 1)):
                return True
        return False

    def divides_by_steps(self, terms: list[Term] | None, steps: int) -> bool:
        """Whether the loss is scaled by `gradient_accumulation_steps`. No `terms` means that not all were seen."""
        if steps == 1 or "gradient_accumulation_steps" not in self.names:
            return False
        if terms is None or (len(terms) == 1 and len(terms[0].scalings) > (not terms[0].is_mean)):
            return True
        numbers = [abs(number_of(by)) for term in terms for _, by in term.scalings if by is not None]
        return any(_is_multiple(each, steps) or _is_multiple(1 / each, steps) for each in numbers if each)

    def divides_by_batch_size(self, terms: list[Term], size: int) -> bool:
        divisors = [number_of(by) for term in terms for divides, by in term.scalings if divides and by is not None]
        named = any("batch_size" in name for name in self.names)
        return named and (size == 1 or any(_is_multiple(divisor, size) for divisor in divisors))


def _is_multiple(number: float, of: int) -> bool:
    return math.isfinite(number) and round(number / of) > 0 and same(number, round(number / of) * of)


def names_in(functions: list[Any], owner: object) -> set[str]:
    """Of those that are no framework's, and of the methods of `owner` and the helpers that they name."""
    names: set[str] = set()
    seen: set[object] = set()
    pending = list(functions)
    while pending:
        function = _plain(pending.pop())
        if function is None or function in seen or (function.__module__ or "").partition(".")[0] in _LIBRARIES:
            continue
        seen.add(function)
        own = {name for code in _blocks(function.__code__) for name in (*code.co_names, *code.co_freevars)}
        names |= own
        pending += [inspect.getattr_static(owner, name, None) for name in own]
        helpers = filter(None, map(_plain, [*map(function.__globals__.get, own), *_enclosed(function)]))
        pending += [each for each in helpers if each.__module__ == function.__module__ or not _is_installed(each)]
    return names


def _is_installed(function: types.FunctionType) -> bool:
    return function.__code__.co_filename.startswith((*map(sysconfig.get_path, ("stdlib", "purelib")), "<frozen"))


def _plain(function: Any) -> types.FunctionType | None:
    if isinstance(function, functools.partial | types.MethodType | staticmethod):
        return _plain(function.func if isinstance(function, functools.partial) else function.__func__)
    function = inspect.unwrap(function) if isinstance(function, types.FunctionType) else None
    return function if isinstance(function, types.FunctionType) else None


def _enclosed(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            continue


def _blocks(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _blocks(constant)
