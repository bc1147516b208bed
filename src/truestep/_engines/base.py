"""What the rest of truestep may ask of a parallel wrapper."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import nn

from truestep._comm import wire
from truestep._comm.c10d import Ranks
from truestep._torch.optimizers import Span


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

    @property
    def are_default(self) -> bool:
        return not (self.grads or self.wire or self.asked)

    def kept(self, param: torch.Tensor) -> torch.dtype:
        """The dtype of a reduced gradient. Ranks cannot know what arrived on others, so 'any' is at least fp32."""
        return self.grads.get(id(param), param.dtype) or wire.at_least_fp32(param.dtype)

    def of_unit(self, params: Sequence[torch.Tensor], module: nn.Module) -> torch.dtype | None:
        """For parameters that FSDP reduces together: the dtype asked for in place of its own, if any."""
        if not params or not (self.asked or any(id(param) in self.grads for param in params)):
            return None
        wanted = set(map(self.kept, params))
        if len(wanted) > 1:
            raise ValueError(
                f"FSDP reduces the parameters of one {type(module).__name__} in one dtype, but their grad_dtypes are "
                f"{sorted(map(str, wanted))}. Give them one, or shard each apart."
            )
        return wanted.pop()


class Piece(NamedTuple):
    """This rank's `values` are elements `start` onward of a flattened weight of that `shape`."""

    shape: torch.Size
    start: int
    values: torch.Tensor


class Usage(NamedTuple):
    """What one rank's attempt ran. Parameters go by their ids."""

    # Never reached by this rank's backward, though they were given zeros.
    unused: Set[int] = frozenset()
    # Reached by it, though this rank may hold no piece of their gradient.
    reached: Set[int] = frozenset()
    # The model's parameters that it never reached and that are merged with others, by name.
    idle: Mapping[str, Span] = MappingProxyType({})


class FlatUnit(Protocol):
    """Parameters that a wrapper cuts as one flat tensor, which is the same on any number of ranks."""

    params: list[torch.Tensor]

    def require_sharded(self) -> None: ...

    def join(self, pieces: Mapping[int, torch.Tensor]) -> torch.Tensor: ...

    def split(self, saved: torch.Tensor, what: str) -> dict[int, torch.Tensor]: ...


class Engine:
    """One wrapped module. Every method does nothing unless the wrapper needs it to."""

    name = ""
    # Whether a rank that skips a backward leaves the others waiting.
    communicates_in_backward = False
    # Whether it gathers weights in the forward.
    gathers_weights = False
    # Whether it overwrites the buffers with rank 0's at every step, and so after a failure with a stand-in's zeros.
    overwrites_buffers = False
    # Whether `reduce_late` communicates.
    reduces_late = False

    def parameters(self) -> dict[int, Wrapping]:
        """By the id of each parameter."""
        return {}

    def reductions(self, dtypes: Dtypes, *, driven: bool) -> list[tuple[Collection[int], Reduction]]:
        """What the wrapper does to the gradients: while a step drives it, or in a loop of the user's own.

        Each entry has the ids of some parameters. It is asked at every step, so it takes time by the unit only.
        """
        return []

    def piece(self, param: torch.Tensor) -> Piece | None:
        """None where the parameter's own tensor shows what this rank holds."""
        return None

    def flat_units(self) -> Sequence[FlatUnit]:
        return ()

    def computes_in_fp16(self) -> bool:
        return False

    def check(self, dtypes: Dtypes) -> None:
        """Raise if a step with these dtypes could not be right.

        It is called as a Step is built, before every step, and again after the backwards of the user's own loop.
        """

    def set_dtypes(self, dtypes: Dtypes) -> None:
        """Set up what a forward needs for these dtypes. In the user's own loop it runs before the step hears of it."""

    def reshard(self) -> None:
        """Put the module's own parameters in place of any gathered ones. Local."""

    def prepare(self) -> None:
        """Do what must not be cut short by a failure. All ranks call this before an attempt."""

    @contextlib.contextmanager
    def attempt(self, dtypes: Dtypes) -> Iterator[None]:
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

    def around_extra_backward(self) -> contextlib.AbstractContextManager[None]:
        """Around a backward that the user's function runs, before the microbatch's own."""
        return contextlib.nullcontext()

    def widen_sums(self) -> None:
        """For the rest of this attempt, add up in fp32 what the wrapper holds apart from `param.grad`."""

    def before_write(self, storage: int) -> None:
        """In a watched forward, an operator is about to write the memory at this address. Raise if that is in vain."""

    def hold_gradients(self) -> None:
        """Reduce nothing until `finish`: a pipeline runs its backwards out of turn and in halves."""

    @contextlib.contextmanager
    def resuming_backward(self, module: nn.Module) -> Iterator[None]:
        """Around a backward that starts in the middle of `module`'s graph, past the wrapper's own hooks."""
        yield

    def finish(self) -> None:
        """Complete the wrapper's reduction after the last backward."""

    def reduce_late(self) -> None:
        """Run a reduction that cannot be repeated, once every rank has finished its backward."""

    def usage(self) -> Usage:
        """What the attempt that has just finished ran."""
        return Usage()

    def clear_gradients(self) -> None:
        """Drop gradients that the wrapper keeps apart from `param.grad`."""

    def reset(self) -> None:
        """Return to the state between steps, from wherever an exception left the wrapper. Never waits for a peer."""


