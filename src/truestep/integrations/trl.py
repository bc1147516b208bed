"""TRL: its `SFTTrainer`, `DPOTrainer` and `GRPOTrainer`, with truestep's step."""

# ruff: noqa: E402 (the check for the framework comes before its import)

from __future__ import annotations

from truestep._optimizers.frameworks import require_installed

require_installed("trl", "transformers", "accelerate")

import contextlib
from collections.abc import Callable
from typing import Any

import trl

from truestep._compat import trl_names
from truestep._compat.names import Owner
from truestep.integrations._trl.dpo import DpoLoss
from truestep.integrations._trl.grpo import GrpoLoss
from truestep.integrations._trl.loss import ByExample
from truestep.integrations._trl.sft import SftLoss
from truestep.integrations.transformers import TrainerMixin

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]


class _TrlMixin(TrainerMixin):
    _truestep_names: Owner
    # In a microbatch, what goes around TRL's own loss.
    _truestep_around_loss: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

    def __init__(self, *args: Any, step_options: Any = None, **kwargs: Any) -> None:
        trl_names.TRL.check_version()
        if issubclass(self._truestep_loss, ByExample):
            if (step_options or {}).get("split") is not None:
                raise ValueError(f"{type(self).__name__} cuts its batches by example. Remove split from step_options.")
            step_options = {**(step_options or {}), "split": None}
        super().__init__(*args, step_options=step_options, **kwargs)
        self._truestep_names.require(self)
        trl_names.ACCELERATOR.require(self.accelerator)
        trl_names.GRADIENT_STATE.require(self.accelerator.gradient_state)


class SFTTrainer(_TrlMixin, trl.SFTTrainer):  # type: ignore[misc]
    """`trl.SFTTrainer`, with its arguments and `step_options`.

    Every label of a window weighs the same, rows are sorted and trimmed, and what does not fit in memory is cut.
    """

    _truestep_loss, _truestep_names = SftLoss, trl_names.SFT

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        """As TRL's. In training, what it logs is combined over the window."""
        with self._truestep_around_loss():
            return super().compute_loss(*args, **kwargs)


class DPOTrainer(_TrlMixin, trl.DPOTrainer):  # type: ignore[misc]
    """`trl.DPOTrainer`, with its arguments and `step_options`.

    Each term is a mean over its own count in the whole window, and what does not fit in memory is cut by pair.
    """

    _truestep_loss, _truestep_names = DpoLoss, trl_names.DPO

    def _compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with self._truestep_around_loss():
            return super()._compute_loss(*args, **kwargs)


class GRPOTrainer(_TrlMixin, trl.GRPOTrainer):  # type: ignore[misc]
    """`trl.GRPOTrainer`, with its arguments and `step_options`.

    Completions are generated and rewarded once. The update is the one that a window would give in one batch, and it
    is cut by completion if it does not fit in memory.
    """

    _truestep_loss, _truestep_names = GrpoLoss, trl_names.GRPO

    def _compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with self._truestep_around_loss():
            return super()._compute_loss(*args, **kwargs)
