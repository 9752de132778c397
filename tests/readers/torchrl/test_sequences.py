from collections import OrderedDict

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModuleWrapper, TensorDictSequential
from torch import nn
from torchrl import envs
from torchrl import modules as rl
from torchrl.collectors import Collector
from torchrl.objectives import ClipPPOLoss

import rebuild
from tests.readers.torchrl.oracle import (
    act,
    assert_same,
    check,
    check_episodes,
    disturb,
    extract,
    random,
    wrap,
)


class Critic(nn.Module):
    def forward(self, x):
        return x.sum(-1, keepdim=True)


def input_shapes(rebuilt):
    return {port["name"]: tuple(port["shape"]) for port in rebuilt.describe()["inputs"]}


def check_entries(policy, folder, entries, names, action="action", **options):
    rebuilt = extract(disturb(policy), folder, **options)
    obs = {name: value.numpy() for name, value in zip(names, entries.values(), strict=True)}
    assert set(input_shapes(rebuilt)) == set(names)
    assert_same(rebuilt.predict(obs)[0], act(policy, entries)[action])


@pytest.mark.parametrize("python_based", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"num_layers": 2, "bias": False}, {"num_layers": 3, "dropout": 0.5}]
)
@pytest.mark.parametrize("cls", [rl.LSTMModule, rl.GRUModule])
def test_a_recurrent_policy_over_episodes(cls, settings, python_based, tmp_path):
    rnn = cls(5, 6, in_key="observation", out_key="features", python_based=python_based, **settings)
    check_episodes(TensorDictSequential(rnn, wrap(nn.Linear(6, 2), "features")), tmp_path, 5)


def test_two_recurrent_modules_and_a_skip_connection(tmp_path):
    policy = TensorDictSequential(
        rl.GRUModule(5, 4, in_keys=["observation", "a"], out_keys=["first", ("next", "a")]),
        rl.LSTMModule(4, 3, in_key="first", out_key="second"),
        wrap(rl.MLP(8, 2, num_cells=[6]), ["second", "observation"]),
    )
    check_episodes(policy, tmp_path, 5)


@pytest.mark.parametrize("standard_normal", [False, True])
def test_observation_norm(standard_normal, tmp_path):
    norm = envs.ObservationNorm(
        torch.randn(5), torch.rand(5) + 0.5, ["observation"], standard_normal=standard_normal
    )
    clip = envs.ClipTransform(["observation"], low=-1.0, high=1.5)
    policy = TensorDictSequential(envs.Compose(norm, clip), wrap(nn.Linear(5, 2)))
    rebuilt = check(policy, tmp_path, random(5))
    assert "environment's transforms" in rebuilt.describe()["not_seen"]


def test_pixel_transforms_take_bytes(tmp_path):
    policy = TensorDictSequential(
        envs.ToTensorImage(),
        envs.GrayScale(),
        envs.ObservationNorm(0.5, 0.2, ["pixels"], standard_normal=True),
        wrap(rl.ConvNet(1, num_cells=[3]), "pixels"),
    )
    pixels = torch.randint(256, (24, 6, 7, 3), dtype=torch.uint8)
    rebuilt = check(policy, tmp_path, pixels, "pixels", obs_shape=(6, 7, 3))
    assert rebuilt.describe()["inputs"][0]["dtype"] == "uint8"


def test_transforms_that_only_move_elements(tmp_path):
    policy = TensorDictSequential(
        envs.DoubleToFloat(["observation"]),
        envs.PermuteTransform((-1, -2), ["observation"]),
        envs.UnsqueezeTransform(-2, in_keys=["observation"]),
        envs.SqueezeTransform(-2, in_keys=["observation"]),
        envs.FlattenObservation(-2, -1, ["observation"]),
        envs.RenameTransform(["observation"], ["flat"]),
        wrap(nn.Linear(12, 2), "flat"),
    )
    check(policy, tmp_path, random(3, 4), obs_shape=(3, 4))


def test_an_image_and_a_vector(tmp_path):
    policy = TensorDictSequential(
        wrap(rl.ConvNet(2, num_cells=[3]), ("observation", "camera"), "features"),
        wrap(rl.MLP(4 + 3 * 3 * 4, 2), [("observation", "joints"), "features"]),
    )
    entries = {("observation", "camera"): random(2, 5, 6), ("observation", "joints"): random(4)}
    check_entries(policy, tmp_path, entries, ["camera", "joints"], obs_shape=(2, 5, 6))


def test_obs_shape_splits_two_vectors_that_are_joined(tmp_path):
    policy = TensorDictSequential(envs.CatTensors(["vel", "pos"], "joined"), wrap(nn.Linear(5, 2), "joined"))
    with pytest.raises(rebuild.OptionError, match=r"(?s)'pos'.*--obs-shape"):
        extract(policy, tmp_path)
    check_entries(policy, tmp_path, {"pos": random(2), "vel": random(3)}, ["pos", "vel"], obs_shape=(2,))


def test_nested_keys_drop_their_group(tmp_path):
    keys = [("team", "observation", "arm", "angle"), ("team", "lidar")]
    policy = TensorDictSequential(
        wrap(nn.Linear(2, 4), keys[0], ("team", "arm")),
        wrap(
            rl.MultiAgentMLP(7, 2, 3, centralized=False, share_params=False),
            [("team", "arm"), keys[1]],
            ("team", "action"),
        ),
    )
    entries = dict(zip(keys, [random(3, 2), random(3, 3)], strict=True))
    check_entries(policy, tmp_path, entries, ["arm.angle", "lidar"], ("team", "action"))


