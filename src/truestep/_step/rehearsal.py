"""Passes that all ranks run together and then undo, to learn something about the user's code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from truestep._batch import tree
from truestep._recovery.guard import Done, Failure, Guard
from truestep._recovery.snapshot import RandomState, Snapshot
from truestep._recovery.tensors import Writes
from truestep._step.run import Run

T = TypeVar("T")


def rehearse(
    run: Run,
    guard: Guard,
    topic: str,
    microbatches: Callable[[], Iterable[Any]],
    work: Callable[[list[Any], list[Snapshot]], T],
) -> Done[T] | Failure:
    """`work` is given copies of the microbatches, and the snapshots of the model and of those copies."""
    plan, snapshots, generators = run.plan, list[Snapshot](), list[RandomState]()

    def guarded() -> T:
        generators.append(run.random_state())
        copies = [tree.own_copy(each) for each in microbatches()]
        snapshots.append(run.snapshot(plan.layers(), first=True))
        snapshots.append(Snapshot(Writes(), [], [], batch=(run.cut.batch, copies), first=True))
        if run.training:
            plan.enforce_dtypes()
        return work(copies, snapshots)

    plan.prepare_engines()
    outcome = guard.run(guarded, run.release)
    if run.training:
        plan.clear_gradients()
    with plan.layout._control.raise_on_all(topic):
        for state in generators:
            state.restore()
        for snapshot in snapshots:
            snapshot.restore()
        plan.require_kept(snapshots[:1], f"The passes for {topic} cannot be undone")
    if isinstance(outcome, Failure) and outcome.interrupted:
        raise outcome.exception()
    return outcome


@contextlib.contextmanager
def with_gradients(enabled: bool) -> Iterator[None]:
    """Whatever the caller has set around the step."""
    with torch.inference_mode(False) if enabled else contextlib.nullcontext(), torch.set_grad_enabled(enabled):
        yield
