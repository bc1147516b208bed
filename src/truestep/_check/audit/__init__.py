"""The audit of one recording, with no reference: the order of its checks, and its verdict as text and as JSON."""

from __future__ import annotations

import collections
import dataclasses
from pathlib import Path
from typing import Any

from truestep._check.audit import ranks, weights
from truestep._check.audit.findings import Findings
from truestep._check.audit.updates import Update, may_hide_a_factor, solve, updates_of
from truestep._check.audit.weights import Weighed
from truestep._check.matching import Pair, match
from truestep._check.recorder.errors import CheckError, printable
from truestep._check.recorder.passes import EXCHANGE
from truestep._check.recorder.precision import Precision, coarsest
from truestep._check.recording import Call, Recording, read
from truestep._check.verdict import Verdict, finite
from truestep._check.wording import counted, decimal, percent, some, table

_ROWS = 32
_LOST_TOO = "leftover gradients and microbatches that are lost"


@dataclasses.dataclass(frozen=True, repr=False)
class Audit(Verdict):
    """The `Verdict` on one run against the step that it should take."""

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().as_dict().items() if name != "differences"}

    def __repr__(self) -> str:
        about = self._about
        size = f"{counted(about['steps'], 'step')} on {counted(about['ranks'], 'rank')}"
        lines = [f"PASSED: {size}.", self.explanation]
        if not self.same:
            lines = [f"FAULT from step {self.step}.", f"Likely cause: {self.explanation}"]
        lines += [f"Also, from step {each['step']}: {each['explanation']}" for each in about["findings"][1:]]
        lines += [f"The loss is called at {about['line']}"] if about["line"] else []
        lines += _table(about["weights"], self.step or 1)
        lines += ["", *(f"Note: {note}" for note in about["notes"])]
        lines += [f"Not checked: {what}." for what in about["not_checked"]]
        lines.append(f"{about['command'] or 'the script'}, {size}, computing in {about['dtype']}")
        if about["resolution"]["weight"]:
            lines.append(
                f"It could not have shown a weight that is off by less than {percent(about['resolution']['weight'])}."
            )
        return "\n".join(map(printable, lines))


def _table(rows: list[dict[str, Any]], step: int) -> list[str]:
    rows = [row for row in rows if row["step"] == step]
    if not rows:
        return []
    worst = sorted(range(len(rows)), key=lambda index: -abs((rows[index]["weight"] or 0) - 1))[:_ROWS]
    has_terms = len({row["term"] for row in rows}) > 1
    cells = [("rank", "microbatch", "targets", "weight × N", "term" * has_terms)]
    for row in (rows[index] for index in sorted(worst)):
        weight = "" if row["weight"] is None else decimal(row["weight"])
        term = f"{row['term']}, at {row['line'].partition(': ')[0]}" * has_terms
        cells.append((str(row["rank"]), str(row["microbatch"]), f"{row['targets']:.12g}", weight, term))
    more = [f"... and {len(rows) - _ROWS} more, which --json lists."] if len(rows) > _ROWS else []
    return ["", f"Step {step}. A right step gives each of its N targets the weight 1/N.", *table(cells, ">>>><"), *more]


def audit(folder: Path) -> Audit:
    [run] = read(folder)
    if len(run.turns) < run.world:
        raise CheckError(f"{str(folder)!r} was not recorded for an audit. Make one with `truestep record --audit`.")
    pairs, precision, updates, found = match(run, run), coarsest(run.dtypes), updates_of(run), Findings()
    obstacle = ranks.obstacle(run, pairs, updates)
    ranks.judge_finite(run, found)
    if obstacle == EXCHANGE:
        found.not_checked.append("copies that drift, as experts look like copies")
    elif not found.faults:
        ranks.judge_copies(run, pairs, precision, found)
    ranks.judge_clips(run, updates, found)
    if obstacle:
        found.unweighed.append(obstacle)
        found.not_checked += [_LOST_TOO, *["whether data ranks see the same rows"] * (run.world > 1)]
        return _verdict(run, pairs, precision, [], found)
    ranks.judge_rows(updates, found)
    found.not_checked += ["leftover gradients, which show from the second step on"] * (run.steps < 2)
    return _verdict(run, pairs, precision, _weighed(run, precision, updates, found), found)


