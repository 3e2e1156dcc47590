"""Confusion matrices of each site's maps, and the tables that summarise them."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from cover_training.dataset import EVALUATED_INPUTS, SiteData
from cover_training.sites import BUILDING, CLASS_NAMES, OPEN, TREE, UNKNOWN, Site
from urbanchunks.gis.landcover.classifier import BUILDING_LABEL, TREE_LABEL, LandcoverClassifier
from urbanchunks.gis.landcover.network import Network
from urbanchunks.gis.landcover.network_scorer import build_scorers

# (reference class, mapped class) cell counts, by input name and site
type Confusions = dict[tuple[str, Site], np.ndarray]
type NamedMap = tuple[str, tuple[np.ndarray, np.ndarray]]  # an input's labels and reference


def classify_site(site_data: SiteData, networks: Mapping[str, Network]) -> Iterator[NamedMap]:
    """Yield the map of each evaluated input."""
    for name, survey in site_data.evaluation_surveys:
        scorers = build_scorers(networks)
        classifier = LandcoverClassifier(survey.grid, survey.survey_type, scorers)
        labels, _ = classifier.classify_window(survey.read_window, survey.grid.full_window)
        yield name, (labels, survey.reference)


def count_confusions(site: Site, maps: Iterable[NamedMap]) -> Confusions:
    """Count the cells that have a reference class. `ground`, `low` and no label count as open."""
    confusions: Confusions = {}
    for name, (labels, reference) in maps:
        mapped = np.select([labels == BUILDING_LABEL, labels == TREE_LABEL], [BUILDING, TREE], OPEN)
        counts = confusions.setdefault((name, site), np.zeros((len(CLASS_NAMES),) * 2))
        np.add.at(counts, (reference[reference != UNKNOWN], mapped[reference != UNKNOWN]), 1)
    return confusions


def _summarise_input(confusions: Confusions, input_name: str) -> list[str]:
    """Return the percentages of one input. Each site with buildings has the same weight."""
    fractions = {s: c / c.sum() for (name, s), c in confusions.items() if name == input_name}
    towns = np.array([matrix for site, matrix in fractions.items() if site.has_buildings])
    mean = towns.mean(axis=0)
    share_errors = abs(towns[:, TREE].sum(axis=1) - towns[:, :, TREE].sum(axis=1))
    values = [
        np.trace(mean),
        *(2 * np.diag(mean) / (mean.sum(axis=0) + mean.sum(axis=1))),
        share_errors.mean(),
        share_errors.max(),
        max(m[:, BUILDING].sum() for s, m in fractions.items() if s.is_forest),
    ]
    return [str(len(towns)), *(f"{100 * value:.1f}" for value in values)]


def _print_table(headings: list[str], rows: list[list[str]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(row), "|")
    print()


def print_tables(confusions_by_version: Mapping[str, Confusions]) -> None:
    """Print the summary of each input and the accuracy at each site, as Markdown."""
    _print_table(
        [
            *("Input", "Version", "Towns", "Accuracy"),
            *(f"F1 {name}" for name in CLASS_NAMES),
            *("Tree share error", "Worst", "Forest as building, worst"),
        ],
        [
            [input_name, version, *_summarise_input(confusions, input_name)]
            for input_name in EVALUATED_INPUTS
            for version, confusions in confusions_by_version.items()
        ],
    )

    def format_accuracies(input_name: str, site: Site) -> str:
        matrices = (c.get((input_name, site)) for c in confusions_by_version.values())
        return ", ".join(f"{100 * np.trace(m) / m.sum():.1f}" for m in matrices if m is not None)

    sites = dict.fromkeys(site for c in confusions_by_version.values() for _, site in c)
    _print_table(
        [f"Accuracy: {', '.join(confusions_by_version)}", *EVALUATED_INPUTS],
        [[s.name, *(format_accuracies(name, s) for name in EVALUATED_INPUTS)] for s in sites],
    )
