"""Tensors that a forward leaves behind, by a hook or on a layer. They are of one part, so a loss may not read them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

# Their forward hooks keep nothing for a loss.
_LIBRARIES = ("torch", "transformers", "accelerate", "deepspeed", "peft", "truestep")


class NotOnEmbeddings(Exception):
    def __init__(self, what: str) -> None:
        super().__init__(f"The loss needs more than sentence embeddings: it {what}.")


class Leftovers(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_on, self._job, self._made = True, "allow", WeakIdKeyDictionary()

    @contextlib.contextmanager
    def to(self, job: Literal["note", "allow", "refuse"]) -> Iterator[None]:
        """Note the tensors that are made meanwhile, or allow or refuse the use of those."""
        before, self._job = self._job, job
        try:
            with self if self.is_on else contextlib.nullcontext():
                yield
        finally:
            self._job = before

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or self._job == "allow":
            return func(*args, **(kwargs or {}))
        given = _tensors((args, kwargs))
        if self._job == "refuse" and any(tensor in self._made for tensor in given):
            raise NotOnEmbeddings("reads a tensor that a hook or a layer has kept from a forward")
        result = func(*args, **(kwargs or {}))
        for tensor in _tensors(result) if self._job == "note" else ():
            if not isinstance(tensor, nn.Parameter) and all(tensor is not each for each in given):
                self._made[tensor] = None
        return result


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def has_users_hooks(layers: list[nn.Module]) -> bool:
    hooks = (hook for layer in layers for hook in (*layer._forward_hooks.values(), *layer._forward_pre_hooks.values()))
    return any((getattr(hook, "__module__", None) or "").partition(".")[0] not in _LIBRARIES for hook in hooks)
