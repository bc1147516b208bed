"""The gradients that the clip is timed on, and the rivals that clip them."""

import functools
import math
import os
import tracemalloc

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import truestep

# The profiler announces every start and stop.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def gpt2(width=768, layers=12):
    block = [(width,)] * 6 + [(3 * width,), (4 * width,)]
    block += [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return [(50257, width), (1024, width), *block * layers, (width,), (width,)]


SHAPES = {
    "GPT-2": gpt2(),
    "adapters": [(16, 2048)] * 448,
    "4,000 small": [(256,)] * 4000,
    "1,000 small": [(256,)] * 1000,
    "a billion": gpt2(1600, 30),
}
# The dtype, and the loss scale that is still in the gradients.
KINDS = {
    "fp32": (torch.float32, 1),
    "bf16": (torch.bfloat16, 1),
    "fp16": (torch.float16, 1),
    "fp16, scaled": (torch.float16, 128),
}


class Weights(nn.Module):
    def __init__(self, shapes, dtype, device):
        super().__init__()
        self.weights = nn.ParameterList(torch.empty(shape, dtype=dtype, device=device) for shape in shapes)


class HalfScaler(torch.amp.GradScaler):
    """GradScaler refuses fp16 gradients. This is the switch that FSDP's subclass of it sets."""

    def _unscale_grads_(self, optimizer, inv_scale, found_inf, allow_fp16):
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, True)


@functools.cache
def torchtitan():
    """torchtitan's clip, or else why there is none."""
    try:
        from torchtitan.distributed.utils import clip_grad_norm_
    except Exception as error:
        return None, repr(error)
    return clip_grad_norm_, None


class Case:
    """A model with gradients, which `restore` puts back as a backward would have left them."""

    def __init__(self, shapes, kind, device, mesh=None):
        dtype, self.scale = KINDS[kind]
        self.device, self.model = device, Weights(shapes, dtype, device)
        if mesh is not None:
            fully_shard(self.model, mesh=mesh)
        self.params = list(self.model.parameters())
        for param in self.params:
            param.grad = torch.empty_like(param)
        self.grads = [_local(param.grad) for param in self.params]
        counts = [grad.numel() for grad in self.grads]
        self.elements, self.bytes = sum(counts), sum(counts) * dtype.itemsize
        # A short random stretch is repeated, since drawing a hundred million numbers takes longer than the race.
        generator = torch.Generator().manual_seed(mesh.get_rank() if mesh else 0)
        noise = (torch.randn(1_000_003, generator=generator) * 1e-3 * self.scale).to(device, dtype)
        repeats, rest = divmod(self.elements, len(noise))
        self._flat = noise.repeat(repeats + 1)[: self.elements]
        self._saved = [part.view_as(grad) for part, grad in zip(self._flat.split(counts), self.grads, strict=True)]
        squares = noise.double().square()
        total = squares.sum() * repeats + squares[:rest].sum()
        if mesh is not None:
            torch.distributed.all_reduce(total)
        self.norm = math.sqrt(total) / self.scale
        self._optimizer = torch.optim.SGD(self.params) if self.scale != 1 else None

    def restore(self):
        torch._foreach_copy_(self.grads, self._saved)
        if self.scale != 1:
            self._scaler = HalfScaler(self.device.type, init_scale=self.scale)
            self._scaler.scale(torch.zeros((), device=self.device))

    def rivals(self, clipping):
        """Functions that return the norm without the loss scale, but for the read."""
        limit = self.norm * (0.5 if clipping else 2)

        def unscaling(clip):
            if self.scale != 1:
                self._scaler.unscale_(self._optimizer)
            return clip(self.params, limit)

        def ours():
            # The scale stays in the gradients, for the fused optimizer's grad_scale to take out.
            norm = truestep.clip_grad_norm_(self.params, limit * self.scale)
            return norm if self.scale == 1 else norm / self.scale

        found = {"truestep": ours, "torch": functools.partial(unscaling, nn.utils.clip_grad_norm_)}
        if titan := torchtitan()[0]:
            found["torchtitan"] = functools.partial(unscaling, titan)
        words = self._flat[: self.elements // 4 * 4].view(torch.int64)
        return found | {"one read": words.sum}

    def error(self, norm):
        return abs(float(norm.full_tensor() if isinstance(norm, DTensor) else norm) - self.norm) / self.norm


def _local(tensor):
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


def peak_memory(call, device):
    """The most bytes that a call holds at once: on a GPU its own, on the CPU torch's plus Python's and NumPy's."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        call()
        in_python = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    held = peak = 0
    for _, change in changes:
        held += change
        peak = max(peak, held)
    return peak + in_python
