"""Running a function on real processes that talk on loopback. A hang is a failure that shows each rank's stack."""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["harness.preload"])
# The fork server is a fresh interpreter, which must find this package.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))


def run(world, fn, *args, timeout=120, backend="gloo", killed=(), **kwargs):
    """Call `fn(*args, **kwargs)` on `world` ranks and return their results. Ranks in `killed` may end without one."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"{rank}.log") for rank in range(world)]
        ranks = [
            _context.Process(target=_main, args=(rank, world, port, backend, logs[rank], fn, args, kwargs))
            for rank in range(world)
        ]
        try:
            for process in ranks:
                process.start()
            problem = _wait(ranks, timeout, killed)
        finally:
            for process in filter(lambda process: process.is_alive(), ranks):
                process.kill()
                process.join()
            del store
        output = "".join(f"\n--- rank {rank} ---\n{log.read_text()}" for rank, log in enumerate(logs) if log.exists())
        if problem:
            raise AssertionError(problem + output)
        print(output)
        results = [log.with_suffix(".result") for log in logs]
        return [pickle.loads(result.read_bytes()) if result.exists() else None for result in results]


def _wait(ranks, timeout, killed):
    deadline, problem = time.monotonic() + timeout, None
    while alive := [process for process in ranks if process.is_alive()]:
        if not multiprocessing.connection.wait([p.sentinel for p in alive], max(deadline - time.monotonic(), 0)):
            for process in alive:
                os.kill(process.pid, signal.SIGUSR1)
            time.sleep(0.5)
            return problem or f"Hung: still running after {timeout} s."
        if not problem and (problem := _failure(ranks, killed)):
            deadline = min(deadline, time.monotonic() + 2)
    return problem or _failure(ranks, killed)


def _failure(ranks, killed):
    failed = [(rank, p.exitcode) for rank, p in enumerate(ranks) if p.exitcode and rank not in killed]
    return failed and f"Rank {failed[0][0]} ended with status {failed[0][1]}."


def _main(rank, world, port, backend, log, fn, args, kwargs):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)  # After a fork torch rebuilds its thread pool, and aborts if two threads race to do so.
    status = 1
    try:
        if "nccl" in backend:
            torch.cuda.set_device(rank % torch.cuda.device_count())
        store = dist.TCPStore("127.0.0.1", port)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world)
        torch.manual_seed(0)
        log.with_suffix(".result").write_bytes(pickle.dumps(fn(*args, **kwargs)))
        # A rank that leaves early would look killed to one that is still finishing.
        store.set(f"done/{rank}", "")
        deadline = time.monotonic() + 3
        while not store.check([f"done/{other}" for other in range(world)]) and time.monotonic() < deadline:
            time.sleep(0.005)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
