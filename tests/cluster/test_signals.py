"""A signal ends a call alike on all ranks, with the weights whole and the groups usable."""

import faulthandler
import functools
import os
import random
import signal
import socket
import tempfile
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from interrupting import RAISED, AtLine, Loop, Preempted, handlers, impatient, outcome_of, while_it_waits

from harness import layouts
from harness.ranks import run
from truestep import StepError, grad_stats
from truestep._recovery import signals


def moments(call, prepare, count):
    """Lines spread over a call, with more near its two ends. The same on all ranks."""
    for _ in range(3):  # The first steps make further checks.
        prepared = prepare()
        with AtLine() as counted:
            call(prepared)
    dist.all_reduce(lines := torch.tensor(counted.count), dist.ReduceOp.MIN)
    lines = int(lines)
    ends = range(0, 150, 600 // count)
    return [*(1 + at for at in ends), *range(150, lines, lines // count + 1), *(lines - at for at in ends)]


def sweep(name, call, count):
    """A loop of two calls, with a signal in the first, and a handler that makes a collective."""
    loop, rank, world = Loop(layouts.LAYOUTS[name][1]), dist.get_rank(), dist.get_world_size()
    prepare, call = {
        "step": (dict, lambda _: loop.take()),
        "evaluate": (dict, lambda _: loop.evaluate()),
        "apply": (loop.backward, loop.step.apply),
    }[call]
    with handlers(), impatient():
        for index, line in enumerate(moments(call, prepare, count)):
            number, ranks = list(RAISED)[index // 3 % 2], [[0], [world - 1], range(world)][index % 3]
            prepared, tracer = prepare(), AtLine(line if rank in ranks else None, number)

            def two_calls(prepared=prepared, tracer=tracer):
                with tracer:
                    call(prepared)
                loop.evaluate()

            error = outcome_of(two_calls)
            dist.all_reduce(fired := torch.tensor(int(tracer.fired)))
            expected = RAISED[number] if tracer.fired else StepError if fired else type(None)
            assert type(error) is expected, (line, ranks, error)
            # A signal that comes before the call has begun leaves the gradients where they were.
            loop.setup.modules[0].zero_grad()
            loop.assert_whole()
    loop.take()
    assert loop.assert_whole() == 1


@pytest.mark.parametrize(
    ("name", "call", "count"), [("ddp", "step", 8), ("fsdp", "step", 6), ("ddp", "evaluate", 4), ("ddp", "apply", 4)]
)
def test_at_any_moment(name, call, count):
    run(2, sweep, name, call, count, reuse=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "fsdp", "fsdp1 original", "tp", "1f1b", "hsdp"])
def test_at_many_moments(name):
    run(layouts.LAYOUTS[name][0], sweep, name, "step", 40, timeout=600)


def at_random(name, count):
    """As a terminal or a scheduler does it: a timer on every rank, and a loop that also loads its data."""
    shared, own = random.Random(0), random.Random(dist.get_rank())

    def train(timer):
        timer.start()
        while True:
            time.sleep(own.uniform(0, 0.02))
            loop.take()

    with handlers(), impatient(), mock.patch.object(signals, "SKEW", 30):
        for index in range(count):
            if index % 8 == 0:  # Over a hundred steps, rounding alone would part it from the oracle.
                loop = Loop(layouts.LAYOUTS[name][1])
                loop.take()
            number, delay = shared.choice(list(RAISED)), shared.uniform(0.01, 0.15) + own.uniform(0, 0.005)
            timer = threading.Timer(delay, os.kill, [os.getpid(), number])
            assert type(outcome_of(functools.partial(train, timer), then=dist.barrier)) is RAISED[number]
            loop.assert_whole()


@pytest.mark.parametrize(
    ("name", "count"),
    [("ddp", 6), *(pytest.param(name, 40, marks=pytest.mark.slow) for name in ("ddp", "fsdp", "1f1b", "hsdp"))],
)
def test_at_random_moments_on_all_ranks(name, count):
    run(layouts.LAYOUTS[name][0], at_random, name, count, reuse=True, timeout=300)


def sleeping_after(number, loop, ranks):
    due = [True] * (dist.get_rank() in ranks)

    def loss_fn(microbatch):
        result = loop.setup.loss_fn(microbatch)
        if due and due.pop():
            signal.raise_signal(number)
            time.sleep(100)
        return result

    return loss_fn


def in_a_long_step():
    loop = Loop(layouts.fsdp)
    with handlers(), impatient():
        for number, kind in RAISED.items():
            with pytest.raises(kind if dist.get_rank() else StepError) as raised:
                loop.take(sleeping_after(number, loop, [1]))
            assert dist.get_rank() or f"rank 1: {kind.__name__}" in str(raised.value)
            assert loop.assert_whole() == 0
            loop.take()
            assert loop.assert_whole() == 1


def test_a_long_step_is_undone():
    run(2, in_a_long_step, reuse=True, timeout=60)


def handlers_that_return():
    loop, seen = Loop(layouts.fsdp), []

    def signalling(ranks):
        def loss_fn(microbatch):
            if dist.get_rank() in ranks:
                signal.raise_signal(signal.SIGTERM)
            return loop.setup.loss_fn(microbatch)

        return loss_fn

    with handlers(SIGTERM=lambda *_: seen.append("flag")):
        assert loop.take(signalling([1])).retries == 0
    assert (seen, loop.assert_whole()) == (["flag"] * dist.get_rank(), 1)

    # One that saves a checkpoint itself finds the weights whole, also when the step is too long to wait for.
    seen.clear()
    with handlers(SIGTERM=lambda *_: seen.append(loop.assert_whole())):
        with mock.patch.object(signals, "PATIENCE", 100):
            loop.take(signalling([0, 1]))
        with impatient():
            assert loop.take(sleeping_after(signal.SIGTERM, loop, [0, 1])).applied
    assert (seen, loop.assert_whole()) == ([1, 0], 1)

    seen.clear()
    with handlers(SIGTERM=lambda *_: seen.append(loop.evaluate())), impatient():
        assert loop.take(sleeping_after(signal.SIGTERM, loop, [0, 1])).applied
    assert (len(seen), loop.assert_whole()) == (1, 1)


def test_a_handler_that_returns_leaves_the_step_alone():
    run(2, handlers_that_return, reuse=True, timeout=60)


def between_two_steps():
    loop = Loop(layouts.ddp)
    loop.take()

    def loader_then_step(ranks):
        if dist.get_rank() == 0:
            time.sleep(0.1)
            signal.raise_signal(signal.SIGINT)
        elif 1 in ranks:
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        loop.take()

    with handlers(), impatient():
        for ranks in ([0], [0, 1]):
            error = outcome_of(functools.partial(loader_then_step, ranks), then=dist.barrier)
            assert isinstance(error, KeyboardInterrupt if dist.get_rank() in ranks else StepError)
            assert dist.get_rank() in ranks or "Rank 0 left its loop" in str(error)
            assert loop.assert_whole() == 1
            loop.take()


def test_a_rank_interrupted_between_steps_releases_those_in_the_next():
    run(2, between_two_steps, reuse=True, timeout=60)


def one_in_the_call_and_one_before_it():
    """A signal to all ranks finds rank 0 in its own code. Its handler needs rank 1, which holds the signal back."""
    loop, seen = Loop(layouts.ddp), []
    loop.take()

    def signalled(call, number=signal.SIGTERM):
        if dist.get_rank():
            while_it_waits(number, loop.step.layout._control)
        else:
            signal.raise_signal(number)
        return call()

    def in_its_own_frame():
        dist.all_reduce(torch.ones(1), async_op=True).wait()

    with impatient(), mock.patch.object(signals, "SKEW", 30):
        for work in (dist.barrier, in_its_own_frame):
            with handlers(SIGTERM=lambda *_, work=work: seen.append(work())):
                assert signalled(loop.take).applied
                assert signalled(functools.partial(loop.step.apply, loop.backward())).applied
            assert (len(seen), loop.assert_whole()) == (2, 3 if work is dist.barrier else 2)
            seen.clear()


def test_a_handler_between_steps_is_joined_by_the_ranks_in_the_next():
    run(2, one_in_the_call_and_one_before_it, reuse=True, timeout=60)


def evaluating_before_the_end():
    loop = Loop(layouts.ddp)
    loop.take()
    store, results = dist.distributed_c10d._get_default_store().clone(), []

    def train():
        if dist.get_rank() == 0:
            store.wait(["held"])
            signal.raise_signal(signal.SIGINT)
        while_it_waits(signal.SIGINT, loop.step.layout._control)
        loop.take()

    def tell():
        while signals.current is None or not signals.current.pending:
            time.sleep(0.005)
        store.set("held", "")

    if dist.get_rank():
        threading.Thread(target=tell, daemon=True).start()
    with handlers():
        assert isinstance(outcome_of(train, then=lambda: results.append(loop.evaluate())), KeyboardInterrupt)
    assert loop.assert_whole() == 1
    return results


def test_an_except_block_may_call_the_step():
    first, second = run(2, evaluating_before_the_end, reuse=True, timeout=60)
    assert len(first) == len(second) == 1


def waiting_outside_a_step():
    loop = Loop(layouts.ddp)
    loop.backward()

    def read():
        if dist.get_rank() == 0:
            signal.raise_signal(signal.SIGINT)
        grad_stats(loop.setup.model)

    with handlers(), impatient():
        error = outcome_of(read, then=dist.barrier)
    assert "Rank 0 left its loop" in str(error) if dist.get_rank() else isinstance(error, KeyboardInterrupt)
    loop.step.apply(count=1)


def test_ranks_in_any_other_exchange_are_released_too():
    run(2, waiting_outside_a_step, reuse=True, timeout=60)


def reading_the_state(name):
    loop, seen = Loop(layouts.LAYOUTS[name][1]), []
    inner = next(module for path, module in loop.setup.model.named_modules() if path.endswith("blocks.1"))
    reads = {"state": lambda: len(loop.setup.model.state_dict()), "sum": lambda: loop.step.layout.sum(1)}

    def in_mid_forward(*_):
        if not seen:
            seen.append("sent")
            signal.raise_signal(signal.SIGTERM)
            time.sleep(100)

    for read in reads.values():
        seen.clear()
        hook = inner.register_forward_hook(in_mid_forward)
        with handlers(SIGTERM=lambda *_, read=read: seen.append(read())), impatient(), hook:
            assert loop.take().applied
        assert (len(seen), loop.assert_whole()) == (2, 1)


@pytest.mark.parametrize("name", ["fsdp", "fsdp1 original"])
def test_a_handler_reads_the_model_at_rest(name):
    run(2, reading_the_state, name, reuse=True, timeout=60)


def a_moment_later():
    """A signal to all ranks reaches one when the call has all but failed. It still raises its own exception."""
    loop = Loop(layouts.ddp)
    with handlers():
        if dist.get_rank() == 0:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with mock.patch.object(signals, "SKEW", 30), pytest.raises(KeyboardInterrupt):
            loop.take(sleeping_after(signal.SIGINT, loop, [1]))
    assert loop.assert_whole() == 0


def test_a_signal_that_reaches_one_rank_later():
    run(2, a_moment_later, reuse=True, timeout=60)


def slow_but_healthy():
    """Ranks that wait long for each other, in a step and in their own collectives, are left to wait."""
    loop = Loop(layouts.fsdp)
    with impatient():
        for slow in (0, 1):
            for call in (loop.take, dist.barrier):
                time.sleep(0.4 * (dist.get_rank() == slow))
                call()
    assert loop.assert_whole() == 2


def test_slow_ranks_are_not_called_off():
    run(2, slow_but_healthy, reuse=True)


def twice(where):
    loop = Loop(layouts.fsdp)
    loop.take()
    store = dist.distributed_c10d._get_default_store().clone()

    def stuck(microbatch):
        store.wait(["left"])
        return loop.setup.loss_fn(microbatch)

    if dist.get_rank():
        if where == "exchange":
            store.wait(["left"])
        with pytest.raises(StepError, match="Rank 0 was interrupted"):
            loop.take(stuck)
        return
    for delay in (0.5, 0.7):
        threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
    with handlers(), pytest.raises(KeyboardInterrupt):
        loop.take()
    store.set("left", "")


@pytest.mark.parametrize("where", ["exchange", "collective"])
def test_a_second_ctrl_c_gets_out_while_the_other_rank_is_stuck(where):
    run(2, twice, where, timeout=60)


def others_use_of_signals():
    loop, (reader, writer) = Loop(layouts.ddp), socket.socketpair()
    writer.setblocking(False)
    reader.settimeout(30)

    def loss_fn(microbatch):
        with pytest.raises(Preempted):  # A time limit on a part of the loss.
            signal.setitimer(signal.ITIMER_REAL, 0.01), time.sleep(100)
        signal.raise_signal(signal.SIGUSR2)
        signal.signal(signal.SIGHUP, print)
        return loop.setup.loss_fn(microbatch)

    nothing = functools.partial(max, key=id)
    with handlers(SIGALRM=signal.default_int_handler, SIGUSR2=nothing), tempfile.TemporaryFile() as dump:
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGTERM))
        signal.signal(signal.SIGHUP, nothing)
        faulthandler.register(signal.SIGUSR2, dump, chain=True)
        signal.set_wakeup_fd(writer.fileno())
        loop.take(loss_fn)
        assert {reader.recv(1)[0], reader.recv(1)[0]} == {signal.SIGALRM, signal.SIGUSR2}
        assert signal.set_wakeup_fd(-1) == writer.fileno()
        assert signal.signal(signal.SIGHUP, signal.SIG_DFL) is print
        signal.raise_signal(signal.SIGUSR2)
        faulthandler.unregister(signal.SIGUSR2)
        dump.seek(0)
        assert dump.read().count(b"in others_use_of_signals") == 2
        signal.signal(signal.SIGALRM, signal.default_int_handler)
    thread = threading.Thread(target=loop.take)
    thread.start()
    thread.join()
    assert loop.assert_whole() == 2


def test_alarms_faulthandler_asyncio_and_threads_work_as_before():
    run(2, others_use_of_signals, reuse=True, timeout=60)


def test_one_process_finishes_the_update():
    loop = Loop(layouts.alone)
    (optimizer,) = loop.step._wrappers.optimizers

    def in_the_middle(*_):
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.1)

    with handlers(), optimizer.register_step_post_hook(in_the_middle), pytest.raises(KeyboardInterrupt):
        loop.take()
    assert loop.assert_whole() == 1
