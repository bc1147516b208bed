"""Transformers: a `Trainer` whose step is truestep's, and a loss function for loops of one's own."""

# ruff: noqa: E402 (the check for the framework comes before its import)

from __future__ import annotations

from truestep._optimizers.frameworks import require_installed

require_installed("transformers", "accelerate")

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import nn

from truestep._comm import c10d
from truestep._comm.control import control_of
from truestep._compat import patch, wrap
from truestep._errors import LayoutError, StepError
from truestep._frameworks import checkpoints
from truestep._reducers import Mean
from truestep._report import Report
from truestep._step.objective import Objective
from truestep._step.step import Step
from truestep.integrations import _counting, _loss_graph, _routers
from truestep.integrations._trainer import balancing, hooks, regrouping, saving
from truestep.integrations._trainer.evaluation import Evaluation
from truestep.integrations._trainer.loader import Filler, Loader
from truestep.integrations._trainer.logs import Logs
from truestep.integrations._trainer.loss import WindowLoss
from truestep.integrations._trainer.objectives import Objectives
from truestep.integrations._trainer.stepping import Stepping

__all__ = ["Trainer", "TrainerMixin", "causal_lm_loss"]


def causal_lm_loss(model: nn.Module) -> Callable[[Mapping[str, Any]], Mean]:
    """A `loss_fn` that runs a Transformers language model, wrapped or not, and counts the shifted labels.

    Microbatches are the model's keyword arguments, with `labels` as the model takes them: unshifted, -100 to ignore.
    The balance loss of a mixture of experts is taken over the whole batch on all ranks.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> from truestep.integrations.transformers import causal_lm_loss
    >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
    >>> step = Step(model, torch.optim.AdamW(model.parameters()))
    >>> tokens = torch.tensor([[5, 6, 7, 8]])
    >>> step(causal_lm_loss(model), {"input_ids": tokens, "labels": tokens}).count
    3
    """
    _loss_graph.require_names()
    inner, shifted = _pretrained(model), _shifts_labels(model, otherwise=True)

    def forward(microbatch: Mapping[str, Any]) -> tuple[Any, torch.Tensor, torch.Tensor]:
        if microbatch.get("labels") is None:
            raise ValueError("The batch has no 'labels'. Add a copy of input_ids, with -100 where there is padding.")
        is_packed = microbatch.get("position_ids") is not None and microbatch.get("attention_mask") is None
        # With a cache, packed sequences attend to each other.
        uses_cache = is_packed and inner is not None and getattr(inner.config, "use_cache", False)
        output = model(**{"use_cache": False, **microbatch}) if uses_cache else model(**microbatch)
        loss = output["loss"] if isinstance(output, Mapping) else output[0]
        return output, loss, _counting.count_labels(microbatch, shifted=shifted)

    def loss_fn(microbatch: Mapping[str, Any]) -> Mean:
        return _counting.as_mean(*forward(microbatch)[1:])

    def objective() -> Objective | None:
        if inner is None or (balance := _routers.balance_of(inner)) is None:
            return None
        values = functools.partial(balance.values, forward)
        return Objective(values, balance.loss, carrier=loss_fn, is_needed=balance.is_added)

    loss_fn._truestep_objective = objective  # type: ignore[attr-defined]
    return loss_fn


def _pretrained(model: nn.Module) -> Any:
    return next((each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)), None)


def _shifts_labels(model: nn.Module, *, otherwise: bool) -> bool:
    inner = _pretrained(model)
    return otherwise if inner is None else inner.can_generate() and not inner.config.is_encoder_decoder


