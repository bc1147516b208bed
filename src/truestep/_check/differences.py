"""Measuring one step of every parameter against what rounding allows."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from truestep._check.matching import Pair, weight_tolerance
from truestep._check.recorder.precision import Precision, coarsest
from truestep._check.recorder.sketch import FAINT, HEAD, SQUARES
from truestep._check.recording import Copy, Taken

WHOLE_MODEL = "(whole model)"
# How much more than the weights themselves the gradients may move, when rounding has moved the weights apart.
_SENSITIVITY = 4
# Copies come out of one reduction, so they agree more closely than two runs do.
_COPIES = 0.1
# These may take many steps to show in the weights, so they are compared as numbers. One may be held in float32.
_SLOW_SETTINGS = ("weight_decay", "momentum", "betas", "eps")
SETTING_TOLERANCE = 1e-6


@dataclasses.dataclass(frozen=True)
class Difference:
    parameter: str
    step: int
    # "weights", "gradient", "clipped", "update" or "copies".
    what: str
    # The L2 distance over the reference's norm, and the most that counts as rounding.
    error: float
    allowed: float
    # Candidate ÷ reference, by least squares.
    factor: float | None
    # Those that hold the candidate's worst copy.
    ranks: tuple[int, ...]

    @property
    def differs(self) -> bool:
        return not self.error <= self.allowed

    @property
    def excess(self) -> float:
        if math.isnan(self.error) or (self.error and not self.allowed):
            return math.inf
        return self.error and self.error / self.allowed


class Compared(NamedTuple):
    """One sketch of a candidate's copy beside the reference's."""

    pair: Pair
    copy: Copy
    ours: torch.Tensor
    theirs: torch.Tensor
    # As a distance.
    allowed: float

    @property
    def factor(self) -> float | None:
        return factor_of([self])

    def fits(self, factor: float = 1.0) -> bool:
        return norm(self.theirs - factor * self.ours) <= abs(factor) * self.allowed

    def difference(self, step: int, what: str) -> Difference:
        size = norm(self.ours) or norm(self.theirs) or 1.0
        error, factor = norm(self.theirs - self.ours) / size, None if what == "copies" else self.factor
        return Difference(self.pair.name, step, what, error, self.allowed / size, factor, self.copy.ranks)


def norm(values: torch.Tensor) -> float:
    return float(values.norm())


def factor_of(compared: list[Compared]) -> float | None:
    squares = sum(float(each.ours @ each.ours) for each in compared)
    factor = sum(float(each.ours @ each.theirs) for each in compared) / squares if squares else math.nan
    return factor if math.isfinite(factor) else None


def setting_error(ours: object, theirs: object) -> float:
    """Relative, between two values of an optimizer's setting."""
    if not (isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs)):
        return float(ours != theirs)
    return float(max((abs(b - a) / abs(a or b) for a, b in zip(ours, theirs, strict=True) if a != b), default=0))


def _worst(differences: list[Difference]) -> list[Difference]:
    worst: dict[tuple[str, str], Difference] = {}
    for each in differences:
        if (key := (each.parameter, each.what)) not in worst or each.excess > worst[key].excess:
            worst[key] = each
    return list(worst.values())


