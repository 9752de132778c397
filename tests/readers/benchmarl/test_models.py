import pytest
from benchmarl import models
from benchmarl.environments import VmasTask
from torch import nn
from torch_geometric.nn import GATv2Conv, GraphConv
from torchrl.modules import NoisyLinear

import rebuild
from tests.readers.benchmarl.oracle import algorithm, check, configured, mlp, train
from tests.readers.benchmarl.toy import BOUNDS, Toy

pytestmark = pytest.mark.slow

VECTORS = {("observation", "vel"): (2,), ("observation", "goal"): (3,), ("observation", "pos"): (2,)}
IMAGES = {
    ("observation", "own"): (3,),
    ("observation", "map"): (6, 7, 2),
    ("observation", "depth"): (6, 7, 1),
}
SETS = {("observation", "rivals"): (4, 2), ("observation", "own"): (3,), ("observation", "flags"): (4, 1)}
MOTION = {"position_key": "pos", "pos_features": 2, "velocity_key": "vel", "vel_features": 2}


def gnn(cls, topology="full", self_loops=False, kwargs=None, **settings):
    return models.GnnConfig(topology, self_loops, cls, kwargs, **settings)


def rnn(cls, **settings):
    return configured(cls, hidden_size=5, mlp_num_cells=[6], **settings)


def cnn(**settings):
    sizes = {"cnn_num_cells": [4, 3], "cnn_kernel_sizes": [3, 2], "cnn_strides": [2, 1], "cnn_paddings": 1}
    return configured(models.CnnConfig, mlp_num_cells=[6], **sizes, **settings)


def deep_sets(aggr):
    sizes = {"local_nn_num_cells": [5], "out_features_local_nn": 4, "global_nn_num_cells": [6]}
    return configured(models.DeepsetsConfig, aggr=aggr, **sizes)


def sequence(*parts):
    return models.SequenceModelConfig(parts, [5] * (len(parts) - 1))


NORM = {"norm_class": nn.LayerNorm, "norm_kwargs": {"normalized_shape": 8, "eps": 0.1}}
BOTH_WAYS = {
    "mlp-norm": (mlp(activation_class=nn.PReLU, **NORM), VECTORS),
    "cnn": (
        cnn(
            cnn_norm_class=nn.GroupNorm,
            cnn_norm_kwargs=[{"num_groups": 1, "num_channels": n} for n in (4, 3)],
        ),
        IMAGES,
    ),
    "mlp-softmax": (mlp(activation_class=nn.Softmax, activation_kwargs={"dim": 1}), None),
    "gru": (rnn(models.GruConfig, n_layers=2, bias=False), VECTORS),
    "lstm": (rnn(models.LstmConfig, n_layers=2), None),
    "deepsets": (deep_sets("max"), SETS),
    "graph-conv": (gnn(GraphConv, self_loops=True, kwargs={"aggr": "mean"}), VECTORS),
    "gat-edges": (gnn(GATv2Conv, exclude_pos_from_node_features=True, **MOTION), VECTORS),
}
SHARED = {
    "mlp-no-hidden-layer": (mlp(num_cells=[]), None),
    "mlp-kwargs-by-layer": (
        mlp(num_cells=[7, 6], activation_class=nn.LeakyReLU, activation_kwargs=[{"negative_slope": 0.5}, {}]),
        None,
    ),
    "mlp-matrices": (mlp(num_feature_dims=2), {("observation", "b"): (4, 2), ("observation", "a"): (2, 3)}),
    "cnn-bytes": (cnn(cnn_activation_class=nn.Sigmoid), {("observation", "image"): (5, 6, 3)}),
    "deepsets-pools": (sequence(deep_sets("min"), mlp()), SETS),
    "deepsets-product": (deep_sets("mul"), SETS),
    "deepsets-sum": (deep_sets("sum"), {("observation",): (4, 2)}),
    "graph-conv-variants": (
        sequence(
            gnn(GraphConv, kwargs={"aggr": "min"}, exclude_pos_from_node_features=False, **MOTION),
            gnn(GraphConv, kwargs={"aggr": "max", "bias": False}),
            gnn(GraphConv, "empty", kwargs={"aggr": "max"}),
            gnn(GraphConv, "empty", self_loops=True),
        ),
        VECTORS,
    ),
    "gat-variants": (
        sequence(
            gnn(
                GATv2Conv,
                kwargs={"fill_value": 2.0, "bias": False},
                exclude_pos_from_node_features=False,
                **MOTION,
            ),
            gnn(GATv2Conv, kwargs={"heads": 3, "concat": False, "residual": True, "negative_slope": 0.6}),
            gnn(GATv2Conv, kwargs={"add_self_loops": False, "share_weights": True, "aggr": "max"}),
            gnn(GATv2Conv, "empty", kwargs={"add_self_loops": False, "residual": True, "edge_dim": 2}),
        ),
        VECTORS,
    ),
    "gat-velocity": (
        gnn(GATv2Conv, self_loops=True, kwargs={"add_self_loops": False}, velocity_key="vel", vel_features=2),
        VECTORS,
    ),
    "two-recurrent-stages": (sequence(rnn(models.GruConfig), mlp(), rnn(models.LstmConfig)), None),
}


