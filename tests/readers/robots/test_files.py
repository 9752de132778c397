"""Runs that earlier releases saved, wherever and however users keep them."""

import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
import yaml

import rebuild
from tests.support.robots import RECORDED

LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
ONE_OF_EACH = ["rsl_rl-2.3.3-lstm", "rsl_rl-2.2.4", "rl_games-1.6.1-lstm", "skrl-1.1", "skrl-1.4.3-jax"]


@pytest.mark.parametrize("name", sorted(path.name for path in RECORDED.iterdir()))
def test_gives_the_recorded_actions(case, cli, monkeypatch, name):
    run = case(name)
    monkeypatch.chdir(run.folder)
    assert cli("extract", run.checkpoint, *run.arguments)[::2] == (0, "")
    run.check(rebuild.load("bundle"))


@pytest.mark.slow
def test_no_framework_is_imported():
    runs = [str(next(RECORDED.glob(f"{name}*"))) for name in ONE_OF_EACH]
    script = f"import sys, rebuild; list(map(rebuild.extract, {runs})); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "jax", "flax", "rsl_rl", "rl_games", "skrl"} & set(imported)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_each_way_to_give_a_run(case, tmp_path, monkeypatch, name):
    run = case(name)
    wanted = run.extract().describe()
    with zipfile.ZipFile(tmp_path / "windows.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in run.folder.rglob("*.*"):
            archive.writestr(str(path.relative_to(tmp_path)).replace("/", "\\"), path.read_bytes())
    zipped = shutil.make_archive(tmp_path / "flat", "zip", run.folder)
    for source in (run.folder, run.checkpoint.parent, tmp_path / "windows.zip", zipped):
        assert rebuild.extract(source).describe() == wanted
    monkeypatch.chdir(run.checkpoint.parent)
    assert rebuild.extract(".").describe() == wanted
    # A download cache keeps links to its files.
    blob = run.checkpoint.rename(tmp_path / "blob")
    (renamed := run.checkpoint.with_stem("walk")).symlink_to(blob)
    assert rebuild.extract(renamed.name).describe() == rebuild.extract(run.folder).describe() == wanted


@pytest.mark.parametrize(
    "name, latest, others",
    [
        (
            "rsl_rl-4",
            "model_10000.pt",
            ["model_950.pt", "policy.pt", "exported/policy.pt", "exported/model_99999.pt"],
        ),
        ("skrl-1.1", "agent_10000.pt", ["agent_950.pt"]),
        ("rl_games-1.6.1-lstm", "last_step2_frame_1000_rew_1.5.pth", ["last_step2_ep_95_rew_999.pth"]),
    ],
)
def test_the_highest_number_is_read_and_named(case, name, latest, others):
    run = case(name)
    (run.checkpoint.parent / "exported").mkdir()
    run.checkpoint.rename(run.checkpoint.with_name(latest))
    for other in others:
        (run.checkpoint.parent / other).write_text(LFS)
    run.check(policy := rebuild.extract(run.folder))
    assert f"{latest} was read." in policy.notes[0]
    assert ("give its path: policy.pt" in policy.notes[0]) == ("policy.pt" in others)


@pytest.mark.parametrize(
    "name, best, last, words",
    [
        ("rl_games-1.6.1-lstm", "robot.pth", "last_robot_ep_900_rew_41.5.pth", "(reward 41.5)"),
        ("rl_games-1.6.1-lstm", "robot.pth", "last_robot_ep_900_rew__-3.5_.pth", "(reward -3.5)"),
        ("rl_games-1.6.1-lstm", "robot.pth", "last_robotep900rew[2.].pth", "robot.pth (reward 97.5)"),
        ("rl_games-1.6.1-lstm", "last_a_ep_5_rew_1.pth", "last_b_ep_900_rew_1.pth", "several runs"),
        ("skrl-1.1", "best_agent.pt", "agent_9000.pt", "both a best"),
        ("skrl-1.4.3-jax", "best_agent.pickle", "agent_9000.pickle", "both a best"),
        ("rsl_rl-4", "model_best.pt", "model_9000.pt", "both a best"),
        ("rsl_rl-4", "best_model.pt", "model_9000.pt", "both a best"),
    ],
)
def test_the_last_checkpoint_is_not_taken_beside_a_rival(case, tmp_path, name, best, last, words):
    run = case(name)
    if name.startswith("rl_games"):
        run.edit(lambda saved: saved.update(last_mean_rewards=np.float32(97.5)))
    chosen = run.checkpoint.rename(run.checkpoint.with_name(best))
    shutil.copy(chosen, chosen.with_name(last))
    for source in (run.folder, chosen.parent, shutil.make_archive(tmp_path / "all", "zip", run.folder)):
        with pytest.raises(rebuild.OptionError, match="Give the path") as caught:
            rebuild.extract(source)
        assert all(part in caught.value.problem for part in (best, last, words))
    run.check(rebuild.extract(chosen))


def test_several_runs_or_checkpoints_with_no_number(case, tmp_path):
    run = case("rsl_rl-4")
    shutil.copytree(run.folder, tmp_path / "later")
    with pytest.raises(rebuild.OptionError, match="several runs: run, later"):
        rebuild.extract(tmp_path)
    shutil.copy(run.checkpoint.rename(run.folder / "a.pt"), run.folder / "b.pt")
    with pytest.raises(rebuild.OptionError, match=r"several checkpoints: a\.pt, b\.pt"):
        rebuild.extract(run.folder)


@pytest.mark.parametrize("file", ["model_1499.pt", "params/agent.yaml"])
def test_a_git_lfs_pointer(case, file):
    run = case("rsl_rl-4")
    (run.folder / file).write_text(LFS)
    with pytest.raises(rebuild.CheckpointError, match=r"Git LFS pointer.*\n.*git lfs pull"):
        rebuild.extract(run.folder)


def test_other_torch_files_are_not_taken_for_a_run(tmp_path):
    torch.save(
        {"model_state_dict": {"actor.0.weight": torch.ones(2, 2)}, "epoch": 3}, tmp_path / "model_3.pt"
    )
    with pytest.raises(rebuild.UnsupportedError, match="only a state_dict"):
        rebuild.extract(tmp_path / "model_3.pt")
    (tmp_path / "model_3.pt").rename(tmp_path / "notes.pt").write_text("text")
    with pytest.raises(rebuild.CheckpointError, match="a folder with no checkpoint"):
        rebuild.extract(tmp_path)


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("---\n# A run, café\n" + text.replace("\n", "  # why\n")).encode(),
        lambda text: yaml.dump(yaml.safe_load(text), default_flow_style=True, sort_keys=False).encode(),
        lambda text: text.replace("true", "True").replace("null", "~").replace("0.01", "1e-2").encode(),
        lambda text: ("scaler: &s {epsilon: 0.01}\n" + text.replace("epsilon: 0.01", "<<: *s")).encode(),
    ],
)
def test_a_config_as_people_type_it(case, retyped):
    run = case("skrl-1.4.3-separate")
    run.config.write_bytes(retyped(run.config.read_text()))
    run.check(run.extract())


