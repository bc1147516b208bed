"""The norm in DeepSpeed's own loop, what is refused, and the example."""

import importlib.util
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from deepspeed_cases import Trial, initialize, load, rounded, share, small_net, tolerance, weights_of
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from harness.model import make_batch, summed_loss
from harness.oracle import Oracle, sgd
from harness.ranks import run
from truestep import LayoutError, Step, clip_grad_norm_, grad_norm, grad_stats
from truestep._engines.deepspeed.masters import slot_in, views

needs_deepspeed = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")
ROOT = Path(__file__).parents[2]


def own_loop():
    cases = [(stage, precision) for stage in range(4) for precision in ("fp32", "autocast fp16")]
    for stage, precision in [*cases, (1, "bf16, fp32 sums"), (2, "fp16"), (3, "bf16")]:
        print(stage, precision)
        net, batch, close = rounded(small_net(), precision), make_batch(4), tolerance(precision)
        # The limit is above DeepSpeed's default of 1, and the gradient above both.
        oracle = Oracle(net, clip=2.0, loss=lambda model, rows: (summed_loss(model(rows["tokens"]), rows["labels"]), 4))
        engine = initialize(net, stage, precision, gradient_accumulation_steps=2)
        for scaler in (engine.torch_autocast_z0_gradscaler, getattr(engine.optimizer, "torch_autocast_gradscaler", 0)):
            if scaler:
                scaler._init_scale = 256.0
        (oracle.loss(oracle.model, batch)[0] / 4).backward()
        wanted = {name: param.grad.clone() for name, param in oracle.model.named_parameters()}
        whole = torch.cat([grad.flatten() for grad in wanted.values()])
        for tokens, labels in zip(*(share(batch)[key].split(1) for key in ("tokens", "labels")), strict=True):
            engine.backward(summed_loss(engine(tokens), labels))
            if engine.is_gradient_accumulation_boundary():
                assert grad_norm(engine, torch.inf).item() == pytest.approx(whole.abs().max().item(), rel=close)
                norms = grad_stats(engine).norms
                assert norms == pytest.approx({name: grad.norm().item() for name, grad in wanted.items()}, rel=close)
                assert clip_grad_norm_(engine, 2.0).item() == pytest.approx(whole.norm().item(), rel=close)
                assert grad_norm(engine).item() == pytest.approx(2.0, rel=close)
            else:
                with pytest.raises(RuntimeError, match="has not reduced these gradients yet"):
                    grad_norm(engine)
            engine.step()
        oracle.step(batch)
        oracle.assert_same_change(weights_of(engine), close)


def refusals():
    deepspeed, trial = load(), Trial(2)
    engine = trial.engine
    for call in (lambda: clip_grad_norm_(engine.parameters(), 1), lambda: Step(engine.module, engine.basic_optimizer)):
        with pytest.raises(LayoutError, match="Pass the engine"):
            call()
    with pytest.raises(ValueError, match="steps its own optimizer"):
        Step(engine, sgd(engine.parameters()))
    with pytest.raises(ValueError, match="grad_accum_dtype"):
        Step(engine, reduce_dtype=torch.bfloat16)
    for call in (lambda: trial.step.scale(torch.ones(())), trial.step.apply):
        with pytest.raises(ValueError, match=r"scale\(\) and apply\(\) cannot"):
            call()

    installed, deepspeed.__version__ = deepspeed.__version__, "0.21.0"
    with pytest.warns(UserWarning, match="not 0.21.0"):
        Step(engine, engine.optimizer)
    deepspeed.__version__ = "0.16.9"
    with pytest.raises(ValueError, match=r"not 0\.16\.9"):
        Step(engine)
    deepspeed.__version__ = installed
    compute_grad_norm = vars(engine.optimizer).pop("compute_grad_norm")
    with pytest.raises(ImportError, match="DeepSpeedZeroOptimizer has no compute_grad_norm"):
        trial.take(make_batch(2))
    engine.optimizer.compute_grad_norm = compute_grad_norm
    trial.follow(make_batch(2))

    offload = {"zero": {"offload_optimizer": {"device": "cpu"}}, "zero_force_ds_cpu_optimizer": False}
    refused = {
        "offload_optimizer": lambda: initialize(small_net(), 2, **offload),
        "Adafactor at ZeRO 1": lambda: initialize(small_net(), 1, optimizer=torch.optim.Adafactor),
        "MoE layers": lambda: initialize(deepspeed.moe.layer.MoE(8, nn.Linear(8, 8), num_experts=2, ep_size=2), 0),
        "PipelineEngine": lambda: initialize(deepspeed.PipelineModule([nn.Linear(2, 2), nn.Linear(2, 2)], 2), 0),
    }
    for name, build in refused.items():
        engine = build()
        with pytest.raises(ValueError, match=name):
            Step(engine)


def the_manual(folder):
    os.chdir(folder)
    load()
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deepspeed.md").read_text(), re.DOTALL)
    names = {}
    for block in blocks:
        exec(block, names)
    assert names["report"].applied
    assert names["engine"].global_steps == 2
    norms = [None, None]
    dist.all_gather_object(norms, (names["report"].grad_norm, names["norm"].item()))
    assert norms[0] == norms[1]


def the_example():
    load()
    losses = runpy.run_path(str(ROOT / "examples/deepspeed_zero.py"))["train"](stage=3, steps=12)
    assert losses[-1] < losses[0] / 2


def not_imported():
    Step(nn.Linear(1, 1))
    assert "deepspeed" not in sys.modules


def test_a_step_does_not_import_deepspeed():
    run(2, not_imported)


@needs_deepspeed
@pytest.mark.parametrize("case", [pytest.param(own_loop, marks=pytest.mark.slow), the_example, refusals])
def test_on_two_ranks(case):
    run(2, case, frameworks=True, timeout=400)


@needs_deepspeed
def test_the_manual(tmp_path):
    run(2, the_manual, tmp_path, frameworks=True)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.integers(1, 5))
def test_the_ranks_slots_cover_each_parameter_once(sizes, ranks):
    count = -(-sum(sizes) // ranks)
    row = torch.arange(count * ranks)
    params = row[: sum(sizes)].split(sizes)
    found = [[] for _ in params]
    for rank in range(ranks):
        slots = [slot_in(param, sum(sizes[:i]), len(param), rank * count, count) for i, param in enumerate(params)]
        lengths = [slot.length for slot in slots]
        pieces = views(slots, row[rank * count : (rank + 1) * count].split([*lengths, count - sum(lengths)]))
        for seen, slot in zip(found, slots, strict=True):
            if slot.length:
                assert slot.start == len(seen)
                seen += pieces[id(slot.param)].tolist()
    assert found == [param.tolist() for param in params]
