"""A Trainer's Step, kept in line with its optimizer and its clip, which a callback may change at any time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from truestep._compat import assign
from truestep._frameworks.accelerate import unwrapped
from truestep._layout.layout import Layout
from truestep._norm.gradients import Weights
from truestep._step import options
from truestep._step.step import Step
from truestep._torch.graph import nodes_behind
from truestep.integrations._trainer import hooks, window


class _Unstepped(torch.optim.Optimizer):
    """For what Trainer's optimizer lacks and a callback may step. A Step finishes only its optimizers' gradients."""

    def __init__(self, params: list[torch.Tensor], outside: list[torch.Tensor]) -> None:
        super().__init__(params, {})
        self._outside = outside
        self.left: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.left = [(param, param.grad) for param in self._outside]


class Stepping:
    def __init__(self, trainer: Any, step_options: Mapping[str, Any]) -> None:
        self._trainer, self._options = trainer, step_options
        self._step: Step | None = None
        self._built_for: object = None
        self._limit: float | None = None
        self._unstepped: _Unstepped | None = None
        # Parameters outside the model: those that the Step has, and those of other optimizers that no loss has reached.
        self._outside: list[torch.Tensor] = []
        self._unclaimed: list[torch.Tensor] = []

    def current(self) -> Step:
        return self._step or self.renew()

    def renew(self) -> Step:
        """Before each window. A collective if the optimizer has changed."""
        trainer, step = self._trainer, self._step
        if step is None or (not trainer.is_deepspeed_enabled and self._key(step._plan.params) != self._built_for):
            step = self._build()
        limit = 0 if hooks.has_own_clip(trainer) else max(trainer.args.max_grad_norm or 0, 0)
        if "clip" not in self._options and limit != self._limit:
            # Stock clips the model's gradients only.
            step._state.clip, self._limit = options.clip({"0:*": limit} if limit and self._outside else limit), limit
            step._state.clip._bind(Weights(step.layout))
        held = [each for owner in (trainer, *trainer.callback_handler.callbacks) for each in vars(owner).values()]
        others = [each for each in held if isinstance(each, torch.optim.Optimizer) and each is not trainer.optimizer]
        params = [] if trainer.is_deepspeed_enabled or "layout" in self._options else _params_of(others)
        self._unclaimed = [param for param in params if id(param) not in step.layout._index]
        return step

    def _key(self, params: Iterable[torch.Tensor]) -> object:
        optimizer = self._trainer.optimizer
        return unwrapped(optimizer), list(map(id, self._left_out(params))), len(_params_of([optimizer]))

    def _left_out(self, params: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        stepped = set(map(id, _params_of([self._trainer.optimizer])))
        return [param for param in params if param.requires_grad and id(param) not in stepped]

    def _build(self) -> Step:
        trainer, state = self._trainer, None if self._step is None else self._step.state_dict()
        self.close()
        model, optimizers = trainer.model_wrapped, [trainer.optimizer]
        layout = self._options.get("layout") or Layout(model)
        if not trainer.is_deepspeed_enabled:
            known = {*layout._index, *map(id, self._outside)}
            self._outside += [param for param in _params_of(optimizers) if id(param) not in known]
            if self._outside and "layout" not in self._options:
                layout = Layout(model := [model, nn.ParameterList(self._outside)])
            params = [each.param for each in layout._local.local_params]
            left_out = self._left_out(params)
            self._unstepped = _Unstepped(left_out, self._left_out(self._outside)) if left_out else None
            optimizers = [self._prepared(trainer.optimizer), *filter(None, [self._unstepped])]
            self._built_for = self._key(params)
        given: dict[str, Any] = {"clip": 0, **self._options, "layout": layout, "split": window.split}
        self._step, self._limit = Step(model, optimizers, rows=window.rows, **given), None
        self._step._wrappers.under_adapter = True
        if state is not None:
            self._step._truestep_state.resume(state)
        return self._step

    def _prepared(self, optimizer: Any) -> Any:
        """The loss scale and the scheduler go by Accelerate's wrappers. Any of them can say that a step was skipped."""
        accelerator = self._trainer.accelerator
        for earlier in accelerator._optimizers:
            assign(earlier, _is_overflow=False)
        return optimizer if unwrapped(optimizer) is not optimizer else accelerator.prepare_optimizer(optimizer, False)

    def reached(self, loss: torch.Tensor) -> list[int]:
        """The places of the parameters outside the model that this loss trains for another optimizer."""
        nodes = nodes_behind(loss) if self._unclaimed else ()
        leaves = {id(getattr(node, "variable", None)) for node in nodes}
        return [at for at, param in enumerate(self._unclaimed) if id(param) in leaves]

    def claim(self, places: set[int]) -> None:
        """A collective."""
        if places:
            self._outside += [param for at, param in enumerate(self._unclaimed) if at in places]
            self._build()
            self.renew()

    def start_training(self) -> None:
        """A schedule-free optimizer moves the weights for this. Within an attempt, a retry would put them back."""
        if callable(train := getattr(self._trainer.optimizer, "train", None)):
            train()

    def end_step(self) -> None:
        """Stock clears the model's gradients only, so a later callback may step the others."""
        while self._unstepped is not None and self._unstepped.left:
            param, grad = self._unstepped.left.pop()
            param.grad = grad

    def close(self) -> None:
        if self._step is not None:
            self._step.close()
            self._step = None


def _params_of(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return list({id(param): param for group in groups for param in group["params"]}.values())
