"""Finding out what Trainer's loss is a mean over, by trying the candidates. All ranks hold the same findings."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from truestep._comm.control import Control
from truestep.integrations._trainer import window as windows
from truestep.integrations._trainer.weights import Count
from truestep.integrations._trainer.window import Batch, Window

logger = logging.getLogger("truestep")

_TOPIC = "trying what the loss counts"
_BY_LABELS: tuple[Count, ...] = ("labels", "other labels")
# Rows come before labels: where both add up, they weigh batches of one size alike.
_CANDIDATES: tuple[Count, ...] = ("read", "rows", *_BY_LABELS, "sum", "sized")
_STEPS_OF_UNEVENNESS = 20


class Form(NamedTuple):
    """A form of loss that a rank has met, and that calls for a trial or for another count."""

    name: str
    # Of its batch in the window.
    position: int
    certain: Count | None
    has_targets: bool
    has_count: bool
    is_shared: bool
    is_sized: bool


@dataclass
class Weighing:
    # The forms of loss that have been met, each with whether it has a cross-entropy. And those that needed a trial.
    met: dict[str, bool] = field(default_factory=dict)
    doubted: list[str] = field(default_factory=list)
    # Those that nothing has ruled out.
    candidates: list[Count] = field(default_factory=lambda: list(_CANDIDATES))
    # While a trial is owed, what serves meanwhile. The windows until it is tried again, and from then to the next.
    meanwhile: Count | None = None
    wait: int = 0
    patience: int = 1
    # Of the most uneven batch that was tried.
    unevenness: int = 0

    @property
    def count(self) -> Count:
        return self.meanwhile or (self.candidates[0] if self.candidates else "each")

    @property
    def forbids_cuts(self) -> bool:
        return not self.candidates

    def knows(self, name: str, certain: Callable[[], Count | None], *, has_targets: bool) -> bool:
        """Whether a loss of this form can be weighed by `count`."""
        if name in self.doubted or self.forbids_cuts:
            return True
        is_alike = name in self.met or not self.met or (has_targets and all(self.met.values()))
        if is_alike and certain() == self.count:
            self.met[name] = has_targets
            return True
        return False

    def learn(
        self, forms: list[Form | None], met: Mapping[str, bool], window: Window, control: Control, adds_up: Trial
    ) -> None:
        """From the first of the ranks' new forms. A collective."""
        form, own = next(filter(None, forms)), forms[control.index]
        self.met = {**met, form.name: form.has_targets}
        ruled_out = {"read"} if not form.has_count or (len(self.met) > 1 and not all(self.met.values())) else set()
        ruled_out.add("sum" if form.is_sized else "sized")
        self.candidates = [each for each in self.candidates if each not in ruled_out]
        if form.certain is not None and len(self.met) == 1:
            self.candidates = [form.certain]
            return
        if met.keys() - {form.name, *self.doubted}:  # These were read, and allow no other count.
            self.candidates = [each for each in self.candidates if each == self._was_read]
        self.doubted.append(form.name)
        self.meanwhile = "read" if form.is_shared and "read" in self.candidates else "each"
        has_other_form = own is not None and own.name != form.name
        position = None if has_other_form or not window else min(form.position, len(window) - 1)
        self._try(window, position, control, adds_up)

    @property
    def _was_read(self) -> Count:
        return "sum" if self.candidates == ["sum"] else "read"

    def try_again_if_due(self, window: Window, control: Control, adds_up: Trial) -> None:
        """Where a trial could not run, or its rows were too much alike to tell labels from rows. A collective then."""
        is_tied = bool(self.doubted) and "rows" in self.candidates and not set(_BY_LABELS).isdisjoint(self.candidates)
        if self.wait or not (is_tied or self.meanwhile):
            return
        steps = [_unevenness(windows.for_trial(window, at)) for at in range(len(window))]
        (most,) = control.maximum(_TOPIC, [max(steps, default=0)])
        if self.meanwhile or most > self.unevenness:
            self._try(window, steps.index(max(steps)) if steps else None, control, adds_up)

    def end_window(self) -> None:
        self.wait = max(self.wait - 1, 0)

    def _try(self, window: Window, position: int | None, control: Control, adds_up: Trial) -> None:
        inputs = None if position is None else windows.for_trial(window, position)
        has_none = position is not None and inputs is None
        cannot, uneven = control.maximum(_TOPIC, [has_none, _unevenness(inputs)])
        sample = () if inputs is None else (Batch(inputs),)
        passed = None if cannot and self.candidates else self._passing(lambda count: adds_up(count, sample), uneven)
        if passed is None:
            self.wait, self.patience = self.patience, 2 * self.patience
            return
        self.candidates, self.meanwhile, self.patience = passed, None, 1
        self.unevenness = max(self.unevenness, uneven)
        if not passed and control.index == 0:
            logger.warning("The loss does not add up over rows, so every batch weighs the same and none is cut.")

    def _passing(self, adds_up: Callable[[Count], bool | None], uneven: int) -> list[Count] | None:
        """A trial that fails takes many passes, so none is run whose verdict follows from the others."""
        passed: list[Count] = []
        for count in self.candidates:
            verdict: bool | None
            if passed == ["read"] and uneven >= _STEPS_OF_UNEVENNESS // 2:
                break
            if count in _BY_LABELS and "rows" in self.candidates and (not uneven or "read" in passed):
                verdict = "rows" in passed
            elif passed and (count in ("sum", "sized") or (count == "other labels" and "labels" in passed)):
                verdict = False
            elif (verdict := adds_up(count)) is None:
                return None
            passed += [count] * verdict
        return passed

    def saved(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def loaded(cls, saved: Mapping[str, Any]) -> Weighing:
        weighing = cls(**saved)
        numbers = weighing.wait, weighing.patience, weighing.unevenness
        if not {*weighing.candidates, weighing.count} <= set(get_args(Count)) or {*map(type, numbers)} != {int}:
            raise TypeError(f"the count is {saved!r}")
        # The script may have changed its loss since. Trying what was found is enough to tell.
        if weighing.doubted and weighing.candidates and not weighing.meanwhile:
            weighing.meanwhile, weighing.wait = weighing.count, 0
        return weighing


Trial = Callable[[Count, Window], "bool | None"]


def _unevenness(inputs: Any) -> int:
    return math.ceil(_STEPS_OF_UNEVENNESS * windows.unevenness(inputs))
