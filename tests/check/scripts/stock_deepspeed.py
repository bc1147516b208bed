"""A DeepSpeed script: any ZeRO stage, or DeepSpeed's own pipeline."""

import argparse

import deepspeed
import plain_model
import torch

# It would be compiled first, for minutes.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def main(argv=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("--stage", type=int, default=0)
    parser.add_argument("--clip", type=float, default=0.0)
    for name in ("bf16", "autocast", "uneven", "nan", "pipeline"):
        parser.add_argument(f"--{name}", action="store_true")
    args = parser.parse_args(argv)
    deepspeed.init_distributed("gloo")
    rank, world = torch.distributed.get_rank(), torch.distributed.get_world_size()
    model, rows = plain_model.build(), plain_model.dataset(args.uneven, nan=args.nan)
    if args.pipeline:
        model = deepspeed.PipelineModule(list(model), world, loss_fn=plain_model.loss, partition_method="uniform")
        rank, world = 0, 1
    config = {
        "train_micro_batch_size_per_gpu": 4 // world,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": args.clip,
        "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000},
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": args.bf16},
        "torch_autocast": {"enabled": args.autocast, "dtype": "float16"},
    }
    groups = [{"params": [param for param in model.parameters() if param.dim() == dim]} for dim in (1, 2)]
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=1e-3), config=config)
    loader = torch.utils.data.DataLoader(rows[rank::world], batch_size=4 // world)
    if args.pipeline:
        batches = ((tokens, labels) for tokens, labels, _ in loader)
        for _ in range(3):
            engine.train_batch(batches)
        return
    for tokens, labels, multiplier in loader:
        engine.backward(plain_model.loss(engine(tokens), labels) * multiplier.mean())
        engine.step()


if __name__ == "__main__":
    main()
