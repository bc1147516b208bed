"""The balance loss of Transformers' mixtures of experts, as sums that can be taken over any number of microbatches."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from truestep._reducers import Mean, Sum
from truestep.integrations import _counting

_SWITCH = "output_router_logits"
# From the model's keywords to its output, its loss, and the labels that the loss is a mean over.
Forward = Callable[[Mapping[str, Any]], tuple[Any, torch.Tensor, torch.Tensor]]


class Balance(NamedTuple):
    """The model adds `weight` × the number of experts × Σ over experts of (share of choices × mean probability)."""

    weight: float
    top_k: int
    is_configured: bool

    def is_added(self, batch: Any) -> bool:
        """A keyword among the model's inputs goes before its configuration. `batch` may be a list of batches."""
        batches = [each for each in (batch if isinstance(batch, list | tuple) else [batch]) if each is not None]
        asked = (each.get(_SWITCH) if isinstance(each, Mapping) else None for each in batches)
        return bool(self.weight) and any(self.is_configured if each is None else each is not False for each in asked)

    def values(self, forward: Forward, inputs: Mapping[str, Any]) -> dict[str, Mean | Sum]:
        """What the model's loss has for this microbatch's own balance is taken out."""
        mask, given = inputs.get("attention_mask"), {**inputs, "return_dict": True}
        if isinstance(mask, torch.Tensor):  # A balance over no tokens is NaN, and so is its gradient.
            given["attention_mask"] = mask.masked_fill(~mask.any(), 1)
        output, loss, count = forward(given)
        loss, count, routing = _counting.widened(loss), count.to(loss.device), {}
        if output.get("aux_loss") is not None:
            loss = loss - self.weight * output["aux_loss"].to(loss.device)
            routing = routing_of(output["router_logits"], self.top_k, mask)
        return {"total": Sum(torch.where(count > 0, loss * count, 0)), "count": Sum(count), **routing}

    def loss(self, whole: Mapping[str, torch.Tensor], weighs_as: float | None = None) -> Mean:
        """Beside other batches, the balance weighs as so many labels. By default as its own."""
        if "chosen" not in whole:  # Some multimodal models go by the keyword alone.
            return Mean(whole["total"], whole["count"])
        balance = balance_from(whole["chosen"], whole["probability"]).to(whole["total"].device)
        labels = whole["count"] if weighs_as is None else weighs_as
        return Mean(whole["total"] + self.weight * balance * labels, whole["count"])


def balance_of(model: Any) -> Balance | None:
    """As the model is configured now. None unless it can add such a loss, and computes it as `Balance` does."""
    config = model.config.get_text_config()
    places = (model, "router_aux_loss_coef"), (model, "aux_loss_coef"), (config, "router_aux_loss_coef")
    weight = next((getattr(owner, name) for owner, name in places if hasattr(owner, name)), None)
    top_k = getattr(config, "num_experts_per_tok", None)
    if weight is None or not hasattr(config, _SWITCH) or not isinstance(top_k, int) or config.is_encoder_decoder:
        return None
    functions = (vars(sys.modules[kind.__module__]).get("load_balancing_loss_func") for kind in type(model).__mro__)
    function = next(filter(None, functions), None)
    return Balance(weight, top_k, bool(getattr(config, _SWITCH))) if function and _agrees(function, top_k) else None


@functools.cache
def _agrees(function: Any, top_k: int) -> bool:
    """On a few made-up tokens. Some models weigh their layers or choices in another way."""
    logits = tuple(torch.randn(2, 6, top_k + 2, generator=torch.Generator().manual_seed(0), device="cpu").float())
    for mask in (None, torch.tensor([[1, 1, 0], [1, 0, 0]], device="cpu")):
        ours = balance_from(*(each.total / each.count for each in routing_of(logits, top_k, mask).values()))  # type: ignore[arg-type]
        try:
            if not torch.allclose(function(logits, top_k + 2, top_k, mask), ours, rtol=1e-4):
                return False
        except (TypeError, ValueError, RuntimeError):
            return False
    return True


def routing_of(logits: Sequence[torch.Tensor], top_k: int, mask: torch.Tensor | None) -> dict[str, Mean]:
    """For each expert, over all layers' real tokens."""
    device, chosen, probability, tokens = logits[0].device, [], [], []
    for layer in logits:
        shares = layer.to(device).softmax(-1)
        wide = shares.to(torch.promote_types(shares.dtype, torch.float32))
        real = wide.new_ones(len(wide), 1) if mask is None else mask.reshape(-1, 1).to(wide)
        chosen.append((torch.zeros_like(wide).scatter_(1, shares.topk(top_k).indices, 1) * real).sum(0))
        probability.append((wide * real).sum(0))
        tokens.append(real.sum())
    count = torch.stack(tokens).sum()
    return {
        "chosen": Mean(torch.stack(chosen).sum(0), count),
        "probability": Mean(torch.stack(probability).sum(0), count),
    }


def balance_from(chosen: torch.Tensor, probability: torch.Tensor) -> torch.Tensor:
    return (chosen * probability).sum() * len(chosen)
