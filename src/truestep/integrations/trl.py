"""TRL: its `SFTTrainer`, `DPOTrainer` and `GRPOTrainer`, with truestep's step."""

# ruff: noqa: E402 (the check for the framework comes before its import)

from __future__ import annotations

from truestep._optimizers.frameworks import require_installed

require_installed("trl", "transformers", "accelerate")

from typing import Any

import trl
from transformers.models.mixtral import modeling_mixtral

from truestep._compat import trl_names
from truestep._compat.names import Owner
from truestep.integrations._trainer.evaluation import Evaluation
from truestep.integrations._trl.dpo import Dpo
from truestep.integrations._trl.evaluation import TrlEvaluation
from truestep.integrations._trl.grpo import Grpo
from truestep.integrations._trl.loss import TrlLoss
from truestep.integrations._trl.sft import Sft
from truestep.integrations._trl.task import Task
from truestep.integrations.transformers import TrainerMixin

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]


class _TrlMixin(TrainerMixin):
    _truestep_loss = TrlLoss
    _truestep_evaluates: type[Evaluation] = TrlEvaluation
    _truestep_kind: type[Task]
    _truestep_names: Owner

    def __init__(self, *args: Any, step_options: Any = None, **kwargs: Any) -> None:
        trl_names.TRL.check_version()
        if kwargs.get("router_balance", "batch") != "batch":
            raise ValueError(f"{type(self).__name__} balances routers over each batch. Remove router_balance.")
        if self._truestep_kind.goes_by_example:
            if (step_options or {}).get("split") is not None:
                raise ValueError(f"{type(self).__name__} cuts its batches by example. Remove split from step_options.")
            step_options = {**(step_options or {}), "split": None}
        self._truestep_task = self._truestep_kind(self)
        super().__init__(*args, step_options=step_options, **kwargs)
        self._truestep_names.require(self)
        trl_names.ACCELERATOR.require(self.accelerator)
        trl_names.ROUTERS.require(modeling_mixtral)

    def _truestep_find_objectives(self) -> None:
        """`TrlLoss` has its own, which come after a window's generation."""


class SFTTrainer(_TrlMixin, trl.SFTTrainer):  # type: ignore[misc]
    """`trl.SFTTrainer`, with its arguments and `step_options`.

    Every label of a window weighs the same, rows are sorted and trimmed, and what does not fit in memory is cut.
    """

    _truestep_kind, _truestep_names = Sft, trl_names.SFT

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        """As TRL's. What it logs is combined over the window."""
        with self._truestep_task.around_own_loss():
            return super().compute_loss(*args, **kwargs)

    compute_loss._truestep_goes_by_row = True  # type: ignore[attr-defined]


class DPOTrainer(_TrlMixin, trl.DPOTrainer):  # type: ignore[misc]
    """`trl.DPOTrainer`, with its arguments and `step_options`.

    Each term is a mean over its own count in the whole window, and what does not fit in memory is cut by pair.
    """

    _truestep_kind, _truestep_names = Dpo, trl_names.DPO

    def _compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with self._truestep_task.around_own_loss():
            return super()._compute_loss(*args, **kwargs)


class GRPOTrainer(_TrlMixin, trl.GRPOTrainer):  # type: ignore[misc]
    """`trl.GRPOTrainer`, with its arguments and `step_options`.

    Completions are generated and rewarded once. The update is the one that a window would give in one batch, and it
    is cut by completion if it does not fit in memory.
    """

    _truestep_kind, _truestep_names = Grpo, trl_names.GRPO
    _truestep_evaluates = Evaluation  # Its batches are prompts, which run whole.

    def _compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with self._truestep_task.around_own_loss():
            return super()._compute_loss(*args, **kwargs)
