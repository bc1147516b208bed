"""One FSDP2 unit: making all ranks reduce the same parameters, in the dtypes that were asked for."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, TrainingState

from truestep._comm import c10d, turns, wire
from truestep._compat import assign, patch, torch_names
from truestep._engines.base import Dtypes, Reduction
from truestep._torch import dtensor


class _NarrowReduceScatter(DefaultReduceScatter):
    def __init__(self, dtype: torch.dtype, divisor: float) -> None:
        super().__init__()
        self._dtype, self._divisor = dtype, divisor

    def __call__(  # type: ignore[override]
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        wire.reduce_scatter(input_tensor, self._dtype, output_tensor, group).div_(self._divisor)


class Unit:
    """The parameters that FSDP gathers and reduces together."""

    # Tells the attempt under way what the unit is about to do.
    note: turns.Note

    def __init__(self, group: Any, path: str) -> None:
        self.group, self.name = group, turns.unit_name(path, group.modules[0])
        self.ranks = tuple(sorted(group.mesh_info.mesh.mesh.flatten().tolist()))
        self.ids = frozenset(id(param.sharded_param) for param in group.fsdp_params)
        self.owes_reduction = self.widens = False
        self.used: set[int] = set()
        self.filled: set[int] = set()
        self._lazy_names_checked = self._dtype_names_checked = False
        # The dtypes last asked about, and what they ask of this unit.
        self._asked: tuple[Dtypes, torch.dtype | None] | None = None

    def check_names(self, dtypes: Dtypes) -> None:
        if not (self._dtype_names_checked or dtypes.are_default):
            torch_names.FSDP2_GROUP_DTYPES.require(self.group)
            self._dtype_names_checked = True
        # In the user's own loop, a gradient for a weight that was gathered shows that the unit has run.
        if not self._lazy_names_checked and any(
            param.all_gather_outputs and param.sharded_param.grad is not None for param in self.group.fsdp_params
        ):
            self.require_lazy_names()

    def require_lazy_names(self) -> None:
        """After a forward. Until then a missing name is taken for one that FSDP has yet to set."""
        if not self._lazy_names_checked:
            torch_names.FSDP2_PARAM.require_lazy(*self.group.fsdp_params)
            torch_names.FSDP2_COMM_CONTEXT.require_lazy(self.group.comm_ctx)
            if self._dtype_names_checked:
                torch_names.FSDP2_GROUP_DTYPES.require_lazy(self.group)
            self._lazy_names_checked = True

    def process_groups(self) -> list[Any]:
        infos = filter(None, (self.group.mesh_info, self.group.post_forward_mesh_info))
        return [group for info in infos for group in info.mesh.get_all_groups()]

    def gather(self, unshard: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self.group.is_unsharded and self.group._all_gather_result is None:
            self.note(f"the weights of {self.name}")
        unshard(*args, **kwargs)

    def trainable(self) -> list[Any]:
        return [param for param in self.group.fsdp_params if param.sharded_param.requires_grad]

    def grad_dtype(self, dtypes: Dtypes) -> torch.dtype | None:
        """The dtype asked for in place of the one that FSDP would use, if any."""
        if not dtypes.grads and dtypes.asked is None:
            return None
        if self._asked is None or self._asked[0] is not dtypes:
            params = [param.sharded_param for param in self.trainable()]
            self._asked = dtypes, dtypes.of_unit(params, self.group.modules[0])
        return self._asked[1]

    def narrows(self, dtypes: Dtypes) -> bool:
        """Whether the wire is narrower than the gradients, which FSDP would then also sum in."""
        trainable = [] if dtypes.wire is None else self.trainable()
        return bool(trainable) and wire.is_narrower(
            dtypes.wire, self.grad_dtype(dtypes) or trainable[0].sharded_param.dtype
        )

    @functools.cached_property
    def without_replicas(self) -> Any:
        info = self.group.mesh_info
        return None if info.shard_mesh_dim is None else FSDPMeshInfo(info.mesh, shard_mesh_dim=info.shard_mesh_dim)

    def reduction(self, dtypes: Dtypes, driven: bool) -> Reduction:
        ranks = self.ranks
        if self.narrows(dtypes):
            ranks = tuple(sorted(c10d.ranks_of(self.without_replicas.shard_process_group)))
        factor = None if driven else self.group.gradient_divide_factor
        return Reduction(ranks, factor or len(ranks), chosen=factor is not None)

    @contextlib.contextmanager
    def keeping(self, dtypes: Dtypes, around: Callable[[Callable[[], None]], None]) -> Iterator[None]:
        """Keep to the dtypes, and run each of FSDP's reductions through `around`."""
        group, dtype = self.group, self.grad_dtype(dtypes)
        post_backward, wait_for_unshard = group.post_backward, group.wait_for_unshard
        settings = self._reduce_settings(dtypes, dtype)

        def reduce() -> None:
            if dtype is not None and not group.reduce_grads:
                self.accumulate_unsharded()
            with patch(group, **settings):
                post_backward()

        def wait_and_set_dtype() -> None:
            wait_for_unshard()
            self._set_unsharded_grad_dtype(dtype)

        overrides: dict[str, Any] = {"post_backward": lambda *_: around(reduce)}
        if dtype is not None:
            overrides["wait_for_unshard"] = wait_and_set_dtype
            self._set_unsharded_grad_dtype(dtype)
        try:
            with patch(group, **overrides):
                yield
        finally:
            if dtype is not None:
                self.clear_gradients()
                self._set_unsharded_grad_dtype(None)

    def _reduce_settings(self, dtypes: Dtypes, dtype: torch.dtype | None) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        if dtype is not None:
            policy = self.group.mp_policy.reduce_dtype
            settings = {"_orig_dtype": dtype, "_reduce_dtype": torch.promote_types(dtype, policy or dtype)}
        if self.narrows(dtypes):
            assert dtypes.wire is not None
            factor, shards = self.group.gradient_divide_factor, self.without_replicas.shard_mesh_size
            # FSDP's all-reduce over replicas cannot be replaced, so truestep's reducer does that part.
            return settings | {
                "_reduce_dtype": torch.float32,
                "_reduce_scatter_comm": _NarrowReduceScatter(dtypes.wire, factor or shards),
                # With one shard FSDP only copies, and divides as it does so.
                "gradient_divide_factor": factor if shards == 1 else None,
                "force_sum_reduction_for_comms": False,
                "mesh_info": self.without_replicas,
            }
        return settings if dtypes.wire is None else settings | {"_reduce_dtype": dtypes.wire}

    def _set_unsharded_grad_dtype(self, dtype: torch.dtype | None) -> None:
        for param in self.trainable():
            unsharded = getattr(param, "_unsharded_param", None)
            if unsharded is not None and unsharded.grad_dtype != (dtype or unsharded.dtype):
                unsharded.grad_dtype = dtype or unsharded.dtype

    def gathered(self) -> list[torch.Tensor]:
        weights = [param._unsharded_param for param in self.group.fsdp_params] if self.group.is_unsharded else []
        return [weight for weight in weights if not weight.is_inference()]

    def has_run(self) -> bool:
        """Whether the backward now running has reached this unit."""
        return bool(self.group._training_state != TrainingState.IDLE)

    def holds_unreduced(self) -> bool:
        return self.group._partial_reduce_output is not None or any(
            param.unsharded_accumulated_grad is not None
            or (hasattr(param, "_unsharded_param") and param._unsharded_param.grad is not None)
            for param in self.group.fsdp_params
        )

    def reduce_alike(self, reduce: Callable[[], None]) -> None:
        """Reduce every trainable parameter. FSDP leaves out those without a gradient, which may differ by rank."""
        group = self.group
        self.owes_reduction |= self.has_run()
        if self.owes_reduction and group.reduce_grads:
            self._fill_missing_gradients()
            self.owes_reduction = False
        elif not group.reduce_grads:
            self.accumulate_unsharded()
        reduce()
        partial = group._partial_reduce_output
        if partial is not None and wire.is_narrower(partial.dtype, dtype := self._kept_dtype()):
            # HSDP would add up the microbatches in the wire's dtype.
            with group.device_handle.stream(group.comm_ctx.reduce_scatter_stream):
                assign(group, _partial_reduce_output=partial.to(dtype))

    def accumulate_unsharded(self) -> None:
        # Left to itself, FSDP would add up a pipeline's microbatches in the dtype that it computes in.
        for param in self.trainable():
            unsharded = getattr(param, "_unsharded_param", None)
            if unsharded is None or unsharded.grad is None:
                continue
            if param.unsharded_accumulated_grad is not None:
                param.accumulate_unsharded_grad_if_needed()
            else:
                dtype = torch.promote_types(self._kept_dtype(), param.reduce_dtype or unsharded.grad.dtype)
                assign(param, unsharded_accumulated_grad=unsharded.grad.to(dtype))
                unsharded.grad = None

    def _kept_dtype(self) -> torch.dtype:
        sharded = self.trainable()[0].sharded_param
        dtype: torch.dtype = sharded.grad_dtype or wire.at_least_fp32(sharded.dtype)
        return wire.at_least_fp32(dtype) if self.widens else dtype

    def _fill_missing_gradients(self) -> None:
        missing, dtype = [], None
        for param in self.trainable():
            if (unsharded := getattr(param, "_unsharded_param", None)) is None:
                continue
            if (accumulated := param.unsharded_accumulated_grad) is not None:
                # Without a reduction after each backward, FSDP keeps the others' gradients in the reduce dtype.
                dtype = dtype or accumulated.dtype
            elif unsharded.grad is None:
                missing.append(param)
                continue
            self.used.add(id(param.sharded_param))
        for param in missing:
            self.filled.add(id(param.sharded_param))
            unsharded = param._unsharded_param
            dtype = dtype or unsharded.grad_dtype
            values = torch.zeros_like(dtensor.local(unsharded), dtype=dtype)
            assign(param, unsharded_accumulated_grad=dtensor.like(unsharded, values))

    def clear_gradients(self) -> None:
        assign(self.group, _partial_reduce_output=None)
        for param in self.group.fsdp_params:
            if param.unsharded_accumulated_grad is not None:
                assign(param, unsharded_accumulated_grad=None)
            if (unsharded := getattr(param, "_unsharded_param", None)) is not None:
                unsharded.grad = None

    def reshard(self) -> None:
        if not self.group.is_sharded:
            self.group._to_sharded()
