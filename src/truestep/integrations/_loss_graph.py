"""Reading from autograd's graph what a loss was averaged over. Models and `compute_loss` do not say."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from truestep._compat import torch_names

_MEAN = 1


class Reading(NamedTuple):
    # The targets that the loss's one cross-entropy counted, by class weight in a mean. None if it has none, or several.
    counted: torch.Tensor | None
    # Whether the loss was divided by the number that was offered for that. On the loss's device, so that none waits.
    divided: torch.Tensor
    # Whether it is a summed cross-entropy and nothing more.
    bare_sum: bool
    # Whether it calls sum() or mean() itself, over terms of which the graph says nothing.
    reduced_by_hand: bool


def require_names() -> None:
    torch_names.LOSS_NODES.require(torch._C._functions)


def read(loss: torch.Tensor, offered: torch.Tensor | None) -> Reading:
    nodes = _scalar_nodes(loss)
    entropies = [node for node in nodes if node.name() in ("NllLossBackward0", "NllLoss2DBackward0")]
    entropy = entropies[0] if len(entropies) == 1 else None
    averaged = entropy is not None and entropy._saved_reduction == _MEAN
    divided = torch.zeros((), dtype=torch.bool, device=loss.device)
    for divisor in (_saved(node, "other") for node in nodes if node.name() == "DivBackward0"):
        # A cast or a copy of the offer serves too. What divides a finished mean equals the offer by chance only.
        if offered is not None and divisor is not None and (divisor is offered or not averaged):
            divided = divided | (offered.to(loss.device) == divisor)
    return Reading(
        counted=None if entropy is None else _counted(entropy),
        divided=divided,
        bare_sum=entropy is loss.grad_fn and entropy is not None and not averaged,
        reduced_by_hand=any(node.name().startswith(("MeanBackward", "SumBackward")) for node in nodes),
    )


def _counted(entropy: Any) -> torch.Tensor | None:
    target = _saved(entropy, "target")
    if target is None:
        return None
    if entropy._saved_reduction == _MEAN and entropy._saved_weight is not None:
        return _saved(entropy, "total_weight")  # It is rounded to the loss's dtype, so it serves only here.
    ignored: int = (entropy._saved_ignore_index + 2**63) % 2**64 - 2**63  # torch hands it back unsigned.
    return (target != ignored).sum()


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
