"""Live BenchMARL experiments: stock ones are read, and with any custom part they are traced."""

import shutil

import numpy as np
import pytest
import torch
from benchmarl import models
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment
from tensordict import TensorDict
from torch_geometric.nn import GATv2Conv
from torchrl.data import Bounded
from torchrl.envs import ObservationNorm, VmasEnv
from torchrl.envs.utils import ExplorationType, set_exploration_type
from torchrl.modules import NoisyLinear

import rebuild
from tests.readers.benchmarl.oracle import algorithm, checkpoint_of, configured, mlp, train
from tests.readers.benchmarl.toy import Toy
from tests.support.exports import assert_close, assert_exports_match, is_traced

pytestmark = pytest.mark.slow

GRU = configured(models.GruConfig, hidden_size=5, n_layers=2, mlp_num_cells=[6])
GAT = models.SequenceModelConfig([mlp(), models.GnnConfig("full", False, GATv2Conv, None)], [5])


class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x.tanh()


class Normalised(Toy):
    def get_env_transforms(self, env):
        return [ObservationNorm(torch.arange(6.0), 0.5, in_keys=[("team", "observation")])]


class Scaled(Toy):
    def get_env_transforms(self, env):
        keys = [("team", "action")]
        return [ObservationNorm(0.5, 2.0, [], [], in_keys_inv=keys, out_keys_inv=keys)]


def stepping(experiment, group):
    def live(feeds, carried):
        rows = len(feeds[0])
        data = experiment.test_env.fake_tensordict().reshape(-1)[0].exclude("next").expand(rows).clone()
        data.update(carried or {}).set("is_init", torch.full((rows, 1), carried is None))
        data.update(TensorDict({group: dict(zip(("observation", "action_mask"), feeds, strict=False))}))
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            data = experiment.group_policies[group](data)
        return data[group, "action"], data.get("next", TensorDict()).to_dict()

    return live


def sampler(policy):
    rng, ports = np.random.default_rng(0), policy.describe()["inputs"]

    def draw(port, rows):
        x = rng.standard_normal((rows, *port["shape"]), np.float32)
        return x if port["role"] == "observation" else x >= np.minimum(x.max(-1, keepdims=True), 0)

    return lambda rows: [draw(port, rows) for port in ports if port["role"] != "state"]


@pytest.mark.parametrize(
    ("task", "name", "model", "settings", "group"),
    [
        (VmasTask.SIMPLE_SPEAKER_LISTENER.get_from_yaml(), "mappo", mlp(), {}, "speaker"),
        (Toy(), "maddpg", mlp(), {"share_policy_params": False}, "team"),
        (Toy(masked=True), "iql", GRU, {"share_policy_params": False}, "team"),
        (Toy(batched=False), "ippo", GAT, {}, "team"),
    ],
    ids=["speaker", "per agent", "masked GRU", "GATv2"],
)
def test_read_and_traced(task, name, model, settings, group, tmp_path):
    experiment = train(tmp_path, task, algorithm(name), model, **settings)
    read = rebuild.extract(experiment, group=group)
    space = experiment.action_spec[group, "action"].space
    bounds = {} if name == "iql" else {"action_low": space.low.tolist(), "action_high": space.high.tolist()}
    from_files = rebuild.extract(experiment.folder_name, group=group, **bounds)
    assert read.describe()["fingerprint"] == from_files.describe()["fingerprint"]

    experiment.group_policies[group].register_forward_hook(lambda *_: None)
    traced = rebuild.extract(experiment, group=group)
    assert is_traced(traced) and experiment.group_policies[group].training
    for side in ("inputs", "outputs", "provenance"):
        assert traced.describe()[side] == read.describe()[side]
    assert_exports_match(traced, tmp_path, sampler(traced), stepping(experiment, group))
    if group == "speaker":
        with pytest.raises(rebuild.OptionError, match="--group: speaker, listener"):
            rebuild.extract(experiment)


