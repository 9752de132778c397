"""Settings that no recorded case has. Each edit leaves a checkpoint that must still give Ray's actions."""

import copy
import shutil

import numpy as np
import pytest

import rebuild
from rebuild.containers.records import Global
from rebuild.readers.rllib.saved import array_of
from tests.support.rllib import (
    CONSTRUCTOR,
    INBOUND,
    MODULE,
    OUTBOUND,
    as_text,
    box,
    connector,
    container,
    rename,
)

FILTER = f"{INBOUND}MeanStdFilter/state.pkl"


def set_inbound(recorded, space, *first):
    with recorded.editing(INBOUND + CONSTRUCTOR) as saved:
        (_, action), keywords = saved["ctor_args_and_kwargs"]
        saved["ctor_args_and_kwargs"] = (space, action), {"connectors": [*first, *keywords["connectors"]]}


def test_nested_spaces_flatten_by_position_and_sorted_key(case):
    recorded = case("sac")
    space = container("Tuple", (container("Dict", {"b": box(2), "a": box(1)}), box(1, 2)))
    set_inbound(recorded, space, connector("common.flatten_observations", "FlattenObservations"))
    obs = recorded.obs
    recorded.check(obs={"0.a": obs[:, :1], "0.b": obs[:, 1:3], "1": obs[:, None, 3:]})


def test_keys_to_remove(case):
    recorded = case("sac")
    flatten = connector("common.flatten_observations", "FlattenObservations", keys_to_remove=["a"])
    set_inbound(recorded, container("Dict", {"a": box(5), "b": box(5)}), flatten)
    recorded.check(obs={"a": recorded.obs + 1, "b": recorded.obs})


def test_a_filter_on_each_entry_before_flattening(case):
    recorded = case("v2-40-ppo-mean-std-filter")
    set_inbound(recorded, container("Dict", {"z": box(3), "a": box(2)}))
    with recorded.keywords(INBOUND) as keywords:
        keywords["connectors"].insert(
            1, connector("env_to_module.flatten_observations", "FlattenObservations")
        )
    with recorded.editing(FILTER) as saved:
        (whole,) = saved[None]["running_stats"]
        saved[None]["running_stats"] = [
            whole | {name: as_text(array_of(whole[name], name)[part]) for name in ("mean_array", "std_array")}
            for part in (slice(2), slice(2, 5))
        ]
    recorded.check(obs={"a": recorded.obs[:, :2], "z": recorded.obs[:, 2:]})


def test_frame_stacking_keeps_the_earlier_frames(case):
    recorded = case("ppo-cnn-same-padding")
    unstacked = recorded.extract()
    set_inbound(recorded, box(13, 18, 1), connector("common.frame_stacking", "FrameStacking", num_frames=2))
    policy = recorded.extract()
    earlier, later = recorded.obs[..., :1], recorded.obs[..., 1:]
    first, state = policy.predict(earlier)
    np.testing.assert_allclose(policy.predict(later, state)[0], recorded.action, atol=2e-5)
    np.testing.assert_allclose(
        first, unstacked.predict(np.concatenate([0 * earlier, earlier], -1))[0], atol=1e-6
    )


def test_connectors_at_the_root(case):
    recorded = case("ppo-mean-std-filter")
    for folder in (INBOUND, OUTBOUND):
        shutil.move(recorded.path / folder, recorded.path)
    shutil.rmtree(recorded.path / "env_runner")
    recorded.check()


def test_offline_behaviour_cloning_has_no_connectors(case):
    recorded = case("sac")
    shutil.rmtree(recorded.path / "env_runner")
    with recorded.editing(MODULE + CONSTRUCTOR) as saved:
        saved["class"] = Global(
            "ray.rllib.algorithms.bc.torch.default_bc_torch_rl_module", "DefaultBCTorchRLModule"
        )
        saved["ctor_args_and_kwargs"][1]["catalog_class"] = Global(
            "ray.rllib.algorithms.bc.bc_catalog", "BCCatalog"
        )
    with recorded.weights() as weights:
        rename(weights, "pi_encoder.", "_encoder.")
        rename(weights, "pi.", "_pi_head.")
    with recorded.editing(CONSTRUCTOR) as saved:
        saved["ctor_args_and_kwargs"][0][0]["_is_online"] = False
    recorded.check(rebuild.extract(recorded.path))
    with recorded.editing(CONSTRUCTOR) as saved:
        saved["ctor_args_and_kwargs"][0][0]["_env_to_module_connector"] = Global("mine", "make")
    with pytest.raises(rebuild.UnsupportedError, match="env_to_module_connector"):
        recorded.extract()


def test_without_normalize_actions_the_mean_is_the_action(case):
    recorded = case("sac")
    policy = recorded.extract(outputs="mean")
    mean, space = policy.run(recorded.obs)["mean"], policy.describe()["outputs"][0]["space"]
    for clip, expected in ((False, mean), (True, mean.clip(space["low"], space["high"]).astype("f4"))):
        with recorded.keywords(OUTBOUND) as keywords:
            keywords["connectors"][-2][2].update(normalize_actions=False, clip_actions=clip)
        recorded.check(action=expected)
    assert not np.array_equal(mean, expected)


