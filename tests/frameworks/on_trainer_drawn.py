"""Stock's Trainer and truestep's, side by side on drawn options, losses and subclasses."""

import random

import torch
import torch.distributed as dist
import transformers
from framework_setup import collate, make_model, oracle_of, shifted, weights_of
from on_trainer import make_trainer
from on_trainer_losses import ROWS, contrastive, distilled, own_loss, row_mean, token_losses, token_mean, with_loss
from torch.nn.functional import cross_entropy

from harness.faults import Fault
from truestep.integrations.transformers import Trainer, TrainerMixin


def total(model, batch, *_):
    return token_losses(model, batch).sum() / 50


def times_ranks(model, batch, trainer, items):
    return token_losses(model, batch).sum() / items * trainer.args.world_size


def smoothed(model, batch):
    logits = model(input_ids=batch["input_ids"]).logits
    return cross_entropy(logits.transpose(1, 2), shifted(batch["labels"]), label_smoothing=0.1)


# name: (a subclass's loss, what is meant by it, whether that adds up, options)
LOSSES = {
    "the model's": (None, own_loss, True, {}),
    "smoothed": (None, smoothed, True, {"label_smoothing_factor": 0.1}),
    "by token": (token_mean, token_mean, True, {}),
    "by row": (row_mean, row_mean, True, {}),
    "a sum": (total, total, True, {}),
    "times the ranks": (times_ranks, token_mean, True, {}),
    "distilled": (distilled, distilled, False, {}),
    "contrastive": (contrastive, contrastive, False, {}),
}


class Passing(transformers.Trainer):
    def training_step(self, model, inputs, *args):
        self.rows = len(inputs["labels"])
        return super().training_step(model, inputs, *args)

    def _prepare_inputs(self, inputs):
        assert self.rows == len(inputs["labels"])
        return super()._prepare_inputs(inputs)


class Copied(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, self._prepare_inputs(inputs), num_items_in_batch=num_items_in_batch)
        self.accelerator.backward(loss / self.args.gradient_accumulation_steps)
        return loss.detach()


class Looking(transformers.Trainer):
    def training_step(self, *args):
        loss = super().training_step(*args)
        assert self.model.lm_head.weight.grad.isfinite().all()
        return loss


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []
        for event in (name for name in dir(transformers.TrainerCallback) if name.startswith("on_")):
            setattr(
                self, event, lambda args, state, *_, event=event, **__: self.seen.append((event, state.global_step))
            )


def windows_of_stock(trainer, rows):
    """Trains. Returns each window's batches on all ranks, without the rows that the epoch has had."""
    fetch, own, gathered = trainer.get_batch_samples, [], [None] * dist.get_world_size()
    index = {tuple(row["input_ids"].tolist()): at for at, row in enumerate(rows)}

    def noting(*args):
        batches, count = fetch(*args)
        own.append([[index[tuple(ids[ids > 0].tolist())] for ids in batch["input_ids"]] for batch in batches])
        return batches, count

    trainer.get_batch_samples = noting
    trainer.train()
    dist.all_gather_object(gathered, own)
    left = dict(enumerate(rows))
    for window in zip(*gathered, strict=True):
        batches = [batch for turn in zip(*window, strict=True) for batch in turn]
        yield list(filter(None, ([left.pop(at) for at in batch if at in left] for batch in batches)))
    assert not left


def side_by_side(seed):
    draw = random.Random(seed)
    name, override = draw.choice(list(LOSSES)), draw.choice([None, None, Passing, Copied, Looking])
    loss, meant, adds_up, options = LOSSES[name]
    kind, rows, size = draw.choice(["llama", "gpt2"]), ROWS[: draw.randint(9, 20)], draw.choice([3, 4])
    options = options | {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": draw.choice([1, 2, 3]),
        "max_grad_norm": draw.choice([0.0, 0.5]),
        "train_sampling_strategy": draw.choice(["sequential", "random", "group_by_length"]),
        "average_tokens_across_devices": draw.random() < 0.8,
        "gradient_checkpointing": draw.random() < 0.2,
        "auto_find_batch_size": draw.random() < 0.3,
    }
    stock = with_loss(loss, override or transformers.Trainer) if loss else override or transformers.Trainer
    bases = draw.choice([(TrainerMixin, stock), (stock, Trainer)]) if stock is not transformers.Trainer else (Trainer,)
    trainers = [
        make_trainer(make_model(kind), each, rows, {"callbacks": [Events()]}, **options)
        for each in (stock, type("Ours", bases, {}))
    ]
    if adds_up and draw.random() < 0.4:
        Fault(trainers[1].model.lm_head, draw.choice(["forward", "backward"]), lambda n: n > 2 and dist.get_rank() == 1)
    print(f"seed {seed}: {name}, {kind}, {len(rows)} rows, {override}, {bases}, {options}")

    def of_window(model, batches):
        return sum(meant(model, each) for each in batches), len(batches)

    oracle = oracle_of(make_model(kind), options["max_grad_norm"], of_window)
    torch.manual_seed(seed)
    for window in windows_of_stock(trainers[0], rows):
        oracle.step([collate(each) for each in ([[row for batch in window for row in batch]] if adds_up else window)])
    torch.manual_seed(seed)
    trainers[1].train()
    oracle.assert_same_change(weights_of(trainers[1].model), 1e-4)
    assert trainers[1].pop_callback(Events).seen == trainers[0].pop_callback(Events).seen


def case_one():
    side_by_side(4)  # A mean of the rows' means, whose count a pass without gradients cannot read, is cut.


def case_many():
    for seed in range(12):
        side_by_side(seed)


def case_more():
    for seed in range(12, 24):
        side_by_side(seed)
