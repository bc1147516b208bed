"""What a Step hears from the loaders and checkpoints of Accelerate, Lightning and DeepSpeed. It imports none."""

from truestep._frameworks import accelerate, deepspeed, lightning  # noqa: F401 (each extends its framework)
