"""Faults planted in ordinary scripts are found and named, and sound scripts are not accused."""

import shutil

import pytest
from check_runs import each_of, folder, record_all, selected

from harness.ranks import run
from truestep import check

CLIP, CLIPPERS = "--clip 0.1", ("with-norm", "in-place", "anew", "truestep")
UNDIVIDED = f"{CLIP} --accumulate 2 --fault undivided"
# The reference's options, then the candidate's ranks and options.
SOUND = {
    "accumulation": ("", 1, "--accumulate 4"),
    "float32 against float64": ("--precision float64", 1, ""),
    "closure": ("--clip 0.1", 1, "--clip 0.1 --closure"),
    "two optimizers": ("--optimizer two", 2, "--optimizer two --layout ddp"),
    "fused kernel that unscales": ("", 1, "--precision scaler --optimizer fused"),
    "DDP with uneven tokens": ("--uneven --clip 0.1", 2, "--uneven --clip 0.1 --layout ddp --accumulate 2"),
    "DDP in float64": ("--precision float64", 2, "--precision float64 --layout ddp"),
    "DDP under autocast": ("--precision autocast", 2, "--precision autocast --layout ddp --accumulate 2"),
    "autocast against float32": ("", 2, "--precision autocast --layout ddp --accumulate 2"),
    "autocast at a high rate": ("--lr 0.02", 2, "--lr 0.02 --precision autocast --layout ddp"),
    "bf16 weights": ("--precision bfloat16", 2, "--precision bfloat16 --layout ddp --accumulate 2"),
    "GradScaler": ("", 2, "--precision scaler --layout ddp"),
    "reduced by hand": ("--optimizer SGD", 2, "--optimizer SGD --layout by-hand"),
    "ZeroRedundancyOptimizer": ("", 2, "--layout zero"),
    "owners that broadcast": ("--lr 1e-5", 2, "--lr 1e-5 --layout ddp --owners"),
    "FSDP1": ("--clip 0.1", 2, "--clip 0.1 --layout fsdp1"),
    "FSDP1 with flat, tied parameters": ("--tied", 2, "--tied --layout fsdp1-flat"),
    "FSDP1 in bf16": ("", 2, "--layout fsdp1 --precision policy"),
    "FSDP2": ("--clip 0.1", 2, "--clip 0.1 --layout fsdp2"),
    "FSDP2 in bf16": ("", 2, "--layout fsdp2 --precision policy"),
    "tensor parallel": ("", 2, "--layout tp"),
    "sequence parallel": ("", 2, "--layout sp"),
    "HSDP": ("", 4, "--layout hsdp"),
    "FSDP2 over tensor parallel": ("", 4, "--layout fsdp2-tp"),
    "pipeline": ("", 2, "plain_pipeline"),
    "interleaved pipeline": ("", 2, "plain_pipeline --interleaved"),
    "pipeline with tied weights": ("--tied", 2, "plain_pipeline --tied"),
    "pipeline that keeps the whole model": ("", 2, "plain_pipeline --keep-model"),
    "divided after the backward": (CLIP, 1, f"{CLIP} --divide-after"),
    "divided after, and clipped by hand": (CLIP, 1, f"{CLIP} --divide-after --clipper in-place"),
    "unscaled, then clipped": (CLIP, 1, f"{CLIP} --precision scaler"),
    "truestep": (f"--uneven {CLIP}", 2, "with_truestep --tight --hooked --scaled"),
    "truestep spilling": (f"--uneven {CLIP}", 2, "with_truestep --spills"),
    "truestep's clip by value": ("--uneven --fault value-clip", 1, "with_truestep --by-value"),
    "same weights, FSDP2": ("--same-weights", 2, "--layout fsdp2 --meta --same-weights"),
    "same weights, FSDP1": ("--same-weights", 2, "--layout fsdp1-flat --seed 1 --same-weights"),
    "same weights, tensor parallel": ("--same-weights", 2, "--layout tp --meta --same-weights"),
}
# Then the first step that differs, the cause, and words that the verdict must have.
FAULTS = {
    "mean of means": ("--uneven", 2, "--uneven --layout ddp --fault mean-of-means", 1, "weighting", "mean of means"),
    "mean of means in bf16": (
        *("--uneven", 2, "--uneven --layout fsdp2 --precision policy --fault mean-of-means"),
        *(1, "weighting", "same rows"),
    ),
    "torch's schedule on uneven tokens": ("--uneven", 2, "plain_pipeline --uneven", 1, "weighting", "mean of means"),
    "microbatches lost": ("", 2, "--layout ddp --accumulate 2 --fault lost", 1, "weighting", "gradient is lost"),
    "sum over ranks": ("", 2, "--layout by-hand --fault summed", 1, "factor", "2.000, which is the world size (2)"),
    "divided twice": ("", 4, "--layout hsdp --fault twice", 1, "factor", "0.2500, which is 1 ÷ the world size (4)"),
    "accumulation undivided": (
        "",
        1,
        "--accumulate 4 --fault undivided",
        1,
        "factor",
        "4.000, which is a power of two",
    ),
    "schedule undivided": ("", 2, "plain_pipeline --fault unscaled", 1, "factor", "4.000"),
    "loss scale left in": ("", 2, "--layout ddp --fault scale", 1, "factor", "1024.0, which is a power of two (2^10)"),
    "a wrong count in bf16": ("", 1, "--precision autocast --fault three-quarters", 1, "factor", "which is 3/4"),
    "short last window": ("", 2, "--layout ddp --fault short-window", 3, "factor", "0.5000"),
    "experts undivided": ("", 2, "--layout by-hand --fault experts", 1, "factor on some", "world size (2)"),
    "no_sync throughout": ("", 2, "--layout ddp --fault no-sync", 1, "copies", "on rank 0 and on rank 1"),
    "forward around DDP": ("", 2, "--layout ddp --fault bypass", 1, "copies", "not reduced"),
    "one weight unreduced": ("", 2, "--layout ddp --fault ignored", 1, "copies", "of '2.up.weight' is not"),
    "tied weights unsummed": ("--tied", 2, "plain_pipeline --tied --fault untied", 1, "copies", "0.weight"),
    "a rate for each rank": ("", 2, "--layout ddp --fault own-rate", 1, "copies", "another update on rank 1"),
    "owners that do not broadcast": (
        *("--lr 1e-5", 2, "--lr 1e-5 --layout ddp --owners --fault no-broadcast"),
        *(2, "copies", "Broadcast each parameter"),
    ),
    "detached": ("", 2, "--layout ddp --fault detached", 1, "missing gradient", "'0.weight'"),
    "left out of the optimizer": ("", 2, "--layout fsdp2 --fault left-out", 1, "missing gradient", "no optimizer"),
    "no zero_grad": ("", 2, "--layout ddp --fault no-zero-grad", 2, "leftover gradients", "the candidate's"),
    "no zero_grad, clipped": ("--clip 0.1", 1, "--clip 0.1 --fault no-zero-grad", 2, "leftover gradients", "zero_grad"),
    "no zero_grad in the reference": ("--fault no-zero-grad", 1, "", 2, "leftover gradients", "the reference's"),
    "clip of a shard": ("--clip 0.1", 2, "--clip 0.1 --layout fsdp1 --fault shard-clip", 1, "clip", "its own stage or"),
    "clip of a stage": ("--clip 0.1", 2, "plain_pipeline --clip 0.1", 1, "clip", "its own stage or shard"),
    "clip that does nothing": (
        "--clip 0.1",
        1,
        "--clip 0.1 --fault spent-generator",
        1,
        "clip",
        "0.1 in the reference",
    ),
    "another limit": ("--clip 0.1", 2, "--clip 0.2 --layout fsdp2", 1, "clip", "held to 0.2 in the candidate"),
    "clip by value": ("", 1, "--fault value-clip", 1, "clip", "largest element"),
    "NaN applied": ("", 2, "--layout ddp --fault nan", 2, "non-finite", "NaN"),
    "one stage skips": ("", 2, "plain_pipeline --fault own-skip", 1, "skip", "1 on rank 1 and 0 on rank 0"),
    "another seed": ("", 2, "--layout fsdp2 --seed 1", 1, "weights", "Different starting weights"),
    "a seed for each rank": ("", 2, "--layout by-hand --fault own-seed", 1, "weights", "like each other"),
    "another shuffle": ("", 2, "--layout ddp --fault shuffled", 1, "data", "0 of the reference's 8 rows"),
    "no sampler": ("", 2, "--layout ddp --fault no-sampler", 1, "data", "saw the same rows"),
    "dropout": ("--dropout 0.1", 2, "--dropout 0.1 --layout ddp", 1, "dropout", "reference and the candidate"),
    "another rate": ("", 2, "--layout ddp --lr 0.002", 1, "update", "lr is 0.002 in the candidate"),
    "a rate lost in bf16": ("--precision bfloat16", 1, "--precision bfloat16 --lr 0.0012", 1, "update", "lr is"),
    "no weight decay": ("", 1, "--decay 0", 1, "update", "weight_decay is 0 in the candidate and 0.01 in the"),
    "another optimizer": ("", 1, "--optimizer SGD", 1, "update", "SGD in the candidate"),
    "a factor behind a clip": (CLIP, 1, UNDIVIDED, 1, "factor", "2.000"),
    **{
        f"a factor behind a clip {how}": (CLIP, 1, f"{UNDIVIDED} --clipper {how}", 1, "factor", "2.000")
        for how in CLIPPERS
    },
    "a factor behind FSDP1's clip": (CLIP, 2, f"{UNDIVIDED} --layout fsdp1", 1, "factor", "2.000"),
    "a factor behind FSDP2's clip": (CLIP, 2, f"{UNDIVIDED} --layout fsdp2", 1, "factor", "2.000"),
    "a factor behind truestep's clip": (f"--uneven {CLIP}", 1, "with_truestep --factor 3", 1, "factor", "3.000"),
    "a factor behind a clip by value": (
        *("--uneven --fault value-clip", 1, "with_truestep --by-value --factor 3"),
        *(1, "factor", "3.000"),
    ),
    "one run reaches the limit": ("--clip 5", 1, "--clip 5 --fault scale", 1, "factor", "1024"),
    "a clip before unscale_": (CLIP, 1, f"{CLIP} --precision scaler --fault scaled-clip", 1, "clip", "before unscale_"),
    "a clip of each microbatch": (CLIP, 1, f"{CLIP} --accumulate 2 --fault early-clip", 1, "clip", "too soon"),
    "initialised in shards": ("--meta", 2, "--layout fsdp2 --meta", 1, "weights", "Pass --same-weights"),
    "1 row of 40 in bf16": (
        *("--forty --precision autocast", 1, "--forty --precision autocast --fault row-lost"),
        *(1, "data", "39 of the reference's 40 rows"),
    ),
    "a step too few": ("", 1, "--steps 2", 3, "steps", "took 3 steps"),
}
UNSEEN = (CLIP, 1, f"{UNDIVIDED} --clipper unseen")
# Sharded runs that serve as the reference of the pipeline.
SHARDED = {f"{name} as the reference": SOUND[name] for name in ("tensor parallel", "HSDP", "interleaved pipeline")}
# Each repeats another in a second layout, dtype or spelling.
SLOW = {"float32 against float64", "DDP in float64", "DDP under autocast", "autocast at a high rate", "bf16 weights"}
SLOW |= {"FSDP1 in bf16", "FSDP2 in bf16", "sequence parallel", "HSDP", "FSDP2 over tensor parallel", "GradScaler"}
SLOW |= {"interleaved pipeline", "pipeline that keeps the whole model", "truestep spilling", "reduced by hand"}
SLOW |= {"same weights, FSDP1", "same weights, tensor parallel", "divided after the backward", "accumulation"}
SLOW |= {"mean of means in bf16", "torch's schedule on uneven tokens", "divided twice", "schedule undivided"}
SLOW |= {"accumulation undivided", "forward around DDP", "no zero_grad", "clip of a stage", "another seed"}
SLOW |= {"a factor behind FSDP2's clip", "a factor behind a clip with-norm", "a factor behind a clip in-place"}
SLOW |= {"another rate", "HSDP as the reference", "interleaved pipeline as the reference"}


