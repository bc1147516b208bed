"""What a microbatch weighs under each count that its loss could be a mean over, and which of them its graph shows."""

from __future__ import annotations

import functools
import math
from typing import Literal, NamedTuple, TypeAlias

import torch

from truestep._reducers import Mean, Sum
from truestep.integrations import _counting, _loss_graph
from truestep.integrations._loss_graph import number_of, same

Number: TypeAlias = "torch.Tensor | float"
Result: TypeAlias = "Mean | Sum"
# "read" is what the loss's graph shows. "other labels" are shifted if the model's are not, and the other way round.
# "sized" is a sum that is divided by the configured batch size. With "each", every batch weighs the same.
Count: TypeAlias = Literal["read", "labels", "other labels", "rows", "sum", "sized", "each"]


class Weight(NamedTuple):
    """The loss times `factor` is a sum `over` so many terms. With None, sums are added up as they are."""

    factor: Number
    over: Number | None
    # Whether a term may be a mean over nothing, which is NaN though its gradient is zero.
    void: torch.Tensor | None = None

    def of(self, loss: torch.Tensor) -> Result:
        total = _counting.widened(loss) * self.factor
        if self.void is not None:
            with torch.no_grad():  # The other terms keep their gradients.
                total.masked_fill_(self.void.to(total.device) & total.isnan(), 0)
        return Sum(total) if self.over is None else Mean(total, self.over)


class Counts(NamedTuple):
    """Of one microbatch, from before `compute_loss` has popped its labels."""

    rows: int
    # The rows again where there are no integer labels.
    labels: torch.Tensor
    other_labels: torch.Tensor
    # What stock would count for `num_items_in_batch` if this were all, and what was passed.
    items: torch.Tensor
    offered: torch.Tensor | None
    # Whether it is a batch of sequences for a model that generates.
    generates: bool


class Reading:
    """What one loss shows of its count."""

    def __init__(self, loss: torch.Tensor, counts: Counts) -> None:
        self.terms, self._counts, self._device = _loss_graph.terms_of(loss), counts, loss.device
        self._targets = [count.to(loss.device) for count in _loss_graph.targets(self.terms)]
        self.form = " + ".join(sorted(term.form for term in self.terms))

    @property
    def has_targets(self) -> bool:
        return bool(self._targets) or self._is_fused

    @functools.cached_property
    def _is_fused(self) -> bool:
        return self._counts.generates and len(self.terms) == 1 and self.terms[0].is_opaque

    @functools.cached_property
    def _is_offered(self) -> bool:
        offered, items = self._counts.offered, self._counts.items
        return offered is not None and any(term.is_divided_by(by) for term in self.terms for by in (offered, items))

    @functools.cached_property
    def count(self) -> Number | None:
        if self._targets and (self._is_offered or any(term.is_entropy and term.is_mean for term in self.terms)):
            targets = functools.reduce(torch.maximum, self._targets)
            if any(term.is_entropy and term.is_mean for term in self.terms):
                return targets
            # The targets mend a wrong shift. A sum over only some of the labels is still divided by them all.
            labels, other_labels = self._counts.labels.to(self._device), self._counts.other_labels.to(self._device)
            return torch.where(targets == other_labels, targets, labels)
        if self._is_fused or self._is_offered:
            # A microbatch without a label is offered 1, and counts for nothing.
            return self._counts.items * (self._counts.labels.to(self._counts.items.device) > 0)
        return next((count for term in self.terms if (count := term.count()) is not None), None)

    def certain(self) -> Count | None:
        """The count, where it is all of the loss. A further factor may go by the batch, as its length does."""
        if len(self.terms) != 1 or self._is_fused:
            return "read" if self._is_fused else None
        (term,) = self.terms
        if not term.scalings:
            return ("read" if term.is_mean else "sum") if self._targets else None
        if len(term.scalings) > 1 or term.is_mean or (divisor := term.count()) is None:
            return None
        known = (*self._targets, self._counts.labels, self._counts.other_labels)
        return "read" if self._is_offered or any(same(divisor, count) for count in known) else None

    def is_shared(self) -> bool:
        """Whether every term is a mean over the count that was read."""
        counts = [term.count() for term in self.terms]
        return self.count is not None and all(count is not None and same(count, self.count) for count in counts)

    def weight(self, count: Count, share: float, size: float) -> Weight:
        """`share` is this microbatch's part of its batch, and `size` what a batch weighs if all weigh the same."""
        counts, device = self._counts, self._device
        void = torch.stack([counts.labels.to(device), *self._targets]).min() == 0
        if count in ("sum", "sized"):
            return Weight(1.0, None, void) if count == "sum" else Weight(size, counts.rows, void)
        if count == "each":
            return Weight(share * size, share * size, void)
        by_name = {"read": self.count, "other labels": counts.other_labels, "rows": counts.rows}
        number = counts.labels if by_name.get(count) is None else by_name[count]
        assert number is not None
        if isinstance(number, torch.Tensor):
            number = number_of(number) if number.is_cpu else number.detach().to(device)
        if count != "read" or not self._is_offered:
            return Weight(number, number, void)
        return Weight(counts.items.to(device) * (number > 0 if self._targets else 1), number, void)


class Likeness:
    """A pass without gradients has no graph to read. It takes a count that has kept in step with the one read."""

    def __init__(self) -> None:
        # Those that have, each with the read count as a multiple of it, once that has been seen.
        self._ratios: dict[Count, float | None] = {"labels": None, "other labels": None, "rows": None}

    def note(self, read: Number, counts: Counts) -> None:
        numbers: dict[Count, Number] = {
            "labels": counts.labels,
            "other labels": counts.other_labels,
            "rows": counts.rows,
        }
        for count, before in list(self._ratios.items()):
            if number := float(numbers[count]):
                self._ratios[count] = ratio = float(read) / number
                if before is not None and not math.isclose(ratio, before, rel_tol=1e-4):
                    del self._ratios[count]

    def best(self) -> Count:
        if not self._ratios:
            raise ValueError("The loss's count cannot be told without gradients.")
        return min(self._ratios, key=lambda count: self._ratios[count] not in (1, None))
