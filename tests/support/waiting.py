import socket
import time
from contextlib import suppress
from itertools import cycle

import httpx

web = httpx.Client(trust_env=False, timeout=30)


def until(condition, timeout=30):
    """Poll until `condition()` is truthy, and return that value."""
    deadline = time.monotonic() + timeout
    while True:
        with suppress(httpx.TransportError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.02)


def _own_ports():
    """Below the range that the kernel hands out, in a block that no other test process holds."""
    for first in range(10_000, 32_000, 1000):
        with suppress(OSError), socket.create_server(("127.0.0.1", first)):
            yield from cycle(range(first + 1, first + 1000))


_ports = _own_ports()


def free_port():
    """One that stays free while its server starts, or restarts."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_ports))):
            return port
