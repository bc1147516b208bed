"""docs/api.md has every public name, member and parameter with its default, and nothing else."""

import re
from pathlib import Path

import pytest
from released.public_names import public_modules, public_names

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")


def tables(heading):
    """The tables whose first heading matches, each with the code spans of its first column."""
    for table in re.finditer(rf"^\| {heading} \|.*\n(?P<rows>(\|.*\n)+)", PAGE, re.MULTILINE):
        cells = [row.split("|")[1] for row in table["rows"].splitlines()]
        yield table, re.findall(r"`(.*?)`", "".join(cells))


ENTRIES = [re.fullmatch(r"([\w.]+)(\(.*\))?", span).groups() for _, spans in tables("name") for span in spans]


def module_of(name):
    return max((module for module in public_modules() if not module or name.startswith(f"{module}.")), key=len)


@pytest.mark.parametrize("module", public_modules())
def test_the_reference_and_the_code_agree(module):
    if module.startswith("integrations."):
        pytest.importorskip(module.partition(".")[2])
    if module == "integrations.transformers":
        pytest.importorskip("accelerate")
    assert {name: parameters for name, parameters in ENTRIES if module_of(name) == module} == public_names(module)


def test_each_name_stands_once():
    assert len(dict(ENTRIES)) == len(ENTRIES)


def test_a_table_of_arguments_has_them_all():
    found = list(tables(r"argument of `(?P<name>[\w.]+)`"))
    assert found
    for table, spans in found:
        assert spans == re.findall(r"[( ](\w+)(?=[=,)])", dict(ENTRIES)[table["name"]]), table["name"]
