"""Renaming another library's private names in a running process, as a new version of it might."""

import contextlib
import importlib
import re
import sys
import types
from unittest import mock

import pytest
import torch.distributed as dist

from truestep import LayoutError, StepError
from truestep._compat import names, torch_names
from truestep._engines.pipeline import split_backward

# The names of torch that only the frameworks' adapters use.
FOR_FRAMEWORKS = (torch_names.LOSS_NODES, torch_names.GRAD_SCALER)
OF_TORCH = [owner for owner in names.OWNERS if owner.library is torch_names.TORCH and owner not in FOR_FRAMEWORKS]


def listed(owners):
    """Each name that the installed versions must have, with its owner."""
    return [(owner, entry) for owner in owners for entry in owner.names if entry.is_expected_in(owner.library.version)]


def forget(entry=None):
    for cached in (names._expected, split_backward._require_names):
        cached.cache_clear()
    if entry is None or entry.presence != "always":
        names._code_of.cache_clear()


def rewritten(code, name):
    def new(each):
        if isinstance(each, types.CodeType):
            return rewritten(each, name)
        return f"{name}_v2" if isinstance(each, str) and each == name else each

    return code.replace(
        co_names=tuple(map(new, code.co_names)), co_consts=tuple(map(new, code.co_consts)), co_name=new(code.co_name)
    )


def functions_in(value, module):
    """The functions that a module has defined, as members of a class or behind a decorator."""
    if isinstance(value, types.FunctionType) and value.__code__.co_filename == getattr(module, "__file__", None):
        yield value
    if value is module or (isinstance(value, type) and value.__module__ == module.__name__):
        for member in list(vars(value).values()):
            yield from functions_in(member, module)
    elif isinstance(value, types.FunctionType | property | staticmethod | classmethod):
        for inner in filter(None, (getattr(value, link, None) for link in ("__wrapped__", "fget", "fset"))):
            yield from functions_in(inner, module)


@contextlib.contextmanager
def renamed_in_functions(package, name):
    """The package runs with the new name, though its files still have the old one."""
    modules = [module for path, module in list(sys.modules.items()) if path.startswith(f"{package}.")]
    before = {function: function.__code__ for module in modules for function in functions_in(module, module)}
    for function, code in before.items():
        function.__code__ = rewritten(code, name)
    try:
        yield
    finally:
        for function, code in before.items():
            function.__code__ = code


def renamed_in_file(module, name):
    loader = sys.modules[module].__spec__.loader
    return mock.patch.object(loader, "get_code", return_value=rewritten(loader.get_code(module), name))


@contextlib.contextmanager
def renamed_on(objects, owner, entry):
    name, module = entry.name, sys.modules.get(owner.module)
    bases = [base for each in objects for base in (each if isinstance(each, type) else type(each)).__mro__]
    holders = {id(each): each for each in [*objects, *bases] if name in getattr(each, "__dict__", ())}
    with contextlib.ExitStack() as stack:
        for holder in holders.values():
            value = vars(holder)[name]
            with contextlib.suppress(TypeError):
                delattr(holder, name)
                stack.callback(setattr, holder, name, value)
                setattr(holder, f"{name}_v2", value)
                stack.callback(delattr, holder, f"{name}_v2")
        for children in (getattr(each, "__dict__", {}).get("_modules", {}) for each in objects):
            if name in children:
                stack.enter_context(mock.patch.dict(children))
                children[f"{name}_v2"] = children.pop(name)
        for function in {each for base in set(bases) if module for each in functions_in(base, module)}:
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = rewritten(function.__code__, name)
        if any(hasattr(each, name) for each in objects):
            # It is built into torch's binary, so the two are made to differ from the table's side.
            table = [each._replace(name=f"{name}_v0") if each is entry else each for each in owner.names]
            stack.enter_context(mock.patch.object(owner, "names", table))
        yield


def refusal(owner, name, *, own):
    library = owner.library
    start = f"{library.package} {library.version}, whose {owner.label} has no {name}"
    text = rf"{re.escape(start)}(_v0)?\. Run: {re.escape(library.remedy)}"
    return pytest.raises(ImportError if own else (LayoutError, StepError), match=text)


class Renamer:
    """Finds which names some use of truestep checks, and on what. Then it renames each, and expects a refusal."""

    def __init__(self, owners):
        for owner in owners:
            importlib.import_module(owner.library.package)
            if any(entry.presence != "always" for entry in owner.names):
                importlib.import_module(owner.module)
        self._left = listed(owners)
        assert self._left

    def __call__(self, use, *, collective=True):
        """In a collective only rank 1 has the new name, and rank 0 must hear of it."""
        own, checked = dist.get_rank() == 1 or not collective, self._checked_by(use)
        for owner, entry in [pair for pair in self._left if pair[0] in checked]:
            print(owner.label, entry.name, flush=True)
            with self._renamed(checked[owner], owner, entry) if own else contextlib.nullcontext():
                forget(entry)
                with refusal(owner, entry.name, own=own):
                    use()
            forget(entry)
            self._left.remove((owner, entry))
        use()

    def assert_none_is_left(self):
        assert not self._left, f"Nothing checks {[f'{owner.label}.{entry.name}' for owner, entry in self._left]}"

    @staticmethod
    def _renamed(objects, owner, entry):
        if entry.presence == "always":
            return renamed_on(objects, owner, entry)
        return renamed_in_file(owner.module, entry.name)

    @staticmethod
    def _checked_by(use):
        found, require = {}, names.Owner.require

        def spy(owner, *objects):
            if objects or all(entry.presence != "always" for entry in owner.names):
                found.setdefault(owner, []).extend(objects)
            require(owner, *objects)

        forget()
        with mock.patch.object(names.Owner, "require", spy):
            use()
        return found
