import dataclasses
import pickle
import shutil
import subprocess
import sys
import tracemalloc

import pytest
import torch
from benchmarl import models
from benchmarl.algorithms import IqlConfig, algorithm_config_registry
from benchmarl.environments import VmasTask
from torch import nn
from torch_geometric.nn import GATv2Conv, GCNConv, GraphConv

import rebuild
from rebuild.readers.benchmarl import configs
from tests.readers.benchmarl.oracle import (
    algorithm,
    check,
    checkpoint_of,
    configured,
    has_confirmed_bounds,
    mlp,
    train,
)
from tests.readers.benchmarl.toy import BOUNDS, Toy

pytestmark = pytest.mark.slow

PARTS = ("task", "task_config", "algorithm", "model", "seed", "experiment", "critic", "callbacks")


class OwnModel(models.MlpConfig):
    pass


class OwnAlgorithm(IqlConfig):
    pass


class Swish(nn.SiLU):
    pass


def changed(config, **fields):
    vars(config).update(fields)
    return config


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), VmasTask.SIMPLE_SPREAD.get_from_yaml(), algorithm("isac"))


@pytest.fixture
def folder(experiment, tmp_path):
    return shutil.copytree(experiment.folder_name, tmp_path / "copy" / "experiment")


def bundle_bytes(source, out):
    rebuild.extract(source).save(out)
    return [file.read_bytes() for file in sorted(out.iterdir())]


def edit_config(folder, **changes):
    with (folder / "config.pkl").open("rb") as file:
        parts = {name: pickle.load(file) for name in PARTS}
    (folder / "config.pkl").write_bytes(b"".join(map(pickle.dumps, (parts | changes).values())))


def edit_checkpoint(folder, change):
    path = folder / "checkpoints" / "checkpoint_16.pt"
    saved = torch.load(path, weights_only=False)
    change(saved)
    torch.save(saved, path)


def test_every_way_to_give_an_experiment_gives_the_same_bundle(experiment, folder, tmp_path, monkeypatch):
    flat = tmp_path / "flat"
    flat.mkdir()
    shutil.copy(folder / "config.pkl", flat)
    shutil.copy(checkpoint_of(experiment), flat / "best.pt")
    (tmp_path / "link.pt").symlink_to(checkpoint_of(experiment))
    zipped = shutil.make_archive(tmp_path / "run", "zip", folder.parent)
    monkeypatch.chdir(folder / "checkpoints")
    expected = bundle_bytes(checkpoint_of(experiment), tmp_path / "bundle")
    ways = [folder, folder.parent, folder / "config.pkl", ".", "checkpoint_16.pt", flat / "best.pt", zipped]
    for way in [*ways, tmp_path / "link.pt"]:
        assert bundle_bytes(way, tmp_path / "bundle") == expected, way


def test_the_checkpoint_with_the_most_frames_is_read(folder):
    (folder / "checkpoints" / "checkpoint_9.pt").write_bytes(b"older")
    assert any("at 16 frames" in note for note in rebuild.extract(folder).notes)


def test_several_experiments_are_listed(folder):
    shutil.copytree(folder, folder.with_name("second"))
    with pytest.raises(rebuild.OptionError, match="experiment, second"):
        rebuild.extract(folder.parent)


def test_a_missing_config_is_named(folder):
    (folder / "config.pkl").unlink()
    for source in (folder, folder / "checkpoints" / "checkpoint_16.pt"):
        with pytest.raises(rebuild.CheckpointError, match=r"no config\.pkl"):
            rebuild.extract(source)


