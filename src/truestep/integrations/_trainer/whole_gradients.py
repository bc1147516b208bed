"""Showing an overriding `training_step` the whole window's gradients, after the last backward as stock does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist

from truestep._step.plan import StepPlan
from truestep.integrations._trainer.weights import Number, Weight

_Gradients = dict[torch.Tensor, torch.Tensor]


def can_be_shown(plan: StepPlan) -> bool:
    """Whether each gradient is on its parameter, and either FSDP2's or a plain part of a sum over all ranks."""
    local_params = plan.layout._local.local_params
    is_plain = (each.is_in_unit or not (each.spread or each.sharded or each.partial) for each in local_params)
    has_sparse = any(each.sparse for each in local_params)
    return all(is_plain) and not (has_sparse or plan.flat_units or plan.engine_holds_gradients)


class WholeGradients:
    """Keeps the sums from the Step until the last microbatch, whose code may then clip them, or do anything else.

    What the code does to an earlier microbatch's gradients is dropped, as the last does it to all, unless it `keeps`.
    """

    def __init__(self, plan: StepPlan, scale: float, *, keeps: bool) -> None:
        self._plan, self._scale, self._keeps = plan, scale, keeps
        # What the Step will multiply each gradient by: FSDP2 takes a mean over the ranks.
        self._factors = dict(zip(plan.trained.params, plan.sync("driven").factors, strict=True))
        self._sums: _Gradients = {}
        self._count: Number = 0.0
        # The Step's multiplier, which shards carry from their backward on.
        self._carried = 1.0
        # As the present microbatch's latest backward has left them.
        self._untouched: _Gradients | None = None
        # Of all ranks, from the first exchange on: the count, and how many ranks' gradients the Step will keep.
        self._totals: tuple[float, float] | None = None

    @contextlib.contextmanager
    def around_backward(self, weight: Weight, to_sum: Number) -> Iterator[None]:
        """`to_sum` turns the gradients of this backward into terms of the window's sum."""
        shown = self._take() if self._totals else {}
        yield
        if self._plan.turn.last:
            self._add(self._take(), weight, to_sum)
            self._exchange(shown, goes_on=True)
        elif not self._keeps:
            self._untouched = {param: grad.clone() for param, grad in self._gradients().items()}

    def end_microbatch(self, weight: Weight | None, to_sum: Number) -> None:
        """`weight` is None if it has no gradients."""
        if self._totals is None:
            touched, untouched, self._untouched = self._take(), self._untouched, None
            self._add(untouched or touched, weight, to_sum)
        if not self._plan.turn.last:
            return
        while self._exchange(self._take(), goes_on=False):  # Another rank may run more backwards.
            pass
        assert self._totals is not None
        (count, ranks), copied = self._totals, set(self._plan.accumulated_by_autograd)
        for param, grad in self._gradients().items():  # The Step adds up the copies, and divides by the count.
            param.grad = grad * (count / self._unit(param) / (ranks if param in copied else 1))

    def _unit(self, param: torch.Tensor) -> float:
        """What turns a gradient as the Step takes it into one that carries the loss scale alone."""
        return self._scale * self._factors[param] / self._carried

    @property
    def _counts(self) -> bool:
        """Padding does not, but its shards hold the other ranks' gradients."""
        return self._plan.turn.real or self._plan.needs_every_backward

    def _add(self, gradients: _Gradients, weight: Weight | None, to_sum: Number) -> None:
        if self._plan.needs_every_backward and weight is not None:
            self._carried = self._plan.multipliers[weight.over is not None]
        if self._plan.turn.real and weight is not None and weight.over is not None:
            self._count = self._count + weight.over
        for param, grad in gradients.items() if self._counts else ():
            term = grad * (to_sum.to(grad.device) if isinstance(to_sum, torch.Tensor) else to_sum)
            self._sums[param] = self._sums[param].add_(term) if param in self._sums else term

    def _exchange(self, shown: _Gradients, *, goes_on: bool) -> bool:
        """Add all ranks' sums to what was `shown`. A collective. Returns whether the code of any rank goes on."""
        plan = self._plan
        sums, copied, self._sums = self._sums, plan.accumulated_by_autograd, {}
        facts = [float(self._count), self._counts, goes_on, *(param in sums for param in copied)]
        if plan.layout._control.size > 1:
            dist.all_reduce(summed := torch.tensor(facts, device=plan.layout._copies.device, dtype=torch.float64))
            facts = summed.tolist()
            for param in (param for param, is_used in zip(copied, facts[3:], strict=True) if is_used):
                own = sums.get(param)
                sums[param] = torch.zeros_like(param, dtype=plan.trained.dtypes.kept(param)) if own is None else own
                sums[param] = sums[param].contiguous()
                dist.all_reduce(sums[param])
        # Plain sums have no count.
        count, _ = self._totals = self._totals or (facts[0] or 1.0, max(facts[1], 1))
        for param, grad in shown.items():
            param.grad = grad
        for param, total in sums.items():
            total.mul_(self._unit(param) / count)
            param.grad = shown[param] + total if param in shown else total
        return bool(facts[2])

    def _gradients(self) -> _Gradients:
        return {param: param.grad for param in self._plan.hidden_from_loss if param.grad is not None}

    def _take(self) -> _Gradients:
        gradients = self._gradients()
        for param in gradients:
            param.grad = None
        return gradients
