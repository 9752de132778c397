"""`obs_key` keeps one entry of a function's Dict example."""

import numpy as np
import pytest
import torch
from jax import numpy as jnp
from tensordict import TensorDict

import rebuild
from tests.support.exports import assert_close, disturb

pytestmark = pytest.mark.slow

OBS = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))
EXAMPLE = {"secret": torch.ones(1, 3), "state": OBS[:1], "eyes": {"left": torch.ones(1, 2, 4, 3).byte()}}


@pytest.mark.parametrize("example", [EXAMPLE, TensorDict(EXAMPLE, [1])], ids=["dict", "TensorDict"])
def test_the_entry_is_the_plain_observation(example):
    actor, critic = disturb(torch.nn.Linear(3, 2)), torch.nn.Linear(3, 1)
    policy = rebuild.extract(
        lambda obs: (actor(obs["state"]), critic(obs["secret"]))[0], example=example, obs_key="state"
    )
    assert [(port["name"], port["role"]) for port in policy.describe()["inputs"]] == [("obs", "observation")]
    assert policy.notes == ()
    assert_close(policy.predict(OBS.numpy())[0], actor(OBS).detach())


def test_a_nested_image():
    policy = rebuild.extract(
        lambda obs: obs["eyes"]["left"].float().mean((2, 3)),
        example=EXAMPLE,
        obs_key="eyes.left",
        channels_last=True,
    )
    images = np.random.default_rng(0).integers(0, 256, (5, 4, 3, 2), np.uint8)
    assert_close(policy.predict(images)[0], images.mean((1, 2)))


@pytest.mark.parametrize("convert", [torch.as_tensor, jnp.asarray], ids=["torch", "JAX"])
@pytest.mark.parametrize(
    ("function", "has_state"),
    [
        (lambda obs: obs["secret"], False),
        (lambda obs: obs["state"] + (obs["secret"] > 1e9), False),
        (lambda obs, state: (obs["state"] + state, obs["secret"] * 1.0), True),
    ],
    ids=["only", "rarely", "through the state"],
)
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_policy_that_reads_another_entry(dtype, function, has_state, convert):
    example = {"state": convert(OBS[:1].numpy()), "secret": convert(np.ones((1, 3), dtype))}
    state = convert(np.zeros((1, 3), np.float32)) if has_state else None
    with pytest.raises(rebuild.OptionError, match="the policy reads 'secret'"):
        rebuild.extract(function, example=example, state=state, obs_key="state")


@pytest.mark.parametrize(
    ("example", "key", "words"),
    [
        (EXAMPLE, "State", r"no entry 'State'.\nobs_key can be: 'secret', 'state', 'eyes.left'"),
        (EXAMPLE, "eyes", "no entry 'eyes'"),
        (EXAMPLE, "", "no entry ''"),
        (OBS[:1], "state", "is no dict"),
    ],
)
def test_a_key_that_names_no_entry(example, key, words):
    with pytest.raises(rebuild.OptionError, match=words):
        rebuild.extract(lambda obs: obs, example=example, obs_key=key)
