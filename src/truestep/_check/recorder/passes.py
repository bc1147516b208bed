"""For an audit: each backward's own gradient, before anything adds it up, and the loss calls that it came from."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from . import evidence, hooks, identity, losses, models, sketch
from .attempts import Attempts
from .losses import Call

# On one rank, between two steps.
_MOST_BACKWARDS = 1024
# Sketches get fewer buckets once a step has more backwards than this.
_USUAL_BACKWARDS = 8
_MOST_ROWS = 256
EXCHANGE = "the ranks exchange tokens, as in expert or sequence parallelism"
_ALL_TO_ALL = re.compile("all_?to_?all", re.IGNORECASE)


@dataclasses.dataclass
class _Backward:
    role: str
    # Checksums of what went into the model since the last backward.
    inputs: list[int]
    calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    terms: set[Call] = dataclasses.field(default_factory=set)
    fused: list[str] = dataclasses.field(default_factory=list)
    # Why its gradient is not that of this rank's rows alone.
    obstacle: str = ""
    # For each leaf of the graph, a sketch of each parameter in it.
    sketches: Any = dataclasses.field(default_factory=WeakTensorKeyDictionary)
    hooked: dict[Any, Any] = dataclasses.field(default_factory=dict)


class Passes:
    def __init__(self, attempts: Attempts, steps: int) -> None:
        self._attempts, self._steps = attempts, steps
        self._now: _Backward | None = None
        self._depth = self._forward = self._rows = 0
        self._numbers = itertools.count()
        self._is_in_model, self._scale = False, 1.0
        # After the last step, and while an optimizer runs its closure again for a search of its own.
        self.is_paused = False
        self.forget()

    def forget(self) -> None:
        self._backwards: list[_Backward] = []
        self._calls: list[Call] = []
        self._inputs: list[int] = []

    def listen(self, patches: contextlib.ExitStack) -> None:
        patches.enter_context(torch.compiler.set_stance("force_eager"))  # A compiled graph shows no loss call.
        losses.Losses(lambda: self._role() != "trial", self._made).listen(patches)
        patches.enter_context(hooks.wrapped(nn.Module, "__call__", self._called))
        patches.enter_context(hooks.after_each_call(torch.amp.GradScaler, "scale", self._scaled))

    def _role(self) -> str:
        # An accelerator's backward runs in a thread of its own, whose stack does not show who called it.
        return "trial" if self.is_paused else self._attempts.role() if self._now is None else self._now.role

    def _scaled(self, scaler: Any) -> None:
        self._scale = float(scaler.get_scale())

    def _called(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._is_in_model or self._now or not torch.is_grad_enabled():
            return call(module, *args, **kwargs)
        if any(map(models.has_weights, module.modules())) and self._role() != "trial":
            self._note_inputs([*_tensors((args, kwargs))])
        self._is_in_model = True
        try:
            return call(module, *args, **kwargs)
        finally:
            self._is_in_model = False

    def _note_inputs(self, tensors: list[torch.Tensor]) -> None:
        """A module that is given activations goes on with the microbatch. One that is given data starts another."""
        if any(tensor.requires_grad for tensor in tensors) or torch._C._are_functorch_transforms_active():
            return
        self._forward, self._rows = self._forward + 1, len(tensors[0]) if tensors else 0
        for tensor in tensors:
            rows = tensor[:_MOST_ROWS].float()
            self._inputs += [row[0] for row in evidence.hashes(rows.reshape(len(rows), -1))]

    def _made(self, call: Call, node: Any) -> None:
        call.number, call.forward, call.rows = next(self._numbers), self._forward, self._rows
        call.labels = call.labels or sum(self._inputs)
        # truestep's step calls no backward on some of its padding.
        self._calls += [call] if self._role() == "script" and not call.by_hand else []
        node.register_prehook(functools.partial(self._handed, call))

    def _handed(self, call: Call, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if self._now is None or gradients[0] is None:
            return
        if call in self._now.terms:
            self._now.calls.append(call.described() | call.handed(gradients[0]))
        elif call.by_hand:
            call.mass = call.handed(gradients[0])["mass"]

    def before_backward(self, roots: Any) -> None:
        self._depth += 1
        if self._now is None:
            self._now = _Backward(self._role(), self._inputs)
        if (now := self._now).role == "trial":
            return
        terms, fused = losses.terms_behind(roots, join := losses.join_behind(roots))
        if join is not None and join not in now.hooked:
            now.hooked[join] = join.register_prehook(functools.partial(_joined, terms))
        now.terms.update(terms)
        now.fused += fused
        if len(self._backwards) >= _MOST_BACKWARDS:
            now.obstacle = f"a rank runs more than {_MOST_BACKWARDS} backwards, which are too many for the sketch"
            return
        nodes = hooks.nodes_behind(roots)
        if any(_ALL_TO_ALL.search(node.name()) for node in nodes):
            now.obstacle = EXCHANGE
        leaves = [node for node in nodes if hooks.is_leaf(node)]
        count = sum(len(models.pieces_of(node.variable)) for node in leaves) * hooks.rank_and_world()[1]
        width = sketch.width_for(count * self._steps * max(len(self._backwards), _USUAL_BACKWARDS))
        for node in leaves:
            if node not in now.hooked:
                now.hooked[node] = node.register_prehook(functools.partial(_arrived, now, node.variable, width))

    def after_backward(self) -> None:
        self._depth -= 1
        if self._depth or (now := self._now) is None:
            return
        self._now = None
        while now.hooked:
            now.hooked.popitem()[1].remove()
        if now.role == "trial":
            return
        self._forward, self._inputs = self._forward + 1, []
        is_padding = now.role == "attempt" and not any(each.any() for each in now.sketches.values())
        self._backwards += [] if is_padding and not now.obstacle else [now]

    def take(self, names: Mapping[int, list[str]], key: str) -> tuple[dict[str, Any], list[torch.Tensor]]:
        """The frame of all since the last call. `names` are of the parameters in each leaf, by its id."""
        described, sketches = [], []
        # One for all backwards, as ranks may cut the same rows into other microbatches.
        # Of the first term alone, as a later one's targets may come from the model, with this rank's dropout.
        firsts = (min(each.terms, key=lambda call: call.number) for each in self._backwards if each.terms)
        targets = sum(call.checksum for call in firsts)
        inputs = identity.keyed(key, (sum(sum(each.inputs) for each in self._backwards), f"{targets:.9e}"))
        for each in self._backwards:
            known = [(names[id(leaf)], found) for leaf, found in each.sketches.items() if id(leaf) in names]
            sketches += [one for _, found in known for one in found]
            calls = [_keyed(key, call) for call in each.calls]
            facts = {"calls": calls, "fused": each.fused, "obstacle": each.obstacle, "scale": self._scale}
            own = [name for inside, _ in known for name in inside]
            described.append(facts | {"names": own, "inputs": inputs if each.inputs else None})
        width = min((len(each) - sketch.HEAD for each in sketches), default=sketch.WIDEST)
        calls = [_keyed(key, call.described()) for call in self._calls]
        frame = {"backwards": described, "calls": calls, "width": width, "in_backward": self._now is not None}
        self.forget()
        return frame, [sketch.narrowed(each, width) for each in sketches]


def _keyed(key: str, call: dict[str, Any]) -> dict[str, Any]:
    return call | {"labels": identity.keyed(key, call["labels"])}


def _joined(terms: list[Call], gradients: tuple[torch.Tensor | None, ...]) -> None:
    if (gradient := gradients[0]) is not None:
        handed = float(models.local(gradient).abs())
        for call in terms:
            call.joined = handed


def _arrived(now: _Backward, leaf: torch.Tensor, width: int, gradients: tuple[torch.Tensor | None, ...]) -> None:
    if (gradient := gradients[0]) is None:
        return
    if models.is_dtensor(gradient) and gradient.device_mesh.size() > 1:  # type: ignore[attr-defined]
        now.obstacle = "the model computes with DTensors, as in tensor parallelism"
        return
    values = models.local(gradient)
    values = values.to_dense() if values.is_sparse else values
    pieces = models.pieces_of(leaf)
    flat = [values if start is None else values[start : start + math.prod(shape)] for start, shape in pieces]
    found = [sketch.sketch(each, shape, 0, width) for each, (_, shape) in zip(flat, pieces, strict=True)]
    now.sketches[leaf] = torch.stack(found) + now.sketches.get(leaf, 0)


def _tensors(inputs: Any) -> Iterator[torch.Tensor]:
    for leaf in tree_leaves(inputs):
        if isinstance(leaf, Mapping):  # Such as a tokenizer's output.
            yield from _tensors(list(leaf.values()))
        elif type(leaf) is torch.Tensor and leaf.layout == torch.strided and leaf.dim() and not leaf.is_nested:
            yield from [leaf] if leaf.numel() and not (leaf.is_complex() or leaf.is_meta or leaf.is_quantized) else []
