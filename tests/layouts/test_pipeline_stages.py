"""Pipelines whose stages are awkward: frozen, empty, tied, or joined by several tensors of changing shapes."""

import pytest
import torch
import torch.distributed as dist
from layout_tools import Chain, Staged, chain, half_of, tokens_of
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from harness.layouts import build, mesh_of
from harness.model import WIDTH, Block, loss_of, make_batch
from harness.oracle import sgd
from harness.ranks import run
from truestep import Cat, Layout, LayoutError, Pipeline, Step, StepError, Sum
from truestep._torch import dtensor

TIED = [("part0.weight", "part3.weight")]


def frozen_and_empty(schedule):
    for frozen in ([0], [0, 1], [3], [1, 3]):
        whole = chain(Block(), nn.Tanh())
        for index in frozen:
            whole.get_submodule(f"part{index}").requires_grad_(False)
        staged = Staged(whole, [1, 1, 1, 1], schedule, microbatch=2)
        reports = [staged.follow(make_batch(5, seed)) for seed in range(2)]
    return [(report.loss, report.grad_norm, report.metrics) for report in reports]


@pytest.mark.parametrize(("ranks", "schedule"), [(4, "1F1B"), (2, "InterleavedZeroBubble"), (2, "DualPipeV")])
def test_stages_may_be_frozen_or_have_no_parameters(ranks, schedule):
    first, *others = run(ranks, frozen_and_empty, schedule)
    assert all(other == first for other in others)


def frozen_or_empty_under_wrappers():
    mesh, batch = mesh_of(a=2, b=2), make_batch(7)
    wrappers = {
        "fsdp": lambda module: fully_shard(module, mesh=mesh["b"]),
        "ddp": lambda module: (
            DistributedDataParallel(module, process_group=mesh.get_group("b"))
            if any(param.requires_grad for param in module.parameters())
            else module
        ),
    }
    for wrap in wrappers.values():
        for frozen, sizes in (("part0", [1, 3]), ("part2", [2, 2]), (None, [3, 1])):
            whole = chain(Block())
            whole.part3 = nn.Tanh()
            if frozen:
                whole.get_submodule(frozen).requires_grad_(False)
            staged = Staged(whole, sizes, group=mesh.get_group("a"), wrap=wrap)
            staged.follow(batch, half_of(batch, mesh["b"].get_local_rank()))


def test_such_stages_also_work_over_ddp_and_fsdp():
    run(4, frozen_or_empty_under_wrappers)


def unfrozen_later():
    staged = Staged(chain(Block()), [1, 2])
    for trained in (False, True, False):
        for model in (staged.oracle.model, *staged.modules):
            if hasattr(model, "part0"):
                model.part0.requires_grad_(trained)
        staged.follow()


def test_a_stage_may_be_frozen_and_thawed_between_steps():
    run(2, unfrozen_later)


class Fork(nn.Module):
    """Hands on activations, a mask, ids, nothing, a scalar, a weight, and a tensor that no later stage uses."""

    def __init__(self):
        super().__init__()
        self.side, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.scale = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        side = self.side(x).transpose(1, 2)
        return x, side, x > 0, x.argmax(-1), None, self.scale.sum(), self.scale, self.unused(x), x[:, :0]


class Relay(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x, *rest):
        return self.block(x), *rest


class Join(nn.Module):
    def forward(self, x, side, mask, ids, nothing, scalar, scale, unused, empty):
        assert nothing is None
        return x * scale + side.transpose(1, 2) * mask + 0.1 * scalar * ids[..., None]


def several_tensors(schedule, sizes):
    staged = Staged(chain(Fork(), Relay(), Join()), sizes, schedule, microbatch=2)
    for rows, length in ((7, 4), (1, 3), (2, 5)):
        assert staged.follow(make_batch(rows, rows, length)).microbatch <= 2