def test_an_experiment_that_saved_nothing(folder):
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(rebuild.CheckpointError, match="checkpoint_at_end"):
        rebuild.extract(folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": mlp(num_cells=[9])}, "unlike its config.*same experiment"),
        ({"model": mlp(num_cells=[])}, "does not explain"),
        ({"model": mlp(num_cells=[8, 4])}, "no tensor"),
        ({"algorithm": algorithm("qmix")}, "no QMIX policy"),
        ({"algorithm": algorithm("iddpg")}, "no IDDPG policy"),
        ({"model": OwnModel(**dataclasses.asdict(mlp()))}, "OwnModel is custom code.*--trust-code"),
        ({"algorithm": OwnAlgorithm(True, "l2")}, "OwnAlgorithm is custom code"),
        ({"model": mlp(activation_class=Swish)}, "Swish is custom code"),
        ({"model": mlp(layer_class=nn.Bilinear)}, "Bilinear is not supported"),
        (
            {"model": models.GnnConfig("from_pos", False, GraphConv, position_key="pos")},
            "from_pos.*positions",
        ),
        ({"model": models.GnnConfig("full", False, GCNConv)}, "GCNConv is not supported"),
        ({"model": models.GnnConfig("full", False, GraphConv, {"aggr": "median"})}, "aggr='median'"),
        ({"model": models.GnnConfig("full", False, GraphConv, {"flow": "target_to_source"})}, "flow="),
        ({"model": models.GnnConfig("full", False, GATv2Conv, Swish())}, "gnn_kwargs is .* not a plain dict"),
        ({"model": mlp(num_cells=8)}, "num_cells is 8"),
        ({"model": mlp(activation_kwargs={"gain": 2})}, "does not know: 'gain'"),
        ({"model": mlp(norm_class=nn.LayerNorm, norm_kwargs={"gain": 2})}, "LayerNorm has.* 'gain'"),
        ({"model": mlp(num_feature_dims=2)}, "does not fit the observation.*cannot take"),
        ({"model": changed(mlp(), get_model=print)}, "replaced get_model"),
        (
            {"model": changed(models.MlpConfig.__new__(models.MlpConfig), skip=True, **vars(mlp()))},
            "skip=True",
        ),
        ({"model": changed(models.SequenceModelConfig([mlp()], []), model_configs=[])}, "is empty"),
        ({"model": models.EnsembleModelConfig({"rivals": mlp()})}, "nothing for the group 'agents'"),
        ({"model": models.GnnConfig("full", False, GraphConv, position_key="pos")}, "is called 'pos'"),
    ],
)
def test_a_config_that_is_unknown_or_of_another_run(folder, changes, words):
    edit_config(folder, **changes)
    with pytest.raises(rebuild.RebuildError, match=f"(?s){words}"):
        rebuild.extract(folder)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"group": "rivals"}, "no group 'rivals'.*--group: agents"),
        ({"agents": 4}, "has 3 agents"),
        ({"outputs": "scores"}, "no output 'scores'"),
        ({"obs_shape": (3,)}, "--obs-shape does not apply"),
    ],
)
def test_an_option_that_does_not_fit(experiment, options, words):
    with pytest.raises(rebuild.OptionError, match=f"(?s){words}"):
        rebuild.extract(experiment.folder_name, **options)


def test_a_field_of_the_user_is_read_past_and_named(experiment, folder):
    edit_config(folder, model=changed(mlp(), label="small"))
    rebuilt, stock = rebuild.extract(folder), rebuild.extract(experiment.folder_name)
    assert rebuilt.describe()["fingerprint"] == stock.describe()["fingerprint"]
    (note,) = set(rebuilt.notes) - set(stock.notes)
    assert "ignores, MlpConfig.label." in note


@pytest.mark.parametrize("field", ["activation_class", "activation_kwargs", "layer_class", "norm_class"])
def test_a_field_that_benchmarl_always_saves_gets_no_default(folder, field):
    model = mlp()
    del vars(model)[field]
    edit_config(folder, model=model)
    with pytest.raises(rebuild.CheckpointError, match=f"lacks {field}, which BenchMARL always saves"):
        rebuild.extract(folder)


def test_a_task_that_was_given_transforms_is_doubted(folder):
    edit_config(folder, task=changed(VmasTask.SIMPLE_SPREAD.get_from_yaml(), get_env_transforms=list))
    with pytest.raises(rebuild.OptionError, match=r"(?s)get_env_transforms of its own.*--accept wrappers"):
        rebuild.extract(folder)


