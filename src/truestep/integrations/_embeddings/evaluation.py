"""A batch that does not fit in evaluation: it is embedded in parts, and its loss sees all rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from truestep._batch.cutter import ceil_div
from truestep._compat import wrap
from truestep.integrations._embeddings.columns import cut, rows_to_cut
from truestep.integrations._embeddings.embedded import Embedded, embed
from truestep.integrations._embeddings.leftovers import Leftovers, NotOnEmbeddings
from truestep.integrations._embeddings.objectives import losses_of
from truestep.integrations._trainer.evaluation import Evaluation


class EmbeddingEvaluation(Evaluation):
    def _in_parts(self, inputs: Any, parts: int) -> Any:
        trainer = self._trainer

        def on_embeddings(compute_loss: Any, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            columns, outputs, leftovers = tuple(trainer.collect_features(inputs)[0]), set[str](), Leftovers()
            pieces = cut(columns, size := ceil_div(rows_to_cut(columns), parts))
            found = [embed(model, piece, outputs, leftovers) for piece in pieces]
            for _ in range(parts - len(pieces)):  # A sharded model needs as many forwards on every rank.
                embed(model, pieces[-1], outputs, leftovers)
            embeddings = [torch.cat(each) for each in zip(*found, strict=True)]
            embedded = Embedded(model, columns, embeddings, outputs, size, leftovers)
            try:
                with embedded.within(losses_of(trainer)):
                    return compute_loss(embedded, inputs, *args, **kwargs)
            except NotOnEmbeddings as error:
                raise RuntimeError(
                    f"A batch does not fit in memory for evaluation, and cannot be cut. {error} Lower "
                    "per_device_eval_batch_size."
                ) from error

        with wrap(trainer, compute_loss=on_embeddings):
            return self._attempt(self._whole, inputs)
