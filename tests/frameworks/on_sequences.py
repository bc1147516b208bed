"""Trainer sorts and trims a window's rows by itself."""

import contextlib
import json
import logging
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from framework_setup import VOCABULARY, accelerate_as_on_gpus, collate, make_model, oracle_of, summed, weights_of
from on_trainer import FSDP, make_trainer

from harness.faults import out_of_memory
from truestep import Sequences
from truestep.integrations.transformers import Trainer

LENGTHS = json.loads((Path(__file__).parents[2] / "benchmarks" / "data" / "lengths.json").read_text())["code_alpaca"]
UNEVEN = [100, 5, 9, 7, 3, 90, 12, 6, 20, 4, 110, 8, 5, 6, 7, 95]


def rows_of(lengths):
    draw = torch.Generator().manual_seed(0)
    return [dict.fromkeys(("input_ids", "labels"), torch.randint(2, VOCABULARY, (n,), generator=draw)) for n in lengths]


def train(lengths=UNEVEN, size=4, steps=2, model=None, collator=collate, fits=lambda shape: True, **options):
    """Returns the shapes that the model was given, and those that stock would give it."""
    model, rows, shapes = model or make_model("llama"), options.pop("rows", None) or rows_of(lengths), []
    oracle, weights = oracle_of(model, loss=options.pop("loss", one_by_one)), options.pop("weights", weights_of)
    extra = {"data_collator": collator, **options.pop("extra", {})}
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps}
    trainer = make_trainer(model, rows=rows, extra=extra, **sizes, **options)

    def note(_, inputs):
        shapes.append(tuple(inputs[0].shape))
        if not fits(shapes[-1]):
            raise out_of_memory()

    model.get_input_embeddings().register_forward_pre_hook(note)
    trainer.train()
    for start in range(0, len(rows), 2 * size * steps):
        oracle.step(rows[start : start + 2 * size * steps])
    oracle.assert_same_change(weights(model), 1e-4)
    own = [rows[at : at + size] for at in range(dist.get_rank() * size, len(rows), 2 * size)]
    return shapes, [tuple(collator(each)["input_ids"].shape) for each in own]


def one_by_one(model, rows):
    totals = (
        torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
        for ids, labels in (row.values() for row in rows)
    )
    return sum(totals), sum((row["labels"][1:] != -100).sum() for row in rows)


def tokens(shapes):
    return [rows * width for rows, width in shapes]


@contextlib.contextmanager
def warnings_logged():
    with mock.patch.object(logging.getLogger("truestep"), "warning") as warning:
        yield warning.call_args_list


def case_real_lengths():
    shapes, stock = train(LENGTHS[:256], size=8, steps=8)
    assert sum(tokens(shapes)) <= 0.65 * sum(tokens(stock))
    assert max(tokens(shapes)) <= max(tokens(stock))


def with_ranks_that_differ(**options):
    """In the second window only rank 1 has padding, and less memory than at first. In the last it has no rows."""
    lengths = [*UNEVEN, *[20] * 4, 300, 5, 9, 7, *[20] * 4, 60, 60, 60, 60, 300, 5, 9]
    shapes, _ = train(lengths, fits=lambda shape: shape != (4, 60), **options)
    assert (1, 300) in shapes
    assert (4, 300) not in shapes
    assert max(tokens(shapes[-2:])) <= 300  # A trial may run the last window's three rows together.


def case_ranks_that_differ():
    with_ranks_that_differ()
    with accelerate_as_on_gpus():
        with_ranks_that_differ(**FSDP)


def case_the_collators_multiple_is_kept():
    def collator(rows):
        return transformers.BatchEncoding(widened(collate(rows)), encoding=[object() for _ in rows], n_sequences=1)

    def widened(batch):
        gap = 0, -batch["labels"].size(1) % 20
        return {name: torch.nn.functional.pad(x, gap, value=-100 * (name == "labels")) for name, x in batch.items()}

    collator.pad_to_multiple_of = 20
    shapes, stock = train(collator=collator)
    assert shapes != stock
    assert all(width % 20 == 0 for _, width in shapes)


