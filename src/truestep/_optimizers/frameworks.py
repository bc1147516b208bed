"""What the rest of truestep may ask of a training framework."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator

import torch


class OptimizerWrapper:
    """A framework's wrapper around an optimizer. A Step goes past the wrapper, and tells it what happened."""

    # What the wrapper holds. None where the model's engine steps it.
    optimizer: torch.optim.Optimizer | None = None
    # With which the framework would scale the loss.
    scaler: torch.amp.GradScaler | None = None

    def accumulation_steps(self) -> int:
        """How many batches the user has configured the framework to make one step of."""
        return 1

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


def comes_from(package: str, optimizer: object) -> bool:
    """Whether a package has defined its class or a base of it. This imports nothing."""
    return any(kind.__module__.startswith(f"{package}.") for kind in type(optimizer).__mro__)
