"""Losses that do not say what they count. They give the whole window's update, or else their batches' mean."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import transformers
from framework_setup import (
    accelerate_as_on_gpus,
    collate,
    make_model,
    make_rows,
    oracle_of,
    shaken,
    shifted,
    weights_of,
)
from on_trainer import FSDP, logged, make_trainer, resumes_bit_for_bit
from torch.nn.functional import cross_entropy, kl_div, logsigmoid, mse_loss

from harness.faults import Fault
from truestep.integrations.transformers import Trainer

# Every row has something to learn. Two ranks take a full window of two batches of four, and one that is half full.
ROWS = [row for row in make_rows(26) if (row["labels"][1:] != -100).any()][:24]


def compare(
    model, loss, *, whole, rows=ROWS, collate=collate, size=4, tolerance=2e-5, extra=None, fault=None, **options
):
    """`loss(model, batch)` is what the user means for one batch in one process."""
    oracle = oracle_of(model, None, lambda model, batches: (sum(loss(model, each) for each in batches), len(batches)))
    options |= {"per_device_train_batch_size": size, "max_grad_norm": 0.0}
    trainer = make_trainer(model, rows=rows, extra={"data_collator": collate, **(extra or {})}, **options)
    if fault:
        fault(model)
    trainer.train()
    length, losses = size * dist.get_world_size() * trainer.args.gradient_accumulation_steps, []
    for window in (rows[start : start + length] for start in range(0, len(rows), length)):
        parts = [window] if whole else [window[start : start + size] for start in range(0, len(window), size)]
        losses.append(oracle.step([in_float64(collate(part)) for part in parts])[0])
    oracle.assert_same_change(weights_of(model), tolerance)
    return trainer, losses


def in_float64(batch):
    return {name: field.double() if field.is_floating_point() else field for name, field in batch.items()}


def own_loss(model, batch):
    return model(**batch).loss


def with_loss(loss, base=Trainer):
    """`loss(model, inputs, trainer, num_items_in_batch)`."""

    class Subclass(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return loss(model, inputs, self, num_items_in_batch)

    return Subclass


def token_losses(model, batch):
    logits = model(input_ids=batch["input_ids"]).logits
    return cross_entropy(logits.transpose(1, 2), shifted(batch["labels"]), reduction="none")


def tokens(batch):
    return shifted(batch["labels"]) != -100


def token_mean(model, batch, *_):
    return token_losses(model, batch).sum() / tokens(batch).sum()


def row_mean(model, batch, *_):
    return (token_losses(model, batch).sum(1) / tokens(batch).sum(1)).mean()


def last_logits(model, batch):
    return model(input_ids=batch["input_ids"]).logits[:, 1]


def distilled(model, batch, *_):
    logits = last_logits(model, batch).log_softmax(-1)
    return token_mean(model, batch) + kl_div(logits, torch.full_like(logits, 1 / 24), reduction="batchmean")


def contrastive(model, batch, *_):
    scores = (logits := last_logits(model, batch)) @ logits.T
    return (scores.logsumexp(1) - scores.diagonal()).mean()


def above_two_rows(model):
    return Fault(model.lm_head, "forward", lambda rows: rows > 2 and dist.get_rank() == 1)


def case_ctc():
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
        "vocab_size": 6,
    }
    sizes |= {"conv_dim": [4], "conv_kernel": [4], "conv_stride": [4], "num_conv_pos_embeddings": 2}
    still = dict.fromkeys(
        ["hidden_dropout", "attention_dropout", "activation_dropout", "final_dropout", "layerdrop"], 0.0
    )
    still |= {"num_conv_pos_embedding_groups": 1, "mask_time_prob": 0.0}
    torch.manual_seed(0)
    labels = [torch.randint(1, 6, (4,)).masked_fill(torch.arange(4) > row * 3 % 4, -100) for row in range(12)]
    rows = [{"input_values": torch.randn(48), "labels": each} for each in labels]
    for reduction, size in [("sum", 2), ("mean", 2), ("sum", 1)]:
        config = transformers.Wav2Vec2Config(**sizes, **still, ctc_loss_reduction=reduction)
        model, stacked = shaken(transformers.Wav2Vec2ForCTC(config)), transformers.default_data_collator
        options = {"rows": rows[: 6 * size], "collate": stacked, "size": size, "tolerance": 1e-3}
        trainer, losses = compare(model, own_loss, whole=True, **options)
        assert logged(trainer, "loss") == pytest.approx(losses, rel=1e-4)


def case_means_by_hand_are_found_and_cut():
    def by_length(model, batch, *_):
        return own_loss(model, batch) * tokens(batch).sum() / 50

    for loss, options in [
        (row_mean, {"fault": above_two_rows}),
        (token_mean, {"size": 1, "rows": ROWS[:6]}),
        (by_length, {}),
    ]:
        trainer, _ = compare(make_model("gpt2"), loss, whole=True, kind=with_loss(loss), **options)
        assert trainer.last_report.microbatch == {row_mean: 2, token_mean: 1, by_length: 4}[loss]


def case_rows_that_are_alike_at_first_are_tried_again():
    def by_labels(model, batch, *_):
        return torch.stack([token_losses(model, batch).sum() / tokens(batch).sum()] * 2).square().sum().sqrt()

    rows = [ROWS[1]] * 16 + ROWS[:16]
    for loss in (row_mean, by_labels):
        compare(make_model("gpt2"), loss, whole=True, kind=with_loss(loss), rows=rows)


def case_what_does_not_add_up_gives_the_mean_of_whole_batches():
    for loss in (distilled, contrastive):
        extra = {"step_options": {"microbatch": 1}}
        trainer, losses = compare(make_model("gpt2"), loss, whole=False, kind=with_loss(loss), extra=extra)
        assert logged(trainer, "loss") == pytest.approx(losses, rel=1e-5)
        assert logged(trainer, "microbatch") == [4, 4]


def case_a_term_that_is_divided_by_the_offered_count_stays_exact_beside_one_that_couples():
    def loss(model, batch, _, items):
        return token_losses(model, batch).sum() / items + contrastive(model, batch)

    def meant(model, batches):
        total = sum(token_losses(model, each).sum() for each in batches) / sum(tokens(each).sum() for each in batches)
        return total + sum(contrastive(model, each) for each in batches) / len(batches), 1

    oracle = oracle_of(model := make_model("gpt2"), 0.5, meant)
    make_trainer(model, with_loss(loss), ROWS[:16]).train()
    oracle.step([collate(ROWS[start : start + 4]) for start in range(0, 16, 4)])
    oracle.assert_same_change(weights_of(model))


def case_pairs_stay_whole_and_large_batches_are_cut():
    def pairs(rows):
        chosen = torch.stack([row["input_ids"][:2] for row in rows])
        return {"input_ids": torch.cat([chosen, (chosen * 5 + 1) % 24])}

    def by_hand(model, batch, *_):
        chosen, rejected = last_logits(model, batch)[:, 0].chunk(2)
        return -logsigmoid(chosen - rejected).mean()

    def as_classes(model, batch, *_):
        scores = last_logits(model, batch)[:, 0].view(2, -1).T
        return cross_entropy(scores, torch.zeros(len(scores), dtype=torch.long, device=scores.device))

    for loss in (by_hand, as_classes):
        options = {"collate": pairs, "extra": {"step_options": {"microbatch": 4}}, "rows": ROWS[:16]}
        compare(make_model("llama"), loss, whole=False, kind=with_loss(loss), **options)
    options = {"collate": lambda rows: collate(rows * 2), "size": 2, "rows": ROWS[:8], "fault": above_two_rows}
    assert compare(make_model("gpt2"), token_mean, whole=True, **options)[0].last_report.microbatch == 2


def case_factors_for_stocks_ranks_and_steps_count_once():
    def times_ranks(model, batch, trainer, items):
        return token_losses(model, batch).sum() / items * trainer.accelerator.num_processes

    def share_of_items(model, batch, _, items):
        return token_losses(model, batch).sum() / (items / dist.get_world_size())

    def twice(model, batch, _, items):
        return 2 * token_losses(model, batch).sum() / items

    def by_batch_size(model, batch, trainer, _):
        return (token_losses(model, batch).sum(1) / tokens(batch).sum(1)).sum() / trainer.args.train_batch_size

    def scheduled(model, batch, trainer, _):
        assert trainer.args.gradient_accumulation_steps == 2
        return own_loss(model, batch)

    class Copied(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = self.compute_loss(model, self._prepare_inputs(inputs)) / self.args.gradient_accumulation_steps
            self.accelerator.backward(loss)
            return loss.detach()

    meant = {twice: lambda *given: 2 * token_mean(*given), by_batch_size: row_mean}
    for loss in (times_ranks, share_of_items, twice, by_batch_size, scheduled, None):
        kind = with_loss(loss) if loss else Copied
        compare(make_model("gpt2"), meant.get(loss, token_mean), whole=True, kind=kind, rows=ROWS[:16])


def case_an_ignored_answer_at_one_row_a_batch():
    spans = [(1, 2), (9, 9), (0, 3), (2, 2)]
    rows = [
        {"input_ids": torch.arange(2, 6) + at, "start_positions": start, "end_positions": end}
        for at, (start, end) in enumerate(spans)
    ]
    model = make_model("bert", transformers.AutoModelForQuestionAnswering)
    options = {"rows": rows, "collate": transformers.default_data_collator, "size": 1, "tolerance": 1e-4}
    assert compare(model, own_loss, whole=True, **options)[0].last_report.count == 3


def case_a_wrapped_causal_model_with_one_label_for_each_row():
    class Scorer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = make_model("gpt2")

        def forward(self, input_ids, labels):
            scores = self.inner(input_ids).logits[:, -1, :1]
            return transformers.modeling_outputs.SequenceClassifierOutput(mse_loss(scores, labels.to(scores)))

    rows = [{"input_ids": row["input_ids"][:2], "labels": row["input_ids"][:1] % 2} for row in ROWS[:14]]
    compare(Scorer(), own_loss, whole=True, rows=rows, collate=transformers.default_data_collator)


def case_a_loss_that_changes_is_tried_when_it_does():
    def loss(model, batch, trainer, _):
        return own_loss(model, batch) + trainer.state.global_step * contrastive(model, batch)

    def meant(model, batches):
        if len(batches) == 1:
            return token_mean(model, batches[0]), 1
        return sum(token_mean(model, each) + contrastive(model, each) for each in batches), len(batches)

    oracle = oracle_of(model := make_model("gpt2"), 0.5, meant)
    make_trainer(model, with_loss(loss), ROWS).train()
    oracle.step([collate(ROWS[:16])])
    oracle.step([collate(ROWS[16:20]), collate(ROWS[20:])])
    oracle.assert_same_change(weights_of(model))


def case_a_trial_that_cannot_run_ends_nothing():
    def total(model, batch, *_):
        return token_losses(model, batch).sum() / 50

    oracle = oracle_of(model := make_model("gpt2"), None, lambda model, given: (total(model, given[0]), given[1]))
    trainer = make_trainer(model, with_loss(total), ROWS[:8], per_device_train_batch_size=1, max_grad_norm=0.0)
    Fault(model.lm_head, "forward", lambda rows: rows > 1 and trainer.state.global_step == 0)
    trainer.train()
    oracle.step((collate(ROWS[:4]), 4))
    oracle.step((collate(ROWS[4:8]), 1))
    oracle.assert_same_change(weights_of(model))


def case_what_the_trial_found_is_resumed():
    resumes_bit_for_bit("tried", kind=with_loss(row_mean), rows=ROWS)


def case_a_routers_loss_is_not_added_up_over_the_window():
    sizes = {
        "vocab_size": 24,
        "hidden_size": 16,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_local_experts": 3,
    }
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "router_aux_loss_coef": 0.5}
    config = transformers.MixtralConfig(**sizes, output_router_logits=True, experts_implementation="eager")
    torch.manual_seed(0)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2, 24, (16, 5))]
    compare(shaken(transformers.MixtralForCausalLM(config)), own_loss, whole=False, rows=rows, tolerance=1e-4)


def case_the_count_is_read_from_spilled_tensors():
    weight = torch.linspace(0.1, 3, 24)

    def weighted(model, batch, *_):
        logits = model(input_ids=batch["input_ids"]).logits
        return cross_entropy(logits.flatten(0, 1), shifted(batch["labels"]).flatten(), weight.to(logits))

    def unless_spilled(model):
        is_spilling = lambda: torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # noqa: E731
        Fault(model.lm_head, "forward", lambda _: dist.get_rank() == 1 and not is_spilling())

    options = {"kind": with_loss(weighted), "fault": unless_spilled, "rows": ROWS[:8], "size": 1}
    trainer, _ = compare(make_model("gpt2"), weighted, whole=True, **options)
    assert (trainer.last_report.spilled > 0) == (dist.get_rank() == 1)
    options = {"kind": with_loss(contrastive), "fault": unless_spilled, "rows": ROWS[:16]}
    assert compare(make_model("gpt2"), contrastive, whole=False, **options)[0].last_report.microbatch == 4


def case_trials_under_fsdp2_and_in_bf16():
    for options, around in [(FSDP, accelerate_as_on_gpus), ({"bf16": True, "tolerance": 3e-2}, contextlib.nullcontext)]:
        with around():
            compare(make_model("llama"), row_mean, whole=True, kind=with_loss(row_mean), rows=ROWS[:16], **options)
