"""Each call of an optimizer over all ranks, and the coefficient of every backward in its gradient."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from truestep._check import clips
from truestep._check.audit import fit
from truestep._check.audit.findings import Finding, Findings
from truestep._check.recorder.precision import Precision
from truestep._check.recorder.sketch import HEAD, SQUARES
from truestep._check.recording import Backward, Call, Copy, Recording, Turn
from truestep._check.wording import counted, decimal, percent, some


class Pass(NamedTuple):
    rank: int
    backward: Backward


@dataclasses.dataclass(eq=False)
class Update:
    step: int
    # The names of the optimizer's parameters.
    names: tuple[str, ...]
    turns: dict[int, Turn]
    # Those that reached the parameters since their last step.
    passes: list[Pass]
    # By rank, the loss calls of that time which no backward reached.
    unreached: dict[int, list[Call]]
    # One for each pass, once they are known, and how far rounding may have moved them.
    coefficients: list[float] = dataclasses.field(default_factory=list)
    error: float = 0.0
    # The least share by which a weight must be off to show.
    resolution: float = 0.0
    # Whether passes were thrown away for an overflow.
    overflowed: bool = False


def updates_of(run: Recording) -> list[Update]:
    """The ranks call their optimizers in one order."""
    reached = {
        rank: {call.number for turn in turns for backward in turn.backwards for call in backward.calls}
        for rank, turns in run.turns.items()
    }
    updates, last = [], dict[str, int]()
    for index, at_once in enumerate(zip(*run.turns.values(), strict=False)):
        steps = {name: step for turn in at_once for name, step in turn.steps.items()}
        start = max(last.get(name, 0) for name in steps)
        last |= dict.fromkeys(steps, index + 1)
        since = {rank: turns[start : index + 1] for rank, turns in run.turns.items()}
        passes = [Pass(rank, each) for rank, turns in since.items() for turn in turns for each in turn.backwards]
        passes = [
            each for each in passes if each.backward.obstacle or not steps.keys().isdisjoint(each.backward.gradients)
        ]
        unreached = {
            rank: [call for turn in turns for call in turn.calls if call.number not in reached[rank]]
            for rank, turns in since.items()
        }
        turns = dict(zip(run.turns, at_once, strict=True))
        updates.append(Update(max(steps.values()), tuple(sorted(steps)), turns, passes, unreached))
    return updates


def solve(update: Update, params: dict[str, Copy], run: Recording, precision: Precision, found: Findings) -> str | None:
    """Fill in its coefficients, or say why they cannot be known."""
    if any(turn.in_backward for turn in update.turns.values()):
        return "the optimizer steps inside the backward"
    if not update.passes:
        return "no backward() reached the optimizer's parameters, as when torch.autograd.grad makes the gradients"
    copies = [params[name] for name in update.names]
    target = torch.stack([copy.at(update.step).unclipped[HEAD:] for copy in copies])
    nothing = torch.zeros_like(target[0])
    each = (torch.stack([p.backward.gradients.get(name, nothing) for name in update.names]) for p in update.passes)
    local = torch.stack([*each], dim=-1)
    is_finite = local.isfinite().all(0).all(0)
    local[..., ~is_finite] = 0
    columns = local.flatten(0, 1)
    if not (target.isfinite().all() and columns.any()):
        return "the gradient is zero or not finite"
    if not fit.is_determined(columns):
        numbers = counted(int(columns.any(1).sum()), "number")
        return f"a step's {counted(len(update.passes), 'backward')} are too many for this model's sketch of {numbers}"
    last = _last(update, copies) if update.step > 1 else torch.zeros_like(target)
    share = _share_left_over(last.flatten(), columns, target.flatten(), run.world)
    target = target - share * last
    coefficients, error, is_plain, has_twins = fit.fit(columns, target.flatten())
    noise = _noise(copies, update.step, precision)
    if why := _misfit(update, local * coefficients, target, noise, precision):
        found.faults += _factor_on_some(update, local, target, noise, run.world, precision)
        found.faults += _leftover(update, _left_over_in(update, local, target + share * last, last, precision))
        return why
    found.faults += _leftover(update, update.names if share else ())
    if error > 0.5:
        return f"a step's {counted(len(update.passes), 'backward')} are too many to tell apart in {precision.name}"
    if has_twins:
        found.not_checked.append("the share of each backward among those whose gradients are equal")
    skips = [max((seen.skips for seen in run.seen[n].values()), default=0) for n in (update.step - 1, update.step)]
    update.coefficients, update.overflowed = (
        (coefficients * is_finite).tolist(),
        not is_finite.all() or skips[1] > skips[0],
    )
    update.error = max(0.0 if is_plain else error, precision.scale / 3, 1e-3)
    update.resolution = max(update.error, error)
    return None


def may_hide_a_factor(update: Update, params: dict[str, Copy], run: Recording) -> bool:
    copies = [params[name] for name in update.names]
    return clips.is_unknown(run, update.step) and clips.sits_on_limit(run, copies, update.step)


def _share_left_over(last: torch.Tensor, columns: torch.Tensor, target: torch.Tensor, world: int) -> float:
    if not (last.any() and (share := fit.share_of(last, columns, target))):
        return 0.0
    # What is left over is reduced and divided with the rest. Another share is a filter that someone has built.
    largest = float(fit.fit(columns, target - share * last).coefficients.max())
    return share if any(math.isclose(share, usual, rel_tol=0.1) for usual in (1, largest, largest * world)) else 0.0


def _left_over_in(
    update: Update, local: torch.Tensor, target: torch.Tensor, last: torch.Tensor, precision: Precision
) -> list[str]:
    """By parameter, as when zero_grad() is called on a module that lacks some of the optimizer's."""
    names = []
    for name, own, whole, rest in zip(update.names, local, target, target - last, strict=True):
        if own.any() and fit.is_determined(own) and fit.share_of(whole - rest, own, whole):
            misfit = (rest - own @ fit.fit(own, rest).coefficients).norm()
            names += [name] if misfit < precision.scale * rest.norm() else []
    return names


