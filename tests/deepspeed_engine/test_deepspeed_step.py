"""`Step(engine)` on two ranks of real DeepSpeed moves the weights as one float64 process does."""

import contextlib
import importlib.util
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed_cases import PRECISIONS, Trial, initialize, load, model_weights, share, small_net, weights_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from harness.device import DEVICE, ON_GPU
from harness.faults import Fault
from harness.model import WIDTH, Block, Net, loss_of, make_batch, summed_loss
from harness.oracle import Oracle, sgd, whole_weights
from harness.ranks import run
from truestep import Mean, Step, StepError, Sum, policies
from truestep._step import microbatches

pytestmark = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")
STAGES = range(4)
# DeepSpeed's own: one bucket for everything, and small weights that stay gathered.
DEFAULT_SIZES = {"reduce_bucket_size": 10**6, "stage3_param_persistence_threshold": 10**5}


def fault(trial, phase, armed, **options):
    return Fault(trial.net.blocks["1"], phase, lambda rows: dist.get_rank() == 1 and armed(rows), **options)


def out_of_memory(trial, phase, most):
    failing = fault(trial, phase, lambda rows: rows > most)
    report = trial.follow(make_batch(2 * most + 2, seed=most))
    failing.remove()
    assert report.retries > 0
    assert report.microbatch <= most


def not_a_number(trial):
    before, failing = weights_of(trial.engine), fault(trial, "backward", lambda rows: True, error=None)
    report = trial.take(make_batch(2))
    failing.remove()
    assert not report.applied
    assert not trial.engine.was_step_applied()
    assert all(torch.equal(before[name], weight) for name, weight in weights_of(trial.engine).items())


def every_stage_and_precision():
    for stage in STAGES:
        for precision in PRECISIONS:
            if (stage, precision) == (0, "bf16, fp32 sums"):  # DeepSpeed refuses it, but grad_dtype does it.
                trial = Trial(0, "bf16", grad_dtype=torch.float32)
            else:
                trial = Trial(stage, precision)
            trial.follow(make_batch(5, seed=1), [4, 1])
            not_a_number(trial)
            out_of_memory(trial, "backward", 1)


def failures():
    for stage in STAGES:
        trial = Trial(stage, config={"wall_clock_breakdown": True})
        out_of_memory(trial, "forward", 3)
        trial.follow(make_batch(1, seed=2, length=6), [0, 1])
        # In the second microbatch, once the first has been reduced and ZeRO 3 has learnt what to prefetch.
        calls, plan = iter(range(100)), trial.step._plan
        failing = fault(trial, "backward", lambda _, calls=calls, plan=plan: not plan.in_trial and next(calls) == 1)
        assert trial.follow(make_batch(12, seed=3)).retries == 1
        failing.remove()

        failing = fault(trial, "forward", lambda rows: True, error=lambda: KeyError("a bug"))
        with pytest.raises(KeyError if dist.get_rank() else StepError, match="a bug"):
            trial.take(make_batch(2))
        failing.remove()
        assert not trial.take(make_batch(0)).applied

        batch, failing = make_batch(7, seed=4), fault(trial, "forward", lambda rows: rows > 2)
        found = trial.step.evaluate(lambda rows, fn=trial.loss_fn: {"loss": fn(rows)[0]}, share(batch, [3, 4]))
        failing.remove()
        total, count = trial.oracle.loss(trial.oracle.model, batch)
        assert found == {"loss": pytest.approx((total / count).item(), rel=1e-5)}
        trial.follow(make_batch(2, seed=5))


class Exhausted(TorchDispatchMode):
    """The last rank runs out of memory at one operation of its passes, be it the model's or DeepSpeed's."""

    def __init__(self, at):
        super().__init__()
        self.at, self.seen, self.fired = at, 0, False

    def in_passes(self):
        def failing(*args, run=microbatches.run):
            with contextlib.nullcontext() if args[3]._watch < 0 else self:  # A probe that fails is no retry.
                run(*args)

        return mock.patch.object(microbatches, "run", failing)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen += func.namespace == "aten"
        if self.seen == self.at and dist.get_rank() == dist.get_world_size() - 1:
            self.seen, self.fired = self.seen + 1, True
            raise torch.OutOfMemoryError("out of memory")
        return func(*args, **(kwargs or {}))


class Recomputed(Block):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


