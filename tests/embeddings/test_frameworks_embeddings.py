"""The `case_` functions of `embedding_cases.py`, on two ranks and in one process."""

import ast
import gc
import importlib.util
import os
from pathlib import Path

import pytest

from harness.ranks import run

SOURCE = Path(__file__).with_name("embedding_cases.py").read_text(encoding="utf-8")
CASES = [node.name for node in ast.parse(SOURCE).body if getattr(node, "name", "").startswith("case_")]
ALONE = ["case_negatives_stay_each_batchs", "case_negatives_of_all_ranks"]
MISSING = [name for name in ("sentence_transformers", "datasets") if not importlib.util.find_spec(name)]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(MISSING), reason="needs truestep[sentence-transformers]")]


def run_case(name, folder):
    import embedding_cases
    from framework_setup import as_under_torchrun

    os.chdir(folder)
    with as_under_torchrun():
        gc.freeze()  # Trainer and every retry collect garbage, which takes a second with these imports.
        getattr(embedding_cases, name)()


@pytest.mark.parametrize(("world", "case"), [*((2, case) for case in CASES), *((1, case) for case in ALONE)])
def test_sentence_transformers(world, case, tmp_path, monkeypatch):
    for folder in ("frameworks", "compat"):
        monkeypatch.syspath_prepend(Path(__file__).parents[1] / folder)
    run(world, run_case, case, tmp_path, frameworks=True, reuse=True, timeout=300)
