import pytest
import torch
from benchmarl.algorithms import EnsembleAlgorithmConfig
from benchmarl.environments import PettingZooTask, VmasTask
from benchmarl.models import EnsembleModelConfig
from torch import nn

from tests.readers.benchmarl.oracle import algorithm, check, checkpoint_of, has_confirmed_bounds, mlp, train
from tests.readers.benchmarl.toy import BOUNDS, Toy
from tests.readers.torchrl.oracle import assert_same

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["mappo", "ippo", "masac", "isac"])
def test_a_gaussian_policy(name, tmp_path):
    config = algorithm(name, scale_mapping="exp" if name == "ippo" else "biased_softplus_1.0")
    experiment = train(tmp_path, Toy(), config, share_policy_params=name.startswith("m"))
    rebuilt, got, expected = check(experiment, outputs="mean,log_std", **BOUNDS)
    assert_same(got["mean"], expected["loc"])
    assert_same(got["log_std"], expected["scale"].log())
    assert has_confirmed_bounds(rebuilt) and not rebuilt.notes


def test_a_gaussian_policy_without_tanh_needs_no_bounds(tmp_path):
    rebuilt, _, _ = check(train(tmp_path, Toy(), algorithm("isac", use_tanh_normal=False)))
    assert any("not bounded" in note for note in rebuilt.notes)


@pytest.mark.parametrize(("name", "tanh"), [("maddpg", True), ("iddpg", False)])
def test_a_ddpg_policy(name, tanh, tmp_path):
    check(train(tmp_path, Toy(), algorithm(name, use_tanh_mapping=tanh)), **BOUNDS)


@pytest.mark.parametrize(
    ("name", "masked"),
    [
        ("mappo", True),
        ("ippo", False),
        ("masac", False),
        ("isac", True),
        ("qmix", True),
        ("vdn", False),
        ("iql", True),
    ],
)
def test_a_discrete_policy(name, masked, tmp_path):
    experiment = train(tmp_path, Toy(masked=masked), algorithm(name), prefer_continuous_actions=False)
    _, got, expected = check(experiment, outputs="action,scores")
    scores = expected["logits" if "logits" in expected else "action_value"]
    allowed = expected["action_mask"] if masked else torch.ones_like(scores, dtype=torch.bool)
    assert_same(got["scores"][allowed.numpy()], scores[allowed])
    assert abs(got["scores"]).max() < 100


def test_sac_takes_a_masked_action_where_all_others_score_below_minus_18(tmp_path):
    experiment = train(tmp_path, Toy(masked=True), algorithm("masac"), prefer_continuous_actions=False)
    saved = torch.load(checkpoint_of(experiment), weights_only=False)
    saved["loss_team"]["actor_network_params.module.0.mlp.params.2.bias"] -= 18
    torch.save(saved, checkpoint_of(experiment))
    experiment.losses["team"].load_state_dict(saved["loss_team"])
    _, _, expected = check(experiment)
    assert not expected["action_mask"].gather(-1, expected["action"][..., None]).all()


def test_each_group_of_an_ensemble_has_its_own_algorithm_and_model(tmp_path):
    task = VmasTask.SIMPLE_SPEAKER_LISTENER.get_from_yaml()
    algorithms = EnsembleAlgorithmConfig({"speaker": algorithm("isac"), "listener": algorithm("iddpg")})
    models = EnsembleModelConfig(
        {"speaker": mlp(), "listener": mlp(num_cells=[5, 4], activation_class=nn.ReLU)}
    )
    experiment = train(tmp_path, task, algorithms, models)
    for group in ("speaker", "listener"):
        check(experiment, group=group)


def test_a_pettingzoo_task(tmp_path):
    task = PettingZooTask.SIMPLE_PUSH.get_from_yaml()
    check(train(tmp_path, task, algorithm("masac"), off_policy_n_envs_per_worker=1), group="adversary")
