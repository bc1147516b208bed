"""The Triton kernels: interpreted, compiled, and on a GPU where there is one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kernel_cases import assert_same, forms, random

from truestep._kernels import _cpu, _gpu, _plain, norms, scale_, squares, squares_and_zeros
from truestep._kernels._common import Fold

triton = pytest.importorskip("triton")

from truestep._kernels._gpu import _driver, _triton  # noqa: E402

CPU = torch.device("cpu")
GPU = torch.device("cuda:0")
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ARGUMENTS = {"table": "*i64", "rows": "i32", "factor_stride": "i32"}


@pytest.mark.slow
def test_results_in_the_interpreter():
    # Triton decides when it is imported whether to interpret, so this takes a process of its own.
    tests = Path(__file__).with_name("test_kernel_results.py")
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", str(tests)]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def ptx(kernel, capability, **constants):
    signature = {name: "constexpr" if name in constants else ARGUMENTS.get(name, "*fp64") for name in kernel.arg_names}
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    compiled = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), target)
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", _driver.DTYPES.values(), ids=str)
def test_compiles_to_16_byte_accesses_without_atomics_or_flushed_subnormals(capability, dtype):
    sums = [ptx(_triton.fold_blocks, capability, dtype=dtype, fold=int(fold)) for fold in Fold]
    scaling = ptx(_triton.scale_blocks, capability, dtype=dtype)
    assert re.search(r"st\.global\.(v4\.b32|v2\.b64)", scaling)
    for code in [*sums, scaling]:
        assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", code)
        assert not re.search(r"\batom\.|\bred\.|\.ftz", code)


@pytest.mark.parametrize("capability", [80, 90])
def test_the_second_pass_compiles_without_atomics(capability):
    for fold in Fold:
        assert not re.search(r"\batom\.|\bred\.", ptx(_triton.fold_partials, capability, fold=int(fold)))


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """Send CPU tensors down the GPU path, where the test supplies the driver's functions."""
    monkeypatch.setattr(_cpu, "load", lambda: None)
    monkeypatch.setattr(_gpu, "_DEVICE_TYPE", "cpu")
    _gpu.load.cache_clear()
    yield
    _gpu.load.cache_clear()


def plain_fold(tensors, fold):
    return torch.cat([_plain.fold([tensor], fold) for tensor in tensors], dim=1)


def raising(error):
    def driver(*arguments):
        raise error

    return driver


@pytest.mark.usefixtures("cpu_as_gpu")
def test_dense_tensors_go_to_the_driver_in_one_call_for_each_dtype(monkeypatch):
    calls = []
    monkeypatch.setattr(_driver, "fold", lambda tensors, fold: calls.append(tensors) or plain_fold(tensors, fold))
    cases = forms(torch.float32, CPU)
    names = {id(tensor): name for name, tensor in cases.items()}
    tensors = [*cases.values(), *(random(5, dtype=torch.bfloat16) for _ in range(20))]
    squares(tensors, CPU)
    calls.clear()
    squares(tensors, CPU)
    float32, bfloat16 = calls
    assert len(bfloat16) == 20
    assert {names[id(tensor)] for tensor in float32} == {
        *("vector", "scalar", "no zeros", "transposed", "channels last", "offset"),
        *("negative view", "conjugate view", "parameter"),
    }


@pytest.mark.usefixtures("cpu_as_gpu")
@pytest.mark.parametrize("fold", [lambda *given: plain_fold(*given) * (1 + 1e-9), raising(RuntimeError("no ptxas"))])
def test_sums_that_fail_their_check_warn_once_and_fall_back(monkeypatch, fold):
    monkeypatch.setattr(_driver, "fold", fold)
    with pytest.warns(RuntimeWarning, match="sums of torch.float32 failed its check") as caught:
        results = [squares([torch.ones(5)], CPU).item() for _ in range(2)]
    assert (results, len(caught)) == ([5, 5], 1)


@pytest.mark.usefixtures("cpu_as_gpu")
def test_scaling_that_fails_its_check_warns_and_falls_back(monkeypatch):
    monkeypatch.setattr(_driver, "scale_", lambda tensors, factors: None)
    tensor = torch.ones(1)
    with pytest.warns(RuntimeWarning, match="scaling of torch.float32 failed its check"):
        scale_([tensor], 0.5)
    assert tensor.item() == 0.5


@pytest.mark.usefixtures("cpu_as_gpu")
def test_running_out_of_memory_is_not_held_against_the_kernel(monkeypatch):
    monkeypatch.setattr(_driver, "fold", raising(torch.OutOfMemoryError()))
    with pytest.raises(torch.OutOfMemoryError):
        squares([torch.ones(5)], CPU)
    monkeypatch.setattr(_driver, "fold", plain_fold)
    assert _gpu.load(CPU, torch.float32, Fold.SQUARES) is _driver


@NEEDS_GPU
def test_no_host_sync():
    tensors = [torch.ones(5000, device=GPU), torch.ones(50, device=GPU).bfloat16(), torch.ones(100, device=GPU)[::2]]

    def halve():
        scale_(tensors, squares(tensors, GPU).sum() * 0 + 0.5)
        scale_(tensors, squares_and_zeros(tensors, GPU)[1] + 1)
        return norms(tensors, torch.inf, GPU)

    halve()
    torch.cuda.set_sync_debug_mode("error")
    try:
        largest = halve()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert largest.tolist() == [0.25] * 3


@NEEDS_GPU
def test_repeats_bit_for_bit():
    tensor = random(3_000_001, device=GPU)
    assert len({squares([tensor], GPU).item() for _ in range(10)}) == 1


@NEEDS_GPU
def test_tensors_on_the_host_and_the_gpu_together():
    tensors = [torch.ones(3), torch.ones(4, device=GPU), torch.ones(5)]
    scale_(tensors, torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64, device=GPU))
    for device in (CPU, GPU):
        assert_same(squares(tensors, device), torch.tensor([3.0, 16.0, 45.0], dtype=torch.float64))


@NEEDS_GPU
def test_more_elements_than_32_bits_count():
    count = 2**31 + 5
    if torch.cuda.mem_get_info(GPU)[0] < 3 * count:
        pytest.skip("needs 6 GiB of free GPU memory")
    tensor = torch.ones(count, dtype=torch.bfloat16, device=GPU)
    scale_([tensor], 2.0)
    assert squares([tensor], GPU).item() == 4 * count