def test_a_config_from_elsewhere_brings_its_env_yaml_and_a_strangers_is_passed_over(case, tmp_path):
    run = case("rsl_rl-4")
    wanted = run.extract().describe()
    (run.folder / "params").rename(tmp_path / "kept")
    (run.folder / "config.yaml").write_text("wandb_version: 1")
    assert run.extract(config=tmp_path / "kept" / "agent.yaml").describe() == wanted
    run.check(run.extract(activation="mish"))
    (run.folder / "config.yaml").write_text("num_steps_per_env: 24")
    with pytest.raises(rebuild.CheckpointError, match="lacks `algorithm`"):
        run.extract(activation="mish")


def test_an_export_is_never_written_over_a_run(case, cli):
    run = case("rsl_rl-4")
    status, _, error = cli("c", run.checkpoint, "-o", run.folder, "--force")
    assert (status, "checkpoint" in error) == (1, True)


def test_a_forks_tensors_can_be_listed_for_a_descriptor(case, cli):
    run = case("rsl_rl-4").edit(lambda saved: saved.update(estimator={"0.weight": torch.ones(2, 3)}))
    status, printed, _ = cli("inspect", run.checkpoint)
    assert status == 0
    assert "estimator.0.weight" in printed


@pytest.mark.parametrize("variance", [np.nan, -1, 1e300])
def test_diverged_statistics_are_refused(case, variance):
    run = case("rl_games-1.6.1-lstm").edit(
        lambda saved: saved["model"]["running_mean_std.running_var"].fill_(variance)
    )
    with pytest.raises(rebuild.CheckpointError, match="NaN"):
        run.extract()
