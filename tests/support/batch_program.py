"""A C program that checks NAME_act_batch against NAME_act, for the builds that Python cannot load."""

from string import Template

import numpy as np

from rebuild.checking.samples import sample_inputs
from rebuild.writers.c import literals
from rebuild.writers.c.interface import Interface
from tests.support.c_builds import PROGRAMS

SAMPLES = 3


def batch_program(graph, path):
    """Writes the program. One row of its first float input, if it has one, holds NaN."""
    interface = Interface(graph, "policy")
    feeds = sample_inputs(graph, SAMPLES, np.random.default_rng(0))
    arrays = [(a.c_type, a.private_name, a.port.type.size) for a in interface.batch_arguments]
    samples = {
        f"some_{name}": feed.astype(np.int32) if feed.dtype == np.int64 else feed
        for (_, name, _), feed in zip(arrays, feeds, strict=False)
    }
    floats = [a.private_name for a in interface.inputs if a.c_type == "float"]
    path.write_text(
        Template((PROGRAMS / "batch.c").read_text()).substitute(
            count=SAMPLES,
            samples=literals.definitions(samples),
            inputs=" ".join(f"X({type}, {name}, {size})" for type, name, size in arrays[: len(feeds)]),
            outputs=" ".join(f"X({type}, {name}, {size})" for type, name, size in arrays[len(feeds) :]),
            spoil=f"{floats[0]}[BAD_ROW * SIZE_{floats[0]}] = NAN;" if floats else "",
            has_bad_row=int(bool(floats)),
            in_batch=", ".join(interface.batch_array_names()),
            alone=", ".join(f"one_{a.private_name}" for a in interface.arguments),
        )
    )
    return path
