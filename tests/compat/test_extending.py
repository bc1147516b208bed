"""Methods of another library are wrapped whether that is imported before truestep or after."""

import importlib.util
import sys
from types import SimpleNamespace

import pytest

from truestep._compat.extending import extend


@pytest.mark.parametrize("imported_first", [True, False])
def test_a_class_is_extended_once(imported_first, tmp_path, monkeypatch):
    name = f"library_{imported_first}"
    (tmp_path / f"{name}.py").write_text("class Saver:\n    def save(self, value):\n        return [value]\n")
    monkeypatch.syspath_prepend(tmp_path)
    if imported_first:
        importlib.import_module(name)
    extend(SimpleNamespace(module=name, label="Saver"), save=lambda save, *args: [*save(*args), 2], missing=print)
    assert importlib.util.find_spec(name)
    assert (name in sys.modules) == imported_first
    saver = importlib.import_module(name).Saver()
    assert saver.save(1) == [1, 2]
    assert not hasattr(saver, "missing")
