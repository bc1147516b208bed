"""Time a Step on several ranks against loops by hand under DDP that send the same bytes.

All run the same forward, backward and fused SGD, clip at a norm that is never reached, and read that norm.
It uses one GPU for each rank where there are enough.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from _timing import add_clock, hardware, laps, ms, print_table, race, ratio, size, stay_on_loopback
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
    "2 layers of 8": (2, 8, 4, torch.float32),
}
LIMIT = 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--apply", nargs="*", type=int, default=[500, 2000, 8000], help="numbers of parameters")
    add_clock(parser)
    options = parser.parse_args()
    options.gpu = torch.cuda.device_count() >= options.ranks
    stay_on_loopback()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (Path(folder), options), options.ranks)
        rows, applying = json.loads(Path(folder, "results").read_text())
    print(hardware(torch.device("cuda" if options.gpu else "cpu"), options.clock))
    header = ["model", "sent", "DDP, ms", "with bucket views, ms", "Step, ms", "Step ÷ DDP", "÷ bucket views"]
    print_table(f"A step on {options.ranks} ranks", header, rows)
    print_table("Step.apply() under DDP", ["parameters", "ms", "µs each"], applying)


def rank_main(rank, folder, options):
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if options.gpu else torch.device("cpu")
    if options.gpu:
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "store"), options.ranks)
    dist.init_process_group("nccl" if options.gpu else "gloo", store=store, rank=rank, world_size=options.ranks)
    rows = [[name, *measure(*CASES[name], device, options)] for name in options.only]
    applying = [measure_apply(count, device, options) for count in options.apply]
    if rank == 0:
        (folder / "results").write_text(json.dumps([rows, applying]))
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
    batch = torch.randn(rows, width, device=device)

    def build(**keywords):
        net = nn.Sequential(*(Layer(width, width, device=device) for _ in range(layers)))
        return DistributedDataParallel(net, **keywords), torch.optim.SGD(net.parameters(), lr=1e-6, fused=True)

    def by_hand(model, optimizer):
        params = list(model.parameters())
        if wire == torch.bfloat16:
            model.register_comm_hook(None, in_bf16)

        def run():
            (model(batch).square().sum() / rows).backward()
            nn.utils.clip_grad_norm_(params, LIMIT).item()
            optimizer.step()
            optimizer.zero_grad()

        return run

    model, optimizer = build()
    with Step(model, optimizer, microbatch=rows, reduce_dtype=wire, clip=LIMIT) as step:
        rivals = {
            "DDP": by_hand(*build()),
            "views": by_hand(*build(gradient_as_bucket_view=True)),
            "Step": lambda: step(lambda x: Mean(model(x).square().sum(), len(x)), batch),
        }
        wait = torch.cuda.synchronize if options.gpu else lambda: None
        laps(rivals, 2)  # DDP sorts its buckets after the first step.
        times = laps(rivals, options.rounds, options.clock, lambda _: dist.barrier(), wait)
    sent = sum(param.numel() for param in model.parameters()) * wire.itemsize
    medians = [ms(statistics.median(times[name])) for name in ("DDP", "views", "Step")]
    return size(sent), *medians, *(ratio(times["Step"], times[name]) for name in ("DDP", "views"))


def measure_apply(count, device, options):
    model = DistributedDataParallel(nn.Sequential(*(nn.LayerNorm(4, device=device) for _ in range(count // 2))))
    batch = torch.randn(2, 4, device=device)
    with Step(model, torch.optim.SGD(model.parameters(), lr=1e-6, fused=True), clip=LIMIT) as step:

        def backward(_):
            step.scale(model(batch).sum()).backward()
            dist.barrier()

        (seconds,) = race({"apply": lambda: step.apply(count=2)}, 8, options.clock, backward).values()
    return f"{count:,}", ms(seconds), f"{seconds / count * 1e6:.1f}"


if __name__ == "__main__":
    main()
