"""Recording the scripts in scripts/ inside a process that is already running, which saves starting one for each."""

import functools
import importlib
import sys
from pathlib import Path
from unittest import mock

from truestep import check

SCRIPTS = Path(__file__).with_name("scripts")
sys.path.append(str(SCRIPTS))
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def torchrun(ranks):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}"]


def selected(request, cases):
    """Those that this run of pytest is going to test, so that `-k` records no others."""
    names = {item.callspec.id for item in request.session.items if hasattr(item, "callspec")}
    return [case for name, case in cases.items() if name in names]


def folder(home, world, line):
    return home / f"{world} {line}"


def record_all(home, world, lines):
    """A line is a script's options, after its name if that is not plain_train. All have one key, as under `check`."""
    for line in lines:
        words = line.split()
        script = words.pop(0) if words and not words[0].startswith("-") else "plain_train"
        keyed = mock.patch.object(check, "Orders", functools.partial(check.Orders, key="one key"))
        with keyed, check.recording(folder(home, world, line)):
            importlib.import_module(script).main(words)
