"""The public norm and clip, for a training loop of one's own."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Real

import torch

from truestep import _kernels
from truestep._layout.layout import Layout
from truestep._norm.gradients import clamp_
from truestep._norm.measure import local_gradients, norm_and_grads
from truestep._norm.scope import Parameters, Scope, listed, owners_of
from truestep._torch import aliases
from truestep._torch.dynamo import eager

# torch adds this to the norm before dividing by it.
EPSILON = 1e-6


@eager
def grad_norm(parameters: Parameters, norm_type: float = 2.0, *, layout: Layout | None = None) -> torch.Tensor:
    """The norm of the whole model's gradient, each weight counted once.

    Every rank of the layout's group (the world, without a layout) calls this, also one that has no gradients.

    Args:
        parameters: A tensor, any iterable of tensors, a module or a list of modules.
        norm_type: Any p but 0, `inf` included.
        layout: Needed where copies and pieces cannot be read from the tensors: stages, plain-tensor experts.

    Returns:
        A plain 0-d tensor, equal on every rank: float32, or float64 for float64 gradients.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> grad_norm(weight)
    tensor(5.)
    """
    scope = Scope(parameters, layout, norm_type)
    norm, _, has_float64 = norm_and_grads(scope)
    return _result(norm, scope, has_float64)


@eager
def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    layout: Layout | None = None,
) -> torch.Tensor:
    """Multiply the gradients by `min(1, max_norm / (norm + 1e-6))` and return their `grad_norm` before that.

    It takes the arguments of `torch.nn.utils.clip_grad_norm_`, of which `foreach` has no effect. A non-finite norm
    leaves the gradients untouched, and raises on every rank if `error_if_nonfinite` is set.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0, 4.0])
    >>> clip_grad_norm_(weight, 1.0), weight.grad
    (tensor(5.), tensor([0.6000, 0.8000]))
    """
    scope = Scope(parameters, layout, norm_type, lambda: checked_limit(max_norm, "max_norm"))
    norm, grads, has_float64 = norm_and_grads(scope)
    limit = float(max_norm)
    _require_finite(norm, norm_type, asked=error_if_nonfinite)
    for engine in scope.engines or ():
        engine.forgo_clipping()
    factor: float | torch.Tensor
    if norm.is_cpu:
        factor = clip_factor(norm.item(), limit)
        if factor == 1:
            return _result(norm, scope, has_float64)
    else:
        factor = torch.where(norm.isfinite(), (limit / (norm + EPSILON)).clamp(max=1), 1)
    if not _kernels.surely_apart(grads) and aliases.start_together(grads):
        aliases.separate(scope.params)
        grads = local_gradients(scope.params).tensors
    _kernels.scale_(grads, factor)
    return _result(norm, scope, has_float64)


@eager
def clip_grad_value_(parameters: Parameters, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp every element of the gradients to ±`clip_value`, as `torch.nn.utils.clip_grad_value_` does.

    A DTensor's gradient that is still `Partial` is summed first, so every rank of its mesh calls this.

    >>> weight = torch.zeros(2, requires_grad=True)
    >>> weight.grad = torch.tensor([3.0, -0.5])
    >>> clip_grad_value_(weight, 1.0), weight.grad
    (None, tensor([ 1.0000, -0.5000]))
    """
    scope, limit = Scope(parameters, None), checked_limit(clip_value, "clip_value")
    scope.raise_error()
    kept: set[int] = set()
    for engine in scope.engines or ():
        kept.update(map(id, engine.trained()))
        clamp_(list(engine.gradients().values()), limit * engine.own_loop_scale())
    clamp_(local_gradients([param for param in scope.params if id(param) not in kept]).tensors, limit)


@eager
def get_total_norm(
    tensors: torch.Tensor | Iterable[torch.Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    layout: Layout | None = None,
) -> torch.Tensor:
    """The norm of the tensors themselves, each counted once, as `grad_norm` takes that of parameters' gradients.

    It takes the arguments of `torch.nn.utils.get_total_norm`. With `layout`, they are gradients of its parameters.

    >>> get_total_norm([torch.tensor([3.0]), torch.tensor([4.0])])
    tensor(5.)
    """
    with owners_of([tensors] if isinstance(tensors, torch.Tensor) else listed(tensors), layout) as (params, check):
        scope = Scope(params, layout, norm_type, check)
        norm, _, has_float64 = norm_and_grads(scope)
    _require_finite(norm, norm_type, asked=error_if_nonfinite)
    return _result(norm, scope, has_float64)


def _require_finite(norm: torch.Tensor, norm_type: float, *, asked: bool) -> None:
    if asked and not norm.isfinite():
        raise RuntimeError(
            f"The total norm of order {float(norm_type)} for gradients from `parameters` is non-finite, so it cannot "
            "be clipped. The gradients are unchanged. Pass error_if_nonfinite=False to get the norm back instead."
        )


def clip_factor(norm: float, limit: float) -> float:
    return min(1.0, limit / (norm + EPSILON)) if math.isfinite(norm) else 1.0


def checked_limit(limit: object, name: str) -> float:
    if isinstance(limit, bool) or not isinstance(limit, Real | torch.Tensor):
        raise TypeError(f"{name} must be a number, not {type(limit).__name__}.")
    if not float(limit) >= 0:
        raise ValueError(f"{name} must be zero or more, not {float(limit)}. For no limit, use float('inf').")
    return float(limit)


def _result(norm: torch.Tensor, scope: Scope, has_float64: bool) -> torch.Tensor:
    device = scope.params[0].device if scope.params else norm.device
    return norm.to(torch.float64 if has_float64 else torch.float32).to(device)