class TrainerMixin(hooks.TrainerHooks):
    """Gives truestep's step to a subclass of `transformers.Trainer`. List it first among the bases.

    A `compute_loss` or `training_step` that a class before or after it defines runs once for each microbatch. It runs
    again after memory runs out, and in a trial of what its loss counts.

    Args:
        step_options: Keywords for `Step`, such as `skip` or `grad_dtype`. `clip` replaces `max_grad_norm`.
            `"split": None` keeps a causal language model's batches from being sorted and trimmed.
        router_balance: What a mixture of experts' balance loss is taken over: each "batch", or the whole "window".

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
    model: Any
    model_wrapped: Any
    optimizer: Any
    is_deepspeed_enabled: bool
    is_in_train: bool
    _truestep_evaluates = Evaluation
    _truestep_loss: type[WindowLoss] = WindowLoss

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(
                f"TrainerMixin has no effect after Trainer. List it first: class {cls.__name__}(TrainerMixin, ...)."
            )

    def __init__(
        self,
        *args: Any,
        step_options: Mapping[str, Any] | None = None,
        router_balance: Literal["batch", "window"] = "batch",
        **kwargs: Any,
    ) -> None:
        hooks.require_trainer()
        if router_balance not in balancing.SCOPES:
            raise ValueError(f'router_balance must be "batch" or "window", not {router_balance!r}.')
        self._truestep_balance = router_balance
        self._truestep_objectives: Objectives | None = None
        self.last_report: Report | None = None
        self._truestep_options = dict(step_options or {})
        if taken := sorted(self._truestep_options.keys() & {"model", "optimizer", "rows"}):
            raise ValueError(f"The Trainer sets Step's {taken[0]} itself. Remove it from step_options.")
        regrouping.check(self._truestep_options)
        self._truestep: WindowLoss | None = None
        self._truestep_loader: Loader | None = None
        self._truestep_window: list[Any] = []
        self._truestep_logs = Logs()
        self._truestep_stepping = self._truestep_stepped = False
        self._truestep_passing = contextlib.ExitStack()
        super().__init__(*args, **kwargs)
        hooks.require_supported(self)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As stock's. Meanwhile the loop hands its batches to truestep, which calls `training_step`."""
        with wrap(self, training_step=self._truestep_collect), self._truestep_passing:
            return super().train(*args, **kwargs)  # type: ignore[misc]

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """As stock's, once it is certain that all ranks will take as many steps."""
        self._truestep_loader = Loader(dataloader)
        length = len(dataloader) if transformers.trainer_utils.has_length(dataloader) else 0
        steps = -(-length // args.gradient_accumulation_steps)
        most, fewest = control_of(c10d.world_ranks()).maximum("starting a Trainer", [steps, -steps])
        if most != -fewest:
            raise ValueError(
                f"The ranks' loaders make between {-fewest} and {most} steps in an epoch, so some ranks would wait for "
                "ever. Give them as many batches each, or return accelerator.prepare(loader) with all of the rows."
            )
        return super().set_initial_training_values(args, dataloader)  # type: ignore[misc]

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, *args: Any, **kwargs: Any) -> Any:
        """Start an accumulation window."""
        self._truestep_window, self._truestep_stepped = [], False
        inherited = super().get_batch_samples  # type: ignore[misc]
        self._truestep_passing.close()

        def window(iterator: Iterator[Any]) -> list[Any]:
            return hooks.window_of(self, lambda: inherited(iterator, num_batches, *args, **kwargs))

        if self._truestep is None or self._truestep_loader is None:
            return window(epoch_iterator), None
        step = self._truestep.stepping.current()
        return self._truestep_loader.fetch(window, epoch_iterator, num_batches, self, step), None

    def _truestep_collect(self, training_step: Any, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Keep the inputs until the window's last, then take the whole step. The losses returned sum to the step's."""
        if self._truestep_stepping:  # An override that calls itself.
            return training_step(model, inputs, *args, **kwargs)
        self._truestep_window += [] if isinstance(inputs, Filler) else [inputs]
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._truestep_window, loss = self._truestep_window, [], self._truestep_open()
        control = loss.stepping.renew().layout._control
        with patch(self, _truestep_stepping=True), hooks.optimizer_callbacks(self, control) as events:
            report, is_stock = None, hooks.is_stock(training_step)
            if (objectives := self._truestep_objectives) is not None:
                report = objectives.take_step(loss, model, batches, is_stock=is_stock)
            report = report or loss.take_step(functools.partial(training_step, model), is_stock, batches)
        loss.stepping.end_step()
        self.last_report, self._truestep_stepped = report, True
        self._truestep_logs.add(report)
        hooks.pass_over_the_loops_step(self, events, self._truestep_passing)
        return torch.tensor(report.loss, device=self.args.device)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Beside the loss go the microbatch size, and the retries, skips and statistics since the last line."""
        if "loss" in logs and "learning_rate" in logs:
            logs.update(self._truestep_logs.take() | logs)
        super().log(logs, *args, **kwargs)  # type: ignore[misc]

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """As stock's, but a batch that does not fit in memory is cut."""
        with contextlib.ExitStack() as stack:
            # The loop prepares the model before its first batch.
            evaluation = functools.cache(lambda: self._truestep_evaluation(stack))

            def predict(prediction_step: Any, model: nn.Module, inputs: Any, *more: Any, **options: Any) -> Any:
                def run(piece: Any) -> Any:
                    with patch(self, prediction_step=prediction_step):
                        return prediction_step(model, piece, *more, **options)

                return run(inputs) if (cutting := evaluation()) is None else cutting.predict(run, inputs)

            if not self._truestep_stepping:
                stack.enter_context(wrap(self, prediction_step=predict))
            return super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]

    def _truestep_evaluation(self, stack: contextlib.ExitStack) -> Evaluation | None:
        """None for a model that a Step cannot describe, which is evaluated as under stock."""
        try:
            model = self.model_wrapped if self.is_deepspeed_enabled else self.model
            is_open = self._truestep is not None and self.is_in_train
            step = self._truestep_open().stepping.current() if is_open else stack.enter_context(Step(model))
        except (LayoutError, StepError, TypeError, ValueError):
            return None
        evaluation = self._truestep_evaluates(self, step, shifted=_shifts_labels(self.model, otherwise=False))
        stack.enter_context(evaluation.patches)
        return evaluation

    def _truestep_open(self) -> WindowLoss:
        if self._truestep is None:
            generates = (inner := _pretrained(self.model)) is not None and inner.can_generate()
            stepping, shifted = Stepping(self, self._truestep_options), _shifts_labels(self.model, otherwise=False)
            self._truestep_objectives = self._truestep_find_objectives()
            stepping.renew()
            sequences = regrouping.Regrouping(self, self._truestep_options, is_causal=shifted)
            self._truestep = self._truestep_loss(self, stepping, sequences, shifted=shifted, generates=generates)
        return self._truestep

    def _truestep_find_objectives(self) -> Objectives | None:
        """For a subclass whose loss couples the rows of a batch: the two parts by which it can still be cut."""
        causal_model = _pretrained(self.model) if _shifts_labels(self.model, otherwise=False) else None
        return balancing.for_trainer(self, causal_model, self._truestep_balance)

    def _truestep_close(self) -> None:
        self._truestep_passing.close()
        self._truestep_logs = Logs()
        if self._truestep is not None:
            self._truestep.stepping.close()
            self._truestep = None

    def _truestep_norm(self) -> float:
        if not self._truestep_stepped or self.last_report is None:
            raise RuntimeError(
                f"{type(self).__name__} has got to the optimizer without truestep's step. Start its loop through "
                "super().train(), and have the loop call self.training_step() for each batch."
            )
        return self.last_report.grad_norm

    def _truestep_save(self, folder: str, save_stocks_files: Callable[[], None]) -> None:
        # DeepSpeed's own files would hold the Step a second time.
        engines = [self.model_wrapped.basic_optimizer] if self.is_deepspeed_enabled else []
        with patch(checkpoints.steps_of(engines[0]), latest=None) if engines else contextlib.nullcontext():
            save_stocks_files()
        if (loss := self._truestep) is not None:
            saving.save(loss.stepping.current(), loss.weighing, Path(folder), writing=self.args.should_save)

    def _truestep_load(self, folder: str) -> None:
        loss = self._truestep_open()
        loss.weighing = saving.load(loss.stepping.current(), Path(folder)) or loss.weighing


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
