from pathlib import Path

import pytest

import urbanchunks


@pytest.fixture(scope="session")
def town_cover(town_store):
    return urbanchunks.cover(town_store, Path(town_store).with_name("town-cover")).location
