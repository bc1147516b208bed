"""Which passes of truestep's own step count. It runs a batch again, and tries things whose gradients it throws away."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable
from typing import Literal

from . import hooks

_PACKAGE = "truestep._step."
_MODULE = f"{_PACKAGE}step"


class Attempts:
    def __init__(self, patches: contextlib.ExitStack, forget: Callable[[], None]) -> None:
        """`forget` is called when an attempt starts, which drops whatever passes came before it."""
        self._patches, self._forget, self._is_heard = patches, forget, False

    def role(self) -> Literal["script", "attempt", "trial"]:
        """Of the pass that is running."""
        if _MODULE not in sys.modules:
            return "script"
        if not self._is_heard:  # Only now, as a script may import truestep after it has built its optimizer.
            self._is_heard = True
            self._patches.enter_context(hooks.after_each_call(sys.modules[_MODULE].Run, "start_attempt", self._started))
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        running = {(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames}
        if (_MODULE, "_train") in running:
            return "attempt"
        return "trial" if any(module.startswith(_PACKAGE) for module, _ in running) else "script"

    def _started(self, _: object) -> None:
        if self.role() == "attempt":
            self._forget()
