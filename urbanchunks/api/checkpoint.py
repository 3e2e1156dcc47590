"""Progress reporting, history and checkpoints for a fit's iteration records."""

import time

from urbanchunks.engine.clustering.methods.base import ClusteringMethod
from urbanchunks.engine.clustering.stages import IterationRecord
from urbanchunks.engine.runtime.executor import Executor
from urbanchunks.engine.storage import filesystem
from urbanchunks.notes import log_note, logger

_CHECKPOINT_INTERVAL_S = 1.0  # the most work that an interruption loses, beyond one iteration


class CheckpointWriter:
    """Collects one fit's records, and periodically saves one at `checkpoint_prefix`, if set."""

    def __init__(
        self, executor: Executor, method: ClusteringMethod, checkpoint_prefix: str | None
    ) -> None:
        self.executor, self.method, self.checkpoint_prefix = executor, method, checkpoint_prefix
        self.history: list[dict[str, float]] = []
        self.last_save_time_s, self.save_count = time.monotonic(), 0

    def load_last_record(self) -> IterationRecord | None:
        """Return the last record that an interrupted run saved."""
        # Two files alternate, so one is complete whenever the run is killed.
        saved = [
            filesystem.read_json(f"{self.checkpoint_prefix}-{turn}")
            for turn in (0, 1)
            if self.checkpoint_prefix
        ]
        latest = max(filter(None, saved), key=lambda state: state["saves"], default=None)
        if latest is None:
            return None
        *self.history, last = latest["history"]
        self.save_count = latest["saves"] + 1
        log_note(f"Resumed from iteration {last['iteration']}.")
        return IterationRecord(
            **last, parameters=self.method.parameters_class.from_json(latest["parameters"])
        )

    def add_record(self, record: IterationRecord) -> None:
        """Append a record. A restart, such as at a lower m, discards the earlier records."""
        self.history[record.iteration - 1 :] = [
            {"iteration": record.iteration, "objective": record.objective}
        ]
        detail = f"iteration {record.iteration}, objective {record.objective:.7g}"
        self.executor.progress.detail = detail
        logger.debug(detail)
        due = time.monotonic() - self.last_save_time_s > _CHECKPOINT_INTERVAL_S
        if self.checkpoint_prefix and due and record.parameters:
            state = {
                "saves": self.save_count,
                "history": self.history,
                "parameters": record.parameters.to_json(),
            }
            filesystem.write_json(f"{self.checkpoint_prefix}-{self.save_count % 2}", state)
            self.last_save_time_s, self.save_count = time.monotonic(), self.save_count + 1
