"""Compiling with Numba through a disk cache that may be read-only, shared or damaged."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.registry import cpu_target

if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
    raise ImportError("NUMBA_DISABLE_JIT is set")


def kernel(signature: str, *, nogil: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that compiles a function at once, or loads it from the cache."""

    def compile_(function: Callable[..., Any]) -> Callable[..., Any]:
        # Numba names its files after the function and watches only that function's source file. With the digest in
        # the name, a change to an intrinsic is noticed, and ranks that race to write a file write the same code.
        function.__qualname__ += f"_{_digest()}"
        jit = functools.partial(numba.njit, signature, nogil=nogil, error_model="numpy")
        try:
            return jit(cache=True)(function)
        except Exception:
            # No directory is writable, the disk is full or a file is damaged. Any other fault is raised again.
            return jit(cache=False)(function)

    return compile_


def converts_float16() -> bool:
    """Tell whether the CPU converts float16 itself. If not, LLVM calls a helper that Numba may not link."""
    triple, _, features = _target()
    return triple.startswith(("aarch64", "arm64")) or {"+f16c", "+avx"} <= set(features.split(","))


def _target() -> tuple[str, str, str]:
    triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, cpu, features


@functools.cache
def _digest() -> str:
    digest = hashlib.sha256(repr((numba.__version__, _target())).encode())
    here = Path(__file__).parent
    for source in [here.parent / "_common.py", *sorted(here.glob("*.py"))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
