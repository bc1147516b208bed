"""Keeping compiled kernels from holding the GIL while they wait to be launched.

A launch blocks while the device's queue is full, as it soon is behind a collective that a failed rank lacks. Inductor's
own launcher holds the GIL meanwhile, so that the watcher could never answer. Triton's lets go of it.
"""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

import torch

from truestep._compat import assign


def use_tritons() -> None:
    """Unless the user has chosen a launcher, by torch's own variable."""
    if torch.accelerator.current_accelerator() is None or "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER" in os.environ:
        return
    config: Any = importlib.import_module("torch._inductor.config")
    was_static, config.use_static_cuda_launcher = config.use_static_cuda_launcher, False
    # That setting holds for this thread alone, and a backward is compiled on autograd's.
    assign(config._config["use_static_cuda_launcher"], default=False)
    codecache = sys.modules.get("torch._inductor.codecache")
    if was_static and codecache is not None and codecache.PyCodeCache.modules:
        # A kernel keeps the launcher that it was compiled with.
        codecache.PyCodeCache.cache_clear()
        torch._dynamo.reset_code_caches()
