"""A backward in two halves, for zero-bubble schedules: first to a stage's inputs, later to its weights.

torch's own split miscounts some graphs without a word: in 2.11 a weight used twice or an operation with several
outputs, and in every version an output that depends on weights alone. Here a graph that does not split cleanly gets
its whole backward in the first half.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.checkpoint import checkpoint

from truestep._compat import torch_names

# These run a whole region's backward at once, and not a second time.
_INDIVISIBLE = ("CheckpointFunctionBackward", "CompiledFunctionBackward")


def to_inputs(
    outputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor | None], inputs: Sequence[torch.Tensor]
) -> Callable[[], None]:
    """Fill the inputs' `.grad`, and return the function that does the rest of the backward."""
    if not inputs:
        return lambda: torch.autograd.backward(outputs, grads)
    _require_names()
    forks = _forks([get_gradient_edge(t).node for t in outputs], {get_gradient_edge(t).node for t in inputs})
    if not forks:
        torch.autograd.backward(outputs, grads)
        return lambda: None
    arrived: dict[Any, tuple[torch.Tensor | None, ...]] = {}
    with contextlib.ExitStack() as hooks:
        for node in forks:
            hooks.enter_context(node.register_prehook(lambda incoming, node=node: arrived.__setitem__(node, incoming)))
        torch.autograd.backward(outputs, grads, inputs=inputs, retain_graph=True)
    # The outputs own the nodes of custom Functions, which must outlive the first half.
    return lambda: _to_weights(forks, arrived, outputs)


@functools.cache
def _require_names() -> None:
    """Read a small graph whose parts are known."""
    with torch.enable_grad():
        leaf = torch.ones((), device="cpu", requires_grad=True)
        node = checkpoint(torch.sin, leaf, use_reentrant=False, preserve_rng_state=False).grad_fn
    torch_names.LEAF_NODE.require(*_children(node))
    torch_names.SAVING_NODE.require(node)
    torch_names.SAVED_TENSOR.require(node._raw_saved_self)
    for owner in torch_names.INDIVISIBLE_FUNCTIONS:
        owner.require()
    if not _is_recomputed(node):
        raise torch_names.TORCH.refusal(f"whose checkpoints have no unpack_hook from {checkpoint.__module__}")


def _to_weights(
    forks: dict[Any, list[torch.Tensor]], arrived: dict[Any, tuple[torch.Tensor | None, ...]], _: object
) -> None:
    while arrived:
        node, incoming = arrived.popitem()
        edges = [GradientEdge(node, index) for index, grad in enumerate(incoming) if grad is not None]
        # The prehook undoes any tensor hook, which has already had its effect on `incoming`.
        with node.register_prehook(lambda _, incoming=incoming: incoming):
            if edges:
                grads = [grad for grad in incoming if grad is not None]
                torch.autograd.backward(edges, grads, inputs=forks[node], retain_graph=True)


def _forks(roots: list[Any], input_nodes: set[Any]) -> dict[Any, list[torch.Tensor]] | None:
    """The nodes at which a way to weights leaves the way to the inputs, each with its weights.

    None unless every weight hangs on exactly one of them.
    """
    parents: dict[Any, list[Any]] = defaultdict(list)
    for node in _reachable(roots, _children):
        if node.name() in _INDIVISIBLE or _is_recomputed(node):
            return None
        for child in _children(node):
            parents[child].append(node)
    to_input = _reachable(list(input_nodes), parents.__getitem__)
    if not to_input.issuperset(roots):
        return None
    forks, taken = {}, set[Any]()
    for node in to_input:
        branch = _reachable([child for child in _children(node) if child not in to_input], _children)
        if not taken.isdisjoint(branch):
            return None
        taken |= branch
        if weights := [leaf.variable for leaf in branch if hasattr(leaf, "variable")]:
            # A custom Function would do all its work in both halves, and fused ones overwrite what they have saved.
            if isinstance(node, BackwardCFunction):
                return None
            forks[node] = weights
    return forks


def _is_recomputed(node: Any) -> bool:
    """Whether the node is inside a checkpoint, which every partial backward would compute again."""
    found = (getattr(node, name) for name in _saved_names(node.__class__))
    saved = (each for item in found for each in (item if isinstance(item, tuple) else (item,)))
    hooks = (getattr(each, "unpack_hook", None) for each in saved)
    return any(getattr(hook, "__module__", None) == checkpoint.__module__ for hook in hooks)


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _children(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def _reachable(starts: list[Any], neighbours: Callable[[Any], list[Any]]) -> set[Any]:
    found, pending = set(starts), list(starts)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found
