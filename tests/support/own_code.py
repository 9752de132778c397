"""Runs a user's script for real, and compares its actions with those that `source=` finds in its text."""

import sys
import types
import warnings

import numpy as np
import pytest
import torch

from tests.support.scripts import disturbed

IMPORTS = """\
import collections, copy, dataclasses, functools, itertools, math, operator, random, types, typing
import numpy as np
import torch
from torch import distributions as D, nn
from torch.nn import functional as F
"""


def run_script(text):
    """The script's globals, after its top level has run."""
    module = types.ModuleType("model")
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setitem(sys.modules, "model", module)  # Where dataclasses looks for it.
        warnings.simplefilter("ignore")
        exec(compile(text, "model.py", "exec"), vars(module))
    return vars(module)


def write_project(folder, text, network):
    """Gives the network weights that no fresh one has. Returns their file and the source's."""
    folder = folder / "a/b/c/d"  # Sources are looked for in the parents too, where other tests have theirs.
    folder.mkdir(parents=True, exist_ok=True)
    weights, source = folder / "weights.pth", folder / "model.py"
    torch.save(disturbed(network).state_dict(), weights)
    source.write_text(text)
    return weights, source


def observations(*shape, steps=6):
    return np.random.default_rng(0).normal(0, 1.5, (steps, *shape)).astype(np.float32)


def true_actions(act, episode):
    """What `act` gives at each step, as one row. It gets a copy, since it may write to its argument."""
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rows = (act(obs.copy()) for obs in episode)
        return np.array([np.ravel(x.tolist() if torch.is_tensor(x) else x).astype(float) for x in rows])


def assert_acts_alike(policy, episode, expected):
    state, actions = None, []
    for obs in episode:
        action, state = policy.predict(obs, state)
        actions.append(np.ravel(action))
    assert np.ptp(expected, axis=0).max() > 1e-3, "the action hardly depends on the observation"
    np.testing.assert_allclose(actions, expected, rtol=1e-4, atol=1e-4, err_msg="A wrong action.")
