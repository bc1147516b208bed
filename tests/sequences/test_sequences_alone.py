"""`Sequences` in one process: the padded batch's step, or a refusal."""

import io
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from uneven import UNEVEN, Attending, Beside, Smearing, language_loss, next_token, packed, padded

from harness.oracle import sgd
from truestep import Cat, Mean, Sequences, Step, Sum


def tokens(shapes):
    return [rows * width for rows, width in shapes]


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 520), ({"width": 200}, 520), ({"left": True, "positions": True}, 520), ({"left": True}, 1200)],
    ids=["right", "to a fixed width", "left with positions", "left"],
)
def test_the_step_is_the_padded_batchs(options, most):
    beside = Beside()
    for seed in range(3):
        report = beside.follow(batch := padded(seed=seed, **options))
    assert sum(UNEVEN) <= sum(tokens(beside.shapes)) <= most
    assert all(width % 8 == 0 or width == batch["labels"].size(1) for _, width in beside.shapes)
    assert report.microbatch == max(tokens(beside.shapes)) == tokens(beside.shapes)[0]
    assert not beside.tried


@pytest.mark.parametrize("options", [{}, {"left": True, "positions": True}], ids=["right", "left"])
def test_packed_rows_have_no_padding(options):
    beside = Beside(split=Sequences(pack=True), microbatch=200)
    beside.follow(padded(**options))
    assert [rows for rows, _ in beside.shapes] == [1, 1]
    assert sum(tokens(beside.shapes)) == sum(UNEVEN)


def test_a_fixed_budget_holds_but_for_a_longer_row():
    beside = Beside(microbatch=64)
    beside.follow(padded())
    assert all(rows * width <= 64 or rows == 1 for rows, width in beside.shapes + beside.tried)


@pytest.mark.parametrize("pack", [False, True])
def test_a_label_that_counts_is_never_dropped(pack):
    batch = padded()
    batch["labels"][0, 100] = 3
    Beside(split=Sequences(pack=pack)).follow(batch)
    batch = padded(left=True, positions=True)
    batch["labels"][4, -12] = 3
    Beside(split=Sequences(pack=pack, multiple_of=1), microbatch=1).follow(batch)


@pytest.mark.parametrize("pack", [False, True])
def test_a_list_of_batches_is_one_pool_of_rows(pack):
    beside = Beside(split=Sequences(pack=pack))
    beside.follow([padded([60, 4, 9]), padded([5, 62, 100], seed=1), padded([7], seed=2)])
    assert sum(tokens(beside.shapes)) <= 300


def test_a_batch_that_needs_nothing_is_run_once():
    beside = Beside()
    beside.follow(padded([16, 12, 16]))
    assert (beside.shapes, beside.tried) == ([(3, 16)], [])


def pooled(model, batch):
    return model(**batch).mean(1).square().sum(), len(batch["input_ids"])


def centred(model, batch):
    logits = model(**batch)
    return next_token(logits - logits[:, :1].mean(0), batch)


def by_place(model, batch):
    weights = torch.arange(len(batch["labels"])).to(batch["labels"].device)
    return next_token(model(**batch) * (1 + weights[:, None, None]), batch)


