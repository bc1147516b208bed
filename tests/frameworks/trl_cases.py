"""truestep's SFTTrainer, DPOTrainer and GRPOTrainer against stock TRL's loss of each window in one batch."""

import copy
import itertools

import datasets
import on_zero
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from framework_setup import accelerate_as_on_gpus, assert_equal, make_model, shaken, shifted, weights_of
from on_trainer import FSDP
from torch.nn.functional import cross_entropy, pad
from trl_setup import (
    WINDOW,
    Stock,
    batches_of,
    dpo_trainers,
    fails_above,
    joined,
    logs_of,
    make_experts,
    make_pairs,
    make_trainer,
    mean_of_batches,
    of_all_ranks,
    on_disk,
    saved,
    text,
    windows_of,
)

from harness import pictures
from harness.faults import Fault
from truestep import Sequences, StepError
from truestep.integrations.trl import DPOTrainer, GRPOTrainer, SFTTrainer

WITH_SFT = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.3]}


def at_most(rows):
    return {"extra": {"step_options": {"microbatch": rows}}}


def assert_was_cut(trainer):
    assert logs_of(trainer)[0]["retries"] > 0
    assert not any("spilled" in entry for entry in logs_of(trainer))


def train_dpo(kind=DPOTrainer, above=None, phase="forward", tolerance=5e-5, **options):
    stock, make = dpo_trainers(kind, **options)
    windows, stock, trainer = windows_of(stock), Stock(stock), make()
    fault = above and fails_above(trainer.model, above, phase)
    trainer.train()
    stock.assert_followed_by(trainer, windows, tolerance)
    if fault:
        assert_was_cut(trainer)
    return trainer


def case_dpo_gives_each_term_its_own_count():
    trainer = train_dpo(**WITH_SFT)
    assert trainer.last_report.count == 6  # The last window has a short batch, and no pair twice.
    assert (trainer.loss_types, trainer.loss_weights) == tuple(WITH_SFT.values())


def case_dpo_is_cut_by_pair():
    assert logs_of(train_dpo(above=4, **WITH_SFT))[0]["microbatch"] == 2
    precomputed = {"rows": on_disk(make_pairs(22)), "precompute_ref_log_probs": True}
    assert logs_of(train_dpo(above=2, phase="backward", **precomputed))[0]["microbatch"] == 1


def case_dpo_with_every_loss_that_goes_by_pair():
    kinds = "sigmoid hinge ipo exo_pair nca_pair robust bco_pair sppo_hard apo_zero apo_down discopop sigmoid_norm udpo"
    train_dpo(loss_type=[*kinds.split(), "sft"], label_smoothing=0.1, ld_alpha=0.5, **at_most(3))
    train_dpo(f_divergence_type="js_divergence", use_weighting=True, above=4, **WITH_SFT)


def case_dpo_with_a_pair_that_has_no_chosen_token():
    def without_chosen(trainer):
        rows = trainer.train_dataset
        trainer.train_dataset = rows.map(lambda row, at: {"chosen_ids": row["chosen_ids"] * (at != 1)}, True)
        return trainer

    stock, make = dpo_trainers(DPOTrainer, **at_most(1), **WITH_SFT)
    windows, stock, trainer = windows_of(without_chosen(stock)), Stock(stock), without_chosen(make())
    trainer.train()
    stock.assert_followed_by(trainer, windows)


def case_dpo_with_lora_as_its_own_reference():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    train_dpo(model=shaken(peft.get_peft_model(make_model("llama"), config)), reference={}, above=4, **WITH_SFT)


def case_dpo_whose_reference_runs_out_of_memory_under_fsdp2():
    stock, make = dpo_trainers(DPOTrainer, **WITH_SFT, **FSDP, activation_checkpointing=False)
    windows, stock = windows_of(stock), Stock(stock)
    with accelerate_as_on_gpus():
        trainer = make()
        fails_above(trainer.model, 4)
        Fault(trainer.ref_model.get_input_embeddings(), "forward", lambda rows: rows > 2 and dist.get_rank() == 0)
        trainer.train()
    stock.assert_followed_by(trainer, windows)
    assert logs_of(trainer)[0]["microbatch"] == 1


