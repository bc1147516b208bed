"""One random state on all ranks, for code that must give the same on each."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


@contextlib.contextmanager
def common_noise(
    group: dist.ProcessGroup | None, carrier: torch.device, devices: Collection[torch.device], turn: int
) -> Iterator[None]:
    """A generator that is the same on all ranks runs on, as in one process. Another is seeded, and then put back."""
    if group is None:
        yield
        return
    generators = _generators(devices)
    states = [each and each.get() for each in generators]
    plain = [state.tolist() if isinstance(state, torch.Tensor) else state for state in states]
    own = torch.tensor([zlib.crc32(pickle.dumps(state)) for state in plain], dtype=torch.float64, device=carrier)
    dist.all_reduce(extremes := torch.stack([own, -own]), dist.ReduceOp.MAX, group)
    with contextlib.ExitStack() as stack:
        for generator, state, highest, lowest in zip(generators, states, *extremes.tolist(), strict=True):
            if generator is not None and highest != -lowest:
                stack.callback(generator.set, state)
                generator.seed((int(highest) + turn) % 2**32)
        yield


def _generators(devices: Collection[torch.device]) -> list[_Generator | None]:
    numpy, device = sys.modules.get("numpy.random"), next((d for d in devices if d.type not in ("cpu", "meta")), None)
    module = None if device is None else torch.get_device_module(device)
    return [
        _Generator(torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed),
        _Generator(random.getstate, random.setstate, random.seed),
        None if numpy is None else _Generator(numpy.get_state, numpy.set_state, numpy.seed),
        None if module is None else _Generator(module.get_rng_state, module.set_rng_state, module.manual_seed),
    ]
