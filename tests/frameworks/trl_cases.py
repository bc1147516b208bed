"""truestep's SFTTrainer, DPOTrainer and GRPOTrainer against stock TRL's loss of each window in one batch."""

import copy
import itertools

import peft
import pytest
import torch
import trl
from framework_setup import accelerate_as_on_gpus, make_model, shaken
from on_trainer import FSDP
from trl_setup import (
    WINDOW,
    Stock,
    dpo_trainers,
    fails_above,
    joined,
    logs_of,
    make_pairs,
    make_trainer,
    of_all_ranks,
    saved,
    text,
    windows_of,
)

from truestep import Sequences
from truestep.integrations.trl import DPOTrainer, GRPOTrainer, SFTTrainer

WITH_SFT = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.3]}


def train_dpo(kind=DPOTrainer, above=None, phase="forward", tolerance=5e-5, **options):
    stock, make = dpo_trainers(kind, **options)
    windows, stock, trainer = windows_of(stock), Stock(stock), make()
    fault = above and fails_above(trainer.model, above, phase)
    trainer.train()
    stock.assert_followed_by(trainer, windows, tolerance)
    if fault:
        assert logs_of(trainer)[0]["retries"] > 0
        assert "spilled" not in logs_of(trainer)[0]
    return trainer


def case_dpo_gives_each_term_its_own_count():
    trainer = train_dpo(**WITH_SFT)
    assert trainer.last_report.count == 6  # The last window has a short batch, and no pair twice.
    assert (trainer.loss_types, trainer.loss_weights) == tuple(WITH_SFT.values())


def case_dpo_is_cut_by_pair():
    assert logs_of(train_dpo(above=4, **WITH_SFT))[0]["microbatch"] == 2
    assert logs_of(train_dpo(above=2, phase="backward", precompute_ref_log_probs=True))[0]["microbatch"] == 1


def case_dpo_with_every_loss_that_goes_by_pair():
    kinds = "sigmoid hinge ipo exo_pair nca_pair robust bco_pair sppo_hard apo_zero apo_down discopop sigmoid_norm udpo"
    options = {"label_smoothing": 0.1, "ld_alpha": 0.5, "extra": {"step_options": {"microbatch": 3}}}
    train_dpo(loss_type=[*kinds.split(), "sft"], **options)
    train_dpo(use_weighting=True, **options)


def case_dpo_with_a_pair_that_has_no_chosen_token():
    def without_chosen(trainer):
        rows = trainer.train_dataset
        trainer.train_dataset = rows.map(lambda row, at: {"chosen_ids": row["chosen_ids"] * (at != 1)}, True)
        return trainer

    stock, make = dpo_trainers(DPOTrainer, extra={"step_options": {"microbatch": 1}}, **WITH_SFT)
    windows, stock, trainer = windows_of(without_chosen(stock)), Stock(stock), without_chosen(make())
    trainer.train()
    stock.assert_followed_by(trainer, windows)


def case_dpo_with_lora_as_its_own_reference():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    train_dpo(model=shaken(peft.get_peft_model(make_model("llama"), config)), reference={}, above=4, **WITH_SFT)


def case_dpo_under_fsdp2():
    stock, make = dpo_trainers(DPOTrainer, **WITH_SFT, **FSDP, activation_checkpointing=False)
    windows, stock = windows_of(stock), Stock(stock)
    with accelerate_as_on_gpus():
        trainer = make()
        fails_above(trainer.model, 4)
        trainer.train()
    stock.assert_followed_by(trainer, windows)
    assert logs_of(trainer)[0]["microbatch"] == 2


def case_dpo_in_a_subclass_with_its_own_step_and_logs():
    class Mine(DPOTrainer):
        def compute_loss(self, model, inputs, **options):
            self._metrics["train"]["first_token"].append(inputs["input_ids"][:, 0].float().mean().item())
            return super().compute_loss(model, inputs, **options)

        def training_step(self, *args):
            return super().training_step(*args)

    trainer = train_dpo(Mine, above=4, **WITH_SFT)
    wanted = [window["input_ids"][:, 0].float().mean().item() for window in windows_of(trainer)]
    assert [entry["first_token"] for entry in logs_of(trainer)] == pytest.approx(wanted)


def case_dpo_that_cannot_be_cut_names_the_settings():
    _, make = dpo_trainers(DPOTrainer, loss_type="aot")
    trainer = make()
    fails_above(trainer.model, 4)
    with pytest.raises(torch.OutOfMemoryError, match='per_device_train_batch_size.*loss_type="aot"'):
        trainer.train()
    with pytest.raises(ValueError, match="Remove split"):
        dpo_trainers(DPOTrainer, extra={"step_options": {"split": Sequences()}})[1]()


def reward(completion_ids, **_):
    return [sum(tokens) % 7 / 3 for tokens in completion_ids]


