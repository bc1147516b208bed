"""What a Step carries from one batch to the next, and the format in which that is saved."""

from __future__ import annotations

import copy
import json
import logging
import math
import operator
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from truestep._batch.sizer import Budget, Sizer, Sizes
from truestep._errors import StepError
from truestep._optimizers.wrappers import GradScalerScale
from truestep._step import saved_masters
from truestep._step.options import Options
from truestep._step.plan import StepPlan
from truestep.policies import AGC, AdaGC, AutoClip, LossScale, Norm, Spikes, Value, ZClip
from truestep.policies._base import Clip
from truestep.policies._fixed import Groups

VERSION = 1
# Each saved key with its field. These sets never grow: torch.distributed.checkpoint refuses an older save over one
# missing key, before our code runs. New state goes inside the JSON text under "policies".
_COUNTERS = {
    "steps": "steps",
    "skips": "skips",
    "skips_in_a_row": "skips_in_a_row",
    "count": "count",
    "count_per_token": "count_per_token",
}
_SIZER = {
    "size": "size",
    "fits": "fits",
    "fails": "fails",
    "calm": "calm",
    "patience": "patience",
    "strained": "memory_tight",
}
# What each policy is saved as. A state loads with or without a framework's GradScaler.
_KINDS: dict[type, str] = {
    Norm: "Norm",
    Groups: "Groups",
    Value: "Value",
    AGC: "AGC",
    AutoClip: "AutoClip",
    ZClip: "ZClip",
    AdaGC: "AdaGC",
    Spikes: "Spikes",
    LossScale: "LossScale",
    GradScalerScale: "LossScale",
}

logger = logging.getLogger("truestep")


@dataclass
class Counters:
    # Calls of the step, skipped ones included.
    steps: int = 0
    skips: int = 0
    skips_in_a_row: int = 0
    # The last global count, and what it was for each token guessed. They set the provisional divisor.
    count: float = 1.0
    count_per_token: float = 1.0

    def count_step(self, skip_reason: str | None, max_skips: int, *, logs: bool) -> None:
        self.steps += 1
        if skip_reason is None:
            self.skips_in_a_row = 0
            return
        self.skips += 1
        self.skips_in_a_row += 1
        if logs:
            logger.warning("Skipped step %d: %s.", self.steps - 1, skip_reason)
        if self.skips_in_a_row > max_skips:
            raise StepError(
                f"{self.skips_in_a_row} steps in a row were skipped, the last for: {skip_reason}. The weights are "
                "those of the last applied step. Check the data and the learning rate, or raise max_skips."
            )


