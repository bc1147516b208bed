"""Wrappers that `loss_fn` may run, though the Step was not given them: a teacher, a reference model, a critic.

A failed attempt stops each rank at another point of their forward. They are put back so that all ranks run them alike.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import TrainingState
from torch.nn.parallel import DistributedDataParallel

from truestep._comm import c10d
from truestep._compat import assign
from truestep._engines import deepspeed, fsdp2
from truestep._engines.base import Dtypes, Engine
from truestep._engines.ddp import Ddp
from truestep._engines.deepspeed.zero3 import Zero3
from truestep._engines.fsdp1 import Fsdp1
from truestep._engines.unlisted_units import UnlistedUnits, gathering_methods
from truestep._torch.dynamo import eager

_watching: list[Unlisted] = []


class _Before(NamedTuple):
    """A DDP module as it was before it first ran."""

    syncs_buffers: bool
    # Those that it was about to overwrite with rank 0's, each with a copy.
    buffers: list[tuple[torch.Tensor, torch.Tensor]]
    # Whether its buckets were still to be rebuilt, which it does on a rank that has finished a backward.
    rebuilds: bool


class Unlisted(Engine):
    """It keeps none of them alive."""

    def __init__(self, models: Sequence[nn.Module], engines: Sequence[Engine]) -> None:
        self._models = models
        self._listed = {id(module) for model in models for module in model.modules()}
        self._listed |= {id(engine.ddp) for engine in engines if isinstance(engine, Ddp)}
        self._ran: weakref.WeakKeyDictionary[Any, _Before] = weakref.WeakKeyDictionary()
        # The DDP modules that ran with gradients, and those of them whose reducer a failure has left out of step.
        self._armed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._broken: weakref.WeakSet[Any] = weakref.WeakSet()
        # The FSDP1 modules and ZeRO 3 engines that have ever run. They keep some weights gathered between forwards, so
        # a rank that had not reached one when the attempt failed must let go of those too.
        self._sharded: weakref.WeakSet[Any] = weakref.WeakSet()
        # The FSDP1 modules that were at rest, each with how far its record of the units' order had got.
        self._resting: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self.units = UnlistedUnits()

    def prepare(self) -> None:
        self.units.prepare()
        for known in (self._ran, self._armed, self._resting):
            known.clear()
        self._resting.update(_at_rest([each for each in self._sharded if isinstance(each, FullyShardedDataParallel)]))

    @contextlib.contextmanager
    def attempt(self, dtypes: Dtypes) -> Iterator[None]:
        """No library keeps a list of its wrappers, so they are met as they run."""
        with contextlib.ExitStack() as stack:
            _watching.append(self)
            stack.callback(_watching.remove, self)
            stack.enter_context(self.units.attempt())
            for methods, announce in ((_entrances, _announce), (gathering_methods, _announce_gather)):
                for kind, name in methods() if c10d.world_size() > 1 else ():
                    if (method := getattr(kind, name, None)) is not None:
                        stack.callback(assign, kind, **{name: method})
                        assign(kind, **{name: _announced(method, announce)})
            yield

    def before_forward(self, wrapper: Any) -> None:
        if id(wrapper) in self._listed or wrapper in self._sharded:
            return
        if isinstance(wrapper, DistributedDataParallel):
            self._note_ddp(wrapper)
        elif isinstance(wrapper, FullyShardedDataParallel):
            inside = (each for each in wrapper.modules() if id(each) not in self._listed)
            states = [each for each in inside if isinstance(each, FullyShardedDataParallel)]
            self._sharded.update(states)
            self.units.name_units_of(wrapper)
            self._resting.update(resting := _at_rest(states))
            _reset_fsdp1(resting)  # Another rank may have met it in an attempt that failed.
        elif wrapper.zero_optimization_stage() == 3 and wrapper.basic_optimizer is None:
            self._sharded.add(wrapper)
            self.units.name_units_of(wrapper)
            Zero3(wrapper).reset()

    def _note_ddp(self, ddp: Any) -> None:
        if ddp in self._broken and torch.is_grad_enabled():
            raise ValueError(
                f"loss_fn runs a {type(ddp.module).__name__} under DDP with gradients, and a failed attempt has left "
                "its reducer in mid-step. Give it to the Step too, as in Step([model, other], optimizer), or run it "
                "under torch.no_grad()."
            )
        if ddp not in self._ran:
            buffers = [(each, each.clone()) for each in ddp.module.buffers()] if ddp.will_sync_module_buffers() else []
            rebuilds = not ddp._has_rebuilt_buckets and (ddp.static_graph or not ddp.find_unused_parameters)
            self._ran[ddp] = _Before(ddp.require_forward_param_sync, buffers, rebuilds)
        if (
            torch.is_grad_enabled()
            and ddp.require_backward_grad_sync
            and any(p.requires_grad for p in ddp.parameters())
        ):
            self._armed.add(ddp)

    def reset(self) -> None:
        self.units.reset()
        while self._ran:
            ddp, before = self._ran.popitem()
            assign(ddp, require_forward_param_sync=before.syncs_buffers)
            for buffer, copy in before.buffers:
                buffer.data.copy_(copy)
            if ddp in self._armed and (before.rebuilds or _is_reducing(ddp)):
                self._broken.add(ddp)
        _reset_fsdp1(dict(self._resting))
        fsdp2.reset_others(module for model in self._models for module in model.modules())
        for engine in filter(deepspeed.is_engine, self._sharded):
            Zero3(engine).reset()


def _at_rest(states: list[Any]) -> dict[Any, tuple[int, int]]:
    # One that is between a forward and its backward, or whose weights the user has summoned, is in use.
    busy = {id(state._exec_order_data) for state in states if _is_in_use(state)}
    records = {state: state._exec_order_data for state in states if id(state._exec_order_data) not in busy}
    return {state: (record._iter, len(record.handles_pre_forward_order)) for state, record in records.items()}


def _reset_fsdp1(resting: dict[Any, tuple[int, int]]) -> None:
    if resting:
        others = Fsdp1(dict.fromkeys(resting, ""))
        others.records = [(state._exec_order_data, *then) for state, then in resting.items()]
        others.reset()


def _entrances() -> list[tuple[type, str]]:
    # replicate() never calls DDP's forward.
    known: list[tuple[type, str]] = [(DistributedDataParallel, "_pre_forward"), (FullyShardedDataParallel, "forward")]
    return [*known, (sys.modules["deepspeed"].DeepSpeedEngine, "forward")] if deepspeed.is_loaded() else known


@functools.cache  # Or torch.compile would see a new function in every step.
def _announced(method: Callable[..., Any], announce: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def announced(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        announce(wrapper, *args)
        return method(wrapper, *args, **kwargs)

    return announced


@eager
def _announce(wrapper: Any, *_: Any) -> None:
    for unlisted in _watching:
        unlisted.before_forward(wrapper)


@eager
def _announce_gather(owner: Any, *args: Any) -> None:
    for unlisted in _watching[-1:]:
        unlisted.units.before_gather(owner, *args)


def _is_in_use(state: Any) -> bool:
    awaits_backward = state._handle is not None and hasattr(state._handle.flat_param, "_post_backward_hook_state")
    return awaits_backward or state.training_state != TrainingState.IDLE


def _is_reducing(ddp: Any) -> bool:
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return True
    return False