@pytest.mark.parametrize(
    ("name", "shared"),
    [*((name, True) for name in BOTH_WAYS | SHARED), *((name, False) for name in BOTH_WAYS)],
)
def test_a_model(name, shared, tmp_path):
    model, entries = (BOTH_WAYS | SHARED)[name]
    check(
        train(
            tmp_path,
            Toy(entries),
            algorithm("ippo"),
            model,
            None if model.is_rnn else model,
            share_policy_params=shared,
        ),
        **BOUNDS,
    )


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("nest", ["", "vel goal zone pos aim", "goal zone"])
def test_entries_of_one_size_are_joined_in_the_order_of_the_spec(nest, batched, tmp_path):
    task = Toy(
        {("observation", key)[key not in nest :]: (2,) for key in ("vel", "goal", "zone", "pos", "aim")},
        batched=batched,
    )
    check(train(tmp_path, task, algorithm("ippo" if batched else "iql"), prefer_continuous_actions=False))


def test_an_entry_that_the_task_hides_from_the_policy_is_left_out(tmp_path):
    task = Toy({("privileged",): (4,), ("observation",): (6,)}, hidden=["privileged"])
    check(train(tmp_path, task, algorithm("iql")))


def test_the_dict_observation_of_vmas_football(tmp_path):
    task = VmasTask.FOOTBALL.get_from_yaml()
    task.config |= {"dict_obs": True, "observe_teammates": False}
    check(
        train(
            tmp_path,
            task,
            algorithm("iddpg"),
            deep_sets("mean"),
            deep_sets("mean"),
            off_policy_collected_frames_per_batch=4,
        ),
        group="agent_blue",
    )


def test_without_a_collector_the_order_of_entries_is_unknown(tmp_path):
    experiment = train(tmp_path, Toy(VECTORS), algorithm("iql"), collect_with_grad=True)
    with pytest.raises(rebuild.UnsupportedError, match="collect_with_grad"):
        rebuild.extract(experiment.folder_name)


def test_layers_with_buffers_act_as_in_evaluation_mode(tmp_path):
    # BenchMARL's collector cannot take such layers. An image and a vector have no order to be unsure of.
    norms = [{"num_features": channels} for channels in (4, 3)]
    model = cnn(cnn_norm_class=nn.BatchNorm2d, cnn_norm_kwargs=norms, mlp_layer_class=NoisyLinear)
    task = Toy({("observation", "own"): (3,), ("observation", "map"): (6, 7, 2)})
    experiment = train(tmp_path, task, algorithm("iql"), model, collect_with_grad=True)
    for source in (experiment.folder_name, experiment):
        with pytest.raises(rebuild.OptionError, match=r"(?s)policy\.eval\(\).*--accept randomness,rows"):
            rebuild.extract(source)
    accepted, _, _ = check(experiment, accept="randomness,rows")
    experiment.policy.eval()
    assert rebuild.extract(experiment).describe()["fingerprint"] == accepted.describe()["fingerprint"]
