"""The settings by which one piece of code may compute several losses. A trial holds only while they stay the same."""

from __future__ import annotations

import contextlib
import enum
import functools
import types
from collections.abc import Iterator
from typing import Any

from truestep._batch import tree
from truestep._step.observed import code_of

# A word that takes more values than this is a name and no switch, so the further ones are not told apart.
_MOST_WORDS = 8


def switches_of(function: Any, batch: Any, words: dict[object, set[object]]) -> frozenset[object]:
    """Those that the function reads, and those in the batch. `words` has the values that each has had so far.

    Of a number it counts only whether it is zero, as a weight is until its term starts.
    """
    found, code = set[object](), code_of(function)
    # The items of a list or a tuple may be rows.
    fields = {} if isinstance(batch, list | tuple) else tree.children(batch, "batch")
    for name, value in (*_read_by(function), *fields.items()):
        if issubclass(type(value), str | enum.Enum):
            seen = words.setdefault((code, name), set())
            seen.update([value] if len(seen) < _MOST_WORDS else [])
            found.add((name, value if value in seen else str))
        elif value is None or issubclass(type(value), int | float):
            found.add((name, bool(value)))
        elif callable(value):
            found.add((name, code_of(value)))
    return frozenset(found)


def _read_by(function: Any) -> Iterator[tuple[object, object]]:
    """What is bound to it, the globals that its code names, and the attributes and items of both that it names."""
    bound: list[tuple[object, Any]] = []
    names: set[str] = set()
    while function is not None:
        if isinstance(function, functools.partial):
            bound += [*enumerate(function.args), *function.keywords.items()]
            function = function.func
        elif isinstance(function, types.MethodType):
            bound.append(("self", function.__self__))
            function = function.__func__
        elif isinstance(function, types.FunctionType):
            names |= (own := _names_in(function.__code__))
            bound += [*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]
            bound += [(name, function.__globals__[name]) for name in own if name in function.__globals__]
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # It has not been assigned yet.
                    bound.append((name, cell.cell_contents))
            function = getattr(function, "__wrapped__", None)
        else:
            bound.append(("self", function))
            call = getattr(type(function), "forward", type(function).__call__)
            function = getattr(function, "__wrapped__", call if isinstance(call, types.FunctionType) else None)
    for key, value in bound:
        yield key, value
        if not issubclass(type(value), types.ModuleType):
            parts = value if type(value) is dict else getattr(value, "__dict__", {})
            yield from (((key, part), parts[part]) for part in names if part in parts)


@functools.lru_cache(maxsize=256)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union((each for each in code.co_consts if isinstance(each, str)), *inner)
