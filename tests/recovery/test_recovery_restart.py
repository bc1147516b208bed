"""Two of torchrun's agents restart a job on a store that outlives it, and count the restarts differently."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from harness.device import LOOPBACK

SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
from pathlib import Path
from truestep import Layout, Step, Sum

rank, died = int(os.environ["RANK"]), Path(sys.argv[1], "died")
restarted = died.exists()
dist.init_process_group("gloo")
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
step = Step(model, torch.optim.SGD(model.parameters(), lr=1), layout=Layout(model, data=dist.group.WORLD))


def loss_fn(rows):
    if rank == 1 and len(rows) > 2:
        raise torch.OutOfMemoryError()
    return Sum(model(rows).sum())


report = step(loss_fn, torch.ones(4, 1))
store = dist.distributed_c10d._get_default_store()
if not restarted:
    # gloo itself may take an old address for its peer's. Only truestep's keys are to stay.
    dist.barrier()
    if rank == 1:
        for key in store.list_keys():
            if not key.startswith("truestep"):
                store.delete_key(key)
        died.touch()
        os._exit(1)
    time.sleep(600)  # Its agent ends it as the other node joins again, which is not counted as a restart.
runs = len({key.split("/")[2] for key in store.list_keys() if "/host/" in key})
print("result", os.environ["TORCHELASTIC_RESTART_COUNT"], runs, report.retries, model.weight.item())
dist.barrier()
"""


@pytest.mark.slow
def test_a_job_that_one_node_restarts_takes_its_step(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d"]
    command += [f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1", "--rdzv-id=restart"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    options["env"] = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    agents = [
        subprocess.Popen([*command, f"--rdzv-conf=is_host={host}", tmp_path / "train.py", tmp_path], **options)
        for host in (1, 0)
    ]
    try:
        outputs = [agent.communicate(timeout=300)[0] for agent in agents]
    finally:
        for agent in agents:
            agent.send_signal(signal.SIGTERM)  # An agent ends its workers only if it is asked to end.
            agent.wait(60)
    assert [agent.returncode for agent in agents] == [0, 0], outputs
    results = sorted(line for output in outputs for line in output.splitlines() if line.startswith("result"))
    assert results == ["result 0 2 1 -8.0", "result 1 2 1 -8.0"], outputs
