"""Which of the candidate's parameters is which of the reference's."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from typing import NamedTuple

import torch

from truestep._check.recorder.errors import CheckError
from truestep._check.recorder.precision import coarsest
from truestep._check.recorder.sketch import HEAD, PEAK, SQUARES
from truestep._check.recording import Copy, Recording
from truestep._check.wording import some

# From each copy of the candidate's to the reference's parameter.
Mapping = dict[Copy, Copy]


class Pair(NamedTuple):
    reference: Copy
    copies: list[Copy]
    # Copies on ranks that compute with the parameter and leave its training to others.
    followers: list[Copy]

    @property
    def name(self) -> str:
        return self.reference.names[0]


def weight_tolerance(*copies: Copy) -> float:
    """Weights that were made alike differ by a cast at most."""
    return max(coarsest(copy.dtype for copy in copies).epsilon, 1e-6)


def _close(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    return not float((first - second)[HEAD:].norm()) > tolerance * float(first[HEAD:].norm())


def _start_alike(first: Copy, second: Copy) -> bool:
    return _close(first.start, second.start, weight_tolerance(first, second))


def match(reference: Recording, candidate: Recording) -> list[Pair]:
    """By name where that works. Pipeline stages number their layers afresh, so otherwise by starting weights."""
    params = _distinct(reference)
    named = _by_name(params, candidate.copies)
    tries = [named]
    if _unmatched(named, params, candidate.copies) != ([], []) or _strangers(named):
        tries.append(_by_value(params, candidate.copies, named))
    best = min(tries, key=lambda each: (sum(map(len, _unmatched(each, params, candidate.copies))), _strangers(each)))
    absent, extra = _unmatched(best, params, candidate.copies)
    if absent or extra:
        raise CheckError(_mismatch(absent, extra, params))
    return [_pair(param, copies) for param, copies in _gathered(best, params).items() if copies]


def _gathered(mapping: Mapping, params: list[Copy]) -> dict[Copy, list[Copy]]:
    found: dict[Copy, list[Copy]] = {param: [] for param in params}
    for copy, param in mapping.items():
        found[param].append(copy)
    return found


def _pair(param: Copy, copies: list[Copy]) -> Pair:
    """A rank may keep the other stages' layers without using them. Those are no copies."""
    if not (trained := [copy for copy in copies if copy.steps]):
        return Pair(param, copies, [])
    trainers = {rank for copy in trained for rank in copy.ranks}
    return Pair(param, trained, [copy for copy in copies if copy.watched and trainers.isdisjoint(copy.ranks)])


def _strangers(mapping: Mapping) -> int:
    return sum(not _start_alike(param, copy) for copy, param in mapping.items())


def _unmatched(mapping: Mapping, params: list[Copy], copies: list[Copy]) -> tuple[list[Copy], list[Copy]]:
    """Of the trained ones. A frozen teacher or a running average on one side is no difference."""
    covered = set(mapping.values())
    absent = [param for param in params if param.steps and param not in covered]
    return absent, [copy for copy in copies if copy.steps and copy not in mapping]


def _distinct(reference: Recording) -> list[Copy]:
    """One copy of each of the reference's parameters. Those that disagree are different ones, but on replicas."""
    tolerance, others = coarsest(reference.dtypes).tolerance, set(map(id, disputed(reference)))
    trained = {(copy.names[0], copy.shape) for copy in reference.copies if copy.steps}
    groups: dict[object, list[Copy]] = collections.defaultdict(list)
    params = []
    for copy in reference.copies:
        if copy.elements == 0 or id(copy) in others or (not copy.steps and (copy.names[0], copy.shape) in trained):
            continue
        # A weight tied across stages has two names, but all biases start as zeros.
        squares = float(copy.start[SQUARES])
        constant = abs(float(copy.start[PEAK]) ** 2 * copy.elements - squares) <= 1e-9 * squares
        group = groups[copy.shape, copy.names[0] if constant else f"{squares:.9e}"]
        twin = next((other for other in group if other.ranks != copy.ranks and _agree(other, copy, tolerance)), None)
        if twin is None:
            group.append(dataclasses.replace(copy, names=copy.names.copy()))
            params.append(group[-1])
        else:
            twin.names += [name for name in copy.names if name not in twin.names]
    return params


def replicas(run: Recording) -> list[list[tuple[Copy, Copy]]]:
    """For each set of ranks that holds the same model as an earlier one, its copies beside that one's.

    Stages and experts may have the same names too. But they do not all start alike, and either some of their
    gradients agree, or they are given another's activations.
    """
    tolerance = coarsest(run.dtypes).tolerance
    held: dict[tuple[int, ...], list[Copy]] = collections.defaultdict(list)
    for copy in run.copies:
        held[copy.ranks] += [copy] if copy.steps and copy.elements else []
    firsts: dict[object, list[Copy]] = {}
    found = []
    for ranks, copies in held.items():
        first = firsts.setdefault(tuple((copy.names[0], copy.shape) for copy in copies), copies)
        both = [] if first is copies else list(zip(first, copies, strict=True))
        staged = both and any(run.seen[1][rank].is_later_stage for rank in (*ranks, *first[0].ranks))
        agree = {_close(a.at(1).gradient, b.at(1).gradient, tolerance) for a, b in both if a.at(1).gradient.any()}
        if both and (all(_start_alike(a, b) for a, b in both) or (not staged and len(agree) == 1)):
            found.append(both)
    return found


