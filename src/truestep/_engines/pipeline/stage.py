"""A stage for torch's pipeline schedules whose microbatches may each have a shape of their own.

torch's `PipelineStage` fixes one shape when it is built, and finds it by running the model an extra time.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from truestep._comm import c10d, turns
from truestep._engines.base import Engine
from truestep._engines.pipeline import split_backward
from truestep._torch import dtensor
from truestep._torch.autocast import without_autocast

_REMEMBERED_SHAPES = 4096

# Given the stage's module, and the microbatch's index. It yields a function to call with the output.
AroundForward: TypeAlias = (
    "Callable[[nn.Module | None, int], contextlib.AbstractContextManager[Callable[[object], None]]]"
)


@dataclass
class Job:
    """What the stages of one rank need for one attempt."""

    # For each microbatch, the first stage's arguments, and a text that differs if their shapes do.
    inputs: Sequence[tuple[tuple[Any, ...], dict[str, Any]]]
    signatures: Sequence[str | None]
    # Given a microbatch's index, makes every stage's keywords. Masks are large, so none is made before its forward.
    keywords: Callable[[int], Mapping[str, Any]]
    # Given the last stage's output and the microbatch's index, returns what to call backward on.
    loss: Callable[[Any, int], torch.Tensor | None]
    around_forward: AroundForward
    around_backward: Callable[[], contextlib.AbstractContextManager[None]]
    engines: Sequence[Engine]
    training: bool
    # Where stages leave each other the shapes of what they send, and what raises once that is in vain.
    store: dist.Store | None
    check: Callable[[], None]


class Stage:
    """Has the attributes and methods that the schedules use on torch's stages."""

    job: Job

    def __init__(self, module: nn.Module, index: int, count: int, group: dist.ProcessGroup) -> None:
        self.submod, self.stage_index, self.num_stages, self.group = module, index, count, group
        self.group_rank, self.group_size = group.rank(), group.size()
        self.is_first, self.is_last = index == 0, index == count - 1
        self.stage_index_to_group_rank = {stage: stage % self.group_size for stage in range(count)}
        self.forget_shapes()
        self.clear()

    def forget_shapes(self) -> None:
        # By signature. The two ends of a connection add and drop the same entries in the same order.
        self._sent_shapes: dict[str, str] = {}
        self._received_shapes: dict[str, str] = {}

    def clear(self) -> None:
        self._inputs: dict[int, list[torch.Tensor | None]] = {}
        self._outputs: dict[int, list[torch.Tensor | None]] = {}
        self._output_grads: dict[int, list[torch.Tensor | None]] = {}
        self._second_halves: dict[int, Callable[[], None]] = {}
        vars(self).pop("job", None)

    def get_fwd_recv_ops(self, index: int) -> list[dist.P2POp]:
        if self.is_first:
            return []
        self._inputs[index] = [spec and _buffer(*spec) for spec in json.loads(self._receive_shapes(index))]
        return self._ops(dist.irecv, self._inputs[index], -1)

    def set_local_fwd_input(self, output: Any, index: int) -> None:
        tensors = _tensors(output, self.stage_index - 1)
        self._inputs[index] = [t if t is None else t.detach().requires_grad_(t.requires_grad) for t in tensors]

    def forward_one_chunk(self, index: int, *_: object, **__: object) -> Any:
        job = self.job
        args, kwargs = job.inputs[index] if self.is_first else (self._inputs[index], {})
        with job.around_forward(self.submod, index) as note:
            note(output := self.submod(*args, **_joined(kwargs, job.keywords(index))))
        # Next comes a wait for another stage, whose ranks wait in turn for all of this one's.
        turns.meet("the end of a stage's forward")
        if not job.training:
            self._inputs.pop(index, None)
        if self.is_last:
            self._outputs[index] = [job.loss(output, index)]
            return None
        self._outputs[index] = _tensors(output, self.stage_index)
        if self.stage_index_to_group_rank[self.stage_index + 1] != self.group_rank:
            self._send_shapes(index)
        elif not job.training:
            del self._outputs[index]
        return output

    def get_fwd_send_ops(self, index: int) -> list[dist.P2POp]:
        if self.is_last:
            return []
        return self._ops(dist.isend, self._outputs[index] if self.job.training else self._outputs.pop(index), +1)

    def get_bwd_recv_ops(self, index: int) -> list[dist.P2POp]:
        if self.is_last or not self.job.training:
            return []
        outputs = _differentiable(self._outputs[index])
        grads: list[torch.Tensor | None] = [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in outputs]
        if len(outputs) > 1:
            grads.append(torch.empty(len(outputs), dtype=torch.uint8, device=outputs[0].device))
        self._output_grads[index] = grads
        return self._ops(dist.irecv, grads, +1)

    def set_local_bwd_input(self, grads: list[torch.Tensor | None], index: int) -> None:
        self._output_grads[index] = grads

    @without_autocast()
    def backward_one_chunk(self, index: int, *, full_backward: bool = True, **_: object) -> None:
        if not self.job.training:
            return
        outputs = _differentiable(self._outputs.pop(index))
        grads = [None] * len(outputs) if self.is_last else self._output_grads.pop(index)
        if len(outputs) > 1 and (used := grads.pop()) is not None:
            kept = used.nonzero().flatten().tolist() or [0]
            outputs, grads = [outputs[i] for i in kept], [grads[i] for i in kept]
        with self.job.around_backward():
            if outputs and full_backward:
                torch.autograd.backward(outputs, grads)
            elif outputs:
                inputs = _differentiable(self._inputs.get(index, []))
                self._second_halves[index] = split_backward.to_inputs(outputs, grads, inputs)
        turns.meet("the end of a stage's backward")

    @without_autocast()
    def backward_weight_one_chunk(self, index: int, **_: object) -> None:
        if index in self._second_halves:
            with self.job.around_backward(), contextlib.ExitStack() as stack:
                for engine in self.job.engines:
                    stack.enter_context(engine.resuming_backward(self.submod))
                self._second_halves.pop(index)()
        turns.meet("the end of a stage's backward")

    def get_local_bwd_output(self, index: int) -> list[torch.Tensor | None]:
        inputs = _differentiable(self._inputs.pop(index, []))
        grads: list[torch.Tensor | None] = [torch.zeros_like(t) if t.grad is None else t.grad for t in inputs]
        if len(inputs) > 1:
            # Which of them were used. Weights behind the others must get no gradient: zeros would still decay them.
            grads.append(torch.tensor([t.grad is not None for t in inputs], dtype=torch.uint8).to(inputs[0].device))
        return grads

    def get_bwd_send_ops(self, index: int) -> list[dist.P2POp]:
        return self._ops(dist.isend, self.get_local_bwd_output(index), -1)

    def perform_reduce_grad(self, _: object) -> None:
        """The step reduces, after the whole schedule."""

    def _peer(self, direction: int) -> int:
        return dist.get_global_rank(self.group, self.stage_index_to_group_rank[self.stage_index + direction])

    def _ops(self, op: Any, tensors: Sequence[torch.Tensor | None], direction: int) -> list[dist.P2POp]:
        plain = [dtensor.local(tensor.detach()).contiguous() for tensor in tensors if tensor is not None]
        return [dist.P2POp(op, tensor, self._peer(direction), self.group) for tensor in plain if tensor.numel()]

    def _send_shapes(self, index: int) -> None:
        job, signature = self.job, self.job.signatures[index]
        specs = [t if t is None else (t.shape, str(t.dtype), t.is_cpu, t.requires_grad) for t in self._outputs[index]]
        shapes = json.dumps(specs)
        if signature not in self._sent_shapes:
            assert job.store is not None
            job.store.set(f"{self._peer(+1)}/{self.stage_index + 1}/{index}", shapes)
            _remember(self._sent_shapes, signature, shapes)
        elif self._sent_shapes[signature] != shapes:
            raise RuntimeError(
                f"Stage {self.stage_index} returned {shapes}, but {self._sent_shapes[signature]} before for inputs of "
                "the same shapes. If its shapes depend on the data, pass dynamic_shapes=True to Pipeline."
            )

    def _receive_shapes(self, index: int) -> str:
        job, signature = self.job, self.job.signatures[index]
        if signature in self._received_shapes:
            return self._received_shapes[signature]
        assert job.store is not None
        key, pause = f"{c10d.own_rank()}/{self.stage_index}/{index}", 0.0002
        while not job.store.check([key]):
            job.check()
            time.sleep(pause)
            pause = min(pause * 1.5, 0.005)
        shapes: str = job.store.get(key).decode()
        job.store.delete_key(key)
        _remember(self._received_shapes, signature, shapes)
        return shapes


