"""What is done to the gradients between the backward and the optimizer, so that a clip can be taken out again.

Whoever clips multiplies or clamps in the end, so those calls are heard, and noted on the memory that they write. The
gradient before the clip is the optimizer's, divided by the clip's factor alone: a right loop may divide by a count
before its clip, or after it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from . import hooks, models
from .part import Part

# By name: the power of the operand that the tensor is multiplied by.
_IN_PLACE = {
    "mul_": 1,
    "multiply_": 1,
    "__imul__": 1,
    "div_": -1,
    "divide_": -1,
    "true_divide_": -1,
    "__itruediv__": -1,
}
_NEW = {"mul": 1, "__mul__": 1, "__rmul__": 1, "div": -1, "__truediv__": -1}
# Of these libraries' multiplications only those in their clips are noted.
_LIBRARIES, _CLIPS = ("torch", "deepspeed", "truestep"), ("clip_grad_norm_", "_clip_grads_with_norm_")


class Note(NamedTuple):
    # "policy" is that of truestep's step, which knows of the loss scale. "limit" is the rest of a clip by hand.
    by: Literal["hand", "limit", "library", "policy", "scaler"]
    factor: Any = 1.0
    power: int = 1
    # What the clip was told.
    limit: Any = None
    norm: Any = None
    # For a clip that is no multiplication: the values before it.
    values: torch.Tensor | None = None
    # Of the script.
    line: object = None


class Unclipped(NamedTuple):
    """The gradient before the clip: `values` times `factor`. Without values, the optimizer's gradient times it."""

    factor: float
    values: torch.Tensor | None


