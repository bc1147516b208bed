"""What the ranks settle before they compute gradients, in the collective that also agrees on the microbatches."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence

from truestep._errors import StepError
from truestep._step.runner import Runner
from truestep._step.state import State


class Preflight:
    keys: Sequence[str] = ("changed", "in_fp16", "after_vote", "highest_state", "lowest_state")

    def __init__(self, runner: Runner, state: State, settings: str) -> None:
        self._trained, self._passes, self._hosts, self._state = runner.trained, runner.passes, runner.hosts, state
        self._settings = zlib.crc32(settings.encode())
        self._trainable: list[bool] = []
        # Whether any rank has fp16 or a loss scale, so that the size of the summed loss matters.
        self.in_fp16 = False
        # Whether any rank has a reduction that must wait until all backwards have succeeded.
        self.after_vote = False

    def propose(self, *, counted: bool = False) -> Mapping[str, int]:
        """`counted`: the user's own backwards were of sums, and `apply` has their count."""
        self._hosts.check(counted=counted)
        self._hosts.start()
        self._trained.require_optimizer()
        checksum = self._state.checksum() ^ self._settings
        return {
            "changed": self._trained.refresh() or self._requires_grad() != self._trainable,
            "in_fp16": self._state.loss_scale is not None or self._trained.computes_in_fp16(),
            "after_vote": any(engine.reduces_late for engine in self._passes.engines),
            "highest_state": checksum,
            "lowest_state": -checksum,
        }

    def accept(self, agreed: Mapping[str, int]) -> None:
        if agreed["highest_state"] != -agreed["lowest_state"]:
            raise StepError(
                "The ranks' Steps differ in their clip, other settings or history, so they would move the weights "
                "differently. Pass the same arguments, and call load_state_dict(), on every rank."
            )
        self.in_fp16, self.after_vote = bool(agreed["in_fp16"]), bool(agreed["after_vote"])
        if agreed["changed"]:
            self._passes.forget_shapes()
            self._trained.verify()
            self._trainable = self._requires_grad()

    def _requires_grad(self) -> list[bool]:
        return [param.requires_grad for param in self._passes.params]
