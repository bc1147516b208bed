"""The recipe of docs/layouts.md trains torchtitan's Llama as one process does."""

import copy
import importlib.util

import pytest
import torch
import torch.distributed as dist
from test_layout_recipes import BLOCKS

from harness.faults import out_of_memory
from harness.model import summed_loss
from harness.oracle import Oracle, whole_weights
from harness.ranks import run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("torchtitan"), reason="needs the torchtitan extra"),
]


def debug_config():
    """As torchtitan has it, but in fp32, and with its other attention: FlexAttention has no backward on the CPU."""
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.llama3 import config_registry, model

    config = config_registry.llama3_debugmodel()
    config.training.mixed_precision_param = "float32"
    config.training.seq_len, config.debug.seed = 8, 0
    # With the usual eps, Adam's first step is the gradient's sign, which hides a wrong scale and magnifies rounding.
    config.optimizer.param_groups[0].optimizer_kwargs |= {"eps": 1e-2, "lr": 0.05}
    for layer in config.model_spec.model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    model.Llama3Model.get_attention_masks = lambda self, positions: None
    return config


def batch_of(rows, seed):
    text = torch.randint(2048, (rows, 9), generator=torch.Generator().manual_seed(seed))
    labels = text[:, 1:].masked_fill(torch.arange(8) < torch.arange(rows)[:, None], -100)
    return {"input": text[:, :-1], "positions": torch.arange(8).repeat(rows, 1), "labels": labels}


def whole_loss(model, batch):
    return summed_loss(model(batch["input"], batch["positions"]), batch["labels"]), (batch["labels"] != -100).sum()


def weights_of(model):
    return {name.replace("._checkpoint_wrapped_module", ""): each for name, each in whole_weights(model).items()}


def follow_recipe():
    from torchtitan.distributed import parallel_dims
    from torchtitan.models.llama3 import config_registry

    config, rank = debug_config(), dist.get_rank()
    plain = copy.deepcopy(config.model_spec.model).build()
    plain.init_weights()
    parallel_dims.device_type, config_registry.llama3_debugmodel = "cpu", lambda: config
    exec(BLOCKS["torchtitan"], names := {"device": torch.device("cpu")})
    model, (inner,) = names["model"], names["optimizers"]
    for name, weight in weights_of(model).items():
        plain.get_parameter(name).data = weight
    settings = config.optimizer.param_groups[0].optimizer_kwargs
    oracle = Oracle(plain, lambda params: torch.optim.AdamW(params, **settings), config.training.max_norm, whole_loss)

    def fail(grad):
        if rank == 1 and seed == 1 and len(grad) > 2:
            raise out_of_memory()

    def arm(_, __, output):
        if output.requires_grad:
            output.register_hook(fail)

    model.layers["3"].register_forward_hook(arm)
    retries = []
    for seed in range(3):
        batch, oracle.optimizer.param_groups[0]["lr"] = batch_of(5, seed), inner.param_groups[0]["lr"]
        share = {key: rows.chunk(2)[names["dims"].get_mesh("batch").get_local_rank()] for key, rows in batch.items()}
        report = names["train_step"](share, share.pop("labels"))
        retries.append(report.retries)
        oracle.follow(report, batch)
    assert retries == [0, 1, 0]
    oracle.assert_same_change(weights_of(model))


def test_llama_under_fsdp2_and_tensor_parallelism_with_a_recovery():
    run(4, follow_recipe, timeout=500)
