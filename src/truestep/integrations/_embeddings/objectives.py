"""A batch of sentence-transformers as an objective: the columns' embeddings, and the user's own loss on them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from truestep._compat import patch
from truestep._reducers import Cat, Mean
from truestep._report import Report
from truestep._step.step import Step
from truestep.integrations import _counting
from truestep.integrations._embeddings.columns import Columns, cut, rows_of, rows_to_cut
from truestep.integrations._embeddings.embedded import Embedded, embed
from truestep.integrations._embeddings.leftovers import Leftovers, has_users_hooks
from truestep.integrations._trainer.loss import WindowLoss
from truestep.integrations._trainer.objectives import TOPIC, Objectives
from truestep.integrations._trainer.window import Batch, Window


def losses_of(trainer: Any) -> list[nn.Module]:
    return list(trainer.loss.values()) if isinstance(trainer.loss, Mapping) else [trainer.loss]


class Embeddings(Objectives):
    """Each rank's batch is an objective of its own. A loss that gathers the other ranks' rows does that itself."""

    keeps_any_batch_whole = True

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._batches: list[Any] = []
        self._outputs: set[str] = set()
        self._leftovers, self._windows = Leftovers(), 0
        # The rows of the latest microbatch, which is a size that fits.
        self._size = 1
        # The terms of each batch's loss in the latest attempt, to be logged once.
        self._terms: dict[int, dict[str, torch.Tensor]] = {}

    def _settings(self, inputs: Any, name: str) -> list[Any]:
        """Of the batch's loss, and of those that it wraps."""
        loss = self.trainer.loss
        loss = loss[inputs["dataset_name"]] if isinstance(loss, Mapping) else loss
        return [found for part in loss.modules() if (found := vars(part).get(name))]

    def share_own_parameters(self) -> None:
        """A loss's own, such as a classifier, are drawn before any seed is set, and no wrapper has them."""
        if self.trainer.args.world_size == 1:
            return
        of_model = set(self.trainer.model.parameters())
        for param in dict.fromkeys(each for loss in losses_of(self.trainer) for each in loss.parameters()):
            if param not in of_model and param.requires_grad:
                dist.broadcast(param.detach(), 0)

    def take_step(self, loss: WindowLoss, model: nn.Module, batches: list[Any], *, is_stock: bool) -> Report | None:
        step = loss.stepping.current()
        step._plan.loss_modules = losses_of(self.trainer)
        self._require_alike(batches, step)
        self._windows += 1
        # It slows every operator, so without a hook it is on in windows 1, 2, 4 and so on.
        self._leftovers.is_on = self._windows.bit_count() == 1 or has_users_hooks(step._plan.layers())
        self._model, self._batches, self._terms = model, batches, {}
        try:
            report = super().take_step(loss, model, batches, is_stock=is_stock)
        finally:
            self._batches = []
        for terms in self._terms.values() if report is not None else ():
            self.trainer.track_loss_components(terms)
        return report

    def _require_alike(self, batches: list[Any], step: Step) -> None:
        """A gather of other shapes ends the process, or hangs."""
        if not any(
            vars(part).get("gather_across_devices") for loss in losses_of(self.trainer) for part in loss.modules()
        ):
            return
        shapes = [
            [position, *map(rows_of, self.trainer.collect_features(inputs)[0])]
            for position, inputs in enumerate(batches)
            if self._settings(inputs, "gather_across_devices")
        ]
        if any(told != shapes for told in step.layout._control.gather(TOPIC, shapes)):
            raise ValueError(
                "gather_across_devices needs a batch with the same rows and columns on every rank, but the ranks' "
                "batches differ. Keep dataloader_drop_last=True, and give all data sets such a loss and equal columns."
            )

    def window(self, batches: list[Any], step: Step) -> Window:
        window: list[Batch] = []
        for position, inputs in enumerate(batches):
            columns = tuple(self.trainer.collect_features(inputs)[0])
            window += [Batch(part, position) for part in cut(columns, self._most_rows(inputs, columns))]
        return tuple(window)

    def _most_rows(self, inputs: Any, columns: Columns) -> int:
        """A cached loss's own limit holds. It counts one column, and all columns are embedded at once here."""
        rows, tokens = rows_to_cut(columns), self._settings(inputs, "mini_batch_num_tokens")
        if tokens:
            limit = min(tokens) * rows // max(sum(column["input_ids"].numel() for column in columns), 1)
        else:
            limit = min((size // len(columns) for size in self._settings(inputs, "mini_batch_size")), default=rows)
        return max(limit, 1)

    @staticmethod
    def rows(window: Window) -> int:
        return max((rows_to_cut(batch.inputs) for batch in window), default=0)

    @staticmethod
    def split(window: Window, size: int) -> list[Window]:
        return [(batch._replace(inputs=part),) for batch in window for part in cut(batch.inputs, size)]

    def values(self, model: nn.Module, inputs: Columns) -> Mapping[str, object]:
        self._size = max(map(rows_of, inputs), default=1)
        embeddings = embed(model, inputs, self._outputs, self._leftovers)
        return {f"column {at}": Cat(each) for at, each in enumerate(embeddings)}

    def loss(self, whole: dict[str, Any], position: int = 0) -> Mean:
        trainer = self.trainer
        inputs = dict(trainer._prepare_inputs(self._batches[position]))
        embeddings = [whole[f"column {at}"] for at in range(len(whole))]
        columns = trainer.collect_features(inputs)[0]
        embedded = Embedded(self._model, columns, embeddings, self._outputs, self._size, self._leftovers)

        def note(terms: Mapping[str, torch.Tensor]) -> None:
            self._terms[position] = {name: term.detach() for name, term in terms.items()}

        with embedded.within(losses_of(self.trainer)), patch(trainer, track_loss_components=note):
            loss = trainer.compute_loss(embedded, inputs, num_items_in_batch=None)
        return Mean(_counting.widened(loss) * trainer._train_batch_size, trainer._train_batch_size)
