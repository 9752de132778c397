"""The checker of the recorded cases, with two more targets: `compiled` and `batch`.

python -m tests.conformance CHECKER FOLDER... --targets compiled,batch
"""

import os
import runpy
import sys
from functools import partial
from unittest import mock

import numpy as np

import rebuild
from rebuild.graph import feeds
from rebuild.writers.c.runner import CompiledPolicy

COPIES = 7


def replayed(recording, predict, copies):
    """The recording's actions. Each observation is given `copies` times, so that even one step is a batch."""
    actions, state = [], None
    for rows in recording.batches():
        repeated = partial(lambda x, rows: None if x is None else np.repeat(x[rows], copies, 0), rows=rows)
        obs = {name: repeated(array) for name, array in recording.obs.items()}
        starts, mask = repeated(recording.episode_start), repeated(recording.mask)
        action, state = predict(obs if recording.is_dict else obs["obs"], state, starts, mask)
        np.testing.assert_array_equal(action, np.repeat(action[::copies], copies, 0))
        actions.append(action[::copies])
    return np.concatenate(actions)


def run_compiled(bundle, recording):
    policy = rebuild.load(bundle).compile()
    with mock.patch("rebuild.graph.reference.run", side_effect=AssertionError("NumPy had to stand in")):
        alone = replayed(recording, policy.predict, 1)
        np.testing.assert_array_equal(replayed(recording, policy.predict, COPIES), alone)
    return alone


def run_batch(bundle, recording):
    policy, folder = rebuild.load(bundle), bundle.with_name("batch")
    graph = policy._bundle.graph
    policy.export(folder, "c")
    os.environ["CFLAGS"] = os.environ.get("CFLAGS", "-O2 -march=native") + " -DREBUILD_BATCH"
    built = CompiledPolicy(graph, folder / "policy.h")

    def predict(*given):
        results = built.in_one_call(feeds.prepare(graph, *given)[0])
        return results[0], results[-1] if graph.state else None

    return replayed(recording, predict, COPIES)


if __name__ == "__main__":
    checker = runpy.run_path(sys.argv.pop(1))
    checker["TARGETS"] |= {"compiled": run_compiled, "batch": run_batch}
    sys.exit(checker["main"]())
