"""DistributedDataParallel, and the composable `replicate` that is built on it.

While a step drives it, DDP's own reducer is never armed. That reducer hangs on unused parameters, takes only the
weights' dtype, and keeps state that a failed attempt corrupts; truestep's reducer takes its place. A communication
hook that the user registered is still called, on DDP's buckets.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed._composable.contract import _get_registry
from torch.distributed._composable.replicate import replicate
from torch.nn.parallel import DistributedDataParallel

from truestep._comm import c10d
from truestep._compat import assign, patch, torch_names
from truestep._engines.base import Dtypes, Engine, Reduction, Usage, Wrapping


def find(module: nn.Module) -> list[Engine]:
    if isinstance(module, DistributedDataParallel):
        return [Ddp(module, module)]
    # The replicate() that is built on FSDP2 registers under the same name, and has no state here.
    state = replicate.__name__ in (_get_registry(module) or ()) and replicate.state(module)  # type: ignore[attr-defined]
    if state:
        if not state.has_initialized:
            state.lazy_init()
        return [Ddp(state._ddp, module, state)]
    return []


class Ddp(Engine):
    name = "DDP"
    overwrites_buffers = True

    def __init__(self, ddp: Any, module: nn.Module, composable_state: Any = None) -> None:
        self.ddp, self._module, self._composable_state = ddp, module, composable_state
        self._ranks = tuple(sorted(c10d.ranks_of(ddp.process_group)))
        self._shapes = [param.shape for param in ddp._module_parameters]
        self._ids = frozenset(map(id, ddp._module_parameters))
        self._unused: set[int] = set()

    @functools.cached_property
    def _unsupported(self) -> list[str]:
        ddp = self.ddp
        torch_names.DDP.require(ddp)
        for owner in (*torch_names.DDP_MARKS, *([torch_names.DDP_HOOKS] if ddp._comm_hooks else [])):
            owner.require()
        if self._composable_state is not None:
            torch_names.REPLICATE.require(self._composable_state)
        unsupported = {
            "delay_all_reduce_named_params": bool(ddp._delay_all_reduce_params),
            "mixed_precision": ddp.mixed_precision is not None,
            "an optimizer that runs in backward": any(
                hasattr(param, "_in_backward_optimizers") for param in ddp._module_parameters
            ),
            "tensor parallel inside it (use data= without DDP, or FSDP2)": any(
                hasattr(param, "_st_info") for param in ddp._module_parameters
            ),
        }
        return [what for what, found in unsupported.items() if found]

    @functools.cached_property
    def _embeddings(self) -> list[Any]:
        return [module for module in self._module.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]

    @property
    def reduces_late(self) -> bool:  # type: ignore[override]
        # A hook may keep state, as PowerSGD does, and may communicate from other threads.
        return bool(self.ddp._comm_hooks)

    def parameters(self) -> dict[int, Wrapping]:
        groups = (self.ddp.process_group,)
        managed, ignored = Wrapping(self, self._ranks, groups), Wrapping(self, self._ranks, groups, ignored=True)
        return {id(param): ignored for param in self._module.parameters()} | {
            id(param): managed for param in self.ddp._module_parameters
        }

    def reductions(self, dtypes: Dtypes, *, driven: bool) -> list[tuple[Collection[int], Reduction]]:
        reduces = self.reduces_late if driven else not self._cannot_carry(dtypes)
        return [(self._ids, Reduction(self._ranks, len(self._ranks)))] if reduces else []

    def computes_in_fp16(self) -> bool:
        # torch's fp16_compress_hook, and what fp16_compress_wrapper returns.
        return any("fp16" in getattr(hook, "__qualname__", "") for hook, _ in self.ddp._comm_hooks)

    def _cannot_carry(self, dtypes: Dtypes) -> bool:
        return dtypes.wire is not None or not self._ids.isdisjoint(dtypes.grads)

    def check(self, dtypes: Dtypes) -> None:
        if self._unsupported:
            raise ValueError(f"Step cannot drive DDP with {self._unsupported[0]}. Build DDP without it.")
        if self.reduces_late and any(module.sparse and module.weight.requires_grad for module in self._embeddings):
            raise ValueError(
                "Step cannot hand a sparse gradient to DDP's communication hook. Remove the hook, or sparse=True."
            )
        if self.reduces_late and self._cannot_carry(dtypes):
            raise ValueError(
                "DDP's communication hook is given buckets in the weights' dtype, so grad_dtype and reduce_dtype "
                "cannot hold. Remove the hook: Step(reduce_dtype=) compresses the traffic."
            )

    def set_dtypes(self, dtypes: Dtypes) -> None:
        if [param.shape for param in self.ddp._module_parameters] != self._shapes:
            raise ValueError(
                "A parameter has changed its shape inside DDP. Wrap the model again, and build a new Step."
            )

    def prepare(self) -> None:
        # Due after a backward that the user ran. Left to the next forward, it would broadcast inside the attempt.
        if self.ddp.reducer._rebuild_buckets():
            assign(self.ddp, _has_rebuilt_buckets=True)
        self.ddp.reducer._reset_state()  # A forward outside the step, with no backward, leaves it armed.

    @contextlib.contextmanager
    def attempt(self, dtypes: Dtypes) -> Iterator[None]:
        self._unused = set()
        disarmed = patch(
            self.ddp,
            require_backward_grad_sync=False,
            require_forward_param_sync=True,
            _static_graph_delay_allreduce_enqueued=True,
        )
        with disarmed, contextlib.ExitStack() as stack:
            if self._composable_state is not None:
                stack.enter_context(patch(self._composable_state, _no_sync=True))
            # Once a step, and here, so that a rank whose loss_fn skips the model is not missed by the others.
            if self.ddp.will_sync_module_buffers():
                self.ddp._sync_buffers()
            assign(self.ddp, require_forward_param_sync=False)
            yield

    @contextlib.contextmanager
    def in_own_loop(self, dtypes: Dtypes) -> Iterator[None]:
        # A static graph's first backward reduces even when the reducer is not armed.
        disarmed = patch(self.ddp, _static_graph_delay_allreduce_enqueued=True)
        with disarmed if self._cannot_carry(dtypes) else contextlib.nullcontext():
            yield

    def before_own_backward(self, dtypes: Dtypes) -> None:
        if self._cannot_carry(dtypes):
            self.ddp.reducer._reset_state()  # The forward has armed it.

    def reduce_late(self) -> None:
        if not self.reduces_late:
            return
        reducer = self.ddp.reducer
        running = []
        for bucket in reducer._get_zeros_like_grad_buckets():
            for param, view in zip(bucket.parameters(), bucket.gradients(), strict=True):
                if param.grad is None:
                    self._unused.add(id(param))
                else:
                    view.add_(param.grad)
                param.grad = None
            running.append((bucket, reducer._run_comm_hook(bucket)))
        for bucket, future in running:
            bucket.buffer().copy_(future.wait())
            for param, view in zip(bucket.parameters(), bucket.gradients(), strict=True):
                # A fused optimizer walks a channels_last weight and its gradient as if they were laid out alike.
                param.grad = view if view.stride() == param.stride() else torch.empty_like(param).copy_(view)

    def usage(self) -> Usage:
        return Usage(self._unused)

    def reset(self) -> None:
        assign(DistributedDataParallel, _active_ddp_module=None)
