"""What a step tells its caller."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from truestep._norm.stats import GradStats


@dataclass(frozen=True, kw_only=True)
class Report:
    """The outcome of one step, in plain Python numbers. All but `microbatch` and a local `Cat` are equal on every rank.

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

    def as_dict(self) -> dict[str, float]:
        """The numbers, flat, for any logger. Metrics keep their names; what is None, text or a `Cat` is left out."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        flat = {name: value for name, value in own.items() if isinstance(value, int | float)}
        flat["applied"] = int(self.applied)
        if self.stats is not None:
            flat |= {"grad_zeros": self.stats.zeros, "grad_nonfinite": len(self.stats.nonfinite)}
            flat |= {f"grad_norms/{name}": norm for name, norm in self.stats.norms.items()}
        taken = own.keys() | flat.keys()
        numbers = {name: value for name, value in self.metrics.items() if isinstance(value, float)}
        return flat | {f"metrics/{name}" if name in taken else name: value for name, value in numbers.items()}
