"""What TRL's trainers share: a loss that runs on one rank alone, and logs that come from the passes that count."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

import torch

from truestep._comm import c10d
from truestep._compat import assign, patch
from truestep._reducers import Max, Mean, Min, Sum
from truestep._report import Report
from truestep.integrations._trainer.loss import WindowLoss
from truestep.integrations._trainer.weighing import Weighing
from truestep.integrations._trainer.weights import Weight
from truestep.integrations._trainer.window import Window

TOPIC = "counting a TRL trainer's window"
TOKENS = "num_tokens"
# The step's own, which a microbatch gets wrong.
_OF_A_STEP = (TOKENS, "step_time", "entropy_coef")


class TrlLoss(WindowLoss):
    """TRL logs from inside its loss, by collectives. Here each pass logs apart, and the Step combines the numbers.

    A subclass says in what form a batch is cut, what it counts, and how its terms are weighed.
    """

    def take_step(self, training_step: Any, is_stock: bool, batches: list[Any]) -> Report:
        run = functools.partial(self._microbatch, training_step)
        report = super().take_step(run, self._only_passes_on(training_step.func), self.to_cut(batches))
        self.finish(dict(report.metrics))
        return report

    def to_cut(self, batches: list[Any]) -> list[Any]:
        """The window's batches, with one example in each row. A collective."""
        return batches

    def for_trl(self, piece: Any) -> Any:
        """Some rows of those, as TRL takes them."""
        return piece

    def counts(self, inputs: Any) -> Mapping[str, float]:
        """What each logged number is a mean over. "" serves for all others, and `TOKENS` is added up."""
        raise NotImplementedError

    def around_step(self, inputs: Any) -> contextlib.AbstractContextManager[object]:
        """What holds for a microbatch's `training_step`."""
        return patch(self._trainer, _total_train_tokens=0)

    @contextlib.contextmanager
    def around_loss(self) -> Iterator[None]:
        """What holds for TRL's own loss, and not for a subclass's. The ranks' microbatches may differ in size."""
        collectives = dict.fromkeys(("gather", "gather_for_metrics", "reduce", "pad_across_processes"), _own)
        with patch(self._trainer.accelerator, **collectives):
            yield

    def finish(self, metrics: dict[str, Any]) -> None:
        """Log the window's numbers where TRL would have logged each batch's."""
        trainer = self._trainer
        if TOKENS in metrics:
            assign(trainer, _total_train_tokens=trainer._total_train_tokens + round(metrics.pop(TOKENS)))
            trainer._metrics["train"][TOKENS] = [trainer._total_train_tokens]
        for name, value in metrics.items():
            if value is not None and math.isfinite(value):
                trainer._metrics["train"][name].append(value)

    def _only_passes_on(self, training_step: Any) -> bool:
        """Whether the backward may wait until `training_step` has returned."""
        trainer = self._trainer
        found = [training_step, *(vars(kind).get("training_step") for kind in type(trainer).__mro__)]
        packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in found if each is not None}
        return packages <= {"trl", "transformers"} and not getattr(trainer.args, "activation_offloading", False)

    def _microbatch(self, training_step: Callable[..., object], piece: Any, num_items_in_batch: Any) -> object:
        trainer, inputs = self._trainer, self.for_trl(piece)
        self.counted, self.logged = self.counts(inputs), collections.defaultdict[str, list[Any]](list)
        logs = {**trainer._metrics, "train": self.logged}
        with patch(trainer, _metrics=logs, _truestep_around_loss=self.around_loss), self.around_step(inputs):
            loss = training_step(inputs, num_items_in_batch)
        # What a subclass logs after its backward is too late for the Step.
        for name, values in () if self.stepping.current()._plan.in_trial else self.logged.items():
            if name not in _OF_A_STEP:
                trainer._metrics["train"][name] += values
        return loss

    def _weigh(self, *args: Any) -> Weight:
        metrics: dict[str, object] = {TOKENS: Sum(self.counted[TOKENS])} if TOKENS in self.counted else {}
        for name, values in list(self.logged.items()):
            if values and name not in _OF_A_STEP and all(isinstance(value, Real) for value in values):
                metrics[name] = _reducer(name, self.logged.pop(name), self.counted.get(name, self.counted[""]))
        return super()._weigh(*args)._replace(metrics=metrics)


class ByExample(TrlLoss):
    """For a loss that is known to be a mean over its examples, once each term with another count has been reweighed."""

    def couplings(self) -> list[str]:
        """The settings under which the loss of an example depends on the others in its batch."""
        return ["The routers' balance, which router_aux_loss_coef=0 turns off,"] * bool(self._trainer.aux_loss_enabled)

    def take_step(self, training_step: Any, is_stock: bool, batches: list[Any]) -> Report:
        self.weighing = (_Uncut if self.couplings() else _Known)(candidates=["rows"])
        return super().take_step(training_step, is_stock, batches)

    def summed(self, *own: float) -> list[float]:
        """Over all ranks."""
        control = self.stepping.current().layout._control
        return control.sum_of(TOPIC, torch.tensor(own, dtype=torch.float64, device=c10d.CPU)).tolist()

    def _why_nothing_fits(self, window: Window) -> str:
        reasons = (f" {each} needs all examples of a batch at once." for each in self.couplings())
        return super()._why_nothing_fits(window) + "".join(reasons)


class _Known(Weighing):
    def knows(self, *_: object, **__: object) -> bool:
        return True


class _Uncut(_Known):
    @property
    def forbids_cuts(self) -> bool:
        return True


def _own(tensor: Any, *_: object, **__: object) -> Any:
    return tensor


def _reducer(name: str, values: list[float], count: float) -> Mean | Max | Min:
    if name.endswith(("_min", "/min", "_max", "/max")):  # TRL gives NaN or 0 where there is no token.
        found = torch.tensor([each for each in values if count and not math.isnan(each)], device=c10d.CPU)
        return Min(found) if name.endswith("min") else Max(found)
    return Mean(sum(values) / len(values) * count, count)
