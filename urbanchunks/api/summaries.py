"""The types of the dictionaries that public functions return. Their keys are those of `--json`."""

from typing import Literal, NotRequired, TypedDict

type JsonValue = bool | int | float | str | list[JsonValue] | dict[str, JsonValue] | None
type TrialOutcome = Literal["fastest", "converged", "not converged", "collapsed"]


class IngestSummary(TypedDict):
    """A new store, and the resources that writing it took. Only a grid has the optional keys."""

    store: str
    format_version: int
    n_samples: int
    n_features: int
    missing_share: float
    features: list[str]
    recipe: dict[str, JsonValue]
    crs: NotRequired[str | None]
    shape: NotRequired[list[int]]
    extent: NotRequired[list[float]]
    cell_m: NotRequired[list[float]]
    keys: list[str]
    arrays: list[str]
    size_bytes: int
    sources: list[str]
    notes: list[str]
    memory_budget_bytes: int
    threads: int
    dashboard: str | None
    seconds: float
    peak_memory_bytes: int
    cpu_percent: float
    worker_peak_memory_bytes: dict[str, int]


class ClassMetrics(TypedDict):
    """One class's accuracy. Only weighted points give the optional keys."""

    precision: float
    recall: float
    iou: float
    f1: float
    in_truth: int
    in_result: int
    precision_ci95: NotRequired[float]
    recall_ci95: NotRequired[float]
    mapped_m2: NotRequired[float]
    area_m2: NotRequired[float]
    area_ci95_m2: NotRequired[float]


class ZoneAssessment(TypedDict):
    """One zone's adjusted areas. Each class has `mapped_m2`, `area_m2` and `area_ci95_m2`."""

    zone: str
    points: int
    mapped_m2: float
    mapped_share: float
    classes: dict[str, dict[str, float]]


class Assessment(TypedDict):
    """A result's accuracy against reference data."""

    result: str
    truth: str
    accuracy: float
    kappa: float | None
    n_samples: int
    unit: str
    unlabelled: int
    classes: dict[str, ClassMetrics]
    matrix: list[list[int]]
    matched: list[str | None]
    cell_m2: float | None
    accuracy_ci95: NotRequired[float]
    mapped_m2: NotRequired[float]
    training_point_count: NotRequired[int]
    zones: NotRequired[list[ZoneAssessment]]
    output: NotRequired[str]
    notes: list[str]


class ExportSummary(TypedDict):
    """The summary returned by `export` and `sample`. Only points have `classes`."""

    result: str
    output: str
    kind: Literal["polygons", "zones", "points"]
    count: int
    classes: NotRequired[dict[str, int]]
    notes: list[str]


class TrialSummary(TypedDict):
    """One method at one k: an entry of `runs` in `compare.json`, and a row of `compare.csv`."""

    method: str
    k: int
    m: float | None
    n_samples: int
    n_features: int
    objective: float
    converged: bool
    collapsed: bool
    iterations: int
    passes: int
    seconds: float
    cpu_percent: float
    peak_memory_bytes: int
    quality: dict[str, float | None]
    seed_agreement: float | None
    least_seed_agreement: float | None
    outcome: TrialOutcome


class Comparison(TypedDict):
    """The contents of `compare.json`."""

    store: str
    comparison: str
    paper: bool
    repeats: int
    seeds: int
    suggested_k: int
    k_note: str
    notes: list[str]
    runs: list[TrialSummary]
