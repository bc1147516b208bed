"""Holding a forward's noise still, so that a row gets the same whatever its place and its microbatch."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import random
import re
import statistics
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from truestep._compat import patch
from truestep._recovery.generators import restart
from truestep._recovery.watch import call_from_mode
from truestep._torch import dtensor

FP32 = torch.finfo(torch.float32).eps
# Of one kind and shape. A loop that draws until it likes the result would never end on a constant.
_MOST_DRAWS, _MOST_PYTHON_DRAWS = 256, 20_000
# A draw from a wider range is a seed, for a kernel that draws by position.
_SEED_RANGE = 2**24
_ADDS_UP = re.compile(r"(add|b|badd|addb|_grouped_|_scaled_)?mm|(add)?mv|linear|matmul|.*(conv|attention).*")
_NO_DRAWS = ("seed", "getstate", "setstate", "get_state", "set_state")
_DRAW_NOTHING = ("nested", "fused", "rrelu")
# torch's and NumPy's draws that use up their generator by their arguments' values, so that no seed repeats them.
_BY_VALUES = re.compile(r"(standard_|sample_|negative_)?(gamma|dirichlet|poisson|binomial|beta)")
# NumPy's draws whose elements depend on each other.
_JOINT = ("choice", "permutation", "multinomial", "dirichlet", "multivariate_normal")


class Noise(TorchDispatchMode):
    """Around a pass. It also notes what the pass has drawn, and how coarsely it has rounded.

    Dropout is off. Another draw gives the `quantile` of its distribution everywhere, or with `constant` off, or where
    that is not known, what a fresh generator gives. With `disturb`, a seed, products are rounded another way, and with
    `vary` that seed also goes into the fresh generators. The user's own `generators` are seeded, and not put back.
    """

    supports_higher_order_operators = True

    def __init__(
        self,
        devices: Collection[torch.device],
        quantile: float,
        *,
        constant: bool = True,
        disturb: int = 0,
        vary: bool = False,
        generators: Sequence[Any] = (),
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._devices = [device for device in {*devices, torch.device("cpu")} if device.type != "meta"]
        self._quantile, self._constant, self._disturb = quantile, constant, disturb
        self._own = [each for each in generators if not isinstance(each, torch.Generator)]
        self._shift = 1000 * disturb * vary
        self._draws = collections.Counter[object]()
        self.drew = self.gave_up = self.saw_batch_norm = False
        # The draws that were not constant, each with its shape. Where that goes by the rows, so does a row's noise.
        self.shapes: set[object] = set()
        # Whether something was drawn unseen: from torch's generators by other code than its operators, or the user's.
        self.escaped = False
        # Whether one row's values had a bearing on what the next one drew.
        self.drew_by_values = False
        self.rounding = FP32

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        is_compiled = "torch._dynamo" in sys.modules
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext())
            for module, owner in _other_generators():
                names = [name for name in module.__all__ if getattr(getattr(module, name), "__self__", None) is owner]
                draws = {name: functools.partial(self._draw_anew, type(owner), getattr(module, name)) for name in names}
                stack.enter_context(patch(module, **{name: draws[name] for name in names if name not in _NO_DRAWS}))
            with self:
                yield

    @contextlib.contextmanager
    def around_microbatch(self) -> Iterator[None]:
        """Each starts from the same generators."""
        self._draws.clear()
        starts = self._seed_torch()
        for _, owner in _other_generators():
            owner.seed(_seed_for(owner.__class__, self._quantile) + self._shift)
        untouched = self._seed_own()
        yield
        self._draws.clear()  # A checkpoint draws it all again.
        self.escaped |= not all(map(torch.equal, starts, map(_get_state, self._devices)))
        for _, owner in _other_generators():  # A function that was imported by its name has drawn unseen.
            next_draw = owner.random()
            self.drew |= next_draw != type(owner)(_seed_for(owner.__class__, self._quantile) + self._shift).random()
            self.shapes.add(next_draw)
        if (nexts := [each.random() for each in self._own]) != untouched:
            self.drew = self.escaped = True
            self.shapes.add(tuple(nexts))

    def _seed_own(self) -> list[float]:
        """Returns what each will draw first."""
        firsts = []
        for index, each in enumerate(self._own):
            restart(each, seed := round(100 * self._quantile) + self._shift + 100_000 * index)
            firsts.append(each.random())
            restart(each, seed)
        return firsts

    def _seed_torch(self) -> list[torch.Tensor]:
        seed = round(100 * self._quantile) + self._shift
        states = [torch.Generator(device).manual_seed(seed).get_state() for device in self._devices]
        for device, state in zip(self._devices, states, strict=True):
            _set_state(state, device)
        return states

    def _draw_anew(self, kind: type, draw: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Python's and NumPy's draws start from one seed each, so that those made row by row go by the row alone."""
        name, seed = draw.__name__, _seed_for(kind, self._quantile)
        if self not in _get_current_dispatch_mode_stack() or not self._count_draw(name, _MOST_PYTHON_DRAWS):
            return draw(*args, **kwargs)
        has_arrays = any(getattr(each, "ndim", 0) or isinstance(each, list) for each in (*args, *kwargs.values()))
        is_constant = self._constant and not has_arrays and name not in _JOINT
        result = getattr(kind(seed + (0 if is_constant else self._shift)), name)(*args, **kwargs)
        if is_constant and getattr(result, "ndim", 0) > 0:
            result[...] = result.flat[0] if result.size else 0
            return result
        sized = args[0] if result is None and args else result
        self.shapes.add((name, len(sized) if isinstance(sized, list) else getattr(sized, "shape", ())))
        self.drew_by_values |= has_arrays and _BY_VALUES.fullmatch(name) is not None
        return result

    def _count_draw(self, kind: object, most: int = _MOST_DRAWS) -> bool:
        self._draws[kind] += 1
        self.drew = True
        self.gave_up |= self._draws[kind] > most
        return self._draws[kind] <= most

    def __torch_dispatch__(self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if isinstance(op, torch._ops.HigherOrderOperator):
            return call_from_mode(op, args, kwargs or {})
        name, names, rate = _describe(op)
        values, kwargs = list(args), dict(kwargs or {})
        given = _defaults(op) | dict(zip(names, values, strict=False)) | kwargs
        fixed = {} if rate is None else {rate: 0.0}
        if name.startswith("rrelu") and "backward" not in name and given["training"]:
            slope = (1 - self._quantile) * given["lower"] + self._quantile * given["upper"]
            rate, fixed = "lower", {"lower": slope, "upper": slope}
        for key, value in fixed.items():
            if key in names[: len(values)]:
                values[names.index(key)] = value
            elif key in kwargs:
                kwargs[key] = value
        if "batch_norm" in name and "backward" not in name and isinstance(given.get("input"), torch.Tensor):
            # InstanceNorm comes as a batch of one.
            self.saw_batch_norm |= given.get("training", "update" in name and "no_" not in name) and len(values[0]) > 1
        if rate is None and torch.Tag.nondeterministic_seeded in op.tags and not name.startswith(_DRAW_NOTHING):
            result = self._draw(op, name, values, kwargs, given)
        elif rate is None:
            result = call_from_mode(op, values, kwargs)
        else:
            with self._fresh_generators():  # Some move them on even at a rate of zero.
                result = call_from_mode(op, values, kwargs)
        if not op.is_view:  # Weights that are only stored in 8 bits round nothing.
            self._round(name, result[0] if isinstance(result, tuple) and result else result)
        return result

    def _draw(self, op: Any, name: str, args: list[Any], kwargs: dict[str, Any], given: dict[str, Any]) -> Any:
        is_dropout = name == "bernoulli" and not isinstance(given.get("p", given["self"]), torch.Tensor)
        args = [None if isinstance(each, torch.Generator) else each for each in args]
        kwargs = dict(kwargs, generator=None) if "generator" in kwargs else kwargs
        if not is_dropout and not self._count_draw((name, getattr(given.get("self"), "shape", ()))):
            return call_from_mode(op, args, kwargs)
        with self._fresh_generators():
            result = call_from_mode(op, args, kwargs)
        is_held = self._constant or is_dropout or _BY_VALUES.fullmatch(name)
        constant = _constant(name, given, self._quantile) if is_held else None
        if constant is None:
            self.shapes.add((name, getattr(result, "shape", ())))
            self.escaped |= self._constant and name in ("randint", "random")
        else:
            result.copy_(constant) if isinstance(constant, torch.Tensor) else result.fill_(constant)
        return result

    @contextlib.contextmanager
    def _fresh_generators(self) -> Iterator[None]:
        before = list(map(_get_state, self._devices))
        self._seed_torch()
        try:
            yield
        finally:
            for state, device in zip(before, self._devices, strict=True):
                _set_state(state, device)

    def _round(self, name: str, result: object) -> None:
        if not isinstance(result, torch.Tensor) or not result.is_floating_point() or not result.ndim:
            return
        adds_up = _ADDS_UP.fullmatch(name) is not None
        rounding = max(torch.finfo(result.dtype).eps, _narrowed(name, result) if adds_up else 0)
        self.rounding = max(self.rounding, rounding)
        if adds_up and self._disturb and dtensor.has_memory(values := dtensor.local(result)):
            # The same for equal shapes, since a checkpoint's second forward and other ranks' copies must agree.
            generator, reach = torch.Generator(values.device).manual_seed(self._disturb), max(rounding / 2, 4 * FP32)
            factors = torch.empty_like(values, dtype=torch.float32).uniform_(1 - reach, 1 + reach, generator=generator)
            values.copy_(values * factors)


@functools.cache
def _describe(op: Any) -> tuple[str, list[str], str | None]:
    """Its family, its arguments, and the one that is a rate of dropout."""
    name = op.overloadpacket.__name__.removesuffix("_like").strip("_")
    names = [argument.name for argument in op._schema.arguments]
    rates = ("dropout_p", "dropout", *(["p"] if "dropout" in name else []))
    return name, names, next((each for each in names if each in rates), None)


@functools.cache
def _defaults(op: Any) -> dict[str, Any]:
    return {each.name: each.default_value for each in op._schema.arguments if each.has_default_value()}


def _constant(name: str, given: dict[str, Any], quantile: float) -> Any:
    if name in ("rand", "uniform"):
        return (1 - quantile) * given.get("from", 0.0) + quantile * given.get("to", 1.0)
    if name in ("randn", "normal"):
        return given.get("mean", 0.0) + given.get("std", 1.0) * statistics.NormalDist().inv_cdf(quantile)
    if name in ("randint", "random"):
        low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
        return None if high is None or high - low > _SEED_RANGE else low + int(quantile * (high - low))
    if name == "exponential":
        return -math.log1p(-quantile) / given.get("lambd", 1.0)
    if name == "bernoulli":
        return given.get("p", given["self"]) > 0
    if name in ("standard_gamma", "poisson"):
        value = given["self"] * (0.5 + quantile)
        return value.round() if name == "poisson" else value
    if name == "binomial":
        return (given["count"] * given["prob"]).round()
    if name == "sample_dirichlet":
        weights = given["self"].clone()
        weights[..., 0] *= quantile / (1 - quantile)
        return weights / weights.sum(-1, keepdim=True)
    if name == "multinomial" and (given["replacement"] or given["num_samples"] == 1):
        sums = given["self"].float().cumsum(-1)
        return (sums < quantile * sums[..., -1:]).sum(-1, keepdim=True)
    return torch.arange(given["n"], device="cpu").flip(0) if name == "randperm" else None


def _narrowed(name: str, result: torch.Tensor) -> float:
    """What a product of fp32 tensors is allowed to round to."""
    backends: Any = torch.backends
    on_gpu = (backends.cuda.matmul, backends.cudnn.conv)
    setting = ((backends.mkldnn.matmul, backends.mkldnn.conv) if result.is_cpu else on_gpu)["conv" in name]
    allowed = setting.fp32_precision if result.dtype == torch.float32 else None
    if allowed == "tf32" and not result.is_cpu:
        return torch.finfo(torch.float16).eps
    return torch.finfo(torch.bfloat16).eps if allowed == "bf16" else 0.0


def _other_generators() -> list[tuple[Any, Any]]:
    """Each module, with the generator behind its functions."""
    numpy, python = sys.modules.get("numpy.random"), cast(Any, random)
    return [(python, python.getstate.__self__), *([] if numpy is None else [(numpy, numpy.get_state.__self__)])]


@functools.cache
def _seed_for(kind: Callable[[int], Any], quantile: float) -> int:
    """One whose first draw is near the quantile, so that the quantiles take both sides of a coin's toss."""
    return next(seed for seed in itertools.count() if abs(kind(seed).random() - quantile) < 0.02)


def _get_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _set_state(state: torch.Tensor, device: torch.device) -> None:
    torch.set_rng_state(state) if device.type == "cpu" else torch.get_device_module(device).set_rng_state(state, device)