class OwnLoss(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


def case_where_batches_run_as_given():
    for options in (
        {"lengths": [100, 97, 99, 95] * 4},
        {"extra": {"step_options": {"split": None}}},
        {"extra": {"step_options": {"microbatch": 4}}},
        {"kind": OwnLoss},
        {"neftune_noise_alpha": 1e-9},
        {"collator": lambda rows: collate(rows) | {"unknown": torch.ones(len(rows))}},
    ):
        shapes, stock = train(**options)
        assert shapes == stock, options


def case_a_failed_trial_is_one_line():
    def with_batch_widths(model, rows):
        batches = [collate(rows[at : at + 4]) for at in range(0, len(rows), 4)]
        means = [(model(**batch).logits, batch["labels"][:, 1:]) for batch in batches]
        losses = (torch.nn.functional.cross_entropy(x[:, :-1].mT, y, reduction="sum") for x, y in means)
        return sum(losses), sum((y != -100).sum() for _, y in means)

    model = make_model("llama")
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden + hidden.mean(1, keepdim=True))
    with warnings_logged() as lines:
        trusting = {"step_options": {"check_cuts": False}}  # That is no word on trimming.
        shapes, stock = train(UNEVEN * 2, model=model, loss=with_batch_widths, extra=trusting)
    assert shapes[-4:] == stock
    assert ["cannot trim the padding" in line.args[1] for line in lines] == [True] * (dist.get_rank() == 0)


def case_a_label_that_is_predicted_from_leading_padding():
    """Eager attention lets that padding see its whole row. Only one row has such a label, late and on one rank."""

    def collator(rows):
        batch = collate([{name: field.flip(0) for name, field in row.items()} for row in rows])
        batch = {name: field.flip(1) for name, field in batch.items()}
        return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}

    def as_given(model, rows):
        """Transformers' own mask in float64 would overflow its softmax, which is in fp32."""
        batches = [collator(rows[at : at + 4]) for at in range(0, len(rows), 4)]
        for batch in batches:
            mask = batch["attention_mask"]
            batch["attention_mask"] = (mask[:, None, None].expand(-1, 1, mask.size(1), -1).tril() - 1).double() * 1e30
        return map(sum, zip(*(summed(model, batch) for batch in batches), strict=True))

    rows, model = rows_of(UNEVEN * 3), make_model("llama", attn_implementation="eager")
    for row in rows[:38] + rows[39:]:
        row["labels"] = row["labels"].index_fill(0, torch.tensor(0), -100)
    with warnings_logged() as lines:
        train(rows=rows, model=model, collator=collator, loss=as_given)
    assert ["cannot trim the leading" in line.args[1] for line in lines] == [True] * (dist.get_rank() == 0)


def case_a_shape_that_fails_after_the_trials():
    lengths = [100, 95, 3, 4, 5, 6, 7, 100, 5, 6, 7, 8, 90, 4, 3, 100]

    def picky(_, inputs):
        if inputs[0].shape[:2] == (5, 8) and dist.get_rank() == 1:
            raise RuntimeError("No kernel for this shape")

    def make():
        model = make_model("llama")
        model.model.norm.register_forward_pre_hook(picky)
        return model

    with warnings_logged() as lines:
        shapes, stock = train(lengths, model=make())
    assert shapes[-2:] == stock
    assert ["No kernel" in line.args[1] for line in lines] == [True] * (dist.get_rank() == 0)
    with pytest.raises(RuntimeError, match="No kernel"):
        train(lengths, model=make(), extra={"step_options": {"split": Sequences()}})


def case_a_row_without_labels_under_a_mean_by_hand():
    def by_hand(output, labels, num_items_in_batch):
        counts, logits = labels[:, 1:] != -100, output.logits[:, :-1].mT
        losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:].clamp(min=0), reduction="none")
        return (losses * counts).sum() / counts.sum()

    rows = rows_of([200, *UNEVEN[1:], *UNEVEN])
    rows[0]["labels"] = torch.full([200], -100)
    shapes, stock = train(rows=rows, extra={"compute_loss_func": by_hand})
    assert shapes[-2:] != stock[-2:]


def case_padding_free_batches_recover():
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    shapes, stock = train(collator=collator)
    assert shapes == stock
    shapes, _ = train(collator=collator, fits=lambda shape: shape[1] <= 112 or not dist.get_rank())
    assert shapes[-1][1] <= 112


def case_packing_when_asked():
    shapes, _ = train(extra={"step_options": {"split": Sequences(pack=True)}})
    assert shapes[-1][0] == 1
    with pytest.raises(ValueError, match="counts rows"):
        train(extra={"step_options": {"split": Sequences(), "microbatch": 4}})
