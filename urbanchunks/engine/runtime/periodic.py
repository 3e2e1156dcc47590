"""Calls a function at a fixed interval, on a background thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_JOIN_TIMEOUT_S = 2.0  # a call may be waiting for a scheduler that was lost


@contextmanager
def call_periodically(function: Callable[[], object], interval_s: float) -> Iterator[None]:
    """Call `function` every `interval_s` seconds, until the context exits."""
    stop_event = threading.Event()

    def call_until_stopped() -> None:
        while not stop_event.wait(interval_s):
            function()

    thread = threading.Thread(target=call_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(_JOIN_TIMEOUT_S)
