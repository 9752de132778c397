"""A normaliser that a descriptor leaves out is refused, and no other tensors raise the alarm."""

import json
import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import rebuild
from rebuild.policy import Policy
from tests.support.paths import PENDULUM

LAYER = {"pi.weight": torch.ones(2, 4)}
LINEAR = {"op": "linear", "layer": "pi"}
ALARM = "look like a normaliser"


def under(prefix, leaves):
    return [prefix + leaf for leaf in leaves.split()]


def refusal(described, *arguments):
    with pytest.raises(rebuild.OptionError, match="--no-normalize") as refused:
        described(*arguments)
    return refused.value.problem


def with_tensors(names):
    return LAYER | {name: torch.rand(4) + 1 for name in names}


RUNNING = "running_mean running_var count"
# In each, the first is a centre and the second a spread.
NORMALISERS = {
    "rsl_rl 2": under("obs_norm_state_dict.", "_mean _std _var count"),
    "rsl_rl 3": under("model_state_dict.actor_obs_normalizer.", "_mean _std _var count"),
    "rl_games": under("model._orig_mod.running_mean_std.", RUNNING),
    "skrl": under("state_preprocessor.", "running_mean running_variance current_count"),
    "Sample Factory": under("model.obs_normalizer.running_mean_std.running_mean_std.obs.", RUNNING),
    "Brax": under("0.", "mean std summed_variance count"),
    "Brax with a Dict": under("0.", "mean.state std.state summed_variance.state count.lo"),
    "NNX": under("norm.", "mean.value var.value"),
    "actor-critic": under("actor_critic.ob_rms.", "_sum _ssq _count"),
    "camel case": under("agent.", "obsMean obsStd"),
    "slashes": under("params/", "state_mean state_std"),
    "ZFilter": under("running_state.rs.", "_M _S _n"),
    "reciprocal": under("", "x_mean x_inv_std"),
    "one word": under("", "obsmean obsstd"),
    "range of a state": under("", "state_min state_max"),
    "range": under("", "obs_min obs_max"),
    "batch norm": under("actor.bn.", "running_mean running_var num_batches_tracked"),
}
HARMLESS = [
    *under("critic_obs_norm_state_dict.", "_mean _std"),
    *under("privileged_obs_norm_state_dict.", "_mean _std"),
    *under("model_state_dict.teacher_obs_normalizer.", "_mean _std"),
    *under("rnd_state_dict.state_normalizer.", "_mean _std"),
    *under("model.value_mean_std.", RUNNING),
    *under("reward_mean_std.", RUNNING),
    *under("amp_input_mean_std.", RUNNING),
    *under("assymetric_vf_nets.model.running_mean_std.", RUNNING),
    *under("value_preprocessor.", "running_mean running_variance"),
    *under("model.returns_normalizer.", RUNNING),
    *under("ret_rms.", "mean var"),
    *under("buffer_agents._storage._storage.agents.", "loc scale"),
    *under("actor_critic.critic1.bn.", RUNNING),
    *under("q2.bn.", RUNNING),
    *under("v_net.bn.", RUNNING),
    *under("cost_normalizer.", "mean std"),
    *under("", "score_mean score_std ou_noise.mu ou_noise.sigma popart.mu popart.sigma"),
    *under("haiku/", "mean.w mean.b std.w std.b layer_norm_1.scale layer_norm_1.offset"),
    *under("target_actor.bn.", RUNNING),
    *under("0.", "mean.privileged_state std.privileged_state"),
    *under("optimizer.state.0.", "exp_avg exp_avg_sq max_exp_avg_sq"),
    *under(
        "actor.", "fc_mean.weight fc_std.weight noisy.weight_mu noisy.weight_sigma log_std_min log_std_max"
    ),
    *under("", "model_state_dict.std policy_state.std a2c_network.sigma action_scale params.RMSNorm_0.scale"),
]


