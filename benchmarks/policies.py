"""Time a step under each clipping policy against a plain step, on a GPU where there is one."""

import argparse

import torch
from _timing import add_clock, hardware, ms, print_table, race
from clip_cases import SHAPES, Case
from torch import nn

from truestep import Step, policies

CASES = {"20,000 vectors": [(8,)] * 20_000, "20,000 matrices": [(4, 8)] * 20_000, "GPT-2": SHAPES["GPT-2"]}
# With limits that the gradients exceed.
CLIPS = {
    "plain": lambda: 1e-4,
    "groups": lambda: {"*0": 1e-4, "*": 1e-4},
    "Value": lambda: policies.Value(1e-4),
    "AGC": lambda: policies.AGC(1e-4),
    "AdaGC": lambda: policies.AdaGC(warmup=0, max_norm=1e-4),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    add_clock(parser)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"{hardware(options.device, options.clock)}, threads: {options.threads}")
    rows = [[name, *compare(CASES[name], options)] for name in options.only]
    print_table("Step.apply with fused AdamW in fp32, ms (÷ plain)", ["gradients", *CLIPS], rows)


def compare(shapes, options):
    case = Case(shapes, "fp32", options.device)
    for param in case.params:
        nn.init.ones_(param)
    optimizer = torch.optim.AdamW(case.params, fused=True)

    def before(_):
        case.restore()
        for param, grad in zip(case.params, case.grads, strict=True):
            param.grad = grad

    steps = {name: Step(case.model, optimizer, clip=clip()).apply for name, clip in CLIPS.items()}
    wait = torch.cuda.synchronize if options.device.type == "cuda" else lambda: None
    times = race(steps, options.rounds, options.clock, before, wait)
    return [f"{ms(time)} ({time / times['plain']:.2f})" for time in times.values()]


if __name__ == "__main__":
    main()
