"""A DeepSpeed engine at ZeRO 0, and what the other stages share with it.

While a step drives the engine, autograd runs the backward on a loss that the step has scaled, and the engine neither
scales, divides nor clips. At ZeRO 0 it does not reduce either: truestep's reducer does, as under DDP.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal

import torch

from truestep._comm import c10d
from truestep._comm.checksums import own_zero_sum_weight
from truestep._compat import assign, patch
from truestep._engines.base import Dtypes, OptimizerEngine, Scaler, Wrapping
from truestep._engines.deepspeed.masters import FlatMaster, Slot, has_seen_gradients
from truestep._torch.optimizers import Span, follow_weight, held_still


def nothing(*_: object, **__: object) -> None:
    pass


class Zero0(OptimizerEngine):
    name = "DeepSpeed"

    def __init__(self, engine: Any) -> None:
        self._engine, self._wrapper, self._inner = engine, engine.optimizer, engine.basic_optimizer
        if self._wrapper is not self._inner:  # ZeRO builds an Adagrad anew.
            self._inner = getattr(self._wrapper, "optimizer", self._inner)
        self.has_optimizer = self._inner is not None and type(self._inner).__name__ != "DummyOptim"
        self._group = engine.seq_data_parallel_group
        self._ranks = tuple(sorted(c10d.ranks_of(self._group)))
        self.zero_sum_weight = own_zero_sum_weight(self._ranks)
        # DeepSpeed's default of 1 is not the user's choice. It reads 0 and less as "off".
        limit = engine._config._param_dict.get("gradient_clipping")
        self.configured_clip = float(limit) if isinstance(limit, int | float) and limit > 0 else None
        self._last = self._in_backward = False
        self._idle: list[tuple[torch.Tensor, Slot]] = []
        # The engine's count of applied steps after our last. Another is the sign of a new engine or a loaded one.
        self._applied: int | None = None

    def _pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The parameters that have a master of their own, or are their own, each with it."""
        if self._wrapper is self._inner:
            return [(param, param) for group in self._inner.param_groups for param in group["params"]]
        if not hasattr(self._wrapper, "fp32_groups"):
            return []
        groups = zip(self._wrapper.fp16_groups, self._wrapper.fp32_groups, strict=True)
        return [pair for params, masters in groups for pair in zip(params, masters, strict=True)]

    def _flats(self) -> list[FlatMaster]:
        """Those that share one, as under DeepSpeed's FusedAdam."""
        if not hasattr(self._wrapper, "fp32_groups_flat"):
            return []
        flats = []
        for params, master in zip(self._wrapper.fp16_groups, self._wrapper.fp32_groups_flat, strict=True):
            offsets = itertools.accumulate((param.numel() for param in params), initial=0)
            flats.append(
                FlatMaster(master, [Slot(p, 0, at, p.numel()) for p, at in zip(params, offsets, strict=False)])
            )
        return flats

    def accumulation_steps(self) -> int:
        return int(self._engine.gradient_accumulation_steps())

    def trained(self) -> list[torch.Tensor]:
        if not self.has_optimizer:
            return []
        return [param for param, _ in self._pairs()] + [slot.param for flat in self._flats() for slot in flat.slots]

    def optimizers(self) -> list[object]:
        return [self._wrapper, self._inner, self._engine.basic_optimizer]

    def param_groups(self) -> list[dict[str, Any]]:
        return list(self._inner.param_groups)

    def master_optimizer(self) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = self._inner
        return optimizer

    def parameters(self) -> dict[int, Wrapping]:
        return dict.fromkeys(map(id, self._engine.parameters()), Wrapping(self, self._ranks, (self._group,)))

    def computes_in_fp16(self) -> bool:
        engine = self._engine
        autocast = engine.torch_autocast_dtype() if engine.torch_autocast_enabled() else None
        return engine.fp16_enabled() or torch.float16 in (autocast, engine.communication_data_type)

    def scaler(self) -> Scaler | Literal["dynamic"] | None:
        engine = self._engine
        if engine.fp16_enabled():
            return Scaler(lambda: float(engine._get_optimizer_loss_scale()), self._wrapper._update_scale)
        # Here DeepSpeed would use a GradScaler with torch's defaults, which its checkpoints leave out.
        return "dynamic" if engine.torch_autocast_enabled() and engine.torch_autocast_dtype() == torch.half else None

    def check(self, dtypes: Dtypes) -> None:
        if dtypes.grads and self._wrapper is self._inner and dtypes.grads.keys() & map(id, self.trained()):
            raise ValueError("In fp32, DeepSpeed keeps no master weights, so grad_dtype cannot hold. Leave it out.")

    @contextlib.contextmanager
    def attempt(self, dtypes: Dtypes) -> Iterator[None]:
        engine, self._in_backward = self._engine, False
        with patch(
            engine,
            _running_engine_backward=True,
            gradient_accumulation_steps=lambda: 1,
            is_gradient_accumulation_boundary=lambda: self._last,
            enable_backward_allreduce=engine.zero_optimization(),
            inside_no_sync_ctxt=False,
            # They assert that starts and stops alternate, which a failed attempt breaks.
            _start_timers=functools.partial(self._switch_timers, engine._start_timers, False),
            _stop_timers=functools.partial(self._switch_timers, engine._stop_timers, True),
        ):
            yield

    def _switch_timers(self, switch: Callable[[list[str]], None], running: bool, names: list[str]) -> None:
        switch([name for name in names if self._engine.timers(name).started_ == running])

    def before_microbatch(self, *, last: bool) -> None:
        self.finish()
        self._start_backward(last=last)

    @contextlib.contextmanager
    def around_extra_backward(self) -> Iterator[None]:
        """ZeRO takes each gradient once in a backward, so to it this one is a microbatch, and never the last."""
        last = self._last
        self._start_backward(last=False)
        yield
        self.finish()
        self._start_backward(last=last)

    def _start_backward(self, *, last: bool) -> None:
        self._last, self._in_backward = last, self.has_optimizer and torch.is_grad_enabled()

    def finish(self) -> None:
        if self._in_backward:
            self._in_backward = False
            self._end_backward()

    def _end_backward(self) -> None:
        self._engine._backward_epilogue()

    def hold_gradients(self) -> None:
        raise ValueError("A DeepSpeed engine cannot be a stage of a Pipeline. Shard the stage with fully_shard.")

    def gradients(self) -> dict[int, torch.Tensor]:
        return {id(param): param.grad for param in self.trained() if param.grad is not None}

    def hand_over(self, reached: Collection[int]) -> dict[int, torch.Tensor]:
        found, handed, self._idle = self.gradients(), {}, []
        self.clear_gradients()
        if not self._engine.zero_optimization() and self._wrapper is not self._inner:
            self._follow_weights()
        for param, master in self._pairs():
            param.grad = None
            if id(param) in reached:
                grad = found.pop(id(param), None)
                master.grad = handed[id(param)] = torch.zeros_like(master) if grad is None else grad.to(master.dtype)
        for master, slots in self._flats():
            master.grad = torch.zeros_like(master)
            for slot in filter(lambda slot: slot.length, slots):
                key, slot.param.grad = id(slot.param), None
                if key not in reached:
                    self._idle.append((master, slot))
                    continue
                handed[key] = slot.of(master.grad)
                if key in found:
                    handed[key].copy_(found.pop(key).to_dense().reshape(-1))
        return handed

    def _follow_weights(self) -> None:
        """At ZeRO 0 in 16 bits. DeepSpeed leaves the masters behind when it loads weights without the optimizer."""
        pairs = [(param.detach(), master.detach()) for param, master in self._pairs()]
        pairs += [(s.param.detach(), s.of(master).view_as(s.param)) for master, slots in self._flats() for s in slots]
        applied = self._engine.global_steps - self._engine.skipped_steps
        # It also starts by stepping on zeros, which decays the masters and counts for Adam.
        is_fresh = applied != self._applied and not has_seen_gradients(self._inner)
        if is_fresh and not (applied and all(torch.equal(master.to(weight.dtype), weight) for weight, master in pairs)):
            self._inner.state.clear()
            self._wrapper.refresh_fp32_params()
        self._applied = applied + 1
        for weight, master in pairs:
            follow_weight(master, weight)

    def step(self) -> None:
        with held_still(self._inner, [Span(master, slot.offset, slot.length) for master, slot in self._idle]):
            self._step_and_publish()

    def _step_and_publish(self) -> None:
        self._inner.step()
        for param, master in self._pairs() if self._wrapper is not self._inner else ():
            param.detach().copy_(master.detach())
        for master, slots in self._flats():
            for slot in slots:
                slot.param.detach().copy_(slot.of(master).view_as(slot.param))

    def clear_gradients(self) -> None:
        vars(self._engine).pop("_take_model_step", None)
        if self.has_optimizer:
            for master in [master for _, master in self._pairs()] + [flat.master for flat in self._flats()]:
                master.grad = None

    def record(self, *, applied: bool, norm: float, loss: float | None) -> None:
        engine = self._engine
        if hasattr(self._wrapper, "overflow"):
            assign(self._wrapper, overflow=not applied)
        assign(engine, losses=None if loss is None else torch.tensor(loss))
        # The engine counts one call of step() for each configured microbatch, and finds its boundaries by that.
        assign(engine, micro_steps=engine.micro_steps + engine.gradient_accumulation_steps() - 1)
        with patch(
            engine,
            optimizer=_Stepped(self._wrapper, applied, norm),
            gradient_clipping=lambda: 0.0,
            torch_autocast_z0_gradscaler=None,
            is_gradient_accumulation_boundary=lambda: True,
            managed_gradient_accumulation=lambda: True,
        ):
            engine.step()

    def own_loop_scale(self) -> float:
        engine = self._engine
        if not engine.is_gradient_accumulation_boundary():
            raise RuntimeError(
                "DeepSpeed has not reduced these gradients yet. Take the norm between engine.backward() and "
                "engine.step(), and only if engine.is_gradient_accumulation_boundary()."
            )
        if not self.computes_in_fp16():
            return 1.0
        with patch(engine, _manual_backward_expected=False), torch.inference_mode(False), torch.enable_grad():
            return float(engine.scale(torch.ones((), device=engine.device, requires_grad=True).clone()).detach())

    def forgo_clipping(self) -> None:
        engine = self._engine

        def unclipped(*args: object) -> None:
            vars(engine).pop("_take_model_step")
            limit = contextlib.nullcontext() if self._wrapper is self._inner else patch(self._wrapper, clip_grad=0.0)
            with patch(engine, gradient_clipping=lambda: 0.0), limit:
                engine._take_model_step(*args)

        assign(engine, _take_model_step=unclipped)


class _Stepped:
    """Stands in for the optimizer in `engine.step()`, which is then left with its bookkeeping."""

    step = zero_grad = nothing

    def __init__(self, optimizer: object, applied: bool, norm: float) -> None:
        self._optimizer, self.overflow, self._global_grad_norm = optimizer, not applied, norm

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)