def as_rainbow(recorded):
    with recorded.editing(MODULE + CONSTRUCTOR) as saved:
        saved["class"] = Global("ray.rllib.algorithms.dqn.torch.rainbow", "DQNRainbowTorchRLModule")
        saved["ctor_args_and_kwargs"][1]["catalog_class"] = Global(
            "ray.rllib.algorithms.dqn.it", "DQNRainbowCatalog"
        )


def test_noisy_layers_act_with_their_means(case):
    recorded = case("dqn-dueling")
    as_rainbow(recorded)
    with recorded.weights() as weights:
        for name in [name for name in weights if name.endswith(("weight", "bias"))]:
            mean = weights.pop(name)
            weights.update({f"{name}_mu": mean, f"{name}_sigma": mean + 1, f"{name}_epsilon": mean + 1})
    with recorded.keywords(MODULE) as keywords:
        keywords["model_config"]["noisy"] = True
    noisy = recorded.extract(outputs="scores")
    encoder = [node.kind() for node in noisy._bundle.graph.nodes][:4]
    assert encoder == ["linear", "tanh", "linear", "relu"], "the encoder ends with the heads' activation"
    with recorded.keywords(MODULE) as keywords:
        keywords["model_config"]["noisy"] = False
    recorded.check()


def test_only_ray_2_40_centres_atoms_over_actions(case):
    recorded = case("dqn-distributional")

    def moved_by_a_shift_of_each_atom():
        scores = []
        for _ in range(2):
            scores.append(recorded.extract(outputs="scores").run(recorded.obs)["scores"])
            with recorded.weights() as weights:
                weights["af.net.mlp.0.bias"] = weights["af.net.mlp.0.bias"] + np.tile(
                    np.arange(5, dtype="f4"), 4
                )
        return np.abs(scores[0] - scores[1]).max()

    assert moved_by_a_shift_of_each_atom() > 0.1
    as_rainbow(recorded)
    assert moved_by_a_shift_of_each_atom() < 1e-5


@pytest.mark.parametrize("spelling", ["Tanh", "TANH", Global("torch.nn.modules.activation", "Tanh")])
def test_spellings_of_an_activation(case, spelling):
    recorded = case("ppo-lstm")
    with recorded.keywords(MODULE) as keywords:
        keywords["model_config"] = {"fcnet_hiddens": [12, 8], "use_lstm": True, "fcnet_activation": spelling}
    recorded.check()


