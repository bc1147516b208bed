"""The generators of the user's own that a loss may draw from, so that a trial can repeat their draws and undo them."""

from __future__ import annotations

import contextlib
import gc
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

# The search follows so many references in a row, looks at so many objects, and enters no longer container.
_DEPTH, _MOST_OBJECTS, _LONG = 8, 50_000, 1024
_ENDS = (type, types.ModuleType, types.FrameType, types.CodeType, torch.Tensor, str, bytes, int, float)


def find(roots: Iterable[object]) -> list[Any]:
    """torch's, Python's and NumPy's, in closures, globals and attributes. It runs none of the objects' code."""
    numpy = sys.modules.get("numpy.random")
    kinds = (torch.Generator, random.Random, *(() if numpy is None else (numpy.Generator, numpy.RandomState)))
    seen = {id(torch.default_generator), id(random.getstate.__self__), id(numpy and numpy.get_state.__self__)}  # type: ignore[attr-defined]
    found, level = [], list(roots)
    for _ in range(_DEPTH):
        following: list[object] = []
        for each in level:
            if id(each) in seen or issubclass(type(each), (*_ENDS, random.SystemRandom)):
                continue
            seen.add(id(each))
            if issubclass(type(each), kinds):
                found.append(each)
            elif len(seen) < _MOST_OBJECTS:
                following += _referents(each)
        level = following
    return found


def _referents(value: Any) -> list[object]:
    if type(value) is not types.FunctionType:
        is_long = type(value) in (list, tuple, set, dict) and len(value) > _LONG
        return [] if is_long else gc.get_referents(value)
    if (value.__module__ or "").partition(".")[0] == "torch":
        return [value.__dict__]
    bound = [*gc.get_referents(*value.__closure__ or ()), *(value.__defaults__ or ()), value.__kwdefaults__]
    return [*bound, value.__dict__, *map(value.__globals__.get, _names(value.__code__))]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, types.CodeType) else ()


@contextlib.contextmanager
def put_back(generators: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in generators:
            if isinstance(each, random.Random):
                stack.callback(each.setstate, each.getstate())
            elif hasattr(each, "bit_generator"):
                stack.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
            else:
                stack.callback(each.set_state, each.get_state())
        yield


def restart(generator: Any, seed: int) -> None:
    """One of Python's or NumPy's."""
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)
