"""Time SuperKMeans' hierarchical mode with labels. Arguments: INPUT.npy K OUTPUT.npz.

This runs on another interpreter, which needs only NumPy and SuperKMeans.
"""

import sys
import time

import numpy as np
from superkmeans import SuperKMeans


def main() -> None:
    """Save the centres, and the seconds to fit and to label by the faster of its two methods."""
    x, k = np.load(sys.argv[1]), int(sys.argv[2])
    started = time.perf_counter()
    model = SuperKMeans(k, x.shape[1], hierarchical=True)
    centres = model.train(x)
    fit_seconds, labelling_seconds = time.perf_counter() - started, []
    for assign_labels in (model.assign, model.assign_training_points):
        started = time.perf_counter()
        assign_labels(x, centres)
        labelling_seconds.append(time.perf_counter() - started)
    np.savez(sys.argv[3], centres=centres, seconds=fit_seconds + min(labelling_seconds))


if __name__ == "__main__":
    main()