@pytest.fixture(scope="module")
def home(request, tmp_path_factory):
    home, cases = tmp_path_factory.mktemp("recordings"), [*selected(request, SOUND | FAULTS | SHARDED), UNSEEN]
    # The tests at the end read these.
    cases += [SOUND["pipeline"], SOUND["pipeline with tied weights"]]
    cases += [FAULTS[name] for name in ("no_sync throughout", "another shuffle", "experts undivided")]
    runs = {(1, case[0]) for case in cases} | {case[1:3] for case in cases}
    for world in {ranks for ranks, _ in runs}:
        run(world, record_all, home, world, sorted(line for ranks, line in runs if ranks == world), timeout=600)
    return home


@pytest.fixture
def verdict_on(home):
    return lambda reference, *candidate: check.compare(folder(home, 1, reference), folder(home, *candidate))


@each_of(SOUND, SLOW)
def test_a_sound_script_is_not_accused(verdict_on, name):
    verdict = verdict_on(*SOUND[name])
    assert verdict.same, verdict
    assert verdict.as_dict()["steps"] == 3
    assert verdict.as_dict()["parameters"] == 19 - ("--tied" in SOUND[name][0])


@each_of(FAULTS, SLOW)
def test_a_fault_is_found_and_named(verdict_on, name):
    *runs, step, cause, words = FAULTS[name]
    verdict = verdict_on(*runs)
    assert (verdict.same, verdict.step, verdict.cause) == (False, step, cause), verdict
    assert words in str(verdict)
    assert "could not have shown an error under" in str(verdict)


