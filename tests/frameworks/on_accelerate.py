"""Step on what `accelerator.prepare` returns."""

import warnings
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from framework_setup import (
    accelerate_as_on_gpus,
    assert_equal,
    collate,
    make_model,
    make_rows,
    oracle_of,
    sgd,
    summed,
    weights_of,
)
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from harness.device import DEVICE, on_device
from harness.faults import Fault
from truestep import Step
from truestep.integrations.transformers import causal_lm_loss

ROWS = make_rows(8)
TOLERANCES = {"no": 2e-5, "bf16": 3e-2, "fp16": 5e-3}


def share():
    return on_device(collate(ROWS[:5] if dist.get_rank() == 0 else ROWS[5:]))


def prepared(precision="no", *, sharded=False, **options):
    if sharded:
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
        )
    accelerator, model = Accelerator(mixed_precision=precision, **options), make_model("llama")
    oracle, optimizer = oracle_of(model), sgd(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    return accelerator, oracle, *accelerator.prepare(model, optimizer, scheduler)


def matches_the_oracle(*, sharded):
    for precision, tolerance in TOLERANCES.items():
        with accelerate_as_on_gpus():
            _, oracle, model, optimizer, _ = prepared(precision, sharded=sharded)
            mlp = getattr(model, "module", model).model.layers[0].mlp
            dtypes = set()
            mlp.register_forward_hook(lambda module, inputs, output, dtypes=dtypes: dtypes.add(output.dtype))
            Fault(mlp, "backward", lambda rows: rows > 2 and dist.get_rank() == 1)
            with Step(model, optimizer, clip=0.5) as step:
                reports = [step(causal_lm_loss(model), share()) for _ in range(3)]
        weights = weights_of(model)
        assert isinstance(mlp.up_proj.weight, DTensor) if sharded else isinstance(model, DistributedDataParallel)
        assert dtypes == {{"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]}
        assert reports[0].retries
        assert [report.loss_scale for report in reports] == ([256, 256, 512] if precision == "fp16" else [1, 1, 1])
        for report in reports:
            oracle.follow(report, collate(ROWS), tolerance)
        oracle.assert_same_change(weights, tolerance)


def case_ddp():
    matches_the_oracle(sharded=False)


def case_fsdp2():
    matches_the_oracle(sharded=True)


def case_a_skip_reaches_the_scaler_and_the_scheduler():
    with accelerate_as_on_gpus(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler.step")
        accelerator, _, model, optimizer, scheduler = prepared("fp16")
        step, before = Step(model, optimizer), weights_of(model)
        fault = Fault(model.module.lm_head, "backward", lambda _: dist.get_rank() == 1, error=None)
        assert not step(causal_lm_loss(model), share()).applied
        scheduler.step()
        assert_equal(weights_of(model), before)
        assert accelerator.optimizer_step_was_skipped
        assert (accelerator.scaler.get_scale(), scheduler.scheduler.last_epoch) == (128, 0)
        fault.remove()
        assert step(causal_lm_loss(model), share()).applied
        scheduler.step()
        assert not accelerator.optimizer_step_was_skipped
        assert scheduler.scheduler.last_epoch == 2  # Accelerate steps it once for each rank.


def case_either_checkpoint_restores_the_loss_scale():
    with accelerate_as_on_gpus():
        accelerator, _, model, optimizer, _ = prepared("fp16")
        step = Step(model, optimizer)

        def scales():
            return [step(causal_lm_loss(model), share()).loss_scale for _ in range(3)]

        scales()
        accelerator.save_state("saved")
        accelerator.wait_for_everyone()
        state, expected = step.state_dict(), scales()
        assert expected == [512, 1024, 1024]
        accelerator.load_state("saved")
        assert scales() == expected
        step.load_state_dict(state)
        assert scales() == expected


def case_own_loop_is_scaled_once():
    with accelerate_as_on_gpus():
        accelerator, oracle, model, optimizer, _ = prepared("fp16")
        step = Step(model, optimizer, clip=0.5)
        for backward in (accelerator.backward, torch.Tensor.backward):
            total, count = summed(model, share())
            backward(step.scale(total))
            oracle.follow(step.apply(count), collate(ROWS), TOLERANCES["fp16"])
        oracle.assert_same_change(weights_of(model), TOLERANCES["fp16"])
        assert accelerator.scaler.scale(torch.tensor(1.0, device=DEVICE)) == 512
        accelerator.backward(summed(model, share())[0])
        with pytest.raises(ValueError, match=r"step.scale\(loss\)"):
            step.apply(1)


def case_master_weights_go_to_the_inner_optimizer():
    accelerator, model = Accelerator(), make_model("llama").bfloat16()
    oracle = oracle_of(model)
    model, optimizer = accelerator.prepare(model, sgd(model.parameters()))
    step = Step(model, optimizer, clip=0.5, grad_dtype=torch.float32)
    oracle.follow(step(causal_lm_loss(model), share()), collate(ROWS), TOLERANCES["bf16"])
    oracle.assert_same_change(step.state_dict()["masters"], TOLERANCES["bf16"])


def case_accumulating_twice_is_refused():
    accelerator, _, model, optimizer, _ = prepared(gradient_accumulation_steps=2)
    step, before = Step(model, optimizer), weights_of(model)
    total, count = summed(model, share())
    accelerator.backward(step.scale(total))
    with pytest.raises(ValueError, match="would divide again"):
        step.apply(count)
    with accelerator.accumulate(model), pytest.raises(ValueError, match=r"remove accumulate\(\)"):
        step(causal_lm_loss(model), share())
    accelerator.sync_gradients = True
    with pytest.raises(ValueError, match="enlarge the batch 2 times"):
        step(causal_lm_loss(model), share())
    assert_equal(weights_of(model), before)
    accelerator.backward(step.scale(summed(model, share())[0]))
    assert step.apply().applied


def case_causal_lm_loss_evaluates_and_needs_labels():
    _, oracle, model, optimizer, _ = prepared()
    step, loss_fn = Step(model, optimizer, microbatch=1), causal_lm_loss(model)
    total, count = summed(oracle.model, collate(ROWS))
    result = step.evaluate(lambda microbatch: {"loss": loss_fn(microbatch)}, share())
    assert result["loss"] == pytest.approx((total / count).item(), rel=1e-5)
    with pytest.raises(ValueError, match="no 'labels'"):
        step(loss_fn, {"input_ids": share()["input_ids"]})


def case_an_untested_version_is_named():
    _, _, model, optimizer, _ = prepared()
    with mock.patch.object(accelerate, "__version__", "9.0.1"):
        with pytest.warns(UserWarning, match=r"accelerate and is tested with .+, not 9.0.1"):
            Step(model, optimizer).close()
        del optimizer._is_overflow
        with pytest.raises(ImportError, match=r"accelerate 9.0.1, whose .* has no _is_overflow. Run: pip install"):
            Step(model, optimizer)
