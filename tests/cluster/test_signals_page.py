"""The page's script saves a checkpoint when torchrun passes a signal on, and its loop for uneven data runs."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from harness.device import LOOPBACK
from harness.ranks import run
from truestep import Step

PAGE = (Path(__file__).parents[2] / "docs" / "signals.md").read_text(encoding="utf-8")
SCRIPT, UNEVEN = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def uneven():
    exec(SCRIPT.partition("signal.signal(")[0].replace("dist.init_process_group", "str") + UNEVEN, names := {})
    return names["step"].state_dict()["counters"]["steps"]


def test_data_that_ends_early():
    assert run(2, uneven, backend="gloo") == [3, 3]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_torchrun_is_signalled(tmp_path, number):
    # A test run in the background ignores Ctrl-C, and so would its children.
    start = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    (tmp_path / "train.py").write_text(start + SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    options = {"cwd": tmp_path, "env": env, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--nproc-per-node=2", "train.py"], **options) as agent:
        try:
            assert all(agent.stdout.readline() for _ in range(40))
        finally:
            agent.send_signal(number)
            agent.communicate(timeout=100)  # It kills ranks that have not ended after 30 s.

    model = torch.nn.Linear(3, 1)
    step = Step(model, torch.optim.SGD(model.parameters(), lr=0.01))
    dcp.load({"step": step}, checkpoint_id=tmp_path / "interrupted")
    assert step.state_dict()["counters"]["steps"] >= 20
