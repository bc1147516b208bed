"""Setting another library's attributes. Were one renamed, a plain write would succeed and have no effect."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from truestep._compat import extended_names, torch_names  # noqa: F401 (with the tables that it imports, it fills OWNERS)
from truestep._compat.names import OWNERS, Library, properties_of

_CREATED = frozenset(entry.name for owner in OWNERS for entry in owner.names if entry.use == "create")


class patch:
    """Set attributes for the length of a `with` block. A method is shadowed on the instance alone."""

    __slots__ = ("_before", "_owner", "_values")

    def __init__(self, owner: object, /, **values: Any) -> None:
        self._owner, self._values = owner, values

    def __enter__(self) -> None:
        owner: Any = self._owner
        values = self._values
        own, properties = vars(owner), properties_of(owner.__class__)
        before: dict[str, Any] = {}
        self._before = before
        for name in values:
            if name in properties:
                raise _library_of(owner).refusal(f"whose {type(owner).__name__}.{name} is a property")
            if name in own:
                before[name] = own[name]
            elif not hasattr(owner, name) and name not in _CREATED:
                raise _missing(owner, name)
        own.update(values)

    def __exit__(self, *_: object) -> None:
        own = vars(self._owner)
        for name in self._values:
            if name not in self._before:
                del own[name]
        own.update(self._before)


def wrap(owner: object, /, **wrappers: Callable[..., object]) -> patch:
    """Patch methods. Each wrapper is called with the method that it stands in for, and then with the arguments."""
    try:
        return patch(owner, **{name: functools.partial(each, getattr(owner, name)) for name, each in wrappers.items()})
    except AttributeError:
        raise _missing(owner, next(name for name in wrappers if not hasattr(owner, name))) from None


def assign(owner: object, /, **values: Any) -> None:
    """Set attributes for good."""
    for name, value in values.items():
        if name not in _CREATED and not hasattr(owner, name):
            raise _missing(owner, name)
        setattr(owner, name, value)


def _missing(owner: object, name: str) -> ImportError:
    return _library_of(owner).refusal(f"whose {_class_of(owner).__name__} has no {name}")


def _class_of(owner: object) -> type:
    return owner if isinstance(owner, type) else type(owner)


def _library_of(owner: object) -> Library:
    libraries = {each.library.package: each.library for each in OWNERS}
    packages = (kind.__module__.partition(".")[0] for kind in _class_of(owner).__mro__)
    return next((libraries[package] for package in packages if package in libraries), torch_names.TORCH)
