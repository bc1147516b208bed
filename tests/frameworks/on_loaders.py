"""Rows that the frameworks' loaders repeat, and how Lightning's plugin weighs its batches."""

import itertools
import random

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from framework_setup import collate, make_model, make_rows, oracle_of, weights_of
from framework_setup import sgd as oracles_sgd
from on_lightning import Automatic, fit, plugin
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, l1_loss, mse_loss, one_hot
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, default_collate

from harness.device import DEVICE, on_cpu, on_device
from harness.model import Net, loss_of, make_batch, summed_loss
from harness.oracle import Oracle, sgd, whole_weights
from truestep import Cat, Mean, Step, Sum
from truestep._batch.tree import take_rows
from truestep._frameworks.repeats import Repeats


def rows_of(count):
    batch = on_cpu(make_batch(count))
    return [{"id": at, **{name: field[at] for name, field in batch.items()}} for at in range(count)]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)

    def __len__(self):
        return len(self.rows)


def ids_in(step, batch):
    return step.evaluate(lambda rows: {"ids": Cat(rows["id"].long())}, batch)["ids"].tolist()


def case_accelerates_loaders_give_each_row_once():
    draw, step = random.Random(0), Step(DistributedDataParallel(Net()))
    changes = [dict, lambda batch: {"id": batch["id"][:]}, lambda batch: {k: v.double() for k, v in batch.items()}]
    for _ in range(60):
        count, size, kind = (
            draw.randint(2, 13),
            draw.choice([2, 4]),
            draw.choice(["list", "subset", "stream", "uneven"]),
        )
        split, dispatch = (kind != "uneven" and draw.random() < 0.4 for _ in range(2))
        rows, change = rows_of(count + 3 * (kind == "subset")), draw.choice(changes)
        loader = {
            "list": lambda: DataLoader(rows, size, shuffle=True),  # noqa: B023
            "subset": lambda: DataLoader(rows, size, sampler=SubsetRandomSampler(range(count))),  # noqa: B023
            "stream": lambda: DataLoader(Stream(rows), size),  # noqa: B023
            "uneven": lambda: DataLoader(rows, batch_sampler=[[0, 1], *([at] for at in range(2, count))]),  # noqa: B023
        }[kind]()
        config = DataLoaderConfiguration(split_batches=split, dispatch_batches=dispatch)
        loader = Accelerator(dataloader_config=config).prepare(loader)
        seen = [each for batch in loader for each in ids_in(step, change(batch))]
        assert sorted(seen) == list(range(count)), (count, size, kind, split, dispatch)


def case_each_row_is_left_once_on_any_number_of_ranks():
    for ranks, count, size, split, kind in itertools.product(
        (3, 4), range(1, 18), (1, 2), (False, True), (list, Stream)
    ):
        loader, seen = DataLoader(kind(range(count)), size * ranks**split), []
        for rank in range(ranks):
            for batch in prepare_data_loader(loader, None, ranks, rank, split):
                rest, part = Repeats().left_out(batch, tuple)
                seen += rest.tolist() if part else []
        assert sorted(seen) == list(range(count)), (ranks, count, size, split, kind)


def case_a_collator_that_reorders_loses_no_row():
    def noisy(rows):
        return default_collate(rows) | {"place": torch.arange(len(rows)), "noise": torch.rand(len(rows))}

    def by_size(rows):
        return noisy(sorted(rows, key=lambda row: row["id"]))

    step = Step(DistributedDataParallel(Net()))
    for collator, workers, repeats in [(noisy, 0, []), (by_size, 0, [0]), (by_size, 1, [0])]:
        loader = DataLoader(
            rows_of(7), 4, collate_fn=collator, num_workers=workers, multiprocessing_context="fork" if workers else None
        )
        (found,) = [
            (torch.get_rng_state(), ids_in(step, batch), torch.get_rng_state())
            for batch in Accelerator().prepare(loader)
        ]
        assert sorted(found[1]) == [*repeats, *range(7)]
        assert torch.equal(found[0], found[2])


