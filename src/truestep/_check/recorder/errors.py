"""The checker's one error, and text that is safe to print."""

import sys
import types
from typing import Any, NoReturn


class CheckError(RuntimeError):
    """Two runs could not be compared, or one audited. It gives the cause, and the end of a failed script's output.

    >>> from truestep import check
    >>> try:
    ...     check.compare("no such folder", "nor this")
    ... except check.CheckError as error:
    ...     print(error)
    There is no recording at 'no such folder'. Make one with `truestep record`.
    """


def require(owner: object, name: str, library: str) -> None:
    """For a private name whose absence would otherwise pass for "does not apply", and give a wrong recording."""
    # Not hasattr(owner), as wrappers pass that on to what they wrap.
    own = vars(owner)
    if name not in own and name not in own.get("_modules", ()) and not hasattr(type(owner), name):
        refuse(owner, name, library)


def refuse(owner: Any, name: str, library: str) -> NoReturn:
    named = owner if isinstance(owner, type | types.ModuleType | types.FunctionType) else type(owner)
    raise CheckError(
        f"truestep cannot record with {library} {sys.modules[library].__version__}: its {named.__name__} has no "
        f"{name}. Upgrade truestep, or go back to an earlier {library}."
    )


def printable(text: str) -> str:
    """One line, in which a user's control characters are shown and not obeyed."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