def _joined(inputs: Mapping[str, Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    for name in inputs.keys() & keywords.keys():
        if inputs[name] is not keywords[name]:
            raise TypeError(f"inputs= and keywords= both give the first stage '{name}'. Leave it out of inputs=.")
    return {**inputs, **keywords}


def _remember(known: dict[str, str], signature: str | None, shapes: str) -> None:
    if signature is not None:
        known[signature] = shapes
        if len(known) > _REMEMBERED_SHAPES:
            del known[next(iter(known))]


def _buffer(shape: list[int], dtype: str, on_cpu: bool, requires_grad: bool) -> torch.Tensor:
    device = c10d.CPU if on_cpu else c10d.accelerator()
    return torch.empty(shape, dtype=getattr(torch, dtype.split(".")[1]), device=device, requires_grad=requires_grad)


def _tensors(output: Any, stage: int) -> list[torch.Tensor | None]:
    tensors = list(output) if isinstance(output, tuple | list) else [output]
    for item in tensors:
        if isinstance(item, DTensor) or not isinstance(item, torch.Tensor | None):
            raise TypeError(
                f"Stage {stage} returned a {type(item).__name__}. A stage hands on a plain tensor or a tuple of them; "
                "for a DTensor, return its to_local(), and call DTensor.from_local() in the next stage."
            )
    return tensors


def _differentiable(tensors: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
