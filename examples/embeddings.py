"""Train a text encoder on 1,024 in-batch negatives, with the same result in any memory and on any number of ranks.

    torchrun --nproc-per-node 2 examples/embeddings.py --out out/capped --memory-cap 400
    python examples/embeddings.py --out out/alone
    python examples/finetune_compare.py out/capped out/alone

Each run of words must pick out the run that follows it in the text, among all those of the batch. Dropout is off, so
that runs can be compared. The folder given to --out ends up with the model and each step's report in steps.jsonl.
"""

import argparse
import contextlib
import json
import logging
from pathlib import Path

import _data
import _job
import torch
import transformers
from torch.nn.functional import cross_entropy, normalize
from torch.nn.parallel import DistributedDataParallel

from truestep import Cat, Step

# The first step is small. It allocates the optimizer's state, so that the cap is for the passes alone.
FIRST_BATCH = 8


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, positive = parser.add_argument, _job.at_least(1)
    add("--out", type=Path, required=True, help="a new or empty folder")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="on the Hub, or a folder (%(default)s)")
    add("--data", type=Path, help="UTF-8 text, or a .jsonl file with 'text' (Python's own documentation)")
    add("--steps", type=positive, default=2, help="after a small first one (%(default)s)")
    add("--batch", type=positive, default=1024, help="pairs in a step, over all ranks (%(default)s)")
    add("--length", type=_job.at_least(4), default=12, help="of a text (%(default)s tokens)")
    add("--lr", type=_job.at_least(0.0), default=5e-5, help="AdamW's learning rate (%(default)s)")
    add("--memory-cap", type=positive, metavar="MIB", help="after the first step, the last rank gets this much more")
    return parser.parse_args(argv)


def pairs_of(texts, words):
    """Runs of that many words, each with the next. None is there twice, as it would be its own negative."""
    everything = " ".join(texts).split()
    runs = list(dict.fromkeys(" ".join(everything[at : at + words]) for at in range(0, len(everything), words)))
    return list(zip(runs[::2], runs[1::2], strict=False))


def collate(pairs, tokenizer, length, device):
    options = {"padding": "max_length", "truncation": True, "max_length": length, "return_tensors": "pt"}
    columns = zip(("query", "passage"), zip(*pairs, strict=True), strict=False)
    return {name: tokenizer(list(texts), **options).to(device) for name, texts in columns} or None


def contrast(whole):
    scores = 20 * whole["query"] @ whole["passage"].T
    right = torch.arange(len(scores), device=scores.device)
    return cross_entropy(scores, right), {"accuracy": (scores.argmax(1) == right).float().mean()}


def train(args, device):
    with _job.together():
        if args.out.exists() and any(args.out.iterdir()):
            raise ValueError(f"{args.out} has files already. Give --out a new or empty folder.")
        pairs = pairs_of(_data.read(args.data), args.length // 2)
        if len(pairs) < args.batch:
            raise ValueError(f"The text makes {len(pairs)} pairs. Give --data more of it, or lower --batch.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = transformers.AutoModel.from_pretrained(args.model).to(device).eval()
    wrapped = DistributedDataParallel(model) if _job.ranks() > 1 else model
    step = Step(wrapped, torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True), clip=1.0)

    def embed(tokens):
        hidden = wrapped(**tokens).last_hidden_state
        return normalize((hidden * tokens["attention_mask"][..., None]).sum(1))

    def encode(microbatch):
        return {name: Cat(embed(tokens)) for name, tokens in microbatch.items()}

    cap, lines = _job.MemoryCap(args.memory_cap, device), []
    _job.say("step  pairs      loss       norm  accuracy  microbatch  retries  seconds")
    for index in range(args.steps + 1):
        size = args.batch if index else min(FIRST_BATCH, args.batch)
        share = _data.batch(pairs, 0, size, seed=index)[_job.rank() :: _job.ranks()]
        batch = collate(share, tokenizer, args.length, device)
        with cap.applied() if index else contextlib.nullcontext():
            report = step(encode, batch, objective=contrast)
        lines.append(json.dumps({"step": index, **report.as_dict()}) + "\n")
        numbers = f"{report.loss:9.6f} {report.grad_norm:10.6f} {report.metrics['accuracy']:9.3f}"
        _job.say(f"{index:4} {size:6} {numbers} {report.microbatch:11} {report.retries:8} {report.seconds:8.0f}")
    with _job.together():
        if _job.rank() == 0:
            model.save_pretrained(args.out)
            tokenizer.save_pretrained(args.out)
            (args.out / "steps.jsonl").write_text("".join(lines), encoding="utf-8")


def main(argv=None):
    args = parse(argv)
    logging.basicConfig(format="%(name)s: %(message)s")
    transformers.logging.disable_progress_bar()
    with _job.joined() as device:
        train(args, device)


if __name__ == "__main__":
    main()
