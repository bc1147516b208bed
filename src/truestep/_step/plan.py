"""What a Step works out once about its model and optimizers, and again only when one of them has changed."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from truestep import _kernels
from truestep._batch.media import Media
from truestep._comm.checksums import own_zero_sum_weight, zero_sum_weight
from truestep._engines import Pipeline, Unlisted, is_wrapper
from truestep._engines.base import Dtypes, optimizer_engines
from truestep._layout.layout import Layout
from truestep._layout.sync import Mode, Sync, wrapper_reductions
from truestep._norm.sums import LocalGradients
from truestep._optimizers.updater import Trained, Updater
from truestep._precision import grad_dtypes
from truestep._recovery.snapshot import Snapshot, describe
from truestep._step.observed import Observed
from truestep._step.options import Options
from truestep._torch import dtensor
from truestep._torch.modules import all_modules
from truestep._torch.optimizers import Span

_WATCHED: Sequence[Callable[[torch.Tensor], object]] = (
    id,
    *map(operator.attrgetter, ("dtype", "grad_dtype")),
    *(torch.Tensor.get_device, torch.Tensor.numel, torch.Tensor.stride),
)


class Turn(NamedTuple):
    """A microbatch's place among those of an attempt. One that is not `real` is padding."""

    first: bool
    last: bool
    real: bool
    # Whether it is a probe's, which is undone.
    probing: bool = False


