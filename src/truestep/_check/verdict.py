"""The verdict on two recordings, and its forms as text and as JSON."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import Any

from truestep._check.causes import Case
from truestep._check.differences import Comparison, Difference
from truestep._check.matching import Pair, match
from truestep._check.recorder.errors import CheckError, printable
from truestep._check.recorder.precision import coarsest
from truestep._check.recording import Recording, read_both
from truestep._check.wording import counted, decimal, some

_ROWS, _ROWS_IF_SAME = 10, 3


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """Whether two runs take the same steps. It is true if they do, and it prints as the command's table.

    Attributes:
        same: No difference is beyond rounding.
        step: The first step that differs, counted from 1, or None.
        cause: A short key for the likely cause, such as "factor" or "copies", or None.
        explanation: That cause in words.
        factor: Candidate ÷ reference over the whole gradient of that step, by least squares, or None.

    >>> import tempfile
    >>> from truestep import check
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with check.recording(folder):
    ...         report = Step(model, optimizer)(loss_fn, batch)
    ...     verdict = check.compare(folder, folder)
    >>> verdict.same, verdict.cause
    (True, None)
    """

    same: bool
    step: int | None
    cause: str | None
    explanation: str
    factor: float | None
    _about: dict[str, Any]
    # Worst first, of each step up to the first that differs.
    _differences: list[Difference]

    def __bool__(self) -> bool:
        return self.same

    def as_dict(self) -> dict[str, Any]:
        """What `--json` writes: plain values, with None for a number that is not finite."""
        rows = [
            {**vars(each), "error": _finite(each.error), "allowed": _finite(each.allowed), "differs": each.differs}
            | {"factor": _finite(each.factor), "ranks": list(each.ranks)}
            for each in self._differences
        ]
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {"version": 1, **public, **self._about, "differences": rows}

    def _headline(self) -> str:
        if self.same:
            return (
                f"SAME: {counted(self._about['steps'], 'step')} of {counted(self._about['parameters'], 'parameter')}."
            )
        return f"DIFFERENT from step {self.step}."

    def __repr__(self) -> str:
        about, wrong = self._about, [each for each in self._differences if each.differs]
        words = self.explanation if self.same else f"Likely cause: {self.explanation}"
        # One line, which the terminal wraps and grep finds whole.
        lines = [self._headline(), printable(words), ""]
        lines += _table(wrong[:_ROWS] or self._differences[:_ROWS_IF_SAME])
        lines += [f"... and {len(wrong) - _ROWS} more, which --json lists."] if len(wrong) > _ROWS else []
        lines.append("")
        for side in ("reference", "candidate"):
            command = about[side]["command"] and f": {printable(about[side]['command'])}"
            lines.append(f"{side}, {counted(about[side]['ranks'], 'rank')}{command}")
        return "\n".join([*lines, f"tolerance {about['tolerance']:g}, computing in {about['dtype']}"])


def _finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _table(differences: list[Difference]) -> list[str]:
    rows = [("parameter", "compared", "step", "error", "allowed", "factor")]
    for each in differences:
        factor = "" if each.factor is None else decimal(each.factor)
        rows.append(
            (printable(each.parameter), each.what, str(each.step), f"{each.error:.2g}", f"{each.allowed:.2g}", factor)
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>>>", widths, strict=True)).rstrip()
        for row in rows
    ]


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 < tolerance < 1:
        raise CheckError(f"tolerance is a relative error between 0 and 1, not {tolerance!r}.")


def judge(reference_folder: Path, candidate_folder: Path, tolerance: float | None) -> Verdict:
    reference, candidate = read_both(reference_folder, candidate_folder)
    pairs = match(reference, candidate)
    precision = coarsest(reference.dtypes | candidate.dtypes)
    if tolerance is not None:
        precision = precision._replace(tolerance=tolerance, scale=tolerance, noise=tolerance / 100)
    now, differences = None, list[Difference]()
    for step in range(1, min(reference.steps, candidate.steps) + 1):
        _check_finite(pairs, step)
        now = Comparison(pairs, precision, now)
        differences += now.differences
        if any(each.differs for each in now.differences):
            break
    assert now is not None
    differences.sort(key=_worst_first)
    about = {"steps": now.step, "parameters": len(pairs), "dtype": precision.name, "tolerance": precision.tolerance}
    runs = {"reference": reference, "candidate": candidate}
    about |= {side: {"command": run.command, "ranks": run.world} for side, run in runs.items()}
    if differences[0].differs:
        whole = (each.factor for each in now.differences if not each.ranks and each.what == "gradient")
        return Verdict(False, now.step, *Case(now, reference, candidate).cause(), next(whole, None), about, differences)
    if words := _stopped_early(pairs, reference, candidate):
        return Verdict(False, words[0], "steps", words[1], None, about, differences)
    if not any(taken.gradient.any() for pair in pairs for taken in pair.reference.steps[: now.step]):
        raise CheckError("Neither run gave its optimizer any gradient but zeros, so there is nothing to compare.")
    words_if_same = "Starting weights, gradients, updates and copies agree within rounding. Closest to the limit:"
    return Verdict(True, None, None, words_if_same, None, about, differences)


def _worst_first(each: Difference) -> tuple[bool, float]:
    """Among those that differ by the error itself, and among the rest by how near they come."""
    if each.differs:
        return False, -math.inf if math.isnan(each.error) else -float(f"{each.error:.3g}")
    return True, -each.excess


def _check_finite(pairs: list[Pair], step: int) -> None:
    if bad := [pair.name for pair in pairs if not all(each.isfinite().all() for each in pair.reference.at(step)[:3])]:
        raise CheckError(
            f"At step {step} the reference itself has non-finite gradients or weights in {some(map(repr, bad))}, so "
            "there is nothing to measure against."
        )


def _stopped_early(pairs: list[Pair], reference: Recording, candidate: Recording) -> tuple[int, str] | None:
    """The first step that only one run took, though both were to record it."""
    asked = min(reference.asked, candidate.asked)
    for pair in pairs:
        for copy in pair.copies:
            ours, theirs = min(len(pair.reference.steps), asked), min(len(copy.steps), asked)
            if ours and theirs and ours != theirs:
                return min(ours, theirs) + 1, (
                    f"The reference took {counted(ours, 'step')} of {pair.name!r} and the candidate {theirs}, and they "
                    "agree as far as both go. Look for a dropped last batch or a skipped step."
                )
    return None
