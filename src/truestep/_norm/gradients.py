"""What a clipping policy sees of the model and of a step's gradients, and what it may do to them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from truestep import _kernels
from truestep._comm import c10d
from truestep._engines import is_flattened
from truestep._errors import LayoutError
from truestep._layout.layout import Layout
from truestep._norm.sums import LocalGradients, Sums
from truestep._norm.units import SMALL, UnitClipper, units_of

_TOPIC = "setting up a clipping policy"


class Weights:
    """The whole model's weights. Every method is a collective, for use when a Step is built."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._local_params = layout, layout._local.local_params

    def matching(self, pattern: str) -> list[str]:
        """The names of the weights that match under any of their names, on any rank."""
        global_layout = self._layout._global
        found = torch.zeros(len(global_layout.names), dtype=torch.uint8, device=c10d.CPU)
        found[
            [s.weight for h, s in zip(self._local_params, global_layout.placements, strict=True) if h.matches(pattern)]
        ] = 1
        marks = self._layout._control.maximum_of(_TOPIC, found).tolist()
        if not any(marks):
            raise LayoutError(
                f"'{pattern}' in clip= matches no parameter on any rank. Patterns match the names of the unwrapped "
                f"model, such as {', '.join(map(repr, global_layout.names[:3]))}."
            )
        return [name for name, mark in zip(global_layout.names, marks, strict=True) if mark]

    def require_apart(self, policy: str) -> None:
        """Raise unless each parameter here is one of the unwrapped model's."""
        with self._layout._control.raise_on_all(_TOPIC, LayoutError):
            if any(is_flattened(local_param.param) for local_param in self._local_params):
                raise LayoutError(
                    f"{policy} treats parameters apart, but a wrapper has merged them. Pass it use_orig_params=True."
                )

    def unit_clipper(self, cut_along: Mapping[str, int | None]) -> UnitClipper:
        """Finds where the output units of each of this rank's parameters lie."""
        found, groups = [], {}
        with self._layout._control.raise_on_all(_TOPIC, LayoutError):
            for index, local_param in enumerate(self._local_params):
                found.append(units_of(local_param))
                if local_param.sharded is None:
                    continue
                dims = [dim for pattern, dim in cut_along.items() if local_param.matches(pattern)]
                if not dims:
                    raise LayoutError(
                        f"AGC cannot tell how '{local_param.names[0]}' is cut. Pass AGC(cut_along="
                        f"{{'{local_param.sharded[0]}': dim}}), with None for dim if each rank holds tensors of its "
                        "own."
                    )
                if dims[0] is not None and (local_param.param.ndim < 2 or dims[0] % local_param.param.ndim):
                    groups[index] = tuple(sorted(local_param.sharded[1]))
        self._layout._make_groups(groups.values())
        for index, ranks in groups.items():
            if len(ranks) > 1:
                found[index] = found[index]._replace(groups=(*found[index].groups, self._layout._groups[ranks]))
        return UnitClipper(self._local_params, found)


class Gradients:
    """One step's finite gradients, as one process would have them. A policy calls at most one of the methods."""

    def __init__(self, layout: Layout, sums: Sums, local: LocalGradients, unscale: float) -> None:
        self._layout, self._sums, self._local, self._unscale = layout, sums, local, unscale
        local.factors = [factor * unscale for factor in local.factors]
        self.norm = self.clipped_norm = math.sqrt(sums.total) * unscale
        # Of the order that the policy asked for.
        self.ordered_norm = sums.norm * unscale

    def norms(self) -> dict[str, float]:
        """The L2 norm of each weight that has a gradient."""
        return self._sums.norms(self._unscale)

    def multiply(self, factor: float) -> None:
        self._local.factors = [own * factor for own in self._local.factors]
        self.clipped_norm = self.norm * factor

    def multiply_each(self, factors: Mapping[str, float]) -> None:
        """By name; 1 for those left out."""
        names, placements, local = self._layout._global.names, self._layout._global.placements, self._local
        own = zip(local.indices, local.factors, strict=True)
        local.factors = [factor * factors.get(names[placements[index].weight], 1.0) for index, factor in own]
        self.clipped_norm = math.hypot(*[norm * factors.get(name, 1.0) for name, norm in self.norms().items()])

    @torch.no_grad()
    def clamp(self, limit: float) -> None:
        _kernels.scale_(self._local.tensors, self._local.factors)
        clamp_(self._local.tensors, limit)
        self._measure_again()

    @torch.no_grad()
    def cap_units(self, clipper: UnitClipper, ratio: float, floor: float) -> None:
        placements, reached = self._layout._global.placements, self._sums.reached
        clipper.cap_(self._local, [index for index, each in enumerate(placements) if reached[each.whole]], ratio, floor)
        self._measure_again()

    def _measure_again(self) -> None:
        copies, local = self._layout._copies, self._local
        local.factors = [1.0] * len(local.factors)
        total = copies.norm_weights(local.indices).matrix[:1] @ _kernels.squares(local.tensors, copies.device)
        self.clipped_norm = math.sqrt(copies.add_up(total).item())


@torch.no_grad()
def clamp_(grads: Sequence[torch.Tensor], limit: float) -> None:
    small: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = defaultdict(list)
    for grad in grads:
        if grad.is_sparse:  # Entries for one element are clamped after they have been added up.
            summed = grad.coalesce()
            summed.values().clamp_(-limit, limit)
            grad.copy_(summed)
            continue
        values = torch.view_as_real(grad) if grad.is_complex() else grad
        if values.numel() <= SMALL:
            small[values.dtype, values.device].append(values)
        else:
            bound = min(limit, torch.finfo(values.dtype).max)
            values.clamp_(-bound, bound)
    for (dtype, _), alike in small.items():
        torch._foreach_clamp_min_(alike, -min(limit, torch.finfo(dtype).max))
        torch._foreach_clamp_max_(alike, min(limit, torch.finfo(dtype).max))
