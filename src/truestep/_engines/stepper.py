"""What truestep may ask of an engine that keeps the gradients and steps its optimizer itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple

import torch

from truestep._engines.base import Dtypes, Engine


class Piece(NamedTuple):
    """This rank's `values` are elements `start` onward of a flattened weight of that `shape`."""

    shape: torch.Size
    start: int
    values: torch.Tensor


class Scaler(NamedTuple):
    """A loss scale that the engine keeps, and saves in its checkpoints."""

    read: Callable[[], float]
    # Takes whether the step overflowed.
    update: Callable[[bool], None]


class Stepper(Engine, ABC):
    """Gradients go by the id of their parameter. One of which this rank holds no element is left out."""

    # A limit on the norm that the user configured in the engine. A step does not apply it.
    configured_clip: float | None = None

    def before_own_backward(self, dtypes: Dtypes) -> None:
        if self.trained():
            raise ValueError(
                f"A {self.name} engine scales and reduces in its own backward, so scale() and apply() cannot be used "
                "with it. Call step(loss_fn, batch), or keep the engine's loop and use clip_grad_norm_(engine, limit)."
            )

    @abstractmethod
    def trained(self) -> list[torch.Tensor]:
        """The model's parameters that the engine's optimizer moves."""

    @abstractmethod
    def optimizers(self) -> list[object]:
        """The engine's optimizer, under each form in which a user may hold it."""

    @abstractmethod
    def master_optimizer(self) -> torch.optim.Optimizer:
        """The optimizer over this rank's master weights, to read its size from."""

    @abstractmethod
    def scaler(self) -> Scaler | Literal["dynamic"] | None:
        """How the engine is configured to scale the loss."""

    @abstractmethod
    def piece(self, param: torch.Tensor) -> Piece | None:
        """None where the gradient is kept whole."""

    @abstractmethod
    def gradients(self) -> dict[int, torch.Tensor]:
        """Views of this rank's reduced gradients."""

    @abstractmethod
    def hand_over(self, reached: Collection[int]) -> dict[int, torch.Tensor]:
        """Move the gradients of `reached` to the master weights, and return views of them there."""

    @abstractmethod
    def step(self) -> None:
        """Step on what was handed over, as it now stands, and publish the weights. Other parameters do not move."""

    @abstractmethod
    def record(self, *, applied: bool, norm: float, loss: float | None) -> None:
        """End a step, applied or skipped: the engine's counters, learning rate and logs."""

    @abstractmethod
    def own_loop_scale(self) -> float:
        """What the engine's own backward has multiplied the gradients by. Raises unless it has reduced them."""

    @abstractmethod
    def forgo_clipping(self) -> None:
        """The present gradients have been clipped, so the engine's own next step must not clip them."""


def steppers(engines: Iterable[Engine]) -> list[Stepper]:
    """Those that have parameters to train."""
    return [engine for engine in engines if isinstance(engine, Stepper) and engine.trained()]
