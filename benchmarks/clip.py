"""Time truestep's clip against torch's, torchtitan's and one plain read, and draw the README's chart.

It uses a GPU where there is one, and torchtitan where that can be imported.
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path

import clip_chart
import torch
import torch.distributed as dist
from _timing import add_clock, hardware, ms, print_table, race, size, stay_on_loopback
from clip_cases import KINDS, SHAPES, Case, peak_memory, torchtitan
from torch.distributed.device_mesh import init_device_mesh

import truestep

PARTS = ("local", "fsdp2", "linear", "stats")
LOCAL = ("GPT-2", "adapters", "4,000 small")
SHARDED = (("GPT-2", "fp32"), ("GPT-2", "bf16"), ("adapters", "fp32"), ("1,000 small", "fp32"), ("1,000 small", "bf16"))
# How many times faster than torch on the CPU: with nothing to clip, and clipping.
TARGETS = {
    ("GPT-2", "fp32"): (2, 1),
    ("GPT-2", "bf16"): (2, 1.2),
    ("GPT-2", "fp16, scaled"): (4, 2),
    **{("adapters", kind): (3, 1.5) for kind in KINDS},
    **{("4,000 small", kind): (5, 3) for kind in KINDS},
    **{("1,000 small", kind): (3, 3) for kind in KINDS},
}
CHARTED = {
    "GPT-2, fp32": ("local", "GPT-2", "fp32"),
    "GPT-2, bf16": ("local", "GPT-2", "bf16"),
    "GPT-2, fp16": ("local", "GPT-2", "fp16"),
    "448 adapters, fp32": ("local", "adapters", "fp32"),
    "4,000 small tensors, fp32": ("local", "4,000 small", "fp32"),
    "1,000 small DTensors\nunder FSDP2, fp32": ("fsdp2", "1,000 small", "fp32"),
}


def main():
    options = parse()
    print(hardware(options.device, options.clock))
    if reason := torchtitan()[1]:
        print(f"\ntorchtitan is left out: {reason}")
    results = {}
    if "local" in options.only:
        names = [*LOCAL, "a billion"] if options.device.type == "cuda" else LOCAL
        results["local"] = [measure(name, kind, options) for name in names for kind in KINDS]
        report("One process", results["local"], options)
    if "fsdp2" in options.only:
        results["fsdp2"] = on_ranks(options)
        report(f"FSDP2 on {options.ranks} ranks", results["fsdp2"], options)
    torch.set_num_threads(1)
    if "linear" in options.only:
        linear(options)
    if "stats" in options.only:
        statistics(options)
    if len(results) == 2:
        times = {(part, r["name"], r["kind"]): r["times"][0] for part in results for r in results[part]}
        caption = f"{hardware(options.device, options.clock)}, one thread"
        clip_chart.draw({label: times[key] for label, key in CHARTED.items()}, caption, options.chart)
        print(f"\nThe chart is in {options.chart}")


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=4, help="for large gradients; small ones get more")
    parser.add_argument("--threads", nargs="+", type=int, help="by default one, and all")
    parser.add_argument("--chart", type=Path, default=Path("out/clip.svg"), help="the README's is docs/clip.svg")
    add_clock(parser)
    options = parser.parse_args()
    on_gpu = options.device.type == "cuda"
    options.threads = options.threads or sorted({1, 1 if on_gpu else torch.get_num_threads()})
    options.ranks = min(2, torch.cuda.device_count()) if on_gpu else 2
    return options


def timed(case, rivals, options):
    """The first round warms up, and counts only if it is the fastest."""

    def before(_):
        case.restore()
        if dist.is_initialized():
            dist.barrier()

    on_gpu = options.device.type == "cuda"
    rounds = options.rounds * (5 if on_gpu else 2 if case.bytes < 1e8 else 1)
    return race(rivals, rounds, options.clock, before, torch.cuda.synchronize if on_gpu else lambda: None)


def measure(name, kind, options, mesh=None):
    case = Case(SHAPES[name], kind, options.device, mesh)
    result = {"name": name, "kind": kind, "bytes": case.bytes, "errors": {}, "memory": {}, "times": []}
    torch.set_num_threads(options.threads[0])
    for rival, call in case.rivals(clipping=True).items():
        if rival != "one read":
            case.restore()
            result["errors"][rival] = case.error(call())
            case.restore()
            result["memory"][rival] = peak_memory(call, options.device)
    for threads in options.threads:
        torch.set_num_threads(threads)
        result["times"].append([timed(case, case.rivals(clipping), options) for clipping in (False, True)])
    return result


def on_ranks(options):
    stay_on_loopback()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (Path(folder), options), options.ranks)
        return json.loads(Path(folder, "results").read_text())


def rank_main(rank, folder, options):
    on_gpu = options.device.type == "cuda"
    if on_gpu:
        options.device = torch.device("cuda", rank)
        torch.cuda.set_device(rank)
    store = dist.FileStore(str(folder / "store"), options.ranks)
    dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=options.ranks)
    mesh = init_device_mesh(options.device.type, (options.ranks,))
    options.threads = [1]
    results = [measure(name, kind, options, mesh) for name, kind in SHARDED]
    if rank == 0:
        (folder / "results").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


def report(title, results, options):
    rivals, clips = list(results[0]["times"][0][0]), list(results[0]["errors"])
    sharded, on_gpu = title.startswith("FSDP2"), options.device.type == "cuda"
    for index, threads in enumerate([1] if sharded else options.threads):
        rows = [
            [
                r["name"],
                r["kind"],
                "yes" if clipping else "no",
                *map(ms, times.values()),
                *ratios(r, times, clipping, on_gpu),
            ]
            for r in results
            for clipping, times in enumerate(r["times"][index])
        ]
        header = ["gradients", "dtype", "clips", *rivals, "torch ÷ truestep", "target", "truestep ÷ read"]
        print_table(f"{title}, {threads} thread{'s' * (threads > 1)}, ms", header, rows)
    rows = [
        [
            *(r["name"], r["kind"], size(r["bytes"])),
            *(f"{error:.0e}" for error in r["errors"].values()),
            *(f"{size(peak)} ({peak / r['bytes']:.2%})" for peak in r["memory"].values()),
        ]
        for r in results
    ]
    header = ["gradients", "dtype", "bytes", *(f"{c}'s {what}" for what in ("error", "memory") for c in clips)]
    print_table(f"{title}: relative error of the norm, and peak extra memory while clipping", header, rows)


def ratios(result, times, clipping, on_gpu):
    lead, targets = times["torch"] / times["truestep"], TARGETS.get((result["name"], result["kind"]))
    target = (None if clipping else 2) if on_gpu else targets and targets[clipping]
    verdict = "" if target is None else f"{target}×" + ("" if lead >= target else ", missed")
    return f"{lead:.1f}×", verdict, f"{times['truestep'] / times['one read']:.2f}"


def linear(options):
    rows = []
    for count in (1_000, 10_000, 100_000):
        case = Case([(256,)] * count, "fp32", options.device)
        times = timed(case, {clipping: case.rivals(clipping)["truestep"] for clipping in (False, True)}, options)
        rows.append([f"{count:,}", *map(ms, times.values()), *(f"{t / count * 1e6:.2f}" for t in times.values())])
    header = ["tensors", "nothing to clip, ms", "clipping, ms", "nothing to clip, µs each", "clipping, µs each"]
    print_table("truestep on more and more fp32 tensors of 256, one thread", header, rows)


def statistics(options):
    rows = []
    for kind in ("fp32", "bf16"):
        case = Case(SHAPES["GPT-2"], kind, options.device)
        rivals = {
            "clip": functools.partial(truestep.clip_grad_norm_, case.model, 2 * case.norm),
            "stats": functools.partial(truestep.grad_stats, case.model),
        }
        times = timed(case, rivals, options)
        # An optimizer that does nothing leaves only the step's own work in the time.
        idle = type("Idle", (torch.optim.SGD,), {"step": lambda self: None})(case.params)
        steps = {every: truestep.Step(case.model, idle, clip=2 * case.norm, stats_every=every) for every in (None, 1)}
        grads = [param.grad for param in case.params]

        def apply(step, params=case.params, grads=grads):
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            step.apply()

        applied = timed(case, {every: functools.partial(apply, step) for every, step in steps.items()}, options)
        for what, (plain, counting) in (("grad_stats", times.values()), ("Step(stats_every=1)", applied.values())):
            rows.append([what, kind, ms(plain), ms(counting), f"{counting / plain - 1:+.0%}"])
    header = ["statistics from", "dtype", "the clip alone, ms", "with statistics, ms", "more (target: under 25%)"]
    print_table("Statistics on GPT-2's gradients with nothing to clip, one thread", header, rows)


if __name__ == "__main__":
    main()