def anywhere(samples=3):
    choose, rows = random.Random(0), 2 * dist.get_world_size()
    for stage, reentrant in ((1, False), (2, True), (3, False)):
        net = small_net(partial(Recomputed, reentrant))
        net.blocks["odd"] = nn.PReLU()  # Some ranks hold none of its one weight.
        trial, operations, recovered = Trial(stage, net=net), 0, 0
        for sample in range(samples + 1):
            trial.step = Step(trial.engine, clip=0.5)
            counter = Exhausted(choose.randint(1, operations) if sample else -1)
            with counter.in_passes():
                retries = trial.follow(make_batch(rows, sample)).retries
            # ZeRO 3 gathers less once it has a trace, so a late operation may never come.
            assert retries == trial.step.layout.sum(int(counter.fired)), counter.at
            operations, recovered = operations or counter.seen, recovered + retries
        assert recovered >= samples / 2


@pytest.mark.slow
def test_running_out_of_memory_anywhere_on_three_ranks():
    run(3, anywhere, frameworks=True, timeout=400)


def settings():
    variants = [(stage, DEFAULT_SIZES, {}) for stage in (1, 2, 3)]
    variants += [(stage, {"contiguous_gradients": False}, {}) for stage in (1, 2, 3)]
    variants += [(stage, {"reduce_scatter": False}, {"gradient_predivide_factor": 4.0}) for stage in (1, 2, 3)]
    variants += [(stage, {"overlap_comm": True, "reduce_bucket_size": 100}, {}) for stage in (1, 2)]
    variants += [
        (2, {"round_robin_gradients": True, "use_multi_rank_bucket_allreduce": False}, {}),
        (2, {"parameter_alignment": True}, {"gradient_allreduce_op": "sum"}),
        (2, {}, {"managed_gradient_accumulation": False}),
        (3, {"sub_group_size": 100, "leaf_module": {"classes": ["Block"]}}, {}),
    ]
    for stage, zero, config in variants:
        trial = Trial(stage, optimizer=two_groups, clip=None, config={"zero": zero, **config})
        out_of_memory(trial, "backward", 2)
        trial.follow(make_batch(5, seed=1), [4, 1])


def zero_grad_inside_the_loss():
    for stage in STAGES:
        trial = Trial(stage, microbatch=1)
        trial.loss_fn = lambda rows, fn=trial.loss_fn, engine=trial.engine: engine.zero_grad() or fn(rows)
        trial.follow(make_batch(6))


def two_groups(params):
    return sgd([{"params": params[::2]}, {"params": params[1::2], "lr": 0.1, "weight_decay": 0.0}])


class Branches(nn.Module):
    """A row goes through the branch that its first token names, and the third branch has the shape of the others."""

    def __init__(self):
        super().__init__()
        self.net, self.scalar = Net(), nn.Parameter(torch.ones(()))
        self.branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.first, self.second = nn.Parameter(torch.zeros(1, WIDTH)), nn.Parameter(torch.zeros(1, WIDTH))
        self.net.blocks["2"].requires_grad_(False)
        self.blocks = self.net.blocks

    def forward(self, tokens):
        # Autograd gives `first` and `second` views of one gradient.
        x = self.net.embed(tokens) * self.scalar + (self.first.view(-1) + self.second.view(-1))
        x = torch.stack([self.branches[index](row) for index, row in zip(tokens[:, 0].tolist(), x, strict=True)])
        return self.net.head(self.blocks["2"](self.blocks["1"](x)))


def routed(*branches):
    batch = make_batch(len(branches))
    batch["tokens"][:, 0], batch["labels"][:, 0] = torch.tensor(branches), 1
    return batch


def unused_parameters():
    for stage, precision in [*((stage, "fp32") for stage in STAGES), (1, "bf16, fp32 sums"), (0, "fp16")]:
        net = Branches()
        net.scalar.requires_grad_(precision == "fp32")  # Its gradient is a sum that cancels, and so is mostly rounding.
        trial = Trial(stage, precision, net=net, clip=None, microbatch=1)
        if stage == 3:
            with pytest.raises(StepError, match="different orders"):
                trial.take(routed(0, 1))
        trial.follow(routed(2, 0, 2, 0))
        # A branch that has momentum must now stand still.
        trial.follow(routed(1, 1))
        if stage < 3:
            trial.follow(routed(0, 1, 2, 1))


