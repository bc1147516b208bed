"""The step's one all-reduce: norms, loss, count and metrics in one vector, and what that vector says."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from truestep import _kernels
from truestep._comm.checksums import PRIME, zero_sum_weight
from truestep._errors import LayoutError, StepError
from truestep._layout.layout import Layout
from truestep._norm.sums import LocalGradients, NormOptions, Sums, local_sums
from truestep._step import transport
from truestep._step.results import LOCAL_CAT, LocalResults, Metric, Number

N = TypeVar("N")


class Flags(NamedTuple):
    """Small facts about a rank's attempt. In `Totals`, each is summed over the ranks."""

    memory_tight: float = 0
    sent_too_soon: float = 0
    # Whether a microbatch spilled, and whether the attempt has shown something that calls for a trial of its cut.
    spilled: float = 0
    trial_due: float = 0
    # Whether a frozen parameter of the optimizers was thawed, or some that are merged with others went unused.
    thawed: float = 0
    idle: float = 0
    # Whether new code ran in the backward, whether a tensor was written that has no copy, and whether there was fp16.
    probe_due: float = 0
    lost: float = 0
    saw_fp16: float = 0
    # A multiple of `PRIME` if each weight has the same learning rate and decay on all its ranks.
    settings: float = 0
    # Of an objective. The first sums to zero if all ranks found one value, and is judged against the second.
    objective_drift: float = 0
    objective_size: float = 0
    # Whether its second pass gave other values than its first: at all, and beyond rounding.
    replay_off: float = 0
    replay_far_off: float = 0
    # Whether `Step.scale` was called.
    scaled: float = 0
    # See `State`.
    overflowed_elsewhere: float = 0
    # These are read from the results: the kinds of loss, and whether one of the metrics had no room in the vector.
    means: float = 0
    sums: float = 0
    differentiable: float = 0
    new_metrics: float = 0


@dataclass
class _Scalars(Generic[N]):
    """A `_drift` sums to zero if the ranks that should agree do. It is judged against the `_size` after it."""

    loss: N
    count: N
    value_drift: N
    value_size: N
    count_drift: N
    count_size: N
    batch_drift: N
    batch_size: N
    weight_drift: N
    weight_size: N
    # The ranks that gave a count, the sum of their stages, and that of the stages' squares.
    counting: N
    counting_stage: N
    counting_stage_squared: N


