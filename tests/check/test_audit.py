"""The audit finds the faults planted in ordinary scripts with no reference, and accuses no sound one."""

import pytest
from check_runs import each_of, folder, record_all, selected

from harness.ranks import run
from truestep import check

USUAL = "--accumulate 2 --dropout 0.1 --clip 0.1"
DDP, FSDP2, BY_HAND = (f"--layout {name} {USUAL}" for name in ("ddp", "fsdp2", "by-hand"))
# The ranks, and the script's options. Every weight is 1.
RIGHT = {
    "one process": (1, f"{USUAL} --uneven"),
    "DDP": (2, f"{DDP} --uneven"),
    "DDP under autocast": (2, f"{DDP} --uneven --precision autocast"),
    "DDP in bf16": (2, f"{DDP} --uneven --precision bfloat16 --tied"),
    "a mean of equal means": (2, f"{DDP} --fault mean-of-means --optimizer two"),
    "FSDP2": (2, f"{FSDP2} --uneven --tied"),
    "FSDP2 in bf16": (2, f"{FSDP2} --uneven --precision policy"),
    "FSDP1": (2, f"--layout fsdp1 {USUAL} --uneven"),
    "GradScaler": (1, f"{USUAL} --precision scaler"),
    "divided after, clipped by hand": (1, f"{USUAL} --divide-after --clipper anew"),
    "a skipped NaN": (1, f"{USUAL} --fault nan --guard --steps 4"),
    "compiled": (1, "--compile"),
    "truestep out of memory": (2, "with_truestep --tight --dropout 0.1"),
    "truestep spilling": (2, "with_truestep --spills --dropout 0.1"),
    "truestep probing and padding": (2, "with_truestep --layout fsdp2 --lopsided --microbatch 3 --hooked --scaled"),
    "truestep with master weights": (1, "with_truestep --bf16 --by-value --microbatch 3"),
    "truestep in a loop of one's own": (1, "with_truestep --own-loop --scaled"),
    **{
        f"loss: {name}": (2, f"plain_losses --loss {name}")
        for name in ("masked", "chunks", "z-loss", "term-off", "metric", "by-hand", "recomputed", "reentrant")
    },
    "a warm-up pass": (2, "plain_losses --loop warm-up"),
}
# Then words that the verdict must have.
MEANT = {
    "a coefficient": (2, "plain_losses --factor 0.3", "common factor of 0.3000"),
    "a sum": (2, "plain_losses --loss sum", "common factor of 24.50"),
    "a sum for each row": (2, "plain_losses --loss sum-of-rows --even", "common factor of 9.000"),
    "each sequence's mean": (2, "plain_losses --loss sequences", "each sequence's mean"),
    "a call for each sequence": (2, "plain_losses --loss looped", "each sequence's mean"),
    "two terms": (2, "plain_losses --loss two-terms", "0.5000  2, at"),
    "two halves": (2, "plain_losses --loss halves", "0.5000  2, at"),
    "one loss twice": (2, "plain_losses --loss twice --even", "PASSED"),
    "two heads": (2, "plain_losses --loss heads --even", "PASSED"),
}
# 4, 4, 18 and 18 targets, each microbatch with a quarter of the weight.
MEANS = [44 / 16, 44 / 16, 44 / 72, 44 / 72]
# Then the step, the cause, words, and the weights in that step.
FAULTS = {
    "undivided": (2, f"{DDP} --fault undivided", 1, "factor", "the accumulation (2)", [2, 2, 2, 2]),
    "undivided in FSDP2 and bf16": (2, f"{FSDP2} --fault undivided --precision policy", 1, "factor", "2.0", [2] * 4),
    "never synchronised": (2, f"{DDP} --fault no-sync", 1, "copies", "not reduced", [2, 2, 0, 0]),
    "mean of means": (2, f"{DDP} --uneven --fault mean-of-means", 1, "weighting", "plain_model.py:", MEANS),
    "mean of means in bf16": (
        *(2, f"{FSDP2} --uneven --fault mean-of-means --precision policy"),
        *(1, "weighting", "mean of means", MEANS),
    ),
    "summed over ranks": (2, "--layout by-hand --fault summed", 1, "factor", "the world size (2)", [2, 2]),
    "divided twice": (2, "--layout ddp --fault twice", 1, "factor", "1 ÷ the world size (2)", [0.5, 0.5]),
    "a loss scale left in": (1, f"{USUAL} --fault scale", 1, "factor", "a loss scale (1024)", [1024, 1024]),
    "a factor under truestep": (2, "with_truestep --factor 2", 1, "factor", "the world size", [2, 2]),
    "zero_grad in the loop": (1, f"{USUAL} --fault lost", 1, "weighting", "zero_grad() inside", [0, 1]),
    "no zero_grad": (2, f"{DDP} --fault no-zero-grad", 2, "leftover gradients", "zero_grad()", [1] * 4),
    "no zero_grad in bf16": (
        *(1, f"{USUAL} --fault no-zero-grad --precision bfloat16"),
        *(2, "leftover gradients", "zero_grad()", [1, 1]),
    ),
    "no sampler": (2, f"{DDP} --fault no-sampler", 1, "data", "Ranks 0, 1 see all the same rows", [1] * 4),
    "the same rows in other microbatches": (
        2,
        "plain_losses --loop regrouped --loss consistent",
        1,
        "data",
        "same",
        None,
    ),
    "a seed for each rank": (2, f"{BY_HAND} --fault own-seed", 1, "copies", "different weights", [1] * 4),
    "a rate for each rank": (2, "--layout ddp --fault own-rate", 1, "copies", "another update", [1, 1]),
    "experts undivided": (2, f"{BY_HAND} --fault experts", 1, "factor on some", "1.up.", []),
    "clip of a shard": (2, "--layout fsdp1 --clip 0.1 --fault shard-clip", 1, "clip", "norm of a shard", [1, 1]),
    "clip of a stage, not reached": (2, "plain_pipeline --clip 100", 1, "clip", "Not checked: the weights", []),
    "clip before unscale_": (1, f"{USUAL} --precision scaler --fault scaled-clip", 1, "clip", "unscale_", [1, 1]),
    "clip of each microbatch": (1, f"{USUAL} --fault early-clip", 1, "clip", "too soon", None),
    "NaN applied": (1, "--fault nan", 2, "non-finite", "NaN", []),
    "each rank's own count": (2, "plain_losses --loop own-rank", 1, "weighting", "its own rank", None),
    "mean of masked means": (2, "plain_losses --loss masked-mean", 1, "weighting", "mean of means", None),
    "mean of means by hand": (2, "plain_losses --loss by-hand-mean", 1, "weighting", "mean of means", None),
    "two terms undivided": (2, "plain_losses --loss two-terms --factor 4", 1, "factor", "4.000", None),
    "one backward for two": (2, "plain_losses --loop last-only", 1, "weighting", "No backward reaches", [0, 1, 0, 1]),
    "lost behind a fused loss": (2, "plain_losses --loss fused --loop lost", 1, "weighting", "zero weight", []),
}
UNCHECKED = {
    "fused": (2, "plain_losses --loss fused", r"fused \(Fused\)"),
    "fused beside another term": (2, "plain_losses --loss fused-and-more", "fused"),
    "gathered": (2, "plain_losses --loss gathered", "gathered batch"),
    "exchanged": (2, "plain_losses --loss exchanged", "exchange tokens.*copies that drift"),
    "masked gradient": (2, "plain_losses --loop masked", "of '2.weight'.* is no weighted sum"),
    "an unseen clip": (1, f"{USUAL} --fault undivided --clipper unseen", "could hide any factor"),
    "tensor parallel": (2, "--layout tp", "tensor parallelism.*leftover gradients.*same rows"),
    "pipeline": (2, "plain_pipeline", "pipeline"),
}
# Each repeats another in a second layout or dtype.
SLOW = {"DDP under autocast", "DDP in bf16", "FSDP2 in bf16", "FSDP1", "a mean of equal means", "compiled", "pipeline"}
SLOW |= {"undivided in FSDP2 and bf16", "divided twice", "a factor under truestep", "a rate for each rank"}
SLOW |= {"truestep in a loop of one's own", "clip of a shard", "tensor parallel", "a seed for each rank"}
SLOW |= {"one process", "truestep spilling", "truestep probing and padding", "loss: recomputed", "loss: by-hand"}
SLOW |= {"no zero_grad in bf16", "fused beside another term", "two terms undivided", "two halves", "a sum for each row"}
SLOW |= {"mean of masked means", "a loss scale left in"}


