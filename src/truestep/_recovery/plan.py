"""The catch-up plan: which stand-in calls each rank must make so that no rank is left waiting. Pure functions."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from truestep._engines.gate import POINT_TO_POINT, Call

# A channel, and a call's position on it.
Node = tuple[str, int]
# By channel: how many calls a rank has made, and how many ranks the channel has.
Counts = Mapping[str, Sequence[int]]
# The calls of one rank that some other rank lacks, in the order made, each with its position on its channel.
Tail = Sequence[tuple[int, Call]]


class Disagreement(RuntimeError):
    """The ranks made different calls at the same position, which no stand-in can mend."""


def count(calls: Sequence[Call], members: Mapping[str, Sequence[int]]) -> Counts:
    return {channel: (made, len(members[channel])) for channel, made in Counter(c.channel for c in calls).items()}


def floors(counts: Iterable[Counts]) -> dict[str, int]:
    """For each channel on which the ranks differ, the number of calls that all of them have made."""
    made: dict[str, list[int]] = defaultdict(list)
    sizes = {}
    for channel, (calls, size) in itertools.chain.from_iterable(own.items() for own in counts):
        made[channel].append(calls)
        sizes[channel] = size
    least = {channel: min(calls) if len(calls) == sizes[channel] else 0 for channel, calls in made.items()}
    return {channel: floor for channel, floor in least.items() if floor < max(made[channel])}


def tail(calls: Sequence[Call], floor_of: Mapping[str, int]) -> Tail:
    positions = Counter[str]()
    kept = []
    for call in calls:
        if positions[call.channel] >= floor_of.get(call.channel, len(calls)):
            kept.append((positions[call.channel], call))
        positions[call.channel] += 1
    return kept


def stand_ins(tails: Mapping[int, Tail], members: Mapping[str, Sequence[int]]) -> dict[int, list[Call]]:
    """For each rank, the calls that it lacks: first sends and receives, then collectives in an order shared by all."""
    made: dict[Node, dict[int, Call]] = defaultdict(dict)
    owed: dict[int, list[Call]] = defaultdict(list)
    for rank, calls in tails.items():
        for position, call in calls:
            if call.op in POINT_TO_POINT:
                sender, receiver = members[call.channel]
                owed[receiver if call.op == "send" else sender].append(_mirror(call))
            else:
                made[call.channel, position][rank] = call
    for node in _order(tails, made, members):
        calls_made, ranks = made[node], members[node[0]]
        if len(ops := {call.op for call in calls_made.values()}) > 1:
            raise Disagreement(f"the ranks made different collectives at the same point: {sorted(ops)}")
        for index, rank in enumerate(ranks):
            if rank not in calls_made:
                owed[rank].append(_stand_in(calls_made, ranks, index))
    return owed


def _order(
    tails: Mapping[int, Tail], made: Mapping[Node, Mapping[int, Call]], members: Mapping[str, Sequence[int]]
) -> list[Node]:
    """An order that keeps each rank's own, and puts what a rank lacks after what it has made."""
    own = {rank: [(c.channel, at) for at, c in calls if c.op not in POINT_TO_POINT] for rank, calls in tails.items()}
    edges = {pair for nodes in own.values() for pair in itertools.pairwise(nodes)}
    for node, calls in made.items():
        edges |= {(own[rank][-1], node) for rank in members[node[0]] if rank not in calls and own.get(rank)}
    waiting, after = Counter(later for _, later in edges), defaultdict(list)
    for earlier, later in edges:
        after[earlier].append(later)
    left, order = set(made), []
    ready = sorted(node for node in made if not waiting[node])
    while left:
        # Asynchronous calls on different groups may have been made in different orders. Any order serves for those.
        node = heapq.heappop(ready) if ready else min(left)
        if node in left:
            left.remove(node)
            order.append(node)
            for later in after[node]:
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(ready, later)
    return order


def _mirror(call: Call) -> Call:
    op, peer = ("recv_", "src") if call.op == "send" else ("send", "dst")
    args = {"tensors": call.args["tensors"], peer: call.args["own"], "tag": call.args["tag"]}
    return call._replace(op=op, args=args)


def _stand_in(made: Mapping[int, Call], ranks: Sequence[int], index: int) -> Call:
    """The call that the member at `index` must make, given those of the members that have made theirs."""
    call = next(iter(made.values()))
    args, size = dict(call.args), len(ranks)
    if call.op == "gather_":
        args["output_tensors"] = [args["input_tensors"] * size] if args["root_rank"] == index else []
    elif call.op == "scatter_":
        args["input_tensors"] = [args["output_tensors"] * size] if args["root_rank"] == index else []
    elif call.op == "allgather_":
        args["input_tensors"] = [args["output_tensors"][0][index]]
    elif call.op == "reduce_scatter_":
        args["output_tensors"] = [args["input_tensors"][0][index]]
    elif call.op == "alltoall_":
        # gloo takes only one size for all, so two stand-ins exchange tensors of a size that was seen.
        for mine, theirs in (("output_tensors", "input_tensors"), ("input_tensors", "output_tensors")):
            args[mine] = [made[r].args[theirs][index] if r in made else call.args["input_tensors"][0] for r in ranks]
    elif call.op == "alltoall_base_" and any(
        c.args["input_split_sizes"] + c.args["output_split_sizes"] for c in made.values()
    ):
        for mine, theirs in (("output", "input"), ("input", "output")):
            splits = [_split(made[rank].args, theirs, index, size) if rank in made else 0 for rank in ranks]
            args[mine] = call.args[mine] | {"shape": [sum(splits), *call.args[mine]["shape"][1:]]}
            args[f"{mine}_split_sizes"] = splits
    return call._replace(args=args)


def _split(args: Mapping[str, Any], side: str, index: int, size: int) -> int:
    splits = args[f"{side}_split_sizes"]
    return int(splits[index] if splits else args[side]["shape"][0] // size)
