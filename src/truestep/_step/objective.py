"""A loss of the whole batch: its two functions, what the first returns, and what stands in for it in a trial."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch

from truestep._batch import tree
from truestep._comm.c10d import CPU, Ranks
from truestep._reducers import Cat, Max, Mean, Min, Sum
from truestep._torch import dtensor


@dataclass(frozen=True)
class Objective:
    """A `loss_fn` carries one as `_truestep_objective`, a function that returns it or None."""

    values: Callable[[Any], object]
    # Besides a scalar it may return a `Mean`, which is then weighed as a loss is.
    of_whole: Callable[..., object]
    # For several in one step: the number, from 0, of the one to which a microbatch belongs. `of_whole` gets it too.
    group: Callable[[Any], int] | None = None
    # Otherwise each rank has its own, and they add up.
    across_ranks: bool = True
    # The function that carries it, which serves where two passes cannot run.
    carrier: Callable[[Any], object] | None = None
    # Of a rank's batch. The carrier also serves if no rank needs the objective.
    is_needed: Callable[[Any], bool] | None = None


def carried_by(fn: Callable[..., object]) -> Objective | None:
    """`functools.wraps` copies the attribute to a wrapper, whose loss may be another."""
    objective: Objective | None = getattr(fn, "_truestep_objective", lambda: None)()
    return objective if objective is not None and objective.carrier in (fn, None) else None


class Slot(NamedTuple):
    name: str
    # "Cat", "Sum", or a Mean's "total" or "count".
    kind: str


def slots_of(result: object, data: Ranks) -> tuple[dict[Slot, Any], dict[str, object]]:
    """What goes to the objective, as plain tensors or lists, and the metrics that do not."""
    values, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(values, Mapping) or not isinstance(metrics, Mapping):
        raise TypeError(
            f"With objective=, the function returns a dict of Cat, Sum and Mean, not {type(values).__name__}."
        )
    slots, metrics = dict[Slot, Any](), dict(metrics)
    for name, value in values.items():
        plain = functools.partial(_plain, name, data)
        if not isinstance(name, str):
            raise TypeError(f"A value's name must be a string, not {name!r}.")
        if isinstance(value, Max | Min) or (isinstance(value, Cat) and value.local):
            metrics[name] = value
        elif isinstance(value, Cat):
            is_list = isinstance(value.value, list | tuple)
            slots[Slot(name, "Cat")] = _listed(name, value.value) if is_list else torch.atleast_1d(plain(value.value))
        elif isinstance(value, Sum):
            slots[Slot(name, "Sum")] = plain(value.value)
        elif isinstance(value, Mean):
            total, count = plain(value.total), plain(value.count)
            is_void = total.isnan() & (count == 0).to(total.device, non_blocking=True)
            slots[Slot(name, "total")], slots[Slot(name, "count")] = torch.where(is_void, 0, total), count
        else:
            raise TypeError(
                f"'{name}' is a {type(value).__name__}. Wrap it in Cat, Sum or Mean, which says how microbatches and "
                "ranks combine."
            )
    if wrong := [slot.name for slot, value in slots.items() if slot.kind != "Cat" and value.is_complex()]:
        raise TypeError(f"'{wrong[0]}' is complex. Sum its torch.view_as_real().")
    return slots, metrics


def _plain(name: str, data: Ranks, value: Any) -> torch.Tensor:
    if (
        isinstance(value, Real)
        or tree.is_array(value)
        or (getattr(value, "ndim", None) == 0 and not torch.is_tensor(value))
    ):
        return torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device=CPU)
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        raise TypeError(f"'{name}' must be a dense tensor or a number, not {type(value).__name__}.")
    if (mesh := dtensor.mesh_ranks(value)) and len(set(mesh).intersection(data)) > 1:
        raise ValueError(
            f"'{name}' is a DTensor over data ranks, so it would be counted twice. Return this rank's part."
        )
    return dtensor.whole(value)


def _listed(name: str, items: Any) -> list[Any]:
    if any(tensor.is_floating_point() for tensor in tree.tensors({"items": list(items)}).values()):
        raise TypeError(f"'{name}' is a list of tensors, which can carry no gradient. Pad them into one tensor.")
    return list(items)


class StandIn(NamedTuple):
    """A loss that adds up over rows if the values do, and those as metrics for a trial to compare."""

    loss: Sum
    metrics: dict[str, object]


def stand_in(
    objective: Objective,
    data: Ranks,
    loss_scale: float,
    without_padding: Callable[[str, torch.Tensor, Any], torch.Tensor],
    *,
    training: bool,
) -> Callable[[Any], object]:
    """For trials and probes, which run a few rows. The objective itself may need them all."""

    @functools.wraps(objective.values, updated=())
    def loss_fn(microbatch: Any) -> object:
        terms, compared = [], dict[str, object]()
        for (name, kind), value in slots_of(objective.values(microbatch), data)[0].items():
            if kind == "Cat":
                compared[name] = Cat(value)
                if isinstance(value, torch.Tensor) and value.is_floating_point():
                    # A row gets the same wherever it lies, and zeros that pad it add nothing.
                    real = _wide(without_padding(name, value, microbatch))
                    terms.append((torch.nn.functional.softplus(real) - math.log(2)).sum())
            else:
                weights = torch.arange(value.numel(), device=value.device).cos() + 1.5
                terms.append((_wide(value).flatten() * weights).sum())
                compared[f"{name}'s count" if kind == "count" else name] = Sum(terms[-1])
        # A loss scale is meant for the gradients of a mean.
        total = sum(terms) / (1 if loss_scale == 1 else 16 * loss_scale)
        return StandIn(Sum(total), compared) if training else compared

    return loss_fn


def _wide(value: torch.Tensor) -> torch.Tensor:
    return value.to(torch.promote_types(value.dtype, torch.float32))
