"""TRL logs from inside its loss. Here each pass logs apart, and only the passes that count are combined."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from truestep._comm.control import Control
from truestep._compat import assign, patch

TOKENS = "num_tokens"
# Of a whole step, and so wrong in a part of it.
_LEFT_OUT = ("step_time", "entropy_coef")
_TOPIC = "combining a TRL trainer's logs"
# A name, a value, and the count that it is a mean over.
Entry = tuple[str, float, float]


@contextlib.contextmanager
def apart(trainer: Any, counts: Mapping[str, float], entries: list[Entry]) -> Iterator[None]:
    logged = collections.defaultdict[str, list[Any]](list)
    counter = patch(trainer, _total_train_tokens=0) if TOKENS in counts else contextlib.nullcontext()
    with patch(trainer, _metrics=dict.fromkeys(trainer._metrics, logged)), counter:
        yield
    entries += [(TOKENS, 0.0, counts[TOKENS])] if logged.pop(TOKENS, None) and TOKENS in counts else []
    for name in logged.keys() - _LEFT_OUT:
        entries += [(name, float(value), counts.get(name, counts[""])) for value in logged[name]]


def record(trainer: Any, mode: str, entries: list[Entry], control: Control) -> dict[str, float]:
    """Put all ranks' numbers where TRL would have put those of one batch. A collective."""
    by_name = collections.defaultdict[str, list[tuple[float, float]]](list)
    for name, value, count in sorted(entry for own in control.gather(_TOPIC, entries) for entry in own):
        by_name[name] += [(value, count)] if count else []  # TRL gives NaN or 0 where there is no token.
    if TOKENS in by_name:
        tokens = round(sum(count for _, count in by_name.pop(TOKENS))) * (mode == "train")
        assign(trainer, _total_train_tokens=trainer._total_train_tokens + tokens)
        trainer._metrics[mode][TOKENS] = [trainer._total_train_tokens]
    combined = {name: _combined(name, found) for name, found in by_name.items() if found}
    for name, value in combined.items():
        trainer._metrics[mode][name].append(value)
    return combined


def _combined(name: str, found: list[tuple[float, float]]) -> float:
    if name.endswith(("_min", "/min", "_max", "/max")):
        values = [value for value, _ in found if not math.isnan(value)]
        return (min if name.endswith("min") else max)(values, default=math.nan)
    return sum(value * count for value, count in found) / sum(count for _, count in found)
