"""Samples of the networks' inputs, and the fit of the networks to them."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from cover_training.sites import BUILDING, OPEN, TREE, UNKNOWN, Site
from cover_training.surveys import CLOUD, HIGHEST, LAST_RETURN, Survey
from urbanchunks.gis.landcover.classifier import LandcoverClassifier
from urbanchunks.gis.landcover.features import LAYERS_BY_SURVEY_TYPE
from urbanchunks.gis.landcover.network import Network
from urbanchunks.gis.landcover.network_scorer import (
    CROWN_INPUTS_BY_SURVEY_TYPE,
    GAP_NETWORK,
    INPUTS_BY_NETWORK,
    RETURN_INPUTS,
    compute_gap_inputs,
)

_MAX_SURVEY_SAMPLES, _MIN_SURVEY_SAMPLES = 700, 100
_SURVEY_SIZE_EXPONENT = 0.3  # a survey's weight is its sample count to this power
_CELL_SIZE_EXPONENT = 0.5  # of a survey's weight, since coarse cells are harder to classify
_SITE_WEIGHTS = {"montpellier": 3, "seville": 3, "breton-town": 3, "delft": 2}  # default 1
# The weights of (other, tree) cells, by network and survey kind. Most DSMs hold the highest points.
# Their crowns are smooth, and a last-return DSM's roofs are rough, so these are the harder classes.
_KIND_WEIGHTS = {
    ("surface", HIGHEST): (2.5, 3.5),
    ("surface", CLOUD): (0.3, 0.3),
    ("surface", LAST_RETURN): (0.3, 0.3),
    ("surface", f"averaged {LAST_RETURN}"): (1.6, 0.8),
    ("surface", f"averaged {HIGHEST}"): (0.2, 0.2),
    (GAP_NETWORK, LAST_RETURN): (0.3, 0.3),
    (GAP_NETWORK, f"averaged {HIGHEST}"): (0.3, 0.3),
}
# The log-odds above which a gap is filled. It keeps London's terraced streets under 8% tree.
_GAP_THRESHOLD = 0.8
_DRAW_COUNT = 100_000
# Noise on the area inputs, in standard deviations, stops a network from recognising each site.
_AREA_NOISE = 0.2
# Each member's fraction of samples without return counts. Scanners differ in how they split pulses,
# so the last member uses shape alone.
_UNCOUNTED_FRACTIONS, _MEMBER_UNITS = (0.1, 0.1, 1.0), 12
_L2_PENALTY, _BATCH_SIZE = 0.01, 500
_SCHEDULE = ((0.01, 12), (0.002, 3))  # learning rate and epochs
_SIGNIFICANT_DIGITS = 5


@dataclass(frozen=True)
class Samples:
    """Cells of one survey, for one network."""

    site: Site
    network_name: str
    inputs: np.ndarray  # (sample, input)
    is_tree: np.ndarray
    survey_kind: str
    cell_m: float

    @property
    def weights(self) -> np.ndarray:
        """The relative probability that each of these cells is drawn."""
        weight = max(len(self.is_tree), _MIN_SURVEY_SAMPLES) ** (_SURVEY_SIZE_EXPONENT - 1)
        weight *= self.cell_m**_CELL_SIZE_EXPONENT
        class_weights = _KIND_WEIGHTS.get((self.network_name, self.survey_kind), (1, 1))
        return weight * _SITE_WEIGHTS.get(self.site.name, 1) * np.take(class_weights, self.is_tree)


def collect_samples(site: Site, surveys: Iterable[Survey]) -> list[Samples]:
    """Return samples of each training survey, for each network that can read its layers."""
    rng, samples = np.random.default_rng(0), []
    for survey in surveys:
        for name, inputs, reference in _iter_labelled_inputs(survey):
            indices = rng.permutation(len(reference))[:_MAX_SURVEY_SAMPLES]
            is_tree = reference[indices] == TREE
            samples.append(
                Samples(site, name, inputs.T[indices], is_tree, survey.kind, survey.grid.cell_x)
            )
    return samples


def _iter_labelled_inputs(survey: Survey) -> Iterable[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each network's name, (input, cell) values and reference classes."""
    window = survey.grid.full_window
    classifier = LandcoverClassifier(survey.grid, survey.survey_type, {})
    features = classifier.read_features(survey.read_window, window)
    reference = np.full(features.shape, UNKNOWN)
    reference[window.to_slices(classifier.get_halo_window(window))] = survey.reference
    reference = reference.ravel()
    indices = np.flatnonzero(features.is_tall & np.isin(reference, (BUILDING, TREE)))
    # The inputs of each survey type start with those of the simpler ones.
    inputs = features.gather_inputs(CROWN_INPUTS_BY_SURVEY_TYPE[survey.survey_type], indices)
    for name, layer_names in LAYERS_BY_SURVEY_TYPE.items():
        if survey.layers.keys() >= set(layer_names):
            yield name, inputs[: len(INPUTS_BY_NETWORK[name])], reference[indices]
    if survey.kind != CLOUD:
        is_crown = reference != BUILDING
        indices, inputs = compute_gap_inputs(features, is_crown & features.is_tall, is_crown)
        is_known = np.isin(reference[indices], (OPEN, TREE))
        yield GAP_NETWORK, inputs[:, is_known], reference[indices][is_known]


