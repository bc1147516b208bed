"""Preference pairs, which TRL stacks as [chosen; rejected], cut by pair."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from truestep._batch import tree
from truestep._compat import patch
from truestep.integrations._trl.loss import TOKENS, TOPIC, ByExample

_SORTING = ("aot", "aot_unpaired")


def by_pair(inputs: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The two halves side by side, as views. Each has the pair's images."""
    pairs, has_images = len(inputs["input_ids"]) // 2, any(name.startswith("pixel_values") for name in inputs)
    parts: dict[str, dict[str, Any]] = {"chosen": {}, "rejected": {}, "both": {}}
    for name, field in inputs.items():
        rows = len(field) if isinstance(field, torch.Tensor | list) and tree.has_rows(field) else 1
        if rows % 2 or (rows == pairs and not has_images):
            parts["both"][name] = field
        else:
            parts["chosen"][name], parts["rejected"][name] = field[: rows // 2], field[rows // 2 :]
    return parts


def stacked(parts: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    halves = ((name, field, parts["rejected"][name]) for name, field in parts["chosen"].items())
    return {name: a + b if isinstance(a, list) else torch.cat([a, b]) for name, a, b in halves} | dict(parts["both"])


class DpoLoss(ByExample):
    """Every term is a mean over the window's pairs, but for "sft", which is one over its chosen tokens."""

    def couplings(self) -> list[str]:
        kinds = self._trainer.loss_types
        sorting = [f'loss_type="{kind}"' for kind in kinds if kind in _SORTING]
        weighted = ['use_weighting with loss_type="sft"'] * ("sft" in kinds and self._trainer.use_weighting)
        return sorting + weighted + super().couplings()

    def to_cut(self, batches: list[Any]) -> list[Any]:
        with self.stepping.current().layout._control.raise_on_all(TOPIC):
            counts, paired = list(map(self.counts, batches)), list(map(by_pair, batches))
        tokens, pairs = self.summed(*(sum(each[name] for each in counts) for name in ("logits/chosen", "")))
        self._tokens_per_pair = tokens / max(pairs, 1)
        return paired

    def for_trl(self, piece: Any) -> Any:
        return stacked(piece)

    def counts(self, inputs: Any) -> Mapping[str, float]:
        chosen, rejected = (float(half.sum()) for half in inputs["completion_mask"][:, 1:].chunk(2))
        return {
            "": len(inputs["input_ids"]) // 2,
            "entropy": chosen + rejected,
            "logits/chosen": chosen,
            "mean_token_accuracy": chosen,
            "logits/rejected": rejected,
            TOKENS: float(inputs["attention_mask"].sum()),
        }

    def around_step(self, inputs: Any) -> contextlib.AbstractContextManager[object]:
        trainer, tokens = self._trainer, self.counted["logits/chosen"]
        share = tokens and tokens / self.counted[""] / self._tokens_per_pair
        terms = zip(trainer.loss_types, trainer.loss_weights, strict=True)
        weights = [weight * share if kind == "sft" else weight for kind, weight in terms]
        # A mean over no tokens is NaN at any weight.
        kinds = ["sigmoid" if kind == "sft" and not tokens else kind for kind in trainer.loss_types]
        return patch(trainer, _total_train_tokens=0, loss_types=kinds, loss_weights=weights)
