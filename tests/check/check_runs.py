"""Recording the scripts in scripts/ inside a process that is already running, which saves starting one for each."""

import functools
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from truestep import check

SCRIPTS = Path(__file__).with_name("scripts")
sys.path.append(str(SCRIPTS))
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
PACKAGES = {"stock_accelerate": "accelerate", "stock_trainer": "accelerate", "stock_lightning": "lightning"}
PACKAGES |= {"stock_deepspeed": "deepspeed"}


def torchrun(ranks):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}"]


def selected(request, cases):
    """Those that this run of pytest is going to test, so that `-k` records no others."""
    items = [item for item in request.session.items if item.path == request.path]
    names = {item.callspec.id for item in items if hasattr(item, "callspec")}
    return [case for name, case in cases.items() if name in names]


def each_of(cases, slow):
    return pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n in slow)) for n in cases])


def folder(home, world, line):
    return home / f"{world} {line}"


def record_all(home, world, lines, **options):
    """A line is a script's options, after its name if that is not plain_train. All have one key, as under `check`."""
    for line in lines:
        words = line.split()
        script = words.pop(0) if words and not words[0].startswith("-") else "plain_train"
        keyed = mock.patch.object(check, "Orders", functools.partial(check.Orders, key="one key"))
        with keyed, check.recording(folder(home, world, line), same_weights="--same-weights" in words, **options):
            importlib.import_module(script).main([word for word in words if word != "--same-weights"])


def installed(line):
    return importlib.util.find_spec(PACKAGES.get(line.partition(" ")[0], "torch")) is not None


def as_launched(home, world, lines, **options):
    rank = str(torch.distributed.get_rank())
    os.environ |= {"DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1"}
    if world > 1:
        os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": str(world), "LOCAL_WORLD_SIZE": str(world)}
    for line in lines:
        if groups := sys.modules.get("deepspeed.utils.groups"):
            groups.mpu = None  # A pipeline's grid would outlive its script.
        record_all(home, world, [line], **options)
