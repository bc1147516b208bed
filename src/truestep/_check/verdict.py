"""The verdict on two recordings, and its forms as text and as JSON."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import Any

from truestep._check import clips, rows
from truestep._check.causes import Case
from truestep._check.differences import Comparison, Difference
from truestep._check.matching import Pair, disputed, match
from truestep._check.recorder.errors import CheckError, printable
from truestep._check.recorder.precision import Precision, coarsest
from truestep._check.recording import Recording, read
from truestep._check.wording import counted, decimal, percent, some, table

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
        listed = [
            {**vars(each), "error": finite(each.error), "allowed": finite(each.allowed), "differs": each.differs}
            | {"factor": finite(each.factor), "ranks": list(each.ranks)}
            for each in self._differences
        ]
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {"version": 1, **public, **self._about, "differences": listed}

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
        error, factor = (percent(about["resolution"][name]) for name in ("error", "factor"))
        lines.append(f"tolerance {about['tolerance']:g}, computing in {about['dtype']}")
        lines.append(f"It could not have shown an error under {error} of a gradient, or a factor within {factor} of 1.")
        return "\n".join([*lines, *about["not_checked"]])


def finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _table(differences: list[Difference]) -> list[str]:
    lines = [("parameter", "compared", "step", "error", "allowed", "factor")]
    for each in differences:
        factor = "" if each.factor is None else decimal(each.factor)
        lines.append(
            (printable(each.parameter), each.what, str(each.step), f"{each.error:.2g}", f"{each.allowed:.2g}", factor)
        )
    return table(lines, "<<>>>>")


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 < tolerance < 1:
        raise CheckError(f"tolerance is a relative error between 0 and 1, not {tolerance!r}.")


def judge(reference_folder: Path, candidate_folder: Path, tolerance: float | None) -> Verdict:
    reference, candidate = read(reference_folder, candidate_folder)
    pairs = match(reference, candidate)
    precision = coarsest(reference.dtypes | candidate.dtypes)
    if tolerance is not None:
        precision = precision._replace(tolerance=tolerance, scale=tolerance, noise=tolerance / 100)
    now, differences, hidden = None, list[Difference](), None
    for step in range(1, min(reference.steps, candidate.steps) + 1):
        _check_finite(pairs, step)
        now, why = _compared(pairs, precision, now, reference, candidate)
        differences, hidden = differences + now.differences, hidden or (why and (step, why))
        seen = rows.rows_of(now, reference, candidate)
        if differs := any(each.differs for each in now.differences) or rows.lost(now, seen):
            break
    assert now is not None
    differences.sort(key=_worst_first)
    about = _about(now, reference, candidate, seen)
    if (apart := disputed(reference)) and not now.differs("copies"):
        raise CheckError(
            f"The reference's own ranks disagree on {some(repr(copy.names[0]) for copy in apart)}, so there is nothing "
            "to measure against. Take a one-process run as the reference."
        )
    if differs:
        whole = (each.factor for each in now.differences if not each.ranks and each.what == "gradient")
        return Verdict(False, now.step, *Case(now, reference, candidate).cause(), next(whole, None), about, differences)
    if words := _stopped_early(pairs, reference, candidate):
        return Verdict(False, words[0], "steps", words[1], None, about, differences)
    if not any(taken.gradient.any() for pair in pairs for taken in pair.reference.steps[: now.step]):
        raise CheckError("Neither run gave its optimizer any gradient but zeros, so there is nothing to compare.")
    if hidden:
        raise CheckError(
            "The steps agree, but a clip could hide any factor on the gradient. At step {} both runs sit on a "
            "limit, and {}.".format(*hidden)
        )
    compared = "gradients, updates and copies" if now.gradient_copies else "gradients and updates"
    words_if_same = f"Starting weights, {compared} agree within rounding. Closest to the limit:"
    return Verdict(True, None, None, words_if_same, None, about, differences)


def _compared(
    pairs: list[Pair], precision: Precision, earlier: Comparison | None, reference: Recording, candidate: Recording
) -> tuple[Comparison, str | None]:
    """The next step, and why its gradients could not be compared before the clip."""
    if (why := clips.unseen(pairs, reference, candidate, earlier.step + 1 if earlier else 1)) is None:
        now = Comparison(pairs, precision, earlier, known=True)
        if (why := clips.in_doubt(now, reference, candidate)) is None:
            return now, None
    return Comparison(pairs, precision, earlier, known=False), why


def _about(now: Comparison, reference: Recording, candidate: Recording, seen: rows.Rows | None) -> dict[str, Any]:
    precision, runs = now.precision, {"reference": reference, "candidate": candidate}
    about = {"steps": now.step, "parameters": len(now.pairs), "dtype": precision.name, "tolerance": precision.tolerance}
    about |= {side: {"command": run.command, "ranks": run.world} for side, run in runs.items()}
    left = []
    if seen is None:
        left.append("Rows were not compared: they were too many, or in compiled code, or on several machines.")
    elif not seen.compared:
        left.append("Rows were not compared, only counted: the recordings were made separately, each with its own key.")
    elif seen.absent or seen.extra:
        left.append(f"By their checksums, {seen.words()}. Another padding or packing looks the same.")
    if any(run.version == 1 and run.world > 1 for run in runs.values()):
        left.append("Format 1 does not show whether the ranks' files are of one run.")
    return about | {"resolution": {"error": now.least_error, "factor": now.least_factor}, "not_checked": left}


def _worst_first(each: Difference) -> tuple[bool, float]:
    """Among those that differ by the error itself, and among the rest by how near they come."""
    if each.differs:
        return False, -math.inf if math.isnan(each.error) else -float(f"{each.error:.3g}")
    return True, -each.excess


def _check_finite(pairs: list[Pair], step: int) -> None:
    if bad := [pair.name for pair in pairs if not all(each.isfinite().all() for each in pair.reference.at(step)[:4])]:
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
