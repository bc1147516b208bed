"""The catch-up plan: which stand-in calls each rank must make so that no rank is left waiting. Pure functions."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from truestep._recovery.intercept import POINT_TO_POINT, Call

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
    pairs = zip(_nodes(call.channel for call in calls), calls, strict=True)
    return [(position, call) for (channel, position), call in pairs if position >= floor_of.get(channel, len(calls))]


def sequence(calls: Sequence[Call], floor_of: Mapping[str, int]) -> list[str]:
    """The channel of each call, in order. Empty if the ranks differ on one channel only, which orders itself.

    Calls that all ranks have made count too. On a GPU they may be queued behind one that some rank lacks, and so tie
    together the order of two groups that no rank but the failed one belongs to.
    """
    return [call.channel for call in calls] if len(floor_of) > 1 else []


def stand_ins(
    tails: Mapping[int, Tail], sequences: Mapping[int, Sequence[str]], members: Mapping[str, Sequence[int]]
) -> dict[int, list[Call]]:
    """For each rank, the calls that it lacks, in an order shared by all."""
    made: dict[Node, dict[int, Call]] = defaultdict(dict)
    for rank, calls in tails.items():
        for position, call in calls:
            made[call.channel, position][rank] = call
    transfers = {node for node, calls in made.items() if next(iter(calls.values())).op in POINT_TO_POINT}
    order = _order(sequences, members, transfers) if any(sequences.values()) else sorted(made)
    first: dict[int, list[Call]] = defaultdict(list)
    later: dict[int, list[Call]] = defaultdict(list)
    for node in filter(made.__contains__, order):
        calls_made, ranks = made[node], members[node[0]]
        if node not in transfers and len(ops := {call.op for call in calls_made.values()}) > 1:
            raise Disagreement(f"the ranks made different collectives at the same point: {sorted(ops)}")
        for index, rank in enumerate(ranks):
            if rank in calls_made:
                continue
            if node in transfers:
                mirror = _mirror(calls_made[ranks[1 - index]])
                # gloo's transfers hold up nothing, so the sooner the better. NCCL's queue with the collectives.
                (first if mirror.args["tensors"][0]["device"] == "cpu" else later)[rank].append(mirror)
            else:
                later[rank].append(_stand_in(calls_made, ranks, index))
    return {rank: first[rank] + later[rank] for rank in {*first, *later}}


def _order(
    sequences: Mapping[int, Sequence[str]], members: Mapping[str, Sequence[int]], transfers: Container[Node]
) -> Iterator[Node]:
    """Play the attempt through: a call completes when each of its ranks has reached it, or has made its last call."""
    queues = {rank: _nodes(channels) for rank, channels in sequences.items()}
    heads = {rank: node for rank, queue in queues.items() if (node := next(queue, None))}
    done: set[Node] = set()

    def awaited(node: Node) -> Node | None:
        return next((heads[rank] for rank in members[node[0]] if heads.get(rank, node) != node), None)

    while heads:
        waits = {node: awaited(node) for node in set(heads.values())}
        ready = sorted(node for node, other in waits.items() if other is None) or [_asynchronous(waits, transfers)]
        yield from ready
        done.update(ready)
        heads = {
            rank: node
            for rank, head in heads.items()
            if (node := next((n for n in queues[rank] if n not in done), None) if head in done else head)
        }


def _nodes(channels: Iterable[str]) -> Iterator[Node]:
    positions = Counter[str]()
    for channel in channels:
        yield channel, positions[channel]
        positions[channel] += 1


def _asynchronous(waits: Mapping[Node, Any], transfers: Container[Node]) -> Node:
    """Of calls that wait for each other in a circle, one was not waited for: most likely a send or a receive."""
    path: dict[Node, int] = {}
    node = min(waits)
    while node not in path:
        path[node], node = len(path), waits[node]
    return min(list(path)[path[node] :], key=lambda member: (member not in transfers, member))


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
    elif call.op == "gather_into_tensor_":
        gathered = math.prod(args["input_tensor"]["shape"]) * size if args["root_rank"] == index else 0
        args["output_tensor"] = args["input_tensor"] | {"shape": [gathered]}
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
