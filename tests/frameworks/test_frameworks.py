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
SLOW = {"on_trainer.case_compiled", "on_trainer_drawn.case_many"}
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