def sums_and_the_bare_module():
    for stage, precision in [*((stage, "fp32") for stage in STAGES), (1, "bf16, fp32 sums")]:
        trial, batch = Trial(stage, precision, microbatch=2), make_batch(8)
        count = trial.step.layout.sum((share(batch)["labels"] != -100).sum())
        report = trial.step(
            lambda rows, net=trial.net, count=count: Sum(summed_loss(net(rows["tokens"]), rows["labels"]) / count),
            share(batch),
        )
        assert (report.loss, report.grad_norm) == pytest.approx(trial.oracle.step(batch)[:2], rel=trial.tolerance)
        trial.check_weights()


def policies_and_statistics():
    """Against the same Step on a float64 model that every rank holds whole."""
    clips = [
        policies.AGC(0.05),
        policies.Value(0.01),
        policies.Norm(0.05, torch.inf),
        {"blocks.*": 0.1, "embed.*": 0.2},
    ]
    for clip, stage in [(clips[0], 0), (clips[0], 1), *((clip, stage) for clip in clips for stage in (2, 3))]:
        trial, batch = Trial(stage, clip=clip, stats_every=1), make_batch(6)
        model = trial.oracle.model.to(DEVICE)
        whole = Step(model, trial.oracle.optimizer, clip=clip, stats_every=1)
        found = trial.take(batch)
        wanted = whole(lambda rows, model=model: loss_of(model(rows["tokens"]), rows), batch)
        assert found.clipped_norm == pytest.approx(wanted.clipped_norm, rel=1e-5)
        assert found.clipped_norm < found.grad_norm
        assert found.stats.norms == pytest.approx(wanted.stats.norms, rel=1e-4)
        assert found.stats.zeros == wanted.stats.zeros
        model.cpu()
        trial.check_weights()


def a_frozen_engine():
    for stage, precision in ((0, "fp32"), (3, "fp32"), (3, "bf16")):
        teacher = initialize(Net().requires_grad_(False), stage, precision, optimizer=None)
        student, batch = initialize(Net(tied=True), 2), make_batch(6)
        targets = Net().to(next(teacher.parameters()).dtype)(batch["tokens"]).detach().cpu()
        oracle = Oracle(Net(tied=True), loss=lambda net, b, y=targets: ((net(b["tokens"]) - y).square().sum(), 6000))

        def loss_fn(rows, teacher=teacher, student=student):
            return Mean((student(rows["tokens"]) - teacher(rows["tokens"])).square().sum(), 1000 * len(rows["tokens"]))

        Fault(teacher.module.blocks["1"], "forward", lambda rows: dist.get_rank() == 1 and rows > 2)
        report = Step([student, teacher])(loss_fn, share(batch))
        assert report.retries == 1
        oracle.follow(report, batch)
        oracle.assert_same_change(whole_weights(student.module))


def two_engines_in_a_row():
    whole, batch = small_net(), make_batch(6)
    whole.head.weight = nn.Parameter(whole.head.weight.detach().clone())
    oracle = Oracle(whole, clip=0.5)
    first = initialize(nn.Sequential(whole.embed, whole.blocks["0"]), 1)
    second = initialize(nn.Sequential(whole.blocks["1"], whole.head), 2)
    step = Step([first, second], clip=0.5, microbatch=2)
    oracle.follow(step(lambda rows: loss_of(second(first(rows["tokens"])), rows), share(batch)), batch)
    oracle.assert_same_change(whole_weights(whole))
    assert first.global_steps == second.global_steps == 1


def adamw(params):
    # A large epsilon keeps the update a smooth function of the gradient, so that it can be compared in 16 bits.
    return torch.optim.AdamW(params, lr=0.05, eps=0.01, weight_decay=0.1)


def counters_and_checkpoints(folder):
    halving = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    for stage, precision in [(0, "fp32"), *((stage, "fp16") for stage in STAGES)]:
        trial, resumed = (Trial(stage, precision, optimizer=adamw, config={"scheduler": halving}) for _ in range(2))
        engine, schedule = trial.engine, halving(trial.oracle.optimizer)
        for seed in range(2):
            report = trial.follow(make_batch(4, seed))
            schedule.step()
            assert (engine.get_global_grad_norm(), engine.was_step_applied()) == (report.grad_norm, True)
            assert report.loss_scale == (256 / 2**seed if precision == "fp16" else 1)
            not_a_number(trial)
        assert (engine.global_steps, engine.skipped_steps, engine.micro_steps) == (4, 2, 4)
        assert engine.get_lr() == [0.05 / 4]

        engine.save_checkpoint(folder / f"{stage}{precision}")
        resumed.engine.load_checkpoint(folder / f"{stage}{precision}")
        assert resumed.take(make_batch(4, 2)) == trial.follow(make_batch(4, 2))
        torch.testing.assert_close(model_weights(resumed.engine), model_weights(engine), rtol=0, atol=0)
        assert (resumed.engine.global_steps, resumed.engine.get_lr()) == (5, [0.05 / 8])