class StepPlan:
    """The trained parameters, their dtypes and the sums that their gradients need.

    It keeps nothing that may differ from step to step: no gradient's address, no hook and no buffer.
    """

    trained: Trained

    def __init__(self, model: object, layout: Layout, updater: Updater, options: Options) -> None:
        self.layout, self.updater, self.options = layout, updater, options
        self.pipeline = model if isinstance(model, Pipeline) else None
        self.engines = layout._local.engines
        self.unlisted = Unlisted(layout._modules, self.engines)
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
        # Whether the fp32 sums of many 16-bit gradients may be tried, and whether any rank has such gradients.
        self.wide_sums_fit, self.any_in_16_bits = True, False
        # Whether this step compares the copies of the weights, out of turn.
        self.compares_weights = False
        # The steps taken so far, from which random rounding takes its seed.
        self.steps = 0
        self.observed = Observed()
        # An adapter's losses that are modules, and whose state is put back with the model's.
        self.loss_modules: list[nn.Module] = []
        # Whether the passes under way are a trial's, in which compiled code runs eagerly.
        self.in_trial = False
        # Whether an adapter knows that the function goes by row. That decides where too few rows fit for a trial.
        self.goes_by_row = False
        # While the user's function runs: it may hand its result to this, to go on after the backward.
        self.finish_microbatch: Callable[[object], None] | None = None
        # That of the microbatch under way, and whether the last must run even if it is padding.
        self.turn, self.needs_last_turn = Turn(first=True, last=True, real=True), False
        # What this attempt multiplies a real microbatch's loss by, by whether it is a mean. A function that has done
        # that to its own backwards says by what.
        self.multipliers: dict[bool, float] = {}
        self.weighed_by = 1.0
        self._read_wrappers()
        # The ids of the optimizers' parameters that loss_fn was seen to thaw. They stay in the plan.
        self._thawed_by_loss: set[int] = set()
        self._syncs: dict[Mode, tuple[object, Sync]] = {}
        self._seen: object = None
        self._planned_for: object = None
        # The indices of the parameters whose copies have been compared.
        self.weights_checked: set[int] | None = None
        self.renew()
        if layout._control.index == 0:
            grad_dtypes.warn_if_maybe_lost(self.trained.params, self.trained.dtypes)

    def _read_wrappers(self) -> None:
        local_params, modules = self.layout._local.local_params, all_modules(self.layout._modules)
        self.media = Media(modules)
        self._wrappers = {id(module) for module in modules if is_wrapper(module)}
        self.flat_units = [unit.params for engine in self.engines for unit in engine.flat_units()]
        # FSDP1 and ZeRO exchange the memory behind their parameters as they run.
        self.watched_params = [each.param for each in local_params if each.spread or not each.is_in_unit]
        self.gathers_weights = any(engine.gathers_weights for engine in self.engines)
        gathered = (
            each for each in local_params if each.is_in_unit and each.wrapping and each.wrapping.engine.gathers_weights
        )
        # The parameters that are whole only within a forward.
        self.sharded_ids = {id(each.param) for each in gathered}
        # Also where the model may communicate past torch's dispatcher, as libraries for experts do.
        self.always_pads = any(each.is_in_unit or each.spread or each.sharded or each.partial for each in local_params)
        self.engine_holds_gradients = bool(optimizer_engines(self.engines))
        self.always_pads |= self.engine_holds_gradients
        # Whether the gradients are all on the parameters, from where they can be set aside.
        self.has_plain_gradients = len(self.watched_params) == len(self.params) and not self.engine_holds_gradients
        watched = set(map(id, self.watched_params)) - self._in_units
        for layer in modules:
            renormalises = isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
            if renormalises and self._in_units and id(getattr(layer, "weight", None)) not in watched:
                raise ValueError(
                    "Embedding(max_norm=) changes its weight in the forward, which FSDP and ZeRO do not keep. Remove "
                    "max_norm, and renormalise the rows that it returns."
                )

    def layers(self, stage: nn.Module | None = None) -> list[nn.Module]:
        """The model's own modules as they are now, or those of one stage."""
        found = all_modules([*self.layout._modules, *self.loss_modules] if stage is None else [stage])
        return [layer for layer in found if id(layer) not in self._wrappers] if self._wrappers else found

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
        return columns, [list(map(id, params)) for params in self.updater.parameters()], len(self._thawed_by_loss)

    def _check_engines(self, dtypes: Dtypes) -> None:
        for engine in self.engines:
            engine.check(dtypes)

    def _plan(self) -> None:
        listed, options, placements = self.updater.parameters(), self.options, self.layout._global.placements
        indices = self._trained_indices([param for params in listed for param in params])
        params, thawed = [self.params[i] for i in indices], list(filter(self._may_train, self.params))
        # FSDP reduces a unit in one dtype, with any parameters in it that this step does not train.
        bound = self._in_units.union(map(id, params))
        with_dtypes = [param for param in thawed if id(param) in bound]
        dtypes = grad_dtypes.dtypes_of(with_dtypes, options.grad_dtype, options.reduce_dtype)
        self._check_engines(dtypes)
        # Between scale() and apply() the parameters' own grad_dtypes are those that we set, which is no change.
        places = [
            (id(p), p.dtype, p.device, p.shape, p.stride(), id(p) in self._in_units and p.requires_grad) for p in thawed
        ]
        planned_for = [list(map(id, own)) for own in listed], dtypes, places
        self.devices = {param.device for param in self.params}
        if planned_for == self._planned_for:
            return
        copied = frozenset(index for index in indices if placements[index].copied is not None)
        self.trained, self._with_dtypes = (
            Trained(indices, params, dtypes, copied, list(map(self._zero_sum_weight, indices))),
            with_dtypes,
        )
        self.trained_ids = set(map(id, params))
        self._frozen = [param for own in listed for param in own if id(param) not in self.trained_ids]
        flattened = {id(param) for unit in self.flat_units for param in unit}
        self.hidden_from_loss = [param for param in params if id(param) not in flattened]
        self._opaque = [index for index in indices if dtensor.is_opaque(dtensor.local(self.params[index]))]
        self.overlaps &= not self._opaque
        narrow = [param for param in params if dtypes.kept(param).itemsize == 2]
        self.in_16_bits = [] if self.engine_holds_gradients else narrow  # DeepSpeed adds up as it is configured.
        self.wholes = [placements[index].whole for index in indices]
        self.accumulated_by_autograd = [param for param in thawed if id(param) not in self._in_units]
        self.needs_every_backward = len(self.accumulated_by_autograd) < len(thawed)
        used = {options.grad_dtype, options.reduce_dtype, *dtypes.grads.values(), *(param.dtype for param in params)}
        self.lacks_optimizer = bool(thawed and not listed)
        self.has_fp16 = torch.float16 in used
        self._syncs, self.verified, self._planned_for = {}, False, None
        for engine in self.engines:
            engine.set_dtypes(dtypes)
        self.updater.plan(self.trained)
        self._planned_for = planned_for

    def _may_train(self, param: torch.Tensor) -> bool:
        return param.requires_grad or id(param) in self._thawed_by_loss

    def note_thawed(self) -> bool:
        """After an attempt. Whether it has thawed some of the optimizers' parameters, which the next plan then has."""
        thawed = [id(param) for param in self._frozen if param.requires_grad or param.grad is not None]
        self._thawed_by_loss.update(thawed)
        return bool(thawed)

    def keep_refrozen(self) -> None:
        """The user's own loop may thaw a parameter for its backward alone, and the optimizer would still step it."""
        listed = itertools.chain(self.trained.params, self._frozen)
        self._thawed_by_loss.update(id(param) for param in listed if not param.requires_grad and param.grad is not None)

    def _zero_sum_weight(self, index: int) -> int:
        """Among its copies, and among the ranks of its mesh. Each weight has its own multiple of them."""
        placement, spread = self.layout._global.placements[index], self.layout._local.local_params[index].spread
        among_pieces = own_zero_sum_weight(spread.ranks) if spread and spread.piece is not None else 0
        return (zero_sum_weight(placement.position, len(placement.holders)) + 7 * among_pieces) * (placement.weight + 1)

    def _trained_indices(self, listed: list[torch.Tensor]) -> tuple[int, ...]:
        index = self.layout._index
        if stranger := [param for param in listed if id(param) not in index]:
            raise ValueError(
                f"The optimizer holds a parameter of shape {list(stranger[0].shape)} that is not the model's. Build "
                "the optimizer and the Step after the model has been wrapped, sharded and moved to its device, and "
                "pass Step a list of all modules that the optimizer trains."
            )
        indices = tuple(sorted(index[id(param)] for param in listed if self._may_train(param)))
        if twice := [first for first, second in itertools.pairwise(indices) if first == second]:
            raise ValueError(
                f"'{self.name(twice[0])}' is in the optimizers twice, and would be stepped twice. List it once."
            )
        return indices

    def name(self, index: int) -> str:
        return self.layout._local.local_params[index].names[0]

    def require_kept(self, snapshots: Iterable[Snapshot], consequence: str) -> None:
        """Raise if a tensor was written that the snapshots have no copy of."""
        for key in (key for snapshot in snapshots for key in snapshot.tensors.lost):
            name = f"'{self.name(self.layout._index[key])}'" if isinstance(key, int) else describe(key)
            raise RuntimeError(
                f"{consequence}: loss_fn has changed {name} in place, which it had not been seen to do before, so "
                "there is no copy of it. From now on there will be. To avoid this, change a clone, or do it outside "
                "loss_fn."
            )

    def allowed(self, count: int) -> int:
        """The fewest microbatches, from `count` up, that the layout can run."""
        return count if self.pipeline is None else self.pipeline._allowed(count)

    def prepare_engines(self) -> None:
        """On all ranks, before each attempt."""
        for engine in (*self.engines, self.unlisted):
            engine.prepare()
        if self.pipeline is not None:
            self.pipeline._prepare([self.layout._copies.device])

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

    def finish_sums(self, sync: Sync, reached_too: Iterable[int] = ()) -> LocalGradients:
        """Sum over the data ranks, and what is partial or tied. Returns what this rank then holds.

        `reached_too` are the indices of parameters that were given a gradient past their wrapper.
        """
        for index in self._opaque if self.layout._control.size > 1 else ():
            if (grad := self.params[index].grad) is not None and dtensor.is_opaque(values := dtensor.local(grad)):
                raise TypeError(
                    f"The gradient of '{self.name(index)}' is a {type(values).__name__}, which cannot be summed over "
                    "ranks. Have the subclass's backward return a plain tensor, or freeze the parameter."
                )
        sync.finish()
        usages = [engine.usage() for engine in self.engines] if sync.mode == "driven" else []
        unused = sync.unused().union(*(usage.unused for usage in usages))
        unused -= {id(self.params[index]) for index in reached_too}
        (indices, params, *_), grads = self.trained, self.updater.gradients()
        present = _kernels.Pinned([grad for grad in grads if grad is not None])
        if len(present) == len(grads) and not unused:
            return LocalGradients(indices, present, sync.factors, indices)
        held = [at for at, grad in enumerate(grads) if grad is not None]
        used = {id(params[at]) for at in held}.difference(unused).union(*(usage.reached for usage in usages))
        reached = tuple(index for index, param in zip(indices, params, strict=True) if id(param) in used)
        return LocalGradients(tuple(indices[at] for at in held), present, [sync.factors[at] for at in held], reached)

    def unreduced_gradients(self) -> list[torch.Tensor | None]:
        """This rank's values of each trained parameter's gradient, before any sum that is still due."""
        kept = {key: grad for engine in optimizer_engines(self.engines) for key, grad in engine.gradients().items()}
        grads = (kept.get(id(param), param.grad) for param in self.trained.params)
        return [None if grad is None else dtensor.local(grad) for grad in grads]

    def idle_everywhere(self) -> list[Span]:
        """Where the parameters lie that no rank's backward reached, and that are merged with others. A collective."""
        own = {
            f"{n}:{name}": span for n, engine in enumerate(self.engines) for name, span in engine.usage().idle.items()
        }
        told = self.layout._control.gather("finding unused parameters", list(own))
        return [own[name] for name in set(own).intersection(*told) if own[name].length]

    def clear_gradients(self, but: Container[int] = ()) -> None:
        for param in [param for param in self.params if id(param) not in but] if but else self.params:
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
        for engine in (*self.engines, self.unlisted):
            engine.reset()
        self.forget_shapes()

    def close(self) -> None:
        self.during_step.close()
        self._free_buckets()

    def _free_buckets(self) -> None:
        for _, sync in self._syncs.values():
            sync.free()

    def forget_shapes(self) -> None:
        if self.pipeline is not None:
            self.pipeline._forget_shapes()
