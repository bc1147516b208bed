"""Walking autograd's graph."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from torch.utils._pytree import tree_leaves

Edges: TypeAlias = set[tuple[str, str]]


def nodes_behind(output: object) -> set[Any]:
    """The autograd graph of the tensors in `output`."""
    pending = [leaf.grad_fn for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
    return seen - {None}


def leaves_behind(output: object) -> list[torch.Tensor]:
    """The tensors to which `backward(output)` would add a gradient."""
    found = (node.variable for node in nodes_behind(output) if node.name().endswith("AccumulateGrad"))
    return [leaf for leaf in found if leaf.requires_grad]


def reaches_parameters(output: object, inputs: object) -> bool:
    """Whether `backward(output, inputs=inputs)` trains, and is not after the gradient of an input or of features."""
    behind = (getattr(node, "variable", None) for node in (nodes_behind(output) if inputs is None else ()))
    return any(isinstance(leaf, torch.nn.Parameter) for leaf in (*behind, *tree_leaves(inputs)))


def kinds_of_edges(output: object) -> Edges:
    """Which operators feed which in that graph. A new term in a loss seldom leaves that as it was."""
    edges = ((node, child) for node in nodes_behind(output) for child, _ in node.next_functions)
    return {(type(node).__name__, type(child).__name__) for node, child in edges}
