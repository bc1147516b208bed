"""Running some rows whole and in parts, keeping nothing, and comparing the two. All ranks run equally many passes."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import torch

from truestep._batch import forms, tree
from truestep._batch.cutter import Cutter, Pair
from truestep._recovery import generators, spill
from truestep._recovery.guard import Done, Failure, Guard
from truestep._recovery.noise import Noise
from truestep._recovery.snapshot import Snapshot
from truestep._step import evidence, microbatches, transport
from truestep._step.cut import repeated
from truestep._step.evidence import Evidence, Kind
from truestep._step.passes import Passes, Watch
from truestep._step.rehearsal import rehearse, with_gradients
from truestep._step.results import LocalResults
from truestep._step.run import Run
from truestep._step.verdicts import Finding, Outcome
from truestep._torch.dynamo import uncompiled

T = TypeVar("T")
TOPIC = "trying a cut"
# Where draws are held. The first is a usual one, and the others take both sides of all but the rarest tosses.
_QUANTILES = (0.6, 0.025, 0.975)
# Passes on each side with their products rounded another way, before a difference is believed.
_DISTURBED = 4
COUPLES = "So the loss couples rows or goes by their position, or a field only looks as if it went by row."
_BATCH_NORM = "The model has a BatchNorm in training mode, whose statistics are those of one microbatch."


class Way(enum.Enum):
    PLAIN = enum.auto()
    SPILLED = enum.auto()
    NO_GRADIENTS = enum.auto()


class PassFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.out_of_memory = failure.out_of_memory
        self.reason = f"On a part of the batch, it fails with {failure.cause.message.rstrip('.')}."


class Trial:
    """Of one batch. `reached` collects the parameters whose gradients were compared."""

    def __init__(self, fn: Callable[..., object], run: Run, guard: Guard) -> None:
        self._fn, self._run, self._plan, self._guard = fn, run, run.plan, guard
        self._control = run.plan.layout._control
        self.reached: set[int] = set()
        self.had_gradients = False
        layers = run.plan.layers()
        self._generators = generators.find([fn, *layers, *{type(layer).forward: 0 for layer in layers}])
        # The latest pass that raised something else than an out-of-memory error.
        self.failure: Failure | None = None
        # Code that runs for the first time may draw what it then keeps, as a lazy layer does.
        self._is_warm = not self._any(run.is_first_call)
        self._way = Way.PLAIN if run.training else Way.NO_GRADIENTS
        self._borrowed, self._spent_graph = None, forms.spent_graph(run.cut.batch)

    def of(
        self, cutter: Cutter, size: int, *, turn: int | None, quick: bool = False, thorough: bool = False
    ) -> Finding:
        """On a piece of `size` rows, or of the most that fit. `turn` chooses it, and None takes all pieces.

        `quick` believes the first difference, and needs gradients. `thorough` holds the noise at several values.
        """
        self._cutter, self._quick, self._thorough = cutter, quick, thorough
        for rung, way in self._rungs(size, *self._control.maximum(TOPIC, [cutter.unit])):
            self._way = way
            try:
                finding = self._of_pair(functools.partial(cutter.pair, rung, turn=turn))
                if finding.outcome == Outcome.SAME_VALUES and turn is not None:
                    finding = self._of_pair(functools.partial(cutter.pair, rung, turn=None))
            except PassFailed as failed:
                if failed.out_of_memory or (self._run.training and self._way == Way.NO_GRADIENTS):
                    continue
                return Finding(Outcome.RAISES, failed.reason)
            return finding
        return Finding(
            Outcome.UNTRIED, "Not even two rows fit, so there is no telling whether a cut changes the result."
        )

    def of_values(self, pair: Callable[[], Pair]) -> Finding:
        """Without gradients, in which many more rows fit."""
        self._way, self._thorough = Way.NO_GRADIENTS, False
        try:
            return self._of_pair(pair)
        except PassFailed:
            return Finding(Outcome.UNTRIED)

    def runs_one_row(self, cutter: Cutter) -> bool:
        self._way = Way.PLAIN if self._run.training else Way.NO_GRADIENTS
        try:
            pieces = self._value(self._guard.run(lambda: cutter.pair(2, turn=0).parts[-1:], self._run.release))
            self._borrow(pieces)
            self._pass(pieces, self._noise(_QUANTILES[0], constant=False))
        except PassFailed:
            return False
        return True

    def _rungs(self, size: int, unit: int) -> Iterator[tuple[int, Way]]:
        usual, groups = Way.PLAIN if self._run.training else Way.NO_GRADIENTS, size // unit
        may_spill = self._run.training and not self._any(self._plan.options.spill is False or not spill.is_possible())
        if groups > 1 or not may_spill:
            yield max(groups, 2) * unit, usual
        for power in range((groups - 1).bit_length() - 1, 0, -1):
            yield 2**power * unit, usual
        if may_spill:
            yield 2 * unit, Way.SPILLED
        if self._run.training and not self._quick:
            yield 2 * unit, Way.NO_GRADIENTS

    def _of_pair(self, make: Callable[[], Pair]) -> Finding:
        pair = self._value(self._guard.run(make, self._run.release))
        if self._is_moot(pair):
            return Finding(Outcome.UNTRIED, "It has no two rows that could be parted.")
        self._borrow(pair.parts)
        if not self._is_warm:
            self._warm_up(pair)
            self._is_warm = True
        best = Outcome.SAME_VALUES
        for quantile in _QUANTILES:
            finding, drew = self._at(pair, quantile)
            if not finding.outcome.allows:
                return finding
            best = min(best, finding.outcome)
            if not drew or (best == Outcome.SAME and not self._thorough):
                break
        return Finding(best)

    def _is_moot(self, pair: Pair) -> bool:
        return not self._any(len(pair.whole) != len(pair.parts))

    def _warm_up(self, pair: Pair) -> None:
        self._pass(pair.parts[-1:], None)

    def _borrow(self, pieces: list[Any]) -> None:
        if self._run.cut.has_empty:
            last = pieces[-1] if pieces else None
            self._borrowed = transport.lend(self._plan.layout, last, lender=self._run.cut.lender)

    def _at(self, pair: Pair, quantile: float) -> tuple[Finding, bool]:
        """With draws held at one quantile. Also returns whether there were any."""
        held = self._noise(quantile)
        try:
            whole = self._pass(pair.whole, held)
        except PassFailed as failed:
            if failed.out_of_memory or not self._keeps_shapes() or not self._any(held.drew):
                raise
            return self._under_noise(pair, quantile, constant=False), True  # A constant may leave a mask empty.
        has_batch_norm = self._any(whole.noise.saw_batch_norm)
        try:
            parts = self._pass(pair.parts, self._noise(quantile))
        except PassFailed as failed:
            if failed.out_of_memory:
                raise
            by_norm = Finding(Outcome.DIFFERS, _BATCH_NORM)
            return by_norm if has_batch_norm else Finding(Outcome.RAISES_IN_PARTS, failed.reason), False
        one, other = whole.noise, parts.noise
        facts = [
            one.drew or one.escaped,
            one.escaped or other.escaped or one.shapes != other.shapes,
        ]
        drew, is_loose = map(bool, self._control.maximum(TOPIC, facts))
        finding = self._known_cause(whole, parts)
        if finding is None:
            # Noise that goes by a row's place cannot be measured away, and BatchNorm needs no measuring.
            rounds = 0 if is_loose or has_batch_norm or self._quick else _DISTURBED
            finding = self._compare(pair, whole, parts, functools.partial(self._noise, quantile), rounds, list(Kind))
        if has_batch_norm:
            finding = Finding(Outcome.DIFFERS, _BATCH_NORM) if finding.outcome <= Outcome.DIFFERS else finding
        elif is_loose and finding.outcome in (Outcome.DIFFERS, Outcome.MISCOUNTS):
            finding = self._under_noise(pair, quantile, constant=not self._any(one.gave_up))
        elif drew and finding.outcome == Outcome.SAME_VALUES and self._keeps_shapes():
            finding = self._under_noise(pair, quantile, constant=False)
        elif drew and finding.outcome == Outcome.SAME and self._keeps_shapes():
            # Constants hide what draws decide between rows: sorted, they leave each row in its place.
            with contextlib.suppress(PassFailed):
                finding = exchanged if not (exchanged := self._exchange(pair, quantile)).outcome.allows else finding
        return finding, drew or is_loose

    def _known_cause(self, whole: Evidence, parts: Evidence) -> Finding | None:
        found = None
        fields = (
            {} if self._plan.options.split else forms.fields_passed_whole(self._run.cut.batch, self._cutter.reading)
        )
        if len(parts.counts) > len(whole.counts) and (path := repeated(fields, whole.counts + parts.counts)):
            reason = (
                f"The count is {path}, which every microbatch gets whole. Count the microbatch's own rows or tokens."
            )
            found = Finding(Outcome.REPEATS_COUNT, reason)
        elif whole.reached_graph and self._spent_graph:
            found = Finding(Outcome.DIFFERS, self._spent_graph)
        return self._worst(found and (-found.outcome, 0.0, found.reason))

    def _keeps_shapes(self) -> bool:
        """Whether a row is as wide on both sides, so that free noise is the same in distribution."""
        return True

    def _under_noise(self, pair: Pair, quantile: float, *, constant: bool) -> Finding:
        """For noise that cannot be held. The exchange sees any coupling, and several seeds any other large change."""
        if not (finding := self._exchange(pair, quantile)).outcome.allows:
            return finding
        noise = functools.partial(self._noise, quantile, constant=constant, vary=True)
        whole, parts = (self._pass(side, noise()) for side in pair)
        return self._compare(pair, whole, parts, noise, _DISTURBED, list(Kind))

    def _exchange(self, pair: Pair, quantile: float) -> Finding:
        """Under any noise that one seed repeats, AB and BA give what AA and BB give, unless rows are coupled."""
        pairs = self._value(self._guard.run(lambda: list(map(self._cutter.exchanged, pair.whole)), self._run.release))
        mixed = Pair([one for each in pairs for one in each.whole], [one for each in pairs for one in each.parts])
        if not self._any(bool(mixed.whole)):
            return Finding(Outcome.SAME_VALUES)
        noise = functools.partial(self._noise, quantile, constant=False)
        crossed, doubled = (self._pass(side, noise()) for side in mixed)
        if self._any(crossed.noise.shapes != doubled.noise.shapes or crossed.noise.drew_by_values):
            return Finding(Outcome.SAME_VALUES)  # How much is drawn depends on the rows, so no seed repeats it.
        return self._compare(mixed, crossed, doubled, noise, _DISTURBED, (Kind.COUNT, Kind.VALUE, Kind.GRADIENT))

    def _compare(
        self,
        pair: Pair,
        first: Evidence,
        second: Evidence,
        noise: Callable[..., Noise],
        rounds: int,
        kinds: Collection[Kind],
    ) -> Finding:
        facts = [round(max(first.noise.rounding, second.noise.rounding) * 2**30), self._plan.observed.saw_fp16]
        rounding, saw_fp16 = self._control.maximum(TOPIC, facts)
        differ = functools.partial(
            evidence.differences, rounding=rounding / 2**30, may_overflow=self._plan.in_fp16 or bool(saw_fp16)
        )
        firsts, seconds = [first], [second]
        found = {key: each for key, each in differ(firsts, seconds).items() if each.kind in kinds}
        if self._any(any(kind == Kind.ATTRIBUTE for kind, _ in found)):
            carried = differ(firsts, [self._pass(pair.whole * 2, noise())])
            found = {key: each for key, each in found.items() if each.kind != Kind.ATTRIBUTE or key in carried}
        for seed in range(1, rounds + 1):
            if not self._any(bool(found)):
                break
            firsts.append(self._pass(pair.whole, noise(disturb=seed)))
            seconds.append(self._pass(pair.parts, noise(disturb=seed + rounds)))
            found = {key: each for key, each in differ(firsts, seconds).items() if key in found}
        worst = min(found.values(), default=None)
        outcome = Outcome.MISCOUNTS if worst and worst.kind == Kind.COUNT else Outcome.DIFFERS
        reason = worst and self._explain(worst.text)
        if finding := self._worst(worst and (-outcome, worst.order, reason or "")):
            return finding
        if self._any(first.is_blind):
            return Finding(Outcome.SAME_VALUES)
        self.reached |= first.reached
        self.had_gradients |= first.has_gradient
        return Finding(Outcome.SAME if first.has_gradient or self._way == Way.NO_GRADIENTS else Outcome.SAME_VALUES)

    def _explain(self, difference: str) -> str:
        return f"Between some rows run whole and the same rows in parts, {difference}. {COUPLES}"

    def _worst(self, own: tuple[int, float, str] | None) -> Finding | None:
        told = [each for each in self._control.gather(TOPIC, own) if each] if self._any(own is not None) else []
        return Finding(Outcome(-min(told)[0]), min(told)[2]) if told else None

    def _noise(self, quantile: float, *, constant: bool = True, disturb: int = 0, vary: bool = False) -> Noise:
        devices, own = self._run.devices(), self._generators
        return Noise(devices, quantile, constant=constant, disturb=disturb, vary=vary, generators=own)

    def _pass(self, pieces: list[Any], noise: Noise | None) -> Evidence:
        """A rank with fewer pieces than another pads, as in a step."""
        plan, run, way = self._plan, self._run, self._way
        count = plan.allowed(self._control.maximum(TOPIC, [len(pieces)])[0])
        padded = pieces + [pieces[-1] if pieces else self._borrowed] * (count - len(pieces))

        @contextlib.contextmanager
        def around(_: int) -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                stack.enter_context(spill.Spill().saving() if way == Way.SPILLED else contextlib.nullcontext())
                stack.enter_context(noise.around_microbatch() if noise else contextlib.nullcontext())
                yield

        def work(copies: list[Any], snapshots: list[Snapshot]) -> Evidence:
            results, self._call_log = LocalResults(plan.layout), self._guard.call_log
            leaves: list[torch.Tensor] = _in_place_of_graphs(padded, copies) if self._spent_graph else []
            take = functools.partial(run.take, results)
            passes = Passes(
                plan, self._guard.call_log, snapshots, take, len(pieces), Watch.OPERATORS, around, run.context
            )
            with with_gradients(way != Way.NO_GRADIENTS):
                with noise.held() if noise else uncompiled():
                    microbatches.run(self._fn, copies, plan, passes)
                run.cut.put_in_order(results.joined, pieces)
                found = evidence.of_pass(plan, noise or self._noise(0.5), results, snapshots[0], training=run.training)
            found.reached_graph = any(leaf.grad is not None for leaf in leaves)
            return found

        with generators.put_back(self._generators):
            found = self._value(rehearse(run, self._guard, TOPIC, lambda: padded, work))
        found.share(plan, TOPIC)
        return found

    def _value(self, outcome: Done[T] | Failure) -> T:
        if isinstance(outcome, Done):
            return outcome.value
        if outcome.interrupted or outcome.reached_outside:
            raise outcome.exception()
        self.failure = None if outcome.out_of_memory else outcome
        raise PassFailed(outcome)

    def _any(self, fact: bool) -> bool:
        return bool(self._control.maximum(TOPIC, [fact])[0])


def _in_place_of_graphs(pieces: list[Any], copies: list[Any]) -> list[torch.Tensor]:
    """The copies of the fields that carry a graph."""
    pairs = zip(tree.tensors(tuple(pieces)).values(), tree.tensors(tuple(copies)).values(), strict=True)
    return [copy for field, copy in pairs if field.grad_fn is not None]
