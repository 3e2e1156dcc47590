"""Options are declared once, and serve both the commands and the functions."""

import csv
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from factories import make_blobs
from in_process import run_cli

import urbanchunks
from urbanchunks import UserError
from urbanchunks.api.arguments.ingest import IngestArguments
from urbanchunks.api.summaries import Assessment, IngestSummary
from urbanchunks.cli.parser import COMMAND_SUMMARIES, parse_command_line
from urbanchunks.engine.clustering.methods.registry import METHODS
from urbanchunks.gis.units import METRES_PER_Z_UNIT
from urbanchunks.options.base import get_choices
from urbanchunks.options.fitting import MethodName
from urbanchunks.options.units import ZUnit

POSITIONAL_PARAMETERS = {
    "assess": ["result", "truth"],
    "change": ["before", "after", "output"],
    "cluster": ["store", "output"],
    "compare": ["store", "output"],
    "cover": ["store", "output"],
    "export": ["result", "output"],
    "info": ["path"],
    "ingest": ["inputs", "output"],
    "label": ["result", "output", "names"],
    "predict": ["result", "store", "output"],
    "sample": ["result", "output"],
}


@pytest.fixture
def samples_path():
    np.save("x.npy", make_blobs([50, 50], 2)[0])
    return "x.npy"


def run_python(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


@pytest.mark.parametrize(("name", "expected"), POSITIONAL_PARAMETERS.items())
def test_signature_lists_public_parameters(name, expected):
    parameters = inspect.signature(getattr(urbanchunks, name)).parameters
    assert [p.name for p in parameters.values() if p.kind is not p.KEYWORD_ONLY] == expected
    assert parameters["dashboard"].default == "off"
    assert parameters.keys().isdisjoint({"option_syntax", "model", "starts"})


def test_mistyped_keyword_suggests_closest_name():
    with pytest.raises(TypeError, match=r"cluster\(\) .* 'max_itre'. Did you mean 'max_iter'"):
        urbanchunks.cluster("absent.zarr", max_itre=3)


def test_command_help_imports_no_heavy_library():
    script = f"""
import contextlib, sys
from urbanchunks.cli.main import main
for name in {list(COMMAND_SUMMARIES)}:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert not {{"numpy", "dask", "psutil"}} & sys.modules.keys()
"""
    help_text = run_python(script)
    assert help_text.count("usage:") == len(COMMAND_SUMMARIES)
    assert help_text.count("\n  --encoding NAME") == 2
    assert "option-syntax" not in help_text


def test_choice_types_match_registries():
    assert set(get_choices(MethodName)) == METHODS.keys()
    assert set(get_choices(ZUnit)) == METRES_PER_Z_UNIT.keys()


def test_flags_and_keywords_give_equal_arguments():
    command_line = (
        "ingest a -o s b --nodata -3.4e38 --gaps -1,x --layer n=a.tif --layer rgb --step 2 "
        "--layer-nodata n=0 --layer-type n=classes --importance n=2 --header 3 --encoding latin1"
    )
    assert parse_command_line(command_line.split()).arguments == IngestArguments(
        ["a", "b"],
        "s",
        nodata=-3.4e38,
        gaps=["-1", "x"],
        layer={"n": "a.tif", "rgb": None},
        step=2,
        layer_nodata={"n": 0},
        layer_type={"n": "classes"},
        importance={"n": 2},
        header=3,
        encoding="iso8859-1",
        dashboard="auto",
    )


@pytest.mark.parametrize(
    ("name", "assignments", "expected"),
    [
        ("layer_nodata", ["a=none", "b=-1"], {"a": "none", "b": -1}),
        ("layer_type", ["a=classes"], {"a": "classes"}),
        ("importance", "a=b=2", {"a=b": 2}),
    ],
)
def test_mapping_option_accepts_assignments(name, assignments, expected):
    assert getattr(IngestArguments(**{name: assignments}), name) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("nodata", ""),
        ("layer_nodata", ["a="]),
        ("layer_type", ["classes"]),
        ("importance", ["a=high"]),
        ("encoding", "utf-9"),
        ("encoding", "hex"),
        ("scale", "log"),
    ],
)
def test_invalid_value_names_option(samples_path, name, value):
    with pytest.raises(UserError, match=f"`{name}` must") as raised:
        urbanchunks.ingest(samples_path, **{name: value})
    assert repr(value) in str(raised.value)


def test_error_uses_syntax_of_interface(samples_path):
    with pytest.raises(UserError, match="`m` needs method='fcm' or method='minibatch-fcm'"):
        urbanchunks.cluster(samples_path, m=2)
    stderr = run_cli("cluster", samples_path, "-m", 2, exit_code=2).stderr
    assert "-m needs --method fcm or --method minibatch-fcm" in stderr


def test_note_uses_syntax_of_interface(samples_path):
    result = urbanchunks.cluster(samples_path, "a", algorithm="exact", max_iter=1, tol=0)
    assert any("`max_iter`" in note for note in result.notes)
    stderr = run_cli("cluster", samples_path, "--algorithm=exact", "--max-iter=1", "--tol=0").stderr
    assert "--max-iter" in stderr


def test_options_repr_is_equal_across_processes():
    script = """
from urbanchunks.api.arguments.ingest import IngestArguments
names = set("abcdef")
print(IngestArguments(dtm=iter("ab"), keep=names, layer={"n": names}))
"""
    assert run_python(script, PYTHONHASHSEED="1") == run_python(script, PYTHONHASHSEED="2")


def test_summaries_have_declared_keys(samples_path):
    store = urbanchunks.ingest(samples_path)
    assert store.summary.keys() == IngestSummary.__required_keys__
    result = urbanchunks.cluster(store, k=2)
    assert urbanchunks.assess(result, result).keys() == Assessment.__required_keys__


@pytest.mark.slow
def test_comparison_files_keep_released_keys(samples_path):
    urbanchunks.compare(samples_path, k=2, methods="kmeans")
    comparison = json.loads(Path("comparison/compare.json").read_text())
    expected_keys = "store comparison paper repeats seeds suggested_k k_note notes runs".split()
    assert [key for key in comparison if key in expected_keys] == expected_keys
    expected_run_keys = (
        "method k m n_samples n_features objective converged collapsed iterations passes seconds "
        "cpu_percent peak_memory_bytes quality seed_agreement least_seed_agreement outcome"
    ).split()
    (trial,) = comparison["runs"]
    assert list(trial) == expected_run_keys
    expected_run_keys.remove("quality")
    with Path("comparison/compare.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.reader(file)) == [*expected_run_keys, *trial["quality"]]
