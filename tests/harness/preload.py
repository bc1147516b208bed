"""Imported once by the process that all ranks are forked from, so that a rank starts in milliseconds.

It must not initialise CUDA, which a forked process then cannot use.
"""

# ruff: noqa: E402

import atexit
import contextlib
import gc
import os

gc.disable()  # All that the imports make stays alive, so collecting meanwhile only takes time.
os.environ |= {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}

from harness.device import LOOPBACK, ON_GPU

os.environ |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "NCCL_IB_DISABLE": "1"}
if not ON_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch and the frameworks would take one unasked.
    # Under Linux's usual policy gloo's thread wakes, displaces the thread that holds its lock, and spins.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import hypothesis.strategies  # noqa: F401
import torch
import torch._dynamo
import torch.distributed.checkpoint.state_dict
import torch.distributed.optim
import torch.distributed.pipelining
import torch.distributed.tensor.parallel

import harness.layouts
import harness.ranks  # noqa: F401
import truestep

torch.set_num_threads(1)
for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
    weight = torch.zeros(2, dtype=dtype, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    truestep.clip_grad_norm_(weight, 1.0)  # Loads the kernels.
gc.freeze()
gc.set_threshold(20_000)
gc.enable()
atexit.register(os._exit, 0)  # Taking all this apart takes a second, and makes Triton print warnings.
