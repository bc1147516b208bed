"""The exceptions that truestep raises of its own."""


class LayoutError(ValueError):
    """The ranks do not hold what the layout says that they hold. Raised on every rank, with the remedy."""


class StepError(RuntimeError):
    """A step could not be taken: another rank failed or was lost, or too many steps in a row were skipped."""


def summary(error: BaseException) -> str:
    """An exception as one short text that other ranks can quote."""
    return f"{type(error).__name__}: {error}"[:2000]


def name_ranks(ranks: list[int]) -> str:
    """'rank 1', 'ranks 1 and 3', or the first few of many."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    shown = [str(rank) for rank in ranks[:8]] + ([f"{len(ranks) - 8} more"] if len(ranks) > 8 else [])
    return f"ranks {', '.join(shown[:-1])} and {shown[-1]}"
