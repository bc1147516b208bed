"""The step's one all-reduce: norms, loss, count and metrics in one vector, and what that vector says."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from truestep import _kernels
from truestep._comm.checksums import zero_sum_weight
from truestep._errors import LayoutError, StepError
from truestep._layout.copies import Copies
from truestep._norm.sums import LocalGradients, NormOptions, Sums, local_sums
from truestep._step.results import LocalResults, Metric


@dataclass
class Flags:
    """Small facts about this rank's attempt. Each is summed over the ranks."""

    strained: float = 0
    sent_too_soon: float = 0
    unit_order: float = 0
    scaled: float = 0
    # Of the batch's first rows. All stages must have the same.
    batch: torch.Tensor | float = 0.0
    # The indices and values of weights whose copies are to be compared in this step.
    weights: tuple[tuple[int, ...], list[torch.Tensor]] | None = None


_FLAGS = ("means", "sums", "differentiable", "new_metrics", "strained", "sent_too_soon", "unit_order", "scaled")
_SUMS = ("loss", "count", "value_tilt", "value_size", "count_tilt", "count_size", "batch_tilt", "batch_size")
_STAGES = ("counting", "counting_stage", "counting_stage_squared")
_NAMED = (*_SUMS, *_STAGES, "weight_size", "weight_tilt", *_FLAGS)


class Totals:
    """Sums over all ranks, read to the host in one transfer. Equal on every rank."""

    def __init__(
        self,
        copies: Copies,
        tally: LocalResults,
        metrics: Sequence[Metric],
        gradients: LocalGradients,
        signals: Flags,
        wanted: NormOptions,
    ) -> None:
        self._copies, self.tally, self.gradients = copies, tally, gradients
        self._signals, self._wanted = signals, wanted
        self._metrics = metrics = list(metrics)
        flags = [
            *("Mean" in tally.kinds, "Sum" in tally.kinds, tally.differentiable),
            *(not tally.values.keys() <= set(metrics), signals.strained, signals.sent_too_soon),
            *(signals.unit_order, signals.scaled),
        ]
        of_gradients = local_sums(copies, gradients, wanted)
        parts = [
            _loss_sums(copies, tally, signals),
            _weight_sums(copies, signals),
            tally.stacked(list(map(float, flags))),
            of_gradients,
            *(_metric_sums(tally, metric) for metric in metrics),
        ]
        vector = copies.add_up(torch.cat(parts))
        if extremes := [tally.extreme(metric) for metric in metrics if metric[1] in ("Max", "Min")]:
            # A NaN has been flagged in the sums: what a MAX makes of it depends on the backend.
            largest = torch.stack(extremes).nan_to_num(-math.inf, math.inf, -math.inf)
            vector = torch.cat([vector, copies.add_up(largest, dist.ReduceOp.MAX)])
        sizes = [len(_NAMED), len(of_gradients), 3 * len(metrics), len(extremes)]
        named, of_gradients, by_metric, by_extreme = vector.cpu().split(sizes)
        self._named: dict[str, float] = dict(zip(_NAMED, named.tolist(), strict=True))
        self.sums = Sums(of_gradients, copies, wanted)
        self.reached = self.sums.reached
        self._by_metric, self._extremes = by_metric.view(-1, 3).tolist(), by_extreme.tolist()

    def again(self, metrics: Sequence[Metric]) -> Totals:
        """The same all-reduce with room for more metrics."""
        return Totals(self._copies, self.tally, metrics, self.gradients, self._signals, self._wanted)

    def __getitem__(self, name: str) -> float:
        return self._named[name]

    @property
    def count(self) -> float | None:
        if not self["means"]:
            return None
        count = self["count"] / self._copies.global_layout.data_copies
        return int(count) if count.is_integer() else count

    @property
    def summed_loss(self) -> float:
        return self["loss"] / self._copies.global_layout.data_copies

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.sums.total + self["loss"] + self["count"])

    def metrics(self) -> dict[str, float]:
        found, extremes = {}, iter(self._extremes)
        for (name, kind), (value, weight, present) in zip(self._metrics, self._by_metric, strict=True):
            if kind == "Mean":
                value = value / weight if weight else math.nan
            elif kind == "Sum":
                value /= self._copies.global_layout.data_copies
            elif kind in ("Max", "Min"):
                extreme = next(extremes) * (1 if kind == "Max" else -1)
                value = math.nan if value else extreme
            if present and name in found:
                raise ValueError(f"The metric '{name}' has different reducers in one batch. Give it one.")
            if present:
                found[name] = value
        return found

    def check(self) -> None:
        """A collective. Raises on every rank if the sums show that the result would be wrong."""
        if self["unit_order"]:
            raise StepError(
                "The ranks ran different FSDP units or ZeRO 3 modules, or in different orders, and so exchanged the "
                "wrong weights. Run each on every rank: give an idle one a dummy input and add 0 × its output."
            )
        if self._signals.weights is not None and abs(self["weight_tilt"]) > 1e-12 * self["weight_size"]:
            self._copies.check_drift(*self._signals.weights)
        if self._copies.in_doubt(self.sums.total, self.sums.drift, self.sums.unchecked):
            self._copies.check_gradients(self.gradients.indices, self.gradients.tensors)
        if self["means"] and self["sums"]:
            raise ValueError(
                "The loss was a Mean in some microbatches or ranks and a Sum in others. Use one form throughout, "
                "with a count of 0 where there is nothing to count."
            )
        if self["count"] < 0:
            raise ValueError(f"The loss's global count is {self.count}. A count cannot be negative.")
        if self["counting"] * self["counting_stage_squared"] != self["counting_stage"] ** 2:
            raise ValueError("More than one stage gave a count. Pass count=0 on the stages that compute no loss.")
        if not self.is_finite:
            return
        if abs(self["batch_tilt"]) > 1e-9 * self["batch_size"]:
            raise ValueError("The stages of a pipeline were given different batches. Give every stage the same one.")
        if any(abs(self[f"{of}_tilt"]) > self._copies.rounding * self[f"{of}_size"] for of in ("value", "count")):
            raise LayoutError(
                "Ranks that were taken to see the same tokens have different losses or counts. Pass data=group to "
                "Layout, with all ranks that see different tokens, context- and expert-parallel ones included."
            )


