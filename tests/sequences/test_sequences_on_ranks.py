"""`Sequences` under every engine, with all ranks in step."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as functional
from uneven import UNEVEN, Attending, language_loss, next_token, padded

from harness import layouts
from harness.faults import out_of_memory
from harness.model import Net
from harness.oracle import Oracle, sgd
from harness.ranks import run
from truestep import Cat, Mean, Sequences, Step, Sum


def share_of(setup, batch, rows):
    rows = rows if setup.data_ranks > 1 else [sum(rows)]
    return {name: field.split(rows)[setup.data_rank] for name, field in batch.items()}


def trains(name, pack=False):
    """The shares are uneven, one is once empty, and the last rank has room for 160 tokens."""
    setup, oracle, shapes = layouts.build(name, Attending()), Oracle(Attending(), loss=language_loss), []
    step = Step(setup.model, sgd(setup.parameters()), layout=setup.layout(), split=Sequences(pack=pack))

    def loss_fn(microbatch):
        ids = microbatch["input_ids"]
        shapes.append(ids.shape)
        if dist.get_rank() == 1 and ids.numel() > 160:
            raise out_of_memory()
        return Mean(*language_loss(setup.model, microbatch)), {"ids": Cat(ids), "computed": Sum(ids.numel())}

    for seed, rows in enumerate([[8, 0], [2, 6], [5, 3], [3, 5]]):
        report = step(loss_fn, share_of(setup, batch := padded(seed=seed), rows))
        oracle.follow(report, batch)
        assert torch.equal(report.metrics["ids"], batch["input_ids"].cpu())
        assert report.metrics["computed"] <= 1.4 * sum(UNEVEN)
    oracle.assert_same_change(setup.weights(), tolerance=1e-4)
    found = step.evaluate(lambda each: {"loss": loss_fn(each)[0]}, share_of(setup, batch, rows))
    total, count = oracle.loss(oracle.model, batch)
    assert found["loss"] == pytest.approx((total / count).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        *(("ddp", False), ("fsdp", True)),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in ("fsdp", "tp", "fsdp1 original")),
    ],
)
def test_an_engine_takes_the_padded_batchs_step(name, pack):
    run(2, trains, name, pack, reuse=True)


def cuts_finer_before_it_pads():
    setup, shapes = layouts.build("fsdp", Attending()), []
    step = Step(setup.model, sgd(setup.parameters()), split=Sequences(), microbatch=64, check_cuts=False)
    batch = padded([[60, 61, 62], [8, 8, 7, 8]][dist.get_rank()])
    step(lambda each: shapes.append(len(each["labels"])) or Mean(*language_loss(setup.model, each)), batch)
    return shapes


def test_a_rank_cuts_finer_before_it_pads():
    assert run(2, cuts_finer_before_it_pads, reuse=True) == [[1, 1, 1], [2, 1, 1]]


def refused_on_all(name):
    """Only one rank has padding."""
    setup = layouts.build(name, Attending())
    step, before = Step(setup.model, sgd(setup.parameters()), split=Sequences()), setup.weights()
    batch = padded([[16, 16], UNEVEN][dist.get_rank()])
    with pytest.raises(ValueError, match="cannot trim the padding"):
        step(lambda each: Mean(setup.model(**each).mean(1).square().sum(), len(each["labels"])), batch)
    torch.testing.assert_close(setup.weights(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_all_ranks_refuse(name):
    run(2, refused_on_all, name, reuse=True)


def in_a_pipeline(name):
    setup = layouts.build(name, Net())
    oracle = Oracle(Net(), loss=lambda model, batch: next_token(model(batch["tokens"]), batch))
    step = Step(setup.model, sgd(setup.parameters()), split=Sequences(fields=["tokens", "labels"]))
    for seed, lengths in enumerate([UNEVEN, [16, 16], UNEVEN[:5]]):
        batch = padded(lengths, seed=seed)
        batch["tokens"] = batch.pop("input_ids")
        report = step(lambda logits, each: (Mean(*next_token(logits, each)), {"tokens": Cat(each["tokens"])}), batch)
        oracle.follow(report, batch)
        assert torch.equal(report.metrics["tokens"], batch["tokens"].cpu())
    assert report.microbatch == 150
    oracle.assert_same_change(setup.weights(), tolerance=1e-4)


@pytest.mark.parametrize("name", ["1f1b", pytest.param("zero bubble", marks=pytest.mark.slow)])
def test_a_pipeline(name):
    run(2, in_a_pipeline, name, reuse=True)


def context_parallel(name):
    """Each rank has half of the columns, and its tokens see the sum of all in their row."""

    def loss(model, batch, over_ranks=lambda sums: sums):
        x = model(batch["input_ids"])
        context = over_ranks((x * batch["attention_mask"][..., None]).sum(1, keepdim=True))
        return (((x + context / 100).square().sum(2)) * batch["attention_mask"]).sum(), batch["attention_mask"].sum()

    setup, oracle = layouts.build(name, Net()), Oracle(Net(), loss=loss)
    step = Step(setup.model, sgd(setup.parameters()), layout=setup.layout(), split=Sequences(), microbatch=300)
    for seed in range(2):
        batch = padded(seed=seed)
        part = {name: field.chunk(2, dim=1)[dist.get_rank()] for name, field in batch.items()}
        report = step(lambda each: Mean(*loss(setup.model, each, functional.all_reduce)), part)
        oracle.follow(report, batch)
        assert report.microbatch == 4 * 75
    oracle.assert_same_change(setup.weights(), tolerance=1e-4)


def sums_each_column():
    """What the ranks exchange goes by the width alone."""
    setup, oracle, batch = layouts.build("ddp", Attending()), Oracle(Attending(), loss=language_loss), padded()
    step = Step(setup.model, sgd(setup.parameters()), split=Sequences())

    def loss_fn(microbatch):
        dist.all_reduce(microbatch["attention_mask"].sum(0))
        return Mean(*language_loss(setup.model, microbatch))

    oracle.follow(step(loss_fn, share_of(setup, batch, [4, 4])), batch)
    oracle.assert_same_change(setup.weights(), tolerance=1e-4)


def test_ranks_that_exchange_columns_keep_their_width():
    run(2, sums_each_column, reuse=True)


@pytest.mark.parametrize("name", ["unwrapped", "fsdp"])
def test_context_parallel_ranks_keep_their_rows_alike(name):
    run(2, context_parallel, name, reuse=True)
