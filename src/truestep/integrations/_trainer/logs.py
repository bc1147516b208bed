"""What Trainer logs beside its loss."""

from __future__ import annotations

from truestep._report import Report

_STATISTICS = ("grad_zeros", "grad_nonfinite", "grad_norms/")


class Logs:
    """Of the steps since the last line, so that none that was retried or skipped goes unseen."""

    def __init__(self) -> None:
        self._numbers: dict[str, float] = {}

    def add(self, report: Report) -> None:
        numbers = self._numbers
        numbers["microbatch"] = report.microbatch or 0
        numbers["retries"] = numbers.get("retries", 0) + report.retries
        numbers["skips"] = numbers.get("skips", 0) + (not report.applied)
        if report.spilled:
            numbers["spilled"] = max(numbers.get("spilled", 0), report.spilled)
        if report.loss_scale != 1:
            numbers["loss_scale"] = report.loss_scale
        if report.stats is not None:
            numbers |= {name: value for name, value in report.as_dict().items() if name.startswith(_STATISTICS)}

    def take(self) -> dict[str, float]:
        numbers, self._numbers = self._numbers, {}
        return numbers
