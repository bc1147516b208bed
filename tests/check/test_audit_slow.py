"""The audit of stock frameworks with their real faults, and of our own examples. Run with `-m slow`."""

import functools
import sys
from pathlib import Path

import pytest
from check_runs import LOOPBACK, SCRIPTS, as_launched, folder, installed, selected, torchrun

from harness.ranks import run
from truestep import check

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
# The ranks and the line, then the cause or None, and words of the verdict.
STOCK = {
    "Accelerate": (2, "stock_accelerate", None, "Every target"),
    "Accelerate in bf16": (2, "stock_accelerate --bf16 --clip", None, "bfloat16"),
    "Accelerate, uneven tokens": (2, "stock_accelerate --uneven", "weighting", "mean of means"),
    "Accelerate, uneven tokens in bf16": (2, "stock_accelerate --uneven --bf16 --clip", "weighting", "mean of means"),
    "Accelerate, last window": (2, "stock_accelerate --short", "factor", "1 of 2 microbatches"),
    "Trainer, Llama": (2, "stock_trainer llama --clip", None, "through transformers/"),
    "Trainer, Llama in bf16": (2, "stock_trainer llama --clip --bf16", None, "Every target"),
    "Trainer, each rank's count": (2, "stock_trainer llama --own-count", "weighting", "its own rank"),
    "Trainer, GPT-2": (2, "stock_trainer gpt2", None, "common factor of 0.8182"),
    "Lightning": (1, "stock_lightning --clip", None, "Every target"),
    "Lightning in bf16": (1, "stock_lightning --clip --bf16", None, "Every target"),
    "Lightning, uneven tokens": (1, "stock_lightning --uneven --bf16", "weighting", "mean of means"),
    "Lightning, last window": (1, "stock_lightning --short", "factor", "1 of 2 microbatches"),
    **{f"ZeRO {n}": (2, f"stock_deepspeed --stage {n} --clip 0.1", None, "Every target") for n in range(4)},
    **{f"ZeRO {n}, uneven": (2, f"stock_deepspeed --stage {n} --uneven --bf16", "weighting", "means") for n in (1, 3)},
    "ZeroRedundancyOptimizer": (2, "--layout zero --clip 0.1", None, "Every target"),
    "owners": (2, "--layout ddp --owners", None, "Every target"),
    "owners that do not broadcast": (2, "--layout ddp --owners --fault no-broadcast", "copies", "Broadcast"),
    "FSDP1, flat and in bf16": (2, "--layout fsdp1-flat --tied --precision policy --accumulate 2", None, "Every"),
    "HSDP": (4, "--layout hsdp --accumulate 2 --uneven --clip 0.1", None, "Every target"),
    "HSDP, divided twice": (4, "--layout hsdp --fault twice --clip 0.1", "factor", "1 ÷ the world size (4)"),
}


@pytest.fixture(scope="module")
def home(request, tmp_path_factory):
    home, cases = tmp_path_factory.mktemp("stock"), [case for case in selected(request, STOCK) if installed(case[1])]
    # Accelerate keeps one precision for a process.
    for world, in_bf16 in {(case[0], "--bf16" in case[1]) for case in cases}:
        lines = [line for ranks, line, *_ in cases if (ranks, "--bf16" in line) == (world, in_bf16)]
        run(world, as_launched, home, world, lines, audit=True, timeout=1200, frameworks=True)
    return home


@pytest.mark.parametrize("name", STOCK)
def test_stock_script(home, name):
    world, line, cause, words = STOCK[name]
    if not installed(line):
        pytest.skip("The framework is not installed.")
    verdict = check.audit_recording(folder(home, world, line))
    print(verdict)
    assert verdict.cause == cause, verdict
    assert words in str(verdict)


@pytest.fixture
def audit(monkeypatch):
    for name, value in {**LOOPBACK, "DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    return functools.partial(check.audit, timeout=1200)


def test_lightning_starts_its_own_ranks(audit):
    pytest.importorskip("lightning")
    verdict = audit([sys.executable, SCRIPTS / "stock_lightning.py", "--ddp", "--uneven", "--clip"])
    assert (verdict.cause, verdict.as_dict()["ranks"]) == ("weighting", 2), verdict


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("flow_matching", "torch"),
        ("with_accelerate", "accelerate"),
        ("with_lightning", "lightning"),
        ("with_trainer", "transformers"),
        ("deepspeed_zero", "deepspeed"),
    ],
)
def test_our_examples(audit, name, package):
    pytest.importorskip(package)
    verdict = audit([*torchrun(2), EXAMPLES / f"{name}.py"])
    print(verdict)
    assert verdict.same, verdict


def record_example(home, names):
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import finetuning

    if not (home / "gpt2").exists():
        finetuning.make_model(home / "gpt2", "gpt2")
        (home / "rows.txt").write_text("\n\n".join(finetuning.TEXTS))
    for name in names:
        layout, precision = name.split()
        with check.recording(home / name, audit=True):
            assert finetuning.finetune(home, f"out {name}", precision=precision, layout=layout) is None


def test_our_fine_tuning_in_every_layout(tmp_path):
    pytest.importorskip("transformers")
    names = [f"{layout} {precision}" for layout in ("ddp", "fsdp", "hsdp") for precision in ("fp32", "bf16")]
    run(1, record_example, tmp_path, [], timeout=600, frameworks=True)
    run(2, record_example, tmp_path, [*names, "tp fp32", "pp fp32"], timeout=1200, frameworks=True)
    for name in names:
        assert "Every target has its right weight" in str(check.audit_recording(tmp_path / name))
    for name in ("tp fp32", "pp fp32"):
        with pytest.raises(check.CheckError, match="The other checks found no fault"):
            check.audit_recording(tmp_path / name)
