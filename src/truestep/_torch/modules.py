"""Walking a model."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn


def all_modules(models: Iterable[nn.Module]) -> list[nn.Module]:
    """Each module once. `Module.modules()` also builds every module's name, which takes most of its time."""
    found = list(models)
    seen = {id(None), *map(id, found)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found