@pytest.mark.parametrize("library", NORMALISERS)
def test_a_normaliser_is_named_until_it_is_applied(described, library):
    centre, spread, *_ = NORMALISERS[library]
    weights = with_tensors(HARMLESS + NORMALISERS[library])
    first = refusal(described, weights, [LINEAR])
    assert [word for word in (ALARM, centre, spread) if word not in first] == []
    assert [name for name in HARMLESS if name in first] == []
    half = refusal(described, weights, [{"op": "sub", "inputs": ["_", centre]}, LINEAR])
    assert (ALARM in half, spread in half, centre in half) == (True, True, False)
    whole = described(weights, [{"op": "standardize", "inputs": ["_", centre, spread]}, LINEAR])
    assert not any(ALARM in note for note in whole.notes)


def test_leaving_it_out_can_be_said_to_be_meant(described):
    weights, meant = with_tensors(NORMALISERS["rsl_rl 2"]), {"no_normalize": True}
    for policy in (described(weights, [LINEAR], options=meant), described(weights, [LINEAR], **meant)):
        assert policy.predict(np.ones(4))[0].tolist() == [4, 4] and ALARM in policy.notes[0]
    with pytest.raises(rebuild.OptionError, match="--no-normalize does not apply"):
        described(with_tensors(HARMLESS), [LINEAR], options=meant)
    assert described(LAYER, [LINEAR], **meant).notes == ()


def test_a_copy_of_a_normaliser_that_is_applied_is_no_omission(described):
    statistics = {"mean": torch.rand(4), "std": torch.rand(4) + 1}
    standardize = {"op": "standardize", "inputs": ["_", "shared.mean", "shared.std"]}
    policy = described(LAYER | {"shared": statistics, "ema": statistics}, [standardize, LINEAR])
    assert not any(ALARM in note for note in policy.notes)


def test_a_bias_that_is_left_out(described):
    weights, node = LAYER | {"pi.bias": torch.ones(2)}, {"op": "linear", "inputs": ["_", "pi.weight"]}
    with pytest.raises(rebuild.OptionError, match=r"not their biases.*pi\.bias"):
        described(weights, [node])
    assert described(weights, [LINEAR]).predict(np.ones(4))[0].tolist() == [5, 5]
    assert described(weights, [node], options={"accept": "config"}).predict(np.ones(4))[0].tolist() == [4, 4]
    assert described(LAYER | {"pi.bias": torch.zeros(2)}, [node]).describe()["accepted"] == []


def test_an_edited_bundle_keeps_what_was_said_of_it(tmp_path):
    said = {"notes": ("A doubt.",), "not_seen": "wrappers", "accepted": ("bounds",), "acts_as": "training"}
    first = Policy(replace(rebuild.extract(PENDULUM)._bundle, built_in=(), **said))
    first.save(tmp_path / "bundle")
    descriptor = json.loads((path := tmp_path / "bundle/architecture.json").read_text())
    descriptor["nodes"].append(
        {"op": "mul", "name": "half", "inputs": [descriptor["outputs"][0]["value"], 0.5]}
    )
    descriptor["outputs"][0]["value"] = "half"
    path.write_text(json.dumps(descriptor))
    second = rebuild.extract(path.with_name("weights.safetensors"), architecture=path)
    assert {name: getattr(second._bundle, name) for name in said} == said
    assert second.describe()["built_in"] == ["what the descriptor lists"]
    np.testing.assert_allclose(2 * second.predict(np.ones(3))[0], first.predict(np.ones(3))[0], rtol=1e-6)


def test_the_state_of_skrl_2_is_the_critics(described):
    ours, critics = (
        under(f"{it}_preprocessor.", "running_mean running_variance") for it in ("observation", "state")
    )
    first = refusal(described, with_tensors(ours + critics), [LINEAR])
    assert (ours[0] in first, critics[0] in first) == (True, False)


def test_a_teacher_that_is_described_has_its_normaliser_named(described):
    weights = {"teacher": with_tensors(under("obs_normalizer.", "_mean _std"))}
    assert ALARM in refusal(described, weights, [{"op": "linear", "layer": "teacher.pi"}])


