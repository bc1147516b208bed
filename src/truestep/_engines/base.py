"""What the rest of truestep may ask of a parallel wrapper."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from truestep._engines import c10d, wire
from truestep._engines.c10d import Ranks


@dataclass(eq=False)
class Wrapping:
    """What a wrapper says of the parameters that it manages."""

    engine: Engine
    # The ranks that the wrapper reduces over.
    ranks: Ranks
    groups: tuple[dist.ProcessGroup, ...]
    # The ranks that hold one piece each, where the pieces are plain tensors.
    shards: Ranks = ()
    # Set for a parameter that the wrapper was told to leave alone.
    ignored: bool = False
    # Set where `ranks` is only this rank's row of a grid: its column. The ranks then tell each other the rest.
    column: Ranks = ()


class Reduction(NamedTuple):
    """After backward, a gradient is the sum over `ranks` divided by `divisor`."""

    ranks: Ranks = ()
    divisor: float = 1.0
    # Whether the user chose the divisor, so that `apply()` must leave it in.
    chosen: bool = False


@dataclass(frozen=True)
class Dtypes:
    """The dtypes that a step asks for."""

    # By id, for the parameters whose gradients are not in their own dtype. None keeps what arrives.
    grads: Mapping[int, torch.dtype | None] = field(default_factory=dict)
    wire: torch.dtype | None = None
    # Step(grad_dtype=), which also binds a wrapper that computes in another dtype than its weights'.
    asked: torch.dtype | None = None

    def kept(self, param: torch.Tensor) -> torch.dtype:
        """The dtype of a reduced gradient. Ranks cannot know what arrived on others, so 'any' is at least fp32."""
        return self.grads.get(id(param), param.dtype) or wire.at_least_fp32(param.dtype)

    def of_unit(self, params: Sequence[torch.Tensor], module: nn.Module) -> torch.dtype | None:
        """For parameters that FSDP reduces together: the dtype asked for in place of its own, if any."""
        if not any(self.asked or id(param) in self.grads for param in params):
            return None
        wanted = set(map(self.kept, params))
        if len(wanted) > 1:
            raise ValueError(
                f"FSDP reduces the parameters of one {type(module).__name__} in one dtype, but their grad_dtypes are "
                f"{sorted(map(str, wanted))}. Give them one, or shard each apart."
            )
        return wanted.pop()


class Engine:
    """One wrapped module. Every method does nothing unless the wrapper needs it to."""

    name = ""
    # Whether a rank that skips a backward leaves the others waiting.
    communicates_in_backward = False
    # Whether `reduce_after_vote` communicates.
    reduces_after_vote = False

    def wrappings(self) -> dict[int, Wrapping]:
        """By the id of each parameter."""
        return {}

    def reduction(self, param: torch.Tensor, dtypes: Dtypes, *, driven: bool) -> Reduction:
        """What the wrapper does to a gradient: while a step drives it, or in a loop of the user's own."""
        return Reduction()

    def computes_in_fp16(self) -> bool:
        return False

    def check(self, dtypes: Dtypes) -> None:
        """Raise if the wrapper cannot keep to these dtypes."""

    def adopt(self, dtypes: Dtypes) -> None:
        """Set up what a forward needs for these dtypes. In the user's own loop it runs before the step hears of it."""

    def rest(self) -> None:
        """Put the module's own parameters in place of any gathered ones. Local."""

    def prepare(self) -> None:
        """Do what must not be cut short by a failure. All ranks call this before an attempt."""

    @contextlib.contextmanager
    def driven(self, dtypes: Dtypes) -> Iterator[None]:
        """Set the wrapper up for one attempt, and put its settings back afterwards."""
        yield

    @contextlib.contextmanager
    def in_own_loop(self, dtypes: Dtypes) -> Iterator[None]:
        """Keep to the dtypes while the user calls backward."""
        yield

    def before_own_backward(self, dtypes: Dtypes) -> None:
        """Called between each forward and backward of the user's own loop."""

    def holds_unreduced(self) -> bool:
        """Whether the user's own backwards have left gradients in the wrapper that it has not reduced."""
        return False

    def before_microbatch(self, *, last: bool) -> None:
        pass

    def hold_gradients(self) -> None:
        """Reduce nothing until `finish`: a pipeline runs its backwards out of turn and in halves."""

    @contextlib.contextmanager
    def resuming_backward(self, module: nn.Module) -> Iterator[None]:
        """Around a backward that starts in the middle of `module`'s graph, past the wrapper's own hooks."""
        yield

    def finish(self) -> None:
        """Complete the wrapper's reduction after the last backward."""

    def reduce_after_vote(self) -> None:
        """Run a reduction that cannot be repeated, once every rank has finished its backward."""

    def unused(self) -> set[int]:
        """The ids of parameters that this rank's backward never reached, though they were given zeros."""
        return set()

    def reached(self) -> set[int]:
        """The ids of parameters that this rank's backward reached, though it may hold no piece of their gradient."""
        return set()

    def order_checksum(self) -> int:
        """Sums to zero over the ranks if they ran the wrapper's units in the same order."""
        return 0

    def clear_gradients(self) -> None:
        """Drop gradients that the wrapper keeps apart from `param.grad`."""

    def reset(self) -> None:
        """Return to the state between steps, from wherever an exception left the wrapper. Never waits for a peer."""


@contextlib.contextmanager
def replaced(owner: object, **values: Any) -> Iterator[None]:
    """Set attributes for a while. A method is shadowed on the instance alone."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del own[name]
        own.update(before)


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """For a backward or an optimizer, which an autocast around the whole loop would also run in low precision."""
    accelerator = torch.accelerator.current_accelerator()
    with contextlib.ExitStack() as stack:
        for device_type in ("cpu",) if accelerator is None else ("cpu", accelerator.type):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


class Order:
    """A checksum of what a wrapper ran, in turn. It sums to zero over ranks that ran the same."""

    def __init__(self) -> None:
        self.checksum = self._turns = 0

    def note(self, what: object, weight: int) -> None:
        """`weight` is this rank's `own_tilt` among the ranks that must run `what` at this turn."""
        if weight:
            self._turns += 1
            self.checksum += weight * (zlib.crc32(f"{self._turns} {what}".encode()) % 1_000_003)


def own_tilt(ranks: Ranks) -> int:
    return tilt(ranks.index(c10d.own_rank()), len(ranks))


def tilt(index: int, size: int) -> int:
    """Weights for the members of a group that sum to zero, so that a weighted sum of equal values vanishes."""
    weight = 2 * index + 1 - size
    if size % 2 and size > 1:  # The middle member needs a weight too.
        return weight + (weight == 0) - (index == 0)
    return weight
