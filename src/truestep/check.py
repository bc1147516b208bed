"""Prove that a training script takes the same steps as a reference, usually itself in one process.

These are the functions behind `truestep check`, `truestep record` and `truestep compare`.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from truestep._check import launch
from truestep._check.progress import Progress
from truestep._check.recorder import Orders, Recorder, archive, identity, rank_and_world
from truestep._check.recorder.errors import CheckError
from truestep._check.verdict import Verdict, check_tolerance, judge

__all__ = ["CheckError", "Verdict", "compare", "record", "recording", "run"]

_Folder = str | os.PathLike[str]


def run(
    reference: launch.Command,
    candidate: launch.Command,
    *,
    steps: int = 3,
    timeout: float = 600,
    tolerance: float | None = None,
    out: _Folder | None = None,
    progress: bool = False,
) -> Verdict:
    """Record two commands, one after the other, and compare them.

    A command is a line for the shell or a list of arguments, and has `timeout` seconds. With `out`, a new or empty
    folder, the recordings are kept in its folders `reference` and `candidate`. Raises `CheckError` if the two cannot
    be compared.

    >>> from truestep import check
    >>> try:
    ...     check.run("echo no data; exit 3", "torchrun --nproc-per-node 2 train.py")
    ... except check.CheckError as error:
    ...     print(error)
    The reference failed with exit status 3, before its first optimizer step.
      $ echo; exit
    The end of its output:
      | no data
    """
    commands = {"reference": launch.as_text(reference), "candidate": launch.as_text(candidate)}
    launch.check_limits(steps, timeout)
    check_tolerance(tolerance)
    with tempfile.TemporaryDirectory(prefix="truestep-") as scratch:
        folder = Path(scratch if out is None else out)
        launch.claim(folder)
        orders = Orders(steps, key=identity.new_secret())
        for label, command in commands.items():
            with contextlib.closing(Progress(progress)) as show:
                launch.record(command, folder / label, orders, timeout, label, show)
        return judge(folder / "reference", folder / "candidate", tolerance)


def record(
    command: launch.Command, out: _Folder, *, steps: int = 3, timeout: float = 600, progress: bool = False
) -> None:
    """Run a command for its first optimizer steps, end all that it started, and leave a recording in `out`.

    `out` is a new or empty folder. Raises `CheckError` if the command crashes, hangs or never steps.

    >>> import tempfile
    >>> from truestep import check
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     try:
    ...         check.record(["sleep", "60"], folder, timeout=0.1)
    ...     except check.CheckError as error:
    ...         print(str(error).partition(",")[0])
    The script was still running after 0.1 s
    """
    text = launch.as_text(command)
    launch.check_limits(steps, timeout)
    launch.claim(Path(out))
    with contextlib.closing(Progress(progress)) as show:
        launch.record(text, Path(out), Orders(steps, key=identity.new_secret()), timeout, "script", show)


@contextlib.contextmanager
def recording(out: _Folder, *, steps: int = 3) -> Iterator[None]:
    """Record the first optimizer steps that this process takes inside the block, which runs to its end.

    Every rank enters it, after joining its process group, with the same new or empty folder. The recording is whole
    when all have left.

    >>> import os, tempfile
    >>> from truestep import check
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with check.recording(folder):
    ...         report = Step(model, optimizer)(loss_fn, batch)
    ...     os.listdir(folder)
    ['rank-0.zip']
    """
    launch.check_limits(steps)
    folder, (rank, world) = Path(out), rank_and_world()
    launch.claim(folder, {archive.path_of(folder, other).name for other in range(world) if other != rank})
    with tempfile.TemporaryDirectory(prefix="truestep-") as scratch:
        recorder = Recorder(lambda: Path(scratch, "rank.zip"), Orders(steps), lambda: None)
        with recorder.listening():
            yield
        if recorder.writer is None:
            raise CheckError("No optimizer stepped inside `recording`, so nothing was recorded.")
        launch.deliver(recorder.writer.path, folder, recorder.rank)


def compare(reference: _Folder, candidate: _Folder, *, tolerance: float | None = None) -> Verdict:
    """Compare two recordings. `tolerance` replaces the relative error that the compute dtype allows a gradient.

    >>> import copy, tempfile
    >>> from truestep import check
    >>> def train(model, out, scale):
    ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ...     with check.recording(out):
    ...         (scale * model(torch.full((1, 2), 0.7)).sum()).backward()
    ...         optimizer.step()
    >>> layer = torch.nn.Linear(2, 2)
    >>> with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
    ...     train(copy.deepcopy(layer), first, 1)
    ...     train(copy.deepcopy(layer), second, 4)
    ...     verdict = check.compare(first, second)
    >>> verdict.same, verdict.step, verdict.cause, round(verdict.factor, 6)
    (False, 1, 'factor', 4.0)
    """
    check_tolerance(tolerance)
    return judge(Path(reference), Path(candidate), tolerance)
