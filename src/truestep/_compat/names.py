"""What the tables are made of, and checking them against the installed libraries."""

from __future__ import annotations

import functools
import re
import sys
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

Version: TypeAlias = tuple[int, int]
# "read" is with a default, "match" compares the name as text, and "create" is a write that may be the first.
Use: TypeAlias = Literal["read", "match", "write", "create", "patch", "override"]
# An object has a name "always"; from its first forward on ("lazy"); or only "sometimes", as it has a mark or a
# gradient. The last two are looked for in the library's code. Without a "hint" the result is still right.
Presence: TypeAlias = Literal["always", "lazy", "sometimes", "hint"]


@dataclass(frozen=True)
class Library:
    package: str
    # The newest tested version, and the oldest if there are several, with as many parts as have to agree.
    tested: str
    tested_from: str = ""
    # Any before this is refused.
    oldest: Version = (0, 0)

    @property
    def version(self) -> str:
        return str(sys.modules[self.package].__version__)

    @property
    def remedy(self) -> str:
        return f"pip install '{self.package}=={self.tested}{'.*' * (self.tested.count('.') == 1)}'"

    def refusal(self, lack: str) -> ImportError:
        message = f"truestep cannot work with {self.package} {self.version}, {lack}. Run: {self.remedy}"
        return ImportError(message, name=self.package)

    def check_version(self) -> None:
        """Refuse one that is too old, and warn of any other that is untested."""
        tested = f"{self.tested_from} to {self.tested}" if self.tested_from else self.tested
        found = f"truestep relies on private parts of {self.package} and is tested with {tested}, not {self.version}."
        if _minor(self.version) < self.oldest:
            raise ValueError(f"{found} Run: {self.remedy}")
        first, last = _parts(self.tested_from or self.tested), _parts(self.tested)
        if not first <= _parts(self.version)[: len(last)] <= last:
            warnings.warn(f"{found} Compare a run with `truestep check`, or run: {self.remedy}", stacklevel=3)


class Name(NamedTuple):
    name: str
    use: Use
    presence: Presence
    # The first version that has it, and the first that has it no more.
    since: Version
    before: Version

    def is_expected_in(self, version: str) -> bool:
        major, minor = _minor(version)
        # A nightly build may be as the release before it or as the one that it leads to.
        earliest = (major, minor - 1) if re.match(r"[\d.]+(a|b|rc|dev)", version) else (major, minor)
        return self.presence != "hint" and self.since <= earliest and (major, minor) < self.before


def names(
    use: Use, listed: str, presence: Presence = "always", *, since: Version = (0, 0), before: Version = (999, 0)
) -> list[Name]:
    return [Name(name, use, presence, since, before) for name in listed.split()]


OWNERS: list[Owner] = []


class Owner:
    """The names that one feature of truestep relies on in one class, given as `module:class`, or in one module."""

    def __init__(self, library: Library, path: str, *groups: list[Name]) -> None:
        self.library, self.names = library, [name for group in groups for name in group]
        self.module, _, kind = path.partition(":")
        self.label = kind or self.module
        OWNERS.append(self)

    def require(self, *objects: object) -> None:
        """Raise unless the objects have the names that they always have, and the module's code has the others."""
        for entry in self._expected():
            if entry.presence == "always":
                self._require_on(objects, entry)
            # A module that nobody has imported has marked nothing.
            elif (code := _code_of(sys.modules.get(self.module))) and not code.has(entry):
                raise self.lacks(entry.name)

    def require_lazy(self, *objects: object) -> None:
        """For objects that have run a forward."""
        for entry in self._expected():
            if entry.presence == "lazy":
                self._require_on(objects, entry)

    def lacks(self, name: str) -> ImportError:
        return self.library.refusal(f"whose {self.label} has no {name}")

    def _expected(self) -> list[Name]:
        return _expected(self, self.library.version)

    def _require_on(self, objects: tuple[object, ...], entry: Name) -> None:
        for each in objects:
            kind: Any = type(each)
            if entry.use == "patch" and entry.name in properties_of(kind):
                raise self.library.refusal(f"whose {self.label}.{entry.name} is a property")
            if not hasattr(each, entry.name):
                raise self.lacks(entry.name)


@functools.cache
def _expected(owner: Owner, version: str) -> list[Name]:
    return [entry for entry in owner.names if entry.is_expected_in(version)]


def _parts(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)))


def _minor(version: str) -> Version:
    major, minor, *_ = *_parts(version), 0, 0
    return major, minor


@functools.lru_cache(256)
def properties_of(kind: Any) -> frozenset[str]:
    """The names that an instance's own dict cannot shadow."""
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return frozenset(name for name, member in members.items() if hasattr(type(member), "__set__"))


class _Code(NamedTuple):
    identifiers: frozenset[str]
    strings: frozenset[str]

    def has(self, entry: Name) -> bool:
        # What truestep creates, the library may only ever read by getattr.
        return entry.name in self.identifiers or (entry.use == "create" and entry.name in self.strings)


@functools.cache
def _code_of(module: types.ModuleType | None) -> _Code | None:
    """None where it cannot be read, which is no reason to refuse."""
    try:
        blocks = list(_blocks(module.__spec__.loader.get_code(module.__name__)))  # type: ignore[union-attr]
    except (AttributeError, ImportError, OSError):
        return None
    identifiers = frozenset(name for block in blocks for name in (*block.co_names, block.co_name))
    return _Code(identifiers, frozenset(each for block in blocks for each in block.co_consts if isinstance(each, str)))


def _blocks(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _blocks(constant)
