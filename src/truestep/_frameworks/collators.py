"""Whether a loader's collator changes the order of its rows, as one that sorts them by length does."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from truestep._batch import tree
from truestep._recovery.snapshot import RandomState

_ROWS = 8


def reorders(loader: Any) -> bool:
    """Tried on a few rows, in a worker if the loader has any. False where that cannot be done, as on a stream."""
    if loader.collate_fn is default_collate or loader.batch_sampler is None:
        return False
    generators = RandomState(())
    try:
        count = len(loader.dataset)
        trial = DataLoader(
            loader.dataset,
            batch_sampler=[[at * count // _ROWS for at in range(_ROWS)]],
            collate_fn=functools.partial(_moves_rows, loader.collate_fn),
            num_workers=min(loader.num_workers, 1),
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        return any(list(trial))
    except Exception:
        return False
    finally:
        generators.restore()


def _moves_rows(collate: Callable[[list[Any]], Any], rows: list[Any]) -> bool:
    """With the last row put first, no field follows it, though some has the same rows as before."""
    first, second = (tree.tensors(collate(copy.deepcopy(each))) for each in (rows, rows[-1:] + rows[:-1]))
    follows = []
    for path, field in first.items():
        if field.shape[:1] == (len(rows),):
            before, after = (each.reshape(len(rows), -1).double().sum(1) for each in (field, second[path]))
            if len(before.unique()) > 1 and torch.equal(before.sort().values, after.sort().values):
                follows.append(torch.equal(before.roll(1), after))
    return bool(follows) and not any(follows)
