"""What the adapters do without their frameworks."""

import importlib
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from truestep._comm.control import Control
from truestep.integrations import _counting
from truestep.integrations._trainer import window as windows
from truestep.integrations._trainer.weighing import Form, Weighing
from truestep.integrations._trainer.weights import Counts, Reading

LABELS = torch.tensor([[1, 2, -100], [0, -100, -100]])


@pytest.mark.parametrize(
    ("adapter", "package"),
    [("transformers", "transformers"), ("transformers", "accelerate"), ("lightning", "lightning")],
)
def test_an_adapter_without_its_framework_says_what_to_install(adapter, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"truestep.integrations.{adapter}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'truestep\[{adapter}\]'"):
        importlib.import_module(f"truestep.integrations.{adapter}")


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(1, 10))
def test_a_window_is_cut_into_its_rows_in_order(lengths, size):
    window = tuple(windows.Batch({"ids": ids}) for ids in torch.arange(sum(lengths)).split(lengths))
    pieces = windows.split(window, size)
    assert torch.cat([batch.inputs["ids"] for (batch,) in pieces]).tolist() == list(range(sum(lengths)))
    assert max(map(windows.rows, pieces)) <= min(size, windows.rows(window))
    assert sum(batch.share for (batch,) in pieces) == pytest.approx(len(lengths))
    assert len(pieces) == sum(-(-length // size) for length in lengths)


@pytest.mark.parametrize("field", ["pixel_values", "image_grid_thw", "cu_seq_lens_q"])
def test_fields_that_only_seem_to_have_rows_keep_a_batch_whole(field):
    batch = windows.Batch({"input_ids": LABELS, field: torch.zeros(2, 3)})
    assert [piece.inputs is batch.inputs for (piece,) in windows.split((batch,), 1)] == [True]


@pytest.mark.parametrize(
    ("inputs", "shifted", "count"),
    [
        ({"labels": LABELS}, False, 3),
        ({"labels": LABELS}, True, 1),
        ({"labels": LABELS, "shift_labels": LABELS}, True, 3),
        ({"labels": torch.tensor([1, 0])}, True, 2),
        ({"labels": torch.tensor([[1], [0]])}, True, 2),
        ({"labels": torch.zeros(2, 5)}, False, 2),
        ({"input_ids": LABELS}, True, 2),
    ],
)
def test_labels_or_rows_are_counted(inputs, shifted, count):
    assert _counting.count_labels(inputs, shifted=shifted) == count


def read(loss, offered, *, generates=False, other_shift=3):
    """The count if it is certain, and the total and count that the Step gets."""
    reading = Reading(loss, Counts(2, offered, torch.tensor(other_shift), offered, offered, generates))
    mean = reading.weight("read", 1.0, 1).of(loss)
    return reading.certain(), pytest.approx((mean.total.item(), float(mean.count)))


@pytest.mark.parametrize("form", ["mean", "offered", "own"])
@pytest.mark.parametrize("flat", [True, False])
def test_the_loss_corrects_a_wrong_expectation(form, flat):
    logits, wrong = torch.randn(2, 3, 4, requires_grad=True), torch.tensor(7)
    arguments = (logits.flatten(0, 1), LABELS.flatten()) if flat else (logits.transpose(1, 2), LABELS)
    total = cross_entropy(*arguments, reduction="sum")
    loss = {"mean": cross_entropy(*arguments), "offered": total / wrong, "own": total / torch.tensor(3)}[form]
    assert read(loss / 1, wrong) == ("read", (total.item(), 3))


@pytest.mark.parametrize("copy", [torch.Tensor.float, torch.Tensor.item, torch.clone, lambda n: n.clamp(min=1)])
@pytest.mark.parametrize("number", [1, 7])
def test_a_copy_of_the_offered_count_is_recognised(copy, number):
    offered = torch.tensor(number)
    total = cross_entropy(torch.randn(6, 4, requires_grad=True), LABELS.flatten(), reduction="sum")
    assert read(total / copy(offered), offered) == ("read", (total.item(), 3))


def test_a_sum_over_some_of_the_labels_is_divided_by_them_all():
    total = cross_entropy(torch.randn(6, 4, requires_grad=True), LABELS.flatten(), reduction="sum")
    assert read(total / (offered := torch.tensor(7)), offered, other_shift=9) == ("read", (total.item(), 7))


def test_another_factor_or_term_calls_for_a_trial():
    logits = torch.randn(6, 4, requires_grad=True)
    mean, total = (cross_entropy(logits, LABELS.flatten(), reduction=how) for how in ("mean", "sum"))
    assert read(mean / 2, torch.tensor(2)) == (None, (1.5 * mean.item(), 3))
    assert [read(loss, torch.tensor(3))[0] for loss in (mean * 3, total / 5, mean + logits.mean())] == [None] * 3
    assert read(total, torch.tensor(3))[0] == "sum"


def test_a_term_over_nothing_leaves_the_others_their_gradient():
    logits = torch.randn(1, 4, requires_grad=True)
    start, end = (cross_entropy(logits, torch.tensor([label]), ignore_index=4) for label in (1, 4))
    mean = Reading(start + end, Counts(1, *[torch.tensor(1)] * 4, False)).weight("read", 1.0, 1).of(start + end)
    assert (mean.total.item(), mean.count) == (0, 1)
    assert torch.equal(*(torch.autograd.grad(each, logits, retain_graph=True)[0] for each in (mean.total, start)))


@pytest.mark.parametrize(("verdicts", "count"), [({}, "each"), ({"sum": True}, "sum"), ({"rows": None}, "each")])
def test_a_trial_that_cannot_run_is_tried_ever_more_rarely(verdicts, count):
    weighing, control, tried = Weighing(), Control((0,)), []
    window = (windows.Batch({"labels": LABELS}),)

    def adds_up(count, _):
        tried.extend([at] * (count == "rows"))
        return verdicts.get(count, False)

    at = 0
    weighing.learn([Form("Sum", 0, None, False, False, False, False)], {}, window, control, adds_up)
    for at in range(20):  # noqa: B007
        weighing.try_again_if_due(window, control, adds_up)
        weighing.end_window()
    assert (weighing.count, weighing.forbids_cuts) == (count, not verdicts)
    assert tried == ([0, 1, 3, 7, 15] if None in verdicts.values() else [0])
    assert Weighing.loaded(weighing.saved()).count == count


def test_a_bf16_loss_is_counted_exactly_and_class_weights_still_count():
    logits, labels = torch.randn(903, 2, requires_grad=True), torch.ones(903, dtype=torch.long)
    assert _counting.as_mean(cross_entropy(logits.bfloat16(), labels), torch.tensor(1)).count.item() == 903
    weighted = cross_entropy(logits, labels, torch.tensor([1.0, 0.5]))
    assert _counting.as_mean(weighted, torch.tensor(1)).count.item() == 451.5


def test_only_a_language_model_is_trusted_with_a_fused_loss():
    class Fused(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, logits: logits.sum()), staticmethod(lambda *_: None)

    loss = Fused.apply(torch.ones(3, requires_grad=True))
    assert read(loss, torch.tensor(5), generates=True) == ("read", (15, 5))
    assert read(loss, torch.tensor(5))[0] is None


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_microbatch_without_a_label_counts_for_nothing_though_it_is_offered_one(is_fused):
    class Fused(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, terms: terms.sum() * 0), staticmethod(lambda *_: None)

    terms, none, one = torch.ones(3, requires_grad=True), torch.tensor(0), torch.tensor(1)
    loss = Fused.apply(terms) if is_fused else terms.sum() / one
    mean = Reading(loss, Counts(1, none, none, one, one, True)).weight("read", 1.0, 1).of(loss)
    assert (mean.total.item(), mean.count) == (loss.item(), 0)


def test_a_mean_over_nothing_adds_nothing():
    logits = torch.randn(2, 4, requires_grad=True)
    mean = _counting.as_mean(cross_entropy(logits, torch.tensor([-100, -100])), torch.tensor(0))
    mean.total.backward()
    assert (mean.total, mean.count, logits.grad.abs().sum()) == (0, 0, 0)


def test_offloaded_tensors_are_left_where_they_are():
    fetched = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: fetched.append(1) or tensor):
        offered = torch.tensor(3)
        loss = cross_entropy(torch.randn(6, 4, requires_grad=True), LABELS.flatten(), reduction="sum") / offered
    assert read(loss, offered, generates=True) == ("read", (3 * loss.item(), 3))
    assert not fetched
