"""What being ready to recover costs a healthy step, on the demo's model under FSDP2.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 benchmarks/recovery_overhead.py

All variants run the same microbatches, and take turns so that a change in load reaches each alike.
"""

import argparse
import contextlib
import platform
import statistics
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import AutoModelForCausalLM

from truestep import Mean, Step
from truestep._recovery import intercept
from truestep._recovery.guard import Done, Guard


@contextlib.contextmanager
def unguarded():
    """No interception, no watching and no votes: a failure on one rank would hang the others."""
    intercept.uninstall()
    with mock.patch.object(Guard, "run", lambda self, work, release: Done(work())):
        yield
    intercept.install()


@contextlib.contextmanager
def checked_at_every_module(model, device):
    """Composer's kind of check: before each unit's forward and backward, ask all ranks twice and wait."""

    def check(*_):
        for op in (dist.ReduceOp.MAX, dist.ReduceOp.MIN):
            dist.all_reduce(flag := torch.zeros(1, dtype=torch.uint8, device=device), op)
            flag.item()

    def before_backward(module, inputs, output):
        (output if isinstance(output, torch.Tensor) else output[0]).register_hook(check)

    with unguarded(), contextlib.ExitStack() as hooks:
        for unit in (module for module in model.modules() if isinstance(module, FSDPModule)):
            hooks.enter_context(unit.register_forward_pre_hook(check, prepend=True))
            hooks.enter_context(unit.register_forward_hook(before_backward, prepend=True))
        yield


def seconds_of(call, device):
    dist.barrier()
    started = time.perf_counter()
    call()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hub, or a folder")
    parser.add_argument("--rows", type=int, default=8, help="on each rank")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()

    dist.init_process_group()
    mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (dist.get_world_size(),))
    device = torch.device(mesh.device_type)
    model = AutoModelForCausalLM.from_pretrained(options.model).to(device).train()
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    auto, fixed = (Step(model, optimizer, microbatch=size, clip=1.0) for size in ("auto", options.rows))
    torch.manual_seed(dist.get_rank())
    batch = torch.randint(model.config.vocab_size, (options.rows, options.length), device=device)

    def loss_fn(tokens):
        logits, labels = model(tokens, use_cache=False).logits[:, :-1], tokens[:, 1:].flatten()
        return Mean(torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels, reduction="sum"), len(labels))

    variants = {
        "fixed microbatch": (fixed, contextlib.nullcontext),
        '"auto"': (auto, contextlib.nullcontext),
        "fixed, recovery taken out": (fixed, unguarded),
        "that, with per-module checks": (fixed, lambda: checked_at_every_module(model, device)),
    }
    for step in (auto, fixed):
        step(loss_fn, batch)
    times = {name: [] for name in variants}
    for turn in range(options.rounds):
        for name in list(variants)[:: -1 if turn % 2 else 1]:
            step, setting = variants[name]
            with setting():
                times[name].append(seconds_of(lambda step=step: step(loss_fn, batch), device))
    if dist.get_rank() == 0:
        report(times, options, torch.cuda.get_device_name() if device.type == "cuda" else platform.machine() + " CPU")
    dist.destroy_process_group()


def report(times, options, hardware):
    print(f"{options.model}, {dist.get_world_size()} FSDP2 ranks of {options.rows} × {options.length} tokens")
    print(f"{hardware}, torch {torch.__version__}, {options.rounds} rounds")
    print(f"{'':30}{'median':>10}   against fixed in the same round: median (least to most)")
    for name, own in times.items():
        ratios = [mine / base - 1 for mine, base in zip(own, times["fixed microbatch"], strict=True)]
        spread = f"{statistics.median(ratios):+.1%} ({min(ratios):+.1%} to {max(ratios):+.1%})"
        print(f"{name:30}{1000 * statistics.median(own):7.0f} ms   {spread}")


if __name__ == "__main__":
    main()
