"""The examples of docs/check.md, of docs/audit.md and of the checker's docstrings run."""

import doctest
import re
from pathlib import Path

import pytest
import torch

import truestep
from harness.ranks import run
from truestep import check

PAGE = Path(__file__).parents[2] / "docs" / "check.md"


@pytest.mark.parametrize("name", check.__all__)
def test_docstring(name):
    model = torch.nn.Linear(3, 1)
    names = {"torch": torch, "Step": truestep.Step, "model": model, "batch": torch.ones(4, 3)}
    names |= {"optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
    names |= {"loss_fn": lambda rows: truestep.Mean(model(rows).square().sum(), len(rows))}
    example = doctest.DocTestParser().get_doctest(getattr(check, name).__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


def run_page(folder, page=PAGE):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(block, names)
    names["test_accumulation"](folder)


def test_page(tmp_path):
    run(1, run_page, tmp_path)
    assert check.compare(tmp_path / "whole", tmp_path / "in parts")


def test_audit_page(tmp_path):
    run_page(tmp_path, PAGE.with_name("audit.md"))
    assert len(check.audit_recording(tmp_path).as_dict()["weights"]) == 6
