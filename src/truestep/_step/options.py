"""A Step's arguments, checked."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import cast

import torch

from truestep._batch.cutter import Rows, Split
from truestep._batch.sequences import Sequences
from truestep._norm.clip import checked_limit
from truestep._precision.grad_dtypes import checked_dtype
from truestep.policies import LossScale, Norm, Spikes
from truestep.policies._base import Clip, whole_number
from truestep.policies._fixed import Groups


@dataclass
class Options:
    """Those that have no history."""

    # None for "auto".
    microbatch: int | None
    split: Split | Sequences | None
    rows: Rows | None
    max_skips: int
    grad_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    stats_every: int | None
    check_cuts: bool
    # None for on under "auto".
    spill: bool | None

    def __post_init__(self) -> None:
        if cast(object, self.split) is Sequences or (isinstance(self.split, Sequences) and self.rows is not None):
            raise TypeError("Pass split=Sequences(), with its brackets and without rows=: it counts tokens by itself.")
        function = None if isinstance(self.split, Sequences) else self.split
        if not all(each is None or callable(each) for each in (function, self.rows)):
            raise TypeError("split and rows must be functions: split(batch, size) and rows(batch).")
        if function is not None and self.rows is None and self.microbatch is None:
            raise ValueError(
                'With split=, microbatch="auto" needs rows=, which gives a batch\'s length in the unit of size.'
            )
        if self.split is None and self.rows is not None:
            raise ValueError("rows= measures a batch for split=, and has no effect without it. Pass both or neither.")
        if not isinstance(self.check_cuts, bool) or not isinstance(self.spill, bool | None):
            raise TypeError(f"check_cuts and spill are True or False, not {self.check_cuts!r} and {self.spill!r}.")
        self.max_skips = whole_number(self.max_skips, "max_skips", 0)
        self.stats_every = None if self.stats_every is None else whole_number(self.stats_every, "stats_every", 1)
        checked_dtype(self.grad_dtype, "grad_dtype")
        checked_dtype(self.reduce_dtype, "reduce_dtype")


def microbatch(setting: int | str) -> int | None:
    return None if setting == "auto" else whole_number(setting, "microbatch", 1, ' or "auto"')


def optimizers(setting: object) -> list[object]:
    return [] if setting is None else list(setting) if isinstance(setting, list | tuple) else [setting]


def clip(setting: float | Mapping[str, float] | Clip | None) -> Clip:
    """A copy, so that one policy can configure several Steps without mixing their histories."""
    if isinstance(setting, Clip):
        return copy.deepcopy(setting)
    if isinstance(setting, type | Spikes):
        raise TypeError(
            f"clip= takes a number, a dict of limits or a clipping policy such as ZClip(), not {setting!r}."
        )
    if isinstance(setting, Mapping):
        return Groups(setting)
    # Trainer, Lightning and DeepSpeed all read 0 as "off".
    return Norm(math.inf if setting is None or checked_limit(setting, "clip") == 0 else setting)


def skip(setting: Spikes | None) -> Spikes | None:
    if not isinstance(setting, Spikes | None):
        raise TypeError(f"skip= takes a policy such as Spikes(), not {setting!r}.")
    return copy.deepcopy(setting)


def loss_scale(setting: float | str | LossScale | None) -> LossScale | None:
    if setting is None or isinstance(setting, LossScale):
        return copy.copy(setting)
    if setting == "dynamic":
        return LossScale()
    if isinstance(setting, bool) or not isinstance(setting, Real):
        raise ValueError(f'loss_scale must be a number, "dynamic" or a LossScale, not {setting!r}.')
    return LossScale(float(setting), growth=1, backoff=1)
