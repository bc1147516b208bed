"""Where the tests compute, and how their ranks talk: TEST_DEVICE is cpu or cuda, and TEST_BACKEND gloo or nccl."""

import os

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

DEVICE = torch.device(os.getenv("TEST_DEVICE") or "cpu")
ON_GPU = DEVICE.type == "cuda"
BACKEND = os.getenv("TEST_BACKEND") or ("nccl" if ON_GPU else "gloo")
LOOPBACK = "lo0" if os.uname().sysname == "Darwin" else "lo"

if ON_GPU:
    # TF32 keeps 10 bits, too few for the tolerances. Unlike torch's flags, this holds when Trainer turns it on.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"


def on_cpu(value):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, value)


def on_device(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), value)


def join(store, rank, world, backend):
    """Take a device, and open the default process group."""
    if ON_GPU:
        if world > torch.cuda.device_count():
            # NCCL refuses two ranks with one GPU and one host id. As hosts of their own, they talk through sockets.
            os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0"}
        torch.cuda.set_device(rank % torch.cuda.device_count())
        # Beside a plain "gloo", DeviceMesh opens an NCCL group of its own.
        backend = "cpu:gloo,cuda:gloo" if backend == "gloo" else backend
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)


def launcher_variables():
    """What torchrun would tell this rank. The frameworks take LOCAL_RANK for a GPU, so each sharer is its own node."""
    rank, world = dist.get_rank(), dist.get_world_size()
    per_node = min(world, torch.cuda.device_count()) if ON_GPU else world
    numbers = {"RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": per_node}
    numbers |= {"LOCAL_RANK": rank % per_node, "GROUP_RANK": rank // per_node}
    return {name: str(number) for name, number in numbers.items()}