def _last(update: Update, copies: list[Copy]) -> torch.Tensor:
    return torch.stack([copy.at(update.step - 1).gradient[HEAD:] for copy in copies]).nan_to_num(0.0, 0.0, 0.0)


def _leftover(update: Update, names: Sequence[str]) -> list[Finding]:
    words = (
        f"Gradients left over from the last step: the gradient of {some(map(repr, names))} is this step's plus the one "
        "before. Call the optimizer's zero_grad() after every step."
    )
    return [Finding("leftover gradients", update.step, words)] if names else []


def _noise(copies: list[Copy], step: int, precision: Precision) -> torch.Tensor:
    """For each parameter, the size of a gradient that is all rounding."""
    elements = torch.tensor([copy.elements for copy in copies], dtype=torch.float64, device="cpu")
    squares = sum(float(copy.at(step).unclipped[SQUARES]) for copy in copies)
    return precision.noise * (squares * elements / elements.sum()).sqrt()


def _is_off(weighed: torch.Tensor, target: torch.Tensor, noise: torch.Tensor, precision: Precision) -> torch.Tensor:
    """By parameter. `weighed` has each backward's gradient of each, times its coefficient."""
    sizes = torch.maximum(target.norm(dim=1), weighed.norm(dim=(1, 2)))
    is_off: torch.Tensor = (target - weighed.sum(-1)).norm(dim=1) > precision.scale * sizes + noise
    return is_off


def _misfit(
    update: Update, weighed: torch.Tensor, target: torch.Tensor, noise: torch.Tensor, precision: Precision
) -> str | None:
    if not (is_off := _is_off(weighed, target, noise, precision)).any():
        return None
    fitted = weighed.sum(-1)
    errors = (target - fitted).norm(dim=1) / torch.maximum(target.norm(dim=1), fitted.norm(dim=1))
    worst = [index for index in errors.argsort(descending=True).tolist() if is_off[index]]
    return (
        f"the gradient of {some(repr(update.names[index]) for index in worst)} is no weighted sum of the backwards' "
        f"gradients, by up to {percent(float(errors[worst[0]]))}. It is changed after the backward, as by a "
        "compression, a mask or a term that is added"
    )


def _factor_on_some(
    update: Update, local: torch.Tensor, target: torch.Tensor, noise: torch.Tensor, world: int, precision: Precision
) -> list[Finding]:
    """Whether each gradient is a multiple of the backwards' sum, and some are the world size times the others."""
    total = local.sum(-1)
    factors = ((total * target).sum(1) / total.square().sum(1)).nan_to_num(0.0)
    if world == 1 or _is_off(local * factors[:, None, None], target, noise, precision).any():
        return []
    clear = {name: float(factors[at]) for at, name in enumerate(update.names) if target[at].norm() > 10 * noise[at]}
    least = min(clear.values(), default=0.0)
    smaller, larger = (
        [name for name, factor in clear.items() if math.isclose(factor, ratio * least, rel_tol=0.03)]
        for ratio in (1, world)
    )
    if not larger or len(larger) + len(smaller) != len(clear):
        return []
    few, factor = (larger, float(world)) if len(larger) <= len(smaller) else (smaller, 1 / world)
    words = (
        f"A factor on some parameters: the gradient of {some(map(repr, few))} is {decimal(factor)} times what the "
        f"others' weights give, which the world size ({world}) explains. Look for parameters that are reduced apart."
    )
    return [Finding("factor on some", update.step, words, factor=factor)]