@pytest.mark.parametrize(
    ("ranks", "schedule", "sizes"),
    [
        (3, "1F1B", [2, 1, 2]),
        (3, "GPipe", [2, 1, 2]),
        (2, "ZBVZeroBubble", [1, 1, 1, 2]),
        (2, "Interleaved1F1B", [2, 1, 1, 1]),
        (1, "LoopedBFS", [2, 1, 2]),
    ],
)
def test_stages_pass_several_tensors_with_any_rows_and_length(ranks, schedule, sizes):
    run(ranks, several_tensors, schedule, sizes)


def deep(schedule, per_rank):
    stages = dist.get_world_size() * per_rank
    staged = Staged(chain(*(nn.Linear(WIDTH, WIDTH) for _ in range(stages - 2))), [1] * stages, schedule, microbatch=2)
    for rows, length in ((13, 2), (2, 3)):
        staged.follow(make_batch(rows, rows, length))


def test_three_ranks_run_every_schedule_with_two_stages_each():
    run(3, every_looped_schedule)


def every_looped_schedule():
    for schedule in ("Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"):
        print(schedule)
        deep(schedule, 2)


def exchanges():
    staged, sent, run_job = Staged(chain(Block()), [2, 1], microbatch=2), [], Pipeline._run

    class Counting:
        def __init__(self, store):
            self.store = store

        def __getattr__(self, name):
            sent[-1] += name in ("set", "get")
            return getattr(self.store, name)

    def counting_run(pipe, job):
        job.store = Counting(job.store)
        run_job(pipe, job)

    Pipeline._run = counting_run
    for rows, length in ((4, 4), (4, 4), (4, 6), (4, 4), (8, 6), (3, 4)):
        sent.append(0)
        staged.follow(make_batch(rows, rows, length))
    return sent


def test_shapes_are_exchanged_only_when_they_change():
    assert run(2, exchanges) == [[1, 0, 1, 0, 0, 1]] * 2


class Pack(nn.Module):
    def forward(self, x):
        kept = x[..., 0] > 0
        return x[kept], kept


class Unpack(nn.Module):
    def forward(self, packed, kept):
        return packed.new_zeros(*kept.shape, WIDTH).index_put((kept,), packed)


def data_dependent_shapes():
    whole = chain(Pack(), Unpack())
    staged = Staged(whole, [2, 2], dynamic_shapes=True, microbatch=1)
    for seed in range(2):
        staged.follow(make_batch(5, seed))
    with pytest.raises((RuntimeError, StepError), match="dynamic_shapes=True"):
        Staged(whole, [2, 2], microbatch=1).follow(make_batch(8))


def test_shapes_that_depend_on_the_data_need_dynamic_shapes():
    run(2, data_dependent_shapes)


def evaluated(layout):
    setup, batch = build(layout), make_batch(9)
    whole = build("one process").model
    step = Step(setup.model, sgd(setup.parameters()), layout=setup.layout(), microbatch=2)

    def measure(logits, microbatch):
        assert not logits.requires_grad
        return {"loss": loss_of(logits, microbatch)[0], "logits": Cat(logits), "rows": Sum(len(logits))}

    share = setup.share(batch, [9] if setup.data_ranks == 1 else [8, 1])
    results = step.evaluate(measure, share)
    expected = whole(batch["tokens"]).detach()
    loss = loss_of(expected, batch)[0]
    torch.testing.assert_close(results.pop("logits"), expected)
    assert results == {"loss": pytest.approx((loss.total / loss.count).item()), "rows": 9}
    assert step(loss_of, share).loss == pytest.approx(results["loss"])
    assert step.evaluate(measure, share)["loss"] != results["loss"]


@pytest.mark.parametrize(("ranks", "layouts"), [(2, ["gpipe", "1f1b", "interleaved", "zbv"]), (4, ["zbv × fsdp"])])
def test_evaluate_gives_every_stage_the_rows_in_order(ranks, layouts):
    run(ranks, each, evaluated, layouts)


def each(fn, cases):
    return [fn(case) for case in cases]


