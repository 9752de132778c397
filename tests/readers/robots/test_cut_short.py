"""Configs that lack a part: each is refused, or gives the action of the whole one."""

import contextlib

import pytest
import yaml

import rebuild
from tests.support.robots import assert_close, doubted, dump, rsl_rl_runner

RSL_2, RSL_3, RSL_4, GAMES, SKRL = (
    "rsl_rl-2.3.3-lstm", "rsl_rl-3.0.1", "rsl_rl-4", "rl_games-1.6.1-lstm", "skrl-1.4.3-separate",
)  # fmt: skip


def fingerprints(run, path, cuts, **options):
    """Of all that is not refused, as the file is replaced by each of `cuts`."""
    found = set()
    for cut in cuts:
        path.write_bytes(cut)
        with contextlib.suppress(rebuild.RebuildError):
            found.add(run.extract(**options).describe()["fingerprint"])
    return found


def at_each_line(path):
    lines = path.read_bytes().splitlines(keepends=True)
    return [b"".join(lines[:count]) for count in range(len(lines) + 1)]


@pytest.mark.parametrize("name", [RSL_2, RSL_4, "rsl_rl-6.1.0-sac", GAMES, SKRL, "skrl-1.1"])
def test_agent_yaml_at_each_line(case, name):
    run = case(name)
    if name == GAMES:  # The setting that is lost most easily: late in its section, and with a default.
        run.set("params.config.train_dir", ...).set("params.config.clip_actions", False)
        run.set("params.config.train_dir", "runs")
    whole = run.extract().describe()["fingerprint"]
    assert fingerprints(run, run.config, at_each_line(run.config)) == {whole}


def test_env_yaml_of_a_camera_at_each_line(case):
    run = case("skrl-1.4.3-camera")
    whole, path = run.extract().describe()["fingerprint"], run.folder / "params" / "env.yaml"
    assert fingerprints(run, path, at_each_line(path)) == {whole}


def test_cfgs_pkl(case):
    run = case("rsl_rl-2.2.4")
    data = (path := run.folder / "cfgs.pkl").read_bytes()
    assert not fingerprints(run, path, (data[:size] for size in range(0, len(data), 37)), activation="tanh")


@pytest.mark.parametrize(
    "name, setting",
    [
        (RSL_2, "algorithm.class_name"),
        (RSL_2, "policy.class_name"),
        (RSL_2, "num_steps_per_env"),
        (RSL_4, "obs_groups"),
        (RSL_4, "critic"),
        (GAMES, "params.config"),
        (GAMES, "params.algo"),
        (GAMES, "params.config.normalize_input"),
        (GAMES, "params.config.reward_shaper"),
        (GAMES, "params.network.mlp.activation"),
        (GAMES, "params.network.space.continuous.mu_activation"),
        (GAMES, "params.network.rnn.layers"),
        (SKRL, "agent"),
        (SKRL, "trainer"),
        (SKRL, "models.value"),
    ],
)
def test_a_setting_that_the_library_requires(case, name, setting):
    with pytest.raises(rebuild.CheckpointError, match=f"{setting} in agent.yaml is missing, and"):
        case(name).set(setting, ...).extract()


@pytest.mark.parametrize("setting", ["memory", "agent.class", "trainer.class", "models.policy.class"])
def test_what_only_skrl_2_requires(case, setting):
    run = case(SKRL).set(setting, ...)
    run.check(run.extract())
    with pytest.raises(rebuild.CheckpointError, match=f"{setting} in agent.yaml is missing, and"):
        run.set("agent.gae_lambda", 0.95).extract()


def test_rl_games_config_without_what_training_had(case):
    run = case(GAMES).set("params.config.critic_coef", ...)
    run.check(doubted("config", "critic_coef in agent.yaml is missing", run.folder))
    run.check(run.set("params.config.clip_actions", True).extract())


def test_isaac_labs_config_for_rsl_rl_without_its_clip(case):
    run = case(RSL_4).set("clip_actions", ...)
    dump(run.folder / "params" / "env.yaml", {"scene": {}, "observation_space": 9})
    run.check(doubted("config", "clip_actions in agent.yaml is missing", run.folder))


@pytest.mark.parametrize(
    "name, sections", [(RSL_3, ["policy", "algorithm"]), (RSL_4, ["actor", "critic", "algorithm"])]
)
def test_a_config_that_was_saved_after_the_runner_took_its_class_names(case, name, sections):
    run = case(name)
    for section in sections:
        run.set(f"{section}.class_name", ...)
    run.check(run.extract())


@pytest.mark.parametrize("rest", [{}, {"action_range": [-2.0, 2.0]}])
def test_a_head_that_only_its_lost_class_name_shows(tmp_path, rest):
    head = {"class_name": "BetaDistribution"} | rest
    actor = {"class_name": "MLPModel", "hidden_dims": [8], "activation": "elu", "distribution_cfg": head}
    runner, obs = rsl_rl_runner(tmp_path, actor)
    config = yaml.safe_load((path := tmp_path / "params" / "agent.yaml").read_text())
    for section in (config["actor"]["distribution_cfg"], *map(config.get, ("actor", "critic", "algorithm"))):
        del section["class_name"]
    dump(path, config)
    with pytest.raises(rebuild.OptionError, match=r"distribution_cfg\.class_name in agent\.yaml is missing"):
        rebuild.extract(tmp_path)
    config["actor"]["distribution_cfg"] = head
    dump(path, config)
    action, _ = rebuild.extract(tmp_path).predict(obs["policy"].numpy())
    assert_close(action, runner.get_inference_policy()(obs))
