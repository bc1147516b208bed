"""The norm of gradients that an engine keeps for itself, in a loop where that engine runs the backward."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from truestep._engines import deepspeed, dtensor
from truestep._engines.c10d import CPU
from truestep._engines.stepper import Stepper, steppers
from truestep._layout.layout import Layout
from truestep._norm.measure import Measured, checked_order
from truestep._norm.scope import Parameters, resolve
from truestep._norm.sums import LocalGradients, Sums, Wanted, local_sums


def applies(parameters: Parameters) -> bool:
    return deepspeed.is_loaded() and any(map(deepspeed.is_engine, _modules(parameters)))


def _modules(parameters: Parameters) -> list[nn.Module]:
    """Without using up an iterator."""
    given = parameters if isinstance(parameters, list | tuple) else [parameters]
    return [inner for module in given if isinstance(module, nn.Module) for inner in module.modules()]


def _engines(parameters: Parameters) -> list[Stepper]:
    return steppers(deepspeed.find(_modules(parameters)))


def sums_of(
    parameters: Parameters, layout: Layout | None, wanted: Callable[[], Wanted]
) -> tuple[Sums, list[torch.Tensor], LocalGradients]:
    """Unscaled. An error in `wanted`, or of an engine's, is raised on every rank."""
    kept: dict[int, tuple[torch.Tensor | None, float]] = {}
    error, want = None, Wanted()
    try:
        want = wanted()
        for engine in _engines(parameters):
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
    def wanted() -> Wanted:
        validate()
        return Wanted(norm_type=checked_order(norm_type))

    sums, params, found = sums_of(parameters, layout, wanted)
    # Autograd may give two parameters one gradient, which a clip must multiply once.
    distinct = {
        grad.data_ptr() if grad.layout == torch.strided else id(grad): grad
        for grad in sorted(found.tensors, key=torch.numel)
    }
    return Measured(torch.tensor(sums.norm, dtype=torch.float64, device=CPU), params, list(distinct.values()), False)


def forgo_clipping(parameters: Parameters) -> None:
    for engine in _engines(parameters) if applies(parameters) else ():
        engine.forgo_clipping()
