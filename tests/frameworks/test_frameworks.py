"""The `case_` functions of the `on_*.py` files, on two ranks."""

import ast
import gc
import importlib
import importlib.util
import os
from pathlib import Path

import pytest

from harness.ranks import run

CASES = [
    f"{file.stem}.{node.name}"
    for file in sorted(Path(__file__).parent.glob("on_*.py"))
    for node in ast.parse(file.read_text(encoding="utf-8")).body
    if file.stem != "on_zero" or importlib.util.find_spec("deepspeed")
    if isinstance(node, ast.FunctionDef) and node.name.startswith("case_")
]
# A trial that fails takes dozens of passes.
SLOW = {
    "case_compiled",
    "case_many",
    "case_more",
    "case_factors_for_stocks_ranks_and_steps_count_once",
    "case_ctc",
    "case_a_routers_loss_is_not_added_up_over_the_window",
    "case_what_the_trial_found_is_resumed",
    "case_a_term_that_is_divided_by_the_offered_count_stays_exact_beside_one_that_couples",
    "case_experts_under_fsdp",
    "case_a_balance_of_another_form_keeps_its_batches",
    "case_packed_batches_are_cut_and_keep_their_balance",
    "case_the_collator_asks_for_the_balance",
    "case_the_users_batches_stay_where_two_passes_cannot_run",
    "case_means_by_hand_are_found_and_cut",
    "case_what_does_not_add_up_gives_the_mean_of_whole_batches",
    "case_pairs_stay_whole_and_large_batches_are_cut",
    "case_a_loss_that_changes_is_tried_when_it_does",
    "case_the_count_is_read_from_spilled_tensors",
    "case_trials_under_fsdp2_and_in_bf16",
    "case_a_mask_and_a_second_backward_after_the_first",
    "case_adversarial_training_calls_the_step_twice",
    "case_an_override_finds_the_whole_window_after_its_last_backward",
    "case_a_mask_under_fsdp_where_one_rank_has_no_batch",
    "case_only_one_rank_runs_a_second_backward",
    "case_gradients_that_are_made_by_other_means_are_weighed",
    "case_a_subclass_clips_in_its_own_way_wherever_it_stands",
    "case_a_loss_that_gathers_rows_keeps_full_batches",
}
SLOW = {case for case in CASES if case.startswith("on_trainer") and case.partition(".")[2] in SLOW}
SLOW.add("on_loaders.case_plugin_weighs_a_compiled_model_by_its_labels")
SLOW |= {f"on_sequences.case_{name}" for name in ("real_lengths", "ranks_that_differ")}
SLOW.add("on_sequences.case_a_label_that_is_predicted_from_leading_padding")
SLOW |= {"on_lightning.case_step_under_manual_optimization", "on_checkpoints.case_lightning"}
SLOW.add("on_zero.case_sorted_rows_on_ranks_that_differ")
SLOW |= {case for case in CASES if case.startswith("on_media") and case != "on_media.case_qwen"}
MISSING = [name for name in ("accelerate", "lightning", "peft", "transformers") if not importlib.util.find_spec(name)]


def run_case(name, folder):
    from framework_setup import as_under_torchrun

    module, function = name.split(".")
    os.chdir(folder)
    with as_under_torchrun():
        case = getattr(importlib.import_module(module), function)
        gc.freeze()  # Trainer and every retry collect garbage, which takes a second with these imports.
        case()


@pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)}")
@pytest.mark.parametrize("case", [pytest.param(case, marks=pytest.mark.slow if case in SLOW else []) for case in CASES])
def test_on_two_ranks(case, tmp_path):
    run(2, run_case, case, tmp_path, frameworks=True, reuse=True, timeout=200)
