"""Fit the default networks of `cover`, and print their accuracy on held-out groups of sites.

URBANCHUNKS_REAL_DATA must name a directory whose `clouds` has the sites in `sites.py`.
"""

import argparse
import os
import tempfile
from pathlib import Path

import msgspec
from threadpoolctl import threadpool_limits

from cover_training.dataset import SiteData
from cover_training.evaluation import Confusions, classify_site, count_confusions, print_tables
from cover_training.fitting import Samples, collect_samples, fit_networks
from cover_training.sites import CREDIT, SITES
from cover_training.synthetic_surfaces import (
    SYNTHETIC_SITE,
    generate_opaque_clouds,
    generate_synthetic_surveys,
)
from urbanchunks.gis.landcover.network_scorer import DEFAULT_NETWORKS_PATH, NetworksFile


def cross_validate(dataset: list[SiteData], samples: list[Samples]) -> Confusions:
    """Classify each group of related sites with networks that were fitted to the others."""
    confusions: Confusions = {}
    for group in dict.fromkeys(site.group for site in SITES):
        networks = fit_networks([part for part in samples if part.site.group != group])
        for data in dataset:
            if data.site.group == group:
                confusions |= count_confusions(data.site, classify_site(data, networks))
    return confusions


def train_and_evaluate(dataset: list[SiteData], output: Path, baseline_python: str | None) -> None:
    """Write the networks that are fitted to all sites, then print the held-out tables."""
    samples = collect_samples(SYNTHETIC_SITE, generate_synthetic_surveys())
    for data in dataset:
        samples += collect_samples(data.site, data.training_surveys)
    opaque_samples = collect_samples(SYNTHETIC_SITE, generate_opaque_clouds())
    samples += [part for part in opaque_samples if part.network_name == "depths"]
    document = msgspec.json.encode(NetworksFile(CREDIT, fit_networks(samples)))
    output.write_bytes(document.replace(b"],", b"],\n") + b"\n")
    confusions = {"held out": cross_validate(dataset, samples)}
    if baseline_python:
        confusions["baseline"] = {}
        for data in dataset:
            maps = data.load_baseline_maps(baseline_python)
            confusions["baseline"] |= count_confusions(data.site, maps)
    print_tables(confusions)


def main() -> None:
    """Parse the command line, and run."""
    parser = argparse.ArgumentParser("scripts/train_cover", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=DEFAULT_NETWORKS_PATH)
    parser.add_argument(
        "--baseline", metavar="PYTHON", help="an interpreter with a release, to score that too"
    )
    parser.add_argument(
        "--cache", type=Path, help="a directory that keeps the ingested surveys between runs"
    )
    arguments = parser.parse_args()
    if not (data_directory := os.environ.get("URBANCHUNKS_REAL_DATA")):
        parser.error("URBANCHUNKS_REAL_DATA is not set")
    with tempfile.TemporaryDirectory() as temporary_directory, threadpool_limits(1):
        cache_directory = arguments.cache or Path(temporary_directory)
        cache_directory.mkdir(parents=True, exist_ok=True)
        dataset = [SiteData(s, Path(data_directory, "clouds"), cache_directory) for s in SITES]
        train_and_evaluate(dataset, arguments.output, arguments.baseline)


if __name__ == "__main__":
    main()
