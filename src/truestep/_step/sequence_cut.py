"""How the ranks cut one batch under `Sequences`: at what budget of tokens, and what must first be tried."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from truestep._batch import forms, row_order
from truestep._batch.sequence_cutter import Change, Costs, SequenceCutter, Stakes, costs_of
from truestep._batch.sequences import Refused, Sequences, Traits, traits_of
from truestep._batch.sizer import Sizes
from truestep._batch.token_rows import TokenRows
from truestep._recovery.guard import Failure
from truestep._step.cut import SHARED_KEYS, Cut
from truestep._step.passes import Place
from truestep._step.plan import StepPlan
from truestep._step.verdicts import Finding, Verdict
from truestep._torch.graph import Edges

# The plan depends on these, as on a `Cut`'s limits.
_LIMITS = ("keeps_shape", "forbidden")
_IF_FINER, _NOW = 1, 2


def costs_under(plan: StepPlan, traits: Traits) -> Costs:
    return costs_of(
        on_cpu=all(device.type == "cpu" for device in (plan.layout._copies.device, *plan.devices)),
        gathers_weights=plan.gathers_weights,
        skips_other_sequences=traits.skips_other_sequences,
    )


class SequenceCut(Cut):
    """`size` is the most tokens in a microbatch of any rank."""

    keys = (*_LIMITS, *SHARED_KEYS, "rows", "ours", "sorts", "mute")
    noun = "token"
    graphs_read = 1  # Every healthy step is cut.
    cutter: SequenceCutter

    def __init__(self, fn: Callable[..., object], batch: Any, plan: StepPlan, sizes: Sizes, training: bool) -> None:
        super().__init__(fn, batch, plan, sizes, training)
        assert isinstance(plan.options.split, Sequences)
        self.sequences = plan.options.split
        # Whether any rank regroups its rows, and whether a parameter was reached that no trial has judged.
        self.sorts = self.has_new_params = False
        # Whether a trial has judged all of this batch's changes, because an attempt asked for it.
        self.was_doubted = False
        # The tokens of the microbatch that ran out of memory: 0 if it cannot be cut, and None before a failure.
        self._failed: int | None = None
        self._failures = 0
        # Whether any rank has a row without a label, and whether this batch has been found to need its own order.
        self._has_mute = self._keeps_shape = False

    @functools.cached_property
    def _traits(self) -> Traits:
        return traits_of(self._plan.layers())

    @functools.cached_property
    def _table(self) -> TokenRows:
        return TokenRows(self.batch, self.sequences, has_decoder=self._traits.has_decoder)

    @functools.cached_property
    def verdict(self) -> Verdict:
        kind = forms.form(self.batch), frozenset(self._table.fields), self.sequences
        return self._plan.observed.verdicts.setdefault((self._work(), *kind), Verdict())

    def propose(self) -> dict[str, int]:
        plan, options, sequences = self._plan, self._options, self.sequences
        if not self._are_agreed:
            keeps_shape = self._keeps_shape or self._traits.goes_by_width or bool(self.verdict.mixes_ranks)
            self._limits = {"keeps_shape": int(keeps_shape), "forbidden": int(self.why_not() is not None)}
        costs = costs_under(plan, self._traits)
        is_free = not any(self._limits.values())
        cutter = self.cutter = SequenceCutter(self._table, sequences, costs, sorts=is_free, parts=is_free)
        cutter.cap = min(filter(None, [options.microbatch, sequences._ceiling]), default=0)
        found = 0 if self._limits["forbidden"] or not self.is_auto else self._sizes.tokens.size
        count = cutter.needs(min(filter(None, [cutter.cap, found]), default=0))
        self._own_count, changes = count, cutter.changes()
        is_cut = count > plan.allowed(len(self._table.batches) or 1) or Change.PARTING in changes
        checksum = zlib.crc32(repr(self._limits).encode())
        return {
            **self._limits,
            **{"highest_limits": checksum, "lowest_limits": -checksum, "sorts": cutter.sorts},
            **{"rows": cutter.rows or 0, "count": count, "size": cutter.largest(count), "tokens": cutter.tokens()},
            **{"empty": not count, "lender": plan.layout._control.index + 1 if count else 0},
            "mute": cutter.sorts and any(cutter.is_mute),
            "ours": bool(changes) if cutter.sorts else is_cut and self.is_auto,
            "due": _NOW if self.is_doubted else self._urgency(changes),
        }

    def _urgency(self, changes: Mapping[Change, Stakes]) -> int:
        """Another rank, or a schedule, may have this one cut finer than it would."""
        if self.was_tried or not self._options.check_cuts or self._limits["forbidden"]:
            return 0
        if self.untried(changes):
            return _NOW if self.cutter.sorts or self.is_auto or Change.PARTING in changes else 0
        return _IF_FINER * (
            self._plan.layout._control.size > 1 and bool(self.untried(self.cutter.changes(finest=True)))
        )

    def untried(self, changes: Mapping[Change, Stakes]) -> list[Change]:
        """Or tried where much less was at stake. A term may also start after a warm-up."""
        tried, is_stale = self.verdict.changes, (self.verdict.cuts + 1).bit_count() == 1 and not self._failures
        return [
            change
            for change, stakes in changes.items()
            if is_stale or change not in tried or tried[change].raised_by(stakes) != tried[change]
        ]

    def why_not(self) -> Finding | None:
        return self.objection or self.verdict.forbidden

    def accept(self, agreed: Mapping[str, int]) -> bool:
        is_settled = self._are_agreed or agreed["highest_limits"] == -agreed["lowest_limits"]
        self._limits, self._are_agreed = {key: agreed[key] for key in _LIMITS}, True
        if not is_settled:
            return False
        allowed = self._plan.allowed
        self.count = count = agreed["count"] and allowed(agreed["count"])
        self.rows, self.lender, self.has_empty = agreed["rows"], agreed["lender"] - 1, bool(count and agreed["empty"])
        self.tokens, self.size = agreed["tokens"] * len(self._plan.layout._global.data), agreed["size"]
        self.sorts, self.is_forbidden, self._failed = bool(agreed["sorts"]), bool(agreed["forbidden"]), None
        self.is_ours, self._has_mute = bool(agreed["ours"]) or (self.sorts and count > 1), bool(agreed["mute"])
        self.is_due = agreed["due"] == _NOW or (agreed["due"] == _IF_FINER and count > 1 and self.is_ours)
        is_free = self.cutter.sorts or (self.is_ours and self.is_auto)
        self.cutter.refine(count if is_free else self._own_count and allowed(self._own_count))
        return True

    def _pieces_here(self) -> int:
        return len(self.cutter.pieces)

    @property
    def largest(self) -> int:
        """In tokens. An adapter's users count rows, also in the steps for which it has turned `Sequences` on."""
        rows = max((len(piece.rows) for piece in self.cutter.pieces), default=0)
        return rows if self.sequences._ceiling else super().largest

    def in_order(self, name: str, values: list[Any], microbatches: list[Any] | None = None) -> list[Any]:
        cutter, seen = self.cutter, self.verdict.results.setdefault(name, row_order.Seen())
        if microbatches is None:
            is_as_given = cutter.pieces == self._table.as_given() and len(cutter.pieces) == 1
            pieces = [] if is_as_given else cutter.pieces
        else:
            pieces = [cutter.tried[id(each)][1] for each in microbatches if id(each) in cutter.tried]
        if not pieces or not (cutter.sorts or not self._table.is_padded):
            return values
        return row_order.in_order(name, values, pieces, self._table.rows, seen, fills=microbatches is None)

    def without_padding(self, name: str, value: torch.Tensor, microbatch: Any) -> torch.Tensor:
        mask, seen = microbatch.get(self.sequences.mask), self.verdict.results.get(name)
        return row_order.masked(value, mask) if mask is not None and seen and seen.is_per_token else value

    def locate(self, failure: Failure, place: Place) -> None:
        """A long row that fails alone says nothing about the budget, and neither does a small one that fails late."""
        pieces, tokens = self.cutter.pieces, 0
        sizes = [piece.tokens * (len(self.cutter.halves(piece)) > 1) for piece in pieces]
        if failure.error is not None and not pieces:
            tokens = self.size * (self.rows > 1 and self._failures < 3)
        elif failure.error is not None:
            own = sizes[min(place.index, len(sizes) - 1)]
            is_one = self._plan.pipeline is None and place.phase.startswith("in the")
            tokens = own if is_one and (place.index < 2 or not own) else max(sizes)
        (self._failed,) = self._plan.layout._control.maximum("looking for more memory", [tokens])
        self.size = self._failed or self.size

    def refusal_after(self, failure: Failure) -> Exception | None:
        """A trial has seen only a few shapes, and a model may fail on others."""
        is_regrouped_for_adapter = self.sequences._ceiling and self.sorts and self.is_ours
        if not is_regrouped_for_adapter or failure.interrupted or failure.reached_outside:
            return None
        refusal = Refused(f"On sorted and trimmed rows, the step fails with {failure.cause.message.rstrip('.')}.")
        refusal.finding, refusal.__cause__ = str(refusal), failure.exception()
        return refusal

    def may_have_caused_nan(self) -> bool:
        """Sorting may leave a microbatch with no label, where a mean that is taken by hand has a gradient of 0/0."""
        is_suspect = self._has_mute and self.is_ours
        self._keeps_shape |= is_suspect
        return is_suspect

    @property
    def forced_size(self) -> int:
        return self._sizes.tokens.size if self.is_auto else 0

    @property
    def can_shrink(self) -> bool:
        return self.is_auto and not self.is_forbidden and bool(self._failed)

    def shrink(self) -> int:
        self._keep_sizes()
        self._sizes.tokens.failed(self.size, again=self._failures > 0)
        self._failures += 1
        self.was_tried = False  # The next plan may change what this one left alone.
        return self._sizes.tokens.size

    @property
    def smallest_size(self) -> str:
        return "at one sequence per microbatch"

    def is_news(self, params: Collection[int], edges: list[Edges], counts: list[Any]) -> bool:
        verdict = self.verdict
        if not self._options.check_cuts or not self.is_ours or self.was_tried_in_full or not self.cutter.changes():
            return False
        self.has_new_params = not verdict.params.issuperset(params)
        has_new_edges = bool(verdict.edges) and not self.was_doubted and not set().union(*edges) <= verdict.edges
        return self.has_new_params or has_new_edges

    def fitted(self, *, memory_tight: bool) -> int:
        budget = self._sizes.tokens
        before = budget.size
        if self.is_auto and self.size:
            budget.succeeded(self.size, memory_tight=memory_tight)
        return 0 if budget.size == before else budget.size