def _weighed(run: Recording, precision: Precision, updates: list[Update], found: Findings) -> list[Weighed]:
    params = {copy.names[0]: copy for copy in reversed(run.copies) if copy.steps}
    by_optimizer = collections.defaultdict(list)
    for update in updates:
        if why := solve(update, params, run, precision, found):
            found.unweighed.append(why)
            found.not_checked.append(_LOST_TOO)
        else:
            by_optimizer[update.names].append(update)
    is_gathered = not found.has("data") and ranks.is_gathered(updates)
    gathered = "every rank computes the same loss, as of a gathered batch" if is_gathered else None
    every = []
    for own in by_optimizer.values():
        steps = weights.weigh(own, found, is_alone=len(by_optimizer) == 1)
        if why := _unseen(steps) or gathered:
            found.unweighed.append(why)
            continue
        every += steps
        if not found.has("copies"):
            weights.judge_evenness(steps, run.world, found)
        if any(not weights.is_right(step) and may_hide_a_factor(step.update, params, run) for step in steps):
            found.unweighed.append(
                "the gradient sits on a limit, and the clip was not seen, so it could hide any factor"
            )
        elif not (found.has("copies") or any(map(weights.has_zeros, steps))):
            weights.judge_factor(steps, run.world, found)
    return every


def _unseen(steps: list[Weighed]) -> str | None:
    """Why the targets of a loss that counts are not known."""
    counting = [
        p.backward for step in steps for p, c in zip(step.update.passes, step.update.coefficients, strict=True) if c
    ]
    if fused := [name for backward in counting for name in backward.fused]:
        return f"the loss is fused ({some(fused)}), which hides its number of targets"
    if not all(step.judged for step in steps) or not all(backward.calls for backward in counting):
        return "a backward starts from no loss of torch's, nor from a mean or a sum, so its targets are not known"
    return None


def _line(call: Call | None) -> str | None:
    if call is None or not call.line:
        return None
    return call.line + (f" (through {call.through})" if call.through else "")


def _verdict(run: Recording, pairs: list[Pair], precision: Precision, steps: list[Weighed], found: Findings) -> Audit:
    faults, left = found.in_order(), [*dict.fromkeys(found.not_checked)]
    if found.unweighed and not faults:
        also = f" Nor checked: {'; '.join(left)}." if left else ""
        raise CheckError(
            printable(
                f"The weights of the targets were not checked: {found.unweighed[0]}.{also} The other checks found no "
                "fault. `truestep check` can compare this script with its one-process run."
            )
        )
    first = faults[0] if faults else None
    call = (first.call if first else None) or (steps[0].judged[0].call if steps else None)
    about = {
        "steps": run.steps,
        "parameters": len(pairs),
        "dtype": precision.name,
        "command": run.command,
        "ranks": run.world,
        "line": _line(call),
        "findings": [{"cause": each.cause, "step": each.step, "explanation": each.explanation} for each in faults],
        "notes": [*dict.fromkeys(found.notes)],
        "not_checked": [f"the weights of the targets, as {why}" for why in found.unweighed[:1]] + left,
        "resolution": {"weight": max((step.update.resolution for step in steps), default=None)},
        "weights": _rows(steps),
    }
    if first:
        return Audit(False, first.step, first.cause, first.explanation, first.factor, about, [])
    words = "No fault was found, but see the notes." if found.notes else "Every target has its right weight."
    return Audit(True, None, None, words, None, about, [])


def _rows(steps: list[Weighed]) -> list[dict[str, Any]]:
    """Optimizers that share a loss give it the same weights, which are listed once."""
    numbers: dict[object, int] = {}
    rows: dict[object, dict[str, Any]] = {}
    for step, term in ((each.update.step, term) for each in steps for term in each.judged):
        about = {"step": step, "term": numbers.setdefault(term.key, len(numbers) + 1), "line": term.call.line}
        for share in term.shares:
            own = {"rank": share.rank, "microbatch": share.microbatch, "targets": share.targets}
            key = step, term.key, share[:2], f"{term.weight(share):.2g}"
            rows.setdefault(key, about | own | {"weight": finite(term.weight(share))})
    return list(rows.values())
