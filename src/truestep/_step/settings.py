"""A Step's arguments, checked."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any

from truestep._batch.cutter import Rows, Split
from truestep._step.attempts import Splitting
from truestep.policies import LossScale


def whole_number(value: Any, keyword: str, least: int, also: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise ValueError(f"{keyword} must be a whole number from {least} up{also}, not {value!r}.")
    return int(value)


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
