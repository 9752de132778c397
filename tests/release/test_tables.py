"""The tables load modules by name, so no import shows that a module is missing or has the wrong interface."""

import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest

from rebuild.libraries import FILE_REFERENCE_OPTIONS, LIBRARIES
from rebuild.live.routes import FileExtractor, Loader, ObjectExtractor
from rebuild.packages import missing_package
from rebuild.readers import Reader
from rebuild.targets import TARGETS, Writer
from rebuild.verify.foreign_exports import KINDS, Runtime
from rebuild.verify.library import OracleModule

OWNS_NO_OBJECT = ("brax", "torchscript")
"""The live packages that take only files. Their live policies are traced like any function or module."""

IN_NO_TABLE = {
    "live.own_code",  # --source chooses it.
    "readers.common",
    "readers.described",  # --architecture chooses it.
    "readers.own_code",
    "writers.names",
}


def rows():
    """Each module that a table names, with its Protocol and the keywords that its members must take."""
    for library in LIBRARIES:
        yield f"readers.{library.package}", Reader, {}
        if library.is_live:
            live = f"live.{library.package}"
            yield f"{live}.load", Loader, {}
            yield (
                f"{live}.extract",
                FileExtractor if library.package in OWNS_NO_OBJECT else ObjectExtractor,
                {},
            )
            # `verify` runs such a file as a foreign export.
            if library.package not in KINDS:
                yield f"{live}.oracle", OracleModule, {}
    for target in TARGETS.values():
        yield target.module, Writer, {"write": target.settings}
    for module in sorted(set(KINDS.values())):
        yield f"verify.foreign_exports.{module}", Runtime, {}


ROWS = {name: row for name, *row in rows()}


@pytest.mark.parametrize("name", ROWS)
def test_a_module_in_a_table_follows_its_protocol(name):
    protocol, keywords = ROWS[name]
    seen_by_mypy = Path(__file__).with_name("protocol_types.py").read_text()
    assert re.search(rf"rebuild\.{name}[,)\]]", seen_by_mypy), "Add the module to protocol_types.py."
    try:
        module = import_module(f"rebuild.{name}")
    except ImportError as error:
        if package := missing_package(error):
            pytest.skip(f"{package} is not installed")
        raise
    members = [member for member in dir(protocol) if not member.startswith("_")]
    assert members
    for member in members:
        _, *parameters = inspect.signature(getattr(protocol, member)).parameters.values()
        arguments = [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_ONLY]
        inspect.signature(getattr(module, member)).bind(*arguments, **keywords.get(member, {}))


def test_no_package_is_missing_from_its_table():
    def contents(folder):
        found = pkgutil.iter_modules(import_module(f"rebuild.{folder}").__path__, f"{folder}.")
        # The plain modules of `live` serve all of its packages.
        return {module.name for module in found if module.ispkg or folder != "live"}

    present = set().union(*map(contents, ("readers", "live", "writers", "targets", "verify.foreign_exports")))
    unlisted = {name for name in present if not any(f"{row}.".startswith(f"{name}.") for row in ROWS)}
    assert unlisted <= IN_NO_TABLE
    assert KINDS.keys() == FILE_REFERENCE_OPTIONS.keys()
