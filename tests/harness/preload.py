"""Imported once by the process that all ranks are forked from, so that a rank starts in milliseconds."""

import gc
import os

os.environ |= {"GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo", "OMP_NUM_THREADS": "1"}

import pytest  # noqa: F401
import torch
import torch._dynamo
import torch.distributed.checkpoint.state_dict
import torch.distributed.pipelining
import torch.distributed.tensor.parallel

import truestep

torch.set_num_threads(1)
for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
    weight = torch.zeros(2, dtype=dtype, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    truestep.clip_grad_norm_(weight, 1.0)  # Loads the kernels.
gc.freeze()
