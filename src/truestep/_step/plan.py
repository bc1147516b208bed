"""What a Step works out once about its model and optimizers, and again only when one of them has changed."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence

import torch

from truestep import _kernels
from truestep._engines import Pipeline, reset_unlisted
from truestep._engines.base import Dtypes
from truestep._errors import StepError
from truestep._layout.layout import Layout
from truestep._layout.sync import Mode, Sync, wrapper_reductions
from truestep._norm.sums import LocalGradients
from truestep._optimizers.updater import Trained, Updater
from truestep._precision import grad_dtypes
from truestep._step.options import Options
from truestep._torch import dtensor

# What `StepPlan.propose` puts to the other ranks.
PROPOSED = ("changed", "in_fp16", "reduces_late", "highest_state", "lowest_state")
_WATCHED: Sequence[Callable[[torch.Tensor], object]] = (
    id,
    *map(operator.attrgetter, ("dtype", "grad_dtype", "device")),
    operator.methodcaller("stride"),
)


class StepPlan:
    """The trained parameters, their dtypes and the sums that their gradients need.

    It keeps nothing that may differ from step to step: no gradient's address, no hook and no buffer.
    """

    trained: Trained

    def __init__(self, model: object, layout: Layout, updater: Updater, options: Options) -> None:
        self.layout, self.updater, self.options = layout, updater, options
        self.pipeline = model if isinstance(model, Pipeline) else None
        self.engines = layout._local.engines
        self.params = [each.param for each in layout._local.local_params]
        self._in_units = {id(each.param) for each in layout._local.local_params if each.is_in_unit}
        # Whether any rank has fp16 or a loss scale, so that the size of the summed loss matters.
        self.in_fp16 = False
        # Whether any rank has a reduction that cannot be run twice, and so waits until all backwards have succeeded.
        self.reduces_late = False
        # Whether buckets may leave during the last backward. It ends for good once one has left too soon.
        self.overlaps = True
        # What holds from a step's first forward to its end.
        self.during_step = contextlib.ExitStack()
        self._syncs: dict[Mode, tuple[object, Sync]] = {}
        self._seen: object = None
        self._planned_for: object = None
        self._weights_checked: set[int] = set()
        self.renew()
        if layout._control.index == 0:
            grad_dtypes.warn_if_maybe_lost(self.trained.params, self.trained.dtypes)

    def renew(self) -> None:
        """Plan again if the parameters or the optimizers have changed. Local."""
        if self._look() != self._seen:
            self._seen = None
            self._plan()
            self._seen = self._look()
        else:
            self._check_engines(self.trained.dtypes)

    def _look(self) -> object:
        """By column: a tuple for each parameter would keep the garbage collector busy."""
        thawed = [param for param in self.params if param.requires_grad]
        columns = [list(map(read, thawed)) for read in _WATCHED]
        return columns, [list(map(id, params)) for params in self.updater.parameters()]

    def _check_engines(self, dtypes: Dtypes) -> None:
        for engine in self.engines:
            engine.check(dtypes)

    def _plan(self) -> None:
        listed, options, placements = self.updater.parameters(), self.options, self.layout._global.placements
        indices = self._trained_indices([param for params in listed for param in params])
        params, thawed = [self.params[i] for i in indices], [param for param in self.params if param.requires_grad]
        # FSDP reduces a unit in one dtype, with any parameters in it that this step does not train.
        bound = self._in_units.union(map(id, params))
        with_dtypes = [param for param in thawed if id(param) in bound]
        dtypes = grad_dtypes.dtypes_of(with_dtypes, options.grad_dtype, options.reduce_dtype)
        self._check_engines(dtypes)
        # Between scale() and apply() the parameters' own grad_dtypes are those that we set, which is no change.
        places = [(id(param), param.dtype, param.device, param.stride()) for param in thawed]
        planned_for = [list(map(id, own)) for own in listed], dtypes, places
        self.devices = {param.device for param in self.params}
        if planned_for == self._planned_for:
            return
        copied = frozenset(index for index in indices if placements[index].copied is not None)
        self.trained, self._with_dtypes = Trained(indices, params, dtypes, copied), with_dtypes
        self.wholes = [placements[index].whole for index in indices]
        self.accumulated_by_autograd = [param for param in thawed if id(param) not in self._in_units]
        self.needs_every_backward = len(self.accumulated_by_autograd) < len(thawed)
        used = {options.grad_dtype, options.reduce_dtype, *dtypes.grads.values(), *(param.dtype for param in params)}
        self._lacks_optimizer = bool(thawed and not listed)
        self._has_fp16 = torch.float16 in used
        self._syncs, self._verified, self._planned_for = {}, False, None
        for engine in self.engines:
            engine.set_dtypes(dtypes)
        self.updater.plan(self.trained)
        self._planned_for = planned_for

    def _trained_indices(self, listed: list[torch.Tensor]) -> tuple[int, ...]:
        index = self.layout._index
        if stranger := [param for param in listed if id(param) not in index]:
            raise ValueError(
                f"The optimizer holds a parameter of shape {list(stranger[0].shape)} that is not the model's. Build "
                "the optimizer and the Step after the model has been wrapped, sharded and moved to its device, and "
                "pass Step a list of all modules that the optimizer trains."
            )
        indices = tuple(sorted(index[id(param)] for param in listed if param.requires_grad))
        if twice := [first for first, second in itertools.pairwise(indices) if first == second]:
            raise ValueError(
                f"'{self.name(twice[0])}' is in the optimizers twice, and would be stepped twice. List it once."
            )
        return indices

    def name(self, index: int) -> str:
        return self.layout._local.local_params[index].names[0]

    def propose(self, checksum: int, *, scales_loss: bool) -> dict[str, int]:
        """Renew the plan, and say what the ranks must settle before they compute gradients."""
        self.renew()
        if self._lacks_optimizer:
            raise ValueError("This Step has no optimizer, so it can only evaluate. Pass one: Step(model, optimizer).")
        return {
            "changed": not self._verified,
            "in_fp16": scales_loss or self._has_fp16 or any(engine.computes_in_fp16() for engine in self.engines),
            "reduces_late": any(engine.reduces_late for engine in self.engines),
            "highest_state": checksum,
            "lowest_state": -checksum,
        }

    def accept(self, agreed: Mapping[str, int]) -> None:
        """A collective if any rank has a new plan: copies must be trained on all their ranks, and from equal values."""
        if agreed["highest_state"] != -agreed["lowest_state"]:
            raise StepError(
                "The ranks' Steps differ in their clip, other settings or history, so they would move the weights "
                "differently. Pass the same arguments, and call load_state_dict(), on every rank."
            )
        self.in_fp16, self.reduces_late = bool(agreed["in_fp16"]), bool(agreed["reduces_late"])
        if not agreed["changed"]:
            return
        self._forget_shapes()
        copies, (indices, params, dtypes, _) = self.layout._copies, self.trained
        copies.check_same_choice({i: (dtypes.kept(p), dtypes.wire) for i, p in zip(indices, params, strict=True)})
        # The step makes the gradients of copies equal, so only the weights can show that they are no copies.
        fresh = [index for index in indices if index not in self._weights_checked]
        copies.check_weights(fresh, [dtensor.local(self.params[index]) for index in fresh])
        self._weights_checked.update(fresh)
        self._verified = True

    def allowed(self, count: int) -> int:
        """The fewest microbatches, from `count` up, that the layout can run."""
        return count if self.pipeline is None else self.pipeline._allowed(count)

    def enforce_dtypes(self) -> None:
        """Until `clear_gradients`."""
        if self.trained.dtypes.grads or self.options.grad_dtype:
            self.during_step.enter_context(grad_dtypes.enforced(self._with_dtypes, self.trained.dtypes))

    def sync(self, mode: Mode) -> Sync:
        """The sums that no wrapper takes. A wrapper's settings may change at any time, and with them the factors."""
        reductions = wrapper_reductions(self.engines, self.trained.dtypes, mode)
        if mode not in self._syncs or self._syncs[mode][0] != reductions:
            self._syncs[mode] = reductions, self.layout._sync(self.trained.indices, self.trained.dtypes, mode)
        return self._syncs[mode][1]

    def finish_sums(self, sync: Sync) -> LocalGradients:
        """Sum over the data ranks, and what is partial or tied. Returns what this rank then holds."""
        sync.finish()
        usages = [engine.usage() for engine in self.engines] if sync.mode == "driven" else []
        unused = sync.unused().union(*(usage.unused for usage in usages))
        (indices, params, *_), grads = self.trained, self.updater.gradients()
        present = _kernels.Pinned([grad for grad in grads if grad is not None])
        if len(present) == len(grads) and not unused:
            return LocalGradients(indices, present, sync.factors, indices)
        held = [at for at, grad in enumerate(grads) if grad is not None]
        used = {id(params[at]) for at in held}.difference(unused).union(*(usage.reached for usage in usages))
        reached = tuple(index for index, param in zip(indices, params, strict=True) if id(param) in used)
        return LocalGradients(tuple(indices[at] for at in held), present, [sync.factors[at] for at in held], reached)

    def clear_gradients(self) -> None:
        for param in self.params:
            param.grad = None
        for engine in self.engines:
            engine.clear_gradients()
        self.during_step.close()
        for _, sync in self._syncs.values():
            sync.reset()

    def release(self) -> None:
        """After a failed attempt at a step: drop all that it has built up, and the memory kept from step to step."""
        self.clear_gradients()
        self._free_buckets()
        self.reset_engines()

    def reset_engines(self) -> None:
        for engine in self.engines:
            engine.reset()
        reset_unlisted(self.layout._modules)
        self._forget_shapes()

    def close(self) -> None:
        self.during_step.close()
        self._free_buckets()

    def _free_buckets(self) -> None:
        for _, sync in self._syncs.values():
            sync.free()

    def _forget_shapes(self) -> None:
        if self.pipeline is not None:
            self.pipeline._forget_shapes()
