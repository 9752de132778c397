"""A plugin for `make test-newest`: a test is skipped if a package that it imports is missing or broken."""

import contextlib
import importlib.util
import sysconfig
import traceback

import pytest


def is_the_packages_fault(error):
    """It is not installed, or it cannot import what it needs itself. A name that we import is our fault."""
    if traceback.extract_tb(error.__traceback__)[-1].filename.startswith(sysconfig.get_path("purelib")):
        return True
    return isinstance(error, ModuleNotFoundError) and not importlib.util.find_spec(
        error.name.partition(".")[0]
    )


@contextlib.contextmanager
def skipping_missing_packages():
    try:
        yield
    except (ImportError, pytest.Collector.CollectError) as error:
        cause = error if isinstance(error, ImportError) else error.__cause__
        if not (isinstance(cause, ImportError) and is_the_packages_fault(cause)):
            raise
        pytest.skip(str(cause), allow_module_level=True)


class Module(pytest.Module):
    def collect(self):
        with skipping_missing_packages():
            return list(super().collect())


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_missing_packages():
        return (yield)
