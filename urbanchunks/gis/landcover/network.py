"""A neural network with one hidden layer, and its adaptation to a few labelled samples."""

import numpy as np
from msgspec import Struct, field

from urbanchunks.engine.storage.schemas import FiniteFloat, PositiveFloat, check_length

# The prior standard deviations of an adaptation's offset, gain and standardised input weights.
_OFFSET_STD, _GAIN_STD, _INPUT_WEIGHT_STD = 1.4, 0.2, 0.35

type Vector = tuple[FiniteFloat, ...]


class Network(Struct, frozen=True):
    """ReLU units and a logistic output. This is also its stored schema."""

    input_names: tuple[str, ...] = field(name="inputs")
    input_stds: tuple[PositiveFloat, ...] = field(name="input_stds")  # in the training data
    hidden_weights: tuple[Vector, ...] = field(name="hidden_weights")  # (unit, input)
    hidden_biases: Vector = field(name="hidden_biases")
    output_weights: Vector = field(name="output_weights")
    output_bias: FiniteFloat = field(name="output_bias")

    def __post_init__(self) -> None:
        check_length("input_stds", len(self.input_stds), len(self.input_names))
        check_length("hidden_biases", len(self.hidden_biases), len(self.hidden_weights))
        check_length("output_weights", len(self.output_weights), len(self.hidden_weights))
        for index, weights in enumerate(self.hidden_weights):
            check_length(f"hidden_weights[{index}]", len(weights), len(self.input_names))

    def compute_log_odds(self, inputs: np.ndarray) -> np.ndarray:
        """Return the log-odds of each sample of the float32 (input, sample) `inputs`."""
        from urbanchunks.gis.kernels import landcover as kernels  # slow to import

        weights = np.reshape(self.hidden_weights, (-1, len(inputs)))
        units = np.column_stack([weights, self.hidden_biases, self.output_weights])
        units = np.pad(units, ((0, -len(units) % kernels.UNITS_PER_GROUP), (0, 0)))
        outputs = kernels.evaluate_network(units.astype(np.float32), np.ascontiguousarray(inputs))
        return outputs + np.float32(self.output_bias)

    def adapt_to_samples(self, inputs: np.ndarray, is_positive: np.ndarray) -> Network:
        """Return this network plus a correction that is linear in its inputs and its log-odds.

        The correction is a ridge-penalised logistic regression, so few samples change little.
        """
        log_odds, means = self.compute_log_odds(inputs), inputs.mean(axis=1, dtype=float)
        scales = np.r_[_OFFSET_STD, _GAIN_STD, _INPUT_WEIGHT_STD / np.array(self.input_stds)]
        design = np.column_stack([np.ones(len(log_odds)), log_odds, inputs.T - means]) * scales
        coefficients = _fit_logistic_regression(design, log_odds, is_positive) * scales
        offset, gain, weights = coefficients[0], 1 + coefficients[1], coefficients[2:]
        # Two more units carry the linear term, since u = relu(u) - relu(-u).
        return Network(
            self.input_names,
            self.input_stds,
            (*self.hidden_weights, tuple(weights.tolist()), tuple((-weights).tolist())),
            (*self.hidden_biases, 0.0, 0.0),
            (*(gain * np.array(self.output_weights)).tolist(), 1.0, -1.0),
            float(gain * self.output_bias + offset - weights @ means),
        )


def _fit_logistic_regression(
    design: np.ndarray, offsets: np.ndarray, is_positive: np.ndarray
) -> np.ndarray:
    """Return the most probable coefficients of `design`, under a standard normal prior."""
    from scipy.optimize import minimize
    from scipy.special import expit

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = offsets + design @ coefficients
        loss = np.sum(np.logaddexp(0, log_odds) - is_positive * log_odds)
        gradient = (expit(log_odds) - is_positive) @ design
        return loss + coefficients @ coefficients / 2, gradient + coefficients

    return np.asarray(minimize(compute_loss, np.zeros(design.shape[1]), jac=True).x)
