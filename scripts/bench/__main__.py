"""Time urbanchunks beside its peers, and print Markdown tables."""

import argparse
import importlib
import os
import platform
from importlib import metadata
from pathlib import Path

# These force an older BLAS kernel, which would slow the peers and bias the comparison.
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(name, None)

BRIEF_PARTS = ("job", "lloyd", "fuzzy", "sizes", "fits")
PARTS = (
    *BRIEF_PARTS,
    "commands",
    "cold_start",
    "iterations",
    "embeddings",
    "variety",
    "ingests",
    "reshaping",
    "interfaces",
    "techniques",
    "study",
    "ground",
    "exports",
    "large",
)
QUICK_PARTS = ("lloyd", "fits", "ingests")
PACKAGES = (
    "numpy",
    "numba",
    "dask",
    "scikit-learn",
    "scikit-learn-intelex",
    "faiss-cpu",
    "dask-ml",
)


def main() -> None:
    """Run the requested benchmark parts."""
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (all but large)"
    )
    parser.add_argument("--quick", action="store_true", help="small inputs: a few minutes")
    parser.add_argument(
        "--brief", action="store_true", help="the main tables, with less of the slowest peers"
    )
    parser.add_argument(
        "--work", type=Path, default="benchmark-work", help="directory for the inputs"
    )
    parser.add_argument("--stores", default="", help="any of wide,tall,sorted,elevation")
    parser.add_argument("-k", default="5,25", help="for the fits on those stores (5,25)")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown PART: {unknown.pop()}")

    from bench.data import BenchmarkInputs

    ks = tuple(int(k) for k in options.k.split(",") if k)
    stores, parts = "wide,tall,sorted,elevation", PARTS[:-1]
    if options.brief:
        stores, parts = "sorted,wide", BRIEF_PARTS
    elif options.quick:
        stores, parts = "wide,tall", QUICK_PARTS
    names = (options.stores or stores).split(",")
    inputs = BenchmarkInputs(
        options.work.resolve(), names, ks, quick=options.quick, brief=options.brief
    )
    versions = {dist.name: dist.version for dist in metadata.distributions()}
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}.")
    print(", ".join(f"{name} {versions.get(name, 'NOT INSTALLED')}" for name in PACKAGES))
    print(
        "Real London tiles."
        if inputs.is_real_data
        else "A synthetic town: URBANCHUNKS_REAL_DATA is not set."
    )
    for part in options.parts or parts:
        importlib.import_module(f"bench.{part}").run_benchmarks(inputs)


if __name__ == "__main__":
    main()
