"""The recorder stands alone, and refuses a library that has renamed what it looks for."""

import ast
import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.fsdp import FullyShardedDataParallel

from harness.ranks import run
from truestep import check
from truestep._check import recorder


def test_it_imports_only_torch_and_itself():
    imported = set()
    for path in Path(recorder.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add("." * node.level or node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == {".", "torch"}


def assert_refused(folder, optimizer, owner, name, library=torch):
    """Renames `owner`'s `name` for one step."""
    names = owner._modules if isinstance(owner, nn.Module) and name in owner._modules else vars(owner)
    names["renamed"] = names.pop(name)
    try:
        with pytest.raises(check.CheckError) as caught, check.recording(folder):
            optimizer.step()
    finally:
        names[name] = names.pop("renamed")
    assert name in str(caught.value)
    assert f"{library.__name__} {library.__version__}" in str(caught.value)


def rename_in_torch(folder):
    checkpointed = checkpoint_wrapper(nn.Linear(2, 2))
    sharded = FullyShardedDataParallel(checkpointed, use_orig_params=True, device_id=torch.device("cpu"))
    compiled = torch.compile(sharded, backend="eager")
    optimizer = torch.optim.SGD(compiled.parameters(), lr=0.1)
    assert_refused(folder, optimizer, checkpointed, "_checkpoint_wrapped_module")
    assert_refused(folder, optimizer, sharded, "_fsdp_wrapped_module")
    assert_refused(folder, optimizer, sharded, "_handle")
    assert_refused(folder, optimizer, compiled, "_orig_mod")
    assert_refused(folder, optimizer, helpers, "_init_optim_state")


def test_a_name_that_torch_has_changed_is_refused(tmp_path):
    run(1, rename_in_torch, tmp_path)


def rename_in_deepspeed(folder):
    os.environ |= {"DS_ACCELERATOR": "cpu", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first, for minutes.
    for stage, name in {2: "single_partition_of_fp32_groups", 3: "fp32_partitioned_groups_flat"}.items():
        model, zero = nn.Linear(2, 2), {"stage": stage, "reduce_bucket_size": 100}
        optimizer = torch.optim.AdamW(model.parameters())
        config = {"train_batch_size": 1, "zero_optimization": zero}
        engine, wrapper, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        assert_refused(folder, optimizer, wrapper, name, deepspeed)
    assert_refused(folder, optimizer, engine.module.weight, "ds_tensor", deepspeed)
    assert_refused(folder, optimizer, deepspeed, "DeepSpeedOptimizer", deepspeed)


@pytest.mark.slow
def test_a_name_that_deepspeed_has_changed_is_refused(tmp_path):
    pytest.importorskip("deepspeed")
    run(1, rename_in_deepspeed, tmp_path)
