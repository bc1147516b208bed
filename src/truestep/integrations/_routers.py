"""The balance loss of Transformers' mixtures of experts, as sums that can be taken over any number of microbatches."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from truestep._reducers import Mean, Sum


class Balance(NamedTuple):
    """The model adds `weight` × the number of experts × Σ over experts of (share of choices × mean probability)."""

    weight: float
    top_k: int

    def values(self, output: Any, inputs: Mapping[str, Any], loss: Mean) -> dict[str, Mean | Sum]:
        """`loss` is the model's, times its count. What it has for this microbatch's own balance is taken out."""
        own = self.weight * output["aux_loss"].to(loss.total.device) * loss.count  # type: ignore[union-attr]
        # A balance over no tokens is NaN, and so is its gradient.
        total = torch.where(torch.as_tensor(loss.count) > 0, loss.total - own, 0)
        routing = routing_of(output["router_logits"], self.top_k, inputs.get("attention_mask"))
        return {"total": Sum(total), "count": Sum(loss.count), **routing}

    def loss(self, whole: Mapping[str, torch.Tensor], weighs_as: float | None = None) -> Mean:
        """Beside other batches, the balance weighs as so many labels. By default as its own."""
        balance = balance_from(whole["chosen"], whole["probability"]).to(whole["total"].device)
        labels = whole["count"] if weighs_as is None else weighs_as
        return Mean(whole["total"] + self.weight * balance * labels, whole["count"])


def balance_of(model: Any) -> Balance | None:
    """None unless the model adds such a loss as it is configured now, and computes it as `Balance` does."""
    config = model.config.get_text_config()
    weight = getattr(model, "router_aux_loss_coef", getattr(config, "router_aux_loss_coef", 0))
    top_k = getattr(config, "num_experts_per_tok", None)
    if not getattr(config, "output_router_logits", False) or not weight or not isinstance(top_k, int):
        return None
    functions = (vars(sys.modules[kind.__module__]).get("load_balancing_loss_func") for kind in type(model).__mro__)
    function = next(filter(None, functions), None)
    return Balance(weight, top_k) if function and not config.is_encoder_decoder and _agrees(function, top_k) else None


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
