"""A training step that equals the one-process step on any parallel layout, and survives running out of memory."""

from truestep import policies
from truestep._batch.sequences import Sequences
from truestep._engines import Pipeline
from truestep._errors import LayoutError, StepError
from truestep._layout.layout import Layout
from truestep._norm.clip import clip_grad_norm_, clip_grad_value_, get_total_norm, grad_norm
from truestep._norm.stats import GradStats, grad_stats
from truestep._reducers import Cat, Max, Mean, Min, Sum
from truestep._report import Report
from truestep._step.step import Step

__version__ = "0.2.0.dev0"

__all__ = [
    "Cat",
    "GradStats",
    "Layout",
    "LayoutError",
    "Max",
    "Mean",
    "Min",
    "Pipeline",
    "Report",
    "Sequences",
    "Step",
    "StepError",
    "Sum",
    "__version__",
    "clip_grad_norm_",
    "clip_grad_value_",
    "get_total_norm",
    "grad_norm",
    "grad_stats",
    "policies",
]
