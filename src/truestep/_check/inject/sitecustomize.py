"""Every Python process of a recorded command runs this first. It does next to nothing until an optimizer is built.

So launchers and data-loader workers import nothing for its sake. It may run under any interpreter that the command
starts, with or without torch and truestep, which is why it keeps to old syntax.
"""

import importlib
import importlib.util
import os
import sys
import types  # noqa: F401 (for a type comment)

_HERE = os.path.dirname(os.path.abspath(__file__))
_ALIAS = "_truestep_recorder"


def _start():
    # type: () -> None
    import json

    # Under another name and without the packages above it, so that the script's truestep, if any, is left alone.
    spec = importlib.util.spec_from_file_location(
        _ALIAS, os.path.join(os.path.dirname(_HERE), "recorder", "__init__.py")
    )
    assert spec is not None
    assert spec.loader is not None
    recorder = sys.modules[_ALIAS] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(recorder)
    recorder.serve(**json.loads(_ORDERS))


def _start_on_first_call(owner, name):
    # type: (type, str) -> None
    import functools

    original = getattr(owner, name)

    @functools.wraps(original)
    def first(*args, **kwargs):
        # type: (object, object) -> object
        if _ALIAS not in sys.modules:
            _start()
        return original(*args, **kwargs)

    setattr(owner, name, first)


class _Finder:
    """Waits for torch to import the optimizers' base class."""

    def find_spec(self, name, path=None, target=None):
        # type: (str, object, object) -> object
        if name != "torch.optim.optimizer":
            return None
        sys.meta_path[:] = [finder for finder in sys.meta_path if id(finder) != id(self)]
        spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def exec_module(module):
            # type: (types.ModuleType) -> None
            load(module)
            if module.__name__ == name:
                _start_on_first_call(module.Optimizer, "__init__")
                _start_on_first_call(module.Optimizer, "__setstate__")  # One that was sent to a spawned process.

        vars(spec.loader)["exec_module"] = exec_module
        return spec


def _run_the_users_own():
    # type: () -> None
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    own = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize") is not None:
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", own)


_ORDERS = os.environ.get("TRUESTEP_RECORD", "")
if __name__ == "sitecustomize":
    if _ORDERS:
        sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
    _run_the_users_own()
