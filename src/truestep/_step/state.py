"""What a Step carries from one batch to the next, and the format in which that is saved."""

from __future__ import annotations

import copy
import dataclasses
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from truestep._batch.sizer import Sizer
from truestep._layout.layout import Layout
from truestep._step import saved_masters
from truestep._step.trained import Trained
from truestep._torch import dtensor
from truestep.policies import LossScale, Spikes
from truestep.policies._base import Clip

VERSION = 1
Record = TypeVar("Record", "Counters", Sizer)


@dataclass
class Counters:
    # Calls of the step, skipped ones included.
    steps: int = 0
    skips: int = 0
    skips_in_a_row: int = 0
    # The last global count, and what it was for each token guessed. They set the provisional divisor.
    count: float = 1.0
    count_per_token: float = 1.0


@dataclass
class State:
    clip: Clip
    skip: Spikes | None
    loss_scale: LossScale | None
    counters: Counters = field(default_factory=Counters)
    size: Sizer = field(default_factory=Sizer)
    evaluation_size: Sizer = field(default_factory=Sizer)

    @property
    def scale(self) -> float:
        return 1.0 if self.loss_scale is None else self.loss_scale.scale

    def _policies(self) -> dict[str, Any]:
        """By keyword. A fixed loss scale has no history, and so goes with a state that has none."""
        dynamic = self.loss_scale if self.loss_scale is not None and self.loss_scale._state() else None
        return {"clip": self.clip, "skip": self.skip, "loss_scale": dynamic}

    def checksum(self) -> int:
        """Equal on ranks that will take the same decisions."""
        return zlib.crc32(repr((self.counters, self.scale)).encode())

    def save(self, layout: Layout, trained: Trained) -> dict[str, Any]:
        # The keys depend on the model alone, as torch.distributed.checkpoint loads into a state taken beforehand.
        return {
            "version": VERSION,
            "counters": dataclasses.asdict(self.counters),
            "microbatch": dataclasses.asdict(self.size),
            "evaluation_microbatch": dataclasses.asdict(self.evaluation_size),
            "policies": json.dumps(
                {keyword: [_kind(policy), policy and policy._state()] for keyword, policy in self._policies().items()}
            ),
            "masters": saved_masters.saved(layout, trained),
        }

    def load(self, saved: Mapping[str, Any], layout: Layout, trained: Trained) -> None:
        """Everything is checked before anything changes."""
        version = saved.get("version") if isinstance(saved, Mapping) else None
        if not isinstance(version, int):
            raise ValueError("This is not a Step's state: it has no version. Pass what step.state_dict() returned.")
        if version > VERSION:
            raise ValueError(f"This state has version {version}, and this truestep reads up to {VERSION}. Upgrade it.")
        try:
            counters = _record(Counters, saved["counters"])
            sizes = _record(Sizer, saved["microbatch"]), _record(Sizer, saved["evaluation_microbatch"])
            histories = self._matched_histories(json.loads(saved["policies"]))
            copies = saved_masters.matched(saved.get("masters", {}), layout, trained)
        except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(f"This Step's state is damaged or incomplete: {error!r}.") from error
        self.counters, (self.size, self.evaluation_size) = counters, sizes
        for policy, history in histories:
            policy._load(history)
        for masters, param, values in copies:
            dtensor.local(masters.of(param)).copy_(values)

    def _matched_histories(self, saved: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        matched = []
        for keyword, policy in self._policies().items():
            kind, history = saved[keyword]
            if kind != _kind(policy):
                raise ValueError(
                    f"The state was saved with {keyword}={kind}, but this Step has {keyword}={_kind(policy)}. Build "
                    "the Step as it was, or do not load its state."
                )
            if policy is not None:
                copy.copy(policy)._load(history)  # Raises if it is damaged.
                matched.append((policy, history))
        return matched


def _kind(policy: object) -> str | None:
    return None if policy is None else type(policy).__name__


def _record(kind: type[Record], saved: Mapping[str, Any]) -> Record:
    if wrong := [name for name, value in saved.items() if not isinstance(value, int | float) or not value >= 0]:
        raise TypeError(f"{wrong[0]} is {saved[wrong[0]]!r}")
    return kind(**{field.name: saved[field.name] for field in dataclasses.fields(kind)})