class Clipping:
    def __init__(self, patches: contextlib.ExitStack, modules: Callable[[], Iterable[torch.nn.Module]]) -> None:
        self._patches, self._modules = patches, modules
        # For each storage, the notes with the ranges of bytes that they are about.
        self._notes: weakref.WeakKeyDictionary[Any, list[tuple[range, Note]]] = weakref.WeakKeyDictionary()
        # A few elements of each gradient, as the backward left them.
        self._samples: dict[int, torch.Tensor] = {}
        self._latest: Note | None = None
        self._heard: set[str] = set()
        self._depth = self._backwards = 0
        self._is_early = False

    def before_backward(self) -> None:
        self._depth += 1
        self._is_early |= self._latest is not None and 0 < _number(self._latest.factor) < 1
        self._notes.clear()
        self._latest = None

    def after_backward(self, roots: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._backwards += 1
        params = {id(param): param for module in self._modules() for param in module.parameters()}
        params |= {id(node.variable): node.variable for node in hooks.leaves(roots)}
        self._samples = {key: sample for key, param in params.items() if (sample := _sample(param)) is not None}
        # This late, so that no library finds the wrappers when it is imported, and takes them for torch's own.
        for library, listen in (("torch", self._listen_to_torch), ("truestep", self._listen_to_truestep)):
            if library in sys.modules and library not in self._heard:
                self._heard.add(library)
                listen()

    def forget(self) -> None:
        self._backwards, self._is_early = 0, False

    def take(self, parts: list[Part], pending: float, engine: Note | None) -> tuple[list[Unclipped], dict[str, Any]]:
        """For each part its gradient before the clip, and what is known of the clip.

        `pending` is the factor that the optimizer is going to apply, and `engine` the clip of one that keeps its own
        copy of the gradients.
        """
        notes = [_with_limits(self._notes_on(part.holder.grad, part.window)) for part in parts]
        if engine is not None:
            notes = [each if any(n.by == "policy" for n in each) else [self._latest or engine, *each] for each in notes]
        clips = [note for each in notes for note in each if _is_clip(note)]
        kinds = {note.by for note in clips}
        by = next((kind for kind in ("hand", "policy", "library") if kind in kinds), None) or self._by_nobody(parts)
        told = {name: getattr(clips[-1], name) if clips else None for name in ("limit", "norm")}
        about = {name: None if value is None else _number(value) for name, value in told.items()}
        scale = max((_scale_at_clip(each, pending) for each in notes), default=1.0)
        found = {"by": by, **about, "scale": scale, "early": self._is_early, "backwards": self._backwards}
        self._latest = self._latest if engine is not None else None
        self.forget()
        return [_unclipped(each, pending) for each in notes], found

    def _by_nobody(self, parts: list[Part]) -> str:
        pairs = [(self._samples[id(p.holder)], _sample(p.holder)) for p in parts if id(p.holder) in self._samples]
        same = all(now is not None and now.dtype == then.dtype and now.equal(then) for then, now in pairs)
        return "nobody" if same and any(then.any() for then, _ in pairs) else "unknown"

    def _notes_on(self, tensor: Any, window: slice | None = None) -> list[Note]:
        if (memory := _memory(tensor)) is None:
            return []
        start = memory[1].start + (window.start * tensor.element_size() if window else 0)
        return [note for span, note in self._notes.get(memory[0], ()) if start in span]

    def _add(self, tensor: object, *notes: Note) -> None:
        if (memory := _memory(tensor)) is not None:
            self._notes.setdefault(memory[0], []).extend((memory[1], note) for note in notes)

    def _wrap(self, owner: Any, name: str, listener: Callable[..., None], *, first: bool = False) -> None:
        """`listener` gets the caller's frame, the result unless it is called `first`, and the arguments."""

        def heard(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._depth or not args:
                return function(*args, **kwargs)
            result = None if first else function(*args, **kwargs)
            quietly(sys._getframe(2), result, *args, *kwargs.values())
            return function(*args, **kwargs) if first else result

        quietly = torch.compiler.disable(listener)
        self._patches.enter_context(hooks.wrapped(owner, name, heard))

    def _listen_to_torch(self) -> None:
        for name, power in _IN_PLACE.items():
            self._wrap(torch.Tensor, name, functools.partial(self._multiplied, power))
        for name, power in _NEW.items():
            self._wrap(torch.Tensor, name, functools.partial(self._made, power))
        self._wrap(
            torch.Tensor, "copy_", lambda _, __, target, source, *___: self._add(target, *self._notes_on(source))
        )
        self._wrap(torch, "_foreach_mul_", functools.partial(self._multiplied, 1))
        self._wrap(torch, "_foreach_div_", functools.partial(self._multiplied, -1))
        self._wrap(torch, "_amp_foreach_non_finite_check_and_unscale_", self._unscaled)
        for owner, name in ((torch.Tensor, "clamp_"), (torch.Tensor, "clip_")):
            self._wrap(owner, name, self._clamping, first=True)
        for name in ("_foreach_clamp_min_", "_foreach_clamp_max_"):
            self._wrap(torch, name, self._clamping, first=True)

    def _listen_to_truestep(self) -> None:
        """Its kernels are not torch's, and its step folds the clip into one multiplication with the count."""
        self._wrap(sys.modules["truestep._kernels"], "scale_", functools.partial(self._multiplied, 1))
        gradients = sys.modules["truestep._norm.gradients"].Gradients
        for name in ("multiply", "multiply_each"):
            self._patches.enter_context(hooks.wrapped(gradients, name, self._policy_multiplies))
        for name in ("clamp", "cap_units"):
            self._wrap(gradients, name, self._policy_clamps, first=True)

    def _multiplied(self, power: int, caller: types.FrameType, _: object, tensors: Any, factor: Any, *__: Any) -> None:
        if (note := _note(caller, factor, power)) is not None:
            self._latest = note if note.by == "library" else self._latest
            for tensor in _listed(tensors):
                self._add(tensor, note)

    def _made(self, power: int, caller: types.FrameType, result: Any, tensor: Any, factor: Any, *_: Any) -> None:
        if power == 1 and isinstance(factor, torch.Tensor) and factor.dim() > tensor.dim():
            tensor, factor = factor, tensor
        if _memory(result) is not None and (note := _note(caller, factor, power)) is not None:
            self._add(result, *self._notes_on(tensor), note)

    def _unscaled(self, _: object, __: object, tensors: Any, ___: object, inverse: torch.Tensor) -> None:
        note = Note("scaler", inverse.clone())
        for tensor in tensors:
            self._add(tensor, note)

    def _clamping(self, _: object, __: object, tensors: Any, *___: Any) -> None:
        for tensor in _listed(tensors):
            if _memory(tensor) is not None and all(note.values is None for note in self._notes_on(tensor)):
                self._add(tensor, Note("library", values=models.local(tensor).to("cpu", copy=True)))

    def _policy_multiplies(self, multiply: Callable[..., None], gradients: Any, *args: Any) -> None:
        before = gradients._local.factors
        multiply(gradients, *args)
        for tensor, old, new in zip(gradients._local.tensors, before, gradients._local.factors, strict=True):
            self._add(tensor, Note("policy", new / old))

    def _policy_clamps(self, _: object, __: object, gradients: Any, *___: Any) -> None:
        for tensor, factor in zip(gradients._local.tensors, gradients._local.factors, strict=True):
            self._add(tensor, Note("policy", factor, values=tensor.to("cpu", copy=True)))


def _listed(tensors: Any) -> Iterable[Any]:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def _memory(tensor: Any) -> tuple[Any, range] | None:
    """Its storage and its bytes there. None for what cannot be a gradient, or shows no memory."""
    if not (type(tensor) is torch.Tensor or models.is_dtensor(tensor)) or tensor.grad_fn is not None:
        return None
    try:
        values = models.local(tensor)
        values = values._values() if values.is_sparse else values
        start = int(values.storage_offset()) * values.element_size()
        return None if values.is_meta else (values.untyped_storage(), range(start, start + values.nbytes))
    except RuntimeError:  # Inside torch.func's transforms, and for other layouts.
        return None


def _note(caller: types.FrameType, factor: Any, power: int) -> Note | None:
    """None unless the factor is one number, and the script or a clip applies it."""
    is_library = caller.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES
    if is_library and caller.f_code.co_name not in _CLIPS:
        return None
    if isinstance(factor, torch.Tensor):
        if factor.numel() != 1 or factor.is_complex() or _memory(factor) is None:
            return None
        factor = models.local(factor).clone()
    elif not isinstance(factor, int | float):
        return None
    if not is_library:
        return Note("hand", factor, power, line=(caller.f_code, caller.f_lineno))
    # A DTensor's norm may still be in pieces, and is the whole gradient's.
    norm = caller.f_locals.get("total_norm")
    return Note("library", factor, power, caller.f_locals.get("max_norm"), None if models.is_dtensor(norm) else norm)


def _number(value: Any) -> float:
    return float(models.local(value) if isinstance(value, torch.Tensor) else value)


def _factor(note: Note) -> float:
    """1 for one that cannot be undone."""
    factor = _number(note.factor)
    return factor**note.power if factor and math.isfinite(factor) else 1.0


def _is_clip(note: Note) -> bool:
    """By hand, a factor that is no ratio of a count to a small number or to the world size."""
    if note.by != "hand":
        return note.by != "scaler"
    factor, wholes = abs(_factor(note)), (*range(1, 9), hooks.rank_and_world()[1])
    ratios = (whole * size for whole in wholes for size in (factor, 1 / factor))
    return not any(math.isclose(ratio, round(ratio), rel_tol=2e-7) for ratio in ratios)


def _with_limits(notes: list[Note]) -> list[Note]:
    """In `grad / norm * 0.5` the half is the limit, and no division by a count."""
    lines = {note.line for note in notes if note.by == "hand" and note.power == -1 and _is_clip(note)}
    return [note._replace(by="limit") if note.power == 1 and note.line in lines else note for note in notes]


def _from_first_clip(notes: list[Note]) -> Iterator[Note]:
    return iter(notes[next((at for at, note in enumerate(notes) if _is_clip(note)), len(notes)) :])


def _unclipped(notes: list[Note], pending: float) -> Unclipped:
    factor, later = 1.0, _from_first_clip(notes)
    for note in later:
        if note.values is not None:
            rest = math.prod(_factor(each) for each in later if not _is_clip(each))
            return Unclipped(factor * _factor(note) * rest * pending, note.values)
        factor /= _factor(note) if _is_clip(note) else 1
    return Unclipped(factor, None)


def _scale_at_clip(notes: list[Note], pending: float) -> float:
    """The loss scale that was still in the gradient when it was clipped."""
    later = list(_from_first_clip(notes))
    scalers = [_factor(note) for note in later if note.by == "scaler"]
    return 1 / (math.prod(scalers) * pending) if scalers else 1.0


def _sample(param: torch.Tensor) -> torch.Tensor | None:
    grad = param.grad if param.is_leaf else None
    if grad is None or grad.layout != torch.strided or not (values := models.local(grad)).numel():
        return None
    return values[(0,) * (values.dim() - 1)].reshape(-1)[:16].clone()
