"""What subclasses, callbacks, loaders and checkpoints get from truestep's Trainer."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from framework_setup import accelerate_as_on_gpus, assert_equal, collate, make_model, oracle_of, sgd, summed, weights_of
from on_trainer import FSDP, logged, make_trainer
from on_trainer_losses import (
    ROWS,
    above_two_rows,
    compare,
    contrastive,
    last_logits,
    token_losses,
    token_mean,
    tokens,
    with_loss,
)
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset

import truestep
from harness.faults import Fault, out_of_memory
from truestep import StepError
from truestep.integrations.transformers import Trainer, TrainerMixin
from truestep.policies import Spikes


def side_by_side(make, tolerance=1e-4):
    """`make(kind)` returns a trainer. Stock counts Llama's tokens rightly, so with that model both must agree."""
    start, ends, trainers = weights_of(make_model("llama")), [], []
    for kind in (transformers.Trainer, Trainer):
        trainers.append(trainer := make(kind))
        trainer.train()
        ends.append(weights_of(trainer.model))
    for name, weight in start.items():
        stock, ours = (end[name].cpu() - weight for end in ends)
        assert (ours - stock).norm() <= tolerance * stock.norm() + 1e-6, name
    assert logged(trainers[1], "grad_norm") == pytest.approx(logged(trainers[0], "grad_norm"), rel=tolerance)
    return trainers


