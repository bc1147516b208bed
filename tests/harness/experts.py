"""A routed mixture of experts, and the ways to spread it over ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.functional import gelu
from torch.nn.parallel import DistributedDataParallel

from harness.cut_rows import gather, own_part
from harness.layouts import Setup, mesh_of
from harness.model import WIDTH, Block, Net
from harness.oracle import whole_weights

EXPERTS, IDLE = 4, 2


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, received, sent, group):
        ctx.back = sent, received, group
        output = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(output, x.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad, *ctx.back), None, None, None


class Experts(nn.Module):
    grad_placements = None

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 3)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 3)

    def forward(self, tokens, chosen):
        up, down = (
            w.to_local(grad_placements=self.grad_placements) if isinstance(w, DTensor) else w
            for w in (self.up, self.down)
        )
        return (gelu(tokens[:, None] @ up[chosen]) @ down[chosen])[:, 0]


class Mixture(nn.Module):
    """Each token goes to one expert, and none to expert `IDLE`."""

    group = None

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS, bias=False), Experts()

    def forward(self, x):
        tokens = x.flatten(0, 1)
        idle = torch.tensor(IDLE, device=x.device)
        gates, chosen = self.router(tokens).index_fill(1, idle, -torch.inf).softmax(1).max(1)
        output = self.experts(tokens, chosen) if self.group is None else self.dispatch(tokens, chosen)
        return x + (gates[:, None] * output).view_as(x)

    def dispatch(self, tokens, chosen):
        ranks, order = self.group.size(), chosen.argsort(stable=True)
        counts = chosen.bincount(minlength=EXPERTS)
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=self.group)
        sent, received = (numbers.view(ranks, -1).sum(1).tolist() for numbers in (counts, arriving))
        own = torch.arange(EXPERTS // ranks, device=tokens.device).repeat(ranks).repeat_interleave(arriving)
        output = self.experts(AllToAll.apply(tokens[order], received, sent, self.group), own)
        return AllToAll.apply(output, sent, received, self.group)[order.argsort()]


def mixture_net():
    kinds = iter([Block, Mixture, Block, Mixture])
    return Net(tied=True, block=lambda: next(kinds)())


def experts(net, held="plain", dense="ddp", spread=2):
    """`spread` ranks share one set of experts, and the rest hold replicas.

    `held` is "plain", "dtensor" (on a mesh of those ranks), "replicate" (on a mesh with the replicas too) or "partial"
    (the same, with gradients labelled so). `dense` is "ddp", "fsdp", "unwrapped", or "fsdp all", which also shards the
    experts over their replicas.
    """
    world = dist.get_world_size()
    mesh = mesh_of(a=world // spread, b=spread)
    group = mesh.get_group("b")
    mixtures = [module for module in net.modules() if isinstance(module, Mixture)]
    names = [name for name, _ in net.named_parameters() if ".experts." in name]
    model = net
    if dense == "ddp":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, names)
    for mixture in mixtures:
        mixture.group = group
        mixture.experts.grad_placements = [Partial(), Shard(0)] if held == "partial" else None
        for name, whole in list(mixture.experts.named_parameters()):
            setattr(mixture.experts, name, nn.Parameter(_piece(whole.detach(), held, mesh)))
        if dense == "fsdp all":
            fully_shard(mixture.experts, mesh=mesh["a"])
    if dense == "ddp":
        model = DistributedDataParallel(net)
    elif dense != "unwrapped":
        ignored = {net.get_parameter(name) for name in names} if dense == "fsdp" else None
        fully_shard(net, mesh=mesh_of(c=world), ignored_params=ignored)

    def read_weights():
        weights = whole_weights(net)
        return weights | {name: gather(weights[name], group, 0) for name in names if held == "plain"}

    keywords = {"sharded": {"*.experts.*": group}} if held == "plain" else {}
    keywords |= {"data": mesh} if dense == "unwrapped" else {}
    return Setup(model, [net], dist.get_rank(), world, keywords, read_weights)


def _piece(whole, held, mesh):
    if held == "plain":
        return own_part(whole, mesh.get_group("b"), 0)
    if held == "dtensor":
        return distribute_tensor(whole, mesh["b"], [Shard(0)], src_data_rank=None)
    return distribute_tensor(whole, mesh, [Replicate(), Shard(0)], src_data_rank=None)
