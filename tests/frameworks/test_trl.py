"""The `case_` functions of trl_cases.py, on two ranks. `make test-all` installs TRL."""

import ast
import gc
import importlib
import importlib.util
import os
from pathlib import Path
from unittest import mock

import pytest

from harness.ranks import run

SOURCE = ast.parse(Path(__file__).with_name("trl_cases.py").read_text(encoding="utf-8"))
CASES = [node.name for node in SOURCE.body if isinstance(node, ast.FunctionDef) and node.name.startswith("case_")]


def run_case(name, folder):
    from framework_setup import as_under_torchrun

    os.chdir(folder)
    # With CI set, TRL sends no statistics of its use.
    with as_under_torchrun(), mock.patch.dict(os.environ, CI="1", HF_HUB_OFFLINE="1", TQDM_DISABLE="1"):
        case = getattr(importlib.import_module("trl_cases"), name)
        gc.freeze()  # Trainer and every retry collect garbage, which takes a second with these imports.
        case()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs trl")
@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(case, tmp_path):
    run(2, run_case, case, tmp_path, frameworks=True, reuse=True, timeout=400)
