"""A plugin for `make test-newest`: a test that imports a package which is not installed is skipped."""

import contextlib
import importlib.util

import pytest


@contextlib.contextmanager
def skipping_missing_packages():
    try:
        yield
    except Exception as error:
        # pytest wraps an error from the import of a test file.
        missing = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        package = missing.name.partition(".")[0] if isinstance(missing, ModuleNotFoundError) else None
        if package is None or importlib.util.find_spec(package):
            raise
        pytest.skip(f"needs {package}", allow_module_level=True)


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