@pytest.mark.parametrize(
    ("size", "filters"),
    [
        (10, [[16, 5, 2], [32, 5, 2]]),
        (42, [[16, 4, 2], [32, 4, 2], [8, 11, 1]]),
        (64, [[4, 4, 2], [4, 4, 2], [4, 4, 2], [4, 4, 2]]),
        (84, [[4, 8, 4], [4, 4, 2], [4, 11, 1]]),
        (96, [[4, 8, 4], [4, 4, 2], [4, 11, 2]]),
    ],
)
def test_default_filters_have_rays_strides(case, size, filters):
    recorded, random = case("ppo-cnn-same-padding"), np.random.default_rng(0)
    channels, side = 2, size
    with recorded.weights() as weights:
        rename(weights, "encoder.", "vf.")
        for index, (out, kernel, stride) in enumerate(filters):
            layer = f"encoder.encoder.net.0.cnn.{3 * index + 1}"
            weights[f"{layer}.weight"] = random.normal(size=(out, channels, kernel, kernel))
            weights[f"{layer}.bias"] = random.normal(size=out)
            channels, side = out, -(-side // stride)
        weights["pi.net.mlp.0.weight"] = random.normal(size=(8, channels * side**2))
    descriptions = []
    for stated in (filters, None):
        with recorded.keywords(MODULE) as keywords:
            keywords["observation_space"], keywords["model_config"]["conv_filters"] = (
                box(size, size, 2),
                stated,
            )
        descriptions.append(recorded.extract().describe())
    assert descriptions[0] == descriptions[1]


def with_agent_filters(recorded, case, shift):
    """Two agents of the same spaces with a filter each: a1 has the identity, and a0 is `shift` away."""
    shutil.copytree((case("ppo-mean-std-filter").path / FILTER).parent, (recorded.path / FILTER).parent)
    with recorded.editing(FILTER) as saved:
        flags = saved.pop(None) | {"clip_by_value": None}
        for agent, mean in (("a0", shift), ("a1", 0.0)):
            moments = {"mean_array": as_text(np.full(5, mean)), "sum_sq_diff_array": as_text(np.ones(5))}
            saved[agent] = flags | {"running_stats": [{"num_pushes": 2, **moments}]}
    with recorded.keywords(INBOUND) as keywords:
        keywords["connectors"].insert(0, connector("env_to_module.filter", "MeanStdFilter", multi_agent=True))


def test_the_filter_of_the_only_agent_that_fits(case):
    recorded = case("multi-agent-two-modules")
    with_agent_filters(recorded, case, 5.0)
    policy = recorded.extract(module="right")
    recorded.check(policy)
    assert "the action bounds of a1" in policy.describe()["built_in"]


def test_one_module_for_agents_with_different_bounds_is_doubted(case):
    recorded = case("multi-agent-two-modules")
    shutil.rmtree(recorded.path / MODULE.replace("default_policy", "left"))
    with pytest.raises(rebuild.OptionError, match=r"(?s)play a0 too.*--accept bounds"):
        recorded.extract()
    recorded.check(recorded.extract(accept="bounds"))


@pytest.mark.parametrize("name", ["CQL", "IQL", "TQC"])
def test_algorithms_on_sacs_module_squash_in_training_too(case, name):
    recorded = case("sac")
    trained = recorded.actions(recorded.extract(act_as="training"))
    with recorded.editing(MODULE + CONSTRUCTOR) as saved:
        saved["class"] = Global(f"ray.rllib.algorithms.{name.lower()}.module", f"Default{name}TorchRLModule")
    with pytest.raises(rebuild.OptionError, match="--act-as"):
        rebuild.extract(recorded.path)
    recorded.check(recorded.extract(act_as="training"), action=trained)


@pytest.mark.parametrize("shift", [0.0, 5.0])
def test_agents_that_fit_alike_must_be_treated_alike(case, shift):
    recorded = case("multi-agent-two-modules")
    with_agent_filters(recorded, case, shift)
    with recorded.editing(OUTBOUND + CONSTRUCTOR) as saved:
        spaces = saved["ctor_args_and_kwargs"][0][1]["spaces"]
        spaces["a0"] = copy.copy(spaces["a1"])
    if shift:
        with pytest.raises(rebuild.UnsupportedError, match=r"agents a0, a1 .* policy_mapping_fn"):
            recorded.extract(module="right")
    else:
        recorded.check(recorded.extract(module="right"))


@pytest.mark.parametrize(
    ("folder", "place", "added", "words"),
    [
        (INBOUND, 0, (Global("mine", "MeanStdFilter"), (), {}), "mine.MeanStdFilter is custom"),
        (OUTBOUND, 3, (Global("mine", "Jitter"), (), {}), "mine.Jitter is custom"),
        (INBOUND, 0, connector("env_to_module.it", "PrevActionsPrevRewards"), "PrevActionsPrevRewards"),
        (INBOUND, 0, connector("env_to_module.it", "MeanStdFilter"), "another of its kind"),
        (INBOUND, 3, connector("common.it", "FlattenObservations"), "after AddObservations"),
        (INBOUND, 0, connector("common.it", "FlattenObservations", multi_agent=True), "multi_agent"),
    ],
)
def test_refused_connectors(case, folder, place, added, words):
    recorded = case("ppo-mean-std-filter")
    with recorded.keywords(folder) as keywords:
        keywords["connectors"].insert(place, added)
    with pytest.raises(rebuild.UnsupportedError, match=words):
        recorded.extract()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"catalog_class": Global("mine", "SACCatalog")}, "catalog_class mine.SACCatalog"),
        ({"action_space": container("Tuple", (box(1), box(2)))}, "Dict or Tuple action"),
        ({"model_config": {"use_lstm": True}}, "use_lstm"),
        ({"model_config": {"fcnet_activation": "softmax"}}, "fcnet_activation = 'softmax'"),
        ({"model_config": {"fcnet_activation": Global("mine", "Tanh")}}, "fcnet_activation = mine.Tanh"),
    ],
)
def test_refused_modules(case, changes, words):
    recorded = case("sac")
    with recorded.keywords(MODULE) as keywords:
        keywords.update(changes)
    with pytest.raises(rebuild.UnsupportedError, match=words):
        recorded.extract()


@pytest.mark.parametrize("folder", ["env_runner/", "learner_group/learner/rl_module/", INBOUND])
def test_custom_classes_around_the_module(case, folder):
    recorded = case("sac")
    with recorded.editing(folder + CONSTRUCTOR) as saved:
        saved["class"] = Global("mine", "Own")
    with pytest.raises(rebuild.UnsupportedError, match=r"mine\.Own is custom"):
        recorded.extract()


def test_a_tensor_that_nothing_explains(case):
    recorded = case("sac")
    with recorded.weights() as weights:
        weights["pi_encoder.gate"] = np.ones(3)
    with pytest.raises(rebuild.UnsupportedError, match=r"pi_encoder\.gate"):
        recorded.extract()


def test_a_filter_that_saw_nothing_or_rounds(case):
    recorded = case("ppo-mean-std-filter")
    with recorded.editing(FILTER) as saved:
        saved[None]["running_stats"][0]["num_pushes"] = 0
    with pytest.raises(rebuild.CheckpointError, match="fewer than two observations"):
        recorded.extract()
    space = box(5)
    space.state["dtype"] = np.dtype("i4")
    set_inbound(recorded, space)
    with pytest.raises(rebuild.UnsupportedError, match="MeanStdFilter on integers"):
        recorded.extract()
