"""Whether this process is waiting for a kernel to compile. Importing this does not load numba."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

type Listener = Callable[[bool], None]


class CompilationState:
    """Tracks the threads that are compiling a kernel, or waiting for another process to."""

    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._thread_ids: set[int] = set()
        self._lock = threading.Lock()
        self._finished_seconds = 0.0
        self._start_time = 0.0

    @property
    def is_active(self) -> bool:
        """Whether any thread is waiting for a kernel."""
        return bool(self._thread_ids)

    @property
    def seconds(self) -> float:
        """The total time for which `is_active` has been true."""
        with self._lock:
            return self._finished_seconds + self.is_active * (time.monotonic() - self._start_time)

    def set_thread_active(self, is_thread_active: bool) -> None:
        """Record the calling thread's state, and notify the listeners if `is_active` changes."""
        with self._lock:
            was_active = self.is_active
            update = self._thread_ids.add if is_thread_active else self._thread_ids.discard
            update(threading.get_ident())
            if self.is_active == was_active:
                return
            now = time.monotonic()
            self._finished_seconds += was_active * (now - self._start_time)
            self._start_time = now
            for listener in self._listeners:
                listener(self.is_active)

    @contextmanager
    def register_listener(self, listener: Listener) -> Iterator[None]:
        """Call `listener` with each new value of `is_active`, in the thread that changed it."""
        with self._lock:
            self._listeners.append(listener)
        try:
            yield
        finally:
            with self._lock:
                self._listeners.remove(listener)


# Compiled code belongs to the process, so this state does too.
compilation = CompilationState()
