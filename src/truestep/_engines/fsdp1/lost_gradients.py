"""Where FSDP1 would lose part of a unit's gradient without a word. Each case is mended, or noted so that all raise."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch.distributed.fsdp._common_utils import HandleTrainingState

from truestep._compat import assign, wrap
from truestep._engines.fsdp1.unit import Unit
from truestep._torch import grad_hooks


class LostGradientFixes:
    def __init__(self, unit: Unit) -> None:
        self._unit, self._handle, self._flat = unit, unit.handle, unit.flat
        self.forget()

    def forget(self) -> None:
        # The ids of original parameters that a backward reached directly, and not through the flat tensor.
        self.reached: set[int] = set()
        self._dropped = self._unreduced = False

    def check(self) -> None:
        if self._dropped or self._unreduced:
            raise RuntimeError(
                f"FSDP1 did not reduce all of the gradient of a {type(self._unit.state.module).__name__}. Checkpoint "
                "with use_reentrant=False, and let the loss depend on the unit's first forward, or use fully_shard."
            )

    @contextlib.contextmanager
    def watched(self, *, reduced_by_fsdp: bool) -> Iterator[None]:
        self.forget()
        handle = self._handle
        wrapped = wrap(
            handle,
            prepare_gradient_for_optim=self._end_backward,
            _use_unsharded_flat_param=self._gathered,
            _writeback_orig_params=self._write_back,
            _reset_is_grad_none=self._reduced,
        )
        whole = handle._use_orig_params and not handle.uses_sharded_strategy
        direct = [param for param in self._unit.params if param.requires_grad] if whole else []
        with wrapped, grad_hooks.after_accumulating(direct, functools.partial(self._arrived, reduced_by_fsdp)):
            yield

    def _end_backward(self, prepare: Callable[[], None]) -> None:
        flat = self._flat
        self._dropped |= self._unit.holds_unreduced()
        # A unit whose weights sat out this backward would lose what the earlier ones gave it.
        if hasattr(flat, "_saved_grad_shard"):
            assign(flat, _post_backward_called=True)
        prepare()

    def _gathered(self, use: Callable[[torch.Tensor], None], gathered: torch.Tensor) -> None:
        use(gathered)
        if self._handle._training_state != HandleTrainingState.FORWARD or not torch.is_grad_enabled():
            return
        # A reentrant checkpoint runs the unit again after its hook has fired. Under mixed precision the gradient then
        # goes to a new accumulator, which FSDP1 hooks only if it finds no earlier hook.
        flat = self._flat
        if flat._post_backward_called and (hook := vars(flat).pop("_post_backward_hook_state", None)):
            hook[-1].remove()
        assign(flat, _post_backward_called=False)  # FSDP1 leaves it set after a backward under no_sync().

    def _write_back(self, write_back: Callable[[], bool]) -> bool:
        # In mid-backward FSDP1 takes its own views for gradients that the user assigned, and rounds them. Under
        # no_sync() it clears the place of a missing one by its offset in the shard, which is another's in the whole.
        return not (hasattr(self._flat, "_saved_grad_shard") or self._unit.holds_unreduced()) and write_back()

    def _arrived(self, reduced_by_fsdp: bool, param: torch.Tensor) -> None:
        """Without sharding, a reentrant checkpoint inside the unit may find the parameters in place of the views."""
        self.reached.add(id(param))
        self._unreduced = reduced_by_fsdp

    def _reduced(self, reset: Callable[[], None]) -> None:
        reset()
        self._unreduced = False
