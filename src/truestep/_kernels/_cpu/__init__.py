"""The CPU kernel. Numba and NumPy are optional, so nothing under this package is imported before `load`."""

import functools
import importlib
import importlib.util
import warnings
from types import ModuleType


@functools.cache
def load() -> ModuleType | None:
    """Return the compiled `_driver` module, or None where the plain path has to serve."""
    if importlib.util.find_spec("numba") is None:
        return None
    try:
        return importlib.import_module("truestep._kernels._cpu._driver")
    except Exception as error:
        warnings.warn(
            f"truestep's CPU kernel could not be loaded, so norms and clipping use slower torch operations: {error!r}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