def test_trust_code_builds_in_a_tasks_transforms_and_leaves_the_folder_alone(cli, tmp_path):
    model = mlp(activation_class=Doubling, layer_class=NoisyLinear)
    experiment = train(tmp_path, Normalised(), algorithm("ippo"), model, collect_with_grad=True)
    experiment.policy.eval()
    checkpoint, folder = checkpoint_of(experiment), experiment.folder_name

    def listing():
        return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}

    before = listing()
    assert "--trust-code" in cli("extract", checkpoint)[2]
    assert cli("extract", checkpoint, "--trust-code", "--accept", "randomness")[0] == 0
    assert listing() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(["bundle", folder.name])
    policy = rebuild.load("bundle")
    (raw,) = sampler(policy)(7)
    expected, _ = stepping(experiment, "team")([raw * 0.5 + np.arange(6, dtype=np.float32)], None)
    assert_close(policy.predict(raw)[0], expected)

    checkpoint.with_name("checkpoint_9.pt").write_bytes(b"earlier, although its name sorts last")
    for whole in (folder, folder / "config.pkl", shutil.make_archive(tmp_path / "run", "zip", folder)):
        assert_close(rebuild.extract(whole, trust_code=True, accept="randomness").predict(raw)[0], expected)

    saved = torch.load(checkpoint)
    del saved["loss_team"][next(name for name in saved["loss_team"] if name.endswith("params.0.weight_mu"))]
    torch.save(saved, checkpoint)
    with pytest.raises(rebuild.CheckpointError, match="BenchMARL failed to load"):
        rebuild.extract(checkpoint, trust_code=True)


def test_a_tasks_transform_of_the_action_is_built_in_or_doubted(cli, tmp_path):
    experiment = train(tmp_path, Scaled(), algorithm("ippo"))
    checkpoint, space = checkpoint_of(experiment), experiment.action_spec["team", "action"].space
    bounds = {"action_low": space.low.tolist(), "action_high": space.high.tolist()}
    with pytest.raises(rebuild.OptionError, match=r"(?s)state of environment transforms.*--trust-code"):
        rebuild.extract(checkpoint, **bounds)
    without, policy = (
        rebuild.extract(checkpoint, accept="wrappers", **bounds),
        rebuild.extract(checkpoint, trust_code=True),
    )
    (obs,) = sampler(policy)(7)
    chosen, _ = stepping(experiment, "team")([obs], None)
    assert_close(without.predict(obs)[0], chosen)
    assert_close(policy.predict(obs)[0], (chosen - 0.5) / 2)
    policy.save("bundle")
    assert cli("verify", "bundle", "--against", checkpoint, "--trust-code")[0] == 0


def test_a_test_environment_with_other_statistics_than_training_is_doubted(tmp_path):
    checkpoint = checkpoint_of(train(tmp_path, Normalised(), algorithm("ippo")))
    experiment = Experiment.reload_from_file(str(checkpoint))
    trained, tested = rebuild.extract(experiment), experiment.test_env.transform[0]
    tested._buffers = {name: tensor.clone() for name, tensor in tested._buffers.items()}
    tested.loc += 1
    with pytest.raises(rebuild.OptionError, match=r"(?s)other statistics.*--accept statistics"):
        rebuild.extract(experiment)
    tested.load_state_dict(experiment.collector.env.transform[0].state_dict())
    assert rebuild.extract(experiment).describe()["fingerprint"] == trained.describe()["fingerprint"]
    experiment.close()


@pytest.mark.parametrize(("has_buffer", "words"), [(True, "not those of training"), (False, "'top_speed'")])
def test_trust_code_does_not_give_another_scenario_the_stock_bounds(has_buffer, words, tmp_path, monkeypatch):
    task = VmasTask.SIMPLE_SPREAD.get_from_yaml()
    task.config["top_speed"] = 0.4

    def slower():
        env = VmasEnv("simple_spread", num_envs=2, max_steps=5)
        spec = env.full_action_spec_unbatched.clone()
        spec["agents", "action"] = Bounded(-0.4, 0.4, (3, 2))
        env.full_action_spec_unbatched = spec
        return env

    with monkeypatch.context() as patch:
        patch.setattr(type(task), "get_env_fun", lambda *args, **kwargs: slower)
        changes = {"exclude_buffer_from_checkpoint": not has_buffer, "evaluation_episodes": 2}
        experiment = train(tmp_path, task, algorithm("ippo"), **changes)
    assert rebuild.extract(experiment).describe()["outputs"][0]["space"]["high"] == pytest.approx(0.4)
    with pytest.raises(rebuild.OptionError, match=f"(?s){words}.*--action-low"):
        rebuild.extract(experiment.folder_name, trust_code=True)
