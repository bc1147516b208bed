"""`patch`, `wrap` and `assign`, and the versions that a name is expected in."""

from unittest import mock

import pytest
import torch

from truestep._compat import assign, patch, wrap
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
