"""`patch`, `wrap` and `assign`, and the versions that a name is expected in."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from truestep._compat import assign, patch, wrap
from truestep._compat.deepspeed_names import DEEPSPEED
from truestep._compat.framework_names import ACCELERATE, TRANSFORMERS
from truestep._compat.names import Library, Owner, names


class Foreign:
    def __init__(self):
        self.flag = 1

    def method(self, value):
        return value + self.flag

    @property
    def computed(self):
        return self.flag


def test_a_patch_is_undone_after_an_error_and_leaves_the_class_alone():
    owner, other = Foreign(), Foreign()

    def fail():
        with patch(owner, flag=5), wrap(owner, method=lambda method, value: 2 * method(value)):
            raise KeyError(owner.method(1), other.method(1))

    with pytest.raises(KeyError, match="12, 2"):
        fail()
    assert vars(owner) == {"flag": 1}


@pytest.mark.parametrize("write", [patch, wrap, assign])
def test_a_missing_name_is_refused(write):
    layer = torch.nn.Linear(1, 1)
    before = dict(vars(layer))
    text = r"torch 2\.\S+, whose Linear has no gone\. Run: pip install 'torch==2\.\d+\.\*'"
    with pytest.raises(ImportError, match=text), write(layer, gone=print, forward=print):
        pass
    assert vars(layer) == before


def test_a_name_that_is_listed_as_created_need_not_be_there():
    owner = Foreign()
    with patch(owner, grad_scale=2):
        assert owner.grad_scale == 2
    assert vars(owner) == {"flag": 1}
    assign(owner, grad_scale=3)
    assert owner.grad_scale == 3


@mock.patch("truestep._compat.names.OWNERS", [])
def test_a_property_is_refused_since_a_patch_would_not_show():
    owner = Foreign()
    with pytest.raises(ImportError, match=r"Foreign\.computed is a property"), patch(owner, flag=2, computed=3):
        pass
    assert vars(owner) == {"flag": 1}
    with pytest.raises(ImportError, match=r"Foreign\.computed is a property"):
        Owner(Library("torch", "2.13"), "foreign:Foreign", names("patch", "computed")).require(owner)


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("2.11.0+cpu", ["old"]),
        ("2.12.0.dev20260101+cu130", []),
        ("2.12.0a0+git1234567", []),
        ("2.12.1", ["new"]),
        ("2.13.0rc1", ["new"]),
        ("3.0.0", ["new"]),
    ],
)
def test_a_name_is_expected_only_in_the_versions_that_have_it(version, expected):
    table = names("read", "old", before=(2, 12)) + names("read", "new", since=(2, 12))
    assert [entry.name for entry in table if entry.is_expected_in(version)] == expected


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [("5.2.0", False), ("5.18.9", False), ("5.19.0", True), ("5.27.3+cpu", True), ("5.28.0", False), ("6.20", False)],
)
def test_only_a_version_outside_the_tested_ones_is_warned_of(version, is_tested, recwarn):
    with mock.patch.object(Library, "version", version):
        Library("torch", "5.27", tested_from="5.19").check_version()
    assert [f"5.19 to 5.27, not {version}" in str(each.message) for each in recwarn] == [True] * (not is_tested)


@pytest.mark.parametrize("library", [ACCELERATE, DEEPSPEED, TRANSFORMERS], ids=lambda library: library.package)
def test_the_extras_allow_the_versions_that_are_tested(library):
    def versions(file, operator):
        text = (Path(__file__).parents[2] / file).read_text(encoding="utf-8")
        return {
            each.removesuffix(".0") for each in re.findall(rf"(?<![\w-]){library.package}{operator}(\d+\.[\d.]+)", text)
        }

    assert versions("pyproject.toml", ">=") == versions("Makefile", "==") == {library.tested_from}
    assert [f"{each}.".startswith(f"{library.tested}.") for each in versions("constraints.txt", "==")] == [True]