def case_dpo_under_zero_3():
    stock, _ = dpo_trainers(DPOTrainer, **WITH_SFT)
    windows, stock = windows_of(stock), Stock(stock)

    @on_zero.on_any_ranks
    def train():
        model, options = make_model("llama"), {"deepspeed": on_zero.config(3), "use_cpu": False}
        options["deepspeed"]["zero_allow_untested_optimizer"] = True
        reference = {"ref_model": shaken(copy.deepcopy(model))}
        trainer = make_trainer(DPOTrainer, model, make_pairs(22), reference, **WITH_SFT, **options)
        fails_above(model, 4)
        trainer.train()
        transformers.integrations.unset_hf_deepspeed_config()
        stock.assert_followed_by(trainer, windows, weights=on_zero.weights_of)
        assert_was_cut(trainer)

    train()


def case_dpo_in_bf16_from_a_new_adapter_is_cut_and_skips_a_bad_step():
    """At first the policy is its reference, so every margin is rounding."""

    class Theirs(trl.DPOTrainer):
        pass

    class Mine(Theirs, DPOTrainer):
        pass

    def train(above):
        extra = {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")}
        trainer = make_trainer(Mine, make_model("llama"), make_pairs(2 * WINDOW), extra, bf16=True)
        fails_above(trainer.model, above)
        layer = trainer.model.get_base_model().model.norm
        Fault(layer, "backward", lambda _: trainer.state.global_step == 1 and dist.get_rank() == 0, error=None)
        trainer.train()
        assert [entry["skips"] for entry in logs_of(trainer)] == [0, 1]
        return trainer

    whole, cut = train(8), train(4)
    assert_was_cut(cut)
    assert logs_of(cut)[0]["grad_norm"] == pytest.approx(logs_of(whole)[0]["grad_norm"], rel=0.03)


def case_dpo_with_images():
    def collate(rows):
        batch = pictures.qwen_batch([pictures.QWEN_ROWS[0][: row["prompt_ids"][0] % 3] for row in rows])
        words = batch.pop("labels") != -100
        batch = {name: torch.cat([field, field]) for name, field in reversed(batch.data.items())}
        batch["input_ids"][len(words) :][words] = 5
        return batch | {"completion_mask": words.repeat(2, 1).long()}

    def model():
        made = pictures.qwen()
        made.config.get_text_config().pad_token_id = 0
        return made

    reference = {"ref_model": shaken(model()), "data_collator": collate}
    stock, make = dpo_trainers(DPOTrainer, model(), make_pairs(WINDOW), reference=reference)
    windows, stock, trainer = batches_of(stock), Stock(stock, mean_of_batches), make()
    fails_above(trainer.model, 2)
    trainer.train()
    stock.assert_followed_by(trainer, windows, logs=["rewards/margins"])
    assert_was_cut(trainer)


def case_dpo_in_a_subclass_with_its_own_step_and_logs():
    class Mine(DPOTrainer):
        def compute_loss(self, model, inputs, **options):
            self._metrics["train"]["first_token"].append(inputs["input_ids"][:, 0].float().mean().item())
            return super().compute_loss(model, inputs, **options)

        def training_step(self, *args):
            loss = super().training_step(*args)
            self._metrics["train"]["after_backward"].append(loss.item())
            return loss

    trainer = train_dpo(Mine, above=4, **WITH_SFT)
    wanted = [window["input_ids"][:, 0].float().mean().item() for window in windows_of(trainer)]
    assert [entry["first_token"] for entry in logs_of(trainer)] == pytest.approx(wanted)
    assert all(entry["after_backward"] == pytest.approx(entry["loss"], rel=1e-5) for entry in logs_of(trainer))


def case_dpo_that_couples_its_pairs_is_cut_and_keeps_its_batches():
    for model, kinds, logs in (None, ["aot", "aot_unpaired", "ipo"], []), (make_experts(), ["sigmoid"], ["aux_loss"]):
        stock, make = dpo_trainers(DPOTrainer, model, make_pairs(2 * WINDOW), loss_type=kinds)
        windows, stock, trainer = batches_of(stock), Stock(stock, mean_of_batches), make()
        fails_above(trainer.model, 4)
        trainer.train()
        stock.assert_followed_by(trainer, windows, logs=["rewards/margins", "logps/chosen", *logs])
        assert_was_cut(trainer)


def case_dpo_that_cannot_be_cut_names_the_settings():
    class Mine(DPOTrainer):
        def compute_loss(self, *args, **options):
            return super().compute_loss(*args, **options)

    trainer = dpo_trainers(Mine, loss_type="aot")[1]()
    fails_above(trainer.model, 4)
    with pytest.raises(torch.OutOfMemoryError, match=r'per_device_train_batch_size.*loss_type="aot"'):
        trainer.train()
    trainer = dpo_trainers(DPOTrainer)[1]()
    fails_above(trainer.model, 1)
    with pytest.raises(torch.OutOfMemoryError, match=r"Lower max_length.*even at"):
        trainer.train()
    with pytest.raises(ValueError, match="Remove split"):
        dpo_trainers(DPOTrainer, extra={"step_options": {"split": Sequences()}})[1]()


def case_dpo_blames_the_length_where_one_pair_does_not_fit():
    for options in {"loss_type": "aot"}, {"use_weighting": True, **WITH_SFT}:
        trainer = dpo_trainers(DPOTrainer, **options)[1]()
        Fault(trainer.model.get_input_embeddings(), "forward", lambda _: dist.get_rank() == 1)
        with pytest.raises(torch.OutOfMemoryError, match=r"^Trainer has run out of memory\. Lower max_length, or"):
            trainer.train()


def case_dpo_is_cut_without_a_trial_only_if_its_layers_are_known():
    class Centred(torch.nn.Module):
        def forward(self, states):
            return states - states.mean(0) / 2

    def on_one_pair(trainer):
        Fault(trainer.model.get_input_embeddings(), "forward", lambda rows: rows > 2 and dist.get_rank() == 1)
        trainer.train()
        return trainer

    stock, make = dpo_trainers(DPOTrainer)
    windows, stock = windows_of(stock), Stock(stock)
    stock.assert_followed_by(on_one_pair(make()), windows)
    for name in ("model", "ref_model"):
        trainer = dpo_trainers(DPOTrainer)[1]()
        backbone = getattr(trainer, name).model
        backbone.norm = torch.nn.Sequential(backbone.norm, Centred())
        with pytest.raises(torch.OutOfMemoryError, match="Not even two rows fit"):
            on_one_pair(trainer)


def case_dpo_lets_a_subclass_that_is_listed_last_reach_the_other_ranks():
    class Theirs(trl.DPOTrainer):
        def _compute_loss(self, *args):
            mean = self.accelerator.gather(torch.tensor([2.0 * dist.get_rank()], device=self.args.device)).mean()
            return super()._compute_loss(*args) * mean  # Which is 1.

    class Mine(DPOTrainer, Theirs):
        pass

    train_dpo(Mine, above=4, rows=make_pairs(2 * WINDOW))


def assert_evaluates_as(stock, trainer, above):
    def evaluated(each):
        found = each.evaluate(each.train_dataset)
        return {name: value for name, value in found.items() if not name.endswith(("time", "second"))}

    wanted, trainer = evaluated(stock), trainer()
    fault = Fault(trainer.model.get_input_embeddings(), "forward", lambda rows: rows > above and dist.get_rank() == 1)
    assert evaluated(trainer) == pytest.approx(wanted, rel=1e-5)
    assert bool(fault.fired) == (dist.get_rank() == 1)
    assert trainer.state.log_history[-1]["eval_entropy"] == pytest.approx(stock.state.log_history[-1]["eval_entropy"])


def case_evaluation_is_cut_and_logs_once():
    options = {"per_device_eval_batch_size": 8}
    rows = make_pairs(2 * WINDOW)
    stock, make = dpo_trainers(DPOTrainer, rows=rows, **WITH_SFT, **options)
    stock._prepare_dataset = lambda rows, *_: rows

    def prepared():
        trainer = make()
        trainer._prepare_dataset = stock._prepare_dataset
        return trainer

    assert_evaluates_as(stock, prepared, above=6)
    rows = make_completions(2 * WINDOW)
    stock = make_trainer(trl.SFTTrainer, make_model("llama"), rows, **options)
    assert_evaluates_as(stock, lambda: make_trainer(SFTTrainer, make_model("llama"), rows, **options), above=3)


def reward(completion_ids, **_):
    return [sum(tokens) % 7 / 3 for tokens in completion_ids]


PROMPTS = [{"prompt": text(at, 1 + at % 4)} for at in range(16)]
GENERATING = {"num_generations": 4, "max_completion_length": 8, "beta": 0.1}
# More completions end early, so that their lengths differ.
GENERATING["generation_kwargs"] = {"eos_token_id": 1, "sequence_bias": [[[1], 1.5]]}


def train_grpo(above=None, extra=None, windows=2, model=None, kind=GRPOTrainer, **options):
    """The oracle gets the completions that were generated. With experts it gets them in their batches."""
    has_experts, model, generated, rewarded = model is not None, saved(model or make_model("llama")), [], []
    options = {**copy.deepcopy(GENERATING), "max_steps": windows, **options}

    class Recording(kind):
        def _prepare_inputs(self, prompts):
            generated.append(super()._prepare_inputs(prompts))
            return generated[-1]

    def counted(**inputs):
        rewarded.append(len(inputs["prompts"]))
        return reward(**inputs)

    own = {name: options.pop(name) for name in ("fsdp", "fsdp_config", "steps_per_generation") if name in options}
    one_batch = options | {"gradient_accumulation_steps": 1}
    stock = make_trainer(trl.GRPOTrainer, copy.deepcopy(model), PROMPTS, {"reward_funcs": reward}, **one_batch)
    stock = Stock(stock, mean_of_batches if has_experts else None)
    with accelerate_as_on_gpus():
        trainer = make_trainer(Recording, model, PROMPTS, {"reward_funcs": counted, **(extra or {})}, **options, **own)
        if above:
            fails_above(trainer.model, above)
        trainer.train()
    steps, iterations = trainer.args.steps_per_generation, trainer.num_iterations
    assert rewarded == [4 * steps] * -(-2 * windows // (steps * iterations))
    assert len(generated) == trainer._step == 2 * windows
    told = of_all_ranks(generated)
    batches = [[batch for own in told for batch in own[at : at + 2]] for at in range(0, 2 * windows, 2)]
    wholes = list(map(joined, batches))
    for whole in wholes:
        whole["num_items_in_batch"] = whole["num_items_in_batch"] / steps  # As TRL spreads it over its steps.
        assert len(set(whole["completion_mask"].sum(1).tolist())) > 2
    stock.assert_followed_by(trainer, batches if has_experts else wholes, 1e-4, ["aux_loss"] if has_experts else None)
    if above:
        assert_was_cut(trainer)
        assert logs_of(trainer)[0]["microbatch"] <= above
    return trainer


def case_grpo_generates_once_and_cuts_the_update():
    trainer = train_grpo(above=2, loss_type="bnpo")
    assert all(entry["step_time"] > 0 for entry in logs_of(trainer))
    assert (trainer.loss_type, trainer.args.steps_per_generation) == ("bnpo", 2)


def case_grpo_with_each_loss_type():
    for kind in ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"):
        train_grpo(loss_type=kind, num_iterations=2, entropy_coef=0.05, **at_most(3))


def case_grpo_with_generations_longer_and_shorter_than_a_window():
    train_grpo(steps_per_generation=4, importance_sampling_level="sequence", off_policy_mask_threshold=0.001)
    train_grpo(steps_per_generation=1, windows=1, above=1)


def case_grpo_with_completions_that_do_not_count():
    for kind in ("bnpo", "dapo"):
        options = {"mask_truncated_completions": True, "max_completion_length": 3, "entropy_coef": 0.05}
        train_grpo(loss_type=kind, **options, windows=1, **at_most(1))


def case_grpo_adapts_its_entropy_bonus_once_in_a_step():
    options = {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef": 0.1, "entropy_coef_delta": 0.1}
    trainer = train_grpo(above=2, loss_type="bnpo", **options)
    assert [entry["entropy_coef"] for entry in logs_of(trainer)] == pytest.approx([0.2, 0.3])


def case_grpo_takes_the_quantile_of_the_whole_window():
    train_grpo(above=2, top_entropy_quantile=0.37, entropy_coef=0.05)


def case_grpo_with_experts_is_cut_and_keeps_each_batchs_balance():
    train_grpo(above=2, model=make_experts(), loss_type="grpo")


def case_grpo_in_a_subclass_with_a_copy_of_the_loss():
    class Mine(GRPOTrainer):
        def _compute_loss(self, model, inputs):
            return trl.GRPOTrainer._compute_loss(self, model, inputs)

    train_grpo(above=2, kind=Mine, loss_type="bnpo", windows=1)


def case_grpo_with_images_tools_and_a_samplers_log_probs():
    def generated(rank):
        grids = [pictures.QWEN_ROWS[0][: (at + rank) % 3] for at in range(8)]
        prompts = pictures.qwen_batch(grids)
        mask = (torch.arange(5) <= torch.randint(5, (8, 1))).long()
        return {
            "prompt_ids": prompts["input_ids"].flip(1),
            "prompt_mask": prompts["attention_mask"].flip(1),
            "completion_ids": torch.randint(3, 24, (8, 5)) * mask,
            "completion_mask": mask,
            "tool_mask": (torch.rand(8, 5) < 0.8).long(),
            "advantages": torch.randn(8),
            "sampling_per_token_logps": -3 - torch.rand(8, 5),
            "mm_token_type_ids": pad(prompts["mm_token_type_ids"].flip(1), (0, 5)),
            "pixel_values": prompts["pixel_values"],
            "image_grid_thw": torch.tensor([grid for row in grids for grid in reversed(row)]),
            "num_images": list(map(len, grids)),
            "num_items_in_batch": torch.tensor(1),
        }

    def of_both_ranks(compute, batches):
        tokens = [(batch["completion_mask"] * batch["tool_mask"]).sum() for batch in batches]
        return sum(compute(batch) * count for batch, count in zip(batches, tokens, strict=True)) / sum(tokens)

    def made(kind):
        options = {"loss_type": "bnpo", "vllm_importance_sampling_mode": "token_truncate", "max_steps": 1}
        trainer = make_trainer(kind, pictures.qwen(), PROMPTS, {"reward_funcs": reward}, num_generations=4, **options)
        trainer.use_vllm, trainer._generate_and_score_completions = True, lambda _: generated(dist.get_rank())
        return trainer

    stock, trainer = Stock(made(trl.GRPOTrainer), of_both_ranks), made(GRPOTrainer)
    fails_above(trainer.model, 1)
    trainer.train()
    stock.assert_followed_by(trainer, [[generated(0), generated(1)]], 1e-4, logs=[])
    assert_was_cut(trainer)


def case_grpo_under_fsdp2():
    train_grpo(above=2, windows=1, activation_checkpointing=False, **FSDP)


@on_zero.on_any_ranks
def case_grpo_under_zero_3_on_a_stream_of_prompts():
    def train(above):
        options = {**GENERATING, "beta": 0.0, "max_steps": 2, "deepspeed": copy.deepcopy(config), "use_cpu": False}
        prompts = datasets.Dataset.from_list(PROMPTS).to_iterable_dataset()
        trainer = make_trainer(GRPOTrainer, make_model("llama"), prompts, {"reward_funcs": reward}, **options)
        fails_above(trainer.model, above)
        trainer.train()
        transformers.integrations.unset_hf_deepspeed_config()
        return trainer

    config = on_zero.config(3) | {"zero_allow_untested_optimizer": True}
    whole, cut = train(4), train(2)
    assert_was_cut(cut)
    torch.testing.assert_close(on_zero.weights_of(cut.model), on_zero.weights_of(whole.model), rtol=0, atol=1e-6)


def case_grpo_fails_on_all_ranks_if_generation_does():
    def failing(**inputs):
        if dist.get_rank() == 1:
            raise KeyError("no answer")
        return reward(**inputs)

    options = {**GENERATING, "beta": 0.0, "max_steps": 1}
    trainer = make_trainer(GRPOTrainer, make_model("llama"), PROMPTS, {"reward_funcs": reward}, **options)
    Fault(trainer.model.get_input_embeddings(), "forward", lambda rows: dist.get_rank() == 1)
    with pytest.raises(torch.OutOfMemoryError, match=r"on rank 1, and is not cut\. Lower generation_batch_size"):
        trainer.train()
    trainer = make_trainer(GRPOTrainer, make_model("llama"), PROMPTS, {"reward_funcs": failing}, **options)
    with pytest.raises((KeyError, StepError), match="no answer"):
        trainer.train()


def case_grpo_resumes_and_evaluates():
    def train(checkpoint=None):
        options = {**GENERATING, "beta": 0.0, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        options |= {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4, "loss_type": "bnpo"}
        extra = {"reward_funcs": reward, "eval_dataset": on_disk(PROMPTS[:2]) if checkpoint is None else held[0]}
        held.append(extra["eval_dataset"])
        trainer = make_trainer(GRPOTrainer, make_model("llama"), PROMPTS, extra, **options)
        trainer.train(checkpoint)
        dist.barrier()
        assert any("eval_reward" in entry for entry in trainer.state.log_history)
        return weights_of(trainer.model)

    held = []
    assert_equal(train(), train("out/checkpoint-1"))


def make_completions(count):
    return [{"prompt": text(at, 1 + at % 3), "completion": text(50 + at, 1 + at * 5 % 9)} for at in range(count)]


def shapes_run(model, above):
    """Rank 1 runs out of memory above so many tokens."""
    shapes = []

    def note(_, inputs, output):
        shapes.append(inputs[0].shape)
        if above and inputs[0].numel() > above and dist.get_rank() == 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.get_input_embeddings().register_forward_hook(note)
    return shapes


def train_sft(above=None, extra=None, rows=None, loss=None, **options):
    model, rows = make_model("llama"), rows or make_completions(22)
    stock = make_trainer(trl.SFTTrainer, copy.deepcopy(model), rows, **options)
    windows, stock = windows_of(stock), Stock(stock, loss)
    trainer, shapes = make_trainer(SFTTrainer, model, rows, extra, **options), shapes_run(model, above)
    trainer.train()
    stock.assert_followed_by(trainer, windows, logs=["entropy", "mean_token_accuracy"] if loss is None else [])
    if above:
        assert_was_cut(trainer)
    return trainer, shapes


def case_sft_logs_what_a_retry_does_not_change():
    trainer, _ = train_sft(above=30)
    tokens = itertools.accumulate(int(window["attention_mask"].sum()) for window in windows_of(trainer))
    assert [entry["num_tokens"] for entry in logs_of(trainer)] == list(tokens)


def case_sft_sorts_and_trims():
    rows = [{"text": text(at, 200 if at % 4 == 0 else 2 + at % 5)} for at in range(WINDOW)]
    trainer, shapes = train_sft(rows=rows)
    assert {(2, 201), (6, 8)} <= set(shapes), shapes
    assert (4, 201) not in shapes
    assert logs_of(trainer)[0]["num_tokens"] == windows_of(trainer)[0]["attention_mask"].sum()


def case_sft_with_packed_batches():
    packing = {"packing": True, "max_length": 24, "rows": make_completions(60)}
    for options in packing, {**packing, "padding_free": True}, {"padding_free": True, "max_length": None}:
        trainer, _ = train_sft(above=20, **options)
        task, (batch, *_) = trainer._truestep_task, windows_of(trainer)
        again = task.for_trl(task.by_example(batch))
        assert again.keys() == batch.keys() > {"cu_seq_lens_q", "seq_idx"}
        torch.testing.assert_close(again, batch, rtol=0, atol=0)
    train_sft(**packing, **at_most(1))


def case_sft_cuts_the_padding_of_a_pack_too():
    trainer, _ = train_sft(above=30, packing=True, max_length=24, pad_to_multiple_of=64, rows=make_completions(60))
    tokens = itertools.accumulate(window["input_ids"].numel() for window in windows_of(trainer))
    assert [entry["num_tokens"] for entry in logs_of(trainer)] == list(tokens)


def case_sft_with_other_losses():
    train_sft(loss_type="dft", **at_most(3))
    stock = make_trainer(trl.SFTTrainer, make_model("llama"), make_completions(22))
    windows, stock = windows_of(stock), Stock(stock)

    def smoothed(model, batch):
        states = model.model(batch["input_ids"]).last_hidden_state
        labels = shifted(batch["labels"]).flatten()
        return cross_entropy(model.lm_head(states).flatten(0, 1), labels, label_smoothing=0.1), 1

    stock.oracle._loss = smoothed
    trainer = make_trainer(SFTTrainer, make_model("llama"), make_completions(22), label_smoothing_factor=0.1)
    fails_above(trainer.model, 2)
    trainer.train()
    stock.assert_followed_by(trainer, windows)


def case_sft_with_experts_is_cut_and_keeps_each_batchs_balance():
    def as_stock_accumulates(model, batches):
        items = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)
        stock.trainer.current_gradient_accumulation_steps = len(batches)
        return sum(stock.trainer.compute_loss(model, dict(batch), num_items_in_batch=items) for batch in batches), 1

    class Mine(SFTTrainer):
        def compute_loss(self, *args, **options):
            return super().compute_loss(*args, **options)

    faint = {"router_aux_loss_coef": 1e-7}  # As a usual one is in 16 bits.
    packed = {"padding_free": True, "max_length": None, "loss_type": "dft"}
    for kind, options in (SFTTrainer, {}), (SFTTrainer, packed), (Mine, faint):
        stock = make_trainer(trl.SFTTrainer, make_experts(), make_completions(22), **options)
        windows, stock = batches_of(stock), Stock(stock)
        stock.oracle._loss = as_stock_accumulates
        size = at_most(1) if kind is Mine else {}
        trainer = make_trainer(kind, make_experts(), make_completions(22), **options, **size)
        shapes_run(trainer.model, above=None if size else 26)
        trainer.train()
        stock.assert_followed_by(trainer, windows, logs=["aux_loss"])
        if not size:
            assert_was_cut(trainer)
