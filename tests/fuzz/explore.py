"""Coverage-guided fuzzing with atheris (`pip install atheris`).

python -m tests.fuzz.explore TARGET -max_total_time=300 [other libFuzzer options] [corpus folder]
"""

import importlib
import pkgutil
import sys

import atheris

with atheris.instrument_imports(include=["rebuild"]):
    from rebuild import readers
    from tests.fuzz.targets import TARGETS

    # Left to their first use, they would put atheris's log into the output that the targets check.
    for module in pkgutil.walk_packages(readers.__path__, "rebuild.readers."):
        importlib.import_module(module.name)

program, name, *options = sys.argv
atheris.Setup([program, "-timeout=10", "-rss_limit_mb=1000", "-len_control=0", *options], TARGETS[name])
atheris.Fuzz()
