"""What the ranks do after a failed attempt: cut finer, spill, give up the wide sums, or raise and say why."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable
from typing import Any

import torch

from truestep._batch import forms
from truestep._errors import StepError, name_ranks
from truestep._precision.long_sums import SHORT
from truestep._recovery.guard import Failure
from truestep._step.cut import Cut
from truestep._step.passes import IN_THE_OBJECTIVE, Place
from truestep._step.plan import StepPlan
from truestep._step.spilling import Mark, Spilling
from truestep._step.verdicts import Finding, Outcome

logger = logging.getLogger("truestep")
_TOPIC = "looking for more memory"


class Remedies:
    """For one batch. Every rank calls the same methods, which are collectives."""

    def __init__(self, cut: Cut, spilling: Spilling, plan: StepPlan, topic: str, training: bool) -> None:
        self._cut, self._spilling, self._plan, self._topic, self._training = cut, spilling, plan, topic, training
        self._control = plan.layout._control
        self.retries = self._objective_failures = 0
        # Whether an objective runs between two passes, and so beside no activations.
        self.objective_runs_alone = False
        # How the batch ran out of memory in the user's own pieces, and in which of them on this rank.
        self.failed_whole: tuple[Failure, list[Mark]] | None = None
        self._what_failed = self._words = ""

    def apply(self, failure: Failure, microbatches: Callable[[], tuple[list[Any], list[Any]]], place: Place) -> None:
        """Returns only if another attempt may do better."""
        cut = self._cut
        if failure.parted and cut.is_ours and not cut.is_forbidden and not failure.interrupted:
            return self.forbid_cut(Finding(Outcome.RAISES, failure.cause.message))
        if not failure.out_of_memory or failure.interrupted:
            raise cut.refusal_after(failure) or self._in_our_words(failure)
        if failure.reached_outside:
            raise StepError(
                f"Out of memory on {_where(failure)}, and the batch cannot be run again: loss_fn communicates with "
                "ranks outside the layout's group. Do that before the step, or pass a group= that has them."
            ) from failure.error
        self.retries += 1
        phase = self._control.gather(_TOPIC, place.phase)[self._control.ranks.index(failure.cause.rank)]
        self._objective_failures += phase == IN_THE_OBJECTIVE
        if self._objective_failures > 1:
            raise torch.OutOfMemoryError(
                f"The objective itself does not fit in memory on {_where(failure)}, so no cut can help. Make the "
                "batch or the values that it is given smaller, or checkpoint it in parts. "
                f"{failure.cause.message}"
            ) from failure.error
        if phase == IN_THE_OBJECTIVE and self.objective_runs_alone:
            return None  # A cut would free nothing, so it is only tried once more.
        cut.locate(failure, place)
        rows = f" at {cut.size} {cut.noun}{'s' * (cut.size != 1)}" if cut.rows else ""
        self._what_failed = f"Out of memory on {_where(failure)}{rows} while {self._topic}"
        self._words = f" It failed {phase}, with {failure.cause.message}"
        # A schedule holds several microbatches at once.
        held = slice(None) if self._plan.pipeline is not None else slice(place.index, place.index + 1)
        with self._control.raise_on_all(_TOPIC):
            suspects = self._spilling.not_spilled([*itertools.chain(*microbatches())], cut.cutter.reading, held)
        if cut.is_auto and not cut.is_ours:
            self.failed_whole = failure, suspects
        if cut.can_shrink:
            self._log(
                logging.WARNING, f"{self._what_failed}: microbatches now hold at most {cut.shrink()}.{self._words}"
            )
        elif self._may_have_more_rows():
            cut.is_doubted = True
        else:
            self._spill_or_raise(failure, suspects)
        return None

    def _may_have_more_rows(self) -> bool:
        """Whether a batch that seems to be one row can be read in another way, which no trial has judged."""
        cut = self._cut
        if not cut.is_auto or cut.rows > 1 or not self._plan.options.check_cuts:
            return False
        return bool(self._control.maximum(_TOPIC, [len(cut.readings) > 1 and not cut.was_read])[0])

    def forbid_cut(self, finding: Finding) -> None:
        """The batch runs in the user's own pieces. If it has failed in those, they spill at once."""
        cut = self._cut
        cut.objection, cut.is_forbidden = finding, True
        if finding.outcome not in cut.verdict.logged and cut.rows > 1:
            cut.verdict.logged.add(finding.outcome)
            self._log(logging.WARNING, f"The batch will not be cut while {self._topic}. {finding.reason}")
        if self.failed_whole is not None:
            self._spill_or_raise(*self.failed_whole)

    def after_agreeing(self) -> bool:
        """False if the ranks have just learnt that the size is no remedy, and must agree again."""
        cut = self._cut
        if not cut.is_forbidden or self.failed_whole is None or self._spilling.rounds:
            return True
        self.forbid_cut(self._objection() or Finding(Outcome.RAISES))
        return False

    def _spill_or_raise(self, failure: Failure, suspects: list[Mark]) -> None:
        cut, plan = self._cut, self._plan
        if not self._control.maximum(_TOPIC, [not self._spilling.add(failure, suspects)])[0]:
            if not plan.observed.has_logged_spill:
                plan.observed.has_logged_spill = True
                spills = "from now on, microbatches as large spill their saved tensors"
                self._log(logging.WARNING, f"{self._what_failed}: {spills}.{self._words}")
        elif self._training and cut.count > SHORT and plan.any_in_16_bits and plan.wide_sums_fit:
            plan.wide_sums_fit = False  # They are the last thing that can be given up.
        elif not cut.is_auto and not plan.options.spill:
            raise failure.exception(f'Lower microbatch={plan.options.microbatch}, or pass "auto".')
        else:
            raise torch.OutOfMemoryError(self._why_nothing_fits(failure)) from failure.error

    def _why_nothing_fits(self, failure: Failure) -> str:
        cut, spilling = self._cut, self._spilling
        own = None if failure.error is None else spilling.obstacle if spilling.obstacle is not None else True
        told = [each for each in self._control.gather(_TOPIC, own) if each is not None]
        obstacle = next((each for each in told if isinstance(each, str)), None)
        start = f"The batch does not fit in memory on {_where(failure)}"
        spilled = ", with its saved tensors spilled" if obstacle is None else ""
        ending = " ".join(
            filter(None, [obstacle, "" if obstacle and obstacle in failure.cause.message else failure.cause.message])
        )
        objection = self._objection() if cut.is_forbidden and cut.rows > 1 else None
        if objection is not None:
            size = "microbatch=1" if objection.outcome == Outcome.UNTRIED else "a fixed microbatch="
            return (
                f"{start} uncut{spilled}, and a cut could change the result. {objection.reason} Pass split= to cut it "
                f"in a way that is right, objective= for a loss of the whole batch, or {size} to accept the "
                f"cut. {ending}"
            )
        if not cut.is_auto:
            return f'{start}{spilled}. Lower microbatch={self._plan.options.microbatch}, or pass "auto". {ending}'
        advice = "Shorten the rows, checkpoint activations or shard the model further."
        return f"{start} even {cut.smallest_size}{spilled}. {advice} {ending}"

    def _objection(self) -> Finding | None:
        told = self._control.gather(_TOPIC, self._cut.why_not())
        return next((Finding(Outcome(outcome), reason) for outcome, reason in filter(None, told)), None)

    def _in_our_words(self, failure: Failure) -> BaseException:
        is_spent = isinstance(failure.error, RuntimeError) and "backward through the graph a second" in str(
            failure.error
        )
        if is_spent and (reason := forms.spent_graph(self._cut.batch)):
            error = ValueError(f"The batch cannot be cut, nor run again. {reason}")
            error.__cause__ = failure.error
            return error
        return failure.exception()

    def after_fitting(self, *, memory_tight: bool) -> None:
        if size := self._cut.fitted(memory_tight=memory_tight):
            why = "The allocator keeps emptying its cache" if memory_tight else "Memory has sufficed"
            message = f"{why} while {self._topic}: microbatches now hold at most {size}."
            self._log(logging.WARNING if memory_tight else logging.INFO, message)

    def _log(self, level: int, message: str) -> None:
        if self._control.index == 0:
            logger.log(level, "%s", message)


def _where(failure: Failure) -> str:
    return name_ranks([cause.rank for cause in failure.causes])
