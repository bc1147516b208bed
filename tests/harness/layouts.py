"""The parallel layouts that the tests run the model under. A new engine adds one entry to `LAYOUTS`."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from harness.device import BACKEND, DEVICE, ON_GPU
from harness.model import Block, Net, loss_of
from harness.oracle import sgd, whole_weights
from truestep import Layout, Pipeline


@dataclass
class Setup:
    """One rank's view of a model under a layout."""

    # What Step is given, and the unwrapped modules in it.
    model: object
    modules: list[nn.Module]
    # This rank's index among the ranks that split the rows, and their number.
    data_rank: int = 0
    data_ranks: int = 1
    keywords: dict = field(default_factory=dict)
    read_weights: Callable | None = None
    make_optimizer: Callable = sgd
    around_step: Callable = contextlib.nullcontext

    def layout(self):
        return Layout(self.model, **self.keywords)

    def parameters(self):
        holders = self.modules if isinstance(self.model, Pipeline) else [self.model]
        return list({id(param): param for module in holders for param in module.parameters()}.values())

    def loss_fn(self, *arguments):
        return loss_of(*arguments) if len(arguments) == 2 else loss_of(self.model(arguments[0]["tokens"]), *arguments)

    def share(self, batch, rows=None):
        """This rank's rows. `rows` gives each data rank's number; by default they are even."""
        rows = rows or [len(batch["tokens"]) // self.data_ranks] * self.data_ranks
        assert sum(rows) == len(batch["tokens"])
        return {name: tensor.split(rows)[self.data_rank] for name, tensor in batch.items()}

    def weights(self):
        return self.read_weights() if self.read_weights else whole_weights(*self.modules)


def mesh_of(**sizes):
    """The names are on purpose not the usual ones: nothing may depend on them."""
    return _mesh(dist.group.WORLD, tuple(sizes.values()), tuple(sizes))


@cache
def _mesh(world, shape, names):
    # Connecting a mesh's groups takes longer than a step.
    return init_device_mesh(DEVICE.type, shape, mesh_dim_names=names)


def shard(net, mesh, **options):
    for block in net.blocks.values():
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(net, mesh=mesh, **options)


def split_blocks(net, mesh):
    """Tensor parallel in the blocks' linear layers. All else stays plain."""
    for block in net.blocks.values():
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return net


def _over_the_world(model, net, **options):
    return Setup(model, [net], dist.get_rank(), dist.get_world_size(), **options)


def alone(net):
    return Setup(net, [net])


def unwrapped(net):
    return _over_the_world(net, net, keywords={"data": dist.group.WORLD})


def ddp(net, **options):
    return _over_the_world(DistributedDataParallel(net, **options), net)


def composable_ddp(net):
    from torch.distributed._composable import replicate

    return _over_the_world(replicate(net), net)


def fsdp_replicate(net):
    from torch.distributed._composable.replicate_with_fsdp import replicate

    return _over_the_world(replicate(net, mesh=mesh_of(a=dist.get_world_size())), net)


def zero(net):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def make_optimizer(params):
        return ZeroRedundancyOptimizer(params, torch.optim.SGD, **sgd(params).defaults)

    return _over_the_world(DistributedDataParallel(net), net, make_optimizer=make_optimizer)


def fsdp(net, **options):
    return _over_the_world(shard(net, mesh_of(a=dist.get_world_size()), **options), net)


def hsdp(net, **options):
    return _over_the_world(shard(net, mesh_of(a=2, b=dist.get_world_size() // 2), **options), net)


def fsdp1(net, strategy=ShardingStrategy.FULL_SHARD, **options):
    if strategy == ShardingStrategy.HYBRID_SHARD:
        mesh = mesh_of(a=2, b=dist.get_world_size() // 2)
        options["process_group"] = mesh.get_group("b"), mesh.get_group("a")
    model = FullyShardedDataParallel(
        net, sharding_strategy=strategy, auto_wrap_policy=ModuleWrapPolicy([Block]), device_id=DEVICE, **options
    )

    def read_weights():
        with FullyShardedDataParallel.summon_full_params(model, writeback=False):
            return whole_weights(model)

    return _over_the_world(model, net, read_weights=read_weights)


def tp(net):
    return Setup(split_blocks(net, mesh_of(a=dist.get_world_size())), [net])


def unwrapped_tp(net):
    mesh = mesh_of(a=dist.get_world_size() // 2, b=2)
    return Setup(split_blocks(net, mesh["b"]), [net], mesh["a"].get_local_rank(), mesh["a"].size(), {"data": mesh["a"]})


def fsdp_tp(net):
    mesh = mesh_of(a=dist.get_world_size() // 2, b=2)
    return Setup(shard(split_blocks(net, mesh["b"]), mesh["a"]), [net], mesh["a"].get_local_rank(), mesh["a"].size())


def needs_send():
    if ON_GPU and BACKEND == "gloo":
        pytest.skip("gloo cannot send a GPU's tensors from stage to stage")


def pipeline(net, schedule="1F1B", per_rank=1, data=None, tensor=False, stages=2):
    """`data` is None, "ddp", "fsdp" or "unwrapped". The stages are fresh copies of `net`."""
    needs_send()
    mesh = mesh_of(a=stages, b=dist.get_world_size() // stages // (1 + tensor), c=1 + tensor)
    rank, count = mesh["a"].get_local_rank(), stages * per_rank
    indices = [rank, count - 1 - rank] if schedule in ("ZBVZeroBubble", "DualPipeV") else range(rank, count, stages)
    modules = [copy.deepcopy(net).as_stage(index, count) for index in indices]
    wrapped = [split_blocks(module, mesh["c"]) if tensor else module for module in modules]
    if data == "ddp":
        wrapped = [DistributedDataParallel(module, process_group=mesh["b"].get_group()) for module in wrapped]
    elif data == "fsdp":
        wrapped = [shard(module, mesh["b"]) for module in wrapped]
    pipe = Pipeline(wrapped, group=mesh["a"], inputs=lambda microbatch: microbatch["tokens"], schedule=schedule)
    keywords = {"tied": [("embed.weight", "head.weight")]} if net.head.weight is net.embed.weight else {}
    keywords |= {"data": mesh["b"]} if data == "unwrapped" else {}
    return Setup(pipe, modules, mesh["b"].get_local_rank(), mesh["b"].size(), keywords)


# name: (ranks, how to lay out a Net)
LAYOUTS = {
    "one process": (1, alone),
    "unwrapped": (2, unwrapped),
    "ddp": (2, ddp),
    "fsdp": (2, fsdp),
    "hsdp": (4, hsdp),
    "fsdp1 flat": (2, fsdp1),
    "fsdp1 original": (2, partial(fsdp1, use_orig_params=True)),
    "fsdp1 hybrid": (4, partial(fsdp1, strategy=ShardingStrategy.HYBRID_SHARD, use_orig_params=True)),
    "fsdp1 no shard": (2, partial(fsdp1, strategy=ShardingStrategy.NO_SHARD)),
    "tp": (2, tp),
    "fsdp × tp": (4, fsdp_tp),
    "gpipe": (2, partial(pipeline, schedule="GPipe")),
    "1f1b": (2, pipeline),
    "interleaved": (2, partial(pipeline, schedule="Interleaved1F1B", per_rank=2)),
    "zero bubble": (2, partial(pipeline, schedule="InterleavedZeroBubble", per_rank=2)),
    "zbv": (2, partial(pipeline, schedule="ZBVZeroBubble", per_rank=2)),
    "1f1b × ddp": (4, partial(pipeline, data="ddp")),
    "1f1b × fsdp": (4, partial(pipeline, data="fsdp")),
    "zbv × fsdp": (4, partial(pipeline, schedule="ZBVZeroBubble", per_rank=2, data="fsdp")),
    "1f1b × fsdp × tp": (8, partial(pipeline, data="fsdp", tensor=True)),
}


def build(name, net=None):
    return LAYOUTS[name][1](net or Net(tied=True))