REFUSED = {
    "pooling over the padding": ({"loss": pooled}, {}, r"cannot trim the padding.*reads the padding.*fields="),
    "coupled rows": ({"loss": centred}, {}, r"cannot change the order.*couples rows.*objective="),
    "a row's place": ({"loss": by_place, "microbatch": 999}, {}, "cannot change the order"),
    "absolute positions": ({"model": True}, {"left": True, "positions": True}, "leading padding.*ignores position_ids"),
    "attention across rows": ({"model": True, "split": Sequences(pack=True)}, {}, r"cannot pack.*pack=False"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_change_the_result_is_refused(name):
    options, padding, message = REFUSED[name]
    beside = Beside(**options | {"model": Attending(careless="model" in options)})
    if "split" not in options:
        beside.follow(padded([16] * 4, **padding))  # It proves nothing.
    beside.refuses(padded(**padding), message)


def test_a_convolution_is_trimmed_but_not_packed():
    Beside(Attending(block=Smearing)).follow(padded())
    Beside(Attending(block=Smearing), split=Sequences(pack=True)).refuses(padded(), "cannot pack.*convolution")


def test_it_is_tried_again_at_twice_the_width():
    def loss(model, batch):
        return next_token(model(**batch) * (1 + (batch["labels"].size(1) > 100)), batch)

    beside = Beside(loss=loss)
    beside.follow(padded([70, 3, 5]))
    beside.refuses(padded(), "cannot trim")


def test_a_term_that_starts_later_is_found():
    losses = [language_loss]
    beside = Beside(loss=lambda model, batch: losses[0](model, batch))
    for _ in range(4):
        beside.follow(padded())
    losses[0] = centred
    beside.refuses(padded(), "cannot change the order")


def test_rows_without_labels_prove_nothing():
    def loss(model, batch):
        return (model(**batch).mean(1).square().sum(1) * batch["weight"]).sum(), batch["weight"].sum()

    batch = padded()
    Beside(loss=loss).refuses(batch | {"weight": (batch["attention_mask"].sum(1) > 30).long()}, "cannot trim")


def test_a_microbatch_without_labels_costs_no_step():
    def by_hand(model, batch):
        counts = batch["labels"][:, 1:] != -100
        mean = (model(**batch)[:, :-1].square().sum(2) * counts).sum() / counts.sum()
        return mean * counts.sum(), counts.sum()

    batch, beside = padded([150, 5, 7, 9]), Beside(loss=by_hand)
    batch["labels"][0] = -100
    assert beside.follow(batch).applied
    assert beside.follow(padded([150, 5, 7, 9])).microbatch == 150


def test_check_cuts_turns_the_trials_off():
    beside = Beside(check_cuts=False)
    beside.follow(padded())
    assert not beside.tried


def test_a_fault_in_the_loss_is_raised_as_itself():
    Beside(loss=lambda model, batch: batch["targets"]).refuses(padded(), "targets", KeyError)


def test_other_names():
    def loss(model, batch):
        return next_token(model(batch["input_ids"], batch["real"]), {"labels": batch["y"]})

    ids, mask, labels = padded().values()
    batch = {"input_ids": ids, "real": mask, "y": labels}
    Beside(loss=loss, split=Sequences("real", ["input_ids", "y"])).follow(batch)
    Beside(loss=loss, split=Sequences("real")).refuses(batch, "cannot trim.*fields=")
    Beside(loss=loss, split=Sequences("real", ["tokens"])).refuses(batch, "fields= names 'tokens'")
    Beside(loss=loss).refuses(batch, r"no 'attention_mask'.*\['input_ids', 'real', 'y'\]")


def test_a_mask_of_four_dimensions_is_refused():
    batch = padded([4, 8])
    batch["attention_mask"] = batch["attention_mask"][:, None, None].expand(-1, 1, 8, -1)
    Beside().refuses(batch, r"\[rows, tokens\].*\[2, 1, 8, 8\]")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Sequences(fields="labels"),
        lambda: Sequences(multiple_of=0),
        lambda: Sequences(pack="yes"),
        lambda: Step(Attending(), split=Sequences),
        lambda: Step(Attending(), split=Sequences(), rows=len),
    ],
)
def test_bad_arguments(make):
    with pytest.raises((TypeError, ValueError), match=r"fields|multiple_of|pack|brackets"):
        make()


@pytest.mark.parametrize("check_cuts", [True, False])
@pytest.mark.parametrize("how", ["right", "left", "pack", "list", "came packed"])
def test_results_come_back_in_order_and_width(how, check_cuts):
    model, batch = Attending(), padded(left=how == "left", positions=how == "left")
    batch = packed() if how == "came packed" else batch | {"name": list("abcdefgh")}
    real = batch.get("attention_mask", torch.ones_like(batch["labels"])).bool()

    def results(microbatch):
        logits, labels = model(**microbatch), microbatch["labels"]
        found = {"logits": logits, "labels": labels, "counted": logits[labels != -100]}
        if how != "came packed":
            found |= {"names": microbatch["name"], "shifted": logits[:, :-1, 0]}
            if how == "right":
                found["predicted"] = logits[:, :-1][microbatch["attention_mask"][:, 1:].bool()]
        return {name: Cat(value, local=name == "labels") for name, value in found.items()}

    step = Step(
        model, sgd(model.parameters()), split=Sequences(pack=how == "pack"), microbatch=300, check_cuts=check_cuts
    )
    wanted = {name: each.value for name, each in results(batch).items()}
    given = [{name: field[rows] for name, field in batch.items()} for rows in (slice(3), slice(3, 8))]
    given = given if how == "list" else batch
    for found in (
        step.evaluate(results, given),
        step(lambda microbatch: (Mean(*language_loss(model, microbatch)), results(microbatch)), given).metrics,
    ):
        torch.testing.assert_close(found["logits"], wanted["logits"].cpu() * real[..., None].cpu())
        torch.testing.assert_close(found["counted"], wanted["counted"].cpu())
        assert torch.equal(found["labels"], batch["labels"])
        if how == "right":
            torch.testing.assert_close(found["predicted"], wanted["predicted"].cpu())
        if how != "came packed":
            assert found["names"] == batch["name"]
            torch.testing.assert_close(found["shifted"], (wanted["shifted"] * real[:, 1:] * real[:, :-1]).cpu())


