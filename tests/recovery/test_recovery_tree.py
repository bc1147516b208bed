"""The control channel: its tree, what it asks of the store, and how it finds the other ranks."""

import contextlib
import math
import os
import random
import signal
import socket
import threading
import time
from collections import Counter
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from recovery_trials import Strike, Trial
from torch.distributed import distributed_c10d

from harness import layouts
from harness.ranks import run
from truestep import StepError
from truestep._comm import c10d, rendezvous
from truestep._comm.control import Control, control_of
from truestep._comm.rendezvous import Host, Rendezvous, address_among
from truestep._comm.tree import all_reduce_route, groups_of, send_route, successors_of
from truestep._recovery.intercept import Call, CallLog
from truestep._recovery.watcher import Attempt, Watcher

SIZES = [*range(2, 70), 255, 257, 1000]


def play(routes, act):
    """Each collective happens once all its members have reached it. Returns how many happen one after another."""
    rounds = 0
    while waiting := Counter(route[0] for route in routes if route):
        ready = [step for step, count in waiting.items() if count == len(next(p for p in step if type(p) is range))]
        assert ready, "The ranks wait for each other."
        for step in ready:
            for member in act(*step):
                routes[member].pop(0)
        rounds += 1
    return rounds


@pytest.mark.parametrize("sizes", [SIZES, [16_384]], ids=["small", "16,384"])
def test_an_all_reduce_counts_each_rank_once_in_logarithmic_rounds_and_connections(sizes):
    for size in sizes:
        generator = random.Random(size)
        values = [generator.getrandbits(60) for _ in range(size)]
        expected = sum(values)

        def act(kind, members, values=values):
            result = values[members[0]] if kind == "broadcast" else sum(values[member] for member in members)
            for member in members:
                values[member] = result if kind != "reduce" or member == members[0] else None
            return members

        levels = math.ceil(math.log2(size) / 2)
        assert play([all_reduce_route(index, size) for index in range(size)], act) <= 2 * levels - 1
        assert values == [expected] * size
        assert max(sum(len(members) - 1 for members in groups_of(index, size)) for index in range(size)) <= 3 * levels


def test_a_message_reaches_its_receivers_and_crosses_only_their_branches():
    generator = random.Random(0)
    for size in SIZES * 3:
        sender, *receivers = generator.sample(range(size), generator.randint(1, min(size, 4)))
        holders = {sender}

        def act(members, source, holders=holders):
            assert source in holders
            holders.update(members)
            return members

        play([send_route(index, size, sender, receivers) for index in range(size)], act)
        assert holders.issuperset(receivers)
        assert len(holders) <= 1 + 3 * (1 + len(receivers)) * math.ceil(math.log2(size) / 2) * bool(receivers)


