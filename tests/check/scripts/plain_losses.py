"""A DDP loop of two microbatches, with the many ways in which people write a loss."""

import argparse
import contextlib

import plain_model
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        with torch.enable_grad():
            loss = plain_model.loss(own := logits.detach().requires_grad_(), labels)
        ctx.gradient = torch.autograd.grad(loss, own)[0]
        return loss.detach()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.gradient * gradient, None


def each(logits, labels):
    return cross_entropy(logits.transpose(1, 2), labels, reduction="none")


def by_hand(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0] * (labels >= 0)


def total(logits, labels):
    return plain_model.loss(logits, labels, "sum")


def gathered(logits, labels, _):
    parts, targets = ([torch.empty_like(own) for _ in range(dist.get_world_size())] for own in (logits, labels))
    dist.all_gather(parts, logits.detach())
    dist.all_gather(targets, labels)
    parts[dist.get_rank()] = logits
    return plain_model.loss(torch.cat(parts), torch.cat(targets)) * len(parts) / 2


def exchanged(logits, labels, share):
    there = all_to_all_single(torch.empty_like(logits), logits)
    return total(all_to_all_single(torch.empty_like(logits), there), labels) * share


def with_metric(logits, labels, share):
    print(plain_model.loss(logits, labels).item())
    return total(logits, labels) * share


def with_square(logits):
    return functional.mse_loss(logits, torch.zeros_like(logits))


# `share` is the world size over the step's count of targets.
LOSSES = {
    "right": lambda logits, labels, share: total(logits, labels) * share,
    "mean": lambda logits, labels, _: plain_model.loss(logits, labels) / 2,
    "sum": lambda logits, labels, _: total(logits, labels),
    "sum-of-rows": lambda logits, labels, _: total(logits, labels) / len(labels) / 2,
    "masked": lambda logits, labels, share: (each(logits, labels.clamp(min=0)) * (labels >= 0)).sum() * share,
    "masked-mean": lambda logits, labels, _: each(logits, labels).sum() / (labels >= 0).sum() / 2,
    "sequences": lambda logits, labels, _: (each(logits, labels).sum(1) / (labels >= 0).sum(1)).mean() / 2,
    "looped": lambda logits, labels, _: torch.stack([*map(cross_entropy, logits, labels)]).mean() / 2,
    "chunks": lambda logits, labels, share: sum(map(total, logits.chunk(3, 1), labels.chunk(3, 1))) * share,
    "heads": lambda logits, labels, _: sum(plain_model.loss(logits[:, :-n], labels[:, n:]) for n in (1, 2)) / 2,
    "two-terms": lambda logits, labels, share: total(logits, labels) * share + 0.5 * with_square(logits) / 2,
    "consistent": lambda logits, labels, share: (
        total(logits, labels) * share + functional.mse_loss(logits, logits.roll(1, 0)) / 8
    ),
    "halves": lambda logits, labels, share: 0.5 * total(logits, labels) * share + 0.5 * with_square(logits) / 2,
    "twice": lambda logits, labels, _: (plain_model.loss(logits, labels) + plain_model.loss(-logits, labels)) / 2,
    "z-loss": lambda logits, labels, share: total(logits, labels) * share + logits[labels >= 0].square().mean(),
    "term-off": lambda logits, labels, share: total(logits, labels) * share + 0 * with_square(logits),
    "metric": with_metric,
    "by-hand": lambda logits, labels, share: by_hand(logits, labels).sum() * share,
    "by-hand-mean": lambda logits, labels, _: by_hand(logits, labels).sum() / (labels >= 0).sum() / 2,
    "recomputed": lambda logits, labels, share: checkpoint(total, logits, labels, use_reentrant=False) * share,
    "reentrant": lambda logits, labels, share: checkpoint(total, logits, labels, use_reentrant=True) * share,
    "fused": lambda logits, labels, _: Fused.apply(logits, labels) / 2,
    "fused-and-more": lambda logits, labels, _: (Fused.apply(logits, labels) + with_square(logits)) / 2,
    "gathered": gathered,
    "exchanged": exchanged,
}


def main(argv=None):
    parser = argparse.ArgumentParser()
    for name, default in {"loss": "right", "loop": "", "factor": 1.0}.items():
        parser.add_argument(f"--{name}", default=default, type=type(default))
    parser.add_argument("--even", action="store_true")
    args, rank, world = parser.parse_args(argv), dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(plain_model.VOCABULARY, 8), nn.Dropout(0.1), nn.Linear(8, plain_model.VOCABULARY)
    )
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank)
    for index in range(3):
        tokens, labels = plain_model.rows(index)
        for row, length in enumerate([] if args.even else [2, 3, 9, 4, 5, 9, 9, 8]):
            labels[row, length:] = -100
        share = world / (labels >= 0).sum()
        pieces = list(zip(*(own.chunk(world)[rank].chunk(2) for own in (tokens, labels)), strict=True))
        if args.loop == "regrouped":
            pieces, share = [(tokens[rows], labels[rows]) for rows in torch.randperm(8).chunk(2)], share / world
        if args.loop == "warm-up" and not index:
            pieces.insert(0, plain_model.rows(9))
        for number, (inputs, targets) in enumerate(pieces, 1 - len(pieces)):
            if args.loop == "own-rank":
                share = 1 / (labels.chunk(world)[rank] >= 0).sum()
            with model.no_sync() if number else contextlib.nullcontext():
                loss = LOSSES[args.loss](model(inputs), targets, share) * args.factor
                if not (args.loop == "last-only" and number):
                    loss.backward()
            if number == (-1 if args.loop == "lost" else -2):
                optimizer.zero_grad()
        if args.loop == "masked":
            model.module[2].weight.grad[::2] = 0
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
