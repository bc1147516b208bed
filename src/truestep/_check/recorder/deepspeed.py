"""Where the model's parameters lie in the flat fp32 buffers that DeepSpeed gives to the optimizer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from .errors import refuse, require
from .part import Part

# A parameter with this rank's part of its master copy, if it has one. The caller names the parts.
Masters = Iterator[tuple[torch.Tensor, Part | None]]


def is_wrapper(kind: type) -> bool:
    return any(base.__name__ == "DeepSpeedOptimizer" for base in kind.__mro__)


def wraps(wrapper: Any, optimizer: object) -> bool:
    # Stage 3 may have a second optimizer, for the part that is not offloaded.
    return any(value is optimizer for value in vars(wrapper).values())


def clip(wrapper: Any) -> tuple[float, float | None, float | None]:
    """The factor, the limit and the norm of the clip in the step that is under way."""
    if not wrapper.clip_grad or wrapper._global_grad_norm is None:
        return 1.0, None, None
    # The one that does not flatten its masters keeps the norm with the loss scale in it.
    scale = wrapper.loss_scale_config.cur_scale if "fp32_groups" in vars(wrapper) else 1
    norm = float(wrapper._global_grad_norm) / scale
    return min(wrapper.clip_grad / (norm + 1e-6), 1.0), wrapper.clip_grad, norm


def masters(wrapper: Any, optimizer: object) -> Masters:
    """Nothing for the wrapper of another optimizer."""
    own = vars(wrapper)
    if not wraps(wrapper, optimizer):
        return
    if "fp32_groups_flat_partition" not in own:  # All but that of bf16 rehearse a step, which is known by this name.
        require(wrapper, "initialize_optimizer_states", "deepspeed")
    if "fp32_partitioned_groups_flat" in own:
        yield from _stage_3(wrapper)
    elif "single_partition_of_fp32_groups" in own:
        yield from _fragments(wrapper, wrapper.bit16_groups, wrapper.single_partition_of_fp32_groups)
    elif "fp32_groups_flat_partition" in own:
        yield from _fragments(wrapper, wrapper.bf16_groups, wrapper.fp32_groups_flat_partition)
    elif "fp32_groups_flat" in own:
        yield from _whole_and_flat(wrapper)
    elif "fp32_groups" in own:
        for params, copies in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
            for param, master in zip(params, copies, strict=True):
                yield param, Part([], tuple(param.shape), master, param.dtype)
    else:
        refuse(wrapper, "single_partition_of_fp32_groups, fp32_partitioned_groups_flat or the like", "deepspeed")


def _ranks(group: Any) -> tuple[int, ...]:
    return tuple(sorted(dist.get_process_group_ranks(group or dist.group.WORLD)))


def _fragments(wrapper: Any, groups: list[list[Any]], buffers: list[torch.Tensor]) -> Masters:
    for params, buffer, group in zip(groups, buffers, wrapper.real_dp_process_group, strict=True):
        ranks = _ranks(group)
        for param in params:
            if (mapping := param._hp_mapping) is None:
                yield param, None
                continue
            there, place = mapping.hp_fragment_address, mapping.lp_fragment_address.start
            window = slice(there.start, there.start + there.numel)
            yield param, Part([], tuple(param.shape), buffer, param.dtype, ranks, window, place)


def _whole_and_flat(wrapper: Any) -> Masters:
    for params, buffer in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):
        start = 0
        for param in params:
            yield param, Part([], tuple(param.shape), buffer, param.dtype, window=slice(start, start + param.numel()))
            start += param.numel()


def _stage_3(wrapper: Any) -> Masters:
    for params, buffer in zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True):
        start = 0
        for param in params:
            require(param, "ds_tensor", "deepspeed")  # The mark by which a frozen one is known to be partitioned.
            yield param, partition(param, buffer, start)
            start += param.partition_numel()


def partition(param: Any, holder: torch.Tensor, start: int) -> Part:
    """This rank's equal share of a stage 3 parameter, which lies at `start` in `holder`, less its padding."""
    size, group = param.partition_numel(), param.ds_process_group
    place = dist.get_rank(group) * size
    window = slice(start, start + max(min(size, param.ds_numel - place), 0))
    return Part([], tuple(param.ds_shape), holder, param.dtype, _ranks(group), window, place)