@dataclass
class Totals:
    """This rank's side of the all-reduce, and after `all_reduce` the sums, which are equal on every rank."""

    layout: Layout
    results: LocalResults
    # Every metric seen so far, which sets the vector's length. `name_new_metrics` extends it.
    known_metrics: list[Metric]
    own_flags: Flags
    gradients: LocalGradients
    options: NormOptions
    # Of the batch's first rows. All stages must have the same.
    fingerprint: Number = 0.0
    # The indices and values of weights whose copies are to be compared in this step.
    weights: tuple[tuple[int, ...], list[torch.Tensor]] | None = None

    def all_reduce(self) -> Totals:
        """One collective, another if there is a `Max` or `Min`, and one read by the host."""
        copies, results, metrics = self.layout._copies, self.results, self.known_metrics
        flags = self.own_flags._replace(
            means="Mean" in results.kinds,
            sums="Sum" in results.kinds,
            differentiable=results.differentiable,
            new_metrics=not results.values.keys() <= set(metrics),
        )
        scalars = list(vars(self._own_scalars()).values())
        numbers = [*flags, *scalars, *(number for metric in metrics for number in results.sums_of(metric))]
        of_gradients = local_sums(copies, self.gradients, self.options)
        vector = copies.add_up(torch.cat([of_gradients, results.stacked(numbers)]))
        if extremes := [results.extreme(metric) for metric in metrics if metric[1] in ("Max", "Min")]:
            # A NaN has been flagged in the sums: what a MAX makes of it depends on the backend.
            largest = torch.stack(extremes).nan_to_num(-math.inf, math.inf, -math.inf)
            vector = torch.cat([vector, copies.add_up(largest, dist.ReduceOp.MAX)])
        vector = vector.cpu()
        self.sums = Sums(vector[: len(of_gradients)], copies, self.options)
        read = iter(vector[len(of_gradients) :].tolist())
        self.flags = Flags(*(next(read) for _ in flags))
        self._scalars: _Scalars[float] = _Scalars(*(next(read) for _ in scalars))
        self._by_metric = [(metric, next(read), next(read), next(read)) for metric in metrics]
        self._extremes = list(read)
        return self

    def _own_scalars(self) -> _Scalars[Number]:
        """Plain floats unless they lie on an accelerator."""
        layout, copies, results = self.layout._global, self.layout._copies, self.results
        # An evaluation has no loss, so its sums are compared.
        summed = [value for (_, kind), values in results.values.items() if kind in ("Mean", "Sum") for value in values]
        loss, loss_size = results.add_up(results.losses)
        value, value_size = (loss, loss_size) if results.kinds else results.add_up(summed)
        count, count_size = results.add_up(results.counts)
        batch, batch_size = results.add_up([self.fingerprint])
        copy, stage = (
            zero_sum_weight(layout.data_copy, layout.data_copies),
            zero_sum_weight(layout.stage, layout.stages),
        )
        weight_size: Number = 0.0
        weight_drift: Number = 0.0
        if self.weights is not None:
            indices, weights = self.weights
            weight_size, weight_drift = copies.norm_weights(indices).matrix[:2] @ _kernels.squares(
                weights, copies.device
            )
        return _Scalars(
            loss=loss,
            count=count,
            value_drift=value * copy,
            value_size=value_size * abs(copy),
            count_drift=count * copy,
            count_size=count_size * abs(copy),
            batch_drift=batch * stage,
            batch_size=batch_size * abs(stage),
            weight_drift=weight_drift,
            weight_size=weight_size,
            counting=count != 0,
            counting_stage=(count != 0) * layout.stage,
            counting_stage_squared=(count != 0) * layout.stage**2,
        )

    def name_new_metrics(self) -> None:
        """Make room for the metrics that some rank has seen for the first time. A collective."""
        new = sorted(self.results.values.keys() - set(self.known_metrics))
        named = self.layout._control.gather("naming metrics", new or None)
        self.known_metrics += sorted({(name, kind) for found in named for name, kind in found or ()})

    @property
    def count(self) -> float | None:
        if not self.flags.means:
            return None
        count = self._scalars.count / self.layout._global.data_copies
        return int(count) if count.is_integer() else count

    @property
    def summed_loss(self) -> float:
        return self._scalars.loss / self.layout._global.data_copies

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.sums.total + self._scalars.loss + self._scalars.count)

    def metrics(self) -> dict[str, Any]:
        """A collective if there is a `Cat` that is not local."""
        found, extremes, parts = dict[str, Any](), iter(self._extremes), self.results.joined
        kinds = {name: kind for (name, kind), _, _, present in self._by_metric if present}
        for (name, kind), value, weight, present in self._by_metric:
            if kind == "Mean":
                value = value / weight if weight else math.nan
            elif kind == "Sum":
                value /= self.layout._global.data_copies
            elif kind in ("Max", "Min"):
                extreme = next(extremes) * (1 if kind == "Max" else -1)
                value = math.nan if value else extreme
            if present and kind == LOCAL_CAT:
                found[name] = transport.concatenated(name, parts.get(name, []))
            elif present:
                found[name] = value
        if "Cat" in kinds.values():
            found |= transport.join(self.layout, {name: own for name, own in parts.items() if kinds[name] == "Cat"})
        return found

    def check(self) -> None:
        """A collective. Raises on every rank if the sums show that the result would be wrong."""
        copies, flags, sums = self.layout._copies, self.flags, self._scalars
        if flags.settings % PRIME:
            raise StepError(
                "The ranks' optimizers have different learning rates or weight decays for one weight, so they would "
                "move it differently. Change them alike on every rank: a scheduler must see the same values on all."
            )
        if self.weights is not None and abs(sums.weight_drift) > 1e-12 * sums.weight_size:
            copies.check_drift(*self.weights)
        if copies.in_doubt(self.sums.total, self.sums.drift, self.sums.unchecked):
            copies.check_gradients(self.gradients.indices, self.gradients.tensors)
        if flags.means and flags.sums:
            raise ValueError(
                "The loss was a Mean in some microbatches or ranks and a Sum in others. Use one form throughout, "
                "with a count of 0 where there is nothing to count."
            )
        if sums.count < 0:
            raise ValueError(f"The loss's global count is {self.count}. A count cannot be negative.")
        if sums.counting * sums.counting_stage_squared != sums.counting_stage**2:
            raise ValueError("More than one stage gave a count. Pass count=0 on the stages that compute no loss.")
        names = sorted(name for (name, _), _, _, present in self._by_metric if present)
        if twice := [name for name, other in itertools.pairwise(names) if name == other]:
            raise ValueError(f"The metric '{twice[0]}' has different reducers in one batch. Give it one.")
        if not self.is_finite:
            return
        if abs(sums.batch_drift) > 1e-9 * sums.batch_size:
            raise ValueError("The stages of a pipeline were given different batches. Give every stage the same one.")
        drifts = (sums.value_drift, sums.value_size), (sums.count_drift, sums.count_size)
        if any(abs(drift) > copies.rounding * size for drift, size in drifts):
            raise LayoutError(
                "Ranks that were taken to see the same tokens have different losses or counts. Pass data=group to "
                "Layout, with all ranks that see different tokens, context- and expert-parallel ones included."
            )