def tied_weights(layout):
    setup = build(layout)
    step = Step(setup.model, torch.optim.AdamW(setup.parameters(), 0.1), layout=setup.layout(), clip=0.1)
    for seed in range(2):
        step(loss_of, setup.share(make_batch(6, seed)))
    ends = [part for module in setup.modules for part in (module.embed, module.head) if part is not None]
    return [(setup.data_rank * ("fsdp" in layout), dtensor.local(part.weight.detach()).tolist()) for part in ends]


@pytest.mark.parametrize(("ranks", "layouts"), [(2, ["1f1b", "zbv"]), (4, ["1f1b × ddp", "1f1b × fsdp"])])
def test_tied_weights_stay_bit_equal(ranks, layouts):
    start = build("one process").model.embed.weight.tolist()
    for by_rank in zip(*run(ranks, each, tied_weights, layouts), strict=True):
        held = [entry for entries in by_rank for entry in entries]
        for piece, values in held:
            copies = [other for other_piece, other in held if other_piece == piece]
            assert len(copies) >= 2
            assert all(other == values for other in copies)
            assert values[0] not in start


def one_parameter_in_two_stages():
    whole = chain(Block(), Block())
    whole.part3.weight = whole.part0.weight
    staged = Staged(whole, [1, 1, 1, 1], "ZBVZeroBubble", tied=TIED)
    if dist.get_rank() == 0:
        staged.modules[1].part3.weight = staged.modules[0].part0.weight
    params = {param: None for module in staged.modules for param in module.parameters()}
    staged.step = Step(staged.pipe, sgd(list(params)), clip=0.5)
    staged.follow()


def test_a_parameter_that_two_stages_of_one_rank_share_needs_no_declaration():
    run(2, one_parameter_in_two_stages)


def refusals():
    staged, batch, rank = Staged(chain(Block()), [2, 1]), make_batch(4), dist.get_rank()
    with pytest.raises(ValueError, match="different batches"):
        staged.step(loss_of, make_batch(4, seed=rank))
    with pytest.raises(ValueError, match="different shapes"):
        staged.step(loss_of, make_batch(4 + rank))
    with pytest.raises((ValueError, StepError), match="no optimizer"):
        Step(staged.pipe, staged.optimizer if rank else None)(loss_of, batch)
    mesh = mesh_of(a=2, b=1)["b"]
    for change, remedy in ((lambda x: {"x": x}, "tuple"), (lambda x: DTensor.from_local(x, mesh), "from_local")):
        hook = staged.modules[0].register_forward_hook(lambda _, __, x, change=change: change(x))
        with hook, pytest.raises((TypeError, StepError), match=remedy):
            staged.step(loss_of, batch)
    staged.follow(batch)


def test_a_refused_step_raises_on_every_stage_and_changes_nothing():
    run(2, refusals)


def bad_arguments():
    options = {"group": dist.group.WORLD, "inputs": tokens_of}
    with pytest.raises(ValueError, match="1F1B"):
        Pipeline(Chain(), schedule="fastest", **options)
    with pytest.raises(ValueError, match="runs 1 stage"):
        Pipeline([Chain(), Chain()], **options)
    with pytest.raises(ValueError, match="runs 2 stage"):
        Pipeline(Chain(), schedule="ZBVZeroBubble", **options)
    with pytest.raises(ValueError, match="1-D"):
        Pipeline(Chain(), group=mesh_of(a=2, b=1), inputs=tokens_of)
    with pytest.raises(LayoutError, match="implies it"):
        Layout(Pipeline(Chain(), **options), stages=mesh_of(a=2, b=1)["b"])
    stages = [nn.Linear(2, 2) for _ in range(2 + dist.get_rank())]
    with pytest.raises(LayoutError, match="same schedule"):
        Step(Pipeline(stages, schedule="Interleaved1F1B", **options))
    with pytest.raises(LayoutError, match="same schedule"):
        Step(Pipeline(stages[0], schedule=["1F1B", "GPipe"][dist.get_rank()], **options))


def test_bad_arguments_say_what_is_wanted():
    run(2, bad_arguments)
