"""Numbers and lists, as the verdict words them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction


def decimal(number: float) -> str:
    """Four figures or more, and never an exponent."""
    if not number or not math.isfinite(number):
        return f"{number:.3f}"
    return f"{number:.{min(max(3 - math.floor(math.log10(abs(number)) + 1e-4), 1), 30)}f}"


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def table(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """`sides` has a < or a > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip()
        for row in rows
    ]


def some(items: Iterable[object], most: int = 3) -> str:
    texts = [*map(str, dict.fromkeys(items))]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def meanings(factor: float, world: int, tolerance: float) -> list[str]:
    """What a factor equals."""
    if factor <= 0:
        return []
    size, over = (factor, "") if factor > 1 else (1 / factor, "1 ÷ ")
    found = []
    if world > 1 and math.isclose(size, world, rel_tol=tolerance):
        found.append(f"{over}the world size ({world})")
    elif world > 1 and math.isclose(size, world**2, rel_tol=tolerance):
        found.append(f"{over}the world size squared")
    if (power := round(math.log2(size))) and math.isclose(size, 2.0**power, rel_tol=tolerance):
        found.append(f"a power of two (2^{'-' if over else ''}{power})")
    simple = Fraction(size).limit_denominator(4)
    if not found and simple != 1 and simple.numerator <= 12 and math.isclose(size, simple, rel_tol=tolerance):
        found.append(str(1 / simple if over else simple))
    return found


def factor_text(factor: float, world: int, tolerance: float) -> str:
    equals = meanings(factor, world, tolerance)
    return decimal(factor) + (f", which is {' and '.join(equals)}" if equals else "")
