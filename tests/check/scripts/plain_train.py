"""An ordinary training script in plain torch, with a switch for each layout and for each fault that people make."""

import argparse
import contextlib
import os

import plain_model
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel


def parse(argv):
    parser = argparse.ArgumentParser()
    for name, default in {"layout": "", "fault": "", "optimizer": "AdamW", "precision": "float32"}.items():
        parser.add_argument(f"--{name}", default=default)
    for name, default in {"steps": 3, "accumulate": 1, "seed": 0, "lr": 1e-3, "clip": 0.0, "dropout": 0.0}.items():
        parser.add_argument(f"--{name}", default=default, type=type(default))
    parser.add_argument("--token")
    parser.add_argument("--clipper", default="")
    parser.add_argument("--decay", type=float)
    for name in ("uneven", "tied", "compile", "closure", "guard", "short", "owners", "meta", "divide-after", "forty"):
        parser.add_argument(f"--{name}", action="store_true")
    return parser.parse_args(argv)


def tensor_parallel(model, mesh, sequence):
    from torch.distributed.tensor import Replicate, parallel

    for block in model[1:3]:
        parallel.parallelize_module(block, mesh, {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()})
        if sequence:  # The norm's gradient is left Partial.
            parallel.parallelize_module(block.norm, mesh, parallel.SequenceParallel())
            spread = lambda _, args: DTensor.from_local(args[0], mesh, [Replicate()]).redistribute(mesh, [Shard(1)])  # noqa: E731
            block.norm.register_forward_pre_hook(spread, prepend=True)
            block.norm.register_forward_hook(lambda _, __, output: output.full_tensor())


def lay_out(model, args, rank, world):
    """Returns the model to call, and this rank's place among those that split the rows."""
    low = torch.bfloat16 if args.precision == "policy" else None
    if args.layout in ("ddp", "zero"):
        if args.fault == "ignored":
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["2.up.weight"])
        return DistributedDataParallel(model, find_unused_parameters=args.fault == "detached"), rank, world
    if args.layout in ("fsdp1", "fsdp1-flat"):
        options = {
            "auto_wrap_policy": fsdp.wrap.ModuleWrapPolicy({plain_model.Block}),
            "device_id": torch.device("cpu"),
        }
        options |= {"use_orig_params": args.layout == "fsdp1", "mixed_precision": fsdp.MixedPrecision(param_dtype=low)}
        return fsdp.FullyShardedDataParallel(model, **options), rank, world
    if args.layout in ("tp", "sp"):
        tensor_parallel(model, init_device_mesh("cpu", (world,)), args.layout == "sp")
        return model, 0, 1
    if args.layout in ("fsdp2", "hsdp", "fsdp2-tp"):
        shape, names = ((world,), ("a",)) if args.layout == "fsdp2" else ((2, world // 2), ("a", "b"))
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        if args.layout == "fsdp2-tp":
            tensor_parallel(model, mesh["b"], sequence=False)
            mesh, rank, world = mesh["a"], mesh["a"].get_local_rank(), 2
        for module in (model[1], model[2], model):
            fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=low))
    return model, rank, world


def make_optimizer(model, args):
    params = [param for name, param in model.named_parameters() if not (args.fault == "left-out" and "3.bias" in name)]
    if args.owners:
        params = params[dist.get_rank() :: dist.get_world_size()]
    if args.decay is not None:
        return [torch.optim.AdamW(params, lr=args.lr, weight_decay=args.decay)]
    if args.layout == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return [ZeroRedundancyOptimizer(params, torch.optim.AdamW, lr=args.lr)]
    if args.optimizer == "two":
        return [torch.optim.AdamW(params[:5], lr=args.lr), torch.optim.SGD(params[5:], lr=args.lr, momentum=0.9)]
    if args.optimizer == "fused":
        return [torch.optim.AdamW(params, lr=args.lr, fused=True)]
    return [getattr(torch.optim, args.optimizer)(params, lr=args.lr)]


