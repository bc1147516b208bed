"""The losses of compiled Transformers models, whose graphs do not show what they count."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from truestep.integrations import _counting, _loss_graph
from truestep.integrations._lightning_loss import Edge, edge_of


@contextlib.contextmanager
def noting_counts(module: nn.Module) -> Iterator[dict[Edge, float]]:
    """Yields the number of labels behind each such loss of a model that generates, as they are computed."""
    counts: dict[Edge, float] = {}

    def note(model: Any, _: object, inputs: Mapping[str, Any], output: object) -> None:
        outputs = output if isinstance(output, Mapping) else {}
        is_mean = inputs.get("num_items_in_batch") is None and outputs.get("aux_loss") is None
        by_row = _counting.labels_by_row(inputs, shifted=not model.config.is_encoder_decoder)
        if is_mean and by_row is not None and isinstance(loss := outputs.get("loss"), torch.Tensor):
            terms = _loss_graph.terms_of(loss)
            if len(terms) == 1 and terms[0].is_opaque:
                counts[edge_of(loss)] = float(by_row.sum())

    with contextlib.ExitStack() as stack:
        for model in _compiled_models(module):
            stack.enter_context(model.register_forward_hook(note, with_kwargs=True))
        yield counts


def _compiled_models(module: nn.Module) -> Iterator[nn.Module]:
    """A hook on such a wrapper runs outside the compiled code."""
    if not sys.modules.keys() >= {"transformers", "torch._dynamo"}:
        return
    for child in module.children():
        can_generate = getattr(child, "can_generate", None)
        if isinstance(child, torch._dynamo.OptimizedModule):
            yield from [child] if callable(can_generate) and can_generate() else []
        elif can_generate is None:
            yield from _compiled_models(child)
