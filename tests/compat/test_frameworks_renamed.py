"""Each private name of DeepSpeed and the frameworks, renamed in turn."""

import gc
import importlib.util
import os
from functools import partial
from unittest import mock

import pytest
import torch
from renaming import OF_TORCH, Renamer

from harness.device import launcher_variables
from harness.model import Net
from harness.oracle import sgd
from harness.ranks import run
from truestep import Layout, Step
from truestep._compat import deepspeed_names, framework_names, names

LIBRARIES = (
    deepspeed_names.DEEPSPEED,
    framework_names.ACCELERATE,
    framework_names.LIGHTNING,
    framework_names.TRANSFORMERS,
)
MISSING = [library.package for library in LIBRARIES if not importlib.util.find_spec(library.package)]


def build(*arguments):
    Step(*arguments).close()


def initialize(stage, optimizer=sgd, **config):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    net = Net()
    config |= {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
    config |= {"zero_optimization": {"stage": stage, "reduce_bucket_size": 200}}
    return deepspeed.initialize(model=net, optimizer=optimizer(net.parameters()), config=config)[0]


def with_deepspeed(renamer):
    import deepspeed
    from accelerate.utils import DeepSpeedOptimizerWrapper

    fp16, wide = {"enabled": True}, {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    with mock.patch.object(deepspeed.runtime.engine, "FusedAdam", torch.optim.Adam):  # Its own has to be compiled.
        fused = initialize(0, torch.optim.Adam, fp16=fp16)
    for engine in (fused, initialize(0, fp16=fp16), initialize(1, **wide), initialize(2), initialize(3)):
        renamer(partial(Layout, engine))
    wrapper = DeepSpeedOptimizerWrapper(engine.optimizer)
    with mock.patch.object(wrapper, "accelerator_state", mock.Mock(**{"distributed_type.value": "DEEPSPEED"})):
        renamer(partial(build, engine, wrapper))


def with_transformers(renamer, folder):
    import transformers

    from truestep.integrations.transformers import Trainer

    arguments, net = transformers.TrainingArguments(folder, use_cpu=True), Net()
    renamer(partial(Trainer, net, arguments), collective=False)
    return Trainer(net, arguments).accelerator


def with_lightning(renamer):
    import lightning
    import pytorch_lightning
    from lightning.pytorch.core.optimizer import LightningOptimizer
    from lightning.pytorch.plugins.precision import MixedPrecision

    from truestep.integrations.lightning import TruestepPrecision

    module = lightning.LightningModule()
    module.net, module.automatic_optimization = Net(), False
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    module.trainer = lightning.Trainer(accelerator="cpu", devices=1, plugins=plugin, logger=False)
    module.trainer.strategy.connect(module)
    optimizer = LightningOptimizer._to_lightning_optimizer(sgd(module.parameters()), module.trainer.strategy)
    renamer(partial(build, module, optimizer))
    renamer(lambda: TruestepPrecision().connect(module, [], []), collective=False)
    with pytest.raises(TypeError, match=r"pytorch_lightning package. Install lightning"):
        build(module, pytorch_lightning.core.optimizer.LightningOptimizer(sgd(module.parameters())))


def rename_each(folder):
    os.environ |= {"DS_ACCELERATOR": "cpu", **launcher_variables()}
    # The group exists already, so nothing listens on this port.
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    renamer = Renamer([owner for owner in names.OWNERS if owner not in OF_TORCH])
    accelerator, net = with_transformers(renamer, folder), Net()
    gc.freeze()  # DeepSpeed collects, and would walk all that has been imported each time.
    renamer(partial(build, net, accelerator.prepare(sgd(net.parameters()))))
    with_lightning(renamer)
    with_deepspeed(renamer)
    renamer.assert_none_is_left()


@pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)}")
def test_each_name_that_is_renamed_is_refused(tmp_path):
    run(2, rename_each, tmp_path, timeout=300, frameworks=True)
