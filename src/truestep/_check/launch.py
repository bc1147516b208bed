"""Running a command under the recorder until it has taken its steps."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from truestep._check.commands import names_in, without_secrets
from truestep._check.recorder import Orders, archive, identity
from truestep._check.recorder.errors import CheckError, printable

_INJECT = Path(__file__).with_name("inject")
# By path, as importing truestep takes seconds. It runs without `site` and PYTHONPATH, which belong to the command.
_KEEPER = (
    f"import runpy, sys; sys.path.append({str(Path(psutil.__file__).parents[1])!a}); "
    f"sys.exit(runpy.run_path({str(Path(__file__).with_name('keeper.py'))!a})['main'](sys.argv[1]))"
)
_TAIL_LINES = 30
_PRIVATE_FOLDER, _PRIVATE_FILE = 0o700, 0o600
# An escaped character or a quoted span, which are to be passed over, or else the assignment.
_ASSIGNMENT = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<![^\s;&(])(PYTHONPATH=)""", re.DOTALL)
_KEPT_OUT = (
    "The recorder gets in through PYTHONPATH, so a wrapper script that sets PYTHONPATH drops it: keep the old value, "
    "as in PYTHONPATH=src:$PYTHONPATH. `python -I`, `python -E` and containers keep it out too."
)
Command = str | Sequence[str | os.PathLike[str]]
Statuses = dict[Path, dict[str, Any]]


def as_text(command: Command) -> str:
    text = command if isinstance(command, str) else shlex.join(os.fspath(word) for word in command)
    if not text.strip():
        raise CheckError("The command is empty. Give one that trains, such as 'python train.py'.")
    return text


def check_limits(steps: int, timeout: float = 1) -> None:
    if not isinstance(steps, int) or steps < 1:
        raise CheckError(f"steps must be a whole number, 1 or more, not {steps!r}.")
    if not 0 < timeout <= math.inf:
        raise CheckError(f"timeout must be a positive number of seconds, not {timeout!r}.")


def claim(folder: Path, expected: Collection[str] = ()) -> None:
    """Make sure that there is a folder here, with nothing in it but what other ranks are `expected` to put there."""
    try:
        folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
        taken = any(path.name not in expected for path in folder.iterdir())
    except OSError as error:
        raise CheckError(f"Cannot use {str(folder)!r} as an output folder: {error.strerror}.") from None
    if not os.access(folder, os.W_OK):
        raise CheckError(f"Cannot use {str(folder)!r} as an output folder: it is not writable.")
    if taken:
        raise CheckError(f"The output folder {str(folder)!r} is not empty. Name a new one: nothing is overwritten.")


def record(command: str, out: Path, orders: Orders, timeout: float, label: str, show: Callable[[str], None]) -> None:
    """Nothing is put in `out` unless the run succeeds."""
    with tempfile.TemporaryDirectory(prefix="truestep-") as name:
        folder, start = Path(name), time.monotonic()
        log, steps = folder / "output.log", orders.steps
        orders = dataclasses.replace(orders, command=names_in(command), run=identity.new_secret())
        keeper = _start(command, folder, orders, log)
        try:
            while True:
                ended, statuses = keeper.poll(), _statuses(folder)
                late = time.monotonic() - start > timeout
                show(f"{label}: {_progress(statuses, steps)}")
                if ended is not None or late or _all_done(statuses):
                    break
                time.sleep(0.05)
            if problem := _problem(statuses, steps, ended, timeout):
                raise CheckError(f"The {label} {problem}\n  $ {orders.command}\n{_tail(log, command)}")
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"  $ {orders.command}\n{_tail(log, command)}") from None
        finally:
            _stop(keeper)
        for path, status in statuses.items():
            deliver(path.with_suffix(".zip"), out, status["rank"])


def create(path: Path) -> IO[bytes]:
    """A new file that only the user can read."""
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, _PRIVATE_FILE))


def deliver(draft: Path, out: Path, rank: int) -> None:
    out.mkdir(_PRIVATE_FOLDER, exist_ok=True)
    try:
        with draft.open("rb") as source, create(archive.path_of(out, rank)) as target:
            shutil.copyfileobj(source, target)
    except OSError as error:
        raise CheckError(f"Cannot write {str(archive.path_of(out, rank))!r}: {error.strerror}.") from None


def _start(command: str, folder: Path, orders: Orders, log: Path) -> subprocess.Popen[bytes]:
    environment = os.environ | {
        "TRUESTEP_RECORD": json.dumps({"folder": str(folder), **vars(orders)}),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_INJECT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
    }
    # `PYTHONPATH=src python train.py` would leave the recorder out.
    command = _ASSIGNMENT.sub(
        lambda found: f"{found[0]}{shlex.quote(str(_INJECT))}:" if found[1] else found[0], command
    )
    with log.open("wb") as output:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _KEEPER, command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        )


def _stop(keeper: subprocess.Popen[bytes]) -> None:
    assert keeper.stdin is not None
    keeper.stdin.close()
    keeper.terminate()  # A process forked from this one may be holding the pipe open.
    keeper.wait()


def _statuses(folder: Path) -> Statuses:
    return {path: json.loads(path.read_bytes()) for path in folder.glob("*.json")}


def _all_done(statuses: Statuses) -> bool:
    return bool(statuses) and all(each["done"] and len(statuses) >= each["here"] for each in statuses.values())


def _progress(statuses: Statuses, steps: int) -> str:
    if not statuses:
        return "waiting for the first optimizer step"
    here = max(each["here"] for each in statuses.values())
    ranks = f" on {len(statuses)} of {here} ranks" if len(statuses) < here else ""
    return f"step {min(each['step'] for each in statuses.values())} of {steps}{ranks}"


def _problem(statuses: Statuses, steps: int, ended: int | None, timeout: float) -> str | None:
    if twice := [
        rank for rank, count in collections.Counter(s["rank"] for s in statuses.values()).items() if count > 1
    ]:
        return f"stepped an optimizer in several processes that are all rank {twice[0]}. Record one training at a time."
    if _all_done(statuses):
        return None
    where = f"after {_progress(statuses, steps)}" if statuses else "before its first optimizer step"
    if ended is None:
        late = f"was still running after {timeout:g} s, {where}. If it is slow and not hung, raise --timeout."
        return late if statuses else f"{late} If it was training, no process was recorded. {_KEPT_OUT}"
    if ended:
        return f"failed with exit status {ended}, {where}."
    if not statuses:
        return f"ended without an optimizer step of a torch.optim.Optimizer or a subclass. {_KEPT_OUT}"
    if len(statuses) < (here := max(each["here"] for each in statuses.values())):
        return f"ended with only {len(statuses)} of its {here} ranks having taken an optimizer step."
    return None


def _tail(log: Path, command: str) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - 2**18, 0))
        text = without_secrets(file.read().decode(errors="replace"), command)
    text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)
    # A progress bar counts as the last thing that it showed.
    lines = [line for raw in text.split("\n") if (line := raw.rstrip().rpartition("\r")[2])]
    if not lines:
        return "It printed nothing."
    shown = lines[-_TAIL_LINES:]
    # torchrun's own report is long enough to push the script's error out of sight.
    report = next((index for index, line in enumerate(lines) if "failed (exitcode:" in line), 0)
    if 0 < report < len(lines) - 5:
        shown = [*lines[: report + 1][-_TAIL_LINES:], "...", *lines[-5:]]
    return "\n".join(["The end of its output:", *(f"  | {printable(line.expandtabs())[:400]}" for line in shown)])