def test_the_table_lists_the_fields_of_every_config():
    for cls in {*algorithm_config_registry.values(), *models.model_config_registry.values()}:
        assert {field.name for field in dataclasses.fields(cls)} <= set(configs._FIELDS[cls.__name__].split())


def without_groups(saved):
    del saved["loss_agents"]


def without_actions(saved):
    del saved["buffer_agents"]["_storage"]["_storage"]["agents"]["action"]


def with_another_first_layer(saved):
    loss = {key.replace(".mlp.", ".cnn."): value for key, value in saved["loss_agents"].items()}
    saved.update(loss_agents=loss, buffer_agents=None)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (without_groups, "no group"),
        (without_actions, "has no actions"),
        (with_another_first_layer, "first layer"),
    ],
)
def test_a_checkpoint_that_lacks_a_part(folder, change, words):
    edit_checkpoint(folder, change)
    with pytest.raises(rebuild.CheckpointError, match=words):
        rebuild.extract(folder / "checkpoints" / "checkpoint_16.pt", agents=3)


def test_a_config_of_fewer_parts(folder):
    (folder / "config.pkl").write_bytes(pickle.dumps(Toy()) * 2)
    with pytest.raises(rebuild.CheckpointError, match="holds 2 objects"):
        rebuild.extract(folder)


def test_too_many_agents_for_a_graph(folder):
    def as_graph(saved):
        loss = saved["loss_agents"]
        loss["actor_network_params.module.0.module.0.gnns.0.lin_root.weight"] = torch.ones(1, 1)
        saved["buffer_agents"] = None

    edit_checkpoint(folder, as_graph)
    edit_config(folder, model=models.GnnConfig("full", False, GraphConv))
    with pytest.raises(rebuild.CheckpointError, match="graph of 5000 agents"):
        rebuild.extract(folder, agents=5000)


def test_settings_that_benchmarl_cannot_run(tmp_path):
    pooling = configured(models.DeepsetsConfig, local_nn_num_cells=[], global_nn_num_cells=[])
    graph = models.GnnConfig("full", False, GATv2Conv, {"heads": 2, "concat": False})
    task, model = Toy({("observation",): (2, 3)}), models.SequenceModelConfig([pooling, graph], [4])
    folder = train(tmp_path, task, algorithm("iql"), model).folder_name
    graph.gnn_kwargs["concat"] = True
    edit_config(folder, model=models.SequenceModelConfig([pooling, graph], [4]))
    with pytest.raises(rebuild.CheckpointError, match="concatenates several heads"):
        rebuild.extract(folder)
    edit_config(folder, model=models.SequenceModelConfig([changed(pooling, aggr="median"), graph], [4]))
    with pytest.raises(rebuild.UnsupportedError, match="aggr='median'"):
        rebuild.extract(folder)


def test_a_sign_of_another_scenario_is_outweighed_only_by_the_buffer(folder):
    task = VmasTask.SIMPLE_SPREAD.get_from_yaml()
    task.config["top_speed"] = 0.4
    edit_config(folder, task=task)
    assert has_confirmed_bounds(rebuild.extract(folder))
    edit_checkpoint(folder, lambda saved: saved.update(buffer_agents=None))
    with pytest.raises(rebuild.OptionError, match=r"(?s)another scenario.*'top_speed'.*--action-low"):
        rebuild.extract(folder, agents=3)
    rebuilt = rebuild.extract(folder, agents=3, action_low=-0.5, action_high=0.5)
    assert rebuilt.describe()["outputs"][0]["space"]["high"] == 0.5


def test_bounds_do_not_apply_to_a_discrete_action(tmp_path):
    with pytest.raises(rebuild.OptionError, match="discrete"):
        rebuild.extract(train(tmp_path, Toy(), algorithm("iql")).folder_name, action_low=0, action_high=1)


