"""One FSDP1 unit: keeping its gradients, and sending them, in the dtypes that were asked for.

FSDP1 brings every reduced gradient back to its weight's dtype, unless a communication hook of its own low-precision
kind is set. So where other dtypes are asked for, such a hook takes the sum over the shards. The sum over the replicas
is then left to truestep's reducer.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.algorithms._comm_hooks import LOW_PRECISION_HOOKS
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE, HandleTrainingState

from truestep._comm import turns, wire
from truestep._compat import patch, torch_names, wrap
from truestep._engines.base import Dtypes, Piece, Reduction, Wrapping
from truestep._engines.fsdp1 import wide_views


class Plan(NamedTuple):
    group: Any
    kept: torch.dtype
    sent: torch.dtype
    # What autograd is to add up in, where the dtype that the unit computes in is too narrow.
    wider: torch.dtype | None


class Unit:
    """The parameters that FSDP1 keeps in one flat tensor."""

    # They tell the attempt under way what the unit is about to do: with its other shards, and with its copies.
    note: turns.Note
    note_to_replicas: turns.Note

    def __init__(self, state: Any, path: str, wrapping: Wrapping) -> None:
        self.name = turns.unit_name(path.replace(f"{FSDP_WRAPPED_MODULE}.", ""), state.module)
        self.state, self.handle, self.wrapping = state, state._handle, wrapping
        self.flat = self.handle.flat_param
        self.params: list[torch.Tensor] = list(self.flat._params) if self.handle._use_orig_params else [self.flat]
        self.positions = {id(param): index for index, param in enumerate(self.params)}
        self._lazy_names_checked = False
        # The dtypes last asked about, and what they ask of this unit.
        self._asked: tuple[Dtypes, torch.dtype | None] | None = None

    def require_lazy_names(self) -> None:
        if not self._lazy_names_checked:
            torch_names.FSDP1_BUFFERS.require_lazy(self.flat)
            self._lazy_names_checked = True

    def gather(self, unshard: Callable[[], None]) -> None:
        self.note(f"the weights of {self.name}")
        unshard()

    def let_go(self, reshard: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """After its backward, a unit is resharded and then reduced."""
        if self.handle._training_state == HandleTrainingState.BACKWARD_POST and self.flat.grad is not None:
            for note in (self.note, self.note_to_replicas):
                note(f"the gradients of {self.name}")
        reshard(*args, **kwargs)

    def plan(self, dtypes: Dtypes) -> Plan | None:
        """None where FSDP1's own dtypes serve. Those are read each time, as its first forward may change them."""
        if dtypes.are_default:
            return None
        if self._asked is None or self._asked[0] is not dtypes:
            torch_names.FSDP1_STATE_DTYPES.require(self.state)
            torch_names.FSDP1_HANDLE_DTYPES.require(self.handle)
            self._asked = dtypes, dtypes.of_unit([p for p in self.params if p.requires_grad], self.state.module)
        # Between a forward and its backward, the flat tensor may be the gathered one, in the dtype to compute in.
        asked, own = self._asked[1], getattr(self.flat, "_local_shard", self.flat).dtype
        kept, computed = asked or own, self.handle._fwd_bwd_param_dtype
        if dtypes.wire is None and (asked is None or {own, computed, self.handle._reduce_dtype} == {asked}):
            return None
        sent = dtypes.wire or torch.promote_types(kept, self.state.mixed_precision.reduce_dtype or kept)
        wider = asked and torch.promote_types(asked, computed)
        return Plan(self.state.process_group, kept, sent, None if wider == computed else wider)

    def set_dtypes(self, dtypes: Dtypes) -> None:
        """This lasts, as another Step may rely on it. Without a plan, FSDP1 casts a wider gradient as it does any."""
        if (plan := self.plan(dtypes)) is None:
            return
        if plan.wider:
            wide_views.widen(self.handle, plan.wider)
        if self.handle._use_orig_params:
            self.flat.grad_dtype = None
        elif plan.wider and self.handle._uses_param_mixed_precision:
            # Until it is set, it follows the tensor's dtype, which during a forward is the one to compute in.
            self.flat.grad_dtype = self.flat.grad_dtype

    def piece(self, param: torch.Tensor) -> Piece:
        index = self.positions[id(param)]
        return Piece(self.flat._shapes[index], self.flat._shard_param_infos[index].intra_param_start_idx or 0, param)

    def holds_unreduced(self) -> bool:
        grad = self.flat.grad
        return bool(self.handle.uses_sharded_strategy and grad is not None and grad.shape != self.flat._sharded_size)

    def has_users_hook(self) -> bool:
        return self.state._comm_hook not in (None, _reduce)

    def reduction(self, dtypes: Dtypes) -> Reduction:
        ranks = self.wrapping.ranks if self.plan(dtypes) is None else tuple(sorted(self.wrapping.shards))
        return Reduction(ranks, len(ranks) or 1)

    @contextlib.contextmanager
    def keeping(self, dtypes: Dtypes) -> Iterator[None]:
        if (plan := self.plan(dtypes)) is None:
            yield
            return
        wrappers = {"prepare_gradient_for_backward": functools.partial(self._prepare, plan)}
        if self.handle._use_orig_params:
            views = functools.partial(self._use_grad_views, plan)
            wrappers |= {"_use_sharded_grad_views": views, "_use_unsharded_grad_views": views}
        self.set_dtypes(dtypes)
        hooks: list[Any] = LOW_PRECISION_HOOKS
        if _reduce not in hooks:
            hooks.append(_reduce)
        with patch(self.state, _comm_hook=_reduce, _comm_hook_state=plan), wrap(self.handle, **wrappers):
            yield

    def _prepare(self, plan: Plan, prepare: Callable[[], None]) -> None:
        prepare()
        self._cast_held_back(plan)

    def _cast_held_back(self, plan: Plan) -> None:
        """Under no_sync() the next gradient is added to the first, which has the dtype that it arrived in."""
        if self.flat.grad is not None and self.flat.grad.dtype != plan.kept:
            self.flat.grad.data = self.flat.grad.to(plan.kept)

    def _use_grad_views(self, plan: Plan, use_views: Callable[[], None]) -> None:
        """FSDP1 first assigns a gradient in the weight's dtype, and then swaps its data."""
        self._cast_held_back(plan)
        fixed = [(param, param.grad_dtype) for param in self.params if param.grad_dtype not in (None, param.dtype)]
        for param, _ in fixed:
            param.grad_dtype = None
        try:
            use_views()
        finally:
            for param, dtype in fixed:
                if not param.requires_grad:
                    param.grad = None
                param.grad_dtype = dtype


def _reduce(plan: Plan, grad: torch.Tensor, shard: torch.Tensor | None = None) -> None:
    """Leave in `shard` this rank's part of the mean of `grad`. Without sharding, `grad` itself is kept."""
    group, kept, sent, _ = plan
    if shard is None:
        grad.data = grad.to(kept)
        return
    total = torch.empty_like(shard, dtype=kept if wire.is_narrower(sent, kept) else sent)
    shard.data = wire.reduce_scatter(grad, sent, total, group).div_(group.size()).to(kept)
