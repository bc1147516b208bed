"""Whether a window runs as its batches were given, or through `Sequences`."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from truestep._batch import token_rows
from truestep._batch.sequence_cutter import SequenceCutter
from truestep._batch.sequences import Refused, Sequences, traits_of
from truestep._comm import c10d
from truestep._step.plan import StepPlan
from truestep._step.sequence_cut import costs_under
from truestep.integrations._trainer.weighing import Weighing

logger = logging.getLogger("truestep")
_TOPIC = "planning a Trainer's window"
_LEAST_SAVING = 0.1


def check(step_options: Mapping[str, Any]) -> None:
    split = step_options.get("split")
    if not isinstance(split, Sequences | None):
        raise ValueError("The Trainer sets Step's split itself. In step_options it can only be None or a Sequences.")
    if split is not None and step_options.get("microbatch", "auto") != "auto":
        raise ValueError("In step_options, microbatch counts rows and Sequences counts tokens. Remove one of them.")


class Regrouping:
    """It keeps nothing that a plan depends on, so a resumed run cuts its windows as an unbroken one does."""

    def __init__(self, trainer: Any, step_options: Mapping[str, Any], *, is_causal: bool) -> None:
        self._trainer, self._asked = trainer, step_options.get("split")
        is_default = "split" not in step_options and step_options.get("microbatch", "auto") == "auto"
        self._is_on = self._asked is not None or (is_default and is_causal)
        # The counts under which a trial has failed. The first one is a guess, which that window may correct.
        self._refused: set[str] = set()

    def choose(self, batches: list[Any], weighing: Weighing, plan: StepPlan, *, is_stock: bool) -> Sequences | None:
        """A collective, unless it is off."""
        if not self._is_on or weighing.meanwhile or weighing.count in ("each", "sized", *self._refused):
            return None
        multiple = getattr(self._trainer.data_collator, "pad_to_multiple_of", None)
        sequences = self._asked or Sequences(multiple_of=multiple if isinstance(multiple, int) and multiple > 0 else 8)
        sizes = [0.0] * 4
        with plan.layout._control.raise_on_all(_TOPIC):
            if (table := self._table(batches, sequences)) is not None:
                ceiling = max((piece.tokens for piece in table.as_given()), default=1)
                sequences, traits = sequences._within(ceiling), traits_of(plan.layers())
                is_padded = table.is_padded and bool(table.rows)
                sorts = is_padded and not traits.goes_by_width and (self._asked is not None or self._is_plain(is_stock))
                cutter = SequenceCutter(table, sequences, costs_under(plan, traits), sorts=sorts, parts=False)
                cutter.needs(ceiling)
                given, planned = (sum(piece.tokens for piece in each) for each in (table.as_given(), cutter.pieces))
                sizes = [given, planned, is_padded, is_padded and not cutter.sorts]
            else:
                sizes[-1] = 1
        summed = plan.layout._control.sum_of(_TOPIC, torch.tensor(sizes, dtype=torch.float64, device=c10d.CPU))
        given, planned, padded, cannot = summed.tolist()
        # Packed batches run as given too, until memory runs out.
        is_worth_it = self._asked is not None or not padded or planned <= (1 - _LEAST_SAVING) * given
        return sequences if given and is_worth_it and not cannot else None

    def _table(self, batches: list[Any], sequences: Sequences) -> token_rows.TokenRows | None:
        """None unless every field is known, or the user has said what to make of them."""
        try:
            table = token_rows.TokenRows(batches, sequences)
        except (TypeError, ValueError):
            if self._asked is not None:
                raise
            return None
        is_known = all(
            "labels" in fields and batch.keys() <= {*fields, *token_rows.OF_A_PACK * (not table.is_padded)}
            for batch, fields in zip(table.batches, table.fields, strict=True)
        )
        return table if self._asked is not None or (is_known and len(table.batches) == len(batches)) else None

    def _is_plain(self, is_stock: bool) -> bool:
        """The user's own code may go by the batch, compiled code by its shape, and NEFTune's noise by its width."""
        trainer = self._trainer
        is_compiled = trainer.args.torch_compile or any(map(_is_compiled, trainer.model_wrapped.modules()))
        loss = getattr(trainer.compute_loss, "__func__", None)
        is_known = loss is transformers.Trainer.compute_loss or hasattr(loss, "_truestep_goes_by_row")
        return is_stock and is_known and not is_compiled and not trainer.args.neftune_noise_alpha

    def options(self, sequences: Sequences, plan: StepPlan) -> dict[str, Any]:
        """Whoever trusts cuts has not thereby vouched for what nobody asked for."""
        return {"split": sequences, "rows": None, "check_cuts": plan.options.check_cuts or self._asked is None}

    def give_up(self, refusal: Refused, weighing: Weighing, *, logs: bool) -> None:
        if self._asked is not None:
            raise refusal.__cause__ or refusal
        if logs and not self._refused:
            logger.warning("The batches run as they were given, padding and all. %s", refusal.finding)
        self._refused.add(weighing.count)


def _is_compiled(layer: torch.nn.Module) -> bool:
    own = vars(layer)
    return (
        "_orig_mod" in layer._modules
        or "_compiled_call_impl" in own
        or hasattr(own.get("forward"), "get_compiler_config")
    )
