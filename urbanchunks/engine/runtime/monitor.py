"""Sampling of CPU and memory use during a run, with psutil."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from urbanchunks.engine.runtime.resource_usage import (
    ProcessUsage,
    TracePoint,
    WorkerInfo,
    WorkerUsage,
)

_SAMPLE_INTERVAL_S = 0.02
_MAX_TRACE_POINTS = 400


class Monitor:
    """Samples this process in a thread. The trace keeps a bounded number of points."""

    def __init__(self) -> None:
        self.process = psutil.Process()
        self.start_time, self.start_cpu_s = time.perf_counter(), self._measure_cpu_seconds()
        self._children: list[psutil.Process] = []
        self.memory_bytes = self.peak_memory_bytes = self._measure_memory()
        self.stage = ""
        self.trace: list[TracePoint] = []
        self.get_workers: Callable[[], dict[str, WorkerInfo]] | None = None
        self.worker_peak_memory_bytes: dict[str, int] = {}
        self._stop_event = threading.Event()
        self._thread = threading.Thread(
            target=self._sample_until_stopped, name="monitor", daemon=True
        )
        self._thread.start()

    @property
    def elapsed_s(self) -> float:
        """The seconds since the monitor was created."""
        return time.perf_counter() - self.start_time

    def measure_usage(self) -> ProcessUsage:
        """Return the totals so far. CPU is a percentage of all this machine's cores."""
        seconds = self.elapsed_s
        self.peak_memory_bytes = max(self.peak_memory_bytes, self._measure_memory())
        cpu_percent = self._compute_cpu_percent(
            self._measure_cpu_seconds() - self.start_cpu_s, seconds
        )
        summary_point = self._create_trace_point(seconds, self.peak_memory_bytes, cpu_percent)
        return {
            "seconds": seconds,
            "peak_memory_bytes": self.peak_memory_bytes,
            "cpu_percent": cpu_percent,
            "worker_peak_memory_bytes": dict(self.worker_peak_memory_bytes),
            "trace": list(self.trace) or [summary_point],  # a run can end before the first reading
        }

    def stop(self) -> None:
        """Stop the sampling thread."""
        self._stop_event.set()
        self._thread.join(2)

    def detach_workers(self) -> None:
        """Stop sampling the remote workers."""
        self.get_workers = None

    def add_child(self, process_id: int) -> None:
        """Include the memory of the child process `process_id` in the measurements."""
        self._children.append(psutil.Process(process_id))

    def _measure_memory(self) -> int:
        total_bytes = 0
        for process in (self.process, *self._children):
            with suppress(psutil.NoSuchProcess):
                total_bytes += process.memory_info().rss
        return total_bytes

    def _measure_cpu_seconds(self) -> float:
        return float(sum(self.process.cpu_times()[:2]))

    def _compute_cpu_percent(self, cpu_s: float, seconds: float) -> float:
        return round(min(100.0, 100 * cpu_s / seconds / (psutil.cpu_count() or 1)), 1)

    def _create_trace_point(
        self, seconds: float, memory_bytes: int, cpu_percent: float
    ) -> TracePoint:
        return {
            "seconds": round(seconds, 3),
            "stage": self.stage,
            "memory_bytes": memory_bytes,
            "cpu_percent": cpu_percent,
        }

    def _sample_until_stopped(self) -> None:
        interval_s = 0.1
        previous_time_s = 0.0
        previous_cpu_s = self.start_cpu_s
        interval_peak_bytes = 0
        while not self._stop_event.wait(_SAMPLE_INTERVAL_S):
            self.memory_bytes = self._measure_memory()
            self.peak_memory_bytes = max(self.peak_memory_bytes, self.memory_bytes)
            interval_peak_bytes = max(interval_peak_bytes, self.memory_bytes)
            if (now := self.elapsed_s) - previous_time_s < interval_s:
                continue
            cpu_s = self._measure_cpu_seconds()
            point = self._create_trace_point(
                now,
                interval_peak_bytes,
                self._compute_cpu_percent(cpu_s - previous_cpu_s, now - previous_time_s),
            )
            self.trace.append({**point, **self._sample_workers()})
            previous_time_s = now
            previous_cpu_s = cpu_s
            interval_peak_bytes = 0
            if len(self.trace) == _MAX_TRACE_POINTS:
                pairs = zip(self.trace[::2], self.trace[1::2], strict=True)
                self.trace = [max(pair, key=lambda point: point["memory_bytes"]) for pair in pairs]
                interval_s *= 2

    def _sample_workers(self) -> WorkerUsage:
        """Return the remote workers' total memory and mean CPU use, as reported by dask."""
        workers = self.get_workers() if self.get_workers else {}
        if not workers:
            return {}
        for address, worker in workers.items():
            peak = max(
                self.worker_peak_memory_bytes.get(address, 0), int(worker["metrics"]["memory"])
            )
            self.worker_peak_memory_bytes[address] = peak
        threads = sum(worker["nthreads"] for worker in workers.values())
        return {
            "workers": len(workers),
            "worker_memory_bytes": sum(int(w["metrics"]["memory"]) for w in workers.values()),
            "worker_cpu_percent": round(
                sum(w["metrics"]["cpu"] for w in workers.values()) / threads, 1
            ),
        }
