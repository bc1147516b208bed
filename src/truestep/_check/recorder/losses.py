"""The script's loss calls: where each is made, how many targets it has, and what a backward hands it.

Each call is noted on its node of the graph. torch's losses are heard below `torch.nn.functional`, since the script has
imported those names before the recorder starts. A loss that is written by hand ends in a mean or a sum.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import linecache
import math
import operator
import os
import re
import sys
import sysconfig
import traceback
import types
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor

from . import hooks, models

# By name, the position of the reduction among the arguments.
_IN_NN = {"cross_entropy_loss": 3, "nll_loss_nd": 3, "binary_cross_entropy": 3}
_IN_NN |= dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"), 2)
_IN_TORCH = {"binary_cross_entropy_with_logits": 4, "kl_div": 2, "poisson_nll_loss": 5, "hinge_embedding_loss": 3}
_PER_ROW = {"cosine_embedding_loss": 4, "triplet_margin_loss": 7, "margin_ranking_loss": 4, "ctc_loss": 5}
_REDUCTIONS = ("none", "mean", "sum")
_NOTE = "truestep's audit"
_STANDARD = sysconfig.get_path("stdlib") + os.sep
# A key or a reduction, which are kept, or else a comment or a string, which may be a secret.
_TEXT = re.compile(r"""(\w\[["']\w+["']\]|["'](?:none|sum|mean|batchmean)["'])|#.*|(["'])(?:\\.|(?!\2).)*\2?""")


@dataclasses.dataclass(eq=False)
class Call:
    # Which term of the loss it belongs to, and the places that a user would look at.
    site: int
    line: str
    through: str
    reduction: str
    by_hand: bool
    # With class weights, their sum.
    targets: float
    # How many elements one row, or one token, may have.
    sizes: list[int]
    # Equal on all ranks if each computes the loss of the gathered batch. None in 16 bits, where that happens by chance.
    value: float | None
    # Of the targets in any order, and in their own. Both are stored only under a key.
    checksum: float
    labels: float
    # Of a loss that is not reduced: which elements are targets.
    counted: torch.Tensor | None = None
    # If each sequence is averaged first: how many there are.
    sequences: int = 0
    number: int = 0
    forward: int = 0
    rows: int = 0

    # In a sum of terms: what the backward handed that sum, and whether a "Mul" or a "Div" lies between the two.
    joined: float | None = None
    scaled_by: str = ""
    # Of a loss that is not reduced: the mean that reduces it. Of that mean: what the backward handed it.
    outer: Call | None = None
    mass: float = 0.0

    def described(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("counted", "checksum", "outer")}

    def handed(self, gradient: torch.Tensor) -> dict[str, Any]:
        """`mass` is the sum of its targets' weights in this backward."""
        every = models.local(gradient).abs().cpu().double()
        if self.reduction != "none":
            return {"mass": float(every) * (self.targets if self.reduction == "sum" else 1)}
        every = every if self.counted is None else every * self.counted.view(every.shape)
        # A mask that is applied to the losses shows only here.
        if not len(weights := every[every != 0]):
            return {"mass": 0.0, "targets": 0 if self.counted is None or gradient.any() else self.targets}
        by_sequence = self.sequences and not every.numel() % self.sequences
        if self.outer and not _is_even(every.reshape(self.sequences, -1).sum(1) if by_sequence else weights):
            # The weights are part of the loss, as in a focal loss, and would hide any factor on their mean.
            count = int(self.outer.targets)
            return {"mass": self.outer.mass, "targets": count, "sequences": count if self.sequences else 0}
        return {"mass": float(weights.sum()), "targets": len(weights)}


def _is_even(weights: torch.Tensor) -> bool:
    """Within the rounding of 16 bits."""
    return not bool(((weights != 0) & (weights < 0.98 * weights.max())).any())


class Losses:
    def __init__(self, listens: Callable[[], bool], made: Callable[[Call, Any], None]) -> None:
        """`made` gets each call with its node."""
        self._listens, self._made = listens, made

    def listen(self, patches: contextlib.ExitStack) -> None:
        for owner, table in ((torch._C._nn, _IN_NN), (torch, _IN_TORCH | _PER_ROW)):
            for name in table:
                describe = functools.partial(_of_torch, name, table[name])
                patches.enter_context(hooks.wrapped(owner, name, functools.partial(self._heard, describe)))
        for either, name in itertools.product((torch, torch.Tensor), ("mean", "sum")):
            by_hand = functools.partial(_by_hand, name)
            patches.enter_context(hooks.wrapped(either, name, functools.partial(self._heard, by_hand)))

    def _heard(self, describe: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not args or not _is_real(result) or args[0].is_nested:
            return result
        with torch.no_grad():
            facts = describe(sys._getframe(2), result, *args) if self._listens() else None
        if facts is not None and _NOTE not in result.grad_fn.metadata:
            value = None if result.dtype.itemsize < 4 else float(models.local(result).sum())
            call = result.grad_fn.metadata[_NOTE] = Call(*_place(sys._getframe(2)), value=value, **facts)
            self._made(call, result.grad_fn)
        return result


def _is_real(loss: object) -> bool:
    """Whether it has values and a graph, which it has not while something traces the model."""
    if torch.compiler.is_compiling() or not isinstance(loss, torch.Tensor) or loss.grad_fn is None:
        return False
    is_traced = isinstance(loss, FakeTensor) or torch._C._are_functorch_transforms_active()
    return not (is_traced or loss.is_meta or loss.is_complex())


def _sizes(tensor: torch.Tensor) -> list[int]:
    return [*itertools.accumulate(reversed(tensor.shape[1:]), operator.mul)]


def _of_torch(name: str, at: int, _: object, result: torch.Tensor, *args: Any) -> dict[str, Any]:
    scores, target = args[0], models.local(args[1])
    reduction, counted = _REDUCTIONS[args[at]] if len(args) > at else "mean", None
    targets: float = max(scores.numel(), target.numel())
    sizes = _sizes(scores)
    if name in _PER_ROW:
        targets, sizes = scores.shape[name == "ctc_loss"] if scores.dim() > (name != "margin_ranking_loss") else 1, []
    elif name in ("cross_entropy_loss", "nll_loss_nd") and target.is_floating_point():
        targets, sizes = target.numel() // max(target.shape[target.dim() > 1], 1), []
    elif name in ("cross_entropy_loss", "nll_loss_nd"):
        counted, sizes = target != (args[4] if len(args) > 4 else -100), _sizes(target)
        is_weighted = reduction == "mean" and len(args) > 2 and args[2] is not None
        targets = float(args[2][target[counted].long()].sum()) if is_weighted else int(counted.sum())
    first = target.flatten()[:4096].cpu().double()
    return {
        "reduction": reduction,
        "by_hand": False,
        "targets": targets,
        "sizes": sizes,
        "checksum": float(target.cpu().sum(dtype=torch.float64)),
        "labels": float(first @ torch.arange(len(first), dtype=first.dtype, device="cpu").cos()),
        "counted": counted.cpu() if counted is not None and reduction == "none" else None,
    }


def _by_hand(name: str, caller: types.FrameType, result: Any, losses: Any, *_: Any) -> dict[str, Any] | None:
    """What has been masked out of a sum is zero."""
    if result.dim() or not losses.dim() or losses.layout != torch.strided or _package(caller) == "truestep":
        return None
    if losses.dim() == 1 and losses.grad_fn is not None and losses.grad_fn.name() == "StackBackward0":
        return None
    targets = losses.numel() if name == "mean" else int(models.local(losses).count_nonzero())
    facts = {"reduction": name, "by_hand": True, "targets": targets, "sizes": _sizes(losses)}
    return facts | {"checksum": 0.0, "labels": 0.0}


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _is_script(frame: types.FrameType) -> bool:
    path = frame.f_code.co_filename
    return not (_package(frame) == "truestep" or path.startswith((_STANDARD, "<frozen")) or "-packages" in path)


def _place(caller: types.FrameType) -> tuple[int, str, str]:
    """A term is known by the text of the script's lines, so both branches around a `no_sync()` are one term."""
    frames = [frame for frame, _ in traceback.walk_stack(caller) if _package(frame) != "torch"]
    frames = [frame for frame in frames if os.path.dirname(frame.f_code.co_filename) != os.path.dirname(__file__)]
    own = [*filter(_is_script, frames)] or frames[:1]
    site = zlib.crc32(
        repr([_expression(frame.f_code, frame.f_lasti, frame.f_lineno) for frame in frames[:1] + own]).encode()
    )
    text = linecache.getline(own[0].f_code.co_filename, own[0].f_lineno)
    text = _TEXT.sub(lambda found: found[1] or ('"..."' if found[2] else ""), text)
    line = f"{_where(own[0])}: {text.strip()[:200]}"
    return site, line.removesuffix(": "), "" if own[0] is frames[0] else _where(frames[0])


@functools.cache
def _expression(code: types.CodeType, offset: int, number: int) -> tuple[object, object]:
    """Its line's text, and where in that it starts."""
    text, column = linecache.getline(code.co_filename, number), None
    if sys.version_info >= (3, 11):
        column = next(itertools.islice(code.co_positions(), offset // 2, None))[2]
    return text.strip() or number, column and column - (len(text) - len(text.lstrip()))


def _where(frame: types.FrameType) -> str:
    path = frame.f_code.co_filename
    inside = path.rpartition(f"-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)
    return f"{os.path.basename(path) if os.path.isabs(inside) else inside}:{frame.f_lineno}"


def _call_at(node: Any) -> Call | None:
    call: Call | None = node.metadata.get(_NOTE)
    return call


def _shape(node: Any, output: int = 0) -> tuple[int, ...]:
    return tuple(node._input_metadata[output].shape)


def _is_fused(node: Any) -> bool:
    """A Function of someone's own that makes one number of whole tensors. A checkpoint runs a backward of its own."""
    if "Checkpoint" in node.name() or not issubclass(type(node), torch.autograd.function.BackwardCFunction):
        return False
    return not _shape(node) and all(_shape(*edge) for edge in node.next_functions if edge[0] is not None)


def join_behind(roots: list[tuple[Any, int]]) -> Any:
    """The node that adds up the terms of a loss, if it has one."""
    following = [node for node, _ in roots if node is not None]
    while len(following) == 1 and not (_call_at(node := following[0]) or hooks.is_leaf(node) or _shape(node)):
        following = [each for each, _ in node.next_functions if each is not None]
        if len(following) > 1 and node.name().startswith(("Add", "Sub")):
            return node
    return None


class _Path(NamedTuple):
    """What lies between the loss and a node."""

    # The size of what has been divided, and then the number of sequences.
    divided: int = 0
    sequences: int = 0
    # None above the sum of the terms.
    scaled_by: str | None = None
    outer: Call | None = None

    def past(self, node: Any, *, is_join: bool) -> _Path:
        call, name, scaled_by = _call_at(node), node.name(), "" if is_join else self.scaled_by
        size = math.prod(_shape(node)) * bool(_shape(node)) if name.startswith(("Div", "Mean", "Sum")) else 0
        is_averaged = name.startswith("Mean") or (name.startswith("Sum") and self.divided)
        return _Path(
            self.divided or size * name.startswith("Div"),
            self.sequences or size * bool(is_averaged),
            name[:3] if scaled_by in ("", "Mul") and name.startswith(("Mul", "Div")) else scaled_by,
            call if call and call.reduction == "mean" else self.outer,
        )


def terms_behind(roots: list[tuple[Any, int]], join: Any) -> tuple[list[Call], list[str]]:
    """The calls that make up a loss, marked with what lies on the way to each, and the names of its fused parts."""
    calls, fused, met, leaves = {}, [], set(), set()
    waiting = [(node, _Path()) for node, _ in roots]
    while waiting:
        node, path = waiting.pop()
        if node is None or (node, path.sequences) in met:
            continue
        met.add((node, path.sequences))
        call = _call_at(node)
        if call and not (call.by_hand and any(map(_is_of_torch, hooks.nodes_behind(node.next_functions)))):
            call.sequences, call.outer = (path.sequences, path.outer) if call.reduction == "none" else (0, None)
            call.joined, call.scaled_by, calls[call] = None, path.scaled_by or "", node
        elif hooks.is_leaf(node):
            leaves.add(node)
        elif _is_fused(node):
            fused.append(node.name().removesuffix("Backward"))
        else:
            waiting += [(following, path.past(node, is_join=node is join)) for following, _ in node.next_functions]
    # A penalty on single weights must not stand in for a loss that was not heard.
    are_penalties = (call.by_hand and len(hooks.leaves(node.next_functions)) < 2 for call, node in calls.items())
    return [] if len(leaves) > 1 and all(are_penalties) else [*calls], fused


def _is_of_torch(node: Any) -> bool:
    return (call := _call_at(node)) is not None and not call.by_hand
