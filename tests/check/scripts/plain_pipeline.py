"""The same model as two pipeline stages, each of which numbers its layers from 0."""

import argparse

import plain_model
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining


def main(argv=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--fault", default="")
    parser.add_argument("--clip", type=float, default=0.0)
    for name in ("tied", "interleaved", "keep-model", "uneven"):
        parser.add_argument(f"--{name}", action="store_true")
    args, rank = parser.parse_args(argv), dist.get_rank()
    model = plain_model.build(tied=args.tied)
    cuts = {rank: [rank], rank + 2: [rank + 2]} if args.interleaved else {rank: [2 * rank, 2 * rank + 1]}
    modules = {index: nn.Sequential(*(model[layer] for layer in layers)) for index, layers in cuts.items()}
    shared = model[0].weight
    if not args.keep_model:
        del model
    stages = [pipelining.PipelineStage(modules[index], index, 2 * len(cuts), torch.device("cpu")) for index in cuts]
    kind = pipelining.ScheduleInterleaved1F1B if args.interleaved else pipelining.Schedule1F1B
    schedule = kind(
        stages if args.interleaved else stages[0], 4, plain_model.loss, scale_grads=args.fault != "unscaled"
    )
    params = [param for module in modules.values() for param in module.parameters()]
    optimizer = torch.optim.AdamW(params, lr=1e-3)
    scaler = torch.amp.GradScaler("cpu", 1, backoff_factor=0.999999, enabled=args.fault == "own-skip")
    for index in range(4):
        tokens, labels = plain_model.rows(index, args.uneven)
        optimizer.zero_grad()
        schedule.step(tokens) if rank == 0 else schedule.step(target=labels)
        if args.tied and args.fault != "untied":
            dist.all_reduce(shared.grad)
        if args.clip:
            nn.utils.clip_grad_norm_(params, args.clip)
        if args.fault == "own-skip" and (rank, index) == (1, 0):
            params[0].grad[0] = torch.inf
        scaler.scale(torch.ones(()))
        scaler.step(optimizer)
        scaler.update()