def disputed(run: Recording) -> list[Copy]:
    """The copies that disagree with their first replica's."""
    tolerance = coarsest(run.dtypes).tolerance
    return [copy for both in replicas(run) for first, copy in both if not _agree(first, copy, tolerance)]


def _agree(first: Copy, second: Copy, tolerance: float) -> bool:
    steps = range(1, max(len(first.steps), len(second.steps)) + 1)
    return _start_alike(first, second) and all(
        _close(first.at(n).gradient, second.at(n).gradient, tolerance) for n in steps
    )


def _by_name(params: list[Copy], copies: list[Copy]) -> Mapping:
    """As they are, or without what all names of a side start with, such as a LightningModule's `model.`."""
    tries = [_named(params, copies, ours, theirs) for ours in _prefixes(params) for theirs in _prefixes(copies)]
    return max(tries, key=len)


def _prefixes(copies: list[Copy]) -> list[str]:
    levels = zip(*(copy.names[0].split(".")[:-1] for copy in copies if copy.steps), strict=False)
    common = (f"{level[0]}." for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))
    return list(itertools.accumulate(common, initial=""))


def _named(params: list[Copy], copies: list[Copy], ours: str, theirs: str) -> Mapping:
    index = collections.defaultdict(list)
    for param in params:
        for name in param.names:
            index[name.removeprefix(ours), param.shape].append(param)
    mapping = {}
    for copy in copies:
        found = next(filter(None, (index.get((name.removeprefix(theirs), copy.shape)) for name in copy.names)), [])
        if len(found) == 1 and copy.elements:
            mapping[copy] = found[0]
    return mapping


def _starting_alike(params: list[Copy], copies: list[Copy]) -> dict[Copy, list[Copy]]:
    by_shape = collections.defaultdict(list)
    for param in params:
        by_shape[param.shape].append(param)
    starts = {shape: torch.stack([param.start[HEAD:] for param in same]) for shape, same in by_shape.items()}
    options = {}
    for copy in (copy for copy in copies if copy.shape in starts and copy.elements):
        near = (starts[copy.shape] - copy.start[HEAD:]).norm(dim=1) <= 0.02 * copy.start[HEAD:].norm()
        options[copy] = [p for p in itertools.compress(by_shape[copy.shape], near.tolist()) if _start_alike(p, copy)]
    return options


def _splits(name: str) -> list[tuple[str, str]]:
    """A module's prefix and the rest, innermost module first."""
    cuts = [0, *(index + 1 for index, char in enumerate(name) if char == ".")]
    return [(name[:cut], name[cut:]) for cut in reversed(cuts)]


def _by_value(params: list[Copy], copies: list[Copy], named: Mapping) -> Mapping:
    """Biases and norms all start alike. They go with their module's other weights, or else by their first gradient."""
    options = _starting_alike(params, copies)
    renamed: dict[tuple[int, str], str] = {}
    for copy, [param] in ((copy, alike) for copy, alike in options.items() if len(alike) == 1):
        for prefix, rest in _splits(copy.names[0]):
            if f".{param.names[0]}".endswith(f".{rest}"):
                renamed[copy.ranks[0], prefix] = param.names[0].removesuffix(rest)
    mapping: Mapping = {}
    used: set[tuple[Copy, int]] = set()
    for copy, alike in options.items():
        rank = copy.ranks[0]
        guesses = [renamed[rank, own] + rest for own, rest in _splits(copy.names[0]) if (rank, own) in renamed]
        pool = next(filter(None, ([p for p in alike if guess in p.names] for guess in guesses)), alike)
        scores = {p: ((p, rank) not in used, round(_cosine(p, copy), 3), named.get(copy) is p) for p in pool}
        best = max(scores, key=scores.__getitem__, default=named.get(copy))
        if best is not None:
            mapping[copy] = best
            used.add((best, rank))
    return mapping


def _cosine(first: Copy, second: Copy) -> float:
    a, b = first.at(1).gradient[HEAD:], second.at(1).gradient[HEAD:]
    if not (a.any() or b.any()):
        return 1.0
    return float((a @ b / (a.norm() * b.norm())).nan_to_num(0.0))


def _listed(copies: list[Copy]) -> str:
    return some((f"{copy.names[0]!r} {list(copy.shape)}" for copy in copies), most=5)


def _mismatch(absent: list[Copy], extra: list[Copy], params: list[Copy]) -> str:
    lines = ["The two models have different parameters."]
    lines += [f"  Only in the reference: {_listed(absent)}"] if absent else []
    lines += [f"  Only in the candidate: {_listed(extra)}"] if extra else []
    uses = collections.Counter(param.names[0] for param in params)
    if any(uses[param.names[0]] > 1 for param in absent):
        lines.append("The reference's own ranks disagree on some of these. Take a one-process run as the reference.")
    elif {param.names[0] for param in absent} & {copy.names[0] for copy in extra}:
        lines.append("If the ranks cut plain tensors by hand, the pieces cannot be put together: make them DTensors.")
    else:
        lines.append("Parameters under other names are matched if they start from the same weights.")
    return "\n".join(lines)
