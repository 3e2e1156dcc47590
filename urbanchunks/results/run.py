"""The contents of `run.json`.

These classes are its schema. Their fields are the public attributes of `Result`, which are
documented to equal the stored keys, so none can be renamed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NotRequired, TypedDict

from urbanchunks.engine.storage.documents import DamagedDocumentError, JsonObject, decode_document
from urbanchunks.engine.storage.schemas import LabelMapSchema

_KEYS_OMITTED_FROM_SUMMARY = ("trace", "history", "arrays", "grid")
_KEYS_ADDED_IN_VERSION_3 = {"report_title", "bytes_read", "corrections", "zone_source", "shift_m"}


class ClusterJson(TypedDict):
    """An entry of `clusters`."""

    cluster: int
    description: str
    colour: str
    name: NotRequired[str | None]  # absent in version 1
    size: int
    share: float
    area_m2: float | None


class ZoneSourceJson(TypedDict):
    """The polygons of `zones.csv`."""

    file: str
    layer: str | None


class TracePointJson(TypedDict):
    """An entry of `trace`: one sample of the resource monitor."""

    seconds: float
    stage: str
    memory_bytes: float
    cpu_percent: float
    workers: NotRequired[int]
    worker_memory_bytes: NotRequired[float]
    worker_cpu_percent: NotRequired[float]


@dataclass(frozen=True, kw_only=True, repr=False)
class Provenance:
    """The origin of a result's labels. A field that does not apply is None."""

    method: str
    report_title: str | None = None
    store: str | None = None
    store_stamp: str | None = None  # the store's fingerprint
    made_from: str | None = None  # the model or result that it started from
    sources: list[str] = field(default_factory=list)  # the store's source files
    ingest_notes: list[str] = field(default_factory=list)
    corrections: list[str] = field(default_factory=list)  # a sentence for each, oldest first
    zone_source: ZoneSourceJson | None = None
    n_features: int | None = None
    original_bytes: int | None = None
    m: float | None = None
    objective: float | None = None
    quality: dict[str, float | None] = field(default_factory=dict)
    accuracy: JsonObject | None = None  # against reference data, as `assess` returns it
    algorithm: str | None = None
    seed: int | None = None
    converged: bool | None = None
    collapsed: bool | None = None
    iterations: int | None = None
    passes: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    k_scores: dict[str, float] | None = None
    shift_m: list[float] | None = None  # that `change` removed: east, north and up


@dataclass(frozen=True, kw_only=True, repr=False)
class Run(Provenance):
    """The statistics of a finished run. docs/reference/ describes each field."""

    urbanchunks: str
    k: int
    n_samples: int
    missing_share: float
    summary_bytes: int
    clusters: list[ClusterJson]
    notes: list[str]
    arrays: dict[str, JsonObject]
    grid: JsonObject | None
    crs: str | None = None
    shape: list[int] | None = None
    extent: list[float] | None = None
    cell_m: list[float] | None = None
    seconds: float
    cpu_percent: float
    peak_memory_bytes: int
    memory_budget_bytes: int
    threads: int
    dashboard: str | None
    worker_peak_memory_bytes: dict[str, int]
    bytes_read: int | None = None
    trace: Sequence[Mapping[str, Any]]

    def to_json(self) -> JsonObject:
        """Return the fields by name."""
        return {run_field.name: getattr(self, run_field.name) for run_field in fields(Run)}

    def to_summary_json(self) -> JsonObject:
        """Return the fields, except `trace`, `history`, `arrays` and `grid`."""
        return {
            name: value
            for name, value in self.to_json().items()
            if name not in _KEYS_OMITTED_FROM_SUMMARY
        }


@dataclass(frozen=True, kw_only=True, repr=False)
class StoredRun(Run):
    """A run as read from `run.json`."""

    format: Literal["urbanchunks result"]
    format_version: int
    entries: list[str]
    trace: list[TracePointJson]


def get_default_title(method: str) -> str:
    """Return the display name of a result that has no model."""
    return "Change" if method == "change" else "Labels"


def validate_run(document: JsonObject, location: str) -> dict[str, Any]:
    """Validate the `run.json` at `location`, and return the arguments of `StoredRun`.

    The values are those of `document`: converting them would drop the keys that no schema lists.
    """
    run = decode_document(document, StoredRun, location)
    decode_document(document, LabelMapSchema, location)
    keys = {run_field.name for run_field in fields(StoredRun)}
    # Version 1 omitted the keys that did not apply.
    if run.format_version > 1 and (missing := keys - document.keys() - _KEYS_ADDED_IN_VERSION_3):
        reason = f"Object missing required field `{min(missing)}`"
        raise DamagedDocumentError.from_reason(location, reason)
    return {key: value for key, value in document.items() if key in keys}
