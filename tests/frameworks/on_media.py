"""Vision-language batches under Trainer: each is cut by example, with its own images."""

import pytest
import torch
import torch.distributed as dist
from framework_setup import accelerate_as_on_gpus, oracle_of, weights_of
from on_trainer import FSDP, FSDP_CONFIG, logged, make_trainer
from torch.distributed.fsdp import FSDPModule

from harness import pictures
from harness.faults import Fault
from truestep import StepError
from truestep.integrations.transformers import Trainer

TOLERANCE = 1e-4  # Transformers computes its norms and rotations in fp32, also in the oracle.
# Two ranks × 2 batches × 4 rows, and a window half full. One batch has no image at all.
GRIDS = [*pictures.QWEN_ROWS, *[[(1, 2, 2)], [(1, 4, 2)]] * 2, *pictures.QWEN_ROWS[::-1], *[[]] * 4]
GRIDS += GRIDS[4:12]
COUNTS = [len(row) for row in GRIDS]


def train_and_compare(model, rows, collate, loss=pictures.whole_loss, most=2, extra=(), **options):
    """Only the first rank is short of memory."""
    oracle = oracle_of(model, loss=lambda model, batches: loss(model, *batches))
    fault = Fault(model.lm_head, "forward", lambda rows: rows > most and dist.get_rank() == 0)
    trainer = make_trainer(model, rows=rows, extra={"data_collator": collate, **dict(extra)}, **options)
    trainer.train()
    batches = [dict(collate(rows[start : start + 4])) for start in range(0, len(rows), 4)]
    losses, norms, _ = zip(*map(oracle.step, (batches[:4], batches[4:])), strict=True)
    oracle.assert_same_change(weights_of(model), TOLERANCE)
    assert [*logged(trainer, "loss"), *logged(trainer, "grad_norm")] == pytest.approx(losses + norms, rel=TOLERANCE)
    assert trainer.last_report.microbatch <= most
    assert not trainer.last_report.spilled
    return trainer, fault


def case_qwen():
    trainer, fault = train_and_compare(pictures.qwen(), GRIDS, pictures.qwen_batch)
    assert fault.fired or dist.get_rank()
    rows = pictures.QWEN_ROWS * 2
    trainer.args.per_device_eval_batch_size, before = 4, fault.fired
    in_parts = trainer.evaluate(rows)["eval_loss"]
    assert fault.fired > before or dist.get_rank()
    fault.remove()
    assert in_parts == pytest.approx(trainer.evaluate(rows)["eval_loss"], rel=TOLERANCE)


def case_llava():
    train_and_compare(pictures.llava(), COUNTS, pictures.llava_batch, gradient_checkpointing=True)


def case_single_examples():
    train_and_compare(pictures.llava(), COUNTS, pictures.llava_batch, most=1, extra={"step_options": {"microbatch": 1}})


def case_a_loss_of_ones_own_gets_the_processors_fields_and_has_its_count_tried():
    def by_row(model, inputs):
        labels = inputs["labels"][:, 1:]
        logits = model(**inputs).logits[:, :-1]
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        return losses.sum(1) / (labels != -100).sum(1)

    class RowMeans(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return by_row(model, inputs).mean()

    def loss(model, *batches):
        means = torch.cat([by_row(model, pictures.in_float64(batch)) for batch in batches])
        return means.sum(), len(means)

    train_and_compare(pictures.qwen(), GRIDS, pictures.qwen_batch, loss, kind=RowMeans)


def case_fsdp2_with_the_vision_tower_in_the_root():
    for model, rows, collate, layer in (
        (pictures.qwen(), GRIDS, pictures.qwen_batch, "Qwen2VLDecoderLayer"),
        (pictures.llava(), COUNTS, pictures.llava_batch, "LlamaDecoderLayer"),
    ):
        config = FSDP_CONFIG | {"transformer_layer_cls_to_wrap": [layer]}
        with accelerate_as_on_gpus():
            train_and_compare(model, rows, collate, **FSDP | {"fsdp_config": config})
        assert isinstance(model.model.language_model.layers[0], FSDPModule)


def case_fsdp2_with_the_vision_tower_apart_names_the_remedy():
    with accelerate_as_on_gpus(), pytest.raises(StepError, match=r"visual\.blocks\.0.*root unit"):
        train_and_compare(pictures.qwen(), GRIDS, pictures.qwen_batch, **FSDP)


def case_images_that_fit_no_rows_stay_whole_and_say_so():
    model = pictures.llava()
    model.config.image_token_id = None
    Fault(model.model.language_model.embed_tokens, "forward", lambda rows: rows > 2)
    trainer = make_trainer(model, rows=COUNTS, extra={"data_collator": pictures.llava_batch})
    with pytest.raises(torch.OutOfMemoryError, match=r"no telling which row.*per_device_train_batch_size"):
        trainer.train()