def train_grpo(above=None, extra=None, windows=2, loss=None, model=None, **options):
    """The oracle gets the completions that were generated."""
    model, generated, rewarded = saved(model or make_model("llama")), [], []
    options = {"num_generations": 4, "max_completion_length": 8, "max_steps": windows, "beta": 0.1, **options}
    # More tokens end a completion, so that their lengths differ.
    options["generation_kwargs"] = {"eos_token_id": 1, "sequence_bias": [[[1], 1.5]]}
    rows = [{"prompt": text(at, 1 + at % 4)} for at in range(16)]

    class Recording(GRPOTrainer):
        def _prepare_inputs(self, prompts):
            generated.append(super()._prepare_inputs(prompts))
            return generated[-1]

    def counted(**inputs):
        rewarded.append(len(inputs["prompts"]))
        return reward(**inputs)

    own = {name: options.pop(name) for name in ("fsdp", "fsdp_config", "steps_per_generation") if name in options}
    one_batch = options | {"gradient_accumulation_steps": 1}
    stock = Stock(
        make_trainer(trl.GRPOTrainer, copy.deepcopy(model), rows, {"reward_funcs": reward}, **one_batch), loss
    )
    with accelerate_as_on_gpus():
        trainer = make_trainer(Recording, model, rows, {"reward_funcs": counted, **(extra or {})}, **options, **own)
        if above:
            fails_above(trainer.model, above)
        trainer.train()
    steps, iterations = trainer.args.steps_per_generation, trainer.num_iterations
    assert rewarded == [4 * steps] * -(-2 * windows // (steps * iterations))
    assert len(generated) == trainer._step == 2 * windows
    told = of_all_ranks(generated)
    wholes = [joined([batch for own in told for batch in own[at : at + 2]]) for at in range(0, 2 * windows, 2)]
    for whole in wholes:
        whole["num_items_in_batch"] = whole["num_items_in_batch"] / steps  # As TRL spreads it over its steps.
        assert len(set(whole["completion_mask"].sum(1).tolist())) > 2
    stock.assert_followed_by(trainer, wholes, 1e-4, logs=loss is None)
    assert not above or (logs_of(trainer)[0]["retries"] > 0 and logs_of(trainer)[0]["microbatch"] <= above)
    return trainer


def case_grpo_generates_once_and_cuts_the_update():
    trainer = train_grpo(above=2, loss_type="bnpo")
    assert all(entry["step_time"] > 0 for entry in logs_of(trainer))


def case_grpo_with_each_loss_type():
    for kind in ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"):
        train_grpo(loss_type=kind, num_iterations=2, entropy_coef=0.05, extra={"step_options": {"microbatch": 3}})


def case_grpo_with_generations_longer_and_shorter_than_a_window():
    train_grpo(steps_per_generation=4, importance_sampling_level="sequence")
    train_grpo(steps_per_generation=1, windows=1, above=1)


def case_grpo_with_completions_that_do_not_count():
    for kind in ("bnpo", "dapo"):
        options = {"mask_truncated_completions": True, "max_completion_length": 3, "entropy_coef": 0.05}
        train_grpo(loss_type=kind, **options, windows=1, extra={"step_options": {"microbatch": 1}})


def case_grpo_adapts_its_entropy_bonus_once_in_a_step():
    options = {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef": 0.1, "entropy_coef_delta": 0.1}
    trainer = train_grpo(above=2, loss_type="bnpo", **options)
    assert [entry["entropy_coef"] for entry in logs_of(trainer)] == pytest.approx([0.2, 0.3])


def case_grpo_under_fsdp2():
    train_grpo(above=2, windows=1, activation_checkpointing=False, **FSDP)


def train_sft(above=None, extra=None, rows=None, model=None, size=WINDOW, **options):
    model = model or make_model("llama")
    rows = rows or [{"prompt": text(at, 1 + at % 3), "completion": text(50 + at, 1 + at * 5 % 9)} for at in range(22)]
    stock = make_trainer(trl.SFTTrainer, copy.deepcopy(model), rows, **options)
    windows, stock, trainer = (
        windows_of(stock, size),
        Stock(stock),
        make_trainer(SFTTrainer, model, rows, extra, **options),
    )
    if above:
        fails_above(trainer.model, above)
    trainer.train()
    stock.assert_followed_by(trainer, windows)
    return trainer


def case_sft_logs_what_a_retry_does_not_change():
    trainer = train_sft(above=2)
    assert logs_of(trainer)[0]["retries"] > 0
    tokens = itertools.accumulate(int(window["attention_mask"].sum()) for window in windows_of(trainer))
    assert [entry["num_tokens"] for entry in logs_of(trainer)] == list(tokens)


def case_sft_with_other_losses():
    train_sft(loss_type="dft", extra={"step_options": {"microbatch": 3}})
    train_sft(label_smoothing_factor=0.1, extra={"step_options": {"microbatch": 3}})
