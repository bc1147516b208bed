"""The package as a user gets it: from a wheel or a git URL, away from the checkout."""

import email
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import truestep

ROOT = Path(__file__).parents[2]

# torch's own modules are imported first, as some of them add to torch's classes.
IMPORT = """
import inspect, logging, os, signal, sys, threading
import torch, torch.distributed.fsdp, torch.distributed.tensor
from torch.nn.modules import module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

modules = [value for name, value in sys.modules.items() if name.split(".")[0] == "torch"]
classes = {value for owner in modules for value in vars(owner).values() if issubclass(type(value), type)}

def callables():
    return {
        (id(owner), name): value
        for owner in [*modules, *classes]
        for name, value in vars(owner).items()
        if callable(value) or type(value) in (property, classmethod, staticmethod)
    }

def process():
    hooks = [value for name, value in vars(module).items() if name.startswith("_global") and name.endswith("hooks")]
    return {
        "threads": threading.enumerate(),
        "native threads": sys.platform == "linux" and sorted(os.listdir("/proc/self/task")),
        "environment": dict(os.environ),
        "handlers": [sys.excepthook, *map(signal.getsignal, signal.valid_signals()), *logging.root.handlers],
        "hooks": list(map(len, [*hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks])),
        "kernels": torch._C._dispatch_dump("c10d::allreduce_"),
        "started": (torch.cuda.is_initialized(), torch.distributed.is_initialized()),
        "optional": {"numba", "llvmlite", "triton", "transformers", "deepspeed", "lightning"} & sys.modules.keys(),
    }

functions, before = callables(), process()
import truestep
after, now = process(), callables()
assert after == before, {name: (before[name], after[name]) for name in before if before[name] != after[name]}
# These keep the moments that a load would round, for a Step that is built later. torch has no global hook for that.
loading = {(id(torch.optim.Optimizer), name) for name in ("state_dict", "load_state_dict")}
assert (patched := {key for key, value in functions.items() if now.get(key) is not value}) == loading, patched
assert "numba" not in sys.modules
"""


def call(*command, cwd, path=None):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    environment |= {"PYTHONPATH": str(path)} if path else {}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, folder):
    """Into a folder of its own, beside the torch that is here already."""
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    call(sys.executable, "-m", "pip", "install", *options, "--target", "site", requirement, cwd=folder)
    return folder / "site"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree, so that changes count before they are committed."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for path in [ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("LICENSE*")]:
        shutil.copy(path, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=source)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("from_wheel"))


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy the working tree"]):
        call("git", *settings, *arguments, cwd=source)
    return install(f"git+{source.as_uri()}", tmp_path_factory.mktemp("from_git"))


def test_the_wheel_is_pure_typed_python_that_needs_only_torch_and_psutil(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        (metadata,) = (archive.read(name) for name in archive.namelist() if name.endswith("/METADATA"))
    modules = {path.relative_to(ROOT / "src").as_posix() for path in (ROOT / "src").rglob("*.py")}
    assert names == modules | {"truestep/py.typed"}
    fields = email.message_from_bytes(metadata)
    assert [each for each in fields.get_all("Requires-Dist") if "extra ==" not in each] == [
        "psutil>=5.9",
        "torch>=2.11",
    ]
    assert fields["Version"] == truestep.__version__


def test_importing_starts_nothing_and_patches_only_an_optimizers_loading(from_wheel, tmp_path):
    code = IMPORT + "print(truestep.__file__)"
    assert call(sys.executable, "-c", code, cwd=tmp_path, path=from_wheel).startswith(str(from_wheel))


@pytest.mark.parametrize("installed", ["from_wheel", pytest.param("from_git", marks=pytest.mark.slow)])
def test_the_first_example_of_the_readme_runs_with_torch_alone(installed, request, tmp_path):
    site = request.getfixturevalue(installed)
    block = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL | re.MULTILINE)
    assert block, "The README has no Python example."
    (tmp_path / "first.py").write_text(block[1], "utf-8")
    code = "import runpy, sys; sys.modules.update(numba=None, transformers=None); "
    code += "runpy.run_path('first.py', run_name='__main__'); print(sys.modules['truestep'].__file__)"
    assert call(sys.executable, "-c", code, cwd=tmp_path, path=site).splitlines()[-1].startswith(str(site))
