"""Real DeepSpeed engines, beside the oracle."""

import gc
import logging
import os
import warnings
from itertools import chain

import torch
import torch.distributed as dist

from harness.device import DEVICE, launcher_variables
from harness.model import Block, Net, loss_of
from harness.oracle import Oracle, sgd
from truestep import Step

PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "bf16, fp32 sums": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}},
    "autocast bf16": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
    "autocast fp16": {"torch_autocast": {"enabled": True, "dtype": "float16"}},
}


def tolerance(precision):
    return 2e-5 if precision == "fp32" else 6e-2 if "bf16" in precision else 8e-3


def load():
    """Import DeepSpeed in a rank that has its process group."""
    os.environ |= {"DS_ACCELERATOR": DEVICE.type, **launcher_variables()}
    import deepspeed

    # Its shared-memory collectives take minutes to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It asks for fp16 instructions, though torch computes in fp16 on any CPU.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", category=FutureWarning)
    return deepspeed


def initialize(net, stage, precision="fp32", *, optimizer=sgd, zero=None, scheduler=None, **config):
    """Its default clipping is left to do harm if it can."""
    # Small buckets and no persistent weights, so that a small model communicates all through its passes.
    small = {"reduce_bucket_size": 200, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 200}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, **small, **(zero or {})},
        **PRECISIONS[precision],
        **config,
    }
    optimizer = optimizer and optimizer([param for param in net.parameters() if param.requires_grad])
    deepspeed = load()
    gc.freeze()  # DeepSpeed and recovery both collect, and would walk all that has been imported each time.
    return deepspeed.initialize(model=net, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def weights_of(engine):
    """The whole master weights. A collective."""
    from deepspeed.utils import safe_get_full_fp32_param

    if not (engine.fp16_enabled() or engine.bfloat16_enabled()):
        return model_weights(engine)
    wrapper, masters = engine.optimizer, {}
    if hasattr(wrapper, "fp32_groups_flat") and not engine.zero_optimization():
        for params, flat in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):
            masters |= dict(zip(params, torch._utils._unflatten_dense_tensors(flat, params), strict=True))
    elif not engine.zero_optimization():
        masters = dict(zip(chain(*wrapper.fp16_groups), chain(*wrapper.fp32_groups), strict=True))
    return {
        name: (masters.get(param, param) if whole is None else whole).detach().clone()
        for name, param in engine.module.named_parameters()
        for whole in [safe_get_full_fp32_param(param) if param.requires_grad else None]
    }


def model_weights(engine):
    """The weights that the forward uses. A collective."""
    with load().zero.GatheredParameters(list(engine.parameters())):
        return {name: param.detach().clone() for name, param in engine.module.named_parameters()}


def share(batch, rows=None):
    rows = rows or [len(batch["tokens"]) // dist.get_world_size()] * dist.get_world_size()
    return {key: value.split(rows)[dist.get_rank()] for key, value in batch.items()}


def small_net(block=Block):
    net = Net(tied=True, block=block)
    del net.blocks["2"], net.blocks["3"]
    return net


def rounded(net, precision):
    """The oracle starts from the weights that the engine holds."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision[:4], torch.float32)
    return net.to(dtype).float()


class Trial:
    """`Step(engine)` and the oracle, side by side."""

    def __init__(
        self, stage, precision="fp32", *, net=None, clip=0.5, optimizer=sgd, loss=None, config=None, **options
    ):
        print(f"ZeRO {stage}, {precision}, {config}, {options}", flush=True)
        self.net = rounded(net or small_net(), precision)
        self.oracle = Oracle(self.net, optimizer, clip=clip if isinstance(clip, float) else None, loss=loss)
        self.engine = initialize(self.net, stage, precision, optimizer=optimizer, **(config or {}))
        self.step, self.tolerance = Step(self.engine, clip=clip, **options), tolerance(precision)

    def loss_fn(self, microbatch):
        return loss_of(self.engine(microbatch["tokens"]), microbatch)

    def take(self, batch, rows=None):
        report = self.step(self.loss_fn, share(batch, rows))
        assert all(param.grad is None for param in self.engine.parameters())
        return report

    def follow(self, batch, rows=None):
        report = self.take(batch, rows)
        self.oracle.follow(report, batch, self.tolerance)
        self.check_weights()
        return report

    def check_weights(self):
        masters = weights_of(self.engine)
        self.oracle.assert_same_change(masters, self.tolerance)
        for name, weight in model_weights(self.engine).items() if self.tolerance > 1e-4 else ():
            assert torch.equal(weight, masters[name].to(weight.dtype)), name