@dataclass
class State:
    clip: Clip
    skip: Spikes | None
    loss_scale: LossScale | None
    counters: Counters = field(default_factory=Counters)
    sizes: Sizes = field(default_factory=Sizes)
    evaluation_sizes: Sizes = field(default_factory=Sizes)
    # Whether gradients that this Step had scaled overflowed in another Step, since its scale last moved.
    overflowed_elsewhere: bool = False
    _loaded_at: int | None = None

    @property
    def scale(self) -> float:
        return 1.0 if self.loss_scale is None else self.loss_scale.scale

    def _policies(self) -> dict[str, Any]:
        """By keyword. A fixed loss scale has no history, and so goes with a state that has none."""
        dynamic = self.loss_scale if self.loss_scale is not None and self.loss_scale._state() else None
        return {"clip": self.clip, "skip": self.skip, "loss_scale": dynamic}

    def checksum(self, options: Options) -> int:
        """Equal on ranks that will take the same decisions."""
        settings = options.max_skips, options.stats_every, options.check_cuts, options.spill
        return zlib.crc32(repr((self.counters, self.scale, self.clip, self.skip, settings)).encode())

    def loaded_checksum(self) -> int | None:
        """Of the policies' histories, in the step after they were loaded."""
        if self._loaded_at != self.counters.steps:
            return None
        return zlib.crc32(json.dumps([policy and policy._state() for policy in self._policies().values()]).encode())

    def save(self, plan: StepPlan, masters: dict[str, Any] | None = None) -> dict[str, Any]:
        searches = {"microbatch": self.sizes, "evaluation_microbatch": self.evaluation_sizes}
        text = {keyword: [_kind(policy), policy and policy._state()] for keyword, policy in self._policies().items()}
        text |= {key: _by_class(sizes) for key, sizes in searches.items() if sizes.smallest < math.inf}
        tokens = {f"{key}_tokens": _saved(each.tokens, _SIZER) for key, each in searches.items() if each.tokens.size}
        # The keys depend on the model alone, as torch.distributed.checkpoint loads into a state taken beforehand.
        return {
            "version": VERSION,
            "counters": _saved(self.counters, _COUNTERS),
            **{key: _saved(sizes.latest, _SIZER) for key, sizes in searches.items()},
            "policies": json.dumps(text | tokens),
            "masters": saved_masters.saved(plan) if masters is None else masters,
        }

    def load(self, saved: Mapping[str, Any], plan: StepPlan) -> None:
        """Everything is checked before anything changes."""
        version = saved.get("version") if isinstance(saved, Mapping) else None
        if not isinstance(version, int):
            raise ValueError("This is not a Step's state: it has no version. Pass what step.state_dict() returned.")
        if version > VERSION:
            raise ValueError(f"This state has version {version}, and this truestep reads up to {VERSION}. Upgrade it.")
        try:
            counters = Counters(**_fields(saved["counters"], _COUNTERS))
            text = json.loads(saved["policies"])
            sizes = [_sizes(saved, text, key) for key in ("microbatch", "evaluation_microbatch")]
            histories = self._matched_histories(text)
            copies = saved_masters.matched(saved.get("masters", {}), plan)
        except (ArithmeticError, AttributeError, LookupError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(f"This Step's state is damaged or incomplete: {error!r}.") from error
        self.counters, (self.sizes, self.evaluation_sizes), self._loaded_at = counters, sizes, counters.steps
        for policy, history in histories:
            policy._load(history)
        for masters, param, values in copies:
            masters.load(param, values)

    def _matched_histories(self, saved: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """A policy of another kind than was saved has none."""
        matched = []
        for keyword, policy in self._policies().items():
            kind, history = saved[keyword]
            if kind != _kind(policy):
                logger.warning(
                    "The state was saved with %s=%s, so %s=%s starts afresh.", keyword, kind, keyword, _kind(policy)
                )
            elif policy is not None:
                _require_sound(history, keyword)
                try:
                    copy.copy(policy)._load(history)
                except ValueError as error:
                    raise TypeError(str(error)) from error
                matched.append((policy, history))
        return matched


class Resumable:
    """A Step's state as a framework's checkpoint has it: in one piece, and loaded without a word from the user."""

    def __init__(self, state: State, plan: StepPlan) -> None:
        self._state, self._plan = state, plan

    def whole(self, *, writing: bool, together: bool = True) -> dict[str, Any]:
        return self._state.save(self._plan, saved_masters.whole(self._plan, writing=writing, together=together))

    def resume(self, saved: Mapping[str, Any]) -> None:
        self._state.load({**saved, "masters": saved_masters.usable(saved.get("masters", {}), self._plan)}, self._plan)


def _by_class(sizes: Sizes) -> list[object]:
    """The latest search's class of row size, and the other classes with their searches."""
    return [sizes.latest_class, [[row_class, _saved(sizer, _SIZER)] for row_class, sizer in sizes.others.items()]]


def _sizes(saved: Mapping[str, Any], text: Mapping[str, Any], key: str) -> Sizes:
    (latest_class, others), tokens = text.get(key, (None, [])), text.get(f"{key}_tokens")
    return Sizes(
        Sizer(**_fields(saved[key], _SIZER)),
        None if latest_class is None else operator.index(latest_class),
        {operator.index(each[0]): Sizer(**_fields(each[1], _SIZER)) for each in others},
        Budget() if tokens is None else Budget(**_fields(tokens, _SIZER)),
    )


def _kind(policy: object) -> str | None:
    """A user's subclass goes by its own name."""
    return None if policy is None else _KINDS.get(type(policy), type(policy).__name__)


def _require_sound(history: object, name: str) -> None:
    """A history holds norms, counts and scales, which are finite and not negative, and losses, which are finite."""
    if isinstance(history, dict | list):
        for key, value in history.items() if isinstance(history, dict) else ((name, item) for item in history):
            _require_sound(value, key)
    elif history is not None and not (
        isinstance(history, int | float) and math.isfinite(history) and (history >= 0 or name == "loss")
    ):
        raise TypeError(f"{name} is {history!r}")


def _saved(record: object, keys: Mapping[str, str]) -> dict[str, float]:
    return {key: getattr(record, name) for key, name in keys.items()}


def _fields(saved: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    if wrong := [
        key for key, value in saved.items() if not isinstance(value, int | float) or not 0 <= value < math.inf
    ]:
        raise TypeError(f"{wrong[0]} is {saved[wrong[0]]!r}")
    if broken := [key for key in keys if not key.startswith("count") and not isinstance(saved[key], int)]:
        raise TypeError(f"{broken[0]} is {saved[broken[0]]!r}")
    return {name: saved[key] for key, name in keys.items()}
