"""The error of a bf16 model's gradient against float64, by microbatches and ranks: truestep beside DDP and FSDP2."""

import argparse
import contextlib
import json
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from _timing import print_table, stay_on_loopback
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from truestep import Mean, Step

BF16, FP32 = torch.bfloat16, torch.float32
WIDTH, ROWS = 32, 4
# name: (wrapper, Step's keywords or None for a hand-written loop)
RIVALS = {
    "DDP": ("ddp", None),
    "FSDP2": ("fsdp", None),
    "FSDP2, fp32 weights": ("mixed", None),
    "Step, DDP": ("ddp", {"grad_dtype": FP32}),
    "Step, FSDP2": ("fsdp", {"grad_dtype": FP32}),
    "Step, DDP, bf16 wire": ("ddp", {"grad_dtype": FP32, "reduce_dtype": BF16}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--microbatches", type=int, nargs="+", default=[1, 8, 64, 512], help="on each rank")
    options, rows = parser.parse_args(), []
    stay_on_loopback()
    for ranks in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(rank_main, (ranks, Path(folder), options), ranks, start_method="fork")
            rows += json.loads(Path(folder, "results").read_text())
    title = f"Relative L2 error of the gradient, computed in bf16 (torch {torch.__version__}, CPU)"
    print_table(title, ["ranks", "microbatches", *RIVALS], rows)


def rank_main(rank, ranks, folder, options):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), ranks), rank=rank, world_size=ranks)
    mesh, results = init_device_mesh("cpu", (ranks,)), []
    for microbatches in options.microbatches:
        data = torch.randn(ranks, microbatches * ROWS, WIDTH, generator=torch.Generator().manual_seed(0)).to(BF16)
        exact = build().double()
        (loss_of(exact, data.flatten(0, 1).double()) / (ranks * microbatches * ROWS)).backward()
        wanted, errors = flat_gradient(exact), []
        for wrapper, keywords in RIVALS.values():
            model = wrap(wrapper, mesh)
            found = by_hand(model, data[rank]) if keywords is None else by_step(model, data[rank], keywords)
            errors.append(f"{(found - wanted).norm() / wanted.norm():.1e}")
        results.append([ranks, microbatches, *errors])
    if rank == 0:
        (folder / "results").write_text(json.dumps(results))
    dist.barrier()


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)).to(BF16)


def wrap(wrapper, mesh):
    if wrapper == "mixed":
        return fully_shard(build().float(), mesh=mesh, mp_policy=MixedPrecisionPolicy(BF16, FP32))
    return DistributedDataParallel(build()) if wrapper == "ddp" else fully_shard(build(), mesh=mesh)


def loss_of(model, rows):
    output = model(rows)
    return (output.to(torch.promote_types(output.dtype, FP32)) - rows).square().sum()


def flat_gradient(model):
    grads = [param.grad for param in model.parameters()]
    return torch.cat([(g.full_tensor() if isinstance(g, DTensor) else g).double().flatten() for g in grads])


def by_hand(model, rows):
    parts = rows.split(ROWS)
    for index, part in enumerate(parts):
        holds = isinstance(model, DistributedDataParallel) and index < len(parts) - 1
        with model.no_sync() if holds else contextlib.nullcontext():
            (loss_of(model, part) / len(rows)).backward()
    return flat_gradient(model)


def by_step(model, rows, keywords):
    optimizer, seen = torch.optim.SGD(model.parameters()), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(flat_gradient(model)))
    with Step(model, optimizer, microbatch=ROWS, **keywords) as step:
        step(lambda part: Mean(loss_of(model, part), len(part)), rows)
    return seen[0]


if __name__ == "__main__":
    main()