def test_whichever_ranks_are_lost_each_other_rank_is_connected_to_one_that_watches_them():
    generator = random.Random(0)
    for size in [*SIZES, 16_384]:
        start = generator.randrange(size)
        node = set(range(start - start % 8, min(start - start % 8 + 8, size)))
        for lost in ({0}, {start}, node, set(generator.sample(range(size), size // 2))):
            left = set(range(size)) - lost
            while left:  # The lost ranks may have cut the tree into parts, and each part must learn of it.
                part = reached = {left.pop()}
                while reached := {n for index in reached for group in groups_of(index, size) for n in group} & left:
                    part |= reached
                    left -= reached
                assert any(lost.intersection(successors_of(index, size)) for index in part)


def exchanges():
    rank, world = dist.get_rank(), dist.get_world_size()
    control = control_of(range(world))
    assert control.maximum("testing", [rank, -rank, *[7] * 46]) == [world - 1, 0, *[7] * 46]
    assert control.gather("testing", "x" * rank) == ["x" * other for other in range(world)]
    for sender, receivers in ((world - 1, [1]), (2, [0, 3, world - 1]), (0, [])):
        payload = b"rows" * 50_000 * (rank == sender)
        received = control.send_bytes("testing", payload, sender=sender, receiving=rank in receivers)
        assert received == b"rows" * 50_000 * (rank in receivers)
    with pytest.raises(StepError, match="doing something else"):
        control.maximum("testing" if rank < world - 1 else "straying", [])

    before = control.waited
    time.sleep(0.35 * (rank == world - 1))  # Longer than one slice of a wait.
    addends = [torch.randn(99, dtype=torch.float64, generator=torch.manual_seed(other)) for other in range(world)]
    total = control.sum_of("testing", addends[rank].clone())
    assert torch.allclose(total, sum(addends), rtol=0, atol=1e-12)
    assert control.waited - before > 0.2 or rank == world - 1
    return tuple(total.tolist())


def failures_in_every_branch():
    trial = Trial(layouts.ddp)
    for failing in ([5], [1], [0, 3, 4]):
        with Strike(trial.part("blocks.2"), "backward", failing):
            assert trial.follow().retries == 1

    def slow(microbatch):
        time.sleep(0.1)
        return trial.setup.loss_fn(microbatch)

    control, watcher = trial.step.layout._control, trial.step._guard._watcher
    with mock.patch.object(control, "store") as own, mock.patch.object(watcher, "_store") as watchers:
        trial.follow(slow)
    assert own.mock_calls == watchers.mock_calls == []
    trial.check_weights()


def on_two_levels():
    failures_in_every_branch()
    return exchanges()


def test_six_ranks_exchange_and_recover_and_leave_the_store_alone_when_healthy():
    assert len(set(run(6, on_two_levels))) == 1


@pytest.mark.slow
def test_eighteen_ranks_exchange():
    assert len(set(run(18, exchanges))) == 1


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def again_with(host, **variables):
    """A new world, with these variables set, whose store is on the rank `host`."""
    rank, world = dist.get_rank(), dist.get_world_size()
    store = rendezvous.serve_store("127.0.0.1", timedelta(seconds=60)) if rank == host else None
    dist.broadcast_object_list(port := [store and store.port], host)
    store = store or dist.TCPStore("127.0.0.1", *port)
    dist.barrier()
    dist.destroy_process_group()
    os.environ |= variables
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)


def losing(victim, when, variables):
    again_with(0, **variables)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as connecting_all:
        trial = Trial(layouts.unwrapped)
    # Or else severing the group would connect it, which aborts about one run in thirty.
    assert connecting_all.called == bool(variables)
    trial.follow(rows=1)

    def as_on_nccl(microbatch):
        """No collective fails: it only ends once the watcher has given up."""
        if dist.get_rank() == victim:
            kill()
        while dist.get_rank() % 2:
            time.sleep(0.02)
            trial.step._guard.call_log.check()
        return trial.setup.loss_fn(microbatch)

    if when == "between steps" and dist.get_rank() == victim:
        kill()
    with (
        Strike(trial.part("blocks.2"), "backward", [victim], error=kill),
        pytest.raises(StepError, match=f"Lost rank {victim}{', and the store with it' * (not victim)}: killed"),
    ):
        trial.take(as_on_nccl if when == "unnoticed" else None)
    return "named"


@pytest.mark.parametrize(
    ("victim", "when", "variables"),
    [
        (5, "in backward", {"TORCH_GLOO_LAZY_INIT": "1"}),
        (0, "between steps", {}),
        pytest.param(2, "unnoticed", {}, marks=pytest.mark.slow),
        pytest.param(4, "unnoticed", {"TORCH_GLOO_LAZY_INIT": "1"}, marks=pytest.mark.slow),
        pytest.param(0, "in backward", {"TORCH_GLOO_LAZY_INIT": "1"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_lost_rank_is_named_also_where_nobody_is_connected_to_it(victim, when, variables):
    results = run(6, losing, victim, when, variables, killed=[victim], timeout=60)
    assert results == [None if rank == victim else "named" for rank in range(6)]


def test_an_idle_lazy_backend_is_not_connected_only_to_be_severed():
    backends = {"cpu": mock.Mock(spec=dist.ProcessGroupGloo, wrapped_pg=mock.Mock(spec=dist.ProcessGroupGloo))}
    backends["cuda"] = "nccl"
    for lazy, device, expected in (("1", "cuda", ["cuda"]), ("1", "cpu", backends), ("0", "cuda", backends)):
        call_log = CallLog(frozenset(), {})
        call_log.groups["0"] = None
        call_log.calls.append(Call("", "0", "allreduce_", {"tensors": [{"device": device}], "timeout": -1}))
        with (
            mock.patch.dict(os.environ, TORCH_GLOO_LAZY_INIT=lazy),
            mock.patch.multiple(c10d, backends=lambda _: backends, sever=(sever := mock.Mock())),
        ):
            Watcher.give_up(mock.Mock(), Attempt(1, call_log), "")
        assert [call.args[0] for call in sever.call_args_list] == [backends[each] for each in expected]


def making_a_group_whose_name_an_earlier_run_used():
    """The member that comes first must not take the other's old address."""

    def new_group(*args, real=dist.new_group, **kwargs):
        time.sleep(0.1 * (dist.get_rank() == late))
        return real(*args, **kwargs)

    for late in (0, 1, 0):  # noqa: B007 (read above)
        distributed_c10d._world.group_count = 9  # The name of the next group.
        with mock.patch.object(dist, "new_group", new_group):
            groups = Control((0, 1, 2)).groups_for([(0, 1)] * (dist.get_rank() < 2), {})
        for group in groups.values():
            dist.all_reduce(total := torch.ones(1), group=group)
            assert total.item() == 2
            dist.destroy_process_group(group)


def without_an_interface_and_interrupted():
    making_a_group_whose_name_an_earlier_run_used()
    os.environ.pop("GLOO_SOCKET_IFNAME")
    os.environ |= {"TORCHELASTIC_RESTART_COUNT": str(dist.get_rank()), "TORCH_GLOO_LAZY_INIT": "1"}
    with mock.patch.object(dist.ProcessGroupGloo, "create_device", wraps=dist.ProcessGroupGloo.create_device) as made:
        for _ in range(2):  # The second finds the keys of the first, as after a restart.
            control = Control((0, 1, 2))
            assert control.gather("testing", control.rank) == [0, 1, 2]
            assert control.lost(control.ranks) == []
    assert [call.kwargs["hostname"] for call in made.call_args_list] == ["127.0.0.1"] * 2

    dist.barrier()
    if control.rank == 1:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            control.maximum("testing", [])
    while control.rank == 2 and not control.is_broken():
        time.sleep(0.01)
    with pytest.raises(StepError, match="Rank 1 was interrupted"):
        control.maximum("testing", [])


def test_it_binds_to_the_address_that_reaches_the_store_and_a_wait_can_be_interrupted():
    run(3, without_an_interface_and_interrupted, timeout=60)


def test_ranks_that_come_in_any_order_meet_under_a_new_name_whatever_earlier_runs_left():
    shared, generator, size = dist.HashStore(), random.Random(0), 6

    def join(index, delay, timeout, found):
        time.sleep(delay)
        groups = groups_of(index, size)
        children = [child for members in groups if members.start == index for child in members[1:]]
        with contextlib.suppress(StepError):
            meeting = Rendezvous(shared, tuple(range(size)), index, timedelta(seconds=timeout))
            found.append(meeting.join(groups[-1].start if index else None, children).add("arrivals", 1))

    for whole in (True, False) * 3 + (True,):
        found, present = [], generator.sample(range(size), size if whole else size - 2)
        arguments = [(index, generator.random() / 30, 30 if whole else 0.05, found) for index in present]
        threads = [threading.Thread(target=join, args=own) for own in arguments]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(found) == list(range(1, 1 + (size if whole else len(found))))


def test_a_rank_that_never_comes_is_named():
    with pytest.raises(StepError, match="Rank 3 waited in vain for rank 7"):
        Rendezvous(dist.HashStore(), (3, 7), 0, timedelta(0)).join(None, [1])


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        ("192.0.2.1", [Host("a", "127.0.0.1")], "192.0.2.1"),
        ("127.0.0.1", [Host("a", "127.0.0.1")], "127.0.0.1"),
        ("127.0.1.1", [Host("a", "127.0.0.1"), Host("b", "192.0.2.2")], "towards 192.0.2.2"),
        ("::1", [Host("b", "::1")], None),  # Through a tunnel.
        (None, [Host("b", None)], None),
    ],
)
def test_a_rank_beside_the_store_does_not_offer_loopback_to_other_hosts(own, others, expected):
    with mock.patch.object(rendezvous, "_address_towards", "towards {}".format):
        assert address_among(Host("a", own), others) == expected


def test_a_store_on_no_network_has_no_address():
    assert rendezvous.own_host(dist.PrefixStore("a", dist.HashStore())) == (socket.gethostname(), None)
