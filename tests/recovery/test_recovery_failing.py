"""What cannot be retried is raised on every rank, promptly, and leaves the job able to go on or to exit."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from recovery_trials import Strike, Trial

from harness import layouts
from harness.faults import out_of_memory
from harness.ranks import run
from harness.spies import collectives
from truestep import StepError


def raises(rank, kind, message):
    """`kind` on `rank`; on the others a StepError that names it."""
    own = dist.get_rank() == rank
    return pytest.raises(kind if own else StepError, match=message if own else f"rank {rank}.*{message}")


def assert_goes_on(trial):
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == dist.get_world_size()
    assert trial.follow(rows=2, size=None).retries == 0
    trial.check_weights()


def other_exceptions():
    trial = Trial(layouts.fsdp)
    for rank, phase, kind in ((1, "after forward", ValueError), (0, "backward", KeyboardInterrupt)):
        with (
            Strike(trial.part("blocks.2"), phase, [rank], error=lambda kind=kind: kind("bad row")),
            raises(rank, kind, "bad row"),
        ):
            trial.take()
        assert_goes_on(trial)
    # The same mistake everywhere is each rank's own.
    with pytest.raises(KeyError, match="label"):
        trial.take(lambda microbatch: microbatch["label"])

    with (
        Strike(trial.part("blocks.2"), "backward", [1], at=range(9)),
        pytest.raises(torch.OutOfMemoryError, match="rank 1 even at one row"),
    ):
        trial.take()
    assert trial.follow(rows=4, size=None).microbatch == 4
    assert_goes_on(trial)

    trial = Trial(layouts.fsdp, microbatch=2)
    with Strike(trial.part("blocks.2"), "backward", [1], at=[1]), raises(1, torch.OutOfMemoryError, "out of memory"):
        trial.take()
    assert_goes_on(trial)


def in_the_optimizer_or_the_users_split():
    trial, rank = Trial(layouts.ddp), dist.get_rank()
    with (
        mock.patch.object(trial.optimizer, "step", side_effect=out_of_memory() if rank else None) as stepped,
        raises(1, torch.OutOfMemoryError, "out of memory"),
    ):
        trial.take()
    assert stepped.call_count == 1
    assert_goes_on(trial)

    def split(batch, size):
        for at in range(0, len(batch["tokens"]), size):
            if errors and at:
                raise errors.pop()
            yield {name: tensor[at : at + size] for name, tensor in batch.items()}

    errors = [ValueError("bad piece")] * rank
    trial = Trial(layouts.ddp, microbatch=2, split=split)
    with raises(1, ValueError, "bad piece"):
        trial.take()
    assert_goes_on(trial)


def two_steps():
    first, second = Trial(layouts.ddp), Trial(layouts.unwrapped)
    for trial in (first, second, first):
        with Strike(trial.part("blocks.1"), "backward", [1]):
            assert trial.follow().retries == 1
    first.step.close()
    with Strike(second.part("blocks.1"), "backward", [0]):
        assert second.follow().retries == 1
    second.step.close()
    assert not [thread for thread in threading.enumerate() if "truestep" in thread.name]
    first.check_weights()
    second.check_weights()


def a_healthy_step():
    """Against a fixed size, "auto" adds nothing; and the control channel's share does not grow with the layers."""
    counted = []
    for microbatch in ("auto", 2):
        trial = Trial(layouts.fsdp, microbatch=microbatch)
        for _ in range(2):  # The first steps also check that copies are copies.
            trial.follow(rows=1)
        trial.start_at(2)
        control = trial.step.layout._control
        with collectives() as counts, mock.patch.object(control, "maximum", wraps=control.maximum) as exchanges:
            trial.take()
        assert counts["control"] <= 3, [call.args[0] for call in exchanges.call_args_list]
        counted.append(counts)
    assert counted[0] == counted[1]


