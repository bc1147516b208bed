"""How the ranks cut one batch: by which reading, at what size, and whether that must first be tried."""

from __future__ import annotations

import copy
import functools
import math
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from truestep._batch import forms
from truestep._batch.cutter import Cutter, ceil_div, largest_of
from truestep._batch.sequences import Sequences
from truestep._batch.sizer import Ladder, Sizes, class_of
from truestep._batch.tree import AS_STRUCTURE, Reading
from truestep._recovery.guard import Failure
from truestep._step.observed import code_of
from truestep._step.passes import Place
from truestep._step.plan import StepPlan
from truestep._step.switches import switches_of
from truestep._step.verdicts import Finding, Outcome, Verdict
from truestep._torch.graph import Edges

# The number of microbatches depends on these. Each rank first takes its own for everybody's, as they often are.
_LIMITS = ("rows", "row_class", "limited", "forbidden", "unit")
SHARED_KEYS = ("highest_limits", "lowest_limits", "count", "size", "tokens", "empty", "lender", "due")


class Cut:
    """All ranks take the same decisions, from what `propose` and `accept` have exchanged."""

    keys: tuple[str, ...] = (*_LIMITS, *SHARED_KEYS)
    # What a size counts.
    noun = "row"
    # Of how many microbatches the graph is searched for new terms.
    graphs_read = math.inf
    cutter: Cutter

    def __init__(self, fn: Callable[..., object], batch: Any, plan: StepPlan, sizes: Sizes, training: bool) -> None:
        self._fn, self.batch, self._plan, self._sizes, self._training = fn, batch, plan, sizes, training
        self._options = plan.options
        self.is_auto = self._options.microbatch is None
        self.readings: list[Reading] = []
        self._sizes_before: Sizes | None = None
        self._limits: Mapping[str, int] = {}
        # As last agreed: the microbatches of each rank, the most rows in a share and in a microbatch, and so on.
        self.count = self.rows = self.size = self.tokens = self.lender = self._own_count = self._unit = 0
        self.has_empty = self.has_one_row = self.is_due = self.is_forbidden = False
        # Whether it is finer than the user's own pieces.
        self.is_ours = False
        # What forbids it for this batch alone.
        self.objection: Finding | None = None
        # Whether this batch has had a trial, and one of all its rows, and whether an attempt has asked for that.
        self.was_tried = self.was_tried_in_full = self.is_doubted = False

    @functools.cached_property
    def verdict(self) -> Verdict:
        kind = forms.form(self.batch), *self.readings
        return self._plan.observed.verdicts.setdefault((self._work(), *kind), Verdict())

    def _work(self) -> object:
        modes = hash(tuple(layer.training for layer in self._plan.layers()))
        switches = switches_of(self._fn, self.batch, self._plan.observed.words)
        return code_of(self._fn), switches, self._training, modes

    def cutter_for(self, reading: int, unit: int = 1) -> Cutter:
        chosen = self.readings[min(reading, len(self.readings) - 1)]
        assert not isinstance(self._options.split, Sequences)
        return Cutter(self.batch, self._options.split, self._options.rows, chosen, unit)

    def start_agreeing(self) -> None:
        self._are_agreed = False

    def propose(self) -> dict[str, int]:
        options, smallest = self._options, self._sizes.smallest if self.is_auto else math.inf
        if not self.readings:
            self.readings = [AS_STRUCTURE] if options.split else forms.readings(self.batch, tried=options.check_cuts)
            self.cutter = self.cutter_for(self.verdict.reading if len(self.readings) > 1 else 0)
        rows = self.cutter.rows or 0
        if not self._are_agreed:
            row_class = class_of(self.cutter.row_size()) if self.is_auto else 0
            own = {"rows": rows, "row_class": row_class, "limited": rows > smallest, "forbidden": False, "unit": 1}
            if smallest < math.inf:
                self.cutter.unit = self.verdict.unit
                own |= {"forbidden": self.why_not() is not None, "unit": self.verdict.unit}
            self._limits = own
        checksum = zlib.crc32(repr(self._limits).encode())
        proposal = {**self._limits, "highest_limits": checksum, "lowest_limits": -checksum}
        size = self._limit() or options.microbatch or max(rows, 1)
        count = self._own_count = self.cutter.needs(size)
        proposal |= {"count": count, "size": size, "tokens": self.cutter.tokens(), "empty": not count}
        lender = self._plan.layout._control.index + 1 if count else 0
        return proposal | {"lender": lender, "due": options.check_cuts and self._needs_trial(count)}

    def why_not(self) -> Finding | None:
        """What on this rank forbids a cut of our own."""
        rows, unit = self.cutter.rows or 0, self.verdict.unit
        if rows > 1 and (obstacle := self.cutter.without_rows()):
            return Finding(Outcome.RAISES, obstacle)
        if rows > unit and rows % unit:
            return Finding(Outcome.RAISES, f"Its rows go in groups of {unit}, and it has {rows}.")
        return self.objection or self.verdict.forbidden

    def _limit(self) -> int:
        """The size, if memory has us cut finer than the user would. Otherwise 0."""
        if not self._limits["limited"] or self._limits["forbidden"]:
            return 0
        rows, unit, allowed = self._limits["rows"], self._limits["unit"], self._plan.allowed
        size = max((self._sizes.of(self._limits["row_class"]).size or rows) // unit, 1) * unit
        is_finer = size < rows and (self._options.split is not None or ceil_div(rows, size) > allowed(1))
        return size if is_finer else 0

    def _needs_trial(self, count: int) -> bool:
        if not (size := self._limit()):
            is_cut = count > 0 and self._plan.allowed(count) > 1
            return self.is_doubted or (is_cut and len(self.readings) > 1 and not self.was_read)
        rows, verdict = self.cutter.rows or 0, self.verdict
        if rows <= verdict.unit or self.is_doubted:
            return self.is_doubted
        self.has_one_row = rows < 2 * self._plan.allowed(ceil_div(self._limits["rows"], size)) and verdict.unit == 1
        is_stale = not verdict.is_trusted or (verdict.cuts + 1).bit_count() == 1
        return (is_stale and not self.was_tried) or (self.has_one_row and not verdict.saw_one_row)

    @property
    def was_read(self) -> bool:
        return self.was_tried or self.verdict.is_read

    def accept(self, agreed: Mapping[str, int]) -> bool:
        """False if the ranks must propose again, now that they know each other's limits."""
        if self.is_auto and agreed["rows"]:
            self._sizes.select(agreed["row_class"])
        is_settled = self._are_agreed or not agreed["limited"] or agreed["highest_limits"] == -agreed["lowest_limits"]
        self._limits, self._are_agreed = {key: agreed[key] for key in _LIMITS}, True
        if not is_settled:
            return False
        self.count = count = agreed["count"] and self._plan.allowed(agreed["count"])
        self.rows, self.lender, self.has_empty = agreed["rows"], agreed["lender"] - 1, bool(count and agreed["empty"])
        self.tokens = agreed["tokens"] * len(self._plan.layout._global.data)
        self.is_ours, self.is_due, self.is_forbidden = self._limit() > 0, bool(agreed["due"]), bool(agreed["forbidden"])
        self._unit = agreed["unit"]
        by_rows = count and largest_of(self.rows, count, self._unit)
        self.size = by_rows if self._options.split is None else count and min(agreed["size"], self.rows or 2**62)
        return True

    def _pieces_here(self) -> int:
        # A fixed size is the user's choice of pieces, on which the other ranks' rows have no bearing.
        return self.count if self.is_auto else self._own_count and self._plan.allowed(self._own_count)

    def pieces(self) -> list[Any]:
        return self.cutter.cut(count) if (count := self._pieces_here()) else []

    def in_order(self, name: str, values: list[Any], microbatches: list[Any] | None = None) -> list[Any]:
        """A `Cat`'s value from each real microbatch, as parts that concatenate in the batch's order and width.

        It is local, and gradients pass through. `microbatches` are a trial's, and by default those of `pieces`.
        """
        return values

    def without_padding(self, name: str, value: torch.Tensor, microbatch: Any) -> torch.Tensor:
        """A microbatch's `Cat`, with zeros where `in_order` will have them."""
        return value

    def put_in_order(self, joined: dict[str, list[Any]], microbatches: list[Any] | None = None) -> None:
        joined.update({name: self.in_order(name, values, microbatches) for name, values in joined.items()})

    def locate(self, failure: Failure, place: Place) -> None:
        """A collective after memory has run out, for a cut whose microbatches differ in size."""

    def refusal_after(self, failure: Failure) -> Exception | None:
        """For an error that may be the cut's doing, if the caller can do without the cut."""
        return None

    def may_have_caused_nan(self) -> bool:
        """After an attempt that was not finite. If so, the next one is cut in a way that cannot."""
        return False

    @property
    def smallest_size(self) -> str:
        size = "one row" if self.size <= 1 else f"one group of {self.size} rows"
        return "at the smallest size that split= gives" if self._options.split else f"at {size} per microbatch"

    @property
    def largest(self) -> int:
        """The most rows in one of this rank's."""
        return self.cutter.largest(count) if (count := self._pieces_here()) else 0

    @property
    def forced_size(self) -> int:
        """The size, if a lack of memory has chosen it. Otherwise 0."""
        return self.size if self.is_ours else 0

    @property
    def can_shrink(self) -> bool:
        return self.is_auto and not self.is_forbidden and self.size > self._unit

    def shrink(self) -> int:
        """Returns the new size."""
        self._keep_sizes()
        self._sizes.latest.failed(self.size)
        return self._sizes.latest.size

    def read_as(self, reading: int, *, rows: int, has_failed: bool) -> None:
        """Take another reading, under which the largest share has `rows`."""
        self.verdict.reading, self.cutter = min(reading, len(self.readings) - 1), self.cutter_for(reading)
        if self.is_auto and has_failed:
            self._keep_sizes()
            self._sizes.start_again(failed=rows)

    def _keep_sizes(self) -> None:
        self._sizes_before = self._sizes_before or copy.deepcopy(self._sizes)

    def put_sizes_back(self) -> None:
        if self._sizes_before is not None:
            vars(self._sizes).update(vars(self._sizes_before))

    def is_news(self, params: Collection[int], edges: list[Edges], counts: list[Any]) -> bool:
        """Whether an attempt on this rank has shown something that no trial has judged. `edges`: of each microbatch."""
        if not self._options.check_cuts or self._pieces_here() < 2 or self.was_tried_in_full:
            return False
        if not self.is_ours:
            fields = forms.fields_passed_whole(self.batch, self.cutter.reading) if not self._options.split else {}
            return bool(fields) and not self.was_read and len(counts) > 1 and repeated(fields, counts) is not None
        verdict = self.verdict
        has_new_edges = not all(each <= (verdict.edges or edges[0]) for each in edges)
        return (self.cutter.rows or 0) > verdict.unit and (has_new_edges or not verdict.params.issuperset(params))

    def note_reached(self, params: Collection[int], edges: list[Edges]) -> None:
        """Of the attempt that stands."""
        if self.is_ours:
            self.verdict.cuts += 1
            self.verdict.params.update(params)
            self.verdict.edges.update(*edges)

    def fitted(self, *, memory_tight: bool) -> int:
        """Returns the next size if that has changed, and otherwise 0."""
        if not self.is_auto or not self.size:
            return 0
        before = self._sizes.latest.size
        self._sizes.succeeded(self.size, Ladder(self.rows, self._plan.allowed), memory_tight=memory_tight)
        return 0 if self._sizes.latest.size == before else self._sizes.latest.size


def repeated(fields: Mapping[str, Any], counts: list[Any]) -> str | None:
    """The path of a field that every microbatch gave as its count."""
    given = {float(count) for count in counts}
    return next((path for path, field in fields.items() if given == {complex(field)} != {0}), None)