@pytest.mark.parametrize("features", [16, 24])
def test_features_are_not_taken_for_tokens(features):
    def results(microbatch):
        return {"x": Cat(microbatch["attention_mask"].sum(1, keepdim=True).expand(-1, features))}

    for width in (24, 16):
        found = Step(Attending(), split=Sequences(), microbatch=24).evaluate(results, padded([9, 12], width=width))
        assert found["x"].tolist() == [[9] * features, [12] * features]


def test_an_objective_may_not_read_the_padding():
    model = Attending()
    step = Step(model, sgd(model.parameters()), split=Sequences())

    def values(microbatch):
        return {"x": Cat(model(**microbatch)), "mask": Cat(microbatch["attention_mask"])}

    def masked(whole):
        return (whole["x"] * whole["mask"][..., None]).mean(1).square().sum()

    wanted = masked({name: each.value for name, each in values(padded()).items()}).item()
    with pytest.raises(ValueError, match="reads the padding of 'x'"):
        step(values, padded(), objective=lambda whole: whole["x"].mean(1).square().sum())
    assert step(values, padded(), objective=masked).loss == pytest.approx(wanted, rel=1e-5)


def test_a_result_that_cannot_be_put_back():
    with pytest.raises(ValueError, match=r"cannot put 'x' back.*one entry for each row"):
        Step(Attending(), split=Sequences(), check_cuts=False).evaluate(lambda _: {"x": Cat([1])}, padded())
    with pytest.raises(ValueError, match=r"cannot trim.*the metric 'x'"):
        Step(Attending(), split=Sequences()).evaluate(lambda batch: {"x": Sum(batch["labels"].numel())}, padded())


def test_a_packed_batch_is_cut_between_its_sequences_when_it_must_be():
    seen = []

    def loss(model, batch):
        seen.append(batch)
        return language_loss(model, batch)

    batch, ends = packed(), torch.tensor([0, *UNEVEN]).cumsum(0).int()
    batch |= {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 150, "max_length_k": 150}
    batch["seq_idx"] = (batch["position_ids"] == 0).cumsum(1) - 1
    beside = Beside(loss=loss)
    beside.follow(batch)
    assert (beside.shapes, beside.tried) == ([(1, sum(UNEVEN))], [])
    beside.fits = lambda rows, width: width <= 200
    assert beside.follow(batch).retries == 1
    for each in seen:
        lengths = each["seq_idx"][0].bincount().cpu()
        assert each["cu_seq_lens_k"].tolist() == [0, *lengths.cumsum(0).tolist()]
        assert each["max_length_q"] == lengths.max()


def test_packed_sequences_that_see_each_other_stay_together():
    report = Beside(Attending(careless=True), fits=lambda rows, width: width <= 200).follow(packed())
    assert (report.microbatch, report.spilled > 0) == (sum(UNEVEN), True)
    Beside(Attending(careless=True), microbatch=200).refuses(packed(), "cannot cut between packed sequences")


def test_padding_at_the_end_of_a_pack_does_not_hide_that_sequences_see_each_other():
    batch = packed([70, 80, 60, 4])
    batch["labels"][:, -4:] = -100
    Beside(Attending(careless=True), microbatch=160).refuses(batch, "cannot cut between packed sequences")
    Beside(microbatch=160).follow(batch)


def test_a_long_row_spills_and_leaves_the_budget_alone():
    beside = Beside(fits=lambda rows, width: width <= 100)
    for retries in (1, 0):
        report = beside.follow(padded([150, 20, 22, 24, 21]))
        assert (report.retries, report.spilled > 0, beside.shapes[-2:]) == (retries, True, [(1, 150), (4, 24)])
    Beside(fits=lambda rows, width: width <= 100, spill=False).refuses(
        padded([150, 20, 20]), "even at one sequence", torch.OutOfMemoryError
    )


def test_the_budget_is_saved_and_rows_are_never_read_as_tokens(tmp_path):
    batch, model = padded([40] * 8), Attending()
    beside = Beside(fits=lambda rows, width: rows * width <= 100)
    assert (beside.follow(batch).microbatch, beside.follow(batch).retries) == (80, 0)
    by_rows = Step(model, sgd(model.parameters()))
    by_rows._state.sizes.latest.failed(4)
    for source, tokens_wanted in ((beside.step, 80), (by_rows, 320)):
        resumed, folder, file = Beside(), tmp_path / str(tokens_wanted), io.BytesIO()
        dcp.save({"step": source}, checkpoint_id=folder, no_dist=True)
        dcp.load({"step": resumed.step}, checkpoint_id=folder, no_dist=True)
        assert resumed.follow(batch).microbatch == tokens_wanted
    torch.save(beside.step.state_dict(), file)
    by_rows.load_state_dict(state := torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert by_rows(lambda microbatch: Mean(*language_loss(model, microbatch)), batch).microbatch == 8
    assert json.loads(state["policies"])["microbatch_tokens"]["size"] == 80
