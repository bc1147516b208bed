"""Preference pairs, which TRL stacks as [chosen; rejected], cut by pair."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from truestep._batch import tree
from truestep._compat import patch
from truestep._step.step import Step
from truestep.integrations._trl.logs import TOKENS
from truestep.integrations._trl.task import Task, numbered, summed

_SORTING = ("aot", "aot_unpaired")
_CHOSEN_TOKENS = "logits/chosen"
_REFERENCE = ("ref_chosen_logps", "ref_rejected_logps")
_NEEDED = ("input_ids", "attention_mask", "completion_mask")


class Dpo(Task):
    """Every term is a mean over the window's pairs, but for "sft", which is one over its chosen tokens."""

    blocks = 2
    methods = (*Task.methods, "compute_ref_log_probs")

    def by_example(self, inputs: Any) -> Any:
        """The two halves side by side, as views. Each has the pair's images."""
        if missing := [name for name in _NEEDED if name not in inputs]:
            raise ValueError(
                f"The batch has no '{missing[0]}', so it is not in the form of TRL's collators. For batches of your "
                "own, put TrainerMixin before your subclass of trl.DPOTrainer."
            )
        pairs, has_images = len(inputs["input_ids"]) // 2, any(name.startswith("pixel_values") for name in inputs)
        piece: dict[str, dict[str, Any]] = {"chosen": {}, "rejected": {}, "both": {}}
        for name, field in inputs.items():
            rows = len(field) if isinstance(field, torch.Tensor | list) and tree.has_rows(field) else 1
            if rows % 2 or (rows == pairs and (not has_images or name in _REFERENCE)):
                piece["both"][name] = field
            else:
                piece["chosen"][name], piece["rejected"][name] = field[: rows // 2], field[rows // 2 :]
        return numbered(pairs, **piece)

    def for_trl(self, piece: Any) -> Any:
        halves = ((name, field, piece["rejected"][name]) for name, field in piece["chosen"].items())
        return {name: a + b if isinstance(a, list) else torch.cat([a, b]) for name, a, b in halves} | piece["both"]

    def counts(self, inputs: Any) -> Mapping[str, float]:
        chosen, rejected = inputs["completion_mask"][:, 1:].reshape(2, -1).sum(1).tolist()
        return {
            "": len(inputs["input_ids"]) // 2,
            "entropy": chosen + rejected,
            _CHOSEN_TOKENS: chosen,
            "mean_token_accuracy": chosen,
            "logits/rejected": rejected,
            TOKENS: float(inputs["attention_mask"].sum()),
        }

    def _sorting(self) -> list[str]:
        return [f'loss_type="{kind}"' for kind in self.trainer.loss_types if kind in _SORTING]

    def _weighs_sft(self) -> bool:
        """TRL then multiplies that term by the mean of the pairs' weights."""
        return bool(self.trainer.use_weighting) and "sft" in self.trainer.loss_types

    def couplings(self) -> list[str]:
        return self._sorting() + super().couplings()

    def whole_in_evaluation(self) -> list[str]:
        return self._sorting() + ['use_weighting and loss_type="sft"'] * self._weighs_sft()

    def start_window(self, batches: list[Any], step: Step, model: nn.Module) -> list[Any]:
        pieces, counts = super().start_window(batches, step, model), list(map(self.counts, batches))
        own = [sum(each[name] for each in counts) for name in (_CHOSEN_TOKENS, "")]
        self._tokens, self._pairs = summed(step, *own)
        if self._weighs_sft():
            weights = self.measured(pieces, step, model, _weights_of_pairs)
            (self._weight,) = summed(step, sum(float(each.double().sum()) for each in weights))
            pieces = [piece | {"weights": each} for piece, each in zip(pieces, weights, strict=True)]
        return pieces

    def start_evaluating(self, inputs: Any) -> Any:
        piece, counts = self.by_example(inputs), self.counts(inputs)
        self._tokens, self._pairs = counts[_CHOSEN_TOKENS], counts[""]
        return piece

    def reweighed(self, piece: Any, inputs: Any) -> contextlib.AbstractContextManager[object]:
        trainer, counts = self.trainer, self.counts(inputs)
        tokens, pairs = counts[_CHOSEN_TOKENS], counts[""]
        share = tokens * self._pairs / max(pairs * self._tokens, 1)
        if "weights" in piece and (own := float(piece["weights"].double().sum())):
            share *= self._weight * pairs / (own * self._pairs)
        terms = zip(trainer.loss_types, trainer.loss_weights, strict=True)
        weights = [weight * share if kind == "sft" else weight for kind, weight in terms]
        # A mean over no tokens is NaN at any weight.
        kinds = ["sigmoid" if kind == "sft" and not tokens else kind for kind in trainer.loss_types]
        return patch(trainer, loss_types=kinds, loss_weights=weights)

    def reference(self, inputs: Any) -> Mapping[str, torch.Tensor]:
        trainer = self.trainer
        if trainer.precompute_ref_logps:
            return {}
        model = trainer.model if trainer.ref_model is None else trainer.ref_model
        return dict(zip(_REFERENCE, trainer.compute_ref_log_probs(model, inputs), strict=True))

    def layers_of_reference(self) -> list[nn.Module]:
        return [] if self.trainer.ref_model is None else list(self.trainer.ref_model.modules())

    @contextlib.contextmanager
    def given(self, reference: Mapping[str, torch.Tensor], inputs: Any) -> Iterator[Any]:
        with patch(self.trainer, precompute_ref_logps=True):
            yield {**inputs, **{name: field.detach() for name, field in reference.items()}}


def _weights_of_pairs(outputs: Any) -> torch.Tensor:
    """Equation 2 of arXiv 2406.11827, as TRL computes it. Both terms are 0 where there is no label."""
    means = (outputs.log_probs - outputs.log_sum_sq_probs).sum(1) / outputs.label_mask.sum(1).clamp(min=1)
    weights: torch.Tensor = means.exp().view(2, -1).prod(0)
    return weights
