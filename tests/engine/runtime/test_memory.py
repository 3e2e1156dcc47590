"""The memory budget: where its default comes from, and that peak memory stays within it."""

import re
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from factories import write_file
from in_process import run_cli
from processes import (
    start_command,
)

from urbanchunks.engine.runtime import resources
from urbanchunks.engine.runtime.memory import MB, MemoryEstimate
from urbanchunks.errors import UserError


def save_groups(groups, rows, features, spread, dtype):
    """Save rows in order of group, so that a sample of a few chunks misses most groups."""
    rng = np.random.default_rng(0)
    x = np.lib.format.open_memmap("x.npy", "w+", dtype, (groups * rows, features))
    noise = rng.standard_normal((2 * rows, features), dtype)
    for group in np.split(x, groups):
        group[:] = noise[rng.integers(rows) :][:rows] + spread * rng.standard_normal(
            features, dtype
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "job", ["ingest", "kmeans", "fcm", "many clusters", "sorted rows", "long rows"]
)
def test_fit_stays_within_min_accepted_budget(job, town_store):
    if job == "many clusters":
        np.save("centres.npy", np.random.default_rng(0).random((1500, 3)))
        arguments = ["cluster", town_store, "--method", "fcm", "-m", 2, "--init", "centres.npy"]
        arguments += ["--algorithm", "exact", "--max-iter", 1]
    elif job.endswith("rows"):
        save_groups(50, *((5000, 1000) if job == "sorted rows" else (200, 10_000)), 10, "f4")
        arguments = ["cluster", "x.npy", "-k", 10]
    else:
        save_groups(3, 20_000, 1000, 0.3, "f8")
        arguments = (
            ["ingest", "x.npy"] if job == "ingest" else ["cluster", "x.npy", "--method", job]
        )
    min_budget = re.search(
        r"--memory (\d+)MB", run_cli(*arguments, "--memory", "100MB", exit_code=2).stderr
    )[1]
    peak = 0
    with start_command(
        *arguments, "--memory", f"{min_budget}MB", "--workers", 8, "--dashboard", ":0"
    ) as process:
        watched = psutil.Process(process.pid)
        while process.poll() is None:
            peak = max(peak, watched.memory_info().rss)
            time.sleep(0.003)
    assert process.returncode == 0
    assert peak < int(min_budget) * 1e6


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        (  # SLURM limits the job, and runs this process two levels below it
            "0::/slurm/job_7/step_0/task_0\n",
            {"slurm/job_7/memory.max": 10**8, "slurm/job_7/step_0/task_0/memory.max": "max"},
        ),
        ("0::/user.slice/a.scope\n", {"user.slice/a.scope/memory.high": 10**8}),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7\n0::/\n",
            {
                "memory/memory.limit_in_bytes": 2**63,
                "memory/other/memory.limit_in_bytes": 1,
                "memory/slurm/job_7/memory.limit_in_bytes": 10**8,
            },
        ),
        ("4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": 10**8}),
    ],
)
def test_default_budget_respects_ancestor_cgroups(membership, limits, monkeypatch):
    write_file("proc/self/cgroup", membership)
    for name, limit in limits.items():
        write_file(f"sys/fs/cgroup/{name}", f"{limit}\n")
    monkeypatch.setattr(
        resources, "iter_cgroup_limits", partial(resources.iter_cgroup_limits, Path())
    )
    assert resources.Resources().compute_budget_bytes() == 75_000_000


def test_budget_error_gives_minimum_in_each_option_syntax():
    with pytest.raises(UserError, match="memory='770MB'") as error:
        MemoryEstimate(285 * MB).plan_thread_count(100 * MB, 2)
    assert "--memory 770MB" in error.value.message.flag_text
