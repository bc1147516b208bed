"""Recording one process's first optimizer steps. Ranks do not talk to each other: each sketches what it holds.

This package runs inside the script under test, which may have another version of truestep or none. It is loaded by
path, so it imports only torch and, relatively, itself.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import archive, deepspeed, hooks, identity, models, names, sketch
from .attempts import Attempts
from .clipping import Clipping, Note, Unclipped
from .evidence import MOST_ROWS, Evidence, dtype_name
from .hooks import rank_and_world
from .part import Part
from .passes import Passes
from .precision import coarsest
from .same_weights import SameWeights

_SETTINGS = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "betas", "eps", "alpha", "amsgrad", "maximize")
# An optimizer that has not had its steps when another has had this many times its own is not waited for.
_PATIENCE = 10
# A finished rank waits to be stopped, or it could be killed in the middle of saving a checkpoint. It waits this long,
# and as long again as it has run. Then it goes on, since another rank may need it to finish.
_PAUSE_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Orders:
    """What to record."""

    steps: int
    same_weights: bool = False
    # Also each loss call and each backward.
    audit: bool = False
    # Names only.
    command: str = ""
    # Of the rows' checksums, and never stored. Without one the ranks make their own.
    key: str = ""
    # Tells this run from others, if its ranks have no process group to agree in.
    run: str = ""


@dataclasses.dataclass
class _Taken:
    """A part in the middle of a step."""

    part: Part
    settings: dict[str, Any]
    before: torch.Tensor
    gradient: torch.Tensor | None = None
    unclipped: torch.Tensor | None = None


class Recorder:
    """A parameter's step n is the n-th call of an optimizer that holds it."""

    def __init__(self, path: Callable[[], Path], orders: Orders, told: Callable[[], None]) -> None:
        """`path` names the file, in the process that steps. `told` is called after each step."""
        self._path, self._orders, self._steps, self._told = path, orders, orders.steps, told
        self._key = self._key_of_run = ""
        self.writer: archive.Writer | None = None
        self.rank, self.is_done = 0, False
        self._patches = contextlib.ExitStack()
        self._attempts = Attempts(self._patches, self._forget)
        self._evidence = Evidence(lambda: self._attempts.role() != "trial")
        self._clipping = Clipping(self._patches, self._evidence.modules.values)
        self._same_weights = SameWeights() if orders.same_weights else None
        self._passes = Passes(self._attempts, orders.steps) if orders.audit else None
        self._leaves: models.Names = {}
        self._modules: dict[int, torch.nn.Module] = {}
        # DeepSpeed's wrapper of each optimizer, and what is known of the clip in the step that is under way.
        self._engines: dict[int, Any] = {}
        self._clip: dict[str, Any] = {}
        self._parts: dict[int, list[Part]] = {}
        self._numbers: dict[Part, int] = {}
        self._counts: collections.Counter[Part] = collections.Counter()
        self._awaited: set[Part] = set()
        self._unmet: set[int] = set()
        self._taken: list[_Taken] | None = None
        self._hook = contextlib.ExitStack()
        self._width = sketch.WIDEST
        self._applied = 0

    @property
    def step(self) -> int:
        return min(max(self._counts.values(), default=0), self._steps)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        before, after = torch.compiler.disable(self._before_step), torch.compiler.disable(self._after_step)
        first, last = register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after)
        with first, last, self._evidence.gathered(), self._hook, self._patches:
            self._patches.enter_context(hooks.around_each_backward(self._before_backward, self._after_backward))
            if self._same_weights:
                self._patches.enter_context(self._same_weights.listening())
            if self._passes:
                self._passes.listen(self._patches)
            yield

    def _forget(self) -> None:
        self._evidence.forget()
        self._clipping.forget()
        if self._passes:
            self._passes.forget()

    def _before_backward(self, roots: Any) -> None:
        self._clipping.before_backward()
        if self._passes:
            self._passes.before_backward(roots)

    def _after_backward(self, roots: Any) -> None:
        if self._passes:
            self._passes.after_backward()
        self._clipping.after_backward(roots)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self.is_done:
            return
        if self.writer is None:
            names.check()
        if not hooks.is_training_step():
            return
        self._hook.close()
        self._taken = None
        # The optimizer's own hooks run after this one. They may clip, or put master weights in the parameters' place.
        held = [(tensor, group) for group in optimizer.param_groups for tensor in group["params"]]
        last = torch.compiler.disable(functools.partial(self._last_before_step, held))
        self._hook.enter_context(optimizer.register_step_pre_hook(last))

    def _last_before_step(self, held: Any, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if not hooks.is_training_step():
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._take(held, optimizer, kwargs)
            return None

        def then_take() -> Any:
            loss = closure()
            if self._taken is None:
                self._take(held, optimizer, kwargs)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": then_take}
        return (args[0], then_take, *args[2:]), kwargs

    def _take(self, held: list[tuple[torch.Tensor, dict[str, Any]]], optimizer: Optimizer, kwargs: Any) -> None:
        if (factor := hooks.pending_factor(optimizer, kwargs)) is None:
            return
        if self.writer is None or any(id(tensor) not in self._parts for tensor, _ in held):
            self._find_parts([tensor for tensor, _ in held], optimizer)
        self._taken = []
        if self._passes:
            self._passes.is_paused = True
        settings = {id(group): _settings(optimizer, group) for group in optimizer.param_groups}
        for tensor, group in held:
            for part in self._parts[id(tensor)] if tensor.requires_grad or tensor.grad is not None else ():
                self._counts[part] += 1
                if self._counts[part] <= self._steps:
                    self._taken.append(_Taken(part, settings[id(group)], self._weights(part)))
        self._take_gradients([each for each in self._taken if each.part.holder.grad is not None], optimizer, factor)
        if self._same_weights:
            self._same_weights.require_filled([each.part for each in self._taken])
        if self._taken:
            self._watch(max(self._counts[each.part] for each in self._taken))

    def _take_gradients(self, taken: list[_Taken], optimizer: Optimizer, pending: float) -> None:
        own_clip = None
        if (engine := self._engines.get(id(optimizer))) is not None:
            factor, limit, norm = deepspeed.clip(engine)
            own_clip = Note("library", factor, limit=limit, norm=norm)
        found, self._clip = self._clipping.take([each.part for each in taken], pending, own_clip)
        for each, unclipped in zip(taken, found, strict=True):
            each.gradient = self._gradient(each.part, models.values(each.part, each.part.holder.grad), pending)
            each.unclipped = self._unclipped(each.part, each.gradient, unclipped)

    def _unclipped(self, part: Part, gradient: torch.Tensor, unclipped: Unclipped) -> torch.Tensor:
        factor, values = unclipped
        if values is None:
            return sketch.scaled(gradient, factor)
        held = models.local(part.holder)
        if values.numel() != held.numel() or values.is_sparse:  # Only a piece of it was clamped, or a larger buffer.
            self._clip["by"] = "unknown"
            return gradient
        return self._gradient(
            part, values.reshape(held.shape) if part.window is None else values.flatten()[part.window], factor
        )

    def _watch(self, step: int) -> None:
        """Parts that the backward pass reaches and no optimizer here holds. Another rank may be training them."""
        idle = (part for parts in self._parts.values() for part in parts if not self._counts[part])
        if used := [part for part in idle if part not in self._awaited and part.holder.grad is not None]:
            self._write([_Taken(part, {}, self._weights(part)) for part in used], {}, watched=step)

    def _weights(self, part: Part) -> torch.Tensor:
        return sketch.sketch(models.values(part, part.holder), part.shape, part.place, self._width)

    def _gradient(self, part: Part, values: torch.Tensor, factor: float) -> torch.Tensor:
        faint = coarsest([*self._evidence.dtypes, dtype_name(part.dtype)]).faint
        return sketch.scaled(sketch.sketch(values, part.shape, part.place, self._width, faint), factor)

    def _find_parts(self, held: list[torch.Tensor], optimizer: Optimizer) -> None:
        found = models.Models(optimizer, held, self._evidence.modules.values())
        self._engines[id(optimizer)] = found.engine
        self._leaves |= found.leaves
        self._modules |= {id(module): module for module in found.modules}
        self._evidence.dtypes |= set(map(dtype_name, found.dtypes))
        self._evidence.note_tf32(found.modules, held)
        fresh = [part for part in found.parts if id(part.holder) not in self._parts]
        for part in fresh:
            self._parts.setdefault(id(part.holder), []).append(part)
        for tensor in held:
            self._parts.setdefault(id(tensor), [])
        self.rank, world = rank_and_world()
        if self.writer is None:
            self.writer = archive.Writer(self._path(), self._header(world))
        self._width = sketch.width_for(world * sum(map(len, self._parts.values())) * archive.SKETCHES * self._steps)
        now = {id(each) for each in (*held, *(part.holder for part in found.hidden)) if each.requires_grad}
        # This optimizer's own groups may hold master weights by now.
        own = set(map(id, optimizer.param_groups))
        groups = [group for each in found.optimizers for group in each.param_groups if id(group) not in own]
        trained = now | {id(tensor) for group in groups for tensor in group["params"] if tensor.requires_grad}
        self._awaited = {part for key in trained for part in self._parts.get(key, ())}
        # The parts of another model are found when its optimizer first steps.
        self._unmet = trained - self._parts.keys()
        self._write([_Taken(part, {}, self._weights(part)) for part in fresh if id(part.holder) not in now], {})

    def _header(self, world: int) -> dict[str, Any]:
        shared = identity.shared_secret(self.rank)
        self._key = self._orders.key or shared or identity.new_secret()
        self._key_of_run = shared or self._key
        marks = {"run": identity.keyed(shared or self._orders.run, "run"), "key": identity.keyed(self._key, "key")}
        return {"rank": self.rank, "world": world, "steps": self._steps, "command": self._orders.command, **marks}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._taken is None or not hooks.is_training_step():
            return
        self._hook.close()
        taken, self._taken = self._taken, None
        # A scaler's call is counted when it returns, so that of this step is still to come.
        skips = max(self._evidence.scaler_calls - self._applied, 0)
        self._applied += 1
        seen = self._evidence.take(max(4 * MOST_ROWS // rank_and_world()[1], 64), self._key)
        if taken and self._passes and self.writer:
            leaves = models.gathered_leaves(self._modules.values(), self._leaves)
            self.writer.append(*self._passes.take(leaves, self._key_of_run))
        if taken or not self._counts:
            self._write(taken, {**seen, "skips": skips, "clip": self._clip})
        complete = not self._unmet and all(self._counts[part] >= self._steps for part in self._awaited)
        busiest = max(self._counts.values(), default=self._applied)
        self.is_done = (complete and busiest >= self._steps) or busiest >= _PATIENCE * self._steps
        if self._passes:
            self._passes.is_paused = self.is_done
        self._told()

    def _write(self, taken: list[_Taken], seen: dict[str, Any], watched: int = 0) -> None:
        """With nothing `seen`, these are parts that no optimizer has stepped yet: their step is 0.

        `watched` is then the step that the rank's other parts are about to take.
        """
        assert self.writer is not None
        fresh = [each.part for each in taken if each.part not in self._numbers]
        self._numbers |= {part: len(self._numbers) + index for index, part in enumerate(fresh)}
        settings = {id(each.settings): each.settings for each in taken}
        positions = {key: position for position, key in enumerate(settings)}
        entries, sketches = [], []
        for each in taken:
            step, nothing = self._counts[each.part] if seen else 0, torch.zeros_like(each.before)
            entries.append([self._numbers[each.part], step, each.gradient is not None, positions[id(each.settings)]])
            gradient, unclipped = (nothing if found is None else found for found in (each.gradient, each.unclipped))
            sketches += [each.before, gradient, self._weights(each.part) if seen else nothing, unclipped]
        frame = {"parts": [*map(_described, fresh)], "entries": entries, "settings": [*settings.values()]}
        self.writer.append({**frame, "width": self._width, "seen": seen, "watched": watched}, sketches)


def _described(part: Part) -> dict[str, Any]:
    return {
        "names": part.names,
        "shape": part.shape,
        "ranks": part.ranks,
        "elements": models.values(part, part.holder).numel(),
        "dtype": dtype_name(part.dtype),
        "stored": dtype_name(part.holder.dtype),
    }


def _settings(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    inner = getattr(optimizer, "optim", None)  # ZeroRedundancyOptimizer's.
    settings: dict[str, Any] = {"optimizer": type(inner if isinstance(inner, Optimizer) else optimizer).__name__}
    for name in _SETTINGS:
        values: Any = group.get(name) if isinstance(group.get(name), tuple | list) else [group.get(name)]
        if all(isinstance(value, int | float | torch.Tensor) for value in values or [None]):
            settings[name] = [float(value) for value in values or ()]
    return settings


def serve(folder: str, **orders: Any) -> None:
    """Record this process for `truestep record`, which reads its progress from `folder` and ends it."""

    def tell() -> None:
        rank, world = rank_and_world()
        here = min(int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or world), world)
        status = {"rank": rank, "here": here, "step": recorder.step, "done": recorder.is_done}
        draft = Path(folder, f"{os.getpid()}.draft")
        draft.write_text(json.dumps(status))
        draft.replace(draft.with_suffix(".json"))
        if recorder.is_done:
            time.sleep(_PAUSE_SECONDS + time.monotonic() - start)

    start = time.monotonic()
    recorder = Recorder(lambda: Path(folder, f"{os.getpid()}.zip"), Orders(**orders), tell)
    _for_good.enter_context(recorder.listening())


_for_good = contextlib.ExitStack()
