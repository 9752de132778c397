"""Coverage-guided fuzzing with atheris (`pip install atheris`).

python -m tests.fuzz.explore TARGET -max_total_time=300 [other libFuzzer options] [corpus folder]
"""

import sys

import atheris

# The readers are imported on first use, so the instrumentation stays on for the whole run.
with atheris.instrument_imports(include=["rebuild"]):
    from tests.fuzz.targets import TARGETS

    program, name, *options = sys.argv
    atheris.Setup([program, "-timeout=10", "-rss_limit_mb=1000", "-len_control=0", *options], TARGETS[name])
    atheris.Fuzz()
