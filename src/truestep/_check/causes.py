"""Naming the likely cause of the first step that differs. Each rule returns its words, or None if it does not fit."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from truestep._check import clips
from truestep._check.differences import SETTING_TOLERANCE, Compared, Comparison, factor_of, norm, setting_error
from truestep._check.recorder.sketch import HEAD
from truestep._check.recording import Recording
from truestep._check.rows import lost, rows_of
from truestep._check.wording import counted, decimal, factor_text, meanings, some


def _names(compared: list[Compared]) -> str:
    return some(repr(each.pair.name) for each in compared)


def _wrong(compared: list[Compared]) -> list[Compared]:
    return [each for each in compared if not each.fits()]


class Case:
    def __init__(self, now: Comparison, reference: Recording, candidate: Recording) -> None:
        self._now, self._reference, self._candidate = now, reference, candidate
        self._wrong, self._rows = _wrong(now.gradients), rows_of(now, reference, candidate)
        self._clip_is_unknown = any(clips.is_unknown(run, now.step) for run in (reference, candidate))
        self._factor = factor_of(now.gradients)
        self._is_one_factor = bool(self._factor) and all(each.fits(self._factor or 1) for each in now.gradients)

    def cause(self) -> tuple[str, str]:
        """Its key and its words. Rules that rest on an exact fit come before those that rest on circumstance."""
        rules: list[tuple[str, Callable[[], str | None]]] = [
            ("weights", self._weights),
            ("non-finite", self._non_finite),
            ("copies", self._stale_copies),
        ]
        if self._now.differs("clipped"):
            rules += [("clip", self._clip_before_unscale), ("clip", self._clip_alone)]
        if self._now.differs("gradient") or _wrong(self._now.gradient_copies):
            rules += [
                ("skip", self._skip),
                ("missing gradient", self._missing),
                ("leftover gradients", self._leftover),
                ("clip", self._clip_in_parts),
                ("copies", self._gradient_copies),
                ("clip", self._clip_as_factor),
                ("clip", self._clip_too_soon),
                ("factor", self._one_factor),
                ("factor on some", self._some_factors),
                ("data", self._data),
                ("dropout", self._dropout),
                ("clip", self._clip_that_turns),
                ("weighting", self._weighting),
            ]
        elif lost(self._now, self._rows):
            rules += [("data", self._data)]
        rules += [("copies", self._weight_copies), ("update", self._update)]
        return next((key, words) for key, rule in rules if (words := rule()) is not None)

    def of_copies(self) -> str:
        """For a run whose copies are known to disagree."""
        words = self._stale_copies() or self._gradient_copies() or self._weight_copies()
        assert words is not None
        return words

    def _text(self, factor: float) -> str:
        return factor_text(factor, self._candidate.world, self._now.precision.scale / 2)

    def _weights(self) -> str | None:
        if not (wrong := _wrong(self._now.weights)):
            return None
        if self._now.step > 1:
            return f"The weights of {_names(wrong)} were changed between two steps, and not alike in the two runs."
        apart = any(not torch.allclose(each.copy.start, each.pair.copies[0].start) for each in wrong)
        ranks = " The candidate's ranks do not even start like each other." if apart else ""
        hint = "Set the same seed on every rank before the model is built, load one checkpoint, or pass --same-weights."
        if any(len(copy.ranks) > 1 for each in wrong for copy in (each.copy, each.pair.reference)):
            hint = (
                "A model that is initialised in shards, as from the meta device, has other weights at each world size, "
                "whatever its seed. Pass --same-weights, or load one checkpoint in both runs."
            )
        return f"Different starting weights in {_names(wrong)}.{ranks} {hint}"

    def _non_finite(self) -> str | None:
        for what, compared in (("gradient", self._now.gradients), ("update", self._now.updates)):
            if bad := [each for each in compared if not each.theirs.isfinite().all()]:
                return (
                    f"A non-finite {what} (NaN or inf) in {_names(bad)}: the candidate stepped with it, where the "
                    "reference had a finite one or skipped the step."
                )
        return None

    def _stale_copies(self) -> str | None:
        if not (stale := _wrong(self._now.followers)):
            return None
        return (
            f"Copies that disagree: rank {stale[0].copy.ranks[0]} computes with {_names(stale[:1])} but does not step "
            f"it, and its weights are not those of rank {stale[0].pair.copies[0].ranks[0]}, which does. Broadcast each "
            "parameter from the rank that steps it after every step, or give every rank's optimizer all of them."
        )

    def _skip(self) -> str | None:
        ours, theirs = (
            {r: s.skips for r, s in run.seen[self._now.step].items()} for run in (self._reference, self._candidate)
        )
        if len(set(theirs.values())) > 1:
            low, high = min(theirs, key=theirs.__getitem__), max(theirs, key=theirs.__getitem__)
            return (
                f"The ranks disagree on a skip: by this step GradScaler had skipped {theirs[high]} on rank {high} and "
                f"{theirs[low]} on rank {low}. An overflow on one rank must skip the step on all."
            )
        if (mine := max(ours.values(), default=0)) != (
            other := max(theirs.values(), default=0)
        ) and not self._is_one_factor:
            return (
                f"GradScaler had skipped {counted(mine, 'step')} in the reference and {other} in the candidate, so "
                "this step is of another batch. Start both from a loss scale that does not overflow."
            )
        return None

    def _missing(self) -> str | None:
        for run, gone in (
            ("candidate", [each for each in self._wrong if not each.theirs.any()]),
            ("reference", [each for each in self._wrong if not each.ours.any()]),
        ):
            if gone:
                held = any((each.copy if run == "candidate" else each.pair.reference).steps for each in gone)
                why = "the backward pass does not reach it, or it is cleared before the step"
                why = why if held else "it is frozen, or no optimizer steps it"
                return f"A missing gradient: the {run} has none, or only zeros, for {_names(gone)}. Likely {why}."
        return None

    def _leftover(self) -> str | None:
        """Whether one run's gradient is a mix of the other's and of its own last one. A clip may have scaled both."""
        if (step := self._now.step) == 1 or not self._wrong:
            return None
        ours = torch.cat([each.ours for each in self._wrong])
        theirs = torch.cat([each.theirs for each in self._wrong])
        last = torch.cat([each.copy.at(step - 1).gradient[HEAD:] for each in self._wrong])
        for run, mixed, pure in (("candidate", theirs, ours), ("reference", ours, theirs)):
            basis, allowed = torch.stack([pure, last], dim=1), self._now.precision.tolerance * norm(mixed)
            shares = torch.linalg.pinv(basis) @ mixed
            left, alone = norm(mixed - basis @ shares), norm(mixed - pure * (pure @ mixed) / (pure @ pure))
            fitted = len(mixed) > 4 and left <= allowed and left < 0.3 * alone and alone > allowed and shares.min() > 0
            if fitted or norm(mixed - pure - last) <= min(allowed, 0.1 * norm(last)):
                return (
                    f"Gradients left over from the last step: the {run}'s gradient of {_names(self._wrong)} is this "
                    "step's plus the one before. Call zero_grad() after every step."
                )
        return None

    def _clip_before_unscale(self) -> str | None:
        if self._now.differs("gradient"):
            return None
        for name, run in (("candidate", self._candidate), ("reference", self._reference)):
            if scale := clips.before_unscale(run, self._now.step):
                return (
                    f"A clip before unscale_: the {name} clips the gradient while the loss scale of {scale:g} is still "
                    f"in it. Call scaler.unscale_(optimizer) first.{self._after_the_clip()}"
                )
        return None

    def _clip_alone(self) -> str | None:
        if self._now.differs("gradient"):
            return None
        factor = self._after_the_clip()
        words = self._clip_in_parts() or (clips.by_norm if factor else clips.by_value)(self._now)
        return (words or "A clip that differs: the gradients agree before it, and not after.") + factor

    def _after_the_clip(self) -> str:
        factor = factor_of(self._now.clipped)
        if not factor or not all(each.fits(factor) for each in self._now.clipped):
            return ""
        return f" On every gradient, candidate ÷ reference = {self._text(factor)}."

    def _clip_too_soon(self) -> str | None:
        factors = clips.factors_by_rank(self._candidate, self._now.step).values()
        apart = any(len(pair.copies) > 1 for pair in self._now.pairs) and max(factors, default=0) > 1.01 * min(
            factors, default=0
        )
        if apart or any(clip.early for clip in clips.seen_in(self._candidate, self._now.step)):
            return (
                "A clip that comes too soon: the candidate clips before its ranks or its microbatches are added up. "
                "Clip once, after the last backward and the reduction."
            )
        return None

    def _clip_in_parts(self) -> str | None:
        return clips.in_parts(self._now, self._candidate)

    def _gradient_copies(self) -> str | None:
        if not (apart := _wrong(self._now.gradient_copies)):
            return None
        first, other = apart[0].pair.copies[0], apart[0].copy
        hint = "It was not reduced: look for no_sync() on the last backward, or a forward around the wrapper."
        if first.names[0] != other.names[0]:
            hint = f"{first.names[0]!r} and {other.names[0]!r} are one tied weight, whose gradients must be summed."
        return (
            f"Copies that disagree: the gradient of {_names(apart)} is not the same on rank {first.ranks[0]} and on "
            f"rank {other.ranks[0]}. {hint}"
        )

    def _clip_as_factor(self) -> str | None:
        if not (self._is_one_factor and self._factor and self._clip_is_unknown) or clips.may_be_shared(self._now):
            return None
        words = clips.by_norm(self._now)
        # A gradient that lands on a round norm and on a round factor as well is more likely a plain factor.
        if words is None or (clips.is_constant(self._now) and meanings(self._factor, self._candidate.world, 1e-4)):
            return None
        return f"{words} On every gradient, candidate ÷ reference = {self._text(self._factor)}."

    def _one_factor(self) -> str | None:
        if not (self._is_one_factor and self._factor):
            return None
        equals = " ".join(meanings(self._factor, self._candidate.world, self._now.precision.scale / 2))
        if self._now.step > 1:
            hint = "The steps before agree: look for a short last accumulation window, or a count that varies."
        elif not 1 / 100 < abs(self._factor) < 100:
            hint = "That is the size of a loss scale: look for one that is left in, or taken out twice."
        elif "world" in equals:
            hint = "Look for a sum over ranks where a mean is meant or the reverse, or for the accumulation's divisor."
        else:
            hint = "Look at what the loss is divided by: microbatches, tokens or ranks."
        if self._now.is_clipped and not self._now.differs("clipped"):
            hint += " The clip hides it from the optimizer for now, until a step's norm is under the limit."
        return f"One factor on every gradient: candidate ÷ reference = {self._text(self._factor)}. {hint}"

    def _some_factors(self) -> str | None:
        groups: dict[float, list[Compared]] = {}
        for each in sorted(self._wrong, key=lambda each: -norm(each.ours)):
            factor = next((known for known in groups if each.fits(known)), each.factor)
            if not factor or not each.fits(factor):
                return None
            groups.setdefault(factor, []).append(each)
        # Any two single numbers are a multiple of each other.
        if not groups or (len(groups) > 1 and all(each.copy.elements == 1 for each in self._wrong)):
            return None
        listed = [f"{self._text(factor)}, on {_names(group)}" for factor, group in groups.items()]
        rest = len({each.pair.name for each in self._now.gradients} - {each.pair.name for each in self._wrong})
        more = "; and more" if len(listed) > 3 else ""
        agree = f" The other {counted(rest, 'parameter')} agree{'s' * (rest == 1)}." if rest else ""
        return (
            f"A factor on some parameters: candidate ÷ reference = {'; '.join(listed[:3])}{more}."
            f"{agree} Look for parameters that are reduced or clipped apart, such as experts or a stage."
        )

    def _data(self) -> str | None:
        if (rows := self._rows) is None or not (rows.absent or rows.extra):
            return None
        lists = [seen.rows for seen in self._candidate.seen[self._now.step].values()]
        hint = "Give both runs the same global batch: its size, the sampler, the shuffle and their seeds."
        if len(lists) > 1 and all(each == lists[0] for each in lists):
            hint = "Every rank of the candidate saw the same rows: if they are data parallel, each needs its own share."
        return f"Different data: {rows.words()}. {hint}"

    def _dropout(self) -> str | None:
        runs = {"reference": self._reference, "candidate": self._candidate}
        if drew := [name for name, run in runs.items() if any(s.random for s in run.seen[self._now.step].values())]:
            return (
                f"Dropout, or another random layer, is on in the {' and the '.join(drew)}. Its masks depend on how the "
                "batch is split, so turn it off in both runs to compare them."
            )
        return None

    def _clip_that_turns(self) -> str | None:
        if not self._clip_is_unknown:
            return None
        if words := clips.by_value(self._now):
            return words
        words = clips.by_norm(self._now)
        return (
            words and f"{words} The directions differ too, as when each rank or microbatch is clipped before the sum."
        )

    def _weighting(self) -> str:
        if self._rows is None or not self._rows.compared:
            start = "The gradients point apart. Rows were not compared, so the data may differ, or its weights may"
        else:
            start = "The same rows went in, but they are weighted differently"
        ours = math.hypot(*(norm(each.ours) for each in self._now.gradients))
        theirs = math.hypot(*(norm(each.theirs) for each in self._now.gradients))
        size = f" The candidate's norm is {decimal(theirs / ours)} of the reference's." if ours else ""
        return (
            f"{start}: look for a mean of means over ranks or microbatches with unequal token counts, or a microbatch "
            f"whose gradient is lost.{size} Other labels, another loss or batch normalisation look the same."
        )

    def _weight_copies(self) -> str | None:
        if not (apart := _wrong(self._now.weight_copies)):
            return None
        return (
            f"Copies that disagree: {_names(apart)} got the same gradient but another update on rank "
            f"{apart[0].copy.ranks[0]}. Look for optimizer settings or state that differ between the ranks."
        )

    def _update(self) -> str:
        wrong = _wrong(self._now.updates) or self._now.updates
        start, steps = "The gradients agree but the update differs", [self._now.both(each) for each in wrong]
        for ours, theirs in steps:
            errors = {name: setting_error(own, theirs.settings.get(name, own)) for name, own in ours.settings.items()}
            if changed := [name for name, error in errors.items() if error > SETTING_TOLERANCE]:
                told = (
                    f"{name} is {_setting(theirs.settings[name])} in the candidate and {_setting(ours.settings[name])} "
                    "in the reference"
                    for name in changed[:3]
                )
                if not _wrong(self._now.updates):
                    start = "The gradients agree but the optimizers are set differently, which adds up over many steps"
                return f"{start}: {'; '.join(told)}."
        if zeros := [each for each, (a, b) in zip(wrong, steps, strict=True) if a.has_gradient != b.has_gradient]:
            return (
                f"{start}: {_names(zeros)} has no gradient in one run and zeros in the other, on which an optimizer "
                "still applies weight decay and momentum."
            )
        factor = factor_of(wrong)
        hint = "Look at the optimizer's state, such as its count of steps, and at what it does with shards."
        if factor is not None and all(each.fits(factor) for each in wrong):
            return f"{start}: for {_names(wrong)}, candidate ÷ reference = {self._text(factor)}. {hint}"
        return f"{start} in {_names(wrong)}. {hint}"


def _setting(value: object) -> str:
    return ", ".join(f"{each:.7g}" for each in value) if isinstance(value, list) else str(value)
