"""Where a framework's checkpoint and a Step meet, whichever comes first: on the optimizer that both have."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

# In a framework's own dict. "truestep" is a likely key of the user's.
KEY = "truestep_steps"
_VERSION = 1
_ATTRIBUTE = "_truestep_steps"


class Resumable(Protocol):
    """A Step's state."""

    def whole(self, *, writing: bool, together: bool = True) -> dict[str, Any]:
        """With whole master weights on the CPU, on the ranks that are `writing`.

        A collective where they are sharded. `together` says that all ranks call it in any case.
        """

    def resume(self, saved: Mapping[str, Any]) -> None:
        """Load what this Step has a use for."""


class Steps:
    """The Steps of one optimizer. That which took its last step is saved, and all of them load."""

    def __init__(self) -> None:
        self._all: weakref.WeakSet[Resumable] = weakref.WeakSet()
        # It is kept when its Step is closed or dropped, as a last checkpoint may follow.
        self.latest: Resumable | None = None
        self._has_stepped = False
        # Until the next step, for Steps that are yet to be built.
        self._loaded: Mapping[str, Any] | None = None

    def add(self, step: Resumable) -> None:
        if self._loaded is not None:
            step.resume(self._loaded)
        self._all.add(step)
        if not self._has_stepped:
            self.latest = step

    def stepped(self, step: Resumable) -> None:
        self.latest, self._has_stepped, self._loaded = step, True, None

    def save(self, *, writing: bool, together: bool) -> Mapping[str, Any] | None:
        return self._loaded if self.latest is None else self.latest.whole(writing=writing, together=together)

    def load(self, saved: Mapping[str, Any] | None) -> None:
        if saved is not None:
            for step in list(self._all):
                step.resume(saved)
        self._loaded = saved


def steps_of(optimizer: object, *, keep: bool = False) -> Steps:
    """Unless they are to `keep` something, an optimizer that has none is left as it is."""
    steps: Steps = vars(optimizer).get(_ATTRIBUTE) or Steps()
    if keep:
        vars(optimizer)[_ATTRIBUTE] = steps
    return steps


def without_steps(optimizers: Iterable[Any]) -> list[Any]:
    return [optimizer for optimizer in optimizers if steps_of(optimizer).latest is None]


def save(optimizers: Iterable[object], *, writing: bool, together: bool = True) -> dict[str, Any] | None:
    """Each optimizer's Step, by the optimizer's position. None if none has a Step."""
    states = {str(at): steps_of(each).save(writing=writing, together=together) for at, each in enumerate(optimizers)}
    states = {at: state for at, state in states.items() if state is not None}
    return {"version": _VERSION, "states": states} if states else None


def load(optimizers: Iterable[object], saved: Any) -> None:
    """`saved` is None for a checkpoint that was made without a Step, which leaves the Steps as they are."""
    if saved is not None:
        require_known(saved)
    for at, optimizer in enumerate(optimizers):
        state = saved and saved["states"].get(str(at))
        steps_of(optimizer, keep=state is not None).load(state)


def require_known(saved: Any) -> None:
    version = saved.get("version") if isinstance(saved, Mapping) else None
    if isinstance(version, int) and version > _VERSION:
        raise ValueError(
            f"This checkpoint's Steps have version {version}, and this truestep reads up to {_VERSION}. Upgrade it."
        )
    states = saved.get("states") if version == _VERSION else None
    if not isinstance(states, Mapping) or not all(isinstance(state, Mapping) for state in states.values()):
        raise ValueError("The Steps in this checkpoint are damaged. Resume from another.")