def test_a_clip_that_was_not_seen_is_no_pass(verdict_on):
    with pytest.raises(check.CheckError, match=r"could hide any factor.*did not see how the candidate clips"):
        verdict_on(*UNSEEN)


def test_ranks_that_never_synchronised_do_not_agree_with_themselves(home):
    verdict = check.compare(*[folder(home, 2, "--layout ddp --fault no-sync")] * 2)
    assert (verdict.cause, verdict.as_dict()["parameters"]) == ("copies", 19), verdict


@each_of(SHARDED, SLOW)
def test_a_sharded_run_can_be_the_reference(home, name):
    assert check.compare(folder(home, *SHARDED[name][1:]), folder(home, 2, "plain_pipeline"))


def test_a_references_copies_must_agree(home):
    assert check.compare(folder(home, 2, "plain_pipeline --tied"), folder(home, 1, "--tied"))
    with pytest.raises(check.CheckError, match="reference's own ranks disagree"):
        check.compare(folder(home, 2, "--layout ddp --fault no-sync"), folder(home, 1, ""))


def test_a_file_of_another_run_is_refused(home, tmp_path):
    for rank, line in enumerate(["--layout ddp --fault no-sync", "--layout ddp --fault shuffled"]):
        shutil.copy(folder(home, 2, line) / f"rank-{rank}.zip", tmp_path)
    with pytest.raises(check.CheckError, match="several recordings"):
        check.compare(folder(home, 1, ""), tmp_path)


def test_the_table_has_the_worst_first(verdict_on):
    lines = str(verdict_on(*FAULTS["experts undivided"][:3])).splitlines()
    rows = [line.split() for line in lines[4:8]]
    assert {row[0] for row in rows} == {"1.up.weight", "1.up.bias", "2.up.weight", "2.up.bias"}
    assert {(row[1], row[2], row[5]) for row in rows} == {("gradient", "1", "2.000")}
