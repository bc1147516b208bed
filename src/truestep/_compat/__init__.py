"""Other libraries' private names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def patch(owner: object, /, **values: Any) -> Iterator[None]:
    """Set attributes for a while. A method is shadowed on the instance alone."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del own[name]
        own.update(before)


def assign(owner: object, /, **values: Any) -> None:
    """Set attributes for good."""
    for name, value in values.items():
        setattr(owner, name, value)
