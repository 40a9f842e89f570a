"""A clock for waiting on other ranks."""

import time

from . import failures

#: The longest sleep, in seconds, of a thread that watches others.
TICK = 0.25


class Patience:
    """Counts only the time in which this thread ran, so that a job suspended as a whole has not stalled."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.waited = 0.0
        self._notices = 0
        self._last = time.monotonic()

    def exceeds(self, seconds: float) -> bool:
        now = time.monotonic()
        self.waited += min(now - self._last, 8 * TICK)
        self._last = now
        return self.waited >= seconds

    def remind(self, awaited: str, timeout: float | None = None) -> None:
        """Say who is awaited, if that is due."""
        if self.exceeds((self._notices + 1) * failures.NOTICE_SECONDS):
            self._notices += 1
            limit = f" (timeout={timeout:g})" if timeout else ""
            failures.say(f"still waiting for {awaited} after {self.waited:.0f} s{limit}")
