"""Trials and spilling under every engine, with all ranks in step."""

import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as functional
from scarcity import Memory, mlp, rows_of
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, normalize
from torch.nn.parallel import DistributedDataParallel

from harness import layouts
from harness.device import DEVICE, on_device
from harness.model import Net, make_batch, summed_loss
from harness.oracle import Oracle, sgd, whole_weights
from harness.ranks import run
from truestep import Mean, Step


def checkpointed():
    net = Net()
    net.blocks["1"] = checkpoint_wrapper(net.blocks["1"])
    return net


def limited(setup, memory, rank=1):
    """The first layer on that rank takes its rows from `memory`."""
    first = next(layer for layer in setup.modules[0].modules() if isinstance(layer, torch.nn.LayerNorm))
    if dist.get_rank() == rank:
        first.register_forward_pre_hook(lambda _, inputs: memory.take(len(inputs[0])))


def spills_alike(name, net=Net, autocast=False):
    """On one rank no row fits unless it is spilled."""

    def train(memory, **options):
        setup = layouts.build(name, net())
        step = Step(setup.model, sgd(setup.parameters()), layout=setup.layout(), **options)
        limited(setup, memory)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            reports = [step(setup.loss_fn, setup.share(make_batch(4 * setup.data_ranks, seed))) for seed in range(3)]
        return reports, setup.weights()

    (spilled, weights), (plain, wanted) = train(Memory(0)), train(Memory(1), microbatch=1)
    assert [report.microbatch for report in spilled] == [1] * 3
    assert [report.retries for report in spilled[1:]] == [0, 0]
    assert all((report.spilled > 0) == (dist.get_rank() == 1) for report in spilled)
    assert [report.loss for report in spilled] == [report.loss for report in plain]
    torch.testing.assert_close(weights, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["ddp", "fsdp", "tp", "fsdp1 flat", "fsdp1 original", "1f1b", "zero bubble"])
def test_a_spilled_step_is_the_one_that_fits(name):
    run(2, spills_alike, name, reuse=True)


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_also_with_checkpoints_and_autocast(name):
    run(2, spills_alike, name, checkpointed, autocast=True, reuse=True)


def centred(logits, labels):
    return summed_loss(logits - logits.mean(0), labels), (labels != -100).sum()


