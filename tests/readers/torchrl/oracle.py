"""Saves a real TorchRL policy, and compares what rebuild reads with what the policy does."""

import enum

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl import envs
from torchrl.envs.utils import ExplorationType, set_exploration_type, step_mdp

import rebuild

ROWS = 24


def disturb(module, seed=0):
    """Move every weight and statistic off its initial value, which would hide a skipped step."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.25 * torch.randn(parameter.shape, generator=generator))
        for name, buffer in module.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                buffer.copy_(0.5 + torch.rand(buffer.shape, generator=generator))
    return module


def random(*shape, seed=1):
    return torch.randn(ROWS, *shape, generator=torch.Generator().manual_seed(seed))


def wrap(net, reads="observation", writes="action"):
    keys = [keys if isinstance(keys, list) else [keys] for keys in (reads, writes)]
    return TensorDictModule(net, *keys)


Interpolation = enum.Enum(
    "Interpolation", {name: name for name in ("nearest", "nearest-exact", "bilinear", "bicubic", "lanczos")}
)


def resize(rows, columns, mode="bilinear"):
    """A Resize as it is saved. Its constructor and its call need torchvision, which the tests do without."""
    transform = envs.Resize.__new__(envs.Resize)
    envs.Transform.__init__(transform, ["pixels"], ["pixels"])
    transform.w, transform.h, transform.interpolation = rows, columns, Interpolation(mode)
    return transform


def extract(policy, folder, **options):
    torch.save(policy, folder / "policy.pt")
    return rebuild.extract(folder / "policy.pt", **options)


def act(policy, entries):
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return policy.eval()(TensorDict(entries, [ROWS]).clone())


def assert_same(got, expected):
    expected = expected.numpy()
    assert got.shape == expected.shape
    assert len(np.unique(expected)) > 1, "the policy does not depend on its input"
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * max(1, np.abs(expected).max()))
    else:
        assert got.dtype == np.int64
        np.testing.assert_array_equal(got, expected)


def check(policy, folder, obs, key="observation", action="action", one_hot=False, **options):
    """For a policy with one observation."""
    rebuilt = extract(disturb(policy), folder, **options)
    expected = act(policy, {key: obs})[action]
    assert_same(rebuilt.predict(obs.numpy())[0], expected.long().argmax(-1) if one_hot else expected)
    return rebuilt


def check_episodes(policy, folder, width):
    rebuilt, state, carried = extract(disturb(policy), folder), None, {}
    for step in range(6):
        obs, starts = random(width, seed=step), (random(seed=10 + step) > 0.8) | (step == 0)
        result = act(policy, {**carried, "observation": obs, "is_init": starts[:, None]})
        action, state = rebuilt.predict(obs.numpy(), state, starts.numpy())
        assert_same(action, result["action"])
        carried = dict(step_mdp(result, keep_other=False))
