"""DeepSpeed's engine, as Trainer and Accelerate build it."""

import math
import os
from unittest import mock

import pytest
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, PartialState
from framework_setup import collate, make_model, oracle_of, sgd
from on_accelerate import ROWS, share
from on_sequences import with_ranks_that_differ
from on_trainer import ROWS as TRAINER_ROWS
from on_trainer import logged, make_trainer, windows

from harness.device import DEVICE, ON_GPU
from harness.faults import Fault
from truestep import Step
from truestep.integrations.transformers import Trainer, causal_lm_loss


def on_any_ranks(case):
    """Accelerate finds the ranks of a CPU job only with cpu=True, and then leaves DeepSpeed out."""
    found = mock.Mock(return_value=("gloo", DistributedType.MULTI_CPU))
    return case if ON_GPU else mock.patch.object(PartialState, "_prepare_backend", found)(case)


def config(stage, steps=2):
    del os.environ["ACCELERATE_USE_CPU"]
    os.environ["DS_ACCELERATOR"] = DEVICE.type
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": steps,
        "zero_optimization": {"stage": stage},
    }


def weights_of(model):
    from deepspeed.utils import safe_get_full_fp32_param

    return {name: safe_get_full_fp32_param(param) for name, param in model.named_parameters()}


@on_any_ranks
def case_trainer_recovers_skips_and_resumes():
    options = {"deepspeed": config(2), "use_cpu": False, "save_strategy": "steps", "save_steps": 2}
    model = make_model("gpt2")
    oracle, trainer = oracle_of(model), make_trainer(model, **options)
    Fault(model.transformer.h[0].mlp, "backward", lambda rows: rows > 2 and dist.get_rank() == 1)
    Fault(model.lm_head, "backward", lambda _: trainer.state.global_step == 1 and dist.get_rank() == 1, error=None)
    trainer.train()
    norms = [oracle.step(window)[1] for window in windows()[::2]]
    oracle.assert_same_change(weights_of(model))
    assert logged(trainer, "grad_norm") == pytest.approx([norms[0], math.nan, norms[1]], rel=1e-5, nan_ok=True)
    assert (trainer.last_report.microbatch, trainer.lr_scheduler.last_epoch) == (2, 2)
    dist.barrier()
    model = make_model("gpt2")
    make_trainer(model, **options).train("out/checkpoint-2")
    oracle.assert_same_change(weights_of(model))


@on_any_ranks
def case_trainer_runs_an_override_and_evaluates_in_parts():
    class Passing(Trainer):
        def training_step(self, *args):
            return super().training_step(*args)

    model, rows = make_model("gpt2"), TRAINER_ROWS[:16]
    oracle = oracle_of(model, None)
    trainer = make_trainer(model, Passing, rows, deepspeed=config(3), use_cpu=False, max_grad_norm=0.0)
    trainer.train()
    oracle.step(collate(rows))
    oracle.assert_same_change(weights_of(model))
    whole = trainer.evaluate(rows)["eval_loss"]
    fault = Fault(model.lm_head, "forward", lambda rows: rows > 4 and dist.get_rank() == 1)
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(whole, rel=1e-5)
    assert fault.fired == dist.get_rank()


@on_any_ranks
def case_trainer_runs_two_backwards_where_one_rank_has_no_batch():
    class Halves(Trainer):
        def training_step(self, model, inputs, _):
            for _ in range(2):
                self.accelerator.backward((loss := self.compute_loss(model, self._prepare_inputs(inputs))) / 2)
            return loss.detach()

    oracle, rows = oracle_of(model := make_model("gpt2"), None), TRAINER_ROWS[:12]
    make_trainer(model, Halves, rows, deepspeed=config(2), use_cpu=False, max_grad_norm=0.0).train()
    oracle.step(collate(rows))
    oracle.assert_same_change(weights_of(model))


@on_any_ranks
def case_accelerate():
    model = make_model("llama")
    oracle = oracle_of(model)
    plugin = DeepSpeedPlugin(hf_ds_config=config(3, 1), zero3_init_flag=False)
    accelerator = Accelerator(deepspeed_plugin=plugin)
    engine, optimizer = accelerator.prepare(model, sgd(model.parameters()))
    with Step(engine, optimizer, clip=0.5) as step:
        for _ in range(2):
            oracle.follow(step(causal_lm_loss(engine), share()), collate(ROWS))
    oracle.assert_same_change(weights_of(model))
    accelerator.save_state("saved")
    accelerator.load_state("saved")
    assert Step(engine, optimizer, clip=0.5).state_dict() == step.state_dict()


@on_any_ranks
def case_sorted_rows_on_ranks_that_differ():
    with_ranks_that_differ(deepspeed=config(3), use_cpu=False, weights=weights_of)
