"""Every public name with its parameters, and the script that wrote those of the first release to public_names.json.

It ran at commit 381abf3, and is never run again:

    PYTHONPATH=RELEASE/src python public_names.py > public_names.json
"""

import ast
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re

import truestep

# Users are given these, and never make them.
RESULTS = {"Report", "GradStats", "Verdict", "LayoutError", "StepError", "CheckError"}


def public_modules():
    """Without the leading "truestep.", which for the package itself leaves nothing."""
    found = [module.name for module in pkgutil.iter_modules(truestep.__path__)]
    adapters = pkgutil.iter_modules(importlib.import_module("truestep.integrations").__path__)
    found += [f"integrations.{module.name}" for module in adapters]
    return ["", *(name for name in found if not re.search(r"\b_|^integrations$", name))]


def public_names(module_name):
    """By dotted name, the parameters as they are written in Python, or None for what is not called."""
    module = importlib.import_module(f"truestep.{module_name}".rstrip("."))
    names = {}
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            continue
        names[name] = None if name in RESULTS or not callable(value) else _parameters(value)
        if inspect.isclass(value):
            names |= {f"{name}.{member}": parameters for member, parameters in _members(value, module).items()}
    return {f"{module_name}.{name}".lstrip("."): parameters for name, parameters in names.items()}


def _parameters(function):
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", str(inspect.Signature(parameters))).replace("'", '"')


def _members(kind, module):
    """Less those of a public base, and the methods that only override a framework's."""
    others = [base for base in kind.__mro__[1:] if base.__name__ in module.__all__]
    own = [base for base in kind.__mro__ if base.__module__.startswith("truestep")]
    own = [base for base in own if not any(issubclass(other, base) for other in others)]
    hosts = [base for base in kind.__mro__ if not base.__module__.startswith("truestep")]
    hosts += [module.transformers.Trainer] if kind.__name__ == "TrainerMixin" else []
    members = {}
    if dataclasses.is_dataclass(kind):
        members |= {field.name: None for field in dataclasses.fields(kind)}
    for base in own:
        members |= dict.fromkeys(_assigned(base))
        members |= {name: _parameters(each) if inspect.isfunction(each) else None for name, each in vars(base).items()}
    inherited = {name for host in hosts for name in dir(host)}
    return {
        name: each for name, each in members.items() if name == "__call__" or (name[0] != "_" and name not in inherited)
    }


def _assigned(kind):
    nodes = ast.walk(ast.parse(inspect.getsource(kind)))
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return [node.attr for node in stored if getattr(node.value, "id", None) == "self"]


if __name__ == "__main__":
    print(json.dumps({module: public_names(module) for module in public_modules()}, indent=1))