def case_a_step_on_accelerates_last_batch():
    accelerator, net, rows = Accelerator(), Net(), rows_of(11)
    oracle = Oracle(net)
    model, optimizer, loader = accelerator.prepare(net, sgd(net.parameters()), DataLoader(rows, 4))
    step, other = Step(model, optimizer), on_device(default_collate(rows[4:8]))
    for batch in skip_first_batches(loader, 1):
        assert len(ids_in(step, other)) == 8  # It is as long as the loader's, but another.
        oracle.follow(step(lambda part: loss_of(model(part["tokens"]), part), batch), default_collate(rows[8:]))
    oracle.assert_same_change(whole_weights(net))
    assert len(ids_in(step, batch)) == 8


def case_texts_are_cut_and_a_split_never_sees_an_empty_batch():
    model, named = DistributedDataParallel(Net()), [(at, f"row {at}") for at in range(5)]
    loader, step = Accelerator().prepare(DataLoader(named, 4)), Step(model)
    found = [step.evaluate(lambda rows: {"texts": Sum(len(rows[1]))}, batch) for batch in loader]
    assert found == [{"texts": 5}]

    loader = Accelerator().prepare(DataLoader(range(6), 2, collate_fn=lambda rows: {"id": torch.tensor([rows])}))
    step = Step(model, microbatch=1, split=lambda packed, _: [{"id": packed["id"][0]}])
    assert [each for batch in loader for each in ids_in(step, batch)] == list(range(6))


def contrast(features, labels):
    """Its all-gather needs as many rows on every rank."""
    others = torch.cat(torch.distributed.nn.all_gather(features := features.flatten(1)))
    return cross_entropy(features @ others.T, torch.arange(len(features), device=features.device))


def case_repeats_stay_where_the_forward_needs_them():
    loader, model = Accelerator().prepare(DataLoader(rows_of(11), 3)), DistributedDataParallel(Net())
    step = Step(model, sgd(model.parameters()), microbatch=3)
    counts = [step(lambda rows: Mean(contrast(model(rows["tokens"]), None), 3), batch).count for batch in loader]
    assert counts == [6, 6]

    model = DistributedDataParallel(nn.BatchNorm1d(1).to(DEVICE))
    step = Step(model, sgd(model.parameters()))
    for rows, counted in ((4, 6), (5, 5)):
        loader = Accelerator().prepare(DataLoader(torch.arange(float(rows)).view(-1, 1), 3))
        assert [step(lambda x: Mean(model(x).sum(), len(x)), batch).count for batch in loader] == [counted]

    module, stock, rows = Weighed("ddp", contrast), Weighed("ddp", contrast), rows_of(7)
    loader = DataLoader(rows, 2, sampler=torch.utils.data.DistributedSampler(rows))
    fit(module, plugin(), loader=loader, gradient_clip_val=0.5)
    fit(stock, loader=loader, gradient_clip_val=0.5)
    torch.testing.assert_close(module.weights, stock.weights)


def case_a_rank_that_would_be_a_batch_short_is_refused():
    step = Step(DistributedDataParallel(Net()))
    for count, split in itertools.product(range(5, 13), (False, True)):
        config = DataLoaderConfiguration(split_batches=split, even_batches=False)
        loader = Accelerator(dataloader_config=config).prepare(DataLoader(rows_of(count), 4))
        lengths = [None, None]
        dist.all_gather_object(lengths, len(list(loader)))
        if lengths[0] == lengths[1]:
            assert sorted(each for batch in loader for each in ids_in(step, batch)) == list(range(count))
        else:
            batches = iter(loader)
            with pytest.raises(ValueError, match="Leave even_batches at True"):
                ids_in(step, next(batches))
            batches.close()