def test_without_a_buffer_shared_weights_need_the_number_of_agents(experiment, folder):
    edit_checkpoint(folder, lambda saved: saved.update(buffer_agents=None))
    with pytest.raises(rebuild.OptionError, match="--agents"):
        rebuild.extract(folder)
    rebuilt = rebuild.extract(folder, agents=3)
    assert (
        rebuilt.describe()["fingerprint"] == rebuild.extract(experiment.folder_name).describe()["fingerprint"]
    )
    assert not rebuilt.notes and "other action bounds" in rebuilt.describe()["not_seen"]
    (note,) = rebuild.extract(folder, agents=3, action_low=-1, action_high=1).notes
    assert "no replay buffer to check" in note


@pytest.mark.parametrize(
    "model",
    [mlp(), configured(models.GruConfig, hidden_size=4, mlp_num_cells=[]), configured(models.GnnConfig)],
    ids=["mlp", "gru", "gnn"],
)
def test_without_a_buffer_weights_for_each_agent_tell_their_number(model, tmp_path):
    task, changes = VmasTask.SIMPLE_SPREAD.get_from_yaml(), {"share_policy_params": False}
    check(train(tmp_path, task, algorithm("vdn"), model, exclude_buffer_from_checkpoint=True, **changes))


def test_without_a_buffer_a_task_of_the_user_is_refused(folder):
    edit_checkpoint(folder, lambda saved: saved.update(buffer_agents=None))
    edit_config(folder, task=Toy())
    with pytest.raises(rebuild.UnsupportedError, match=r"(?s)no replay buffer.*masks.*rebuild\.extract"):
        rebuild.extract(folder, agents=3)


def test_the_replay_buffer_stays_in_the_file(folder):
    def grow(saved):
        def repeat(entries):
            for name, entry in entries.items():
                if isinstance(entry, dict):
                    repeat(entry)
                elif isinstance(entry, torch.Tensor):
                    entries[name] = entry[:16].repeat(6000, *[1] * (entry.ndim - 1))

        repeat(saved["buffer_agents"]["_storage"])
        saved["buffer_agents"]["_storage"]["_len"] = 96_000

    edit_checkpoint(folder, grow)
    rebuild.extract(folder)
    tracemalloc.start()
    rebuilt = rebuild.extract(folder)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert has_confirmed_bounds(rebuilt)
    assert peak < 96_000 * 3 * 2 * 4, "more than the buffer's actions alone"


def test_reading_imports_no_library(experiment):
    script = "import rebuild, sys; rebuild.extract('.'); print(*sys.modules)"
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=experiment.folder_name, capture_output=True, text=True, check=True)
    assert not {"torch", "torchrl", "tensordict", "benchmarl"} & set(done.stdout.split())


def test_a_replay_buffer_that_was_kept_on_disk(tmp_path):
    rebuilt, _, _ = check(train(tmp_path, Toy(), algorithm("isac"), buffer_device="disk"), **BOUNDS)
    assert has_confirmed_bounds(rebuilt)


def test_a_compiled_recurrent_model(tmp_path):
    model = configured(models.GruConfig, hidden_size=4, mlp_num_cells=[], compile=True)
    with torch.compiler.set_stance("force_eager"):
        check(train(tmp_path, Toy(), algorithm("iql"), model))


def test_a_replay_buffer_with_joined_keys(experiment, folder, tmp_path):
    def flatten(saved):
        storage = saved["buffer_agents"]["_storage"]
        storage["_storage"] = dict(experiment.replay_buffers["agents"].storage[:].flatten_keys("."))

    edit_checkpoint(folder, flatten)
    assert bundle_bytes(folder, tmp_path / "a") == bundle_bytes(experiment.folder_name, tmp_path / "b")


def test_a_bias_that_cannot_be_read_is_not_taken_for_none(folder):
    def make_sparse(saved):
        loss = saved["loss_agents"]
        name = next(name for name in loss if name.startswith("actor_") and name.endswith("bias"))
        loss[name] = loss[name].to_sparse()

    edit_checkpoint(folder, make_sparse)
    with pytest.raises(rebuild.CheckpointError, match=r"no plain data for actor.*bias"):
        rebuild.extract(folder)
