"""What a step, an evaluation and `apply` share: guarded work, checked totals, and cleaning up after either."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from truestep._batch.sizer import Sizer
from truestep._layout.layout import Layout
from truestep._optimizers.wrappers import Hosts
from truestep._recovery.guard import Done, guard_of
from truestep._step.microbatches import Passes
from truestep._step.own_loop import OwnLoop
from truestep._step.results import LocalResults, Metric
from truestep._step.run import Attempts, Splitting
from truestep._step.totals import Flags, Totals
from truestep._step.trained import Trained

T = TypeVar("T")


class Runner:
    def __init__(self, model: object, layout: Layout, trained: Trained, splitting: Splitting, hosts: Hosts) -> None:
        self.layout, self.trained, self.splitting, self.hosts = layout, trained, splitting, hosts
        self.guard = guard_of(layout._control).acquire()
        self.passes = Passes(model, layout, self.guard)
        self.own_loop = OwnLoop(layout, trained)
        self._closed = False

    def require_ready(self, topic: str) -> None:
        if self._closed:
            raise RuntimeError("This Step has been closed. Build a new one.")
        self.layout._control.require_idle(topic)

    def attempts(self, topic: str, batch: Any, sizer: Sizer) -> Attempts:
        self.require_ready(topic)
        return Attempts(topic, batch, self.splitting, sizer, self.layout, self.passes, self.guard)

    def tally(self) -> LocalResults:
        return LocalResults(self.layout._copies.device, self.layout._global.data)

    def signals(self, attempts: Attempts, *, sent_too_soon: bool = False) -> Flags:
        order = sum(engine.usage().order_checksum for engine in self.passes.engines)
        return Flags(attempts.is_strained(), sent_too_soon, order, batch=attempts.fingerprint())

    def once(self, work: Callable[[], T], note: str = "") -> T:
        """Run work that is never tried again. If it fails on any rank, all raise."""
        outcome = self.guard.run(work, self.release)
        if isinstance(outcome, Done):
            return outcome.value
        raise outcome.exception(note)

    def checked(self, totals: Totals, metrics: list[Metric]) -> Totals:
        """The totals with every metric in them, unless they show that the result would be wrong."""
        if totals["new_metrics"]:
            new = sorted(totals.tally.values.keys() - set(metrics))
            named = self.layout._control.gather("naming metrics", new or None)
            metrics += sorted({(name, kind) for found in named for name, kind in found or ()})
            totals = self.once(lambda: totals.again(metrics))
        try:
            totals.check()
        except Exception:
            self.release()  # Wrappers that ran out of order may have kept weights that they gathered wrongly.
            raise
        return totals

    def release(self) -> None:
        """After a failed attempt."""
        self.discard_gradients()
        self.trained.free()
        self.passes.reset()

    def discard_gradients(self) -> None:
        self.passes.clear_gradients()
        self.own_loop.close()
        self.trained.release()

    def end_step(self) -> None:
        self.hosts.stop()
        self.discard_gradients()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.hosts.stop()
            self.own_loop.close()
            self.trained.close()
            self.guard.release()
