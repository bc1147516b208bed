"""The `case_` functions of the `on_*.py` files, on two ranks. The frameworks import slowly, so all share a start."""

import ast
import gc
import importlib
import importlib.util
import os
import traceback
from pathlib import Path

import pytest
import torch.distributed as dist

from harness.ranks import run

CASES = [
    f"{file.stem}.{node.name}"
    for file in sorted(Path(__file__).parent.glob("on_*.py"))
    for node in ast.parse(file.read_text(encoding="utf-8")).body
    if file.stem != "on_zero" or importlib.util.find_spec("deepspeed")
    if isinstance(node, ast.FunctionDef) and node.name.startswith("case_")
]
MISSING = [name for name in ("accelerate", "lightning", "peft", "transformers") if not importlib.util.find_spec(name)]


def run_cases(names, home):
    from framework_setup import as_under_torchrun

    failures = {}
    for name in names:
        module, function = name.split(".")
        print(name, flush=True)
        (home / name).mkdir(exist_ok=True)
        os.chdir(home / name)
        try:
            with as_under_torchrun():
                case = getattr(importlib.import_module(module), function)
                gc.freeze()  # Trainer and every retry collect garbage, which takes a second with these imports.
                case()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
            print(failures[name], flush=True)
        dist.barrier()
    return failures


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    chosen = [item.callspec.params["case"] for item in request.session.items if item.obj is test_on_two_ranks]
    return run(2, run_cases, chosen, tmp_path_factory.mktemp("frameworks"), timeout=450)


@pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)}")
@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(case, failures):
    for rank, failed in enumerate(failures):
        if case in failed:
            pytest.fail(f"On rank {rank}:\n{failed[case]}", pytrace=False)
