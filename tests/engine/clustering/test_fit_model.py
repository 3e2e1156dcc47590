"""The shared fit set-up, its diagnostics, and the JSON form of fitted parameters."""

import logging

import numpy as np
import pytest
from factories import make_blobs
from numpy.testing import assert_array_equal

from urbanchunks import KMeans, UserError
from urbanchunks.engine.clustering.fit import fit_model
from urbanchunks.engine.clustering.methods.registry import METHODS
from urbanchunks.engine.clustering.options import FitOptions
from urbanchunks.engine.clustering.selection import KRange
from urbanchunks.engine.clustering.weighted_sample import WeightedSample

CENTRES_JSON = {"m": 2.0, "centres": [[0.0, 1.0], [2.0, 3.0]]}
MIXTURE_JSON = CENTRES_JSON | {
    "m": None,
    "weights": [0.25, 0.75],
    "covariances": [[1.0, 2.0], [3.0, 4.0]],
    "ridge": [1e-6, 1e-6],
}


def make_samples(x):
    return WeightedSample(x, np.ones(len(x))).as_single_chunk


def test_fit_model_selects_k_before_calling_initialiser():
    x = np.random.default_rng(0).normal(size=(300, 2)) + np.repeat([0, 30, 60], 100)[:, None]
    summary = fit_model(
        METHODS["kmeans"],
        make_samples(x),
        FitOptions(k=8),
        k_range=KRange.parse("2:8"),
        initialiser=lambda _, options: x[::-100][: options.k],
    )
    assert_array_equal(summary.fit_result.centres[:, 0].round(-1), [60, 30, 0])
    assert max(summary.k_scores, key=summary.k_scores.get) == 3
    assert [diagnostic.log_level for diagnostic in summary.diagnostics] == [logging.INFO]


def test_fit_model_reports_non_convergence_in_both_syntaxes():
    x = np.random.default_rng(0).normal(size=(300, 2))
    options = FitOptions(k=5, algorithm="exact", max_iter=2, tol=0)
    summary = fit_model(METHODS["kmeans"], make_samples(x), options)
    (diagnostic,) = summary.diagnostics
    assert summary.pass_count == 2
    assert diagnostic.kind == "not_converged"
    assert "`max_iter`" in diagnostic.message.keyword_text
    assert "--max-iter" in diagnostic.message.flag_text


@pytest.mark.parametrize(("factor", "flag"), [(1e30, "--nodata"), (1e-30, "--scale")])
def test_range_error_names_ingest_flags_only_for_commands(factor, flag):
    x = (make_blobs([20, 20], 2)[0] * factor).astype(np.float32)
    with pytest.raises(UserError, match="float32") as raised:
        KMeans(2).fit(x)
    assert "ingest" not in str(raised.value)
    assert flag in raised.value.message.flag_text


@pytest.mark.parametrize(("method", "document"), [("fcm", CENTRES_JSON), ("gmm", MIXTURE_JSON)])
def test_parameters_round_trip_with_stable_json_keys(method, document):
    written = METHODS[method].parameters_class.from_json(document).to_json()
    assert list(written.items()) == list(document.items())


@pytest.mark.parametrize("value", ["1", [], [[]], {}, [[None]], [["1"]], [[10**400]], np.inf, -1])
@pytest.mark.parametrize(
    ("method", "key"),
    [("fcm", "m"), ("fcm", "centres")]
    + [("gmm", key) for key in ("centres", "weights", "covariances", "ridge")],
)
def test_parameters_from_json_rejects_malformed_value(method, key, value):
    document = MIXTURE_JSON if method == "gmm" else CENTRES_JSON
    with pytest.raises((TypeError, ValueError)):
        METHODS[method].parameters_class.from_json(document | {key: value})
