"""Whether an optimizer moves each element by itself. ZeRO gives it slices of many weights laid end to end."""

from __future__ import annotations

import contextlib
import inspect
import re
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from truestep._torch import step_hooks

# These may treat a weight as a whole only after a warm-up, or from some size on, where a toy would not show it.
_KNOWN = {"lamb", "lars", "adafactor", "muon", "shampoo", "soap", "novograd", "galore", "apollo"}
_LISTS = ("params", "param_names")
# The second pair is for an optimizer that takes matrices only. Some factor a matrix from 32 rows and columns on.
_SHAPES = ((40, 32), (5,)), ((40, 32), (3, 5))
_CUT = 500
# Of the gradients, step by step: a clip inside the optimizer bites on some of them.
_SIZES = (1.0, 30.0, 0.01) * 4


def needs_whole_weights(optimizer: torch.optim.Optimizer, device: torch.device) -> bool:
    """By its name, or else by stepping others of its class on toy weights, whole and in flattened pieces."""
    kind = type(optimizer)
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", kind.__name__)]
    if _KNOWN.intersection([*words, *map(str.__add__, words, words[1:])]):
        return True
    if kind.__module__.startswith("deepspeed."):  # Their instances share state in compiled extensions.
        return False
    wrapped = (each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer))
    if any(
        needs_whole_weights(each, device) for each in wrapped if all(v is not optimizer for v in vars(each).values())
    ):
        return True
    groups = [{key: value for key, value in group.items() if key not in _LISTS} for group in optimizer.param_groups]
    groups = [group | {"lr": 0.01} if group.get("lr") is not None else group for group in groups]  # It may start at 0.
    forked = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    with forked, step_hooks.without_global_hooks(), warnings.catch_warnings(), torch.inference_mode(False):
        warnings.simplefilter("ignore")
        distinct = {repr(each): each for each in groups}.values()
        return any(_differs(optimizer, group, shapes, device) for group in distinct for shapes in _SHAPES)


def _differs(
    optimizer: torch.optim.Optimizer, group: Mapping[str, Any], shapes: Sequence[tuple[int, ...]], device: torch.device
) -> bool:
    sizes = [torch.Size(shape).numel() for shape in shapes]
    generator = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(1 + len(_SIZES), sum(sizes), generator=generator, dtype=torch.float32).to(device)

    def change(*, whole: bool) -> torch.Tensor:
        def cut(flat: torch.Tensor) -> list[torch.Tensor]:
            if whole:
                return [part.clone().view(shape) for part, shape in zip(flat.split(sizes), shapes, strict=True)]
            return [flat[:_CUT].clone(), flat[_CUT:].clone()]

        params = [torch.nn.Parameter(values) for values in cut(start)]
        toys = [_another(optimizer, {**group, "params": own}) for own in ([params] if whole else [[p] for p in params])]
        for grad, size in zip(grads, _SIZES, strict=True):
            for param, values in zip(params, cut(grad * size), strict=True):
                param.grad = values
            for toy in toys:
                toy.step()
        return torch.cat([param.detach().flatten() for param in params]).sub(start)

    try:
        wanted, again = change(whole=True), change(whole=True)
    except Exception:
        return False  # It cannot be tried.
    try:
        found = change(whole=False)
    except Exception:
        return True
    # The first term is the noise of an optimizer that draws some.
    return bool((found - wanted).norm() > 3 * (again - wanted).norm() + 1e-4 * wanted.norm() + 1e-6 * start.norm())


def _another(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> torch.optim.Optimizer:
    """With its settings, and with nothing that could reach its state."""
    kind = type(optimizer)
    plain = {name: value for name, value in vars(optimizer).items() if isinstance(value, Real | str)}
    known: dict[str, Any] = plain | optimizer.defaults
    with contextlib.suppress(Exception):
        return kind([group], **{name: known[name] for name in inspect.signature(kind).parameters if name in known})
    # Its constructor takes something else, such as the model.
    bare = object.__new__(kind)
    torch.optim.Optimizer.__init__(bare, [group], dict(optimizer.defaults))
    vars(bare).update(plain)
    return bare
