"""Time a step that reduces with truestep's reducer against one that reduces with DDP's, for equal bytes.

Both loops run the same forward, backward and fused SGD. DDP's does not take the norm, which Step always does.
It uses one GPU for each rank where there are enough.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from _timing import add_clock, hardware, ms, print_table, race, size, stay_on_loopback
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from truestep import Mean, Step

# name: (layers, width, rows on each rank, what crosses the wire)
CASES = {
    "24 layers of 1024": (24, 1024, 64, torch.float32),
    "24 layers of 1024, bf16 wire": (24, 1024, 64, torch.bfloat16),
    "3 layers of 3072": (3, 3072, 64, torch.float32),
    "200 layers of 256": (200, 256, 256, torch.float32),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    add_clock(parser)
    options = parser.parse_args()
    options.gpu = torch.cuda.device_count() >= options.ranks
    stay_on_loopback()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (Path(folder), options), options.ranks)
        rows = json.loads(Path(folder, "results").read_text())
    print(hardware(torch.device("cuda" if options.gpu else "cpu"), options.clock))
    print_table(f"A step on {options.ranks} ranks, ms", ["model", "sent", "DDP", "Step", "ratio"], rows)


def rank_main(rank, folder, options):
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if options.gpu else torch.device("cpu")
    if options.gpu:
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "store"), options.ranks)
    dist.init_process_group("nccl" if options.gpu else "gloo", store=store, rank=rank, world_size=options.ranks)
    rows = [[name, *measure(*CASES[name], device, options)] for name in options.only]
    if rank == 0:
        (folder / "results").write_text(json.dumps(rows))
    dist.barrier()
    dist.destroy_process_group()


class Layer(nn.Linear):
    def forward(self, x):
        return x + 0.1 * super().forward(x)


def in_bf16(_, bucket):
    """What torch's bf16_compress_hook does. DDP refuses that one on gloo."""
    buffer = bucket.buffer()
    bucket.set_buffer(buffer.bfloat16())
    return allreduce_hook(None, bucket).then(lambda future: buffer.copy_(future.value()))


def measure(layers, width, rows, wire, device, options):
    models = [
        DistributedDataParallel(nn.Sequential(*(Layer(width, width, device=device) for _ in range(layers))))
        for _ in range(2)
    ]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-6, fused=True) for model in models]
    batch = torch.randn(rows, width, device=device)
    if wire == torch.bfloat16:
        models[0].register_comm_hook(None, in_bf16)

    def by_hand():
        (models[0](batch).square().sum() / rows).backward()
        optimizers[0].step()
        optimizers[0].zero_grad()

    with Step(models[1], optimizers[1], microbatch=rows, reduce_dtype=wire) as step:
        rivals = {"DDP": by_hand, "Step": lambda: step(lambda x: Mean(models[1](x).square().sum(), len(x)), batch)}
        wait = torch.cuda.synchronize if options.gpu else lambda: None
        race(rivals, 2)  # DDP sorts its buckets after the first step.
        times = race(rivals, options.rounds, options.clock, lambda _: dist.barrier(), wait)
    sent = sum(param.numel() for param in models[0].parameters()) * wire.itemsize
    return size(sent), ms(times["DDP"]), ms(times["Step"]), f"{times['Step'] / times['DDP']:.2f}"


if __name__ == "__main__":
    main()
