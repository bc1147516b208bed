"""Reading from autograd's graph what a loss was averaged over. Models and `compute_loss` do not say."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

_MEAN = 1


class Reading(NamedTuple):
    # The targets that the loss's one cross-entropy counted, by class weight in a mean. None if it has none, or several.
    counted: torch.Tensor | None
    # Whether the loss was divided by the tensor that was offered for that.
    divided: bool
    # Whether it is a summed cross-entropy and nothing more.
    bare_sum: bool


def read(loss: torch.Tensor, offered: torch.Tensor | None) -> Reading:
    nodes = _scalar_nodes(loss)
    divisors = [_saved(node, "other") for node in nodes if node.name() == "DivBackward0"]
    divided = offered is not None and any(divisor is offered for divisor in divisors)
    entropies = [node for node in nodes if node.name() in ("NllLossBackward0", "NllLoss2DBackward0")]
    if len(entropies) != 1:
        return Reading(None, divided, bare_sum=False)
    (node,) = entropies
    if node._saved_reduction == _MEAN:
        return Reading(_saved(node, "total_weight"), divided, bare_sum=False)
    target = _saved(node, "target")
    ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # torch hands it back unsigned.
    return Reading(None if target is None else (target != ignored).sum(), divided, bare_sum=node is loss.grad_fn)


def _scalar_nodes(loss: torch.Tensor) -> list[Any]:
    """The operations between the last reductions and the loss. The walk stops short of the model."""
    found: dict[Any, None] = {}
    edges: list[tuple[Any, int]] = [(loss.grad_fn, loss.output_nr)]
    while edges:
        node, output = edges.pop()
        if node is not None and node not in found and not node._input_metadata[output].shape:
            found[node] = None
            edges += node.next_functions
    return list(found)


def _saved(node: Any, name: str) -> torch.Tensor | None:
    """None for a tensor that is checkpointed or offloaded: fetching it may work only once."""
    return None if getattr(node, f"_raw_saved_{name}").unpack_hook else getattr(node, f"_saved_{name}")
