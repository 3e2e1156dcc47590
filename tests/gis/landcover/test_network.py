"""The network's forward pass and its adaptation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from urbanchunks.gis.landcover.network import Network


@pytest.fixture
def network():
    rng = np.random.default_rng(0)
    weights, biases, outputs = (rng.normal(size=shape).tolist() for shape in ((5, 3), 5, 5))
    return Network(tuple("abc"), (1.0, 2.0, 0.5), weights, biases, outputs, 0.3)


@pytest.mark.parametrize("sample_count", [0, 1, 1300])
def test_log_odds_match_matrix_products(network, sample_count):
    inputs = np.random.default_rng(1).normal(size=(3, sample_count)).astype("f4")
    hidden = np.maximum(inputs.T @ np.transpose(network.hidden_weights) + network.hidden_biases, 0)
    expected = hidden @ network.output_weights + network.output_bias
    assert_allclose(network.compute_log_odds(inputs), expected, atol=1e-4)


def test_adaptation_recovers_linear_change_of_log_odds(network):
    rng = np.random.default_rng(2)
    inputs = rng.normal(1, 1, (3, 20_000)).astype("f4")
    expected = expit(0.8 * network.compute_log_odds(inputs) + [0.5, 0, -1] @ inputs + 1)
    adapted = network.adapt_to_samples(inputs, rng.random(len(expected)) < expected)
    assert abs(expit(network.compute_log_odds(inputs)) - expected).mean() > 0.05
    assert abs(expit(adapted.compute_log_odds(inputs)) - expected).mean() < 0.01
