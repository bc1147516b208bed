"""What a step tells its caller."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from truestep._norm.stats import GradStats

_OWN = ("spilled", "seconds", "waited", "peak_memory")


@dataclass(frozen=True, kw_only=True)
class Report:
    """The outcome of one step, in plain Python numbers.

    `microbatch`, a local `Cat` and the last four are this rank's own. All others are equal on every rank.

    Attributes:
        loss: The objective over the whole batch; NaN if nothing was counted, None where it is unknown.
        count: The global count of a `Mean` loss; None for a `Sum`.
        grad_norm: The L2 norm of the gradient, unscaled and before clipping.
        clipped_norm: The same after clipping.
        applied: Whether the optimizer stepped.
        skip_reason: Why it did not.
        loss_scale: The scale that this step's backward used; 1.0 without loss scaling.
        microbatch: The most rows that one of this rank's microbatches held; None after `apply`.
        retries: How often the batch was started again after memory ran out.
        metrics: What `loss_fn` returned beside the loss, combined over the whole batch.
        stats: Per-parameter statistics, on the steps that `stats_every` selects.
        spilled: The bytes of saved tensors that were moved out of the way; 0 in a healthy step.
        seconds: The time from the call to its return. An accelerator may still be stepping the optimizer then.
        waited: How much of that went to waiting for collectives. The slowest rank has the least.
        peak_memory: The most bytes of tensors on the accelerator since torch's peak was reset; None on the CPU.

    >>> report = Step(model, optimizer)(loss_fn, batch)
    >>> report.applied, report.count
    (True, 4)
    """

    loss: float | None
    count: float | None
    grad_norm: float
    clipped_norm: float
    applied: bool
    skip_reason: str | None
    loss_scale: float
    microbatch: int | None
    retries: int
    metrics: dict[str, Any]
    stats: GradStats | None
    spilled: int = 0
    seconds: float = field(default=0.0, compare=False)
    waited: float = field(default=0.0, compare=False)
    peak_memory: int | None = field(default=None, compare=False)

    def as_dict(self) -> dict[str, float]:
        """The numbers, flat, for any logger. Metrics keep their names; what is None, text or a `Cat` is left out."""
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        # These are likely names of metrics too, and the metric's figure stays where a dashboard expects it.
        own = {f"step/{name}" if name in _OWN and name in self.metrics else name: value for name, value in own.items()}
        flat = {name: value for name, value in own.items() if isinstance(value, int | float)}
        flat["applied"] = int(self.applied)
        if self.stats is not None:
            flat |= {"grad_zeros": self.stats.zeros, "grad_nonfinite": len(self.stats.nonfinite)}
            flat |= {f"grad_norms/{name}": norm for name, norm in self.stats.norms.items()}
        taken = own.keys() | flat.keys()
        numbers = {name: value for name, value in self.metrics.items() if isinstance(value, float)}
        return flat | {f"metrics/{name}" if name in taken else name: value for name, value in numbers.items()}
