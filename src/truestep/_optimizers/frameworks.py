"""What the rest of truestep may ask of a training framework, and the versions whose private parts are known."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import warnings
from collections.abc import Iterable, Iterator

import torch

_TESTED = {"accelerate": "1.16", "lightning": "2.6", "pytorch_lightning": "2.6", "transformers": "5.27"}


class OptimizerWrapper:
    """A framework's wrapper around an optimizer. A Step goes past the wrapper, and tells it what happened."""

    # What the wrapper holds. None where the model's engine steps it.
    optimizer: torch.optim.Optimizer | None = None
    # With which the framework would scale the loss.
    scaler: torch.amp.GradScaler | None = None

    def check(self, *, counted: bool) -> None:
        """Raise if a step now would be wrong. `counted`: it will divide the user's own backwards by a count."""

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Around the part of a step in which the optimizer may run."""
        yield

    def finished(self, *, applied: bool) -> None:
        """Leave the wrapper as its own `step()` would have."""


def require_installed(adapter: str, *others: str) -> None:
    """An adapter and its extra are named after its framework's package."""
    for package in (adapter, *others):
        if importlib.util.find_spec(package) is None:
            message = f"truestep.integrations.{adapter} needs {package}. Run: pip install 'truestep[{adapter}]'"
            raise ModuleNotFoundError(message, name=package)


def require_known(package: str, owner: object, names: Iterable[str]) -> None:
    """Raise if `owner` lacks one of the private `names` that truestep relies on. Warn if the version is untested."""
    found, tested = importlib.import_module(package).__version__, _TESTED[package]
    remedy = f"pip install '{package}=={tested}.*'"
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ImportError(f"truestep cannot work with {package} {found}, which has no {missing[0]}. Run: {remedy}")
    if found.split(".")[:2] != tested.split("."):
        warnings.warn(
            f"truestep relies on private parts of {package} and is tested with {tested}, not {found}. Compare a few "
            f"steps with a one-process run, or run: {remedy}",
            stacklevel=2,
        )
