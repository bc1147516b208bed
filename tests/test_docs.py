"""The examples in the docstrings, the README and the general pages run, and the links lead somewhere."""

import doctest
import re
from pathlib import Path

import pytest
import torch

import truestep
from harness.ranks import run

ROOT = Path(__file__).parents[1]
PUBLIC = [getattr(module, name) for module in (truestep, truestep.policies) for name in module.__all__]


def surroundings():
    """What a docstring's example may use without making it."""
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    return {name: getattr(truestep, name) for name in truestep.__all__} | {
        **{name: getattr(truestep.policies, name) for name in truestep.policies.__all__},
        "torch": torch,
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "loss_fn": lambda microbatch: truestep.Mean(model(microbatch["x"]).square().sum(), len(microbatch["x"])),
        "batch": {"x": torch.randn(4, 3)},
    }


EXAMPLES = [test for item in PUBLIC if callable(item) for test in doctest.DocTestFinder().find(item) if test.examples]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_docstring(example):
    example.globs = surroundings()
    assert doctest.DocTestRunner().run(example).failed == 0


def run_page(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    for block in blocks:
        exec(block, names)
    return len(blocks)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("api", "monitoring", "reruns", "cuts", "objective", "sequences"))],
)
def test_page(page, world):
    assert all(run(world, run_page, page))


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
