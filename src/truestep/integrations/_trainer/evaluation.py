"""A Trainer's `prediction_step` in parts, once a batch has not fitted in memory."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.trainer_pt_utils import nested_concat

from truestep._batch import tree
from truestep._batch.cutter import ceil_div, even_bounds
from truestep._compat import patch
from truestep._recovery.calls import on_all_ranks
from truestep._recovery.guard import Failure
from truestep._step.step import Step
from truestep.integrations import _counting
from truestep.integrations._trainer import window as windows

logger = logging.getLogger("truestep")

_TOPIC = "cutting a batch to evaluate"
_REMEDY = "Lower per_device_eval_batch_size."


class _Part(NamedTuple):
    loss: Any
    # The logits and the labels.
    outputs: list[Any]
    # What its loss could be a mean over. None stands for a sum.
    counts: dict[str, float | None]


class Evaluation:
    """One evaluation loop. A batch that fits runs as under stock: unlike `Step.evaluate`, this puts no buffer back."""

    def __init__(self, trainer: Any, step: Step, *, shifted: bool) -> None:
        self._trainer, self._step, self._control, self._shifted = trainer, step, step.layout._control, shifted
        self._size: int | None = None
        # The count that added up in the trial, and how uneven that trial's rows were.
        self._count: str | None = None
        self._unevenness = 0.0
        # What holds until the loop ends.
        self.patches = contextlib.ExitStack()

    @on_all_ranks(lambda evaluation: evaluation._control)
    def predict(self, prediction_step: Callable[[Any], Any], inputs: Any) -> Any:
        if self._control.in_attempt:  # An evaluation that compute_metrics has started.
            return prediction_step(inputs)
        self._prediction_step, inputs = prediction_step, self._step._plan.media.by_row(inputs)
        (most,) = self._control.maximum(_TOPIC, [max(windows.rows_of(inputs), 1)])
        while True:
            parts = ceil_div(most, self._size or most)
            outcome = self._in_parts(inputs, parts) if parts > 1 else self._attempt(self._whole, inputs)
            if not isinstance(outcome, Failure):
                return outcome.value
            tried = ceil_div(most, parts)
            if not outcome.out_of_memory or outcome.reached_outside or tried == 1:
                raise outcome.exception(_REMEDY if outcome.out_of_memory and most == 1 else "")
            if self._size is None:  # The predictions so far may be what fills the device.
                self.patches.enter_context(patch(self._trainer.args, eval_accumulation_steps=1))
            self._size = ceil_div(tried, 2)
            if self._control.index == 0:
                logger.warning("Out of memory at %d rows while evaluating: now at most %d.", tried, self._size)
            del outcome

    def _attempt(self, work: Callable[..., Any], *args: Any) -> Any:
        self._step._require_ready(_TOPIC)
        outcome = self._step._guard.run(functools.partial(work, *args), self._step._plan.reset_engines)
        if isinstance(outcome, Failure) and outcome.interrupted:
            raise outcome.exception()
        return outcome

    def _whole(self, inputs: Any) -> Any:
        return self._prediction_step(self._step._plan.media.collated(tree.take_rows(inputs)))

    def _in_parts(self, inputs: Any, parts: int) -> Any:
        """Every part is offered the whole batch's `num_items_in_batch`. All ranks run equally many."""
        trainer, rows = self._trainer, windows.rows_of(inputs)
        items = trainer._get_num_items_in_batch([inputs], trainer.args.device)
        bounds = even_bounds(rows, parts) if rows else [(None, None)]
        pieces = [tree.take_rows(inputs, *each) for each in bounds]
        with patch(trainer, _get_num_items_in_batch=lambda *_: items):
            self._try_if_due(inputs, rows)
            return self._attempt(self._joined, pieces, parts)

    def _joined(self, pieces: list[Any], parts: int) -> Any:
        found = [self._run(piece) for piece in pieces]
        for _ in range(parts - len(pieces)):
            self._run(pieces[-1])
        return _loss_of(found, self._count or "sum"), *self._outputs_of(found)

    def _outputs_of(self, found: Sequence[_Part]) -> list[Any]:
        """Generated tokens are padded as generation pads them."""
        padding = getattr(getattr(self._trainer.model, "generation_config", None), "pad_token_id", None)
        joined = []
        for at, values in enumerate(zip(*(part.outputs for part in found), strict=True)):
            are_tokens = not at and isinstance(values[0], torch.Tensor) and not values[0].is_floating_point()
            pad = padding if are_tokens and padding is not None else _counting.IGNORED
            join = functools.partial(nested_concat, padding_index=pad)
            joined.append(None if values[0] is None else functools.reduce(join, values))
        return joined

    def _run(self, inputs: Any) -> _Part:
        labels = float(_counting.count_labels(inputs, shifted=self._shifted))
        is_compiled, targets = "torch._dynamo" in sys.modules, _Targets()
        with torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext(), targets:
            loss, *outputs = self._whole(inputs)
        read = max(map(float, targets.counts), default=labels)
        return _Part(loss, outputs, {"sum": None, "read": read, "labels": labels, "rows": _counting.count_rows(inputs)})

    def _try_if_due(self, inputs: Any, rows: int) -> None:
        """The two rows that differ most, together and apart. Raises on all ranks if that changes the result."""
        uneven = windows.unevenness(inputs) if rows else 0.0
        is_due = rows > 1 and (self._count is None or uneven > self._unevenness + 0.1 * bool(self._unevenness))
        if not self._control.maximum(_TOPIC, [is_due])[0]:
            return
        picks = ([0, -1], [0], [-1]) if rows > 1 else ()
        pieces = [tree.pick_rows(windows.by_labels(inputs), pick) for pick in picks] or [inputs] * 3
        outcome = self._attempt(lambda: self._adding_up(*map(self._run, pieces)))
        if isinstance(outcome, Failure) and not outcome.out_of_memory:
            why = f"a part of it raises {outcome.cause.message}"
        elif isinstance(outcome, Failure):
            why = "two rows, which a trial of the cut needs, do not fit either"
        else:
            self._count, self._unevenness = outcome.value if is_due else self._count, max(self._unevenness, uneven)
            if not self._control.maximum(_TOPIC, [is_due and outcome.value is None])[0]:
                return
            why = "its rows give another loss or other predictions apart than together"
        raise torch.OutOfMemoryError(
            f"A batch does not fit in memory for evaluation, and cannot be cut: {why}. {_REMEDY}"
        )

    def _adding_up(self, whole: _Part, *halves: _Part) -> str | None:
        """The count under which the halves come closest to the whole, if that is within rounding."""
        args, params = self._trainer.args, self._step._plan.params
        is_narrow = args.bf16 or args.fp16 or any(param.dtype.itemsize < 4 for param in params)
        tolerance = 3e-2 if is_narrow else 3e-3 if args.device.type != "cpu" else 1e-4
        if any(isinstance(leaf, torch.Tensor) and not leaf.ndim for leaf in tree_leaves(whole.outputs)):
            return None
        for wanted, found in zip(*map(tree_leaves, (whole.outputs, self._outputs_of(halves))), strict=True):
            # Tokens may be sampled.
            if isinstance(wanted, torch.Tensor) and wanted.is_floating_point() and _error(wanted, found) > tolerance:
                return None
        errors = {name: _error(whole.loss, _loss_of(halves, name)) for name in whole.counts if whole.loss is not None}
        # Among counts that agree on these rows, the earlier one is the better founded.
        best = min(errors.values(), default=0.0)
        close = (name for name, error in errors.items() if error <= min(best + tolerance / 10, tolerance))
        return next(close, None) if errors else "sum"


def _loss_of(parts: Sequence[_Part], name: str) -> Any:
    if len(parts) == 1 or parts[0].loss is None:
        return parts[0].loss
    counted = [(part.loss, part.counts[name]) for part in parts if part.counts[name] != 0] or [(parts[0].loss, None)]
    total = sum(count or 0 for _, count in counted) or 1
    return sum(_counting.widened(loss) * ((count or total) / total) for loss, count in counted).to(parts[0].loss.dtype)  # type: ignore[union-attr]


def _error(wanted: torch.Tensor, found: torch.Tensor) -> float:
    if wanted.shape != found.shape:
        return math.inf
    wanted, found = (_counting.widened(each).nan_to_num(0, 0, 0) for each in (wanted, found))
    return float((wanted - found).norm() / wanted.norm().clamp(min=1e-30))


class _Targets(TorchFunctionMode):
    """What each cross-entropy counts. There is no graph to read it from."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: list[torch.Tensor] = []

    def __torch_function__(self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss):
            target, weight = args[1], kwargs["weight"]
            if kwargs["reduction"] == "mean" and not target.is_floating_point():
                counted = target != kwargs["ignore_index"]
                self.counts.append(counted.sum() if weight is None else weight[target[counted]].sum())
        return result
