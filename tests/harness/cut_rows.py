"""Layouts that cut a row along its sequence or its vocabulary: sequence, loss and context parallel."""

import copy
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.functional import gelu, linear
from torch.nn.parallel import DistributedDataParallel

from harness.layouts import Setup, mesh_of, needs_send, shard
from harness.model import Block, Net
from harness.oracle import whole_weights
from truestep import Pipeline


class Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, forward, backward):
        ctx.undo = lambda grad: backward(grad.contiguous(), group)
        return forward(x.contiguous(), group)

    @staticmethod
    def backward(ctx, grad):
        return ctx.undo(grad), None, None, None


def gather(x, group, dim=1):
    pieces = [torch.empty_like(x) for _ in range(group.size())]
    dist.all_gather(pieces, x.contiguous(), group)
    return torch.cat(pieces, dim)


def own_part(x, group, dim=1):
    return x.chunk(group.size(), dim)[group.rank()].clone()


def sum_and_scatter(x, group):
    total = x.clone()
    dist.all_reduce(total, group=group)
    return own_part(total, group)


def cut_sequence(net, mesh):
    """Sequence parallel by torch's plan. Blocks take and return plain tensors, each a part of the sequence."""
    tied = net.head is not None and net.embed is not None and net.head.weight is net.embed.weight
    plan = {
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    parallelize_module(net, mesh, {name: style for name, style in plan.items() if getattr(net, name, True) is not None})
    if tied:
        net.head.weight = net.embed.weight
    return net


def sequence(net):
    return Setup(cut_sequence(net, mesh_of(a=dist.get_world_size())), [net])


def sequence_stages(net):
    needs_send()
    mesh = mesh_of(a=2, b=2)
    stage = cut_sequence(copy.deepcopy(net).as_stage(mesh["a"].get_local_rank(), 2), mesh["b"])
    pipe = Pipeline(stage, group=mesh["a"], inputs=lambda microbatch: microbatch["tokens"])
    return Setup(pipe, [stage], keywords={"tied": [("embed.weight", "head.weight")]})


def vocabulary(net):
    plan = {"embed": RowwiseParallel(input_layouts=Replicate()), "head": ColwiseParallel(use_local_output=False)}
    parallelize_module(net, mesh_of(a=dist.get_world_size()), plan)
    net.head.weight = net.embed.weight
    return Setup(net, [net], around_step=loss_parallel)


# The dimension along which hand-written tensor parallel cuts each of a block's parameters.
PIECES = {"up.weight": 0, "up.bias": 0, "down.weight": 1}


def sequence_by_hand(net):
    """Tensor and sequence parallel on plain tensors, under DDP where there are more than two ranks."""
    mesh = mesh_of(a=dist.get_world_size() // 2, b=2)
    group = mesh.get_group("b")

    def forward(block, x):
        whole = Collective.apply(block.norm(x), group, gather, sum_and_scatter)
        part = linear(gelu(block.up(whole)), block.down.weight)
        return x + Collective.apply(part, group, sum_and_scatter, gather) + block.down.bias

    for block in net.blocks.values():
        block.forward = forward.__get__(block)
        for name, dim in PIECES.items():
            param = block.get_parameter(name)
            param.data = own_part(param.data, group, dim).contiguous()
    net.embed.register_forward_pre_hook(lambda _, inputs: own_part(inputs[0], group))
    net.head.register_forward_hook(lambda _, __, logits: Collective.apply(logits, group, gather, own_part))

    def read_weights():
        dims = {f"blocks.{index}.{name}": dim for index in net.blocks for name, dim in PIECES.items()}
        return {name: gather(w, group, dims[name]) if name in dims else w for name, w in whole_weights(net).items()}

    keywords = {
        "sharded": {f"*.{name}": group for name in PIECES},
        "partial": dict.fromkeys(["embed.weight", "*.norm.*", "*.down.bias"], group),
    }
    model = DistributedDataParallel(net, process_group=mesh.get_group("a")) if mesh["a"].size() > 1 else net
    return Setup(model, [net], mesh["a"].get_local_rank(), mesh["a"].size(), keywords, read_weights)


class CausalBlock(Block):
    """Each token also sees the tokens before it, which context parallel keeps on other ranks."""

    group = None

    def forward(self, x):
        if self.group is None:
            return super().forward(x + 0.2 * x.cumsum(1))
        whole = Collective.apply(x, self.group, gather, sum_and_scatter)
        return super().forward(x + 0.2 * own_part(whole.cumsum(1), self.group))


def causal_net():
    kinds = iter([Block, CausalBlock, Block, CausalBlock])
    return Net(tied=True, block=lambda: next(kinds)())


@dataclass
class ContextSetup(Setup):
    group: object = None

    def share(self, batch, rows=None):
        return {name: own_part(tensor, self.group) for name, tensor in super().share(batch, rows).items()}


def context(net, wrapper="ddp"):
    """DDP spans all ranks. FSDP spans only those with different rows, which leaves the rest to the step."""
    mesh = mesh_of(a=dist.get_world_size() // 2, b=2)
    for block in net.blocks.values():
        block.group = mesh.get_group("b")
    model, keywords = (
        (DistributedDataParallel(net), {}) if wrapper == "ddp" else (shard(net, mesh["a"]), {"data": mesh})
    )
    return ContextSetup(model, [net], mesh["a"].get_local_rank(), mesh["a"].size(), keywords, group=mesh.get_group("b"))
