"""Brax checkpoints that cannot be read with certainty."""

import dataclasses
import functools
import json
import shutil

import jax
import numpy as np
import pytest

import rebuild
from tests.support.brax import DICT, PIXELS, SMALL_CNN, Agent, edit_config

pytestmark = pytest.mark.slow

GIVEN = {"activation": "swish", "normalize": True}
AGENTS = {
    "flat": lambda: Agent(),
    "dict": lambda: Agent(sizes=DICT),
    "twins": lambda: Agent(sizes={"state": (5,), "privileged_state": (5,)}),
    "normal": lambda: Agent(distribution_type="normal"),
    "dependent": lambda: Agent(distribution_type="normal", state_dependent_std=True),
    "vision": lambda: Agent(sizes=PIXELS, policy_obs_key="state", **SMALL_CNN),
    "sac": lambda: Agent("sac"),
    "apg": lambda: Agent("apg"),
    "ars": lambda: Agent("ars"),
    "bc": lambda: Agent("bc", DICT, policy_obs_key="state"),
}


@functools.cache
def agent(name):
    return AGENTS[name]()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: agent(name).save(tmp_path_factory.mktemp(name)))


@pytest.fixture
def step(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name), tmp_path / "step")


def refused(path, words, **options):
    with pytest.raises(rebuild.RebuildError, match=f"(?s){words}"):
        rebuild.extract(path, **options)


def test_one_refusal_lists_all_that_is_missing_and_writes_nothing(cli, tmp_path):
    status, _, error = cli("c", agent("twins").pickle(tmp_path))
    assert (status, [path.name for path in tmp_path.iterdir()]) == (1, ["params"])
    for words in (
        "--activation",
        "swish for PPO",
        "--no-normalize",
        "--obs-key with one of privileged_state, state",
    ):
        assert words in error


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("flat", GIVEN | {"obs_key": "state"}, "no Dict"),
        ("flat", GIVEN | {"no_normalize": True}, "contradict each other"),
        ("flat", GIVEN | {"obs_shape": (5,)}, "only to the images"),
        ("flat", GIVEN | {"channels_last": True}, "no image"),
        ("flat", GIVEN | {"outputs": "value"}, "action, mean, log_std"),
        (
            "dict",
            GIVEN | {"obs_key": "privileged_state"},
            r"takes 5 numbers from 'privileged_state', but .* has \[9\]",
        ),
        ("ars", GIVEN, "linear policy"),
        ("apg", GIVEN | {"outputs": "log_std"}, "may be APG's"),
        ("vision", GIVEN, "only its config records"),
    ],
)
def test_options_that_do_not_fit_a_pickle(name, options, words, tmp_path):
    refused(agent(name).pickle(tmp_path), words, **options)


@pytest.mark.parametrize(
    ("name", "edit", "options", "words"),
    [
        ("flat", {}, {"activation": "relu"}, "--activation contradicts .* 'silu'"),
        ("flat", {}, {"normalize": False}, "--no-normalize contradicts"),
        ("twins", {}, {"obs_key": "privileged_state"}, "--obs-key contradicts"),
        ("flat", {"without": ["activation"]}, {}, "needs --activation"),
        ("flat", {"encoder_sizes": [3]}, {}, "setting 'encoder_sizes'"),
        ("flat", {"policy_hidden_layer_sizes": [8, 7]}, {}, r"\[8, 7\].*\[8, 6\].*another run"),
        ("flat", {"distribution_type": "normal"}, {}, "distribution_type.*another run"),
        ("flat", {"normalise_channels": False}, {}, "no CNN"),
        ("flat", {"fields": {"action_size": 6}}, {}, "action_size = 6"),
        ("flat", {"fields": {"observation_size": 6}}, {}, "size of the observation"),
        ("flat", {"fields": {"normalize_observations": "false"}}, {}, "normalize_observations"),
        ("dict", {"fields": {"observation_size": {"state": [5]}}}, {}, "size of privileged_state"),
        ("sac", {"policy_network_layer_norm": True}, {}, "layer_norm.*another run"),
        ("normal", {"noise_std_type": "log"}, {}, "noise_std_type.*another run"),
        ("normal", {"state_dependent_std": True}, {}, "state_dependent_std.*another run"),
        ("dependent", {"without": ["noise_std_type"]}, {"outputs": "log_std"}, "depends on noise_std_type"),
        ("bc", {}, {}, "behaviour cloning"),
        ("vision", {"without": ["cnn_stride"]}, {}, "only its config records"),
        ("vision", {}, {"obs_shape": (9, 9, 2)}, "--obs-shape"),
        ("vision", {"cnn_padding": "CIRCULAR"}, {}, "padding 'CIRCULAR'"),
        ("vision", {"cnn_global_pool": "sum"}, {}, "pooling 'sum'"),
        ("vision", {"cnn_kernel_size": [3, 3]}, {}, "Conv_1.*another run"),
        (
            "vision",
            {"cnn_activation": {"__name__": "relu", "__module__": "mine"}},
            {},
            "name its cnn_activation",
        ),
    ],
)
def test_a_config_that_does_not_fit(name, edit, options, words, step):
    edit_config(folder := step(name), **edit)
    refused(folder, words, **options)


