"""The names of the classes that truestep extends as it is imported, and Dynamo's mark."""

from truestep._compat.deepspeed_names import DEEPSPEED
from truestep._compat.framework_names import ACCELERATE, LIGHTNING
from truestep._compat.names import Owner, names
from truestep._compat.torch_names import TORCH

OPTIMIZER = Owner(TORCH, "torch.optim.optimizer:Optimizer", names("override", "state_dict load_state_dict", "hint"))
LOAD_PLANNER = Owner(
    TORCH,
    "torch.distributed.checkpoint.default_planner:DefaultLoadPlanner",
    names("override", "set_up_planner resolve_tensor commit_tensor", "hint"),
)
# Dynamo does not inline a function that has it.
DYNAMO = Owner(TORCH, "torch._dynamo.symbolic_convert", names("create", "_torchdynamo_disable", "hint"))

ACCELERATOR = Owner(
    ACCELERATE,
    "accelerate.accelerator:Accelerator",
    names("override", "save_state load_state"),
    names("patch", "_custom_objects", "sometimes"),
)
SHARDED_LOADER = Owner(ACCELERATE, "accelerate.data_loader:DataLoaderShard", names("override", "__iter__"))
DISPATCHING_LOADER = Owner(ACCELERATE, "accelerate.data_loader:DataLoaderDispatcher", names("override", "__iter__"))

CHECKPOINT_CONNECTOR = Owner(
    LIGHTNING,
    "lightning.pytorch.trainer.connectors.checkpoint_connector:_CheckpointConnector",
    names("override", "dump_checkpoint resume_start restore_training_state"),
)
FETCHER = Owner(LIGHTNING, "lightning.pytorch.loops.fetchers:_DataFetcher", names("override", "__next__ teardown"))
TRAINED_MODULE = Owner(LIGHTNING, "lightning.pytorch.core.module:LightningModule", names("patch", "training_step"))

ENGINE = Owner(
    DEEPSPEED, "deepspeed.runtime.engine:DeepSpeedEngine", names("override", "save_checkpoint load_checkpoint")
)
