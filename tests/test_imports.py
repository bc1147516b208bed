"""Imports point down the layers of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src" / "truestep"
# Each may import only those after it.
LAYERS = [
    *("__main__", "integrations", "_check", "__init__"),
    *(
        f"_step.{name}"
        for name in (
            "step",
            "update",
            "own_loop",
            "two_passes",
            "whole_values",
            "objective_params",
            "cut_check",
            "sequence_check",
            "trial",
            "evidence",
            "probe",
            "rehearsal",
        )
    ),
    *(
        f"_step.{name}"
        for name in (
            "run",
            "remedies",
            "spilling",
            "sequence_cut",
            "cut",
            "microbatches",
            "passes",
            "totals",
            "transport",
        )
    ),
    *(
        f"_step.{name}"
        for name in (
            "results",
            "agreement",
            "state",
            "saved_masters",
            "plan",
            "switches",
            "observed",
            "options",
            "__init__",
        )
    ),
    *("_step.objective", "_step.verdicts", "_step.clock", "_step.context"),
    *("_optimizers", "_frameworks"),
    *("policies", "_report", "_norm", "_precision", "_layout", "_recovery", "_batch", "_engines"),
    *("_torch", "_comm", "_compat", "_kernels", "_errors", "_reducers"),
]
RULED_OUT = {
    "integrations": {"_engines"},
    "_recovery": {"_engines"},
    "_batch": {"_engines", "_comm"},
    "_kernels": set(LAYERS),
}


def module_of(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts)


def layer_of(module):
    layer = ".".join(module.split(".")[: 2 if module.startswith("_step.") else 1])
    return "_check" if layer == "check" else layer


def imported_by(path):
    """The modules of truestep that a file imports, anywhere in it."""
    package = ["truestep", *module_of(path).split(".")[:-1]]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            names = [[*start, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names]
        else:
            continue
        for parts in (name[1:] for name in names if name[0] == "truestep"):
            while parts and not any(file.exists() for file in files_of(parts)):
                parts.pop()
            yield module_of(next(file for file in files_of(parts) if file.exists()))


def files_of(parts):
    return SOURCE.joinpath(*parts, "__init__.py"), SOURCE.joinpath(*parts).with_suffix(".py")


def is_allowed(importer, imported):
    upper, lower = layer_of(importer), layer_of(imported)
    if importer.startswith("_check.recorder."):  # It runs where truestep is not installed.
        return imported.startswith("_check.recorder.")
    if upper == lower:
        return True
    if lower == "_engines" and imported not in ("_engines.__init__", "_engines.base"):
        return False
    return LAYERS.index(upper) < LAYERS.index(lower) and lower not in RULED_OUT.get(upper, ())


def test_imports_point_down():
    imports = {(module_of(path), imported) for path in SOURCE.rglob("*.py") for imported in imported_by(path)}
    assert ("_step.step", "_step.run") in imports
    assert sorted(pair for pair in imports if not is_allowed(*pair)) == []


@pytest.mark.parametrize(
    ("importer", "imported"),
    [
        ("_norm.clip", "_step.step"),
        ("_step.plan", "_step.run"),
        ("_layout.explain", "_engines.deepspeed.__init__"),
        ("_batch.tree", "_comm.c10d"),
        ("_kernels._plain", "_errors"),
        ("_check.recorder.__init__", "_check.cli"),
    ],
)
def test_an_import_that_points_up_is_found(importer, imported):
    assert not is_allowed(importer, imported)