def fit_networks(samples: Sequence[Samples]) -> dict[str, Network]:
    """Return each network, fitted to its part of `samples`."""
    networks = {
        name: _fit_ensemble(input_names, [part for part in samples if part.network_name == name])
        for name, input_names in INPUTS_BY_NETWORK.items()
    }
    gaps = networks[GAP_NETWORK]
    return networks | {GAP_NETWORK: replace(gaps, output_bias=gaps.output_bias - _GAP_THRESHOLD)}


def _fit_ensemble(input_names: tuple[str, ...], samples: list[Samples]) -> Network:
    """Return the mean log-odds of several small networks, as one network of raw inputs."""
    inputs = np.concatenate([part.inputs for part in samples])
    is_tree = np.concatenate([part.is_tree for part in samples])
    weights = np.concatenate([part.weights for part in samples])
    means, stds = inputs.mean(axis=0, dtype=float), inputs.std(axis=0, dtype=float)
    noise_stds = _AREA_NOISE * np.char.startswith(input_names, "area_")
    is_return_input, members = np.isin(input_names, RETURN_INPUTS), []
    for seed, uncounted_fraction in enumerate(_UNCOUNTED_FRACTIONS):
        rng = np.random.default_rng(seed)
        indices = rng.choice(len(inputs), _DRAW_COUNT, p=weights / weights.sum())
        is_dropped = np.outer(rng.random(_DRAW_COUNT) < uncounted_fraction, is_return_input)
        standardised = rng.normal((inputs[indices] * ~is_dropped - means) / stds, noise_stds)
        is_used = ~is_dropped.all(axis=0)
        members.append(_fit_member((standardised * is_used).astype("f4"), is_tree[indices], seed))
        members[-1].coefs_[0][~is_used] = 0
    hidden_weights = np.vstack([member.coefs_[0].T for member in members]) / stds
    hidden_biases = np.concatenate([member.intercepts_[0] for member in members])
    return Network(
        input_names,
        _round_values(stds),
        tuple(map(_round_values, hidden_weights)),
        _round_values(hidden_biases - hidden_weights @ means),
        _round_values(np.concatenate([m.coefs_[1][:, 0] for m in members]) / len(members)),
        *_round_values(np.mean([member.intercepts_[1] for member in members], axis=0)),
    )


def _fit_member(inputs: np.ndarray, is_tree: np.ndarray, seed: int) -> MLPClassifier:
    member = MLPClassifier(
        (_MEMBER_UNITS,), alpha=_L2_PENALTY, batch_size=_BATCH_SIZE, random_state=seed
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for learning_rate, epoch_count in _SCHEDULE:
            member.set_params(learning_rate_init=learning_rate, max_iter=epoch_count)
            member.fit(inputs, is_tree).set_params(warm_start=True)
    return member


def _round_values(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.{_SIGNIFICANT_DIGITS}g}") for value in values)
