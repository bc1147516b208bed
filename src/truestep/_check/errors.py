"""The checker's one error, and text that is safe to print."""


class CheckError(RuntimeError):
    """Two runs could not be compared. The message gives the cause, and the end of a failed script's output.

    >>> from truestep import check
    >>> try:
    ...     check.compare("no such folder", "nor this")
    ... except check.CheckError as error:
    ...     print(error)
    There is no recording at 'no such folder'. Make one with `truestep record`.
    """


def printable(text: str) -> str:
    """One line, in which a user's control characters are shown and not obeyed."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
