"""How far rounding alone may take two sound runs apart."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Precision(NamedTuple):
    name: str
    # The relative error allowed in one parameter's gradient.
    tolerance: float
    # The same for the size of the whole gradient, in which the errors of single elements cancel.
    scale: float
    # A gradient that should be zero is rounding noise: this much of the whole model's root mean square.
    noise: float
    # Elements under this share of their tensor's root mean square may have either sign.
    faint: float
    # The distance from 1 to the next number.
    epsilon: float


# float64 models commonly have a float32 loss or clip. float32 leaves room for torch's own norm, which is off by up
# to 1e-3 on a model of GPT-2's size.
_PRECISIONS = [
    Precision("float64", 1e-5, 1e-5, 1e-7, 1e-6, 2.0**-52),
    Precision("float32", 2e-3, 2e-3, 2e-5, 1e-4, 2.0**-23),
    Precision("tf32", 3e-2, 1e-2, 3e-3, 4e-3, 2.0**-23),
    Precision("float16", 3e-2, 1e-2, 3e-3, 4e-3, 2.0**-10),
    Precision("bfloat16", 1e-1, 3e-2, 2e-2, 3e-2, 2.0**-7),
]
_BY_NAME = {precision.name: precision for precision in _PRECISIONS}


def coarsest(names: Iterable[str]) -> Precision:
    """Formats of 8 bits and fewer count as bfloat16."""
    found = (_BY_NAME.get(name, _PRECISIONS[-1]) for name in names)
    return max(found, key=_PRECISIONS.index, default=_PRECISIONS[0])
