"""What the precision tests share."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from harness.device import DEVICE, ON_GPU
from harness.oracle import whole, whole_weights
from truestep import Sum

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


class WideBackward(torch.autograd.Function):
    """Σ weight × rows, with a backward that returns fp32 whatever the weight's dtype. Rows may come from the CPU."""

    @staticmethod
    def forward(ctx, weight, rows):
        rows = rows.to(weight.device)
        ctx.save_for_backward(rows)
        return (weight.float() * rows).sum()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].sum(0), None


class Dot(nn.Module):
    """Its gradient is the sum of the rows, so that a test can choose it."""

    def __init__(self, size, dtype, start=0.0):
        super().__init__()
        self.weight = nn.Parameter(torch.full((size,), start, dtype=dtype, device=DEVICE))

    def forward(self, rows):
        return WideBackward.apply(self.weight, rows)


def if_supported(optimizer):
    fused_adagrad = isinstance(optimizer, torch.optim.Adagrad) and optimizer.defaults["fused"]
    if fused_adagrad and ON_GPU and torch.__version__ < "2.13":
        pytest.skip("an older torch fuses Adagrad only on the CPU")
    return optimizer


def summed(model):
    return lambda rows: Sum(model(rows))


def descent(model):
    return torch.optim.SGD(model.parameters(), lr=1.0)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def exact_weights(step, *modules):
    """By name: the master where there is one, else the weight. A collective."""
    masters = {name.split(":")[-1]: master for name, master in step.state_dict()["masters"].items()}
    weights = {name: param for module in modules for name, param in module.named_parameters()}
    if "head.weight" in weights and "head.weight" not in masters and "embed.weight" in masters:
        masters["head.weight"] = masters["embed.weight"]  # A tied weight is saved under one of its names.
    for name in weights.keys() & masters.keys():
        assert torch.equal(local(masters[name]).to(weights[name].dtype), local(weights[name])), name
    return {name: whole(masters.get(name, weight)) for name, weight in weights.items()}


def fsdp1_weights(step, model):
    """As `exact_weights`, for FSDP1, whose masters are saved as one flat tensor for each unit."""
    masters = step.state_dict()["masters"]
    with FullyShardedDataParallel.summon_full_params(model, writeback=False):
        weights = whole_weights(model)
    for path, unit in model.named_modules():
        if isinstance(unit, FullyShardedDataParallel) and unit._handle is not None:
            prefix, flat = (path + ".").replace("_fsdp_wrapped_module.", "").lstrip("."), unit._handle.flat_param
            first = prefix + (flat._fqns[0] if unit._use_orig_params else "_flat_param")
            if (saved := masters.pop(f"0:{first} and its FSDP1 unit", None)) is not None:
                padded = nn.functional.pad(whole(saved), (0, sum(flat._numels_with_padding) - len(saved)))
                for index, master in enumerate(unit._handle._get_unflat_views(padded)):
                    name = flat._fqns[index]
                    if unit._use_orig_params and not flat._params[index].requires_grad:
                        continue
                    assert torch.equal(master.to(flat.dtype), weights[prefix + name].to(flat.dtype)), name
                    weights[prefix + name] = master
    assert not masters
    return weights | ({"head.weight": weights["embed.weight"]} if "head.weight" in weights else {})


def error(found, wanted):
    found, wanted = found.detach().cpu().double(), wanted.detach().cpu().double()
    return float((found - wanted).norm() / wanted.norm())


class _Wire(TorchDispatchMode):
    def __init__(self, least):
        super().__init__()
        self.calls, self._least = [], least

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if op.namespace == "c10d":
            tensor = args[0][0] if isinstance(args[0], list) else args[0]
            tensor = tensor[0] if isinstance(tensor, list) else tensor
            if tensor.is_floating_point() and tensor.dtype != FP64 and tensor.numel() >= self._least:
                self.calls.append((op.__name__.split(".")[0].strip("_"), tensor.dtype))
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def on_the_wire(least=1):
    """Collects (collective, dtype). The step's own sums, which are float64, are left out."""
    with _Wire(least) as mode:
        yield mode.calls
