"""Fine-tune a Hugging Face causal language model, with the same result on any layout.

    python examples/finetune.py --out out/alone
    torchrun --nproc-per-node 2 examples/finetune.py --out out/sharded --layout fsdp --data notes.txt

The folder given to --out ends up with the model, for `from_pretrained`, and each step's report in steps.jsonl.
It trains on the GPUs if there are any, and ranks share one if need be. CUDA_VISIBLE_DEVICES= keeps it on the CPU.
"""

import argparse
import contextlib
import logging
from pathlib import Path

import _data
import _job
import _layouts
import _output
import torch
import transformers
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy

from truestep import Mean, Pipeline, Sequences, Step, Sum

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, whole, positive = parser.add_argument, _job.at_least(0), _job.at_least(1)
    add("--out", type=Path, required=True, help="a new or empty folder that every rank can reach")
    add("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder (%(default)s)")
    add("--data", type=Path, help=".txt (a row to a paragraph), .jsonl, .json or .csv (Python's own documentation)")
    add("--field", default="text", help="the JSON field or CSV column with the text (%(default)s)")
    add("--layout", choices=_layouts.NAMES, default="fsdp", help="how the ranks share the work (%(default)s)")
    add("--steps", type=positive, default=100, help="counted from the start, also when resuming (%(default)s)")
    add("--batch", type=positive, default=16, help="rows in a step, over all ranks (%(default)s)")
    add("--length", type=positive, default=128, help="longer rows are cut into several (%(default)s tokens)")
    add("--microbatch", type=positive, help="the most rows in a forward pass, unsorted (sorted and trimmed to fit)")
    add("--lr", type=_job.at_least(0.0), default=5e-5, help="AdamW's learning rate (%(default)s)")
    add("--clip", type=_job.at_least(0.0), default=1.0, help="the limit on the gradient's norm (%(default)s)")
    add("--precision", choices=DTYPES, default="fp32", help="of the weights; gradients are fp32 (%(default)s)")
    add("--no-dropout", action="store_true", help="needed to compare layouts, whose random masks differ")
    add("--seed", type=whole, default=0, help="for dropout and the order of the rows (%(default)s)")
    add("--memory-cap", type=positive, metavar="MIB", help="after a step, the last rank gets only this much more")
    add("--tensorboard", type=Path, metavar="DIR", help="log every report there too")
    add("--save-every", type=whole, default=100, metavar="N", help="steps to a checkpoint, 0 for none (%(default)s)")
    add("--resume", action="store_true", help="go on from --out, which must be your own: torch unpickles checkpoints")
    return parser.parse_args(argv)


def token_loss(output, microbatch):
    labels = microbatch["labels"]
    total = cross_entropy(output.logits.float().flatten(0, 1), labels.flatten(), reduction="sum")
    sizes = {"computed_tokens": Sum(labels.numel()), "padded_tokens": Sum(len(labels) * microbatch["width"])}
    return Mean(total, count=(labels != -100).sum()), sizes


def adamw(model, lr):
    # A fused kernel takes DTensors or plain tensors, but not both at once, and tensor parallel leaves both.
    groups = [[p for p in model.parameters() if isinstance(p, DTensor) == sharded] for sharded in (True, False)]
    return torch.optim.AdamW([{"params": group} for group in groups if group], lr=lr, fused=True)


def train(args, device):
    with _job.together():
        texts = _data.read(args.data, args.field)
        output = _output.Output(args, texts)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        rows = _data.tokenize(texts, tokenizer, args.length)
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[args.precision])
        _layouts.check(model.config, args.layout, args.length)
    model.train(not args.no_dropout)
    placed = _layouts.lay_out(model, args.layout, device)
    optimizer = adamw(model, args.lr)
    step = Step(
        placed.model,
        optimizer,
        layout=placed.layout,
        microbatch=args.microbatch or "auto",
        split=None if args.microbatch else Sequences("mask", ["tokens", "labels"]),
        clip=args.clip,
        grad_dtype=torch.float32,
        loss_scale="dynamic" if args.precision == "fp16" else None,
    )

    def forward_and_loss(microbatch):
        return token_loss(placed.model(microbatch["tokens"], use_cache=False), microbatch)

    loss_fn = token_loss if isinstance(placed.model, Pipeline) else forward_and_loss
    start, cap = output.resume(model, optimizer, step), _job.MemoryCap(args.memory_cap, device)
    _job.say(f"{len(rows):,} rows, {placed.description}.")
    with step, output.logging(start) as log:
        for index in range(start, args.steps):
            share = _data.batch(rows, index, args.batch, args.seed)[placed.data_rank :: placed.data_ranks]
            # With a seed for each step, a checkpoint needs no random state.
            torch.manual_seed(hash((args.seed, index, placed.random_stream)))
            with cap.applied() if index > start else contextlib.nullcontext():
                report = step(loss_fn, _data.padded(share, device))
            done = index + 1
            log(done, report)
            if args.save_every and (done % args.save_every == 0 or done == args.steps):
                output.checkpoint(done, model, optimizer, step)
    output.export(model, tokenizer)


def main(argv=None):
    args = parse(argv)
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("truestep").setLevel(logging.INFO)
    transformers.logging.disable_progress_bar()
    with _job.joined() as device:
        train(args, device)


if __name__ == "__main__":
    main()
