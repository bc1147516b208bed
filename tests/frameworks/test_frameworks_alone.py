"""The adapters in one process. The frameworks import slowly, so only a test that runs imports them."""

import os
from unittest import mock

import pytest
import torch
from torch.nn.functional import cross_entropy

TOKENS = torch.arange(2, 18).view(4, 4)
ROWS = [{"input_ids": row, "labels": row.masked_fill(torch.arange(4) <= i % 3, -100)} for i, row in enumerate(TOKENS)]


@pytest.fixture
def trainers():
    pytest.importorskip("accelerate")
    stock = pytest.importorskip("transformers").Trainer
    from truestep.integrations.transformers import Trainer

    return stock, Trainer


@pytest.fixture
def train(trainers, tmp_path):
    """Takes one step, and returns its loss and norm."""
    from framework_setup import forget_accelerator, make_model
    from transformers import TrainingArguments

    def train(kind, arguments=None, **options):
        forget_accelerator()
        fixed = {"per_device_train_batch_size": 4, "max_steps": 1, "logging_steps": 1, "save_strategy": "no"}
        arguments = TrainingArguments(str(tmp_path), use_cpu=True, disable_tqdm=True, **fixed | (arguments or {}))
        trainer = kind(make_model("llama"), arguments, train_dataset=ROWS, **options)
        trainer.train()
        assert "backward" not in vars(trainer.accelerator)
        assert "training_step" not in vars(trainer)
        return [trainer.state.log_history[0][name] for name in ("loss", "grad_norm")]

    with mock.patch.dict(os.environ):
        yield train
    forget_accelerator()


def token_losses(outputs, labels):
    return cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")


def test_a_mean_of_row_means_is_cut_by_its_rows(train, trainers):
    def loss(outputs, labels, num_items_in_batch):
        return (token_losses(outputs, labels).sum(1) / (labels != -100).sum(1)).mean()

    stock, ours = trainers
    cut = train(ours, compute_loss_func=loss, step_options={"microbatch": 3})
    assert cut == pytest.approx(train(stock, compute_loss_func=loss), rel=1e-5)


def test_losses_whose_count_is_known_are_cut(train, trainers):
    def loss(outputs, labels, num_items_in_batch):
        return token_losses(outputs, labels).sum() / num_items_in_batch.float()

    stock, ours = trainers
    cut, whole = {"step_options": {"microbatch": 1}}, train(stock)
    accumulating = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    assert train(ours, accumulating, **cut) == pytest.approx(whole, rel=1e-5)
    assert train(ours, compute_loss_func=loss, **cut) == pytest.approx(whole, rel=1e-5)
    smooth = {"label_smoothing_factor": 0.1}
    assert train(ours, smooth, **cut) == pytest.approx(train(stock, smooth), rel=1e-5)


def test_a_backward_inside_compute_loss_is_weighed_with_the_loss(train, trainers):
    def compute_loss(self, model, inputs, **_):
        self.accelerator.backward(model.lm_head.weight.square().sum())
        return model(**inputs).loss

    stock, ours = (type("Penalised", (base,), {"compute_loss": compute_loss}) for base in trainers)
    assert train(ours) == pytest.approx(train(stock), rel=1e-5)


@pytest.fixture
def module():
    class Module(pytest.importorskip("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.layer.parameters(), lr=0.1)

        def training_step(self, batch):
            return self.layer(batch).sum()

    return Module()


def fit(module, rows=None):
    import lightning

    from truestep.integrations.lightning import TruestepPrecision

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", devices=1, max_epochs=1, plugins=TruestepPrecision(), **quiet)
    with mock.patch.dict(os.environ):
        trainer.fit(module, torch.utils.data.DataLoader(torch.ones(8, 3) if rows is None else rows, batch_size=4))
    return trainer


def test_the_plugin_leaves_dtypes_alone_in_full_precision(module):
    dtypes = [torch.complex64, torch.bfloat16, torch.float64]
    module.others = torch.nn.ParameterList(torch.nn.Parameter(torch.ones(1, dtype=each), False) for each in dtypes)
    fit(module)
    assert [param.dtype for param in module.others] == dtypes


def test_a_step_that_the_plugin_skips_leaves_the_buffers(module):
    module.layer = torch.nn.Sequential(torch.nn.BatchNorm1d(3), module.layer)
    expected, rows = torch.nn.BatchNorm1d(3), torch.arange(12.0).view(4, 3)
    expected(rows)
    fit(module, torch.cat([rows, rows * torch.nan]))
    torch.testing.assert_close(dict(module.layer[0].named_buffers()), dict(expected.named_buffers()))


def test_the_plugin_refuses_a_second_call_of_the_closure(module):
    class Twice(torch.optim.SGD):
        def step(self, closure):
            closure()
            closure()

    module.configure_optimizers = lambda: Twice(module.parameters())
    with pytest.raises(RuntimeError, match="Twice evaluates the loss more than once"):
        fit(module)


@pytest.mark.parametrize(("when", "logged"), [("before", -1), ("after", -1), ("never", 8)])
def test_a_module_may_log_grad_norm_itself(module, when, logged):
    def training_step(batch):
        module.optimizers().zero_grad()
        module.manual_backward(module.layer(batch).sum())
        if when == "before":
            module.log("grad_norm", -1.0, prog_bar=True)
        module.optimizers().step()
        if when == "after":
            module.log("grad_norm", -1.0, prog_bar=True)

    module.training_step, module.automatic_optimization = training_step, False
    assert fit(module).callback_metrics["grad_norm"].item() == pytest.approx(logged)
