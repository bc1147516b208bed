"""The same model under truestep's step."""

import argparse

import plain_model
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from truestep import Mean, Step, policies


def is_spilling():
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def main(argv=None):
    parser = argparse.ArgumentParser()
    for name, default in {"layout": "ddp", "clip": 0.1, "factor": 1.0, "dropout": 0.0, "microbatch": 0}.items():
        parser.add_argument(f"--{name}", default=default, type=type(default))
    for name in ("by-value", "tight", "spills", "lopsided", "hooked", "scaled", "bf16", "own-loop"):
        parser.add_argument(f"--{name}", action="store_true")
    args, rank, world = parser.parse_args(argv), dist.get_rank(), dist.get_world_size()
    model = plain_model.build(dropout=args.dropout).to(torch.bfloat16 if args.bf16 else torch.float32)
    if args.hooked:  # The step then tries whether the backward is linear.
        model[3].weight.register_hook(lambda grad: grad * 1)
    if args.layout == "fsdp2":
        fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (world,)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)

    def loss_fn(batch):
        total = plain_model.loss(model(batch["tokens"]), batch["labels"], "sum")
        if args.tight and rank == world - 1 and len(batch["tokens"]) > 2 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("out of memory")
        if args.spills and rank == world - 1 and torch.is_grad_enabled() and not is_spilling():
            raise torch.OutOfMemoryError("out of memory")
        return Mean(total * args.factor, (batch["labels"] != -100).sum())

    options = {"clip": policies.Value(0.01) if args.by_value else args.clip, "microbatch": args.microbatch or "auto"}
    options |= {"loss_scale": 256.0 if args.scaled else None, "grad_dtype": torch.float32 if args.bf16 else None}
    with Step(model, torch.optim.AdamW(model.parameters(), lr=1e-3), **options) as step:
        for index in range(3):
            shares = (each.tensor_split([7] if args.lopsided else world) for each in plain_model.rows(index, True))
            batch = dict(zip(("tokens", "labels"), (each[rank] for each in shares), strict=True))
            if args.own_loop:
                step.scale(plain_model.loss(model(batch["tokens"]), batch["labels"], "sum")).backward()
                step.apply(count=(batch["labels"] != -100).sum())
            else:
                step(loss_fn, batch)