def backward(model, args, index, place, scaler):
    fault, (rank, world) = args.fault, place
    tokens, labels = plain_model.rows(index + 100 * (fault == "shuffled"), args.uneven)
    if args.short and index == 2:
        tokens, labels = tokens[:4], labels[:4]
    if args.forty:
        batches = (plain_model.rows(5 * index + part) for part in range(5))
        tokens, labels = (torch.cat(each)[fault == "row-lost" :] for each in zip(*batches, strict=True))
    count = (labels != -100).sum()
    share = 0 if fault == "no-sampler" else rank
    pieces = zip(*(each.chunk(world)[share].chunk(args.accumulate) for each in (tokens, labels)), strict=True)
    for number, (inputs, targets) in enumerate(pieces, 1):
        quiet = args.layout == "ddp" and (number < args.accumulate or fault == "no-sync")
        low = {"autocast": torch.bfloat16, "scaler": torch.float16}.get(args.precision)
        if fault == "lost":
            model.zero_grad()
        with model.no_sync() if quiet else contextlib.nullcontext():
            with torch.autocast("cpu", low, enabled=low is not None):
                logits = (model.module if fault == "bypass" else model)(inputs)
            loss = plain_model.loss(logits, targets, "sum") * world / (1 if args.divide_after else count)
            if fault == "mean-of-means":
                loss = plain_model.loss(logits, targets) / args.accumulate
            factors = {"undivided": args.accumulate, "twice": 1 / world, "scale": 1024, "three-quarters": 0.75}
            factors |= {"short-window": 0.5 if index == 2 else 1, "nan": torch.nan if index == 1 else 1}
            scaler.scale(loss * factors.get(fault, 1)).backward()
        if fault == "early-clip":
            nn.utils.clip_grad_norm_(model.parameters(), args.clip)
    for param in model.parameters() if args.divide_after else ():
        param.grad /= count


def clip_otherwise(params, how, limit):
    norm = nn.utils.get_total_norm([param.grad for param in params])
    factor = (limit / (norm + 1e-6)).clamp(max=1)
    if how == "with-norm":
        nn.utils.clip_grads_with_norm_(params, limit, norm)
    elif how == "truestep":
        import truestep

        truestep.clip_grad_norm_(params, limit)
    for param in params:
        if how == "in-place":
            param.grad.data.mul_(factor.item())
        elif how == "anew":
            param.grad = factor * param.grad
        elif how == "unseen":
            param.grad.lerp_(torch.zeros_like(param.grad), 1 - factor)


def finish(model, args, world):
    if args.layout == "by-hand":
        for name, param in model.named_parameters():
            dist.all_reduce(param.grad)
            if args.fault != "summed" and not (args.fault == "experts" and ".up." in name):
                param.grad /= world
    if args.fault == "value-clip":
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
    elif args.fault == "spent-generator":
        params = model.parameters()
        nn.utils.get_total_norm(param.grad for param in params)
        nn.utils.clip_grads_with_norm_(params, args.clip, torch.tensor(1.0))
    elif args.clipper:
        clip_otherwise(list(model.parameters()), args.clipper, args.clip)
    elif args.clip and args.layout.startswith("fsdp1") and args.fault != "shard-clip":
        model.clip_grad_norm_(args.clip)
    elif args.clip:
        nn.utils.clip_grad_norm_(model.parameters(), args.clip)


def main(argv=None):
    args = parse(argv)
    if "RANK" in os.environ and not dist.is_initialized():
        dist.init_process_group("gloo")
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model = plain_model.build(args.seed + rank * (args.fault == "own-seed"), args.dropout, args.tied)
    model.to(getattr(torch, args.precision, torch.float32) if "float" in args.precision else torch.float32)
    if args.fault == "detached":
        model[0].register_forward_hook(lambda _, __, output: output.detach())
    model, *place = lay_out(model, args, rank, world)
    if args.meta:  # As after to_empty(): each rank draws the values of its own shard.
        for param in model.parameters():
            (param.to_local() if isinstance(param, DTensor) else param).detach().normal_(std=0.2)
    model = torch.compile(model, backend="aot_eager", fullgraph=not args.layout) if args.compile else model
    args.lr *= 1 + rank * (args.fault == "own-rate")
    optimizers = make_optimizer(model, args)
    scaler = torch.amp.GradScaler("cpu", 256, enabled=args.precision == "scaler")
    for index in range(args.steps):

        def closure(index=index):
            if args.fault != "no-zero-grad":
                model.zero_grad()
            backward(model, args, index, place, scaler)
            if args.clip and args.fault != "scaled-clip":
                scaler.unscale_(optimizers[0])
            finish(model, args, world)

        if args.closure:
            optimizers[0].step(closure)
            continue
        closure()
        if args.guard and not all(param.grad.isfinite().all() for param in model.parameters()):
            continue
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        if args.owners and args.fault != "no-broadcast":
            for number, param in enumerate(model.parameters()):
                dist.broadcast(param.detach(), number % world)
        print(f"step {index}")


if __name__ == "__main__":
    main()
