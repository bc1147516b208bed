"""Measuring the whole model's gradient outside a Step, with one read of the local gradients and one all-reduce."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from truestep import _kernels
from truestep._comm.c10d import CPU
from truestep._errors import StepError
from truestep._layout.copies import Copies
from truestep._norm.scope import Scope, world_cache
from truestep._norm.sums import LocalGradients, NormOptions, Sums, combine, local_sums, norm_in
from truestep._torch import dtensor

_TOPIC = "taking the gradient norm"
# On an accelerator, so many calls wait for the device while some copies have had only zero gradients.
_PATIENT_CALLS = 8


def local_gradients(params: Sequence[torch.Tensor], indices: tuple[int, ...] = ()) -> LocalGradients:
    """Of the parameters that have one. `indices` are those of `params`, if there is a layout."""
    plain = torch.Tensor
    found = [grad if (grad := p.grad) is None or type(grad) is plain else dtensor.local_grad(p) for p in params]
    grads = _kernels.Pinned([grad for grad in found if grad is not None])
    if len(grads) < len(found):
        indices = tuple(itertools.compress(indices, (grad is not None for grad in found)))
    return LocalGradients(indices, grads, [1.0] * len(grads))


def sums_on_host(scope: Scope, options: NormOptions, topic: str) -> tuple[Sums, list[torch.Tensor]]:
    """With the local gradients. Those that an engine keeps are counted without its loss scale."""
    kept: dict[int, tuple[torch.Tensor | None, float]] = {}
    try:
        for engine in scope.engines or ():
            factor, grads = 1 / engine.own_loop_scale(), engine.gradients()
            kept |= {key: (grads.get(key), factor) for key in map(id, engine.trained())}
    except Exception as caught:
        scope.error = scope.error or caught
    copies, indices = scope.agree(topic)
    pairs = [kept.get(id(param)) or (dtensor.local_grad(param), 1.0) for param in scope.params]
    held = [(index, grad, factor) for index, (grad, factor) in zip(indices, pairs, strict=True) if grad is not None]
    indices = tuple(index for index, _, _ in held)
    found = LocalGradients(indices, [grad for _, grad, _ in held], [factor for _, _, factor in held], indices)
    sums = Sums(copies.add_up(local_sums(copies, found, options)).cpu(), copies, options)
    if copies.in_doubt(sums.total, sums.drift, sums.unchecked):
        copies.check_gradients(found.indices, found.tensors, scope.advice())
    return sums, found.tensors


def norm_and_grads(scope: Scope) -> tuple[torch.Tensor, list[torch.Tensor], bool]:
    """The norm as a float64 scalar, the local gradients, and whether any rank's are float64."""
    p = scope.norm_type
    options = NormOptions(norm_type=p, by_weight=False)
    if scope.engines is not None:
        sums, grads = sums_on_host(scope, options, _TOPIC)
        # Autograd may give two parameters one gradient, which a clip must multiply once.
        distinct = {g.data_ptr() if g.layout == torch.strided else id(g): g for g in sorted(grads, key=torch.numel)}
        return torch.tensor(sums.norm, dtype=torch.float64, device=CPU), list(distinct.values()), False
    if scope.is_alone():
        scope.raise_error()
        grads = local_gradients(scope.params).tensors
        device = CPU if not grads or grads[0].device.type == "mps" else grads[0].device
        norm = _kernels.squares(grads, device).sum().sqrt() if p == 2 else combine(_kernels.norms(grads, p, device), p)
        return norm, grads, _kernels.any_wide(grads)
    if scope.layout is None:
        call = _reduce_without_layout(scope, options)
    else:
        call = _AllReduce(scope.layout._copies, scope.params, scope.indices, options, flag=scope.error is not None)
    call.check(scope)
    return norm_in(call.vector[2:], call.copies, options), call.gradients.tensors, call.copies.global_layout.has_float64


def _reduce_without_layout(scope: Scope, options: NormOptions) -> _AllReduce:
    """Use the layout that was inferred for these parameters before, if every rank finds the same one."""
    _, cache = world_cache()
    # Whether they do rides in the norm's own collective, unless reading that would mean waiting for a device.
    if cache.latest is not None and not cache.on_accelerator:
        if (found := cache.find(scope)) is None:
            _AllReduce(cache.latest.copies, [], (), options, flag=0)
        elif (call := _AllReduce(found.copies, scope.params, found.indices, options, found.serial)).flags_agree():
            return call
    copies, indices = scope.agree(_TOPIC)
    return _AllReduce(copies, scope.params, indices, options, flag=0)


class _AllReduce:
    """Of a flag, its square and `local_sums`. With a layout the flag marks an error; without, the inferred layout."""

    def __init__(
        self, copies: Copies, params: list[torch.Tensor], indices: tuple[int, ...], options: NormOptions, flag: int
    ) -> None:
        self.copies, self.gradients = copies, local_gradients(params, indices)
        sums = local_sums(copies, self.gradients, options)
        self.vector = copies.add_up(torch.cat([sums.new_full((1,), flag), sums.new_full((1,), flag * flag), sums]))

    def flags_agree(self) -> bool:
        flags, squares = self.vector[:2].tolist()
        return bool(flags * flags == squares * self.copies.control.size)

    def check(self, scope: Scope) -> None:
        """Act on what the sums say of errors and of the copies."""
        copies, watched = self.copies, self.vector[:5]
        copies.calls += 1
        if watched.is_cpu or (copies.calls <= _PATIENT_CALLS and not copies.all_checked):
            failed, _, total, drift, unchecked = watched.tolist()
            if failed and scope.layout is not None:
                raise copies.control.share(scope.error)
        else:
            # The device is not waited for: the last call's sums are read in place of this call's.
            failed, _, total, drift, unchecked = copies.exchange_last(watched)
            if failed and scope.error is None:
                raise StepError("The previous call of the norm failed on one of the ranks, so its result was wrong.")
            if failed:
                total = math.nan
        if copies.in_doubt(total, drift, unchecked):
            copies.check_gradients(self.gradients.indices, self.gradients.tensors, scope.advice())
        scope.raise_error()
