"""Stock frameworks with their real faults, and our own example in every layout. Run with `-m slow`."""

import sys
from pathlib import Path

import pytest
from check_runs import LOOPBACK, SCRIPTS, as_launched, folder, installed, record_all, selected, torchrun

from harness.ranks import run
from truestep import check

pytestmark = pytest.mark.slow

LLAMA, GPT2, GUARDED = "stock_trainer llama --by-hand", "stock_trainer gpt2 --by-hand", "--fault nan --guard"
# The reference, the candidate's ranks and line, and the cause with words of the verdict, or None if it is sound.
STOCK = {
    "Accelerate": ("", 2, "stock_accelerate", None, ""),
    "Accelerate, uneven tokens": ("--uneven", 2, "stock_accelerate --uneven", "weighting", "mean of means"),
    "Accelerate, last window": ("--short", 2, "stock_accelerate --short", "factor", "0.5000"),
    "Accelerate, NaN": (GUARDED, 2, "stock_accelerate --nan", "non-finite", "step 2"),
    "Trainer, Llama": (LLAMA, 2, "stock_trainer llama", None, ""),
    "Trainer, GPT-2": (GPT2, 2, "stock_trainer gpt2", "factor", "0.8182"),  # 36 shifted labels, 44 unshifted.
    "Trainer, NaN": (LLAMA, 2, "stock_trainer llama --nan", "non-finite", "lm_head.weight"),
    "Lightning": ("--clip 0.1", 1, "stock_lightning --clip", None, ""),
    "Lightning, uneven tokens": ("--uneven", 1, "stock_lightning --uneven", "weighting", "mean of means"),
    "Lightning, last window": ("--short", 1, "stock_lightning --short", "factor", "0.5000"),
    "Lightning, NaN": (GUARDED, 1, "stock_lightning --nan", "non-finite", "step 2"),
    **{f"ZeRO {n}": ("--clip 0.1", 2, f"stock_deepspeed --stage {n} --clip 0.1", None, "") for n in range(4)},
    **{
        f"ZeRO {n}, a factor behind its clip": (
            *("--clip 0.1 --fault three-quarters", 2, f"stock_deepspeed --stage {n} --clip 0.1"),
            *("factor", "1.333"),
        )
        for n in range(4)
    },
    "Lightning, a factor behind its clip": (
        *("--clip 0.1 --fault three-quarters", 1, "stock_lightning --clip"),
        *("factor", "1.333"),
    ),
    **{f"ZeRO {n} in bf16": ("", 2, f"stock_deepspeed --stage {n} --bf16", None, "") for n in (1, 2, 3)},
    # It steps the optimizer on zeros when it is built, so Adam corrects its bias as for a second step: 0.744.
    "ZeRO 0 in bf16": ("", 2, "stock_deepspeed --stage 0 --bf16", "update", "0.74"),
    **{
        f"ZeRO {n}, same weights": (
            "--seed 1 --same-weights",
            2,
            f"stock_deepspeed --stage {n} --same-weights",
            None,
            "",
        )
        for n in (2, 3)
    },
    "DeepSpeed pipeline": ("", 2, "stock_deepspeed --pipeline", None, ""),
    "DeepSpeed, uneven tokens": ("--uneven", 2, "stock_deepspeed --stage 2 --uneven", "weighting", "mean of means"),
    "DeepSpeed, NaN": (GUARDED, 2, "stock_deepspeed --nan", "non-finite", "step 2"),
    "DeepSpeed, pipeline's clip": ("--clip 0.1", 2, "stock_deepspeed --pipeline --clip 0.1", "clip", "own stage"),
    "DeepSpeed, clip under fp16": ("--clip 0.1", 2, "stock_deepspeed --stage 2 --autocast --clip 0.1", "clip", "2^-16"),
    "torch.compile": ("", 1, "--compile", None, ""),
    "torch.compile under autocast": ("", 1, "--compile --precision autocast", None, ""),
}


@pytest.fixture(scope="module")
def home(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("stock")
    runs = [each for case in selected(request, STOCK) if installed(case[2]) for each in ((1, case[0]), case[1:3])]
    for world in (1, 2):
        run(world, as_launched, home, world, list({line: 0 for ranks, line in runs if ranks == world}), timeout=1200)
    return home


@pytest.mark.parametrize("name", STOCK)
def test_stock_script(home, name):
    reference, world, line, cause, words = STOCK[name]
    if not installed(line):
        pytest.skip("The framework is not installed.")
    verdict = check.compare(folder(home, 1, reference), folder(home, world, line))
    print(verdict)
    assert verdict.cause == cause, verdict
    assert words in str(verdict)


@pytest.mark.parametrize(
    ("launcher", "line", "cause"),
    [
        ([sys.executable], "stock_lightning --ddp --uneven", "weighting"),
        (torchrun(2), "stock_deepspeed --stage 2", None),
    ],
    ids=["Lightning starts its ranks", "DeepSpeed under torchrun"],
)
def test_stock_script_from_outside(launcher, line, cause, tmp_path, monkeypatch):
    if not installed(line):
        pytest.skip("The framework is not installed.")
    for name, value in {**LOOPBACK, "DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    script, *options = line.split()
    reference = "--uneven" if "--uneven" in options else ""
    run(1, record_all, tmp_path, 1, [reference])
    check.record([*launcher, SCRIPTS / f"{script}.py", *options], tmp_path / "candidate", steps=2, timeout=1200)
    verdict = check.compare(folder(tmp_path, 1, reference), tmp_path / "candidate")
    assert (verdict.cause, verdict.as_dict()["candidate"]["ranks"]) == (cause, 2), verdict


def record_example(home, lines):
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import finetuning

    if not (home / "gpt2").exists():
        finetuning.make_model(home / "gpt2", "gpt2")
        (home / "rows.txt").write_text("\n\n".join(finetuning.TEXTS))
    for name in lines:
        layout, precision = name.split()
        options = {"precision": precision, "no_dropout": True} | ({} if layout == "alone" else {"layout": layout})
        with check.recording(home / name):
            assert finetuning.finetune(home, f"out {name}", **options) is None


def test_our_example_in_every_layout(tmp_path):
    pytest.importorskip("transformers")
    names = [
        f"{layout} {precision}" for layout in ("ddp", "fsdp", "hsdp", "tp", "pp") for precision in ("fp32", "bf16")
    ]
    run(1, record_example, tmp_path, ["alone fp32", "alone bf16"], timeout=600)
    run(2, record_example, tmp_path, names, timeout=1200)
    for name in names:
        verdict = check.compare(tmp_path / f"alone {name.split()[1]}", tmp_path / name)
        print(name, verdict)
        assert verdict.same, verdict
