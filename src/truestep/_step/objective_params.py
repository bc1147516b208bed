"""The parameters that an objective uses itself. Every rank finds the same gradient for them, which must count once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from truestep._layout.sync import wrapper_reductions
from truestep._step.plan import StepPlan
from truestep._torch import dtensor
from truestep._torch.graph import leaves_behind

_REMEDY = "Use it in the first function, and if the objective needs it, return Mean(value * rows, rows) there."


class ObjectiveParams(TorchFunctionMode):
    """While it is entered, FSDP2's sharded parameters read as whole tensors."""

    def __init__(self, plan: StepPlan, *, across_ranks: bool) -> None:
        super().__init__()
        self._plan, self._across_ranks, self._index = plan, across_ranks, plan.layout._index
        self._gathered: dict[int, torch.Tensor] = {}
        # By the layout's index, until they have been handed on.
        self._gradients: dict[int, torch.Tensor] = {}
        self.reached: set[int] = set()

    @contextlib.contextmanager
    def readable(self) -> Iterator[None]:
        """Around the objective."""
        if not self._plan.sharded_ids:
            yield
            return
        # A rank that pads has no objective of its own, and would not gather again what the others had let go.
        for engine in self._plan.engines if self._plan.has_plain_gradients and self._across_ranks else ():
            engine.reshard()  # Or a parameter would read as the copy that a forward has left gathered.
        with register_module_forward_pre_hook(self._refuse_unit), self:
            yield

    def _refuse_unit(self, module: nn.Module, _: object) -> None:
        sharded = (self._index[id(param)] for param in module.parameters() if id(param) in self._plan.sharded_ids)
        if module._forward_pre_hooks and (index := next(sharded, None)) is not None:
            raise ValueError(f"The objective runs the sharded module of '{self._plan.name(index)}'. {_REMEDY}")

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        # An attribute, or a write such as a clamp, is of the parameter itself.
        is_attribute = func.__name__ in ("__get__", "__set__") and name not in ("T", "mT")
        kept = int(is_attribute or (name.endswith("_") and not name.endswith("__")))
        rest, kwargs = tree_map_only(torch.Tensor, self._whole, (args[kept:], kwargs or {}))
        return func(*args[:kept], *rest, **kwargs)

    def _whole(self, param: torch.Tensor) -> torch.Tensor:
        if self._plan.flat_units and self._is_flat(param._base):
            raise ValueError(f"The objective uses a parameter of shape {list(param.shape)} that FSDP1 holds. {_REMEDY}")
        if id(param) not in self._plan.sharded_ids:
            return param
        index = self._index[id(param)]
        if not dtensor.mesh_ranks(param) or not self._across_ranks:
            raise ValueError(f"The objective uses '{self._plan.name(index)}', which is sharded. {_REMEDY}")
        if index not in self._gathered:
            self._gathered[index] = dtensor.gathered(param).requires_grad_(param.requires_grad)
        return self._gathered[index]

    def _is_flat(self, base: torch.Tensor | None) -> bool:
        """FSDP1 leaves views of such a parameter in the layers."""
        is_trained = isinstance(base, nn.Parameter) and base.requires_grad
        return is_trained and (id(base) in self._plan.sharded_ids or id(base) not in self._index)

    def has(self, leaf: torch.Tensor) -> bool:
        return isinstance(leaf, nn.Parameter) or any(leaf is whole for whole in self._gathered.values())

    @staticmethod
    @contextlib.contextmanager
    def without_hooks(params: list[tuple[int, torch.Tensor]]) -> Iterator[None]:
        """They run when `terms` hands the gradients on."""
        with contextlib.ExitStack() as stack:
            for hooks in filter(None, (leaf._backward_hooks for _, leaf in params)):
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
            yield

    def behind(self, loss: torch.Tensor) -> list[tuple[int, torch.Tensor]]:
        """The trained parameters that `loss` depends on, each with the leaf that stands for it."""
        stand_ins = {id(leaf): index for index, leaf in self._gathered.items()}
        found = []
        for leaf in leaves_behind(loss):
            index = stand_ins.get(id(leaf), self._index.get(id(leaf)))
            if index is None and isinstance(leaf, nn.Parameter):
                raise ValueError(
                    f"The objective uses a parameter of shape {list(leaf.shape)} that is not the model's, and would "
                    "not be trained. Put it in a module, and pass Step a list of all modules. Or freeze it."
                )
            if index is not None and id(self._plan.params[index]) in self._plan.trained_ids:
                found.append((index, leaf))
        return sorted(found, key=lambda each: (each[0], id(each[1]) in stand_ins))

    def add(self, index: int, gradient: torch.Tensor) -> None:
        param, layout = self._plan.params[index], self._plan.layout
        if self._across_ranks:
            is_wrapped = layout._local.local_params[index].is_in_unit
            data, partial = (
                layout._global.data if is_wrapped else layout._routes.data[index],
                layout._routes.partial[index],
            )
            gradient = gradient / (len(data) * (len(partial) or 1) / (len(set(data).intersection(partial)) or 1))
        if id(param) in self._plan.sharded_ids:
            gradient = dtensor.own_part(gradient, param, f"The gradient of '{self._plan.name(index)}'")
        self._gradients[index] = self._gradients[index] + gradient if index in self._gradients else gradient
        self.reached.add(index)

    def terms(self) -> list[torch.Tensor]:
        """To add to the next backward, which then treats those that are not sharded as any other gradient."""
        params, whole = (
            self._plan.params,
            [i for i in self._gradients if id(self._plan.params[i]) not in self._plan.sharded_ids],
        )
        return [dtensor.whole((params[index] * self._gradients.pop(index)).sum()) for index in whole]

    def add_to_shards(self) -> None:
        """Once FSDP has reduced the others, as it would have reduced these."""
        plan = self._plan
        reductions = wrapper_reductions(plan.engines, plan.trained.dtypes, "driven") if self._gradients else []
        for index, gradient in self._gradients.items():
            param = plan.params[index]
            done = next(done for units in reductions for ids, done in units if id(param) in ids)
            reduced = gradient.to(dtensor.local(param).device) * (len(done.ranks) / done.divisor)
            if (so_far := dtensor.local_grad(param)) is None:
                param.grad = dtensor.like(param, reduced.to(plan.trained.dtypes.kept(param)))
            else:
                so_far.add_(reduced)
