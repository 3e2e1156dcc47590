import os
from pathlib import Path

import numpy as np
import pytest
from factories import write_tif
from hypothesis import HealthCheck, settings

import urbanchunks
from urbanchunks.gis.synthetic_town import generate_town

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# No test may look for cloud credentials, or use real ones.
os.environ |= {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _seed_numpy():
    """An estimator with no `random_state` draws its seed from here."""
    np.random.seed(0)


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("URBANCHUNKS_REAL_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("URBANCHUNKS_REAL_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def town():
    """The synthetic surface, its ground and its cover: 700 x 700 cells of 1 m, so four chunks."""
    return generate_town(700)


@pytest.fixture(scope="session")
def town_tif(town, tmp_path_factory):
    return write_tif(tmp_path_factory.mktemp("town") / "town.tif", town[0])


@pytest.fixture(scope="session")
def town_store(town_tif):
    return urbanchunks.ingest(town_tif, town_tif.with_name("town.zarr")).location
