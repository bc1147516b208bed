"""The example on the page runs."""

import re
from pathlib import Path


def test_the_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "recovery.md").read_text(encoding="utf-8")
    (block,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(block, names := {})
    assert names["report"].applied
