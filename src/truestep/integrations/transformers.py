"""Transformers: a `Trainer` whose step is truestep's, and a loss function for loops of one's own."""

# ruff: noqa: E402 (the check for the framework comes before its import)

from __future__ import annotations

from truestep._optimizers.frameworks import require_installed

require_installed("transformers", "accelerate")

import contextlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from truestep._reducers import Mean
from truestep._report import Report
from truestep._step.step import Step
from truestep.integrations import _counting, _loss_graph, _saving, _window
from truestep.integrations import _trainer_hooks as engine

__all__ = ["Trainer", "TrainerMixin", "causal_lm_loss"]

_logger = logging.getLogger("truestep")


def causal_lm_loss(model: nn.Module) -> Callable[[Mapping[str, Any]], Mean]:
    """A `loss_fn` that runs a Transformers language model, wrapped or not, and counts the shifted labels.

    Microbatches are the model's keyword arguments, with `labels` as the model takes them: unshifted, -100 to ignore.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> from truestep.integrations.transformers import causal_lm_loss
    >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
    >>> step = Step(model, torch.optim.AdamW(model.parameters()))
    >>> tokens = torch.tensor([[5, 6, 7, 8]])
    >>> step(causal_lm_loss(model), {"input_ids": tokens, "labels": tokens}).count
    3
    """
    _loss_graph.require_names()
    shifted = _shifts_labels(model, otherwise=True)

    def loss_fn(microbatch: Mapping[str, Any]) -> Mean:
        if microbatch.get("labels") is None:
            raise ValueError("The batch has no 'labels'. Add a copy of input_ids, with -100 where there is padding.")
        output = model(**microbatch)
        loss = output["loss"] if isinstance(output, Mapping) else output[0]
        return _counting.as_mean(loss, _counting.count_labels(microbatch, shifted=shifted))

    return loss_fn


def _pretrained(model: nn.Module) -> Any:
    return next((each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)), None)


def _shifts_labels(model: nn.Module, *, otherwise: bool) -> bool:
    inner = _pretrained(model)
    return otherwise if inner is None else inner.can_generate() and not inner.config.is_encoder_decoder


class TrainerMixin(engine.TrainerHooks):
    """Gives truestep's step to a subclass of `transformers.Trainer`. List it first among the bases.

    The subclass's `compute_loss` and `training_step` run once for each microbatch, and again after memory runs out.
    They return the mean loss over their inputs, or a sum divided by `num_items_in_batch`.

    Args:
        step_options: Keywords for `Step`, such as `skip` or `grad_dtype`. `clip` replaces `max_grad_norm`.

    Attributes:
        last_report: The `Report` of the latest step, or None before the first.

    >>> import transformers
    >>> from truestep.integrations.transformers import TrainerMixin
    >>> class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    ...     pass
    """

    # Private names carry a prefix, as they share the instance with those of any subclass.
    args: Any
    accelerator: Any
    model_wrapped: Any
    optimizer: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(
                f"TrainerMixin has no effect after Trainer. List it first: class {cls.__name__}(TrainerMixin, ...)."
            )

    def __init__(self, *args: Any, step_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        engine.require_trainer()
        self.last_report: Report | None = None
        self._truestep_options = dict(step_options or {})
        if taken := sorted(self._truestep_options.keys() & {"model", "optimizer", "split", "rows"}):
            raise ValueError(f"The Trainer sets Step's {taken[0]} itself. Remove it from step_options.")
        self._truestep: Step | None = None
        self._truestep_window: list[_window.Batch] = []
        self._truestep_stepped = False
        self._truestep_passing = contextlib.ExitStack()
        super().__init__(*args, **kwargs)
        engine.require_supported(self)
        if self.args.auto_find_batch_size:
            _logger.warning("auto_find_batch_size is switched off: a batch that does not fit is split within its step.")
            self.args.auto_find_batch_size = False

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Start an accumulation window."""
        self._truestep_window, self._truestep_stepped = [], False
        inherited = super().get_batch_samples  # type: ignore[misc]
        self._truestep_passing.close()
        batches, count = engine.window_of(self, lambda: inherited(*args, **kwargs))
        if batches:
            self._truestep_passing.enter_context(engine.refusing_backward(self))
        return batches, count

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: object = None) -> torch.Tensor:
        """Keep the inputs until the window's last, then take the whole step. The losses returned sum to the step's."""
        if self._truestep_stepped:
            raise RuntimeError(
                f"{type(self).__name__} called super().training_step() twice for one batch, which would take two "
                "optimizer steps. Call it once, and add the losses in compute_loss."
            )
        self._truestep_window.append(_window.Batch(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        window, self._truestep_window = tuple(self._truestep_window), []
        with engine.optimizer_callbacks(self) as events:
            self.last_report = report = self._truestep_open()(self._truestep_loss_fn(model), window)
        self._truestep_stepped = True
        engine.pass_over_the_loops_step(self, events, self._truestep_passing)
        return torch.tensor(report.loss, device=self.args.device)

    def _truestep_loss_fn(self, model: nn.Module) -> Callable[[_window.Window], Mean]:
        inherited = super().training_step  # type: ignore[misc]
        shifted = _shifts_labels(model, otherwise=False)
        generates = (inner := _pretrained(model)) is not None and inner.can_generate()

        def loss_fn(piece: _window.Window) -> Mean:
            ((inputs, cut),) = piece
            in_doubt = cut and _counting.has_label_sequences(inputs)  # Before compute_loss pops the labels.
            expected = _counting.count_labels(inputs, shifted=shifted).to(self.args.device)
            offered = expected.clamp(min=1)
            loss = engine.loss_of(self, lambda: inherited(model, inputs, offered))
            if in_doubt:
                _counting.require_known_count(loss, offered, generates=generates)
            return _counting.as_mean(loss, expected, offered)

        return loss_fn

    def _truestep_open(self) -> Step:
        if self._truestep is None:
            limit = self.args.max_grad_norm
            options: dict[str, Any] = {"clip": limit if limit and limit > 0 else None, **self._truestep_options}
            cutting = _window.Splitter(self.args.train_batch_size)
            self._truestep = Step(self.model_wrapped, self.optimizer, split=cutting.split, rows=cutting.rows, **options)
            self._truestep._wrappers.under_adapter = True
        return self._truestep

    def _truestep_close(self) -> None:
        self._truestep_passing.close()
        if self._truestep is not None:
            self._truestep.close()
            self._truestep = None

    def _truestep_norm(self) -> float:
        if not self._truestep_stepped or self.last_report is None:
            raise RuntimeError(
                f"{type(self).__name__}.training_step never reached truestep's. Call super().training_step(), or put "
                "TrainerMixin before the class that defines it."
            )
        return self.last_report.grad_norm

    def _truestep_save(self, folder: str) -> None:
        if self._truestep is not None:
            _saving.save(self._truestep, Path(folder), writing=self.args.should_save)

    def _truestep_load(self, folder: str) -> None:
        _saving.load(self._truestep_open(), Path(folder))


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with its arguments and `step_options`, taking each step as one process would.

    It weighs every token of a window alike, splits batches that do not fit in memory, and skips non-finite steps.

    >>> import tempfile, transformers
    >>> from truestep.integrations.transformers import Trainer
    >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1))
    >>> rows = [{"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, 8]}] * 2
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     trainer = Trainer(model, transformers.TrainingArguments(folder, max_steps=1), train_dataset=rows)
    ...     trainer.remove_callback(transformers.ProgressCallback)
    ...     _ = trainer.train()
    >>> trainer.last_report.applied
    True
    """
