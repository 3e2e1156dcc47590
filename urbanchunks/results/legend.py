"""Builds each cluster's colour and description. A description never asserts a class."""

import colorsys
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from urbanchunks.engine.clustering.metrics import ClusterMetrics
from urbanchunks.engine.data import reduction
from urbanchunks.engine.storage.chunk_order import order_chunk_ids
from urbanchunks.engine.storage.chunked_array import ChunkedArray
from urbanchunks.engine.storage.features import Features
from urbanchunks.engine.storage.label_map import Legend, LegendEntry
from urbanchunks.engine.storage.source import SampleSource
from urbanchunks.formatting import format_number
from urbanchunks.gis.features.base import CentreProfile, ClusterDescription
from urbanchunks.gis.features.registry import get_feature_family
from urbanchunks.results.labelling_output import LabellingOutput
from urbanchunks.results.run import ClusterJson

# Clusters are numbered from low to high, so the first, usually open ground, is the palest.
_PALETTE = (
    "#ece7d5 #e2c06a #9bc56d #c8553d #1f6b47 #6a4c93 #62a8c9 #f2a6b3 #2b3f73 #8c5a35 "
    "#f08a24 #8fd3c1 #b5338a #7f7f7f #c3b1e1 #5e1b2b #d6e685 #1b9aaa #4a4a1e #ffd2a0 "
    "#3d7eff #a39171 #00c07f #e5484d #222222"
).split()
_TABLE_PALETTE_OFFSET = 5  # the earlier colours suggest land cover, and are too pale for dots
_GOLDEN_RATIO_CONJUGATE = 0.618034  # hues this far apart never repeat
_LIGHTNESS_RANGE = 0.2  # how far the shades of one colour extend toward white and black
_MAX_HEIGHT_CHUNKS = 32  # sampled across the map; enough for a mean height to the nearest metre
# A feature more standard deviations than this from the mean is named in the description.
_MIN_NOTABLE_Z_SCORE = 0.3


@dataclass(frozen=True)
class ClusterSummary:
    """One row of a result's tables: a legend entry and its statistics."""

    number: int
    entry: LegendEntry
    size: int
    share: float
    area_m2: float | None
    means: np.ndarray  # of each feature; empty where they are unknown
    spreads: np.ndarray

    @property
    def label(self) -> str:
        """The text in a map's legend."""
        return format_label(self.number, self.entry)

    def to_json(self) -> ClusterJson:
        """Return the entry of `clusters` in `run.json`, which omits per-feature statistics."""
        return {
            "cluster": self.number,
            "description": self.entry.description,
            "colour": self.entry.colour,
            "name": self.entry.name,
            "size": self.size,
            "share": self.share,
            "area_m2": self.area_m2,
        }


def format_label(label: int, entry: LegendEntry) -> str:
    """Return the text of `label` in a map's legend."""
    return entry.name or f"{label}: {entry.description}"


def summarise_clusters(labelling_output: LabellingOutput) -> list[ClusterSummary]:
    """Return a row for each label."""
    grid = labelling_output.label_map.grid
    quality = labelling_output.profiles
    total = int(labelling_output.cluster_sizes.sum())
    unknown = np.empty((len(labelling_output.cluster_sizes), 0))
    means, spreads = (quality.means, quality.standard_deviations) if quality else (unknown, unknown)
    return [
        ClusterSummary(
            j,
            entry,
            size,
            size / total,
            size * grid.cell_m2 if grid else None,
            means[j],
            spreads[j],
        )
        for j, (entry, size) in enumerate(
            zip(
                labelling_output.label_map.legend,
                labelling_output.cluster_sizes.tolist(),
                strict=True,
            )
        )
    ]


def get_default_colour(cluster_index: int) -> str:
    """Return the default colour of `cluster_index`, as #rrggbb."""
    if cluster_index < len(_PALETTE):
        return _PALETTE[cluster_index]
    rgb = colorsys.hls_to_rgb(
        cluster_index * _GOLDEN_RATIO_CONJUGATE % 1, 0.3 + cluster_index * 0.13 % 0.45, 0.65
    )
    return _format_hex_colour(rgb)


def build_legend(
    features: Features, centres: np.ndarray, labelling_output: LabellingOutput, source: SampleSource
) -> Legend:
    """Describe each cluster by the means of its samples, or by its centre where it has none.

    FCM's centres are closer to the overall mean than the samples that they label.
    """
    family, quality = get_feature_family(features.recipe.features), labelling_output.quality
    means = np.where(np.isnan(quality.means), centres, quality.means) if quality else centres
    scores = compute_z_scores(means, quality)
    original_profiles = labelling_output.original_profiles
    profiles = original_profiles.means if original_profiles else means
    layer_indices = np.flatnonzero(
        np.isin(features.names, list(features.recipe.layer_feature_names))
    ).tolist()
    descriptions = []
    for mean, score, height_m in zip(
        means, scores, _compute_mean_heights_m(labelling_output, source), strict=True
    ):
        family_description = family.describe_cluster(
            CentreProfile(dict(zip(features.names, mean, strict=True)), height_m)
        )
        notable = _describe_notable_features(
            score, features.names, layer_indices if family_description else range(len(score))
        )
        text = (
            ", ".join(filter(None, [family_description and family_description.text, notable]))
            or "near average"
        )
        descriptions.append(
            ClusterDescription(text, family_description.colour if family_description else None)
        )
    texts = _disambiguate_descriptions(
        [description.text for description in descriptions], features, means, profiles
    )
    palette_offset = 0 if source.grid else _TABLE_PALETTE_OFFSET
    colours = _shade_duplicate_colours(
        [d.colour or get_default_colour(palette_offset + j) for j, d in enumerate(descriptions)]
    )
    return tuple(map(LegendEntry, texts, colours, strict=False))