def logging_once():
    trial, records = Trial(layouts.ddp), []
    handler, logger = logging.Handler(), logging.getLogger("truestep")
    handler.emit = lambda record: records.append((record.levelname, record.getMessage()))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    with Strike(trial.part("head"), "backward", [1]):
        sizes = [trial.follow(rows=8, size=None).microbatch for _ in range(3)]
    assert sizes == [4, 4, 4]
    message = "Out of memory on rank 1 at 8 rows while taking a step: microbatches now hold at most 4. "
    message += f"It failed in the backward, with OutOfMemoryError: {out_of_memory()}"
    assert records == [("WARNING", message)] * (dist.get_rank() == 0)
    resumed = Trial(layouts.ddp)
    resumed.step.load_state_dict(trial.step.state_dict())
    assert resumed.follow(rows=8, size=None).microbatch == 4
    # Left open, they would keep the watcher's thread until they are collected.
    trial.step.close()
    resumed.step.close()


def going_on():
    logging_once()
    two_steps()
    in_the_optimizer_or_the_users_split()


@pytest.mark.parametrize("check", [a_healthy_step, other_exceptions, going_on])
def test_the_job_can_go_on(check):
    run(2, check)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def losing_a_rank(layout, victim, phase):
    trial = Trial(layouts.LAYOUTS[layout][1])
    trial.follow(rows=1)
    if phase is None and dist.get_rank() == victim:
        kill()
    with Strike(trial.part("blocks.2"), phase, [victim], error=kill):
        for _ in range(2):
            with pytest.raises(StepError, match=f"Lost rank {victim}:.*restart from a checkpoint"):
                trial.take()
    return "named"


@pytest.mark.parametrize(
    ("world", "layout", "victim", "phase"),
    [(2, "fsdp", 0, "backward"), (4, "hsdp", 3, "after forward"), (4, "ddp", 2, None)],
)
def test_a_killed_rank_is_named_by_all_others(world, layout, victim, phase):
    results = run(world, losing_a_rank, layout, victim, phase, killed=[victim])
    assert results == [None if rank == victim else "named" for rank in range(world)]


def losing_the_store():
    rank, world = dist.get_rank(), dist.get_world_size()
    listener = socket.create_server(("127.0.0.1", 0))
    port = [listener.getsockname()[1]]
    dist.broadcast_object_list(port)
    hosting = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()} if rank == 0 else {}
    store = dist.TCPStore("127.0.0.1", port[0], **hosting)
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    trial = Trial(layouts.ddp)
    with (
        Strike(trial.part("blocks.2"), "backward", [0], error=kill),
        pytest.raises(StepError, match="Lost rank 0, and the store with it"),
    ):
        trial.take()
    return "named"


@pytest.mark.parametrize("world", [2, 4])
def test_a_killed_rank_that_hosted_the_store_is_named(world):
    assert run(world, losing_the_store, killed=[0]) == [None] + ["named"] * (world - 1)


SCRIPT = """
import sys, torch, torch.distributed as dist
from truestep import Layout, Step, Sum

rank = int(sys.argv[2])
dist.init_process_group("gloo", init_method=sys.argv[1], rank=rank, world_size=2)
model = torch.nn.Linear(1, 1)
dist.broadcast(model.weight.data, 0), dist.broadcast(model.bias.data, 0)
step = Step(model, torch.optim.SGD(model.parameters()), layout=Layout(model, data=dist.group.WORLD))

def loss_fn(rows):
    if rank == 1 and len(rows) > 2:
        raise torch.OutOfMemoryError()
    return Sum(model(rows).sum())

print(step(loss_fn, torch.ones(4, 1)).retries)
if rank == 1:
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_interpreters_exit_cleanly_without_close(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", SCRIPT, Path(tmp_path, "store").as_uri()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([*command, str(rank)], env=env, **pipes) for rank in range(2)]
    try:
        ends = [process.communicate(timeout=240) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    for process, (output, errors) in zip(ranks, ends, strict=True):
        assert (process.returncode, output.split()[-1:]) == (0, ["1"]), errors
        assert "Traceback" not in errors


def with_fake_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    with pytest.raises(StepError, match="fake process group"):
        Trial(layouts.unwrapped)


def test_a_fake_process_group_is_refused():
    run(1, with_fake_ranks)