@pytest.fixture(scope="module")
def audit(request, tmp_path_factory):
    home, runs = tmp_path_factory.mktemp("audits"), selected(request, RIGHT | MEANT | FAULTS | UNCHECKED)
    for world in {case[0] for case in runs}:
        run(world, record_all, home, world, [case[1] for case in runs if case[0] == world], audit=True, timeout=600)
    return lambda case: check.audit_recording(folder(home, *case[:2]))


def weights_in(verdict, step):
    return [row["weight"] for row in verdict.as_dict()["weights"] if row["step"] == step]


@each_of(RIGHT, SLOW)
def test_a_right_step_gives_every_target_its_weight(audit, name):
    verdict = audit(RIGHT[name])
    assert verdict.same, verdict
    for step in (1, 2, 3):
        assert len(weights := weights_in(verdict, step)) >= RIGHT[name][0]
        assert weights == pytest.approx([1] * len(weights), rel=5e-3 if "bf16" in name or "master" in name else 1e-4)


@each_of(MEANT, SLOW)
def test_what_may_be_meant_is_only_reported(audit, name):
    verdict = audit(MEANT[name])
    assert verdict.same, verdict
    assert MEANT[name][2] in str(verdict)


@each_of(FAULTS, SLOW)
def test_a_fault_is_found_and_named(audit, name):
    *_, step, cause, words, weights = FAULTS[name]
    verdict = audit(FAULTS[name])
    assert (verdict.same, verdict.step, verdict.cause) == (False, step, cause), verdict
    assert words in str(verdict)
    assert len(verdict.as_dict()["findings"]) == 1 + (name == "never synchronised"), verdict
    assert weights is None or weights_in(verdict, step) == pytest.approx(weights, rel=5e-3, abs=1e-6), verdict


@each_of(UNCHECKED, SLOW)
def test_weights_that_are_not_known_are_no_pass(audit, name):
    with pytest.raises(check.CheckError, match=f"weights of the targets were not checked.*{UNCHECKED[name][2]}"):
        audit(UNCHECKED[name])