def case_each_batch_runs_under_its_own_state_wherever_the_override_stands():
    def of_task(model, batch, task):
        return cross_entropy(last_logits(model, batch)[:, task * 8 : task * 8 + 8], batch["input_ids"][:, 0] % 8)

    def tagged(rows):
        return collate(rows) | {"task": torch.tensor([row["task"] for row in rows])}

    class Tasks(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            self.task = int(inputs.pop("task")[0])
            hook = self.model.lm_head.weight.register_hook(lambda grad: grad * 0.5)
            try:
                return super().training_step(model, inputs, *args)
            finally:
                hook.remove()
                self.task = None

        def compute_loss(self, model, inputs, **_):
            return of_task(model, inputs, self.task)

    def meant(model, batch):
        if not model.lm_head.weight._backward_hooks:
            model.lm_head.weight.register_hook(lambda grad: grad * 0.5)
        return of_task(model, batch, int(batch["task"][0]))

    rows = [row | {"task": at // 8} for at, row in enumerate(ROWS[:16])]
    for bases in [(Tasks, Trainer), (TrainerMixin, Tasks)]:
        compare(make_model("llama"), meant, whole=False, kind=type("Both", bases, {}), rows=rows, collate=tagged)


def case_a_mask_and_a_second_backward_after_the_first():
    def penalty(model):
        return model.lm_head.weight.square().sum() / 10

    class Masked(Trainer):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            self.model.model.norm.weight.grad.zero_()
            return loss

    class Penalised(Masked):
        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            (extra := penalty(self.model) / self.args.gradient_accumulation_steps).backward()
            return loss + extra.detach()

    def masked(model, batch):
        model.model.norm.weight.requires_grad_(False)
        return token_mean(model, batch)

    def penalised(model, batch):
        return masked(model, batch) + penalty(model)

    for kind, meant, options in [
        (Masked, masked, {"fault": above_two_rows}),
        (Masked, masked, FSDP),
        (Penalised, penalised, {}),
        (Penalised, penalised, {"fp16": True, "tolerance": 5e-3}),
    ]:
        with accelerate_as_on_gpus():
            trainer, losses = compare(make_model("llama"), meant, whole=True, kind=kind, **options)
        assert logged(trainer, "loss") == pytest.approx(losses, rel=options.get("tolerance", 1e-5))


def case_adversarial_training_calls_the_step_twice():
    def adversarial(model, backward):
        table = model.model.embed_tokens.weight
        loss, push = backward(), table.grad / table.grad.norm()
        table.data += push
        backward()
        table.data -= push
        return loss

    class Adversarial(Trainer):
        def training_step(self, *args):
            return adversarial(self.model, lambda: Trainer.training_step(self, *args))

    def meant(model, batch):
        adversarial(model, lambda: token_mean(model, batch).backward())
        surrogate = sum((param * param.grad).sum() for param in model.parameters())
        model.zero_grad()
        return surrogate

    (model := make_model("llama")).accepts_loss_kwargs = False
    compare(model, meant, whole=False, kind=Adversarial, rows=ROWS[:16], tolerance=1e-4)


def case_an_override_finds_the_whole_window_after_its_last_backward():
    def clipping(base, asks):
        class Blind(base):
            def training_step(self, *args):
                loss = super().training_step(*args)
                return self.clip() or loss

            def clip(self):
                limit = 0.02 * (self.accelerator.scaler.get_scale() if self.args.fp16 else 1)
                for param in self.model.parameters():
                    param.grad.clamp_(-limit, limit)

        class Asking(Blind):
            def clip(self):
                return self.accelerator.sync_gradients and super().clip()

        return Asking if asks else Blind

    # With 20 rows, one rank has no batch in the last window. With 14, it has fewer microbatches.
    for steps, count, options in [(2, 20, {}), (1, 14, {}), (2, 20, FSDP), (2, 20, FSDP | {"fp16": True})]:
        oracle, fault = oracle_of(model := make_model("llama"), None), above_two_rows if steps == 1 else None
        oracle.optimizer.register_step_pre_hook(
            lambda *_, own=oracle.model: torch.nn.utils.clip_grad_value_(own.parameters(), 0.02)
        )
        options = options | {"gradient_accumulation_steps": steps, "max_grad_norm": 0.0}
        with accelerate_as_on_gpus():
            trainer = make_trainer(model, clipping(Trainer, asks=steps > 1), ROWS[:count], **options)
            fault and fault(model)
            trainer.train()
        for start in range(0, count, 8 * steps):
            oracle.step(collate(ROWS[:count][start : start + 8 * steps]))
        oracle.assert_same_change(weights_of(model), 5e-3 if "fp16" in options else 1e-4)
        assert not fault or trainer.last_report.microbatch == 2


def case_a_mask_under_fsdp_where_one_rank_has_no_batch():
    class Masked(Trainer):
        def training_step(self, *args):
            loss = super().training_step(*args)
            self.model.model.norm.weight.grad.zero_()
            return loss

    def masked(model, batch):
        model.model.norm.weight.requires_grad_(False)
        return token_mean(model, batch)

    for options in ({}, {"fp16": True, "tolerance": 5e-3}):
        with accelerate_as_on_gpus():
            compare(make_model("llama"), masked, whole=True, kind=Masked, rows=ROWS[:12], **FSDP, **options)


def case_only_one_rank_runs_a_second_backward():
    def tagged(rows):
        return collate(rows) | {"twice": torch.tensor([row["twice"] for row in rows])}

    def again(model, batch):
        return token_losses(model, batch)[batch["twice"]].sum() / tokens(batch).sum()

    class Repeating(with_loss(token_mean)):
        def training_step(self, model, inputs, *args):
            loss = super().training_step(model, inputs, *args)
            if inputs["twice"].any():
                (extra := again(model, self._prepare_inputs(inputs))).backward()
                loss += extra.detach()
            return loss

    rows = [row | {"twice": at == 5} for at, row in enumerate(ROWS[:8])]
    options = {"kind": Repeating, "rows": rows, "collate": tagged, "gradient_accumulation_steps": 1}
    compare(make_model("llama"), lambda *given: token_mean(*given) + again(*given), whole=True, **options)


def case_gradients_that_are_made_by_other_means_are_weighed():
    def assigned(model, loss):
        params = list(model.parameters())
        for param, grad in zip(params, torch.autograd.grad(loss, params), strict=True):
            param.grad = grad if param.grad is None else param.grad + grad

    def seeded(_, loss):
        loss.backward(torch.ones_like(loss))

    def in_two_parts(model, loss):
        loss.backward(inputs=list(model.lm_head.parameters()), retain_graph=True)
        loss.backward(inputs=list(model.model.parameters()))

    for backward, steps in [(assigned, 2), (seeded, 1), (in_two_parts, 2)]:

        class ByHand(Trainer):
            def training_step(self, model, inputs, _, backward=backward):
                backward(self.model, loss := self.compute_loss(model, self._prepare_inputs(inputs)))
                return loss.detach()

        options = {"rows": ROWS[: 8 * steps], "gradient_accumulation_steps": steps}
        compare(make_model("llama"), token_mean, whole=True, kind=ByHand, **options)


def case_sync_gradients_holds_once_in_a_window():
    class Averaging(Trainer):
        def training_step(self, *args):
            loss = super().training_step(*args)
            seen.append(self.accelerator.sync_gradients)
            if self.accelerator.sync_gradients:
                self.accelerator.reduce(loss)
            return loss

    seen = []
    compare(make_model("llama"), token_mean, whole=True, kind=Averaging, rows=ROWS[:12])
    assert seen == [False, True]


def case_num_items_in_batch_is_what_stock_would_pass():
    def of_some_labels(model, batch, trainer, items):
        labels = batch["labels"].masked_fill(batch["labels"] % 2 == 0, -100)
        return transformers.Trainer.compute_loss(trainer, model, batch | {"labels": labels}, num_items_in_batch=items)

    def without_labels(model, batch, _=None, items=None):
        errors = model(input_ids=batch["input_ids"]).logits.square().mean(-1)
        return errors.mean() if items is None else errors.sum() / items

    def insisting(model, batch, _, items):
        return token_losses(model, batch).sum() / items

    side_by_side(lambda kind: make_trainer(make_model("llama"), with_loss(of_some_labels, kind), ROWS[:16]))
    rows = [{"input_ids": row["input_ids"][:2]} for row in ROWS[:12]]
    options = {"rows": rows, "collate": transformers.default_data_collator}
    compare(make_model("llama"), without_labels, whole=True, kind=with_loss(without_labels), **options)
    (model := make_model("llama")).accepts_loss_kwargs = False
    compare(model, token_mean, whole=True, kind=with_loss(insisting), rows=ROWS[:16])


def case_an_optimizer_that_moves_the_weights_to_train_survives_a_retry():
    class Free(torch.optim.SGD):
        offset = 0.0

        @torch.no_grad()
        def train(self, offset=0.05):
            for param in self.param_groups[0]["params"]:
                param += offset - self.offset
            self.offset = offset

    def make(kind):
        model = make_model("llama")
        above_two_rows(model) if kind is Trainer else None
        return make_trainer(model, kind, ROWS[:16], {"optimizers": (Free(model.parameters(), lr=0.1), None)})

    side_by_side(make)


def case_an_override_may_leave_a_batch_out_or_run_a_plain_backward():
    class Choosy(Trainer):
        def training_step(self, model, inputs, _):
            if torch.equal(inputs["labels"].cpu(), collate(ROWS[12:16])["labels"]):
                return torch.zeros(())
            (loss := self.compute_loss(model, inputs)).backward()
            return loss.detach()

    class Stepping(Trainer):
        def training_step(self, *args):
            super().training_step(*args)
            self.optimizer.step()

    oracle = oracle_of(model := make_model("gpt2"))
    make_trainer(model, Choosy, ROWS[:16]).train()
    oracle.step(collate(ROWS[:12]))
    oracle.assert_same_change(weights_of(model))
    with pytest.raises((ValueError, StepError), match="was called inside loss_fn"):
        make_trainer(model, Stepping).train()
    oracle.assert_same_change(weights_of(model))


def case_a_callback_replaces_the_optimizer_and_the_clip():
    class Unfreezing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            args.max_grad_norm = [0.1, 0.0, 0.3][state.global_step % 3]
            if state.global_step == 1:
                self.trainer.optimizer = sgd(model.parameters())

    def make(kind):
        model, callback = make_model("llama"), Unfreezing()
        extra = {"callbacks": [callback], "optimizers": (sgd(model.lm_head.parameters()), None)}
        callback.trainer = make_trainer(model, kind, ROWS, extra, num_train_epochs=2)
        return callback.trainer

    side_by_side(make)


def case_a_subclass_clips_in_its_own_way_wherever_it_stands():
    class ByValue(transformers.Trainer):
        def _clip_grad_norm(self, model):
            norm = super()._clip_grad_norm(model)
            for param in model.parameters():
                param.grad.clamp_(-0.01, 0.01)
            return 2 * norm

    for bases, options, tolerance in [
        ((ByValue, Trainer), FSDP, 1e-4),
        ((TrainerMixin, ByValue), {"fp16": True}, 1e-2),
    ]:
        kinds = {transformers.Trainer: ByValue, Trainer: type("Both", bases, {})}
        with accelerate_as_on_gpus():
            side_by_side(lambda kind: make_trainer(make_model("llama"), kinds[kind], ROWS[:16], **options), tolerance)  # noqa: B023


def case_a_callback_steps_a_second_optimizer_and_takes_a_norm():
    class Second(transformers.TrainerCallback):
        def __init__(self, params):
            self.optimizer, self.norms = sgd(params), []

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            self.norms.append(truestep.grad_norm(model.parameters()).item())
            self.optimizer.step()

    def make(kind):
        model = make_model("llama")
        extra = {"callbacks": [Second(model.lm_head.parameters())], "optimizers": (sgd(model.model.parameters()), None)}
        return make_trainer(model, kind, ROWS, extra)

    stock, ours = (trainer.pop_callback(Second).norms for trainer in side_by_side(make))
    assert ours == pytest.approx(stock, rel=1e-4)


def case_parameters_outside_the_model_are_finished_and_not_clipped():
    class Centres(transformers.TrainerCallback):
        def __init__(self):
            self.centre = torch.nn.Parameter(torch.ones(24))
            self.optimizer = sgd([self.centre])
            self.unrelated = sgd([torch.nn.Parameter(torch.tensor(float(dist.get_rank())))])

        def on_step_end(self, *_, **__):
            self.optimizer.step()
            self.optimizer.zero_grad()

    def loss(model, batch, *_):
        return (last_logits(model, batch) - callback.centre.to(batch["labels"].device)).square().mean()

    model, callback = make_model("llama"), Centres()
    wanted = 1 - 0.1 * torch.autograd.grad(loss(model, collate(ROWS[:16])), callback.centre)[0]
    oracle = oracle_of(model, 0.5, lambda *given: (loss(*given), 1))
    oracle.step(collate(ROWS[:16]))
    callback.centre.grad = None
    make_trainer(model, with_loss(loss), ROWS[:16], {"callbacks": [callback]}).train()
    oracle.assert_same_change(weights_of(model))
    torch.testing.assert_close(callback.centre, wanted)


def packed(rows):
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)
    return batch | {"use_cache": False}


def case_each_row_counts_once():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(even)

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            counts.append(trainer.last_report.count)

    even = [{"input_ids": row["input_ids"][:2], "labels": row["input_ids"][:2]} for row in ROWS[:11]]
    uneven = {"accelerator_config": {"even_batches": False}, "include_num_input_tokens_seen": "all"}
    for rows, options in [
        (ROWS[:19], {}),
        (ROWS[:3], {}),
        (ROWS[:12], uneven),
        (ROWS[:13], {"accelerator_config": {"split_batches": True}}),
        (ROWS[:19], {"train_sampling_strategy": "batch_rebalance"}),
        (ROWS[:14], {"extra": {"data_collator": packed}}),
        (Stream(), {"max_steps": 1}),
    ]:
        counts, oracle = [], oracle_of(model := make_model("llama"))
        trainer = make_trainer(model, rows=rows, **options)
        trainer.add_callback(Counting)
        trainer.train()
        whole = collate(list(rows))
        assert sum(counts) == summed(oracle.model, whole)[1], (counts, options)
        if len(counts) == 1:
            oracle.step(whole)
            oracle.assert_same_change(weights_of(model))


def case_a_loss_that_gathers_rows_keeps_full_batches():
    def loss(model, batch, *_):
        own = last_logits(model, batch)
        dist.all_gather(others := [torch.empty_like(own) for _ in range(2)], own.detach().contiguous())
        return (own @ torch.cat(others).T).logsumexp(1).mean()

    for rows in (ROWS[:5], ROWS[:21]):
        side_by_side(
            lambda kind, rows=rows: make_trainer(
                make_model("llama"), type("Means", (with_loss(loss, kind),), {"loss_is_scaled_for_ga": False}), rows
            )
        )


def case_loaders_of_different_lengths_are_refused_at_the_start():
    class Uneven(Trainer):
        def get_train_dataloader(self):
            return DataLoader(ROWS[: 8 + 4 * dist.get_rank()], 4, collate_fn=collate)

    with pytest.raises(ValueError, match="between 1 and 2 steps"):
        make_trainer(make_model(), Uneven).train()


def case_auto_find_batch_size_still_restarts_what_cannot_be_cut():
    def strike(module, args, output):
        if output.size(1) > 16 and dist.get_rank() == 1:
            raise out_of_memory()

    def make(kind):
        model = make_model("llama")
        model.lm_head.register_forward_hook(strike) if kind is Trainer else None
        options = {"auto_find_batch_size": True, "save_strategy": "steps", "save_steps": 1}
        size = 4 if kind is Trainer else 2
        return make_trainer(model, kind, rows, {"data_collator": packed}, per_device_train_batch_size=size, **options)

    rows = [row for row in ROWS if len(row["labels"]) > 5][:8] * 2
    _, ours = side_by_side(make)
    assert (ours.state.train_batch_size, ours.state.global_step) == (2, 2)
    dist.barrier()
    (resumed := make(Trainer)).train("out/checkpoint-1")
    assert_equal(weights_of(resumed.model), weights_of(ours.model))


def case_evaluation_survives_and_gives_what_stock_gives():
    def run(kind, model, rows, fault=None, **options):
        trainer = make_trainer(model, kind, per_device_eval_batch_size=5, **options)
        struck = fault and Fault(fault(model), "forward", lambda rows: rows > 2 and dist.get_rank() == 1)
        output = trainer.predict(rows)
        assert not struck or bool(struck.fired) == (dist.get_rank() == 1)
        return output.metrics["test_loss"], torch.tensor(output.predictions), torch.tensor(output.label_ids)

    class Seq2Seq(TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    classes = [row | {"labels": row["input_ids"][0] % 2} for row in ROWS[:13]]
    for name, head, rows, layer, options in [
        ("llama", transformers.AutoModelForCausalLM, ROWS[:13], "lm_head", {}),
        ("llama", transformers.AutoModelForCausalLM, ROWS[:13], "lm_head", FSDP),
        ("bert", transformers.AutoModelForSequenceClassification, classes, "classifier", {}),
        ("bart", transformers.AutoModelForSeq2SeqLM, ROWS[:13], "lm_head", {"predict_with_generate": True}),
    ]:
        with accelerate_as_on_gpus():
            options = {"generation_max_length": 4, "optim": "sgd", **options}
            try:
                stock = run(transformers.Seq2SeqTrainer, make_model(name, head), rows, **options)
            except ValueError as error:  # An older Accelerate shards no model for prediction alone.
                if "a model and optimizer must be passed together" not in str(error):
                    raise
                continue
            ours = run(Seq2Seq, make_model(name, head), rows, lambda model, at=layer: getattr(model, at), **options)
        torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5)

    class Coupled(Trainer):
        def compute_loss(self, model, inputs, **_):
            return contrastive(model, inputs), {}

    with pytest.raises(torch.OutOfMemoryError, match=r"another loss .* Lower per_device_eval_batch_size"):
        run(Coupled, make_model("llama"), ROWS, lambda model: model.lm_head)


def case_statistics_are_logged_with_the_next_line():
    trainer = make_trainer(make_model(), extra={"step_options": {"stats_every": 4}}, logging_steps=2, max_steps=4)
    trainer.train()
    first, second = (entry for entry in trainer.state.log_history if "loss" in entry)
    assert first["grad_norms/transformer.ln_f.weight"] > 0 == first["grad_nonfinite"]
    assert second.keys() == {"loss", "grad_norm", "learning_rate", "epoch", "step", "microbatch", "retries", "skips"}


def case_resuming_keeps_the_masters_or_says_that_they_are_lost():
    def train(checkpoint=None, **step_options):
        options = {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch", "learning_rate": 1e-3}
        extra = {"step_options": {"grad_dtype": torch.float32, **step_options}}
        trainer = make_trainer(make_model("llama").bfloat16(), rows=ROWS, extra=extra, **options)
        trainer.train(checkpoint)
        dist.barrier()
        return trainer._truestep.stepping.current().state_dict()["masters"]

    def copy(name, change):
        if dist.get_rank() == 0:
            change(Path(shutil.copytree("out/checkpoint-1", name)))
        dist.barrier()
        return name

    def as_first_released(folder):
        state = json.loads((folder / "truestep.json").read_text())
        policies = {key: value for key, value in json.loads(state["policies"]).items() if key != "trainer"}
        (folder / "truestep.json").write_text(json.dumps(state | {"policies": json.dumps(policies)}))
        lose_masters(folder)

    def lose_masters(folder):
        (folder / "truestep_masters.safetensors").unlink()

    masters = train()
    assert_equal(train("out/checkpoint-1", skip=Spikes()), masters)
    assert_equal(train(copy("bare", lambda folder: (folder / "truestep.json").unlink())), masters)
    for change in (lose_masters, as_first_released):
        with pytest.raises(FileNotFoundError, match=r"truestep_masters.safetensors is missing"):
            train(copy(change.__name__, change))