class Comparison:
    """One step. `earlier` is the step before, whose rounding this one inherits.

    `gradients` are from before the clip, unless that is not `known` of both runs. `clipped` are the optimizer's.
    """

    def __init__(self, pairs: list[Pair], precision: Precision, earlier: Comparison | None, *, known: bool) -> None:
        self.pairs, self.precision, self.earlier = pairs, precision, earlier
        self.step: int = earlier.step + 1 if earlier else 1
        self._slack: float = earlier._slack + _SENSITIVITY * earlier._drift() if earlier else 0.0
        self._worst_error: dict[Copy, float] = earlier._worst_error.copy() if earlier else {}
        self._faint: dict[Copy, float] = earlier._faint.copy() if earlier else {}
        # An optimizer that steps less often than another has fewer steps in a recording.
        every = [(pair, copy) for pair in pairs for copy in pair.copies]
        trained = [(pair, copy) for pair, copy in every if self._is_recorded(pair.reference, copy)]
        self.weights = [self._weights(*each) for each in (trained if earlier else every)]
        self.gradients = self.clipped = self._gradients(trained, lambda taken: taken.gradient)
        self.is_clipped = known and not all(
            taken.unclipped.equal(taken.gradient) for each in self.clipped for taken in self.both(each)
        )
        if self.is_clipped:
            self.gradients = self._gradients(trained, lambda taken: taken.unclipped)
        self.updates = [self._update(each) for each in self.clipped]
        self.gradient_copies, self.weight_copies = _copies(self.clipped), _copies(self.updates)
        self.followers = [each for pair in pairs for each in self._followers(pair)]
        kinds = {"weights": self.weights, "gradient": self.gradients, "update": self.updates}
        kinds["clipped"] = self.clipped if self.is_clipped else []
        kinds["copies"] = self.gradient_copies + self.weight_copies + self.followers
        found = [each.difference(self.step, what) for what, compared in kinds.items() for each in compared]
        self.differences = _worst(found) + self._whole_model()

    @property
    def least_error(self) -> float:
        """The relative error in a gradient that would have shown."""
        return self.precision.tolerance + self._slack

    @property
    def least_factor(self) -> float:
        """How far from 1 a factor on the whole gradient must be to show."""
        return self.precision.scale + self._slack

    def _is_recorded(self, param: Copy, copy: Copy) -> bool:
        counts = len(param.steps), len(copy.steps)
        return min(counts) >= self.step or (min(counts) == 0 and max(counts) >= self.step)

    def both(self, compared: Compared) -> tuple[Taken, Taken]:
        return compared.pair.reference.at(self.step), compared.copy.at(self.step)

    def differs(self, what: str) -> bool:
        return any(each.differs for each in self.differences if each.what == what)

    def _drift(self) -> float:
        """How far this step's updates took the two models apart, for their size."""
        apart = sum(norm(each.theirs - each.ours) ** 2 for each in self.updates)
        size = sum(float(self.both(each)[0].after[SQUARES]) for each in self.updates)
        return math.sqrt(apart / size) if size else 0.0

    def _weights(self, pair: Pair, copy: Copy) -> Compared:
        """The starting weights, and later what was done to them between two steps."""
        ours, theirs = (each.at(self.step).before[HEAD:] for each in (pair.reference, copy))
        allowed = weight_tolerance(pair.reference, copy) * math.sqrt(
            float(pair.reference.at(self.step).before[SQUARES])
        )
        if self.earlier:
            old, their_old = (each.at(self.step - 1).after[HEAD:] for each in (pair.reference, copy))
            # Weights that are clamped or normalised between steps take their earlier differences with them.
            allowed += 2 * norm(their_old - old)
            theirs = theirs - (their_old - old)
        return Compared(pair, copy, ours, theirs, allowed)

    def _followers(self, pair: Pair) -> list[Compared]:
        """The weights of each copy that its rank does not train, beside those of a trained one."""
        trained = pair.copies[0]
        if len(trained.steps) < self.step:
            return []
        before, found = trained.at(self.step).before, []
        for copy in pair.followers:
            # Of a rank's several optimizers, only one is in step with that which trains this parameter.
            if sketches := copy.watched.get(self.step):
                nearest = min(sketches, key=lambda each: norm((each - before)[HEAD:]))
                allowed = weight_tolerance(trained, copy) * math.sqrt(float(before[SQUARES]))
                found.append(Compared(pair, copy, before[HEAD:], nearest[HEAD:], allowed))
        return found

    def _gradients(self, trained: list[tuple[Pair, Copy]], pick: Callable[[Taken], torch.Tensor]) -> list[Compared]:
        stepped = [pair.reference for pair in self.pairs if len(pair.reference.steps) >= self.step]
        squares = sum(float(pick(param.at(self.step))[SQUARES]) for param in stepped)
        typical = math.sqrt(squares / max(sum(param.elements for param in stepped), 1))
        return [self._gradient(pair, copy, pick, typical) for pair, copy in trained]

    def _gradient(self, pair: Pair, copy: Copy, pick: Callable[[Taken], torch.Tensor], typical: float) -> Compared:
        ours, theirs = (pick(each.at(self.step))[HEAD:] for each in (pair.reference, copy))
        relative = self.least_error
        noise = (self.precision.noise + self._slack) * typical * math.sqrt(copy.elements)
        size = math.sqrt(float(pick(pair.reference.at(self.step))[SQUARES]))
        compared = Compared(pair, copy, ours, theirs, relative * size)
        # Noise does not point the reference's way, so a multiple of a gradient is wrong however small both are.
        factor = compared.factor
        if factor and copy.elements >= 16 and compared._replace(allowed=min(relative, 0.1) * norm(ours)).fits(factor):
            return compared
        return compared._replace(allowed=compared.allowed + noise)

    def _update(self, gradient: Compared) -> Compared:
        (ours, theirs), (pair, copy) = self.both(gradient), gradient[:2]
        error = gradient.difference(self.step, "gradient").error
        error = self._worst_error[copy] = max(self._worst_error.get(copy, 0.0), error if error < math.inf else 0.0)
        faint = max(float(ours.gradient[FAINT]), float(theirs.gradient[FAINT])) / copy.elements
        faint = self._faint[copy] = max(self._faint.get(copy, 0.0), faint)
        relative, size = self.least_error, norm(ours.update)
        # A gradient that differs is reported itself, and earns the update no allowance.
        if gradient.fits() and ours.settings.get("optimizer") == "SGD":
            relative += 2 * error
        elif gradient.fits():
            # Adam and its kin divide by the gradient's size, so an element that is noise moves as far as any other.
            relative += 4 * math.sqrt(error) + (4 * math.sqrt(faint) if error else 0.0)
        if gradient.fits() and error > 0.25:
            # Both gradients are noise, and the reference's may be exactly zero.
            size = max(size, norm(theirs.update))
        return Compared(pair, copy, ours.update, theirs.update, relative * size + self._rounding(gradient))

    def _rounding(self, compared: Compared) -> float:
        """What storing the weights may do to an update."""
        epsilon = coarsest([compared.pair.reference.stored, compared.copy.stored]).epsilon
        return max(epsilon, 1e-14) * math.sqrt(float(self.both(compared)[0].after[SQUARES]))

    def _whole_model(self) -> list[Difference]:
        """Sizes, which rounding changes much less than it does directions, and the optimizer's settings themselves."""
        found = []
        for what, compared in (("gradient", self.gradients), ("clipped", self.clipped if self.is_clipped else [])):
            if (factor := factor_of(compared)) is not None:
                found.append(Difference(WHOLE_MODEL, self.step, what, abs(factor - 1), self.least_factor, factor, ()))
        ours = math.hypot(*(norm(each.ours) for each in self.updates))
        theirs = math.hypot(*(norm(each.theirs) for each in self.updates))
        if ours:
            allowed = max(self.precision.tolerance, 0.05) + math.hypot(*map(self._rounding, self.updates)) / ours
            found.append(
                Difference(WHOLE_MODEL, self.step, "update", abs(theirs / ours - 1), allowed, theirs / ours, ())
            )
        if not any(each.differs for each in found) and (ratio := self._rate_ratio()) is not None:
            found.append(Difference(WHOLE_MODEL, self.step, "update", abs(ratio - 1), self.precision.scale, ratio, ()))
        if not any(each.differs for each in found) and (error := self._settings_error()):
            found.append(Difference(WHOLE_MODEL, self.step, "update", error, SETTING_TOLERANCE, None, ()))
        return _worst(found)

    def _settings_error(self) -> float:
        errors = [
            setting_error(ours.settings[name], theirs.settings[name])
            for ours, theirs in map(self.both, self.updates)
            if ours.has_gradient and ours.settings.get("optimizer") == theirs.settings.get("optimizer")
            for name in _SLOW_SETTINGS
            if name in ours.settings and name in theirs.settings
        ]
        return max(errors, default=0.0)

    def _rate_ratio(self) -> float | None:
        """The farthest from 1. In 16-bit weights a small update is lost in rounding, and only this shows."""
        ratios = []
        for ours, theirs in map(self.both, self.updates):
            rate, their_rate = ours.settings.get("lr"), theirs.settings.get("lr")
            if rate and their_rate and rate[0] and ours.settings["optimizer"] == theirs.settings["optimizer"]:
                ratios += [their_rate[0] / rate[0]] if ours.has_gradient else []
        worst = max(ratios, key=lambda ratio: abs(ratio - 1), default=1.0)
        return None if worst == 1 else float(worst)


def _copies(compared: list[Compared]) -> list[Compared]:
    """Each of the candidate's copies beside its first."""
    first: dict[Copy, Compared] = {}
    found = []
    for each in compared:
        if (model := first.setdefault(each.pair.reference, each)) is not each:
            found.append(each._replace(ours=model.theirs, allowed=_COPIES * each.allowed))
    return found