def test_torchrls_normalisers_but_not_its_noise(described):
    from tensordict import TensorDict
    from torchrl.data import Bounded
    from torchrl.envs import ObservationNorm, VecNorm, VecNormV2
    from torchrl.modules import AdditiveGaussianModule, OrnsteinUhlenbeckProcessModule

    keys = ["observation", "reward"]
    for transform in (
        ObservationNorm(0.5, 2, in_keys=keys[:1]),
        VecNorm(keys, new_api=False),
        VecNormV2(keys),
    ):
        step = TensorDict({"observation": torch.randn(4), "reward": torch.randn(1)})
        transform._step(step, step.clone())
        first = refusal(described, LAYER | {"env": transform.state_dict()}, [LINEAR])
        assert (ALARM in first, "reward" in first) == (True, False)
    for noise in (AdditiveGaussianModule, OrnsteinUhlenbeckProcessModule):
        notes = described(LAYER | {"explore": noise(Bounded(-1, 1, (2,))).state_dict()}, [LINEAR]).notes
        assert not any(ALARM in note for note in notes)


def test_statistics_in_an_object_or_beside_a_modules_buffers(described, tmp_path):
    statistics = SimpleNamespace(mean=np.arange(4.0), var=np.full(4, 2.0), count=9)
    module = nn.ModuleDict({"pi": nn.Linear(4, 2), "memory": nn.LSTM(2, 2)}).requires_grad_(False)
    module.obs_rms, module.pi.last_output, module.pi.owner = statistics, torch.ones(2), [module]
    torch.save(module, tmp_path / "module")
    (tmp_path / "pickle").write_bytes(pickle.dumps({**module.state_dict(), "obs_rms": statistics}))
    obs = np.ones(4, "f4")
    for path in (tmp_path / "module", tmp_path / "pickle"):
        notes = described(path, [LINEAR], no_normalize=True).notes
        assert "unused: obs_rms.mean, obs_rms.var." in notes[0]
        assert "memory.* (4)" in notes[1]
        policy = described(path, [{"op": "sub", "inputs": ["_", "obs_rms.mean"]}, LINEAR], no_normalize=True)
        np.testing.assert_allclose(policy.predict(obs)[0], module.pi(1 - torch.arange(4.0)), atol=1e-6)


def test_a_modules_attribute_may_hold_more_than_can_be_searched(described, tmp_path):
    module = nn.Linear(4, 2)
    module.history = [torch.ones(1)]
    for _ in range(70):
        module.history = [module.history]
    torch.save(module, tmp_path / "module")
    assert described(tmp_path / "module", [{"op": "linear", "layer": ""}]).predict(np.ones(4))[0].shape == (
        2,
    )


@pytest.mark.parametrize("prefix", ["", "agent._orig_mod."])
def test_cleanrls_continuous_ppo_saves_no_statistics(described, prefix):
    agent = {f"{prefix}actor_mean.0.weight": torch.ones(2, 4), f"{prefix}actor_logstd": torch.zeros(1, 2)}
    linear = {"op": "linear", "layer": f"{prefix}actor_mean.0"}
    assert "NormalizeObservation" in refusal(described, agent, [linear])
    assert ALARM in refusal(described, agent | with_tensors(["obs_rms.mean"]), [linear])
    for quiet in (
        described(agent, [linear], no_normalize=True),
        described(agent, [linear], options={"no_normalize": True}),
        described(agent, [{"op": "sub", "inputs": ["_", 1]}, {"op": "div", "inputs": ["_", 2]}, linear]),
        described(agent, [{"op": "standardize", "inputs": ["_", 1, 2]}, linear]),
        described(LAYER | {"actor.log_std": torch.zeros(2)}, [LINEAR]),
    ):
        assert not any("CleanRL" in note for note in quiet.notes)


def test_a_pickled_module_is_not_called_a_bare_network(tmp_path, cli):
    torch.save(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)).eval(), tmp_path / "module.pt")
    status, printed, _ = cli("inspect", tmp_path / "module.pt")
    assert (status, "nothing but" in printed, "any normaliser" in printed) == (0, False, True)
