"""What the config states is honoured or refused, and what the engine's checkpoints bring back."""

import importlib.util
from functools import partial

import pytest
import torch
from deepspeed_cases import Trial, initialize, model_weights, small_net, weights_of
from torch.optim.optimizer import register_optimizer_step_pre_hook

from harness.model import make_batch
from harness.oracle import Oracle
from harness.ranks import run
from truestep import Step, Sum, policies
from truestep._engines.deepspeed.elementwise import needs_whole_weights


class Trusting(torch.optim.SGD):
    """With `trust`, it moves each weight by a part of its norm."""

    def __init__(self, params, trust, lr=0.1):
        super().__init__(params, lr=lr)
        self.trust = trust

    @torch.no_grad()
    def step(self, closure=None):
        for param in (param for group in self.param_groups for param in group["params"] if self.trust):
            param.grad.mul_(param.norm() / param.grad.norm())
        super().step()


class OfAModel(Trusting):
    def __init__(self, model):
        super().__init__(model, trust=len(model) == 1)
        model[0].shape  # noqa: B018 (a group has none)


class LambdaNoise(torch.optim.SGD):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.grad.add_(torch.randn_like(param))
        super().step()


class Wrapping(torch.optim.Optimizer):
    def __init__(self, params, inner):
        self.inner = inner(params)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        self.inner.step()


class MyShampoo(torch.optim.SGD):
    pass


def test_an_optimizer_is_judged_by_what_it_does():
    names = ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
    elementwise = [*(getattr(torch.optim, name) for name in names), partial(Trusting, trust=False), LambdaNoise]
    renamed = [type("Mine", (kind,), {}) for kind in (torch.optim.Adafactor, torch.optim.Muon)]
    whole = [*renamed, partial(Trusting, trust=True, lr=0.0), OfAModel, MyShampoo]
    elementwise.append(partial(Wrapping, inner=torch.optim.Adam))
    whole.append(partial(Wrapping, inner=renamed[0]))
    steps, random = [], torch.get_rng_state()
    with register_optimizer_step_pre_hook(lambda *_: steps.append(1)):
        for make in elementwise + whole:
            weight = torch.nn.Parameter(torch.ones(2, 2))
            assert needs_whole_weights(make([weight]), weight.device) == (make in whole), make
            assert weight.eq(1).all()
    assert not steps
    assert torch.equal(torch.get_rng_state(), random)


def settings(_):
    for stage, clip, limit in ((0, None, 0.1), (2, None, 0.1), (3, 0, None), (1, 0.3, 0.3)):
        trial = Trial(stage, clip=clip, config={"gradient_clipping": 0.1})
        trial.oracle.clip = limit
        assert trial.follow(make_batch(4)).grad_norm > 0.3
    with pytest.raises(ValueError, match="differ in their gradient_clipping"):
        Step([trial.engine, initialize(small_net(), 0)])

    trial = Trial(2, config={"train_batch_size": 8})
    with pytest.raises(ValueError, match=r"gradient_accumulation_steps is 4.* enlarge the batch 4 times"):
        trial.take(make_batch(4))
    assert trial.step.evaluate(lambda rows: {"rows": Sum(len(rows["tokens"]))}, make_batch(2)) == {"rows": 4}
    with pytest.raises(ValueError, match="Trusting at ZeRO 2"):
        Step(initialize(small_net(), 2, optimizer=partial(Trusting, trust=True)))
    Trial(0, optimizer=partial(Trusting, trust=False)).follow(make_batch(4))


def resuming(folder):
    for stage, precision in ((0, "autocast fp16"), (2, "bf16"), (3, "fp32")):
        options = {"clip": policies.AutoClip(), "loss_scale": policies.LossScale(4, interval=2)}
        unbroken, before, after = (Trial(stage, precision, **options) for _ in range(3))
        for seed in range(3):
            unbroken.take(make_batch(4, seed))
        own = {"truestep": 1}
        unbroken.engine.save_checkpoint(folder / str(stage), None, own)
        wanted = unbroken.take(make_batch(4, 3)), unbroken.step.state_dict()
        after.step.close()
        for trial in (before, after):
            client_state = trial.engine.load_checkpoint(folder / str(stage))[1]
            assert {key for key in (*client_state, *own) if "truestep" in key} == {"truestep"}
        after.step = Step(after.engine, **options)
        for trial in (before, after):
            assert (trial.take(make_batch(4, 3)), trial.step.state_dict()) == wanted
            torch.testing.assert_close(weights_of(trial.engine), weights_of(unbroken.engine), rtol=0, atol=0)


def weights_alone(folder):
    adamw = partial(torch.optim.AdamW, lr=0.05, eps=0.01, weight_decay=0.1)
    no_states, module_only = {"load_optimizer_states": False}, {"load_module_only": True}
    cases = [(1, "bf16", module_only), (2, "fp16", no_states), (3, "bf16", no_states)]
    for stage, precision, how in (*cases, (0, "bf16", no_states), (0, "fp16", module_only)):
        first, second = (Trial(stage, precision, optimizer=adamw) for _ in range(2))
        for seed in range(3):
            first.take(make_batch(4, seed))
        first.engine.save_checkpoint(saved := folder / f"{stage}{precision}")
        second.engine.load_checkpoint(saved, **how)
        # From ZeRO 1 on, the masters load without the optimizer too.
        net, start = small_net(), weights_of if stage and how is no_states else model_weights
        net.load_state_dict(start(first.engine), strict=False)  # The head is tied.
        second.oracle = Oracle(net, adamw, clip=0.5)
        second.follow(make_batch(4, 3))
        assert second.step.state_dict()["counters"]["steps"] == 1

    # An optimizer that has a history keeps it, and still follows the weights.
    loaded = model_weights(first.engine)["embed.weight"]
    for seed in range(8):
        second.take(make_batch(4, seed))
    second.engine.load_checkpoint(saved, load_optimizer_states=False)
    second.engine.basic_optimizer.param_groups[0]["lr"] = 0.0
    second.take(make_batch(4))
    assert torch.equal(model_weights(second.engine)["embed.weight"], loaded)


@pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")
@pytest.mark.parametrize("case", [settings, resuming, weights_alone])
def test_on_two_ranks(case, tmp_path):
    run(2, case, tmp_path, frameworks=True, reuse=True, timeout=400)
