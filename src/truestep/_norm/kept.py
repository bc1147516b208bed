"""The norm of gradients that an engine keeps for itself, in a loop where that engine runs the backward."""

from __future__ import annotations

from collections.abc import Callable

import torch

from truestep._comm.c10d import CPU
from truestep._engines import optimizer_engines_in
from truestep._engines.base import OptimizerEngine
from truestep._layout.layout import Layout
from truestep._norm.measure import Measured, checked_order
from truestep._norm.scope import Parameters, resolve
from truestep._norm.sums import LocalGradients, NormOptions, Sums, local_sums
from truestep._torch import dtensor


def applies(parameters: Parameters) -> bool:
    return _engines(parameters) is not None


def _engines(parameters: Parameters) -> list[OptimizerEngine] | None:
    """Without using up an iterator."""
    return optimizer_engines_in(parameters if isinstance(parameters, list | tuple) else [parameters])


def sums_of(
    parameters: Parameters, layout: Layout | None, wanted: Callable[[], NormOptions]
) -> tuple[Sums, list[torch.Tensor], LocalGradients]:
    """Unscaled. An error in `wanted`, or of an engine's, is raised on every rank."""
    kept: dict[int, tuple[torch.Tensor | None, float]] = {}
    error, want = None, NormOptions()
    try:
        want = wanted()
        for engine in _engines(parameters) or ():
            factor, grads = 1 / engine.own_loop_scale(), engine.gradients()
            kept |= {key: (grads.get(key), factor) for key in map(id, engine.trained())}
    except Exception as caught:
        error = caught
    copies, params, indices = resolve(parameters, layout, "taking the gradient norm", error)
    found = LocalGradients()
    for index, param in zip(indices, params, strict=True):
        grad, factor = kept.get(id(param)) or (dtensor.local_grad(param), 1.0)
        if grad is not None:
            found.reached.append(index)
            found.tensors.append(grad)
            found.factors.append(factor)
    found.indices = tuple(found.reached)
    sums = Sums(copies.add_up(local_sums(copies, found, want)).cpu(), copies, want)
    if copies.in_doubt(sums.total, sums.drift, sums.unchecked):
        copies.check_gradients(found.indices, found.tensors, "")
    return sums, params, found


def measure(
    parameters: Parameters, norm_type: float, layout: Layout | None, validate: Callable[[], object]
) -> Measured:
    def wanted() -> NormOptions:
        validate()
        return NormOptions(norm_type=checked_order(norm_type))

    sums, params, found = sums_of(parameters, layout, wanted)
    # Autograd may give two parameters one gradient, which a clip must multiply once.
    distinct = {
        grad.data_ptr() if grad.layout == torch.strided else id(grad): grad
        for grad in sorted(found.tensors, key=torch.numel)
    }
    return Measured(torch.tensor(sums.norm, dtype=torch.float64, device=CPU), params, list(distinct.values()), False)


def forgo_clipping(parameters: Parameters) -> None:
    for engine in _engines(parameters) or ():
        engine.forgo_clipping()