def test_the_wrong_file_as_a_config(step, tmp_path):
    config = edit_config(folder := step("flat"))
    refused(agent("ars").pickle(tmp_path), "one matrix of ARS", config=config)
    (tmp_path / "config.json").write_text('{"ctrl_dt": 0.02}')
    refused(folder, "describes the environment", config=tmp_path / "config.json")
    shutil.copy(config, folder / "sac_network_config.json")
    refused(folder, "several configs")
    config.write_text(config.read_text()[:50])
    refused(folder, "damaged JSON")


@pytest.mark.parametrize(
    "section", ["network_factory_kwargs", "normalize_observations", "observation_size", "action_size"]
)
def test_a_config_that_lacks_a_section(section, step, tmp_path):
    config = edit_config(folder := step("flat"))
    config.write_text(json.dumps({k: v for k, v in json.loads(config.read_text()).items() if k != section}))
    refused(folder, f"lacks {section}, which Brax always writes", **GIVEN)
    refused(agent("flat").pickle(tmp_path), section, config=config, **GIVEN)
    config.unlink()
    agent("flat").check(folder, **GIVEN)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ({"activation": "relu"}, {"normalize": True}, "activation = 's"),
        ({}, GIVEN | {"normalize": False}, "normalize_observations = True"),
    ],
)
def test_a_given_config_that_disagrees_with_the_folders_own(arguments, options, words, saved, tmp_path):
    (other := tmp_path / "other.json").write_text(json.dumps({"network_factory_kwargs": arguments}))
    refused(saved("flat"), f"{words}.*--accept config", config=other, **options)
    assert words in rebuild.extract(saved("flat"), config=other, accept="config", **options).notes[0]
    other.write_text(json.dumps({"network_factory_kwargs": {"activation": "swish"}}))
    assert agent("flat").check(saved("flat"), config=other, normalize=True).notes == ()


def test_a_renamed_config_is_found_and_that_of_something_else_is_not_read(step):
    config = edit_config(folder := step("flat"))
    config.rename(folder / "config.json")
    (folder / "env_config.json").write_text('{"cut short": ')
    agent("flat").check(folder)


@dataclasses.dataclass
class ClippedStatistics:
    mean: object
    std: object
    count: object
    summed_variance: object


def with_params(policy, **changes):
    return {"params": policy["params"] | changes}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda s, p, v: (ClippedStatistics(s.mean, s.std, 1, s.std), p),
            "ClippedStatistics, which is not Brax's own",
        ),
        (lambda s, p, v: (s, p, v, v), "part '3'"),
        (lambda s, p, v: (vars(s) | {"clip": 5.0}, p), "part 'clip'"),
        (lambda s, p, v: (s, {"policy": p, "encoder": v}), "part 'encoder'"),
        (lambda s, p, v: (s, p | {"batch_stats": {}}), "batch_stats"),
        (lambda s, p, v: (s, {"params": {"Dense_0": p["params"]["hidden_0"]}}), "not Brax's: Dense_0"),
        (lambda s, p, v: (s, with_params(p, gain=np.ones(3))), "does not explain: params.gain"),
        (lambda s, p, v: (s.replace(mean=s.mean[:4]), p), r"takes 5 numbers, but the observation has \[4\]"),
        (lambda s, p, v: (s.replace(std=s.std * 0), p), "deviations are not all positive"),
        (lambda s, p, v: (s, jax.tree.map(lambda x: x * np.nan, p)), "diverged"),
        (lambda s, p, v: jax.tree.map(lambda x: np.stack([x, x]), (s, p)), "not Brax's"),
    ],
)
def test_a_forks_tree(change, words, tmp_path, monkeypatch):
    monkeypatch.setattr(agent("flat"), "params", change(*agent("flat").params))
    refused(agent("flat").pickle(tmp_path), words, **GIVEN)


def test_a_deviation_that_has_no_logarithm(tmp_path, monkeypatch):
    statistics, policy, _ = agent("normal").params
    monkeypatch.setattr(
        agent("normal"), "params", (statistics, with_params(policy, std_param={"value": -np.ones(3)}))
    )
    refused(agent("normal").save(tmp_path), "at or below zero", outputs="log_std")


def test_verify_needs_a_folder_unpacked(cli, step):
    path = shutil.make_archive("run", "zip", step("flat"))
    assert "Unpack it" in cli("verify", path, "--against", path, "--trust-code")[2]
