"""A Step's arguments, checked."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from numbers import Real

from truestep._batch.cutter import Rows, Split
from truestep._step.run import Splitting
from truestep.policies import LossScale, Norm, Spikes
from truestep.policies._base import Clip, whole_number
from truestep.policies._fixed import Groups


def clip(setting: float | Mapping[str, float] | Clip | None) -> Clip:
    """A copy, so that one policy can configure several Steps without mixing their histories."""
    if isinstance(setting, Clip):
        return copy.deepcopy(setting)
    if isinstance(setting, type | Spikes):
        raise TypeError(
            f"clip= takes a number, a dict of limits or a clipping policy such as ZClip(), not {setting!r}."
        )
    return Groups(setting) if isinstance(setting, Mapping) else Norm(math.inf if setting is None else setting)


def skip(setting: Spikes | None) -> Spikes | None:
    if not isinstance(setting, Spikes | None):
        raise TypeError(f"skip= takes a policy such as Spikes(), not {setting!r}.")
    return copy.deepcopy(setting)


def splitting(microbatch: int | str, split: Split | None, rows: Rows | None) -> Splitting:
    fixed = None if microbatch == "auto" else whole_number(microbatch, "microbatch", 1, ' or "auto"')
    if not all(function is None or callable(function) for function in (split, rows)):
        raise TypeError("split and rows must be functions: split(batch, size) and rows(batch).")
    if split is not None and rows is None and fixed is None:
        raise ValueError(
            'With split=, microbatch="auto" needs rows=, which gives a batch\'s length in the unit of size.'
        )
    if split is None and rows is not None:
        raise ValueError("rows= measures a batch for split=, and has no effect without it. Pass both or neither.")
    return Splitting(fixed, split, rows)


def loss_scale(setting: float | str | LossScale | None) -> LossScale | None:
    if setting is None or isinstance(setting, LossScale):
        return setting
    if setting == "dynamic":
        return LossScale()
    if isinstance(setting, bool) or not isinstance(setting, Real):
        raise ValueError(f'loss_scale must be a number, "dynamic" or a LossScale, not {setting!r}.')
    return LossScale(float(setting), growth=1, backoff=1)
