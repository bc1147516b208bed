"""What `Step.scale` keeps for `Step.apply`, in a loop that calls backward itself."""

from __future__ import annotations

import contextlib

import torch

from truestep._errors import LayoutError
from truestep._layout.layout import Layout
from truestep._step.results import LocalResults
from truestep._step.trained import Trained


class OwnLoop:
    """From the first `scale` of a step to its `apply`."""

    def __init__(self, layout: Layout, trained: Trained) -> None:
        self._layout, self._trained = layout, trained
        self._contract = contextlib.ExitStack()
        self.close()

    def close(self) -> None:
        self._contract.close()
        self.scaled = False
        self.tally = LocalResults(self._layout._copies.device, self._layout._global.data)

    def note(self, loss: torch.Tensor) -> None:
        engines, trained = self._layout._local.engines, self._trained
        if not self.scaled:
            trained.refresh()
            trained.check_dtypes()
            trained.enforce_dtypes()
            for engine in engines:
                self._contract.enter_context(engine.in_own_loop(trained.dtypes))
            self.scaled = True
        for engine in engines:
            engine.before_own_backward(trained.dtypes)
        # torch's schedules also call the loss function on made-up inputs, to learn shapes.
        if self._layout._global.stages == 1:
            self.tally.losses.append(self.tally.kept(loss, "The loss"))

    def check(self) -> None:
        """Raise if the dtypes that were asked for cannot have held."""
        trained = self._trained
        trained.check_dtypes()
        if any(engine.holds_unreduced() for engine in self._layout._local.engines):
            raise ValueError(
                "FSDP has not reduced these gradients: the last backward ran with gradient sync or its all-reduce "
                "turned off. Turn them on for the last backward before apply()."
            )
        if self._layout._already_synced():
            raise LayoutError("sync_grads() has summed these gradients, and apply() would again. Leave it to apply().")
        relies_on_scale = self._layout._local.engines and (trained.dtypes.grads or trained.dtypes.wire)
        if relies_on_scale and not self.scaled and any(param.grad is not None for param in trained.params):
            raise ValueError(
                "Under DDP or FSDP, grad_dtype and reduce_dtype take hold in step.scale(loss), which this rank has "
                "not called. Call step.scale(loss).backward(), or let the step run the backward."
            )
        if not self.scaled:
            trained.enforce_dtypes()  # A rank that ran no backward still receives the others' gradients.
