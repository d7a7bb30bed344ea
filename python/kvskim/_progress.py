"""The log line that shows a host's work so far."""

import atexit
import math
import os
import time
from collections.abc import Callable

from ._counters import Counters
from ._errors import ArgumentError

_DEFAULT_SECONDS = 30


def log_interval() -> float:
    """In seconds; infinite if such lines are off."""
    text = os.environ.get("KVSKIM_LOG_SECONDS", "").strip()
    try:
        seconds = float(text or _DEFAULT_SECONDS)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ArgumentError(
            f"KVSKIM_LOG_SECONDS is {text!r}; it must be a number of seconds, or 0 for never"
        )
    return seconds or math.inf


class Progress:
    """Counters are read only for a line, since on a GPU that waits for the stream."""

    def __init__(
        self, policy: str, counters: Callable[[], Counters], log: Callable[[str], None]
    ) -> None:
        self._policy, self._counters, self._log = policy, counters, log
        self._interval = log_interval()
        self._due = math.inf
        self._prefill_tokens = self._decode_tokens = 0
        self.attention_seconds = 0.0  # stays 0 on a GPU, where the host only launches kernels
        self.unpacked_bytes = 0  # of a cache that is packed

    def add_pass(self, prefill_tokens: int, decode_tokens: int) -> None:
        self._prefill_tokens += prefill_tokens
        self._decode_tokens += decode_tokens
        now = time.monotonic()
        if self not in _working:
            _working[self] = None
            self._due = now + self._interval
        elif now >= self._due:
            self._due = now + self._interval
            self._log(self._line())

    def finish(self) -> None:
        """Logs the totals if there was any work since the last call."""
        if self in _working:
            del _working[self]
            self._log(self._line())

    def _line(self) -> str:
        counted = self._counters()
        parts = [f"{self._prefill_tokens} prompt and {self._decode_tokens} decode tokens"]
        if self.attention_seconds:
            parts.append(f"{self.attention_seconds:.1f} s in attention")
        if counted["logits_rounded"]:
            share = counted["logits_skipped"] / counted["logits_rounded"]
            parts.append(f"integer prefill skipped {share:.0%} of PV")
        if counted["bytes_dense"]:
            share = counted["bytes_read"] / counted["bytes_dense"]
            parts.append(f"decode read {share:.0%} of the cache")
        parts.append(f"{counted['bytes_resident'] / 1e6:.1f} MB resident")
        if self.unpacked_bytes:
            parts[-1] += f" where stock holds {self.unpacked_bytes / 1e6:.1f} MB"
        if counted["bytes_archived"]:
            parts.append(f"{counted['bytes_archived'] / 1e6:.1f} MB archived")
        line = f"kvskim: {self._policy}: {', '.join(parts)}"
        fallbacks = ", ".join(f"{steps} {reason}" for reason, steps in counted["fallbacks"].items())
        return f"{line}; dense steps: {fallbacks}" if fallbacks else line


_working: dict[Progress, None] = {}  # in the order in which they began


@atexit.register
def finish_all() -> None:
    for progress in list(_working):
        progress.finish()


os.register_at_fork(after_in_child=_working.clear)
