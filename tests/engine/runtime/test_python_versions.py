"""Clusters with a scheduler or a worker on another minor version of Python."""

import os
import sys

import dask.array as da
import distributed
import pytest
from processes import DaskCluster

import urbanchunks
from urbanchunks import UserError

OTHER_PYTHON = os.environ.get("URBANCHUNKS_OTHER_PYTHON")
MESSAGE = rf"runs Python 3\.\d+, but this client runs Python 3\.{sys.version_info.minor}\."

pytestmark = [
    pytest.mark.skipif(not OTHER_PYTHON, reason="URBANCHUNKS_OTHER_PYTHON is not set"),
    pytest.mark.filterwarnings("ignore:Mismatched versions"),
]


@pytest.mark.slow
def test_scheduler_on_another_python_is_rejected_and_survives(town_store, tmp_path):
    with DaskCluster() as cluster:
        cluster.start_scheduler(tmp_path, python=OTHER_PYTHON)
        with pytest.raises(UserError, match=f"The scheduler {MESSAGE}"):
            urbanchunks.cluster(town_store, scheduler=cluster.address)
        assert cluster.client.nthreads() == {}


@pytest.mark.slow
def test_worker_on_another_python_is_rejected_and_survives(town_store, tmp_path):
    with DaskCluster() as cluster:
        worker = cluster.start_scheduler(tmp_path).start_worker(python=OTHER_PYTHON)
        message = rf"The worker tcp://127\.0\.0\.1:\d+ {MESSAGE}"
        with pytest.raises(UserError, match=message):
            urbanchunks.cluster(town_store, scheduler=cluster.address)
        with distributed.Client(cluster.address), pytest.raises(UserError, match=message):
            urbanchunks.KMeans(2).fit(da.eye(8, chunks=4))
        assert worker.poll() is None