def _weight_sums(copies: Copies, signals: Flags) -> torch.Tensor:
    """The weights' sum of squares, and the same tilted so that it vanishes if all copies are equal."""
    if signals.weights is None:
        return torch.zeros(2, dtype=torch.float64, device=copies.device)
    indices, weights = signals.weights
    return copies.norm_weights(indices).matrix[:2] @ _kernels.squares(weights, copies.device)


def _loss_sums(copies: Copies, tally: LocalResults, signals: Flags) -> torch.Tensor:
    """The sums named in `_SUMS` and `_STAGES`. A tilted sum vanishes if ranks that should agree do."""
    global_layout = copies.global_layout
    losses, counts, batch = (tally.stacked(numbers) for numbers in (tally.losses, tally.counts, [signals.batch]))
    # An evaluation has no loss, so its sums are compared.
    summed = [value for (_, kind), values in tally.values.items() if kind in ("Mean", "Sum") for value in values]
    compared = losses if tally.kinds else tally.stacked(summed)
    copy, stage = (
        zero_sum_weight(global_layout.data_copy, global_layout.data_copies),
        zero_sum_weight(global_layout.stage, global_layout.stages),
    )
    count = counts.sum()
    counting = (count != 0).double()
    return torch.stack(
        [
            *(losses.sum(), count),
            *(compared.sum() * copy, compared.abs().sum() * abs(copy), count * copy, count.abs() * abs(copy)),
            *(batch[0] * stage, batch[0].abs() * abs(stage)),
            *(counting, counting * global_layout.stage, counting * global_layout.stage**2),
        ]
    )


def _metric_sums(tally: LocalResults, metric: Metric) -> torch.Tensor:
    """Its value, or for a `Max` or `Min` its NaNs; its count; whether this rank has it."""
    values = tally.stacked(tally.values.get(metric, []))
    value = values.isnan().sum().double() if metric[1] in ("Max", "Min") else values.sum()
    weight = tally.stacked(tally.weights.get(metric, [])).sum()
    return torch.stack([value, weight, torch.full_like(weight, metric in tally.values)])
