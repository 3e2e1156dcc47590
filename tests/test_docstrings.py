"""Public docstrings describe every parameter, and every doctest in the package passes."""

import doctest
import importlib
import inspect
from pathlib import Path

import pytest

import urbanchunks
from urbanchunks.results.models.base import Model

PACKAGE_DIRECTORY = Path(urbanchunks.__file__).parent
PUBLIC_OBJECTS = {
    name: getattr(urbanchunks, name) for name in urbanchunks.__all__ if name != "UserError"
} | {"Model.predict": Model.predict}
DOCTEST_MODULE_NAMES = [
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    if ">>>" in path.read_text("utf-8")
]


def assert_doctest_passes(test):
    results = doctest.DocTestRunner().run(test)
    assert results.attempted > 0, test.name
    assert results.failed == 0, test.name


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_docstring_describes_parameters_and_has_passing_example(name):
    docstring = inspect.getdoc(PUBLIC_OBJECTS[name])
    if name not in ("Result", "Ingested"):  # users never call these constructors
        description = docstring.partition("Examples\n---")[0]
        parameters = inspect.signature(PUBLIC_OBJECTS[name]).parameters.keys() - {"self"}
        assert [parameter for parameter in parameters if parameter not in description] == []
    assert_doctest_passes(doctest.DocTestParser().get_doctest(docstring, {}, name, None, None))


@pytest.mark.parametrize("module_name", DOCTEST_MODULE_NAMES)
def test_internal_doctests_pass(module_name):
    module = importlib.import_module(module_name)
    # The public examples run above, without their module's globals.
    public_docstrings = {inspect.getdoc(value) for value in PUBLIC_OBJECTS.values()}
    for test in doctest.DocTestFinder().find(module):
        if test.examples and inspect.cleandoc(test.docstring) not in public_docstrings:
            assert_doctest_passes(test)
