"""torch's `Join`, which answers a wrapper's collectives for a rank whose data has ended, and cannot answer ours."""

from __future__ import annotations

import gc
import sys
import weakref

from torch.distributed.algorithms.join import Join

# By the number of open `with` blocks, the objects that were found for them. The search is too slow for every step.
_found: dict[int, list[weakref.ref[Join]]] = {}


def refuse_inside() -> None:
    """Raise inside an enabled `Join`. Each rank decides alone, since another may never make the call."""
    # A Join leaves its modules marked for good, so they alone do not tell. But a `with` block holds on to `__exit__`.
    blocks = sys.getrefcount(Join.__exit__) - sys.getrefcount(Join.__enter__)
    if blocks <= 0:
        _found.clear()
        return
    if blocks not in _found or not all(reference() for reference in _found[blocks]):
        kinds = Join, *Join.__subclasses__()
        _found[blocks] = [weakref.ref(each) for each in gc.get_referrers(*kinds) if type(each) in kinds]
    joins = filter(None, (reference() for reference in _found[blocks]))
    if any(joinable._join_config.enable for join in joins for joinable in join._joinables):
        raise ValueError(
            "truestep cannot run inside DDP.join() or Join: a rank whose data has ended would not make this call, and "
            "the others would wait for it. Remove the join. A rank without rows passes None until all have ended: "
            "`while step.layout.sum((batch := next(batches, None)) is not None): step(loss_fn, batch)`."
        )
