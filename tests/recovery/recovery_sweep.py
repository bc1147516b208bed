"""Runs out of memory at every part of the model, in every phase, on every rank, and compares with one process.

    PYTHONPATH=tests python tests/recovery/recovery_sweep.py

A run is one failure and its recovery. Each model takes four steps with one run in each: at step 0 and later, in the
first microbatch and the second.
"""

import contextlib
import io
import itertools
import statistics
import time
from functools import partial

from recovery_trials import PHASES, Strike, Trial
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from harness import layouts
from harness.model import BLOCKS, Block
from harness.ranks import run

PARTS = ("embed", *(f"blocks.{index}" for index in range(BLOCKS)), "head")


def prefetching(net):
    setup, blocks = layouts.fsdp(net), list(net.blocks.values())
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 : index + 3])
        block.set_modules_to_backward_prefetch(blocks[max(index - 2, 0) : index][::-1])
    return setup


def checkpointed(net):
    names = [name for name, _ in net.named_parameters(remove_duplicate=False)]
    apply_activation_checkpointing(net, check_fn=lambda module: isinstance(module, Block))
    setup = layouts.fsdp(net)
    setup.read_weights = lambda: dict(zip(names, layouts.whole_weights(net).values(), strict=True))
    return setup


SWEPT = {
    (2, "unwrapped"): layouts.unwrapped,
    (2, "ddp"): layouts.ddp,
    (2, "fsdp"): layouts.fsdp,
    (2, "fsdp, prefetching"): prefetching,
    (2, "fsdp, checkpointed"): checkpointed,
    (2, "fsdp, kept gathered"): partial(layouts.fsdp, reshard_after_forward=False),
    (2, "tp"): layouts.tp,
    (2, "1f1b"): layouts.pipeline,
    (4, "ddp"): layouts.ddp,
    (4, "hsdp"): layouts.hsdp,
    (4, "fsdp × tp"): layouts.fsdp_tp,
    (4, "1f1b × fsdp"): partial(layouts.pipeline, data="fsdp"),
}


def cases(world, name):
    """Each part, phase and rank. The stages of a pipeline hold half of the parts each."""
    return [
        (part, phase, rank)
        for (index, part), phase, rank in itertools.product(enumerate(PARTS), PHASES, range(world))
        if "1f1b" not in name or index * 2 // len(PARTS) == rank * 2 // world
    ]


def run_cases(key, chosen, steps=4):
    """On one rank. Returns the seconds that each run took."""
    seconds = []
    for number, (part, phase, rank) in enumerate(chosen):
        trial = Trial(SWEPT[key])
        with trial.step:
            for step in range(steps):
                print(key, part, phase, f"rank {rank}, step {step}", flush=True)
                started = time.monotonic()
                microbatch = (number + step) % 2
                with Strike(trial.part(part), phase, [rank], at=[microbatch]):
                    # A pipeline runs two microbatches at the least, and those of two rows could not shrink.
                    report = trial.follow(rows=3 if "1f1b" in key[1] else 2 + microbatch)
                assert (report.retries, report.microbatch) == (1, 1)
                seconds.append(time.monotonic() - started)
            trial.check_weights()
    return seconds


def main():
    total = 0
    for key in SWEPT:
        with contextlib.redirect_stdout(io.StringIO()):  # A failure brings the ranks' output with it.
            seconds = run(key[0], run_cases, key, cases(*key), timeout=1200)[0]
        total += len(seconds)
        print(f"{key[0]} ranks, {key[1]}: {len(seconds)} runs, median {statistics.median(seconds):.2f} s", flush=True)
    print(f"{total} runs, none hung, none wrong")


if __name__ == "__main__":
    main()
