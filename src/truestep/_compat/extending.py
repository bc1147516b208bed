"""Wrapping methods of another library's class for good, without importing that library.

A script may load its checkpoint, or start on its loader, before it builds a Step. No hook on an instance would hear of
that.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from truestep._compat.names import Owner


def extend(owner: Owner, /, **wrappers: Callable[..., object]) -> None:
    """Now, or once its module is imported. Each wrapper is called with the method, and then with the arguments.

    A name that is missing is passed over, as the script may never use truestep with it. `require` refuses it.
    """

    def install(module: ModuleType) -> None:
        kind = vars(module).get(owner.label)
        for name, wrapper in wrappers.items():
            if kind is not None and hasattr(kind, name):
                setattr(kind, name, _wrapped(getattr(kind, name), wrapper))

    if owner.module in sys.modules:
        install(sys.modules[owner.module])
        return
    _finder.waiting.setdefault(owner.module, []).append(install)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def require(*owners: Owner) -> None:
    """Raise unless these classes have all that was to be wrapped."""
    for owner in owners:
        owner.require(getattr(importlib.import_module(owner.module), owner.label))


def _wrapped(method: Callable[..., object], wrapper: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def extended(*args: Any, **kwargs: Any) -> object:
        return wrapper(method, *args, **kwargs)

    return extended


class _Finder:
    """Leaves the finding to the others, and calls those who wait once the module has run."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            loader.exec_module = functools.partial(self._execute, loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        for install in self.waiting.pop(module.__name__, ()):
            install(module)


_finder = _Finder()
