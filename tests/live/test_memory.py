"""A traced recurrent layer must carry its state, unless it runs over a window of frames."""

import flax.linen as flax
import jax
import numpy as np
import pytest
import torch
from jax import numpy as jnp
from torch import nn

import rebuild
from tests.support.exports import assert_close, disturb

pytestmark = pytest.mark.slow
OBS = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell"])
def test_a_torch_layer_that_starts_afresh(kind):
    layer = disturb(getattr(nn, kind)(3, 4))

    def act(obs):
        return layer(obs) if kind == "GRUCell" else layer(obs)[0]

    words = f"{kind.removesuffix('Cell')} has lost its memory.*\n.*`state=`.*--accept memory"
    with pytest.raises(rebuild.OptionError, match=words):
        rebuild.extract(act, example=OBS[:1])


def test_accepting_gives_what_the_code_does():
    cell = disturb(nn.GRUCell(3, 4))
    policy = rebuild.extract(cell, example=OBS[:1], accept="memory")
    assert_close(policy.predict(OBS.numpy())[0], cell(OBS).detach())
    assert len(policy.notes) == 1


@pytest.mark.parametrize(
    ("kind", "settings"), [(nn.LSTM, {"bidirectional": True}), (nn.GRU, {"num_layers": 2}), (nn.RNN, {})]
)
def test_a_window_of_frames(kind, settings):
    layer = disturb(kind(3, 4, batch_first=True, **settings))
    assert rebuild.extract(lambda obs: layer(obs)[0][:, -1], example=OBS[None]).notes == ()


def test_gates_that_are_no_memory():
    gate, new, critic = (disturb(it) for it in (nn.Linear(3, 3), nn.Linear(3, 3), nn.GRUCell(3, 1)))

    def highway(obs):
        share, _ = gate(obs).sigmoid(), critic(obs)
        return 2 * (share * obs + (1 - share) * new(obs).tanh())

    assert rebuild.extract(highway, example=OBS[:1]).notes == ()


@pytest.mark.parametrize("returned", [lambda old, new: old, lambda old, new: new[::-1]])
def test_a_state_that_is_not_handed_on(returned):
    cell = disturb(nn.LSTMCell(3, 4))

    def act(obs, state):
        new = cell(obs, state)
        return new[0], returned(state, new)

    with pytest.raises(rebuild.OptionError, match="does not come back"):
        rebuild.extract(act, example=OBS[:1], state=(torch.zeros(1, 4), torch.zeros(1, 4)))


@pytest.mark.parametrize("kind", [flax.GRUCell, flax.OptimizedLSTMCell])
def test_a_flax_cell(kind):
    cell, obs, rng = kind(4), jnp.asarray(OBS.numpy()), np.random.default_rng(0)
    zeros = cell.initialize_carry(jax.random.key(0), (1, 3))
    shapes = jax.eval_shape(cell.init, jax.random.key(0), zeros, obs[:1])
    params = jax.tree.map(lambda it: rng.standard_normal(it.shape, np.float32), shapes)
    with pytest.raises(rebuild.OptionError, match="has lost its memory"):
        rebuild.extract(lambda obs: cell.apply(params, zeros, obs)[1], example=obs[:1])

    def act(obs, state):
        return cell.apply(params, state, obs)[::-1]

    policy, ours, theirs = rebuild.extract(act, example=obs[:1], state=zeros), None, zeros
    for row in obs[:, None]:
        (action, ours), (wanted, theirs) = policy.predict(np.asarray(row), ours), act(row, theirs)
        assert_close(action, wanted)
