"""The CPU kernel: which tensors it takes, its threads, and its cache."""

import importlib.util
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from kernel_cases import FLOATS, forms, random

from truestep import _kernels
from truestep._kernels import Pinned, _cpu, any_wide, scale_, squares, surely_apart
from truestep._kernels._cpu import _compile, _driver, _table

CPU = torch.device("cpu")


@pytest.fixture
def set_threads(monkeypatch):
    """Return a way to set the kernel's thread count. Starting torch's own threads would hang later forks."""
    monkeypatch.setattr(_driver, "_ELEMENTS_PER_THREAD", 1000)
    return lambda count: monkeypatch.setattr(torch, "get_num_threads", lambda: count)


@pytest.fixture(scope="module")
def large():
    return [random(size, dtype=dtype) for size, dtype in zip([70_001, 1_200_003, 600_000, 17], FLOATS, strict=True)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("low_address", [_table._LOW_ADDRESS, 2**62])
def test_takes_exactly_the_dense_tensors_with_memory(monkeypatch, dtype, low_address):
    monkeypatch.setattr(_table, "_LOW_ADDRESS", low_address)
    cases = forms(dtype, CPU) | {"meta": torch.empty(3, device="meta"), "integers": torch.ones(3, dtype=torch.int32)}
    _, others = _table.describe(list(cases.values()))
    assert {name for index, name in enumerate(cases) if index not in others} == {
        *("vector", "empty", "scalar", "no zeros", "transposed", "channels last", "offset", "unaligned"),
        *("negative view", "conjugate view", "parameter"),
    }


def test_leaks_no_references():
    tensors = list(forms(torch.float32, CPU).values())
    watched = [*tensors, torch.nn.Parameter]
    squares(tensors, CPU)
    before = [sys.getrefcount(item) for item in watched]
    _table.describe(tensors)
    assert [sys.getrefcount(item) for item in watched] == before


def test_the_thread_count_changes_no_bit(set_threads, large):
    results = []
    for count in (1, 2, 5):
        set_threads(count)
        tensors = [tensor.clone() for tensor in large]
        scale_(tensors, 0.3)
        results.append(squares(tensors, CPU).tolist())
    assert results[0] == results[1] == results[2]


def test_alignment_changes_no_bit():
    tensor = random(70_001)
    shifted = [torch.empty(len(tensor) + shift)[shift:].copy_(tensor) for shift in range(5)]
    assert len(set(squares(shifted, CPU).tolist())) == 1


@pytest.mark.parametrize(("allowed", "elements", "used"), [(1, 10_000, 1), (3, 10_000, 3), (8, 2_000, 2)])
def test_follows_torchs_thread_count(set_threads, allowed, elements, used):
    set_threads(allowed)
    everyone, seen = threading.Barrier(used, timeout=20), []

    def loop(cursor, table):
        seen.append(threading.get_ident())
        everyone.wait()

    tensors = [torch.ones(elements)]
    _driver._run(loop, tensors, _table.describe(tensors)[0])
    assert len(seen) == len(set(seen)) == used


def test_callers_on_several_threads(set_threads, large):
    set_threads(3)
    expected = squares(large, CPU).tolist()
    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(lambda _: squares(large, CPU).tolist(), range(12))) == [expected] * 12


def test_works_alone_when_no_thread_can_start(set_threads, monkeypatch, large):
    set_threads(3)
    expected = squares(large, CPU).tolist()
    closed = ThreadPoolExecutor()
    closed.shutdown()
    monkeypatch.setattr(_driver, "_pool", lambda process: closed)
    assert squares(large, CPU).tolist() == expected


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_helpers_of_its_own(set_threads, large):
    set_threads(3)
    expected = squares(large, CPU).tolist()

    def in_child():
        everyone = threading.Barrier(3, timeout=20)
        _driver._run(lambda *_: everyone.wait(), large, _table.describe(large)[0])
        assert squares(large, CPU).tolist() == expected

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_a_hundred_thousand_tensors():
    numbers = torch.arange(100_000.0)
    tensors = numbers.clone().unbind()
    scale_(tensors, 2.0)
    assert squares(tensors, CPU).tolist() == [4 * number**2 for number in numbers.tolist()]


def test_extra_memory_is_under_one_percent():
    tensors = [torch.ones(16, 512, dtype=torch.bfloat16) for _ in range(200)]
    squares(tensors, CPU)
    tracemalloc.start()
    try:
        squares(tensors, CPU)
        scale_(tensors, 0.5)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < sum(tensor.nbytes for tensor in tensors) / 100