class Scaler(NamedTuple):
    """A loss scale that the engine keeps, and saves in its checkpoints."""

    read: Callable[[], float]
    # Takes whether the step overflowed.
    update: Callable[[bool], None]


class OptimizerEngine(Engine, ABC):
    """An engine that keeps the gradients and steps its optimizer itself.

    Gradients go by the id of their parameter. One of which this rank holds no element is left out.
    """

    # A limit on the norm that the user configured in the engine. It is a step's, unless that has one of its own.
    configured_clip: float | None = None
    # This rank's among the engine's ranks.
    zero_sum_weight = 0

    def before_own_backward(self, dtypes: Dtypes) -> None:
        if self.trained():
            raise ValueError(
                f"A {self.name} engine scales and reduces in its own backward, so scale() and apply() cannot be used "
                "with it. Call step(loss_fn, batch), or keep the engine's loop and use clip_grad_norm_(engine, limit)."
            )

    @abstractmethod
    def accumulation_steps(self) -> int:
        """How many batches the user has configured the engine to make one step of."""

    @abstractmethod
    def trained(self) -> list[torch.Tensor]:
        """The model's parameters that the engine's optimizer moves."""

    @abstractmethod
    def optimizers(self) -> list[object]:
        """The engine's optimizer, under each form in which a user may hold it."""

    @abstractmethod
    def param_groups(self) -> list[dict[str, Any]]:
        """Those of that optimizer, which all the engine's ranks have."""

    @abstractmethod
    def master_optimizer(self) -> torch.optim.Optimizer:
        """The optimizer over this rank's master weights, to read its size from."""

    @abstractmethod
    def scaler(self) -> Scaler | Literal["dynamic"] | None:
        """How the engine is configured to scale the loss."""

    @abstractmethod
    def gradients(self) -> dict[int, torch.Tensor]:
        """Views of this rank's reduced gradients."""

    @abstractmethod
    def hand_over(self, reached: Collection[int]) -> dict[int, torch.Tensor]:
        """Move the gradients of `reached` to the master weights, and return views of them there."""

    @abstractmethod
    def step(self) -> None:
        """Step on what was handed over, as it now stands, and publish the weights. Other parameters do not move."""

    @abstractmethod
    def record(self, *, applied: bool, norm: float, loss: float | None) -> None:
        """End a step, applied or skipped: the engine's counters, learning rate and logs."""

    @abstractmethod
    def own_loop_scale(self) -> float:
        """What the engine's own backward has multiplied the gradients by. Raises unless it has reduced them."""

    @abstractmethod
    def forgo_clipping(self) -> None:
        """The present gradients have been clipped, so the engine's own next step must not clip them."""


def optimizer_engines(engines: Iterable[Engine]) -> list[OptimizerEngine]:
    """Those that have parameters to train."""
    return [engine for engine in engines if isinstance(engine, OptimizerEngine) and engine.trained()]
