"""Other libraries' private names: a table for each library, checks against it, and the only writes to such names.

A plain read of a name that has gone fails loudly, and needs no entry. A write, an override or a read with a default
would go on in silence, so each of those is listed.
"""

from truestep._compat.writes import assign, patch, wrap

__all__ = ["assign", "patch", "wrap"]
