"""Running a function on real processes that talk on loopback. A hang is a failure that shows each rank's stack."""

import atexit
import faulthandler
import functools
import gc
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
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from harness import device

_context = multiprocessing.get_context("forkserver")
# A fork server is a fresh interpreter, which must find this package.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
# At most one set of ranks that waits for another call.
_idle = {}


def run(world, fn, *args, timeout=120, backend=device.BACKEND, killed=(), frameworks=False, reuse=False, **kwargs):
    """Call `fn(*args, **kwargs)` on `world` ranks and return their results. Ranks in `killed` may end without one.

    With `frameworks`, the ranks start with DeepSpeed, Transformers and Lightning imported. With `reuse`, ranks on which
    the call passed also take the next such call from that module, so their connections and DTensor's caches are warm.
    """
    key = reuse and (world, backend, frameworks, fn.__module__)
    ranks = _idle.pop(key, None)
    _end_idle_ranks()
    ranks = ranks or _Ranks(world, backend, frameworks)
    try:
        results = ranks.call(pickle.dumps((fn, args, kwargs)), timeout, killed)
    except BaseException:
        ranks.end()
        raise
    if reuse:
        _idle[key] = ranks
    else:
        ranks.end()
    return results


@atexit.register
def _end_idle_ranks():
    while _idle:
        _idle.popitem()[1].end()


@functools.cache
def _fork_server(frameworks):
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["harness.preload", *["harness.preload_frameworks"] * frameworks])
    return server


class _Ranks:
    def __init__(self, world, backend, frameworks):
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self.store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        self.logs = [Path(self.folder.name, f"{rank}.log") for rank in range(world)]
        # On a GPU, importing DeepSpeed initialises CUDA, so there each rank imports for itself.
        server = _fork_server(frameworks and not device.ON_GPU)
        # multiprocessing itself knows only one fork server.
        with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
            for rank, log in enumerate(self.logs):
                log.touch()
                ours, theirs = _context.Pipe()
                with theirs:
                    process = _context.Process(target=_serve, args=(rank, world, port, backend, log, theirs))
                    process.start()
                self.pipes.append(ours)
                self.processes.append(process)

    def call(self, job, timeout, killed):
        for pipe in self.pipes:
            pipe.send_bytes(job)
        results, problem = self._wait(timeout, killed)
        output = ""
        for rank, log in enumerate(self.logs):
            output += f"\n--- rank {rank} ---\n{log.read_text(errors='replace')}"
            log.write_text("")
        if problem:
            raise AssertionError(problem + output)
        print(output)
        for result in results:
            if isinstance(result, _Skipped):
                pytest.skip(result)
        return results

    def _wait(self, timeout, killed):
        deadline, problem = time.monotonic() + timeout, None
        results, busy = [None] * len(self.pipes), {pipe: rank for rank, pipe in enumerate(self.pipes)}
        while busy:
            ready = multiprocessing.connection.wait(list(busy), max(deadline - time.monotonic(), 0))
            if not ready:
                for process in filter(lambda process: process.is_alive(), self.processes):
                    os.kill(process.pid, signal.SIGUSR1)
                time.sleep(0.5)
                return results, problem or f"Hung: still running after {timeout} s."
            for pipe in ready:
                rank = busy.pop(pipe)
                try:
                    results[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    self.processes[rank].join()
                    if rank not in killed and not problem:
                        problem = f"Rank {rank} ended with status {self.processes[rank].exitcode}."
                        deadline = min(deadline, time.monotonic() + 2)
        return results, problem

    def end(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        del self.store
        self.folder.cleanup()


class _Skipped(str):
    """The reason that a rank gave to `pytest.skip`."""


def _serve(rank, world, port, backend, log, pipe):
    """A rank stays until it is ended, as one that left early would look killed to those that are still finishing."""
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.set_inheritable(pipe.fileno(), False)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)  # After a fork torch rebuilds its thread pool, and aborts if two threads race to do so.
    try:
        job = pipe.recv_bytes()
        device.join(dist.TCPStore("127.0.0.1", port), rank, world, backend)
        while True:
            result = _answer(job)
            _flush()
            pipe.send_bytes(result)
            job = pipe.recv_bytes()
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(1)


def _answer(job):
    fn, args, kwargs = pickle.loads(job)
    gc.collect()  # The last call's Steps let go of their threads and hooks.
    gc.freeze()  # Every retry collects garbage, and would walk all that has been imported or cached.
    torch.manual_seed(0)
    try:
        return pickle.dumps(fn(*args, **kwargs))
    except pytest.skip.Exception as skipped:
        return pickle.dumps(_Skipped(skipped.msg))


def _flush():
    sys.stdout.flush()
    sys.stderr.flush()
