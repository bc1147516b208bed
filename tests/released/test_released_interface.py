"""The names, options and commands that the first release's docs show are all still there."""

import json
import re
from pathlib import Path

import pytest
from public_names import public_names

from truestep._check.cli import main

ROOT = Path(__file__).parents[2]
RELEASED = json.loads(Path(__file__).with_name("public_names.json").read_text())
# Lightning's own attribute, which the docs never showed.
UNSHOWN = {"integrations.lightning.TruestepPrecision.scaler"}
# The changelog has the upgrade step.
CHANGED = {"tied=()": "tied=None"}


def split(parameters):
    positional, _, keywords = parameters[1:-1].replace("*args, ", "*args, *, ").partition("*, ")
    return re.findall(r"[^, ][^,]*", positional), set(re.findall(r"[^, ][^,]*", keywords))


@pytest.mark.parametrize("module", RELEASED)
def test_calls_mean_what_they_did(module):
    if module.startswith("integrations."):
        pytest.importorskip("lightning" if module.endswith("lightning") else "accelerate")
    today = public_names(module)
    assert RELEASED[module].keys() - UNSHOWN <= today.keys()
    for name, parameters in RELEASED[module].items():
        if parameters is not None:
            (positional, keywords), (positional_today, keywords_today) = split(parameters), split(today[name])
            keywords = {CHANGED.get(each, each) for each in keywords}
            assert positional_today[: len(positional)] == positional, name
            assert keywords <= {*positional_today, *keywords_today}, name
            added = {*positional_today, *keywords_today} - {*positional, *keywords}
            assert all("=" in each or "*" in each for each in added), name


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("check", "--reference --candidate --steps --timeout --out --tolerance --json --plot"),
        ("record", "--steps --timeout --out"),
        ("compare", "--tolerance --json --plot"),
    ],
)
def test_the_commands_options(command, options, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(options.split()) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize(
    ("file", "pattern", "names"),
    [
        ("Makefile", r"^([\w-]+):", "demo demo-compare test test-torch bench sweep"),
        ("pyproject.toml", r"^(\w+) = \[", "numba plot transformers accelerate lightning deepspeed"),
        (
            "examples/finetune.py",
            r'add\("--([\w-]+)"',
            "out model data field layout steps batch length microbatch lr clip precision no-dropout seed memory-cap "
            "tensorboard save-every resume",
        ),
    ],
    ids=["make targets", "extras", "the example's options"],
)
def test_what_the_docs_tell_users_to_type(file, pattern, names):
    assert set(names.split()) <= set(re.findall(pattern, (ROOT / file).read_text("utf-8"), re.MULTILINE))
