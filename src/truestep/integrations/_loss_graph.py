"""Reading from autograd's graph what a loss was averaged over. Models and `compute_loss` do not say."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from truestep._compat import torch_names
from truestep._recovery import spill

_MEAN = 1
_ENTROPIES = ("NllLoss", "NllLoss2D")
_REDUCING = (*_ENTROPIES, "MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits")
_LINEAR = ("Add", "Sub", "Neg", "Sum", "Mean", "ToCopy", "Clone", "Alias", "View", "Reshape", "Squeeze")
# Their autograd Functions hand a module's outputs on as they are.
_WRAPPERS = ("torch.nn.parallel", "torch.nn.modules", "torch.distributed.fsdp", "deepspeed.runtime.zero")


class Scaling(NamedTuple):
    divides: bool
    # None if it is checkpointed or offloaded.
    by: torch.Tensor | float | None


class Term:
    """One of the scalars that a loss is a weighted sum of."""

    def __init__(self, node: Any, scalings: tuple[Scaling, ...]) -> None:
        self.node, kind = node, _kind(node)
        self.is_mean = kind == "Mean" or (kind in _REDUCING and node._saved_reduction == _MEAN)
        # What lies between it and the loss, the nearest first. A 1 is left out, unless it could be a sum's count.
        count = None if self.is_mean else next((each for each in scalings if each.divides), None)
        self.scalings = [each for each in scalings if each is count or not _is(each.by, 1)]
        # The same for this term of any batch, until a weight of 0 has ended.
        self.form = (
            kind + " mean" * self.is_mean + " unused" * any(_is(by, 0) for divides, by in scalings if not divides)
        )

    @property
    def is_entropy(self) -> bool:
        return _kind(self.node) in _ENTROPIES

    @property
    def is_opaque(self) -> bool:
        """Compiled, fused, or with its targets out of reach."""
        return isinstance(self.node, BackwardCFunction) or (self.is_entropy and _saved(self.node, "target") is None)

    def count(self) -> torch.Tensor | float | None:
        """What it seems to be a mean over."""
        if not self.is_mean:
            return next((by for divides, by in self.scalings if divides), None)
        if self.is_entropy:
            return _counted(self.node)
        source, output = next(edge for edge in self.node.next_functions if edge[0] is not None)
        return math.prod(source._input_metadata[output].shape)

    def is_divided_by(self, offered: torch.Tensor) -> bool:
        """A cast or a copy serves too, but waits for the device. What divides a mean equals it by chance only."""
        divisors = [by for divides, by in self.scalings if divides and by is not None]
        return any(by is offered for by in divisors) or (not self.is_mean and any(same(by, offered) for by in divisors))


def require_names() -> None:
    torch_names.LOSS_NODES.require(torch._C._functions)


def terms_of(loss: torch.Tensor) -> list[Term]:
    """The walk stops short of the model."""
    found, seen = [], {None}
    pending: list[tuple[Any, tuple[Scaling, ...]]] = [(loss.grad_fn, ())]
    while pending:
        node, scalings = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        scalars, kind = [child for child, output in edges if not child._input_metadata[output].shape], _kind(node)
        is_first = bool(edges) and node.next_functions[0][0] is not None
        if len(scalars) == len(edges) == 1 and (kind == "Mul" or (kind == "Div" and is_first)):
            by = node._saved_other if node.name().endswith("1") else _saved(node, "other" if is_first else "self")
            pending.append((scalars[0], (Scaling(kind == "Div", by), *scalings)))
        elif scalars and (kind in _LINEAR or _is_wrapper(node)):
            pending += [(child, scalings) for child in scalars]
        else:
            found.append(Term(node, scalings))
    return found


def targets(terms: list[Term]) -> list[torch.Tensor]:
    """How many each cross-entropy has counted."""
    return [count for term in terms if term.is_entropy and (count := _counted(term.node)) is not None]


def number_of(value: torch.Tensor | float) -> float:
    """No operator takes a saved Python number under a dispatch mode, not even `item`."""
    return float(value.tolist() if isinstance(value, torch.Tensor) else value)  # type: ignore[arg-type]


def same(first: torch.Tensor | float, second: torch.Tensor | float) -> bool:
    return math.isclose(number_of(first), number_of(second), rel_tol=1e-6)


def _kind(node: Any) -> str:
    return str(node.name()).partition("Backward")[0]


def _is_wrapper(node: Any) -> bool:
    return isinstance(node, BackwardCFunction) and node._forward_cls.__module__.startswith(_WRAPPERS)  # type: ignore[attr-defined]


def _is(value: torch.Tensor | float | None, number: float) -> bool:
    """Without waiting for a device: torch saves a Python number as a tensor on the CPU."""
    is_at_hand = not isinstance(value, torch.Tensor) or value.is_cpu
    return value is not None and is_at_hand and number_of(value) == number


def _counted(entropy: Any) -> torch.Tensor | None:
    """Its targets, by class weight in a mean."""
    target = _saved(entropy, "target")
    if target is None:
        return None
    if entropy._saved_reduction == _MEAN and _saved(entropy, "weight") is not None:
        total = _saved(entropy, "total_weight")  # It is rounded to the loss's dtype, so it serves only here.
        return None if total is None else total.detach()
    ignored: int = (entropy._saved_ignore_index + 2**63) % 2**64 - 2**63  # torch hands it back unsigned.
    return (target != ignored).sum()


def _saved(node: Any, name: str) -> torch.Tensor | None:
    """None for a tensor that is checkpointed or offloaded: fetching it may work only once."""
    return spill.peek(getattr(node, f"_raw_saved_{name}"))
