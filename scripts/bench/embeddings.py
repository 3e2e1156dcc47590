"""K-Means on a language model's token embeddings, beside faiss and SuperKMeans.

SuperKMeans runs on the interpreter that `SUPERKMEANS_PYTHON` names, by default this one, since it
has wheels for few Python versions.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench import peers
from bench.data import BenchmarkInputs
from bench.timing import (
    Measurement,
    format_relative_difference,
    format_speedup,
    print_table,
    run_in_subprocess,
    time_call,
)

# None of the search's constants was chosen on this model.
MODEL, TENSOR = "google-bert/bert-base-multilingual-cased", "bert.embeddings.word_embeddings.weight"
FAISS_KS, SUPERKMEANS_KS = (22, 25), (800, 2500)
_SHORT_FIT_REPEATS = 5
_WARM_UP_ROWS = 40_000  # enough to be sampled, so that every kernel is loaded


def _download_embeddings(inputs: BenchmarkInputs) -> Path:
    path = inputs.directory / "embeddings.npy"
    if not path.exists():
        from huggingface_hub import hf_hub_download
        from safetensors import safe_open

        with safe_open(hf_hub_download(MODEL, "model.safetensors"), "np") as tensors:
            np.save(path, tensors.get_tensor(TENSOR)[:: 10 if inputs.quick else 1])
    return path


def _fit_and_label(implementation: str, x: np.ndarray, k: int) -> np.ndarray:
    if implementation == "faiss":
        return peers.fit_with_defaults("faiss", x, k, 0)
    from urbanchunks import KMeans

    return KMeans(k, algorithm=implementation, random_state=0).fit(x).cluster_centers_


def _time_fit(implementation: str, path: Path, k: int) -> Measurement:
    x = np.load(path)
    _fit_and_label(implementation, x[:_WARM_UP_ROWS], min(k, 128))
    repeats = _SHORT_FIT_REPEATS if k in FAISS_KS else 1
    return time_call(_fit_and_label, implementation, x, k, repeats=repeats)


def _time_superkmeans(path: Path, k: int) -> Measurement | None:
    python = os.environ.get("SUPERKMEANS_PYTHON", sys.executable)
    script = Path(__file__).with_name("superkmeans_fit.py")
    output_path = path.with_name("superkmeans.npz")
    if subprocess.run([python, "-I", script, path, str(k), output_path], check=False).returncode:
        print("\nNOT TIMED, as SuperKMeans did not run: set SUPERKMEANS_PYTHON\n", flush=True)
        return None
    with np.load(output_path) as output:
        return Measurement(float(output["seconds"]), 0, output["centres"])


def _iter_rows(path: Path) -> Iterator[list[Any]]:
    x = np.load(path, "r")
    for k in (*FAISS_KS, *SUPERKMEANS_KS):
        ours = run_in_subprocess(_time_fit, "sample", path, k)
        if k in FAISS_KS:
            peer_name, peer = "faiss", run_in_subprocess(_time_fit, "faiss", path, k)
        else:
            peer_name, peer = "SuperKMeans, hierarchical", _time_superkmeans(path, k)
        fits = [measurement.value.astype(float) for measurement in (ours, peer) if measurement]
        objective, *peer_objectives = peers.compute_objectives(x, fits)
        yield [
            k,
            ours.seconds,
            f"{objective / len(x):.5g}",
            peer_name,
            peer and peer.seconds,
            format_speedup(peer and peer.seconds, ours.seconds),
            format_relative_difference(objective, peer_objectives[0] if peer else None),
        ]


def run_benchmarks(inputs: BenchmarkInputs) -> None:
    """Time `algorithm="sample"` and the peers, with exact labels, on an array in memory."""
    if not (path := run_in_subprocess(_download_embeddings, inputs)):
        return
    row_count, n_features = np.load(path, "r").shape
    print_table(
        f"{row_count:,} x {n_features} token embeddings of {MODEL}, labels included",
        "k | ours, s | mean squared distance | peer | peer, s | speed-up | objective against it",
        _iter_rows(path),
    )
