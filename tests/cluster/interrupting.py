"""Sending a rank a real signal at a chosen line of a call."""

import contextlib
import os
import signal
import sys
import threading
import time
from unittest import mock

import torch
import torch.distributed as dist

from harness.model import Net, make_batch
from harness.oracle import Oracle, sgd
from truestep import Step, StepError
from truestep._recovery import absence, lookout, signals


class Preempted(Exception):
    pass


def preempt(number, frame):
    raise Preempted("the scheduler wants the node")


RAISED = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: Preempted}


@contextlib.contextmanager
def handlers(**by_name):
    """Python's own for Ctrl-C, which a rank that was started in the background lacks, and one for pre-emption."""
    by_name = {"SIGINT": signal.default_int_handler, "SIGTERM": preempt} | by_name
    before = {name: signal.signal(getattr(signal, name), handler) for name, handler in by_name.items()}
    try:
        yield
        assert {name: signal.getsignal(getattr(signal, name)) for name in by_name} == by_name
    finally:
        for name, handler in before.items():
            signal.signal(getattr(signal, name), handler)


@contextlib.contextmanager
def impatient():
    with (
        mock.patch.object(signals, "PATIENCE", 0.05),
        mock.patch.object(absence, "_STALLED", 0.05),
        mock.patch.object(signals, "SKEW", 0.01),
        mock.patch.object(lookout, "_TICK", 0.05),
    ):
        yield


def while_it_waits(number, control):
    """Signal this rank once it has come to its next exchange."""
    before = control.attendant._opening

    def send():
        while control.attendant._opening is before:
            time.sleep(0.005)
        os.kill(os.getpid(), number)

    threading.Thread(target=send, daemon=True).start()


class AtLine:
    """While entered, counts the lines run by truestep and torch.distributed, and raises a signal at number `line`."""

    def __init__(self, line=None, number=signal.SIGINT):
        self.line, self.number, self.count, self.fired = line, number, 0, False

    def __enter__(self):
        sys.settrace(self._trace)
        return self

    def __exit__(self, *_):
        sys.settrace(None)

    def _trace(self, frame, event, _):
        if self.fired or not frame.f_globals.get("__name__", "").startswith(("truestep", "torch.distributed")):
            return None
        self.count += event == "line"
        if self.count == self.line:
            self.fired = True
            signal.raise_signal(self.number)
        return self._trace


class Loop:
    """A Step beside the oracle, which takes only the steps that the Step has counted."""

    def __init__(self, lay_out, **options):
        self.oracle, self.setup = Oracle(Net(tied=True), clip=0.5), lay_out(Net(tied=True).double())
        self.step = Step(
            self.setup.model, sgd(self.setup.parameters()), layout=self.setup.layout(), clip=0.5, **options
        )
        self.batch, self.followed = make_batch(2 * self.setup.data_ranks), 0
        self.share = self.setup.share(self.batch)

    def take(self, loss_fn=None):
        return self.step(loss_fn or self.setup.loss_fn, self.share)

    def evaluate(self):
        return self.step.evaluate(lambda *arguments: self.setup.loss_fn(*arguments)[1], self.share)

    def backward(self):
        mean, _ = self.setup.loss_fn(self.share)
        self.step.scale(mean.total).backward()
        return mean.count

    def assert_whole(self):
        """As a handler would: make a collective, and read the weights. Returns the steps taken since it last did."""
        steps = torch.tensor([self.step._state.counters.steps] * 2) * torch.tensor([1, -1])
        if dist.is_initialized():
            dist.all_reduce(steps, dist.ReduceOp.MAX)
        assert steps.sum() == 0
        taken, self.followed = int(steps[0]) - self.followed, int(steps[0])
        for _ in range(taken):
            self.oracle.step(self.batch)
        self.oracle.assert_same_change(self.setup.weights(), 1e-7)
        return taken


def outcome_of(call, then=lambda: None):
    try:
        call()
    except (KeyboardInterrupt, Preempted, StepError) as error:
        then()
        return error
    return None
