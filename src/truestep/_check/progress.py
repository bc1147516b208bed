"""Progress on standard error."""

from __future__ import annotations

import sys
import time

_HEARTBEAT_SECONDS = 30


class Progress:
    """A terminal gets one line that counts the seconds. A log gets a line for each change, and a sign of life."""

    def __init__(self, shown: bool) -> None:
        self._shown, self._text, self._start, self._last = shown, "", time.monotonic(), 0

    def __call__(self, text: str) -> None:
        seconds, terminal = int(time.monotonic() - self._start), self._shown and sys.stderr.isatty()
        if self._shown and (text != self._text or seconds - self._last >= (1 if terminal else _HEARTBEAT_SECONDS)):
            line = f"{text} ({seconds} s)"
            print(f"\r\x1b[K{line}" if terminal else line, end="" if terminal else "\n", file=sys.stderr, flush=True)
            self._text, self._last = text, seconds

    def close(self) -> None:
        if self._text and sys.stderr.isatty():
            print(file=sys.stderr)