def entropy(logits, labels, **options):
    return cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def masked(logits, labels):
    mask = labels != -100
    return (cross_entropy(logits.transpose(1, 2), labels, reduction="none") * mask).sum() / mask.sum()


def targets(logits, labels):
    return one_hot(labels.clamp(min=0), logits.shape[-1]).to(logits)


def gathered(logits, labels):
    picked = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)
    return -(picked * (labels >= 0)).sum() / (labels >= 0).sum().clamp(min=1)


def masked_errors(logits, labels):
    return (logits - targets(logits, labels)).square().sum(-1).mul(labels >= 0).sum() / (labels >= 0).sum().clamp(min=1)


ADD_UP = {
    "mean": entropy,
    "halved": lambda *given: 0 + entropy(*given) / 2,
    "smoothed": lambda logits, labels: entropy(logits, labels, label_smoothing=0.2),
    "weighted": lambda logits, labels: entropy(logits, labels, weight=torch.arange(1, 13).to(logits)),
    "clamped": lambda logits, labels: summed_loss(logits, labels) / (labels != -100).sum().clamp(min=1),
    "masked": masked,
    "picked": lambda logits, labels: entropy(logits, labels, reduction="none")[labels.flatten() != -100].mean(),
    "mean of it": lambda *given: entropy(*given).mean(),
    "gathered": gathered,
    "soft": lambda logits, labels: cross_entropy(logits.flatten(0, 1), targets(logits, labels).flatten(0, 1)),
    "mse": lambda logits, labels: mse_loss(logits, targets(logits, labels)),
    "l1": lambda logits, labels: l1_loss(logits, targets(logits, labels)),
    "binary": lambda logits, labels: binary_cross_entropy_with_logits(logits, targets(logits, labels)),
    "masked errors": masked_errors,
    "terms of one count": lambda *given: entropy(*given) + 0.3 * masked_errors(*given) - gathered(*given) / 4,
}
OTHERS = {
    "two terms": lambda logits, labels: entropy(logits, labels) + logits.square().mean(),
    "terms of two counts": lambda logits, labels: entropy(logits, labels) + mse_loss(logits, targets(logits, labels)),
    "squared": lambda *given: entropy(*given) ** 2,
    "summed": summed_loss,
    "own weights": lambda logits, labels: entropy(logits, labels) * ((labels != -100).sum().item() / 8),
    "own variance": lambda logits, labels: (logits - 1).square().sum() / (labels.abs().sum() / 7 + 0.01),
    "negatives": lambda logits, _: cross_entropy(
        logits[:, 0] @ logits[:, 1].T, torch.arange(len(logits)).to(logits).long()
    ),
    "two tasks": lambda logits, labels: (
        entropy(logits, labels) if len(logits) % 2 else mse_loss(logits, logits.detach() + 1)
    ),
}


class Weighed(Automatic):
    def __init__(self, layout, loss):
        super().__init__(layout)
        self.loss_of = loss

    def training_step(self, batch):
        return {"loss": self.loss_of(self.net(batch["tokens"]), batch["labels"])}


def case_plugin_gives_the_whole_window_and_each_row_once():
    draw = random.Random(0)
    layouts = itertools.cycle(["ddp", "fsdp2", "ddp", "fsdp1", "ddp"])
    for (name, loss), layout in zip(ADD_UP.items(), layouts, strict=False):
        count, size, length = draw.randint(5, 14), draw.randint(2, 3), draw.randint(1, 3)
        precision, tolerance = draw.choice([("32-true", 2e-5), ("32-true", 2e-5), ("16-mixed", 1e-2)])
        print(name, layout, count, size, length, precision)
        rows, module = rows_of(count), Weighed(layout, loss)
        for row in rows[:: 2 * size * length]:
            row["labels"][0] = 1  # No window is empty.
        sampler = torch.utils.data.DistributedSampler(rows, shuffle=False)
        loader = DataLoader(rows, size, sampler=sampler)
        fit(module, plugin(precision, 16.0), loader=loader, accumulate_grad_batches=length, gradient_clip_val=0.5)
        oracle = Oracle(
            Net(), clip=0.5, loss=lambda net, batch, f=loss: (f(net(batch["tokens"]), batch["labels"]), torch.tensor(1))
        )
        for start in range(0, count, 2 * size * length):
            oracle.step(default_collate(rows[start:][: 2 * size * length]))
        oracle.assert_same_change(module.weights, tolerance)


