"""The verdict as a picture: the worst parameters' errors against what is allowed, and their factors."""

from __future__ import annotations

import io
import math
import textwrap
import warnings
from pathlib import Path

from truestep._check.differences import Difference
from truestep._check.recorder.errors import CheckError, printable
from truestep._check.verdict import Verdict

_FORMATS = ("png", "svg", "pdf")
_PARAMETERS, _LABEL = 30, 60
_MARKS = {
    "weights": ("s", "#0072b2"),
    "gradient": ("o", "#d55e00"),
    "clipped": ("D", "#e69f00"),
    "update": ("^", "#009e73"),
    "copies": ("x", "#cc79a7"),
}
_SMALLEST = 1e-9


def format_of(path: Path) -> str:
    """Raises before anything is run if the picture could not be made."""
    if (suffix := path.suffix.lower()[1:]) not in _FORMATS:
        raise CheckError(f"--plot needs a name that ends in .png, .svg or .pdf, not {str(path)!r}.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise CheckError("--plot needs matplotlib. Install it with: pip install 'truestep[plot]'") from None
    return suffix


def _label(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _LABEL else "…" + name[1 - _LABEL :]


def draw(verdict: Verdict, suffix: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    shown: dict[tuple[str, str], Difference] = {}
    for each in verdict._differences:
        if verdict.cause in (None, "steps") or each.step == verdict.step:
            shown.setdefault((each.parameter, each.what), each)
    names = list(dict.fromkeys(name for name, _ in shown))[:_PARAMETERS]
    # A dollar sign in a name would start a formula.
    settings = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "font.size": 9}
    with matplotlib.rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(11, 2.4 + 0.24 * len(names)), layout="constrained")
        errors, factors = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
        for what, (marker, colour) in _MARKS.items():
            rows = [(row, shown[name, what]) for row, name in enumerate(names) if (name, what) in shown]
            if not rows:
                continue
            excess = [math.log10(min(max(each.excess, _SMALLEST), 1 / _SMALLEST)) for _, each in rows]
            errors.scatter(excess, [row for row, _ in rows], marker=marker, color=colour, label=what, alpha=0.8)
            scaled = [(each.factor, row) for row, each in rows if each.factor is not None and what != "weights"]
            if scaled:
                factors.scatter(*zip(*scaled, strict=True), marker=marker, color=colour, alpha=0.8)
        errors.axvline(0, color="black", linewidth=1)
        errors.xaxis.get_major_locator().set_params(integer=True)
        errors.xaxis.set_major_formatter(lambda power, _: f"{10.0**power:g}")
        errors.set_xlabel("error ÷ allowed (right of the line: different)")
        errors.set_yticks(range(len(names)), [*map(_label, names)])
        errors.set_ylim(len(names) - 0.5, -0.5)
        factors.axvline(1, color="black", linewidth=1)
        factors.update_datalim([(0, 0), (1.1, 0)])
        factors.set_xlabel("candidate ÷ reference")
        for axes in (errors, factors):
            axes.grid(color="0.92")
            axes.set_axisbelow(True)
        figure.legend(loc="outside lower center", ncols=len(_MARKS), frameon=False)
        words = "" if verdict.same else printable(verdict.explanation)
        figure.suptitle("\n".join([verdict._headline(), *textwrap.wrap(words, 140, max_lines=4)]), x=0.01, ha="left")
        figure.savefig(picture := io.BytesIO(), format=suffix, dpi=120)
    return picture.getvalue()