@pytest.mark.filterwarnings("error")
def test_without_numba_there_is_no_kernel_and_no_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    assert _cpu.load.__wrapped__() is None


def test_a_broken_numba_warns(monkeypatch):
    monkeypatch.setitem(sys.modules, _driver.__name__, None)
    with pytest.warns(RuntimeWarning, match="could not be loaded"):
        assert _cpu.load.__wrapped__() is None


def compile_increment(folder):
    spec = importlib.util.spec_from_file_location("increment", folder / "increment.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return _compile.kernel("int64(int64)", nogil=False)(module.increment)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(_compile.numba.config, "CACHE_DIR", "")
    (tmp_path / "increment.py").write_text("def increment(number):\n    return number + 1\n")
    return tmp_path


def test_compiles_when_the_cache_is_damaged(source):
    compile_increment(source)
    (index,) = source.rglob("*.nbi")
    index.write_bytes(b"damaged")
    assert compile_increment(source)(1) == 2


def test_compiles_when_no_directory_is_writable(source, monkeypatch):
    # A file in a directory's place stops root too, which permissions would not.
    (source / "__pycache__").touch()
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(source / "__pycache__"))
    assert compile_increment(source)(1) == 2
    assert not list(source.rglob("*.nbi"))


RANKS = """
import json, multiprocessing, sys, threading, torch
from truestep import _kernels
assert "numba" not in sys.modules and threading.active_count() == 1
import numba

def rank(_):
    tensors = torch.load("tensors.pt")
    _kernels.scale_(tensors, 0.3)
    squares = _kernels.squares(tensors, torch.device("cpu")).tolist()
    from truestep._kernels._cpu import _loops, _table
    kernels = [_table._fill, _table._number_blocks, _loops.fold_blocks, _loops.fold_partials, _loops.scale_blocks]
    return {"squares": squares, "compiled": sum(len(kernel.stats.cache_misses) for kernel in kernels)}

with multiprocessing.get_context("fork").Pool(2) as pool:
    racing = pool.map(rank, range(2))
print(json.dumps([*racing, rank(0)]))
"""


@pytest.mark.slow
def test_ranks_share_one_cache_for_a_read_only_install_on_a_baseline_cpu(tmp_path):
    package = tmp_path / "truestep"
    shutil.copytree(Path(_kernels.__file__).parent, package / "_kernels", ignore=shutil.ignore_patterns("__pycache__"))
    (package / "__init__.py").touch()
    (package / "_kernels" / "_cpu" / "__pycache__").touch()
    # float16 is small, since a baseline CPU leaves it to the plain path, which adds in another order.
    tensors = [random(70_001), random(40_003, dtype=torch.bfloat16), random(40, dtype=torch.float16)]
    torch.save(tensors, tmp_path / "tensors.pt")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", RANKS]
    *racing, later = json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment, timeout=120))
    scale_(tensors, 0.3)
    assert [report["squares"] for report in [*racing, later]] == [squares(tensors, CPU).tolist()] * 3
    assert sum(report["compiled"] for report in racing) > 0
    assert later["compiled"] == 0


def test_tells_overlap_from_neighbours():
    flat = torch.ones(12)
    assert surely_apart([flat[6:], flat[:6], flat[3:3], torch.ones(0), torch.ones(2).bfloat16()])
    assert not surely_apart([flat[5:], flat[:6]])
    assert not surely_apart([flat, torch.ones(3), flat[4:5].view(torch.bfloat16)])
    assert not surely_apart([flat[::2], flat[1::2]])  # They are apart, but the table cannot tell.


def test_finds_float64_in_and_outside_the_table():
    narrow = [torch.ones(2), torch.ones(4)[::2], torch.ones(2, dtype=torch.complex64)]
    assert not any_wide(narrow)
    for wide in (torch.ones(2).double(), torch.ones(4).double()[::2], torch.ones(2, dtype=torch.complex128)):
        assert any_wide([*narrow, wide])


def test_pinned_tensors_are_described_once(monkeypatch):
    calls = []
    monkeypatch.setattr(_driver, "describe", lambda tensors: calls.append(tensors) or _table.describe(tensors))
    tensors = Pinned([torch.ones(3), torch.ones(4)[::2]])
    scale_(tensors, 2.0)
    assert (squares(tensors, CPU).tolist(), len(calls)) == ([12, 8], 1)
