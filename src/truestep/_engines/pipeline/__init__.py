"""The public `Pipeline`: torch's schedules over this rank's stages."""

from __future__ import annotations

import contextlib
import itertools
import logging
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves

from truestep._comm import c10d, turns
from truestep._comm.c10d import Group
from truestep._compat import assign, torch_names
from truestep._engines.pipeline.stage import Job, Stage


class Pipeline:
    """This rank's stages, to give to `Step` and `Layout` in place of a model. It implies `stages=`.

    Every rank of `group` constructs one, and every stage is given the same batch. `loss_fn` takes the last stage's
    output and the microbatch.

    Args:
        stage: This rank's module, or a list for interleaved schedules. Of P ranks, rank r holds stages r, r + P, ...
            Under the V-shaped schedules (`ZBVZeroBubble`, `DualPipeV`) it holds stages r and 2P - 1 - r.
        group: The pipeline's ranks, as a `ProcessGroup` or a 1-D `DeviceMesh`.
        inputs: Given a microbatch, returns the first stage's argument, a tuple of arguments or a dict of keywords.
            Later stages are called with the tensors that the one before returned.
        keywords: Given a microbatch, returns a dict of keywords for every stage's forward, such as a mask.
        schedule: Any name that `torch.distributed.pipelining` knows.
        dynamic_shapes: Set this if a stage's output shapes depend on the data and not only on the inputs' shapes.
            They are then exchanged for every microbatch.

    For example::

        pipe = Pipeline(stage, group=mesh["pp"], inputs=lambda microbatch: microbatch["tokens"])
        report = Step(pipe, optimizer, clip=1.0)(lambda output, microbatch: Mean(...), batch)
    """

    def __init__(
        self,
        stage: nn.Module | Sequence[nn.Module],
        *,
        group: Group,
        inputs: Callable[[Any], Any],
        schedule: str = "1F1B",
        dynamic_shapes: bool = False,
        keywords: Callable[[Any], Mapping[str, Any]] | None = None,
    ) -> None:
        from torch.distributed.pipelining import schedules  # Takes a second to import.

        self._modules: list[nn.Module] = list(stage) if isinstance(stage, list | tuple) else [stage]  # type: ignore[list-item]
        if not self._modules or not all(isinstance(module, nn.Module) for module in self._modules):
            raise TypeError("stage must be a module or a list of modules.")
        if not callable(inputs):
            raise TypeError("inputs must be a function that picks the first stage's arguments from a microbatch.")
        if keywords is not None and not callable(keywords):
            raise TypeError("keywords must be a function that makes a dict of every stage's keywords for a microbatch.")
        c10d.ranks_of(group)
        if isinstance(group, DeviceMesh) and group.ndim != 1:
            raise ValueError(f"group= takes a 1-D mesh, not one of {group.ndim}. Pass the pipeline's own: mesh['pp'].")
        self._group = group.get_group() if isinstance(group, DeviceMesh) else group
        self._inputs, self._keywords, self._dynamic_shapes = inputs, keywords, dynamic_shapes
        self._kind: Any = schedules.get_schedule_class(schedule)
        self._single = issubclass(self._kind, schedules.PipelineScheduleSingle)
        v_shaped = issubclass(self._kind, schedules.ScheduleZBVZeroBubble | schedules.ScheduleDualPipeV)
        if self._kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
            raise ValueError(f"'{schedule}' is a base class of schedules. Name one such as '1F1B'.")
        if (self._single or v_shaped) and len(self._modules) != 1 + v_shaped:
            raise ValueError(f"'{schedule}' runs {1 + v_shaped} stage(s) on each rank, not {len(self._modules)}.")
        rank, ranks, count = self._group.rank(), self._group.size(), self._group.size() * len(self._modules)
        self._stage_indices = [rank, count - 1 - rank] if v_shaped else list(range(rank, count, ranks))
        self._last_rank = 0 if v_shaped else ranks - 1
        self._stages = [
            Stage(m, i, count, self._group) for m, i in zip(self._modules, self._stage_indices, strict=True)
        ]
        self._allows: dict[int, bool] = {}
        self._schedules: dict[int, Any] = {}
        self._connected = False

    def _checksum(self) -> int:
        """Of the settings that all ranks must share."""
        settings = self._kind.__name__, len(self._modules), bool(self._dynamic_shapes), self._keywords is None
        return zlib.crc32(repr(settings).encode())

    def _allowed(self, count: int) -> int:
        """The fewest microbatches, from `count` up, that the schedule can run."""
        for candidate in itertools.count(count):
            if candidate not in self._allows:
                try:
                    self._allows[candidate] = bool(self._build(candidate))
                except ValueError:
                    if candidate > 2 * max(count, self._stages[0].num_stages):
                        raise
                    self._allows[candidate] = False
            if self._allows[candidate]:
                break
        return candidate

    def _build(self, count: int) -> Any:
        # The stages compute the loss themselves, and learn their shapes as they go.
        stages = self._stages[0] if self._single else self._stages
        return self._kind(stages, count, loss_fn=lambda *_: None, scale_grads=False)

    def _runnable(self, count: int) -> Any:
        """Called inside an attempt, so that an error reaches every rank."""
        schedule = self._build(count)
        if self._single:
            torch_names.SINGLE_SCHEDULE.require(schedule)
            assign(schedule, _initialize_stage=lambda *_, **__: None)
        else:
            torch_names.MULTI_SCHEDULE.require(schedule)
            assign(schedule, _initialize_stages=lambda *_, **__: None)
        return schedule

    def _prepare(self, devices: Sequence[torch.device]) -> None:
        """NCCL sets a group up in its first call, which all members must make: a batch of transfers would not do."""
        if not self._connected and not all(map(c10d.is_gloo, c10d.backends(self._group).values())):
            dist.all_reduce(torch.zeros(1, device=c10d.carrier(self._group, devices[0])), group=self._group)
        self._connected = True

    def _arguments(self, microbatch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        picked = self._inputs(microbatch)
        if isinstance(picked, Mapping):
            return (), dict(picked)
        return picked if isinstance(picked, tuple) else (picked,), {}

    def _keywords_for(self, microbatch: Any) -> Mapping[str, Any]:
        made = {} if self._keywords is None else self._keywords(microbatch)
        if not isinstance(made, Mapping):
            raise TypeError(f"keywords must return a dict of keywords, not a {type(made).__name__}.")
        return made

    def _signature(self, arguments: object, fields: Callable[[], object]) -> str | None:
        """Keywords go by the microbatch's `fields`: all stages must find the same, and each may make its own."""
        if self._dynamic_shapes:
            return None
        arguments = arguments if self._keywords is None else (arguments, fields())
        leaves = [(t.shape, t.dtype, t.requires_grad) for t in tree_leaves(arguments) if isinstance(t, torch.Tensor)]
        return repr([leaves, torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))])

    def _run(self, job: Job) -> None:
        count = len(job.inputs)
        turns.announce(self, f"a schedule of {count}")
        # Taken out, so that a schedule that an exception interrupts is not used again.
        schedule = self._schedules.pop(count, None) or self._runnable(count)
        try:
            for stage in self._stages:
                stage.job = job
            with _without_schedule_dumps():
                schedule._step_microbatches([()] * count, [{}] * count, [None] * count, None, False)
        finally:
            for stage in self._stages:
                stage.clear()
        self._schedules = dict([*self._schedules.items(), (count, schedule)][-4:])

    def _forget_shapes(self) -> None:
        for stage in self._stages:
            stage.forget_shapes()


@contextlib.contextmanager
def _without_schedule_dumps() -> Iterator[None]:
    """torch logs the whole schedule as an error on any exception, also on one that is then recovered from."""
    logger = logging.getLogger("torch.distributed.pipelining.schedules")

    def below_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    logger.addFilter(below_error)
    try:
        yield
    finally:
        logger.removeFilter(below_error)
