"""The surveys of every site, which are cached on disk because ingest takes most of the time."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from cover_training.augmentation import average_survey, simulate_training_surveys
from cover_training.baseline import run_baseline
from cover_training.sites import Site
from cover_training.surveys import CLOUD, HIGHEST, LAST_RETURN, Survey, simulate_survey

# The kind and cell size of each evaluated input. A cloud has its site's cell size.
EVALUATED_INPUTS = {
    "Cloud": (CLOUD, None),
    "1 m DSM": (HIGHEST, 1.0),
    "2 m DSM": (HIGHEST, 2.0),
    "2 m last-return DSM": (LAST_RETURN, 2.0),
}
_MAX_AVERAGED_CELL_M = 1.5


@dataclass(frozen=True)
class SiteData:
    """The surveys of one site. Evaluation results are (input name, value) for each plot."""

    site: Site
    clouds_directory: Path
    cache_directory: Path

    @cached_property
    def training_surveys(self) -> list[Survey]:
        """The augmented surveys."""
        surveys = self._load_cached(
            "training", lambda: list(simulate_training_surveys(self.site, self._plots))
        )
        return surveys + [
            average_survey(survey)
            for survey in surveys
            if survey.kind in (HIGHEST, LAST_RETURN) and survey.grid.cell_x <= _MAX_AVERAGED_CELL_M
        ]

    @cached_property
    def evaluation_surveys(self) -> list[tuple[str, Survey]]:
        """The surveys of the unmodified points."""
        return self._load_cached(
            "evaluation", lambda: [(name, simulate_survey(*i)) for name, i in self._list_inputs()]
        )

    def load_baseline_maps(self, python: str) -> list[tuple[str, tuple[np.ndarray, np.ndarray]]]:
        """Return the results of `run_baseline` for the evaluated inputs."""

        def compute_maps() -> list[tuple[str, tuple[np.ndarray, np.ndarray]]]:
            names, inputs = zip(*self._list_inputs(), strict=True)
            return list(zip(names, run_baseline(python, list(inputs)), strict=True))

        return self._load_cached("baseline", compute_maps)

    @cached_property
    def _plots(self) -> list[np.ndarray]:
        return self.site.read_plots(self.clouds_directory)

    def _list_inputs(self) -> list[tuple[str, tuple[np.ndarray, str, float]]]:
        return [
            (name, (plot, kind, cell_m or self.site.cell_m))
            for name, (kind, cell_m) in EVALUATED_INPUTS.items()
            if cell_m is None or cell_m >= self.site.cell_m
            for plot in self._plots
        ]

    def _load_cached[T](self, suffix: str, compute_value: Callable[[], T]) -> T:
        path = self.cache_directory / f"{self.site.name}.{suffix}.pickle"
        if not path.exists():
            path.write_bytes(pickle.dumps(compute_value()))
        return pickle.loads(path.read_bytes())
