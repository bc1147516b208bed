"""Train a small model under DeepSpeed's ZeRO, on rows of uneven length.

    torchrun --nproc-per-node 2 examples/deepspeed_zero.py --stage 3

Without a GPU, set DS_ACCELERATOR=cpu. DeepSpeed then compiles an extension on its first run, which takes minutes.
"""

import argparse

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy

from truestep import Mean, Step

VOCABULARY, LENGTH = 32, 16


def make_batch(rows: int, device: torch.device) -> dict[str, torch.Tensor]:
    """Each token's label is the next in the vocabulary. Each row is padded from a place of its own."""
    tokens = torch.randint(VOCABULARY, (rows, LENGTH))
    padding = torch.arange(LENGTH) >= torch.randint(1, LENGTH + 1, (rows, 1))
    return {"tokens": tokens.to(device), "labels": ((tokens + 1) % VOCABULARY).masked_fill(padding, -100).to(device)}


def train(stage: int, steps: int) -> list[float]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, VOCABULARY))
    config = {
        # DeepSpeed requires a batch size. The step chooses the microbatches.
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6},
        "bf16": {"enabled": True},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), 0.01), config=config)
    step = Step(engine, clip=1.0)

    def loss_fn(microbatch: dict[str, torch.Tensor]) -> Mean:
        logits, labels = engine(microbatch["tokens"]).float(), microbatch["labels"]
        total = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return Mean(total, count=(labels != -100).sum())

    torch.manual_seed(1 + dist.get_rank())
    losses = []
    for _ in range(steps):
        report = step(loss_fn, make_batch(8, engine.device))
        losses.append(report.loss)
        if dist.get_rank() == 0:
            print(f"step {engine.global_steps}: loss {report.loss:.3f}, norm {report.grad_norm:.3f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small model under DeepSpeed's ZeRO.")
    parser.add_argument("--stage", type=int, choices=range(4), default=2)
    parser.add_argument("--steps", type=int, default=20)
    train(**vars(parser.parse_args()))
    dist.destroy_process_group()
