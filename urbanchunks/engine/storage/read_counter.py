"""Counts the bytes of array data that this process reads from a job's inputs."""

import threading
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager

_lock = threading.Lock()
_active_counters: list[ReadCounter] = []


class ReadCounter:
    """The bytes read from the files at or under `locations`, while `count_reads` is active."""

    def __init__(self, locations: Sequence[str]) -> None:
        self.prefixes = tuple(map(_normalise_location, locations))
        self.byte_count = 0


@contextmanager
def count_reads(locations: Sequence[str]) -> Iterator[ReadCounter]:
    """Yield a counter of the reads from `locations`, by any thread."""
    counter = ReadCounter(locations)
    with _lock:
        _active_counters.append(counter)
    try:
        yield counter
    finally:
        with _lock:
            _active_counters.remove(counter)


def record_read[T: Sized | None](location: str, data: T) -> T:
    """Add the length of `data` to each active counter that covers `location`, and return `data`."""
    path = _normalise_location(location)
    with _lock:
        for counter in _active_counters:
            if data is not None and path.startswith(counter.prefixes):
                counter.byte_count += len(data)
    return data


def _normalise_location(location: str) -> str:
    """Return `location` without its protocol, which fsspec may omit, and with a final "/"."""
    return location.split("://", 1)[-1] + "/"