def _compute_mean_heights_m(
    labelling_output: LabellingOutput, source: SampleSource
) -> list[float | None]:
    """Return each cluster's mean height above ground, where the store has both."""
    labels, k = labelling_output.label_map.labels, len(labelling_output.cluster_sizes)
    if not (source.grid and source.store and "ground" in source.store.arrays):
        return [None] * k
    layers = source.store.arrays["elevation"], source.store.arrays["ground"]
    sampled_ids = source.chunk_ids[:: len(source.chunk_ids) // _MAX_HEIGHT_CHUNKS + 1]
    counts, sums = reduction.reduce_chunks(
        "measure-heights",
        order_chunk_ids(labels, map(labels.get_chunk_index, sampled_ids)),
        partial(_sum_chunk_heights, labels, *layers, k),
        operator.add,
        chunk_bytes=2 * layers[0].chunk_bytes,
    )
    return [total / count if count else None for count, total in zip(counts, sums, strict=True)]


def _sum_chunk_heights(
    labels: ChunkedArray, elevation: ChunkedArray, ground: ChunkedArray, k: int, chunk_id: int
) -> np.ndarray:
    window = labels.get_chunk_window(labels.get_chunk_index(chunk_id))
    chunk_labels = labels.read_window(window).ravel()
    heights = elevation.read_window(window) - ground.read_window(window)
    weights = None, np.maximum(heights.ravel(), 0)
    return np.array([np.bincount(chunk_labels, weight, minlength=k)[:k] for weight in weights])


def compute_z_scores(centres: np.ndarray, quality: ClusterMetrics | None) -> np.ndarray:
    """Return each centre's standard score among all samples, or 0 where its rows have no values."""
    if quality is None:
        return np.zeros_like(centres)
    weights = quality.sizes[:, None] * np.isfinite(quality.means)
    weights = weights / np.maximum(weights.sum(axis=0), np.finfo(float).tiny)
    overall_mean = np.nansum(weights * quality.means, axis=0)
    squares = quality.standard_deviations**2 + (quality.means - overall_mean) ** 2
    variance = np.nansum(weights * squares, axis=0)
    scores = (centres - overall_mean) / np.sqrt(np.where(variance > 0, variance, np.inf))
    is_unobserved = (quality.sizes[:, None] > 0) & (weights == 0)
    return np.where(is_unobserved, 0, np.nan_to_num(scores))


def _describe_notable_features(
    z_scores: np.ndarray, names: list[str], feature_indices: Sequence[int]
) -> str:
    top = (
        feature_indices[j]
        for j in np.argsort(-np.abs(z_scores[feature_indices]), kind="stable")[:2]
    )
    notable = (j for j in top if abs(z_scores[j]) > _MIN_NOTABLE_Z_SCORE)
    return ", ".join(f"{'high' if z_scores[j] > 0 else 'low'} {names[j]}" for j in notable)


def _disambiguate_descriptions(
    descriptions: list[str], features: Features, means: np.ndarray, profiles: np.ndarray
) -> list[str]:
    """Append to duplicate `descriptions` their `profiles` where their `means` differ most."""
    unique_descriptions = list(descriptions)
    for duplicate in (text for text, count in Counter(descriptions).items() if count > 1):
        duplicate_indices = [j for j, text in enumerate(descriptions) if text == duplicate]
        feature_index = int((np.ptp(means[duplicate_indices], axis=0) * features.scale).argmax())
        for j in duplicate_indices:
            value = format_number(float(f"{profiles[j, feature_index]:.3g}"))
            unique_descriptions[j] += f" ({features.names[feature_index]} {value})"
    return unique_descriptions


def _shade_duplicate_colours(colours: list[str]) -> list[str]:
    """Give clusters that share a colour distinct shades of it, from light to dark."""
    shaded = list(colours)
    for duplicate in (colour for colour, count in Counter(colours).items() if count > 1):
        duplicate_indices = [j for j, colour in enumerate(colours) if colour == duplicate]
        hue, lightness, saturation = colorsys.rgb_to_hls(
            *(c / 255 for c in bytes.fromhex(duplicate[1:]))
        )
        shades = np.linspace(
            lightness + (1 - lightness) * _LIGHTNESS_RANGE,
            lightness * (1 - _LIGHTNESS_RANGE),
            len(duplicate_indices),
        )
        for j, shade in zip(duplicate_indices, shades, strict=True):
            shaded[j] = _format_hex_colour(colorsys.hls_to_rgb(hue, shade, saturation))
    return shaded


def _format_hex_colour(rgb: tuple[float, float, float]) -> str:
    return "#" + bytes(round(255 * part) for part in rgb).hex()