def coupled(name, rows):
    """`rows` has each data rank's number. The loss couples those of the user's own pieces."""
    setup, pieces = layouts.build(name, Net()), 2 if name == "1f1b" else 1

    def whole(model, batch):
        shares = zip(batch["tokens"].split(rows), batch["labels"].split(rows), strict=True)
        parts = [part for t, y in shares if len(t) for part in zip(t.chunk(pieces), y.chunk(pieces), strict=True)]
        return map(sum, zip(*(centred(model(tokens), labels) for tokens, labels in parts), strict=True))

    def loss_fn(*arguments):
        logits = arguments[0] if len(arguments) == 2 else setup.model(arguments[0]["tokens"])
        return Mean(*centred(logits, arguments[-1]["labels"]))

    oracle, memory = Oracle(Net(), loss=whole), Memory(2)
    step = Step(setup.model, sgd(setup.parameters()), layout=setup.layout())
    limited(setup, memory, rank=0)
    for seed in range(2):
        batch = make_batch(sum(rows), seed)
        report = step(loss_fn, setup.share(batch, rows))
        oracle.follow(report, batch)
        assert (report.retries, report.spilled > 0) == (not seed, dist.get_rank() == 0)
    memory.spilled = 2
    with pytest.raises(torch.OutOfMemoryError, match=r"on rank 0 uncut, with its saved tensors spilled.*couples rows"):
        step(loss_fn, setup.share(batch, rows))
    oracle.assert_same_change(setup.weights())


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        *(("ddp", [6, 1]), ("fsdp", [6, 0]), ("1f1b", [8])),
        pytest.param("fsdp", [6, 5], marks=pytest.mark.slow),
        pytest.param("fsdp1 original", [6, 3], marks=pytest.mark.slow),
        pytest.param("tp", [6], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_coupled_loss_is_not_cut(name, rows):
    run(2, coupled, name, rows, reuse=True)


def noise_on_one_rank(name, rows):
    """Only the first rank draws, so it alone has cause for the passes under free noise."""
    setup, memory = layouts.build(name), Memory(4)
    limited(setup, memory, rank=0)
    draws = {
        "held": lambda x: x + 0 * torch.rand_like(x),
        "NaN when held": lambda x: x + 0 * (noise := torch.randn_like(x)) / noise.std(-1, keepdim=True),
        "raises when held": lambda x: x + 0 * torch.randn(3, 3).inverse().sum().item(),
        "couples": lambda x: x + x[torch.rand(len(x)).argsort()],
    }
    first = next(layer for layer in setup.modules[0].modules() if isinstance(layer, torch.nn.LayerNorm))
    for kind, draw in draws.items():
        hook = first.register_forward_hook(lambda _, __, x, draw=draw: x if dist.get_rank() else draw(x))
        step = Step(setup.model, sgd(setup.parameters()), layout=setup.layout())
        report = step(setup.loss_fn, setup.share(make_batch(sum(rows)), rows))
        assert (report.applied, report.spilled > 0) == (True, kind == "couples" and dist.get_rank() == 0), kind
        step.close(), hook.remove()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rows"), [("fsdp", [8, 0]), ("ddp", [8, 1]), ("1f1b", [16])], ids=str)
def test_noise_that_only_one_rank_draws(name, rows):
    run(2, noise_on_one_rank, name, rows, reuse=True)


def gathered_negatives():
    def loss(images, texts, first):
        scores = normalize(images) @ normalize(texts).T * 5
        return cross_entropy(scores, torch.arange(len(scores), device=DEVICE) + first, reduction="sum")

    def loss_fn(x):
        memory.take(len(x))
        texts = torch.cat(functional.all_gather(model(x.flip(1))))
        return Mean(loss(model(x), texts, dist.get_rank() * len(x)), len(x))

    x, memory = rows_of(16).to(DEVICE), Memory(4 if dist.get_rank() else 8)
    model = DistributedDataParallel(mlp().to(DEVICE))
    oracle = Oracle(model.module, loss=lambda net, x: (loss(net(x), net(x.flip(1)), 0).cpu(), len(x)))
    report = Step(model, sgd(model.parameters()))(loss_fn, x.chunk(2)[dist.get_rank()])
    oracle.follow(report, x.double())
    oracle.assert_same_change(dict(model.module.named_parameters()))


def test_negatives_that_are_gathered_over_the_ranks():
    run(2, gathered_negatives, reuse=True)


def forms_that_differ():
    """Only one rank's samples are equally long, and so have two readings."""
    model = DistributedDataParallel(mlp(inputs=1).to(DEVICE))

    def loss(net, samples):
        rows = [sample["x"] for sample in samples]
        return sum((net(row[:-1, None]) - row[1:, None]).square().sum() for row in rows), sum(len(r) - 1 for r in rows)

    shares = [[{"x": rows_of(1, 6 + rank * i, i)[0].to(DEVICE)} for i in range(4)] for rank in range(2)]
    memory, oracle = Memory(2), Oracle(model.module, loss=loss)
    step = Step(model, sgd(model.parameters()))
    report = step(lambda mb: memory.take(len(mb)) or Mean(*loss(model, mb)), shares[dist.get_rank()])
    oracle.follow(report, [{"x": sample["x"].double()} for share in shares for sample in share])
    assert (report.microbatch, report.spilled) == (2, 0)


def test_ranks_read_their_batches_each_in_its_own_way():
    run(2, forms_that_differ, reuse=True)


def no_room():
    setup = layouts.build("fsdp")
    step, before = Step(setup.model, sgd(setup.parameters())), setup.weights()
    limited(setup, Memory(0))
    full = mock.patch("shutil.disk_usage", return_value=mock.Mock(free=0))
    no_memory = mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=0))
    with full, no_memory, pytest.raises(torch.OutOfMemoryError, match=r"on rank 1 even at one row.*no room to spill"):
        step(setup.loss_fn, make_batch(1))
    torch.testing.assert_close(setup.weights(), before, rtol=0, atol=0)
    assert step(setup.loss_fn, make_batch(1)).applied


def test_no_room_to_spill_is_an_error_on_all_ranks():
    run(2, no_room, reuse=True)


def a_slow_rank(name):
    setup = layouts.build(name)
    step = Step(setup.model, sgd(setup.parameters()))

    def loss_fn(microbatch, pause=0.0):
        time.sleep(pause * dist.get_rank())
        return setup.loss_fn(microbatch)

    step(loss_fn, make_batch(2))
    report = step(partial(loss_fn, pause=1.0), make_batch(2))
    assert 0 <= report.waited <= report.seconds
    return report.seconds - report.waited, report.waited


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_a_slow_rank_shows_in_the_report(name):
    (_, waited), (busy, _) = run(2, a_slow_rank, name, reuse=True)
    assert waited > 0.5
    assert busy >= 1.0


class VisionAndText(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.vision, self.text = mlp(outputs=6), mlp()

    def forward(self, batch):
        x, has_image = batch["x"].to(self.text[0].weight.dtype), batch["has_image"]
        return self.text(x + self.vision(x) * has_image[:, None] if has_image.any() else x).square().sum(), len(x)


def parted_by_our_cut():
    model, mesh, memory = VisionAndText().to(DEVICE), layouts.mesh_of(a=2), Memory(2)
    oracle = Oracle(model, loss=lambda model, batch: model(batch))
    fully_shard(model.vision, mesh=mesh)
    step = Step(fully_shard(model, mesh=mesh), sgd(model.parameters()))
    batch = on_device({"x": rows_of(8), "has_image": torch.tensor([1, 1, 1, 1, 1, 1, 0, 0]).bool()})
    share = {name: field.chunk(2)[dist.get_rank()] for name, field in batch.items()}
    for _ in range(3):
        report = step(lambda microbatch: memory.take(len(microbatch["x"])) or Mean(*model(microbatch)), share)
        oracle.follow(report, batch)
        assert (report.microbatch, report.spilled > 0) == (4, True)
    oracle.assert_same_change(whole_weights(model))


def test_a_cut_that_parts_the_ranks_is_not_made():
    run(2, parted_by_our_cut, reuse=True)
