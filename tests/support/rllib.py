"""Checkpoints that Ray wrote, with the actions that it gave, and ways to edit them without Ray."""

import base64
import io
import pickle
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import rebuild
from rebuild.containers import pickles
from rebuild.containers.arrays import as_array
from rebuild.containers.records import Global, Record

FIXTURES = Path(__file__).parents[1] / "readers" / "rllib" / "fixtures"
MODULE = "learner_group/learner/rl_module/default_policy/"
INBOUND = "env_runner/env_to_module_connector/"
OUTBOUND = "env_runner/module_to_env_connector/"
CONSTRUCTOR = "class_and_ctor_args.pkl"
POLICY = "policies/default_policy/policy_state.pkl"


class Case:
    """One recorded case, unpacked into `folder`."""

    def __init__(self, name, folder):
        with zipfile.ZipFile(FIXTURES / f"{name}.zip") as packed:
            packed.extractall(folder)
        self.path = folder / "checkpoint"
        # Ray recorded its inference, which the new stack's SAC must be asked for.
        self._options = {"act_as": "inference"} if name == "sac" else {}
        with np.load(folder / "expected.npz") as recorded:
            self.action, self.starts = recorded["action"], recorded.get("episode_start")
            entries = {key[4:]: recorded[key] for key in recorded if key.startswith("obs.")}
            self.obs = entries or recorded["obs"]

    def extract(self, **options):
        return rebuild.extract(self.path, **self._options | options)

    def actions(self, policy, obs=None):
        obs = self.obs if obs is None else obs
        if self.starts is None:
            return policy.predict(obs)[0]
        actions, state = [], None
        for row, start in zip(obs, self.starts, strict=True):
            action, state = policy.predict(row, state, start)
            actions.append(action)
        return np.array(actions)

    def check(self, policy=None, obs=None, action=None):
        """The policy gives the recorded actions."""
        got = self.actions(policy or self.extract(), obs)
        expected = self.action if action is None else action
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5)

    @contextmanager
    def editing(self, name):
        """The inert contents of one of the checkpoint's pickles, which are then written back."""
        saved = pickles.loads((self.path / name).read_bytes(), name)
        yield saved
        with (self.path / name).open("wb") as file:
            _Pickler(file, 5).dump(saved)

    @contextmanager
    def keywords(self, folder):
        with self.editing(folder + CONSTRUCTOR) as saved:
            yield saved["ctor_args_and_kwargs"][1]

    @contextmanager
    def weights(self):
        """The policy's weights as arrays, whichever stack it is of."""
        is_old = (self.path / POLICY).exists()
        with self.editing(POLICY if is_old else f"{MODULE}module_state.pkl") as saved:
            weights = saved["weights"] if is_old else saved
            weights.update({name: as_array(tensor, name) for name, tensor in weights.items()})
            yield weights


def rename(weights, old, new):
    for name in [name for name in weights if name.startswith(old)]:
        weights[new + name.removeprefix(old)] = weights.pop(name)


def as_text(array):
    """An array in RLlib's text encoding."""
    stream = io.BytesIO()
    np.save(stream, array)
    return base64.b64encode(zlib.compress(stream.getvalue())).decode()


def connector(module, name, **settings):
    return Global(f"ray.rllib.connectors.{module}", name), (), settings


def container(kind, parts):
    return Record(Global(f"gymnasium.spaces.{kind.lower()}", kind), state={"spaces": parts})


def box(*shape):
    bounds = {"low": np.full(shape, -9, "f4"), "high": np.full(shape, 9, "f4")}
    return Record(
        Global("gymnasium.spaces.box", "Box"), state={"_shape": shape, "dtype": np.dtype("f4"), **bounds}
    )


def old_box(shape, low=-np.inf, high=np.inf, dtype="float32"):
    bounds = {"low": as_text(np.full(shape, low, dtype)), "high": as_text(np.full(shape, high, dtype))}
    return {"space": "box", **bounds, "shape": shape, "dtype": np.dtype(dtype).str}


class _Pickler(pickle._Pickler):
    """Writes names and records as the calls that they were read from."""

    def save(self, value, save_persistent_id=True):
        if isinstance(value, Global):
            self.write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
        elif isinstance(value, Record) and id(value) not in self.memo:
            self.save(value.callee)
            self.save(value.args)
            self.write(pickle.REDUCE)
            self.memoize(value)
            if value.state is not None:
                self.save(value.state)
                self.write(pickle.BUILD)
        else:
            super().save(dict(value) if isinstance(value, dict) and type(value) is not dict else value)
