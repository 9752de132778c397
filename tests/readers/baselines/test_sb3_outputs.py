"""--outputs against the distributions, Q-networks and critics of the real library."""

import numpy as np
import pytest
import sb3_contrib as contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces

import rebuild
from tests.support.baselines import (
    BOUNDS,
    IMAGE,
    VECTOR,
    assert_same,
    make_env,
    make_model,
    observations,
    save,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def both(tmp_path):
    """Builds a model, and gives its policy, an observation for that, and our outputs for the same."""

    def build(cls, name, outputs, space=VECTOR, actions=BOUNDS, **settings):
        model = make_model(cls, name, make_env(space, actions), **settings)
        model.policy.set_training_mode(False)
        obs = observations(space)
        results = rebuild.extract(save(model, tmp_path)[0], outputs=outputs).run(obs)
        return model.policy, torch.as_tensor(obs), results

    with torch.no_grad():
        yield build


@pytest.mark.parametrize(
    "name, space, settings",
    [
        ("MlpPolicy", VECTOR, {"policy_kwargs": {"net_arch": {"pi": [8], "vf": [5, 6]}}}),
        ("CnnPolicy", IMAGE, {}),
        ("CnnPolicy", IMAGE, {"policy_kwargs": {"share_features_extractor": False}}),
        ("MlpPolicy", VECTOR, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        ("MlpPolicy", VECTOR, {"use_sde": True, "policy_kwargs": {"use_expln": True, "full_std": False}}),
    ],
)
def test_a_gaussian_actor_critic(both, name, space, settings):
    policy, obs, ours = both(sb3.PPO, name, "value,action,log_std,mean", space, **settings)
    normal = policy.get_distribution(obs).distribution
    assert list(ours) == ["action", "value", "log_std", "mean"]
    assert_same(ours["mean"], normal.mean)
    assert_same(ours["log_std"], normal.stddev.log())
    assert_same(ours["value"], policy.predict_values(obs))


@pytest.mark.parametrize("cls", [sb3.A2C, contrib.MaskablePPO])
@pytest.mark.parametrize("actions", [spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)])
def test_logits(both, cls, actions):
    policy, obs, ours = both(cls, "MlpPolicy", ["scores", "value"], actions=actions)
    logits = []
    policy.action_net.register_forward_hook(lambda module, given, result: logits.append(result))
    assert_same(ours["value"], policy(obs)[1])
    assert_same(ours["scores"], logits[0])


def test_scores_are_not_masked(tmp_path):
    model = make_model(contrib.MaskablePPO, "MlpPolicy", make_env(VECTOR, spaces.Discrete(4)))
    policy, obs = rebuild.extract(save(model, tmp_path)[0], outputs="scores"), observations(VECTOR)[0]
    masked = policy.run(obs, action_masks=[False, False, True, False])
    assert masked["action"] == 2
    assert_same(masked["scores"], policy.run(obs)["scores"])


@pytest.mark.parametrize("cls", [sb3.SAC, contrib.TQC, contrib.CrossQ])
@pytest.mark.parametrize("use_sde", [False, True])
def test_a_squashed_gaussian(both, cls, use_sde):
    policy, obs, ours = both(
        cls, "MlpPolicy", "mean,log_std", use_sde=use_sde, policy_kwargs={"net_arch": [8]}
    )
    policy.actor(obs, deterministic=True)
    assert_same(ours["mean"], policy.actor.action_dist.distribution.mean)
    assert_same(ours["log_std"], policy.actor.action_dist.distribution.stddev.log())


@pytest.mark.parametrize(
    "cls, q_values",
    [
        (sb3.DQN, lambda policy, obs: policy.q_net(obs)),
        (contrib.QRDQN, lambda policy, obs: policy.quantile_net(obs).mean(1)),
        (contrib.ARS, lambda policy, obs: policy.action_net(obs)),
    ],
)
def test_q_values(both, cls, q_values):
    policy, obs, ours = both(cls, "MlpPolicy", "scores", actions=spaces.Discrete(4))
    assert_same(ours["scores"], q_values(policy, obs))


@pytest.mark.parametrize(
    "critic", [{}, {"enable_critic_lstm": False}, {"enable_critic_lstm": False, "shared_lstm": True}]
)
def test_a_recurrent_critic_over_several_steps(critic, tmp_path):
    model = make_model(
        contrib.RecurrentPPO, "MlpLstmPolicy", make_env(), policy_kwargs=critic | {"lstm_hidden_size": 6}
    )
    policy = rebuild.extract(save(model, tmp_path)[0], outputs="value")
    theirs, state = model._last_lstm_states, None
    for obs in observations(VECTOR, 4)[:, None]:
        with torch.no_grad():
            _, value, _, theirs = model.policy(torch.as_tensor(obs), theirs, torch.zeros(1))
        ours = policy.run(obs, state)
        assert list(ours) == ["action", "value", "next_state"]
        assert_same(ours["value"], value)
        state = ours["next_state"]
    assert np.abs(state).max() > 0.01


@pytest.mark.parametrize(
    "cls, wanted, has", [(sb3.SAC, "value", "action, mean, log_std."), (sb3.TD3, "mean", "action.")]
)
def test_an_output_that_the_algorithm_lacks(both, cls, wanted, has):
    with pytest.raises(rebuild.OptionError, match=f"no output '{wanted}'.\n--outputs can list: {has}$"):
        both(cls, "MlpPolicy", wanted)
