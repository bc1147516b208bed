"""Faults that show on only some rows, or in only some plans. The trial must pick those, whenever they come."""

import pytest
import torch
from uneven import Attending, Beside, Smearing, language_loss, next_token, packed, padded

from truestep import Sequences


def past_the_early_trials(beside, batch):
    for _ in range(4):
        beside.follow(batch)
    return beside


def looks_ahead(model, batch):
    """As a convolution does that is not causal. One column of padding is all that it reads."""
    logits, mask = model(**batch), batch["attention_mask"]
    ahead = torch.nn.functional.pad(logits[:, 1:], (0, 0, 0, 1))
    return ((logits + ahead).square().mean(2) * mask).sum(), mask.sum()


def predicts_the_first_padding(model, batch):
    """As where the end of a text is also the padding."""
    labels = batch["input_ids"].masked_fill(batch["attention_mask"].roll(1, 1) == 0, -100)
    return next_token(model(**batch), {"labels": labels})


@pytest.mark.parametrize("loss", [looks_ahead, predicts_the_first_padding])
def test_a_row_that_loses_its_last_column_of_padding(loss):
    Beside(loss=loss).refuses(padded([150, 3, 16, 5]), "cannot trim the padding")
    beside = past_the_early_trials(Beside(loss=loss), padded([150, 3, 13, 5]))
    beside.refuses(padded([150, 3, 16, 5]), "cannot trim the padding")


@pytest.mark.parametrize("how", ["a label on padding", "a hole"])
def test_a_row_of_another_kind(how):
    def loss(model, batch):
        """A masked token sees its whole row, as under Transformers' eager attention."""
        logits, mask = model(**batch), batch["attention_mask"][..., None]
        logits = torch.where(mask == 0, logits.mean(1, keepdim=True), logits)
        return next_token(logits + logits.roll(1, 1) * (how == "a hole"), batch)

    batch = padded([150, 8, 20, 24])
    beside = past_the_early_trials(Beside(loss=loss), batch)
    if how == "a hole":
        batch["attention_mask"][2, 10], batch["labels"][2, 10:12] = 0, -100
    else:
        batch["labels"][2, 21] = 3
    beside.refuses(batch, "cannot trim the padding")


def test_the_widest_batch_of_a_list_is_tried():
    def loss(model, batch):
        return next_token(model(**batch) * (1 + (batch["labels"].size(1) > 100)), batch)

    Beside(loss=loss).refuses([padded([90, 3, 3, 3, 3]), padded([150, 60, 60, 60])], "cannot trim the padding")


def test_a_term_on_the_padding_that_warms_up():
    weight = torch.zeros(())

    def loss(model, batch):
        total, count = language_loss(model, batch)
        return total + weight.item() * model(**batch).square().sum(), count

    beside = Beside(loss=loss)
    beside.follow(padded())
    weight += 0.1
    beside.refuses(padded(), "cannot trim the padding")


@pytest.mark.parametrize(
    ("split", "rows"), [(Sequences(), 8), (Sequences()._within(64), 2)], ids=["asked", "adapter's"]
)
def test_what_only_a_smaller_budget_changes(split, rows):
    def loss(model, batch):
        logits = model(**batch)
        return next_token(logits - logits[:, :1].mean(0), batch)

    beside = Beside(loss=loss, split=split, fits=lambda height, width: height < rows)
    beside.refuses(padded([16] * rows, width=32), "cannot change the order")


def test_a_term_that_starts_in_a_step_with_another_trial():
    terms = []

    def loss(model, batch):
        logits = model(**batch)
        return next_token(logits - sum(term(logits) for term in terms), batch)

    beside = past_the_early_trials(Beside(loss=loss), padded([150, 3, 13, 5]))
    terms.append(lambda logits: logits[:, :1].mean(0))
    beside.refuses(padded([150, 3, 16, 5]), "cannot change the order")


@pytest.mark.parametrize(
    ("lengths", "prompts"), [([150, 5, 6, 7], "aabb"), ([150, 5, 6, 7, 140, 9, 30, 8], "abcdabcd")], ids=["near", "far"]
)
def test_rows_that_are_coupled_in_pairs(lengths, prompts):
    def loss(model, batch):
        logits, together = model(**batch), batch["prompt"][:, None] == batch["prompt"]
        return next_token(logits - (together.to(logits) @ logits[:, 0])[:, None], batch)

    batch = padded(lengths)
    batch["prompt"] = batch["labels"].new_tensor(list(map(ord, prompts)))
    Beside(loss=loss).refuses(batch, "cannot change the order")


def test_a_pack_of_one_row_proves_nothing():
    beside = Beside(Attending(block=Smearing), split=Sequences(pack=True))
    past_the_early_trials(beside, padded([30])).refuses(padded([30, 3, 4]), "cannot pack")


def test_rows_that_fit_the_budget_only_when_packed():
    beside = Beside(Attending(block=Smearing), split=Sequences(pack=True), microbatch=64)
    beside.refuses(padded([50, 6]), "cannot pack")
    beside = Beside(split=Sequences(pack=True), microbatch=64)
    beside.follow(padded([50, 6]))
    assert max(rows * width for rows, width in beside.shapes + beside.tried) == 56


def test_a_packed_sequence_without_labels_proves_nothing():
    batch = packed([6, 5, 40, 50])
    batch["labels"][0, 6:11] = -100
    Beside(Attending(careless=True), microbatch=60).refuses(batch, "cannot cut between packed sequences")
