"""What the adapters do without their frameworks."""

import importlib
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from truestep.integrations import _counting, _window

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
    window = tuple(_window.Batch({"ids": ids}) for ids in torch.arange(sum(lengths)).split(lengths))
    splitter = _window.Splitter(9)
    pieces = splitter.split(window, size)
    assert torch.cat([batch.inputs["ids"] for (batch,) in pieces]).tolist() == list(range(sum(lengths)))
    assert max(map(splitter.rows, pieces)) <= min(size, splitter.rows(window))
    assert sum(not batch.cut for (batch,) in pieces) == sum(length <= size for length in lengths)
    assert len(pieces) == sum(-(-length // size) for length in lengths)


@pytest.mark.parametrize("field", ["pixel_values", "image_grid_thw", "cu_seq_lens_q"])
def test_fields_that_only_seem_to_have_rows_keep_a_batch_whole(field):
    batch = _window.Batch({"input_ids": LABELS, field: torch.zeros(2, 3)})
    assert [piece is batch for (piece,) in _window.Splitter(2).split((batch,), 1)] == [True]


def test_pairs_stay_whole_in_a_short_last_batch_too():
    splitter = _window.Splitter(4)
    for rows in (8, 2):
        assert len(splitter.split((_window.Batch({"ids": torch.arange(rows)}),), 1)) == 1


@pytest.mark.parametrize(
    ("inputs", "shifted", "count"),
    [
        ({"labels": LABELS}, False, 3),
        ({"labels": LABELS}, True, 1),
        ({"labels": LABELS, "shift_labels": LABELS}, True, 3),
        ({"labels": torch.tensor([1, 0])}, True, 2),
        ({"labels": torch.zeros(2, 5)}, False, 2),
        ({"input_ids": LABELS}, True, 2),
    ],
)
def test_labels_or_rows_are_counted(inputs, shifted, count):
    assert _counting.count_labels(inputs, shifted=shifted) == count


@pytest.mark.parametrize("form", ["mean", "offered", "own"])
@pytest.mark.parametrize("flat", [True, False])
def test_the_loss_corrects_a_wrong_expectation(form, flat):
    logits, wrong = torch.randn(2, 3, 4, requires_grad=True), torch.tensor(7)
    arguments = (logits.flatten(0, 1), LABELS.flatten()) if flat else (logits.transpose(1, 2), LABELS)
    total = cross_entropy(*arguments, reduction="sum")
    loss = {"mean": cross_entropy(*arguments), "offered": total / wrong, "own": total / torch.tensor(3)}[form]
    mean = _counting.as_mean(loss, wrong, wrong)
    assert (mean.total.item(), mean.count.item()) == pytest.approx((total.item(), 3))


@pytest.mark.parametrize("copy", [torch.Tensor.float, torch.Tensor.item, torch.clone, lambda n: n.clamp(min=1)])
def test_a_copy_of_the_offered_count_is_recognised(copy):
    offered = torch.tensor(7)
    total = cross_entropy(torch.randn(6, 4, requires_grad=True), LABELS.flatten(), reduction="sum")
    mean = _counting.as_mean(total / copy(offered), offered, offered)
    assert (mean.total.item(), mean.count.item()) == pytest.approx((total.item(), 3))


def test_a_constant_that_divides_a_mean_is_not_taken_for_the_offered_count():
    offered = torch.tensor(2)
    loss = cross_entropy(torch.randn(6, 4, requires_grad=True), LABELS.flatten()) / 2
    assert _counting.as_mean(loss, offered, offered).total.item() == pytest.approx(3 * loss.item())


def test_a_bf16_loss_is_counted_exactly_and_class_weights_still_count():
    logits, labels = torch.randn(903, 2, requires_grad=True), torch.ones(903, dtype=torch.long)
    assert _counting.as_mean(cross_entropy(logits.bfloat16(), labels), torch.tensor(1)).count.item() == 903
    weighted = cross_entropy(logits, labels, torch.tensor([1.0, 0.5]))
    assert _counting.as_mean(weighted, torch.tensor(1)).count.item() == 451.5


def test_only_a_language_model_is_trusted_with_a_loss_that_hides_its_count():
    loss = torch.randn(3, requires_grad=True).norm()
    _counting.require_known_count(loss, torch.tensor(3), generates=True)
    with pytest.raises(ValueError, match="cannot tell what its loss is a mean over"):
        _counting.require_known_count(loss, torch.tensor(3), generates=False)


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
    assert _counting.as_mean(loss, offered, offered).count == 3
    assert not fetched
