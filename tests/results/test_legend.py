"""The descriptions of clusters."""

import numpy as np
import pandas as pd

import urbanchunks


def test_fcm_descriptions_agree_with_the_labelled_rows():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(900, 12)) + 2.5 * np.eye(3, 12)[np.arange(900) % 3]
    frame = pd.DataFrame(values).add_prefix("column")
    result = urbanchunks.cluster(frame, k=3, method="fcm", m=2)
    z_scores = ((frame - frame.mean()) / frame.std()).groupby(result.labels.values).mean()
    assert np.abs((result.model.centres - values.mean(axis=0)) / values.std(axis=0)).max() < 0.3
    for cluster, (_, scores) in zip(result.clusters, z_scores.iterrows(), strict=True):
        name = scores.abs().idxmax()
        assert cluster["description"].startswith(f"{'high' if scores[name] > 0 else 'low'} {name}")
