"""ZeRO 1 and 2: whole weights that are views of one flat tensor for each parameter group."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from truestep._comm import c10d
from truestep._compat import patch
from truestep._engines.base import Dtypes
from truestep._engines.deepspeed.masters import FlatMaster, slot_in
from truestep._engines.deepspeed.partitions import Partitioned
from truestep._engines.deepspeed.zero0 import nothing
from truestep._torch import aliases


def _flat(params: Sequence[torch.Tensor], whole: torch.Tensor, master: torch.Tensor, rank: int) -> FlatMaster:
    slots = []
    for param in params:
        if param.numel() and param.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
            raise ValueError(
                "A parameter is no longer part of DeepSpeed's flat weights, so its optimizer would not move it. Move "
                "and cast the model before deepspeed.initialize(), and reload offloaded states before building a Step."
            )
        position = int(param.storage_offset() - whole.storage_offset())
        slots.append(slot_in(param, position, param.numel(), rank * master.numel(), master.numel()))
    return FlatMaster(master, slots)


class Zero12(Partitioned):
    """DeepSpeed sends gradients in the order in which backward yields them, and takes that to be every rank's.

    Ranks that use different parameters would add up unrelated ones, or hang. So it is given them in one agreed order,
    with zeros for those that a backward left out.
    """

    communicates_in_backward = True

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        position = {id(param): index for index, param in enumerate(engine.parameters())}
        members = [(param, index) for index, group in enumerate(self._wrapper.bit16_groups) for param in group]
        # Each parameter with the index of its group, in the order in which they are sent.
        self._order = sorted(members, key=lambda member: -position.get(id(member[0]), 0))
        self._attempts = 0
        self._arrivals: dict[int, int] = {}
        # Of the present backward: what is still to be sent, the next one last; and what of that has its gradient.
        self._due: list[tuple[torch.Tensor, int]] = []
        self._waiting: set[int] = set()
        self._unsent: set[int] = set()
        self._send: Callable[[torch.Tensor, int], None] = nothing

    def _read_flats(self) -> list[FlatMaster]:
        wrapper = self._wrapper
        groups = zip(
            wrapper.bit16_groups, wrapper.bit16_groups_flat, wrapper.single_partition_of_fp32_groups, strict=True
        )
        return [_flat(*group, dist.get_rank(self._group)) for group in groups]

    def _parts(self, index: int) -> Sequence[torch.Tensor] | None:
        parts: Sequence[torch.Tensor] | None = self._wrapper.averaged_gradients.get(index)
        return parts

    def prepare(self) -> None:
        # A gradient that comes before its turn takes memory, so the order follows the backward's, ever more rarely.
        self._attempts += 1
        if self._attempts > 1 and self._attempts.bit_count() == 1:
            turns = [self._arrivals.get(id(param), len(self._order)) for param, _ in self._order]
            agreed = torch.tensor(turns, device=c10d.carrier(self._group, self._engine.device))
            dist.all_reduce(agreed, dist.ReduceOp.MAX, self._group)
            self._order = [self._order[index] for index in agreed.argsort(stable=True).tolist()]

    @contextlib.contextmanager
    def attempt(self, dtypes: Dtypes) -> Iterator[None]:
        self._send = self._wrapper.process_gradients
        with super().attempt(dtypes), patch(self._wrapper, process_gradients=self._arrive):
            yield

    def _start_backward(self, *, last: bool) -> None:
        super()._start_backward(last=last)
        sends = self._in_backward and (last or self._wrapper.partition_gradients)
        self._due = [member for member in reversed(self._order) if member[0].requires_grad] if sends else []
        self._unsent, self._waiting = {id(param) for param, _ in self._due}, set()
        if sends:
            self._arrivals = {}

    def _arrive(self, param: torch.Tensor, group: int) -> None:
        if param.grad is None:
            return
        self._reached.add(id(param))
        if id(param) not in self._unsent:
            self._send(param, group)
            return
        self._arrivals.setdefault(id(param), len(self._arrivals))
        self._waiting.add(id(param))
        while self._due and id(self._due[-1][0]) in self._waiting:
            self._send_next()

    def _send_next(self) -> None:
        param, group = self._due.pop()
        self._unsent.remove(id(param))
        if param.grad is None:
            param.grad = torch.zeros_like(param)
        self._send(param, group)

    def _end_backward(self) -> None:
        if not self._last and not self._wrapper.partition_gradients:
            aliases.separate([param for param, _ in self._order])
        # At ZeRO 1 DeepSpeed may have no hooks, so that nothing has arrived.
        self._reached.update(id(param) for param, _ in self._due if param.grad is not None)
        while self._due:
            self._send_next()
        super()._end_backward()

    def _step_and_publish(self) -> None:
        with patch(self._wrapper, check_grad_overflow=False, compute_grad_norm=False):
            self._step_wrapper()

    def clear_gradients(self) -> None:
        super().clear_gradients()
        wrapper = self._wrapper
        wrapper.zero_grad()
        for index in range(len(self._partitions)):
            wrapper.averaged_gradients[index] = wrapper.all_grad_tensors[index] = None

    def reset(self) -> None:
        super().reset()
        wrapper = self._wrapper
        for bucket in wrapper.ipg_buckets.values():
            bucket.clear()
        wrapper._release_ipg_buffers()
        wrapper.extra_large_param_to_reduce.clear()
        for params in wrapper.previous_reduced_grads.values():
            params.clear()
        wrapper.params_already_reduced[:] = [False] * len(wrapper.params_already_reduced)


class Zero1InBf16(Partitioned):
    """ZeRO 1 with bf16 weights and fp32 accumulation, for which DeepSpeed has another optimizer."""

    def _read_flats(self) -> list[FlatMaster]:
        wrapper = self._wrapper
        groups = zip(wrapper.bf16_groups, wrapper.bf16_groups_flat, wrapper.fp32_groups_flat_partition, strict=True)
        return [_flat(*group, dist.get_rank(self._group)) for group in groups]

    def _parts(self, index: int) -> Sequence[torch.Tensor] | None:
        return [self._wrapper.fp32_groups_gradient_flat_partition[index]]

    def hand_over(self, reached: Collection[int]) -> dict[int, torch.Tensor]:
        # The partition is in fp32 already, and clearing it would zero what is being handed over.
        self._idle = [(master, slot) for key, (master, slot) in self._slots.items() if key not in reached]
        for index, flat in enumerate(self._partitions):
            flat.master.grad = self._wrapper.fp32_groups_gradient_flat_partition[index]
        return {key: grad for key, grad in self.gradients().items() if key in reached}

    def _end_backward(self) -> None:
        super()._end_backward()
        wrapper = self._wrapper
        for params, flags in zip(wrapper.bf16_groups, wrapper.fp32_groups_has_gradients, strict=True):
            self._reached.update(id(param) for param, flag in zip(params, flags, strict=True) if flag)
        # DeepSpeed does this in a hook on the engine's output, which a loss_fn that calls the module itself avoids.
        wrapper.clear_lp_grads(set_to_none=True)

    def _step_and_publish(self) -> None:
        self._inner.step()
        self._wrapper._lazy_init_hp_params_optimizer_state()
        self._wrapper.update_lp_params()

    def clear_gradients(self) -> None:
        super().clear_gradients()
        self._wrapper.zero_grad()
