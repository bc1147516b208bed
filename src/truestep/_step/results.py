"""What one rank's microbatches return: checked, and kept until the ranks combine it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any, TypeAlias

import torch

from truestep._batch import tree
from truestep._comm.c10d import CPU
from truestep._layout.layout import Layout
from truestep._reducers import Cat, Max, Mean, Min, Sum
from truestep._torch import dtensor

Number: TypeAlias = "torch.Tensor | float"
# A metric's name and the name of its reducer.
Metric: TypeAlias = tuple[str, str]
LOCAL_CAT = "local Cat"

_FORMS = (
    "Return Mean(total, count) with the microbatch's summed loss and the number of tokens in it, for a mean over the "
    "whole batch; or Sum(value), for a loss that is to be added up as it is."
)


class LocalResults:
    """The losses, counts and metrics of one attempt. Nothing here waits for the device."""

    def __init__(self, layout: Layout) -> None:
        self._device, self._data = layout._copies.device, layout._global.data
        self.kinds: set[str] = set()
        self.differentiable = False
        # Whether the metrics are an objective's values, on which the gradient depends.
        self.are_values = False
        self.losses: list[Number] = []
        self.counts: list[Number] = []
        self.values: dict[Metric, list[Number]] = defaultdict(list)
        self.weights: dict[Metric, list[Number]] = defaultdict(list)
        self.joined: dict[str, list[Any]] = defaultdict(list)

    def add_loss(self, result: object, *, real: bool) -> tuple[torch.Tensor | None, bool]:
        """Note what `loss_fn` returned. Gives the tensor to call backward on, if any, and whether it is a `Mean`'s."""
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if isinstance(loss, torch.Tensor):
            raise TypeError(f"loss_fn returned a bare tensor, which could be a mean or a sum. {_FORMS}")
        if not isinstance(loss, Mean | Sum):
            raise TypeError(f"loss_fn must return a loss or (loss, metrics), not {type(loss).__name__}. {_FORMS}")
        is_mean = isinstance(loss, Mean)
        total = self._plain(loss.total if isinstance(loss, Mean) else loss.value, "The loss")
        if isinstance(loss, Mean) and getattr(loss.count, "requires_grad", False):
            raise ValueError("The loss's count requires a gradient, which a Mean does not give it. Detach the count.")
        if real:
            self.kinds.add(type(loss).__name__)
            self.losses.append(self.kept(total, "The loss"))
            if isinstance(loss, Mean):
                self.counts.append(self.kept(loss.count, "The loss's count"))
                self.losses[-1] = _unless_nothing_counted(self.losses[-1], self.counts[-1])
        self.add_metrics(metrics, real=real)
        if not isinstance(total, torch.Tensor) or not total.requires_grad:
            return None, is_mean
        self.differentiable = True
        return total.reshape(()), is_mean

    def add_metrics(self, metrics: object, *, real: bool) -> None:
        allowed = "Mean, Sum, Max, Min or Cat"
        if not isinstance(metrics, Mapping):
            raise TypeError(f"Metrics must be a dict of {allowed}, not {type(metrics).__name__}.")
        for name, metric in metrics.items():
            if not isinstance(name, str):
                raise TypeError(f"A metric's name must be a string, not {name!r}.")
            if not isinstance(metric, Mean | Sum | Max | Min | Cat):
                raise TypeError(
                    f"The metric '{name}' is a {type(metric).__name__}. Wrap it in {allowed}, which says how "
                    "microbatches and ranks combine."
                )
            # Also for padding: making a DTensor plain is a collective, which all ranks must make alike.
            values, weights = self._parts(name, metric)
            if real:
                key = name, LOCAL_CAT if isinstance(metric, Cat) and metric.local else type(metric).__name__
                self.values[key] += values
                self.weights[key] += weights
                if isinstance(metric, Cat):
                    self.joined[name].append(_joinable(name, metric.value, None if metric.local else CPU))

    def _parts(self, name: str, metric: Mean | Sum | Max | Min | Cat) -> tuple[list[Number], list[Number]]:
        what = f"The metric '{name}'"
        if isinstance(metric, Mean):
            total, count = self.kept(metric.total, what), self.kept(metric.count, f"The count of '{name}'")
            return [_unless_nothing_counted(total, count)], [count]
        if isinstance(metric, Cat):
            return [], []
        value = metric.value
        if isinstance(metric, Max | Min) and isinstance(value, torch.Tensor):
            if not value.numel():
                return [], []
            value = value.max() if isinstance(metric, Max) else value.min()
        return [self.kept(value, what)], []

    def _plain(self, value: Any, what: str) -> Number:
        if not isinstance(value, torch.Tensor):
            if isinstance(value, Real) or getattr(value, "ndim", None) == 0:
                return float(value)
            raise TypeError(f"{what} must be a number or a tensor, not {type(value).__name__}.")
        if value.numel() != 1 or value.is_complex():
            raise ValueError(
                f"{what} must be one real number, not {value.dtype} of shape {list(value.shape)}. Call .sum() on it."
            )
        if (mesh := dtensor.mesh_ranks(value)) and len(set(mesh).intersection(self._data)) > 1:
            raise ValueError(
                f"{what} is a DTensor over data ranks, so it would be summed over them twice. Return this rank's part."
            )
        return dtensor.whole(value)

    def kept(self, value: Any, what: str) -> Number:
        """A float, or a float64 copy that keeps neither the graph nor a larger tensor alive."""
        number = self._plain(value.detach() if isinstance(value, torch.Tensor) else value, what)
        if not isinstance(number, torch.Tensor) or number.is_cpu:
            return float(number)
        return number.reshape(()).to(self._device).to(torch.float64, copy=True)

    def stacked(self, numbers: list[Number]) -> torch.Tensor:
        """The numbers as a float64 vector on the device, in order."""
        on_host = [0.0 if isinstance(number, torch.Tensor) else number for number in numbers]
        vector = torch.tensor(on_host, dtype=torch.float64, device="cpu").to(self._device, non_blocking=True)
        if not any(isinstance(number, torch.Tensor) for number in numbers):
            return vector
        return torch.stack([n.double() if isinstance(n, torch.Tensor) else vector[i] for i, n in enumerate(numbers)])

    def add_up(self, numbers: list[Number]) -> tuple[Number, Number]:
        """Their sum, and that of their magnitudes."""
        if not any(isinstance(number, torch.Tensor) for number in numbers):
            return sum(numbers), sum(abs(float(number)) for number in numbers)
        vector = self.stacked(numbers)
        return vector.sum(), vector.abs().sum()

    def sums_of(self, metric: Metric) -> tuple[Number, Number, Number]:
        """Its value, or for a `Max` or `Min` its NaNs; its count; whether this rank has it."""
        values = self.values.get(metric, [])
        value = self.add_up([value != value for value in values] if metric[1] in ("Max", "Min") else values)[0]
        return value, self.add_up(self.weights.get(metric, []))[0], metric in self.values

    def extreme(self, metric: Metric) -> torch.Tensor:
        """This rank's largest value of a `Max`, or the negative of its smallest of a `Min`."""
        sign = 1.0 if metric[1] == "Max" else -1.0
        return (self.stacked([*self.values.get(metric, ()), -sign * math.inf]) * sign).max()


def _unless_nothing_counted(total: Number, count: Number) -> Number:
    """A mean over nothing, times its count, is NaN times 0."""
    is_void = (total != total) & (count == 0)
    return torch.where(is_void, 0.0, total).double() if isinstance(is_void, torch.Tensor) else 0.0 if is_void else total


def _joinable(name: str, value: object, device: torch.device | None) -> object:
    if isinstance(value, torch.Tensor):
        return torch.atleast_1d(dtensor.whole(value.detach())).to(device, copy=True)
    if isinstance(value, list | tuple):
        return tree.map_tensors(list(value), lambda tensor, _: tensor.detach().to(device, copy=True))
    raise TypeError(f"The metric '{name}' joins tensors or lists, not {type(value).__name__}.")
