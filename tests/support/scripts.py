"""TorchScript files from a few lines of source, and torch itself as the oracle."""

import copy
import io
import textwrap
import warnings
import zipfile
from typing import Dict, List, Optional, Tuple  # noqa: F401, UP035

import numpy as np
import torch
from torch import Tensor, nn  # noqa: F401
from torch.nn import functional as F  # noqa: F401

import rebuild
from tests.support import jit


def scripted(body, signature="x", **attributes):
    """A module with this `forward`, whose lines `;` may separate. The last line is returned."""
    *lines, last = textwrap.dedent(body.replace("; ", "\n")).strip().splitlines()
    lines.append(last if last.startswith("return") else f"return {last}")
    module = type("Policy", (nn.Module,), {})()
    for name, value in copy.deepcopy(attributes).items():
        setattr(module, name, value)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        script = jit.script(module)
        script.define(f"def forward(self, {signature}):\n" + "".join(f"    {it}\n" for it in lines))
    return script


def disturbed(module):
    """With weights and statistics that no fresh module has."""
    generator = torch.Generator().manual_seed(0)
    for name, x in module.state_dict().items():
        if x.is_floating_point():
            x.copy_(torch.randn(x.shape, generator=generator) * 0.4 + name.endswith(("var", "std")) * 2)
    return module


def saved(module, path):
    """A plain module is scripted first."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        jit.script(module).save(str(path))
    return path


def rewritten(path, change):
    """`change(name, data)` gives each member's new bytes, or None to leave it out."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(result := io.BytesIO(), "w") as new:
        for name in old.namelist():
            data = change(name.partition("/")[2], old.read(name))
            if data is not None and not name.endswith("debug_pkl"):
                new.writestr(name, data)
    path.write_bytes(result.getvalue())
    return path


def with_code(path, body, version=None, more="", **attributes):
    """A file whose `forward` is spelled so, with CLASS for its class. A `version` dates it before torch 2."""

    def change(name, data):
        if name.endswith(".py") and b"class Policy(" in data:
            head = data.decode().partition("-> Tensor:\n")[0]
            lines = textwrap.indent(textwrap.dedent(body.replace("; ", "\n")).strip(), "    ")
            cls = head.partition("self: ")[2].partition(",")[0]
            return f"{head}-> Tensor:\n{lines.replace('CLASS', cls)}\n{more}"
        if version and name.endswith(("version", "byteorder")):
            return f"{version}\n" if name.endswith("version") else None
        return data

    return rewritten(saved(scripted("x", **attributes), path), change)


def torch_actions(path, episode, pick=lambda result: result):
    with warnings.catch_warnings(), torch.no_grad(), torch.jit.optimized_execution(False):
        warnings.simplefilter("ignore")
        module = jit.load(path).eval()
        return np.stack([pick(module(torch.tensor(obs))).numpy().copy() for obs in episode])


def episode_of(shape, steps=5):
    return np.random.default_rng(3).standard_normal((steps, 1, *shape), np.float32) * 2


def assert_acts_alike(policy, episode, expected):
    state, actions = None, []
    for obs in episode:
        action, state = policy.predict(obs, state)
        actions.append(action)
    shape = expected.shape[2:] if expected.shape[1:2] == (1,) else expected.shape[1:]
    assert actions[0].shape == (1, *shape)
    assert actions[0].dtype == ("float32" if expected.dtype.kind == "f" else "int64")
    np.testing.assert_allclose(np.reshape(actions, expected.shape), expected, rtol=1e-5, atol=1e-5)


def check(path, shape, pick=lambda result: result, **options):
    """The policy in the file, which must act as torch does over an episode."""
    policy, episode = rebuild.extract(path, obs_shape=shape, **options), episode_of(shape)
    assert_acts_alike(policy, episode, torch_actions(path, episode, pick))
    return policy


def kinds(policy):
    return [node.kind() for node in policy._bundle.graph.nodes]
