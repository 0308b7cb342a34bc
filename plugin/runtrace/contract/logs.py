"""A warning log that a lasting fault cannot flood."""

import logging
import time

logger = logging.getLogger("runtrace")


class ThrottledLog:
    """Says each topic at most once a minute, and how often it was held back."""

    def __init__(self, interval: float = 60) -> None:
        self._interval = interval
        self._topics: dict[str, tuple[float, int]] = {}

    def warn(self, topic: str, message: str) -> None:
        now = time.monotonic()
        quiet_until, held = self._topics.get(topic, (now, 0))
        if now < quiet_until:
            self._topics[topic] = (quiet_until, held + 1)
            return
        self._topics[topic] = (now + self._interval, 0)
        logger.warning("%s%s", message, f" ({held} more since the last message)" if held else "")