def the_monitor(folder):
    trial = Trial(2, config={"csv_monitor": {"enabled": True, "output_path": str(folder), "job_name": "log"}})
    losses = [trial.follow(make_batch(4, seed)).loss for seed in range(2)]
    if dist.get_rank() == 0:
        lines = (folder / "log/Train_Samples_train_loss.csv").read_text().split()[1:]
        assert [float(line.split(",")[1]) for line in lines] == pytest.approx(losses)


def overflow():
    for stage, precision in ((0, "fp16"), (2, "fp16"), (3, "autocast fp16")):
        trial, batch = Trial(stage, precision, loss_scale=policies.LossScale(2.0**24, backoff=2.0**-14)), make_batch(4)
        assert "non-finite" in trial.take(batch).skip_reason
        assert trial.follow(batch).loss_scale == 2.0**10


def the_engine_is_left_as_it_was():
    """Its own loop, with its accumulation and its clipping, between two steps."""
    for stage in STAGES:
        trial = Trial(stage, clip=0.25, config={"gradient_clipping": 0.25})
        trial.follow(make_batch(4))
        batch = make_batch(6, seed=1)
        trial.engine.set_train_batch_size(6)
        trial.engine.micro_steps = 3
        for rows in zip(*(share(batch)[key].split(1) for key in ("tokens", "labels")), strict=True):
            count = (batch["labels"] != -100).sum()
            trial.engine.backward(summed_loss(trial.engine(rows[0]), rows[1]) * 6 / count)
            trial.engine.step()
        trial.oracle.step(batch)
        trial.check_weights()
        trial.engine.set_train_batch_size(2)
        trial.follow(make_batch(4, seed=2))


def other_optimizers():
    deepspeed = load()

    class Fused(torch.optim.AdamW, deepspeed.ops.adam.FusedAdam):
        """DeepSpeed gives its FusedAdam, which needs compiling, one flat master for each group."""

        def __init__(self, params):
            defaults = adamw([torch.zeros(1)]).defaults
            torch.optim.Optimizer.__init__(self, params, defaults)

        zero_grad = torch.optim.Optimizer.zero_grad

    for stage, precision, optimizer in ((0, "fp16", Fused), (2, "fp32", partial(torch.optim.Adagrad, eps=0.01))):
        trial = Trial(stage, precision, optimizer=optimizer)
        for seed in range(2):
            trial.follow(make_batch(4, seed))


def a_backward_inside_the_loss():
    def halves(rows, trial, returns_loss):
        for _ in range(2 - returns_loss):
            (trial.loss_fn(rows)[0].total / 2).backward()
        mean, metrics = trial.loss_fn(rows)
        rest = mean.total / 2 if returns_loss else torch.zeros((), requires_grad=True, device=DEVICE)
        return Mean(rest + (mean.total - rest).detach(), mean.count), metrics

    for stage, precision in [*((stage, "fp32") for stage in STAGES), (1, "bf16, fp32 sums")]:
        trial = Trial(stage, precision, microbatch=2)
        for seed, returns_loss in enumerate((True, False)):
            batch = make_batch(8, seed)
            report = trial.step(partial(halves, trial=trial, returns_loss=returns_loss), share(batch, None))
            trial.oracle.follow(report, batch, trial.tolerance)
            trial.check_weights()


@pytest.mark.parametrize(
    "case",
    [
        *(failures, overflow, other_optimizers, the_engine_is_left_as_it_was),
        *(unused_parameters, sums_and_the_bare_module, policies_and_statistics, a_frozen_engine, two_engines_in_a_row),
        *(zero_grad_inside_the_loss, a_backward_inside_the_loss),
        *(
            pytest.param(case, marks=[] if ON_GPU else pytest.mark.slow)
            for case in (every_stage_and_precision, settings)
        ),
    ],
)
def test_on_two_ranks(case):
    run(2, case, frameworks=True, reuse=True, timeout=400)


@pytest.mark.parametrize("case", [counters_and_checkpoints, the_monitor])
def test_what_the_engine_writes(case, tmp_path):
    run(2, case, tmp_path, frameworks=True, reuse=True, timeout=400)