def case_plugin_gives_any_other_loss_the_mean_of_its_batches():
    batches = [on_cpu(make_batch(2 + at % 3, at)) for at in range(8)]
    for name, loss in OTHERS.items():
        print(name)
        module, stock = Weighed("ddp", loss), Weighed("ddp", loss)
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1e3}
        own = batches[dist.get_rank() :: 2]
        fit(stock, batches=own[:2], **options)
        fit(module, plugin(), batches=own[:2], **options)
        torch.testing.assert_close(module.weights, stock.weights)

        def mean(net, window, loss=loss):
            return sum(loss(net(each["tokens"]), each["labels"]) for each in window.values()), torch.tensor(len(window))

        module, oracle = Weighed("ddp", loss), Oracle(Net(), clip=1e3)
        oracle.loss = mean
        fit(module, plugin(), batches=own[:3], **options)  # The second window is half full.
        for window in (batches[:4], batches[4:6]):
            oracle.step(dict(enumerate(window)))
        oracle.assert_same_change(module.weights, 1e-4)


def case_plugin_weighs_a_compiled_model_by_its_labels():
    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model, self.layout = torch.compile(model, backend="aot_eager"), "ddp"

        def configure_optimizers(self):
            return oracles_sgd(self.parameters())

        def training_step(self, batch):
            return self.model(**batch).loss

    oracle, rows = oracle_of(model := make_model("llama"), None), make_rows(8)
    batches = [take_rows(collate(rows), start, start + 2) for start in range(2 * dist.get_rank(), 8, 4)]
    fit(Module(model), plugin(), batches=batches, accumulate_grad_batches=2)
    oracle.step(collate(rows))
    oracle.assert_same_change(weights_of(model))


def case_plugin_keeps_a_modules_own_remedy_for_a_short_window():
    batches = [on_cpu(make_batch(3, at)) for at in range(6)]
    windows = batches[:4], batches[4:]

    def by_the_windows_count(logits, labels):
        total = sum((batch["labels"] != -100).sum() for batch in windows[module.global_step])
        return summed_loss(logits, labels) / total * 4

    def by_its_length(logits, labels):
        return entropy(logits, labels) * 4 / len(windows[module.global_step])

    for loss in (by_the_windows_count, by_its_length):
        module, oracle = Weighed("ddp", loss), Oracle(Net())
        fit(module, plugin(), batches=batches[dist.get_rank() :: 2], accumulate_grad_batches=2)
        for window in windows:
            oracle.step({name: torch.cat([batch[name] for batch in window]) for name in window[0]})
        oracle.assert_same_change(module.weights)


def case_a_step_under_lightnings_sampler():
    class Counting(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.layout, self.automatic_optimization = nn.Linear(1, 1), "ddp", False
            self.seen = {True: [], False: []}

        def configure_optimizers(self):
            return sgd(self.parameters())

        def on_fit_start(self):
            self.step = Step(self.trainer.model, self.optimizers())

        def training_step(self, batch):
            self.seen[self.training] += ids_in(self.step, batch)

        validation_step = training_step

        def val_dataloader(self):
            return DataLoader(rows_of(5), 2)

    module, options = Counting(), {"use_distributed_sampler": True, "num_sanity_val_steps": 0}
    fit(module, loader=DataLoader(rows_of(7), 3, sampler=range(7)), **options)
    assert (sorted(module.seen[True]), sorted(module.seen[False])) == (list(range(7)), list(range(5)))
