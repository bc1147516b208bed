"""The `truestep` command."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from truestep import __version__, check
from truestep._check import launch, plot
from truestep._check.recorder.errors import CheckError, printable

_SAME, _DIFFERENT, _COULD_NOT = 0, 1, 2
_STATUS = "Exit status: 0 the same, 1 different, 2 could not compare."
_AUDIT_STATUS = "Exit status: 0 passed, 1 a fault, 2 could not check the weights."
_EXAMPLE = """\
examples:
  truestep audit -- torchrun --nproc-per-node 8 train.py
  truestep check --reference 'python train.py --batch 8' \\
                 --candidate 'torchrun --nproc-per-node 2 train.py --batch 4'
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="truestep",
        description="Prove that a training script takes the one-process step. The script needs no change.",
        epilog=f"{_EXAMPLE}\n{_STATUS}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="action", required=True)
    audit, both, record, compare = (
        commands.add_parser(name, help=text, description=f"{text.capitalize()}.", epilog=epilog)
        for name, text, epilog in (
            ("audit", "run one command and check the weight of every target in its first steps", _AUDIT_STATUS),
            ("check", "run two commands and compare their first optimizer steps", _STATUS),
            ("record", "run one command and record its first optimizer steps", "Exit status: 0 recorded, 2 could not."),
            ("compare", "compare two recordings", _STATUS),
        )
    )
    audit.add_argument("command", nargs="*", metavar="COMMAND", help="in quotes, or its words after --")
    audit.add_argument("--out", type=Path, metavar="DIR", help="keep the recording in this new or empty folder")
    audit.add_argument("--recording", type=Path, metavar="DIR", help="audit what `record --audit` has left here")
    audit.set_defaults(plot=None)
    both.add_argument("--reference", required=True, metavar="COMMAND", help="the run to trust, usually one process")
    both.add_argument("--candidate", required=True, metavar="COMMAND", help="the run to test, on the same global batch")
    both.add_argument("--out", type=Path, metavar="DIR", help="keep the two recordings in this new or empty folder")
    record.add_argument("command", nargs="+", metavar="COMMAND", help="in quotes, or its words after --")
    record.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    record.add_argument("--audit", action="store_true", help="also record what `audit --recording` needs")
    compare.add_argument("reference", type=Path, help="the recording to trust")
    compare.add_argument("candidate", type=Path, help="the recording to test")
    for add in (audit.add_argument, both.add_argument, record.add_argument):
        add("--steps", type=int, default=3, metavar="N", help="optimizer steps to record (%(default)s)")
        add("--timeout", type=float, default=600, metavar="SECONDS", help="for each command (%(default)s)")
    for add in (both.add_argument, record.add_argument):
        add("--same-weights", action="store_true", help="fill the parameters from one seed, by name and global index")
    for add in (both.add_argument, compare.add_argument):
        add("--tolerance", type=float, metavar="ERROR", help="a gradient's relative error (follows the compute dtype)")
        add("--plot", type=Path, metavar="FILE", help="draw it in this new .png, .svg or .pdf file")
    for add in (audit.add_argument, both.add_argument, compare.add_argument):
        add("--json", type=Path, metavar="FILE", help="write the verdict to this new file; - prints it instead")
    return parser


def _check_outputs(args: argparse.Namespace) -> None:
    """Before the runs, which may be long."""
    paths = [path for path in (args.json, args.plot) if path not in (None, Path("-"))]
    if args.plot:
        plot.format_of(args.plot)
    if len({path.resolve() for path in paths}) < len(paths):
        raise CheckError("--json and --plot name the same file.")
    for path in paths:
        if os.path.lexists(path):
            raise CheckError(f"{str(path)!r} exists. Name a new file: nothing is overwritten.")
        if path.parent != getattr(args, "out", None) and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise CheckError(f"Cannot write {str(path)!r}: its folder does not exist or is not writable.")


def _write(path: Path, content: bytes) -> None:
    with launch.create(path) as file:
        file.write(content)


def _command(args: argparse.Namespace) -> launch.Command:
    command: launch.Command = args.command[0] if len(args.command) == 1 else args.command
    return command


def _act(args: argparse.Namespace) -> int:
    if args.action == "record":
        options = {name: getattr(args, name) for name in ("steps", "timeout", "same_weights", "audit")}
        check.record(_command(args), args.out, progress=True, **options)
        print(f"Recorded in {printable(str(args.out))}")
        return _SAME
    _check_outputs(args)
    if args.action == "audit" and args.recording:
        if args.command or args.out:
            raise CheckError("--recording audits a run that is over. It takes no command and no --out.")
        verdict = check.audit_recording(args.recording)
    elif args.action == "audit":
        verdict = check.audit(_command(args), steps=args.steps, timeout=args.timeout, out=args.out, progress=True)
    elif args.action == "check":
        options = {name: getattr(args, name) for name in ("steps", "timeout", "tolerance", "same_weights", "out")}
        verdict = check.run(args.reference, args.candidate, progress=True, **options)
    else:
        verdict = check.compare(args.reference, args.candidate, tolerance=args.tolerance)
    text = json.dumps(verdict.as_dict(), indent=1, allow_nan=False)
    print(text if args.json == Path("-") else verdict, flush=True)
    if args.json not in (None, Path("-")):
        _write(args.json, f"{text}\n".encode())
    if args.plot:
        _write(args.plot, plot.draw(verdict, plot.format_of(args.plot)))
    return _SAME if verdict.same else _DIFFERENT


@contextlib.contextmanager
def _ending_like_ctrl_c() -> Iterator[None]:
    # Under nohup a hang-up is ignored, and stays so.
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _ending_like_ctrl_c():
            return _act(args)
    except (CheckError, OSError) as error:
        print(f"truestep: {error}", file=sys.stderr)
    except KeyboardInterrupt as error:
        print(
            "truestep: Interrupted. Everything that was started has been stopped.",
            *error.args,
            sep="\n",
            file=sys.stderr,
        )
    except Exception:
        # Python's own status for this is 1, which here says that the runs differ.
        traceback.print_exc()
    return _COULD_NOT
