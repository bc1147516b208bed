"""The catch-up plan, against a model of ranks that each run one call at a time."""

import itertools
import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep._recovery import plan
from truestep._recovery.intercept import POINT_TO_POINT, Call


def tensors(size, device):
    return [{"shape": [size], "dtype": "torch.float32", "device": device}]


def collective(ranks, size=1, device="cuda", op="allreduce_"):
    """The channel's members, and each one's call."""
    name = "".join(map(str, ranks))
    return ranks, {rank: Call(name, name, op, {"tensors": tensors(size, device)}) for rank in ranks}


def transfer(sender, receiver, size=1, device="cuda"):
    channel, args = f"world/{sender}>{receiver}", {"tensors": tensors(size, device), "tag": 0}
    return (sender, receiver), {
        sender: Call(channel, "world", "send", args | {"dst": receiver, "own": sender}),
        receiver: Call(channel, "world", "recv_", args | {"src": sender, "own": receiver}),
    }


def planned(made, members):
    """As the ranks do it, with everything passing through JSON."""

    def sent(value):
        return json.loads(json.dumps(value))

    floors = sent(plan.floors([sent(plan.count(calls, members)) for calls in made.values()]))
    tails = {rank: [(at, Call(*call)) for at, call in sent(plan.tail(calls, floors))] for rank, calls in made.items()}
    return plan.stand_ins(tails, {rank: plan.sequence(calls, floors) for rank, calls in made.items()}, members)


def assert_completes(program, stops):
    """Each rank has made the first `stops[rank]` of its calls. With its stand-ins after them, none is left waiting.

    As on a GPU stream, a rank may have made calls that have not begun. Only stand-ins for transfers do not wait.
    """
    members = {next(iter(calls.values())).channel: ranks for ranks, calls in program}
    made = {rank: [calls[rank] for _, calls in program if rank in calls][:stop] for rank, stop in enumerate(stops)}
    owed = planned(made, members)
    queues = {rank: [(call, True) for call in calls] for rank, calls in made.items()}
    for rank, calls in owed.items():
        queues[rank] += [(call, call.op not in POINT_TO_POINT) for call in calls]
    begun = {rank: {channel: [] for channel in members} for rank in made}
    waits_for, moved = {}, True
    while moved:
        moved = False
        for rank, queue in queues.items():
            channel, position = waits_for.get(rank, (None, 0))
            if queue and (channel is None or all(len(begun[r][channel]) >= position for r in members[channel])):
                call, waits = queue.pop(0)
                begun[rank][call.channel].append(call)
                waits_for[rank], moved = (call.channel if waits else None, len(begun[rank][call.channel])), True
    assert not any(queues.values()), "deadlock"
    for channel, ranks in members.items():
        most = max(Counter(call.channel for call in made[rank])[channel] for rank in ranks)
        wanted = [calls for _, calls in program if calls[next(iter(calls))].channel == channel][:most]
        for rank in ranks:
            expected = [{**calls[rank].args, "own": None, "op": calls[rank].op} for calls in wanted]
            assert [{**call.args, "own": None, "op": call.op} for call in begun[rank][channel]] == expected


@st.composite
def interrupted_programs(draw):
    world, device = draw(st.integers(2, 6)), draw(st.sampled_from(["cpu", "cuda"]))
    ranks = st.integers(0, world - 1)
    groups = draw(st.lists(st.sets(ranks, min_size=2).map(sorted), min_size=1, max_size=5))
    steps = st.sampled_from(groups) | st.lists(ranks, min_size=2, max_size=2, unique=True).map(tuple)
    program = [
        transfer(*step, size, device) if isinstance(step, tuple) else collective(step, size, device)
        for size, step in enumerate(draw(st.lists(steps, min_size=4, max_size=20)))
    ]
    return program, [draw(st.integers(0, sum(rank in calls for _, calls in program))) for rank in range(world)]


@settings(max_examples=300, deadline=None, derandomize=True, database=None, suppress_health_check=["too_slow"])
@given(interrupted_programs())
def test_every_call_is_matched_and_no_rank_waits(case):
    assert_completes(*case)


@pytest.mark.parametrize("columns_first", [False, True])
def test_a_mesh_whose_hosts_have_run_ahead(columns_first):
    """Rank 0 lacks the calls of its row and its column. No other rank is in both, yet their order matters."""
    rounds = [[(0, 1), (2, 3)], [(0, 2), (1, 3)]][:: -1 if columns_first else 1]
    program = [collective(ranks) for groups in rounds * 3 for ranks in groups]
    for stops in itertools.product([0, 1, 3, 6], repeat=4):
        assert_completes(program, stops)


def test_calls_made_in_different_orders_still_get_one_stand_in_each():
    (_, first), (_, second) = collective((0, 1, 2)), collective((2, 1, 0))
    made = {0: [first[0], second[0]], 1: [second[1], first[1]], 2: []}
    assert planned(made, {"012": (0, 1, 2), "210": (2, 1, 0)}) == {2: [first[2], second[2]]}


def test_different_collectives_at_one_point_are_refused():
    made = {0: [collective((0, 1, 2))[1][0]], 1: [collective((0, 1, 2), op="broadcast_")[1][1]], 2: []}
    with pytest.raises(plan.Disagreement, match=r"allreduce_.*broadcast_"):
        planned(made, {"012": (0, 1, 2)})


def test_of_a_long_attempt_only_the_end_is_exchanged():
    calls = [collective((0, 1), size)[1][0] for size in range(1000)]
    floors = plan.floors([plan.count(made, {"01": (0, 1)}) for made in (calls, calls[:998])])
    assert (plan.tail(calls, floors), plan.sequence(calls, floors)) == ([(998, calls[998]), (999, calls[999])], [])


def test_only_the_root_of_a_gather_into_one_tensor_gets_room_for_it():
    """gloo lacks this call, so no test on real ranks covers it."""
    spec = {"shape": [2, 3], "dtype": "torch.float32", "device": "cuda"}
    args = {"output_tensor": spec | {"shape": [0]}, "input_tensor": spec, "root_rank": 1}
    made = {0: Call("g", "g", "gather_into_tensor_", args)}
    shapes = [plan._stand_in(made, [0, 1, 2], index).args["output_tensor"]["shape"] for index in (1, 2)]
    assert shapes == [[18], [0]]
