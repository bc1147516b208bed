"""Which device a rank of the example takes, on machines with any number of GPUs."""

import importlib
import os
from unittest import mock

import finetuning  # noqa: F401 (puts examples/ on the path)
import pytest
import torch
import torch.distributed as dist

_job = importlib.import_module("_job")


def join(rank, ranks, gpus, nccl=True):
    """The device, the backend, and the host that NCCL is told of."""
    launched = {
        "TORCHELASTIC_RUN_ID": "run",
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "LOCAL_WORLD_SIZE": str(ranks),
    }
    start, select = mock.Mock(), mock.Mock()
    with (
        mock.patch.dict(os.environ, launched, clear=True),
        mock.patch.multiple(torch.cuda, is_available=lambda: gpus > 0, device_count=lambda: gpus, set_device=select),
        mock.patch.multiple(
            dist, is_nccl_available=lambda: nccl, init_process_group=start, destroy_process_group=mock.Mock()
        ),
        _job.joined() as device,
    ):
        assert select.call_args_list == ([mock.call(device)] if device.type == "cuda" else [])
        return str(device), *start.call_args.args, os.environ.get("NCCL_HOSTID")


@pytest.mark.parametrize(
    ("gpus", "devices", "hosts"),
    [(4, [0, 1], [None, None]), (1, [0, 0], ["rank-0", "rank-1"]), (2, [0, 1, 0], ["rank-0", "rank-1", "rank-2"])],
)
def test_ranks_that_share_a_gpu_are_hosts_of_their_own(gpus, devices, hosts):
    for rank, (device, host) in enumerate(zip(devices, hosts, strict=True)):
        assert join(rank, len(devices), gpus) == (f"cuda:{device}", "cpu:gloo,cuda:nccl", host)


@pytest.mark.parametrize(("gpus", "nccl"), [(0, True), (2, False)])
def test_without_a_gpu_or_nccl_the_ranks_take_the_cpu(gpus, nccl):
    assert join(1, 2, gpus, nccl) == ("cpu", "gloo", None)
