"""Audit a training script, or prove that it takes the same steps as a reference, usually itself in one process.

These are the functions behind `truestep audit`, `truestep check`, `truestep record` and `truestep compare`.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from truestep._check import launch
from truestep._check.audit import audit as judge_alone
from truestep._check.progress import Progress
from truestep._check.recorder import Orders, Recorder, archive, identity
from truestep._check.recorder.errors import CheckError
from truestep._check.recorder.hooks import rank_and_world
from truestep._check.verdict import Verdict, check_tolerance, judge

__all__ = ["CheckError", "Verdict", "audit", "audit_recording", "compare", "record", "recording", "run"]

_Folder = str | os.PathLike[str]


def audit(
    command: launch.Command, *, steps: int = 3, timeout: float = 600, out: _Folder | None = None, progress: bool = False
) -> Verdict:
    """Run a command for its first optimizer steps, and check that they weigh every target alike, with no reference.

    With `out`, a new or empty folder, the recording is kept. Raises `CheckError` if the command fails, or if no fault
    is found and the weights could not be checked.

    >>> from truestep import check
    >>> try:
    ...     check.audit("exit 3")
    ... except check.CheckError as error:
    ...     print(str(error).partition(",")[0])
    The script failed with exit status 3
    """
    with tempfile.TemporaryDirectory(prefix="truestep-") as scratch:
        folder = scratch if out is None else out
        record(command, folder, steps=steps, timeout=timeout, audit=True, progress=progress)
        return audit_recording(folder)


def audit_recording(folder: _Folder) -> Verdict:
    """Audit a recording that was made with `audit=True`.

    >>> import tempfile
    >>> from truestep import check
    >>> layer = torch.nn.Linear(8, 1)
    >>> optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with check.recording(folder, audit=True):
    ...         for rows in (2, 6):
    ...             (torch.nn.functional.mse_loss(layer(torch.randn(rows, 8)), torch.ones(rows, 1)) / 2).backward()
    ...         optimizer.step()
    ...     verdict = check.audit_recording(folder)
    >>> verdict.cause, [round(row["weight"], 2) for row in verdict.as_dict()["weights"]]
    ('weighting', [2.0, 0.67])
    """
    return judge_alone(Path(folder))


def run(
    reference: launch.Command,
    candidate: launch.Command,
    *,
    steps: int = 3,
    timeout: float = 600,
    tolerance: float | None = None,
    same_weights: bool = False,
    out: _Folder | None = None,
    progress: bool = False,
) -> Verdict:
    """Record two commands, one after the other, and compare them.

    A command is a line for the shell or a list of arguments, and has `timeout` seconds. With `out`, a new or empty
    folder, the recordings are kept in its folders `reference` and `candidate`. `same_weights` fills the parameters of
    both runs from one seed. Raises `CheckError` if the two cannot be compared.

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
        orders = Orders(steps, same_weights, key=identity.new_secret())
        for label, command in commands.items():
            with contextlib.closing(Progress(progress)) as show:
                launch.record(command, folder / label, orders, timeout, label, show)
        return judge(folder / "reference", folder / "candidate", tolerance)


def record(
    command: launch.Command,
    out: _Folder,
    *,
    steps: int = 3,
    timeout: float = 600,
    same_weights: bool = False,
    audit: bool = False,
    progress: bool = False,
) -> None:
    """Run a command for its first optimizer steps, end all that it started, and leave a recording in `out`.

    `out` is a new or empty folder. `audit` also records what `audit_recording` needs. Raises `CheckError` if the
    command crashes, hangs or never steps.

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
        orders = Orders(steps, same_weights, audit, key=identity.new_secret())
        launch.record(text, Path(out), orders, timeout, "script", show)


@contextlib.contextmanager
def recording(out: _Folder, *, steps: int = 3, same_weights: bool = False, audit: bool = False) -> Iterator[None]:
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
        recorder = Recorder(lambda: Path(scratch, "rank.zip"), Orders(steps, same_weights, audit), lambda: None)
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