def test_a_group_is_chosen(tmp_path):
    policy = TensorDictSequential(
        *(
            wrap(
                rl.MultiAgentMLP(5, 2, agents, centralized=False, share_params=True),
                (name, "observation"),
                (name, "action"),
            )
            for name, agents in (("chasers", 3), ("evaders", 2))
        )
    )
    with pytest.raises(rebuild.OptionError, match="--group: chasers, evaders"):
        extract(policy, tmp_path)
    rebuilt = extract(disturb(policy), tmp_path, group="evaders")
    entries = {("chasers", "observation"): random(3, 5), ("evaders", "observation"): random(2, 5)}
    assert_same(rebuilt.predict(random(2, 5).numpy())[0], act(policy, entries)["evaders", "action"])


@pytest.mark.parametrize(("group", "options"), [(("agents",), {}), ((), {"agents": 3})])
def test_a_plain_network_with_bounds_for_each_agent(group, options, tmp_path):
    low, keys = -1 - torch.rand(3, 2), [(*group, name) for name in ("observation", "loc", "scale", "action")]
    policy = rl.ProbabilisticActor(
        wrap(nn.Sequential(nn.Linear(5, 4), NormalParamExtractor()), keys[0], keys[1:3]),
        keys[1:3],
        keys[3:],
        distribution_class=rl.TanhNormal,
        distribution_kwargs={"low": low, "high": low + 3},
    )
    check(policy, tmp_path, random(3, 5), keys[0], keys[3], **options)
    if options:
        with pytest.raises(rebuild.OptionError, match="--agents 3"):
            extract(policy, tmp_path)


def test_a_critic_is_left_out_unless_its_value_is_asked_for(tmp_path):
    def operator(critic, reads):
        common, actor = wrap(nn.Linear(5, 4), writes="hidden"), rl.Actor(nn.Linear(4, 2), ["hidden"])
        return rl.ActorValueOperator(common, actor, rl.ValueOperator(critic, reads))

    policy = disturb(operator(Critic(), ["privileged"]))
    rebuilt = extract(policy, tmp_path)
    assert input_shapes(rebuilt) == {"obs": (5,)}
    expected = act(policy, {"observation": random(5), "privileged": random(9)})["action"]
    assert_same(rebuilt.predict(random(5).numpy())[0], expected)

    policy = disturb(operator(nn.Linear(4, 1), ["hidden"]))
    got = extract(policy, tmp_path, outputs="value").run(random(5).numpy())
    assert_same(got["value"], act(policy, {"observation": random(5)})["state_value"])


def test_named_selected_and_wrapped_modules(tmp_path):
    parts = OrderedDict(
        body=wrap(nn.Linear(5, 4), writes="hidden").select_out_keys("hidden"),
        dropout=rl.ConsistentDropoutModule(0.5, "hidden"),
        head=TensorDictModuleWrapper(wrap(nn.Linear(4, 2), "hidden")),
    )
    check(TensorDictSequential(parts, selected_out_keys=["action"]), tmp_path, random(5))


def test_a_module_swapped_in_later_is_ignored_as_torchrl_ignores_it(tmp_path):
    policy = rl.ProbabilisticActor(wrap(nn.Linear(5, 2), writes="param"), ["param"])
    policy.module[0] = wrap(nn.Linear(5, 2), writes="param")
    check(policy, tmp_path, random(5))


def test_an_action_under_another_name_is_read_with_a_note(tmp_path):
    rebuilt = check(wrap(nn.Linear(5, 2), writes="torque"), tmp_path, random(5), action="torque")
    assert any("'torque'" in note for note in rebuilt.notes)


def test_a_compiled_network(tmp_path):
    net = disturb(nn.Linear(5, 2))
    rebuilt = extract(wrap(torch.compile(net, backend="eager")), tmp_path)
    assert_same(rebuilt.predict(random(5).numpy())[0], net(random(5)).detach())


def test_the_old_stream_format(tmp_path):
    policy = disturb(wrap(rl.MLP(5, 2, num_cells=[4])))
    torch.save(policy, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    expected = act(policy, {"observation": random(5)})["action"]
    assert_same(rebuild.extract(tmp_path / "old.pt").predict(random(5).numpy())[0], expected)


def test_a_plain_sequential_of_tensordict_modules(tmp_path):
    check(
        nn.Sequential(wrap(nn.Linear(5, 4), writes="hidden"), wrap(nn.Linear(4, 2), "hidden")),
        tmp_path,
        random(5),
    )


@pytest.mark.filterwarnings("ignore")
def test_a_policy_that_a_collector_and_a_loss_have_used(tmp_path):
    env = envs.VmasEnv("give_way", num_envs=2, max_steps=5)
    observation, loc, scale, action = (("agents", key) for key in ("observation", "loc", "scale", "action"))
    space = env.full_action_spec[action].space
    net = nn.Sequential(
        rl.MultiAgentMLP(4, 4, 2, centralized=False, share_params=False), NormalParamExtractor()
    )
    policy = rl.ProbabilisticActor(
        wrap(net, observation, [loc, scale]),
        [loc, scale],
        [action],
        spec=env.full_action_spec,
        distribution_class=rl.TanhNormal,
        distribution_kwargs={"low": space.low[0], "high": space.high[0]},
        return_log_prob=True,
    )
    critic = wrap(rl.MultiAgentMLP(4, 1, 2, centralized=True, share_params=True), observation, "state_value")
    loss = ClipPPOLoss(policy, critic)
    loss.set_keys(action=action, sample_log_prob=policy.log_prob_keys[0])
    batch = next(iter(Collector(env, policy, frames_per_batch=8, total_frames=8)))
    batch["advantage"] = batch["value_target"] = torch.randn(2, 4, 2, 1)
    loss(batch)["loss_objective"].backward()
    torch.optim.SGD(loss.parameters(), lr=1.0).step()
    check(policy, tmp_path, random(2, 4), observation, action)
