"""Controllers against the steps that the real stacks recorded, and what a bundle keeps of them."""

import json

import pytest

import rebuild
from tests.support.controllers import ISAAC_LAB, MJLAB, PHASE, RECORDED, WHEELS, WRITTEN


@pytest.mark.parametrize("name", sorted(path.name for path in RECORDED.iterdir()))
def test_it_gives_the_recorded_targets(robot, name, tmp_path):
    run = robot(name)
    run.extract().save(tmp_path / "bundle")
    run.check(rebuild.load(tmp_path / "bundle"))


def test_the_description_has_the_motors_and_their_targets(robot):
    described = robot(WHEELS).extract().describe()["controller"]
    assert described["period"] == 0.02
    assert described["motors"] == ["wheel_r", "knee_r", "hip_r", "tail", "hip_l", "knee_l", "wheel_l"]
    assert described["stiffness"] == [0, 30, 30, 30, 30, 30, 0]
    assert described["default_pose"] == [0, -0.8, 0.4, 0.2, 0.4, -0.9, 0]
    types = ["velocity", *["position"] * 4, "velocity"]
    assert described["targets"] == [
        {"motor": x, "type": y} for x, y in zip([0, 1, 2, 4, 5, 6], types, strict=True)
    ]


def test_what_no_file_has_is_none(robot):
    described = robot("written-playground").extract().describe()["controller"]
    assert described["stiffness"] is described["damping"] is described["clip_action"] is None


def test_inspect_words_it_and_keeps_names_as_text(robot, cli):
    run = robot(WHEELS)
    run.replace(run.controller, "tail, hip_l", 'tail, "\\e[2J", hip_l').extract().save("bundle")
    status, printed, _ = cli("inspect", "bundle")
    assert status == 0
    assert "The motors, in the hardware's order: wheel_r, knee_r, hip_r, tail, \\x1b[2J, hip_l" in printed
    assert "foot_load (an input: walker.mdp:foot_load, 5 numbers, clip [-0.6, 0.6], then scale 3" in printed
    assert "No action gives a position to tail. Training held such a joint at 0" in printed
    assert "whether `joints` is in the simulator's order" in printed


def test_a_reset_that_sets_the_targets_leaves_idle_joints_in_the_pose(robot):
    run = robot(WHEELS)
    run.replace(
        run.env, "params: {}\n    mode: reset", "params: {reset_joint_targets: true}\n    mode: reset"
    )
    assert not run.extract().describe()["controller"]["idles_at_zero"]


def test_a_changed_gain_is_another_bundle_and_an_edited_one_does_not_open(robot, tmp_path):
    run = robot(WRITTEN)
    (policy := run.extract()).save(tmp_path / "bundle")
    other = run.replace(run.controller, "damping: 2", "damping: 3").extract()
    assert other.describe()["fingerprint"] != policy.describe()["fingerprint"]
    path = tmp_path / "bundle" / "architecture.json"
    saved = json.loads(path.read_text())
    for change, words in [
        ({"damping": [3, 3, 3, 3]}, "was edited"),
        ({"damping": [2]}, "values for each motor"),
        ({"joint_motors": [9]}, "names motor 9"),
    ]:
        path.write_text(json.dumps(saved | {"controller": saved["controller"] | change}))
        with pytest.raises(rebuild.BundleError, match=words):
            rebuild.load(path.parent)
    path.write_text(
        json.dumps(saved | {"controller": saved["controller"] | {"targets": []}, "graph_sha256": None})
    )
    with pytest.raises(rebuild.BundleError, match="targets are not its action"):
        rebuild.load(path.parent)


def test_an_export_reads_back_with_its_controller_and_takes_no_second(robot):
    run = robot(ISAAC_LAB)
    (policy := run.extract()).export(run.folder.parent / "ours.onnx")
    (run.folder.parent / "ours.onnx").replace(run.checkpoint)
    run.check(again := rebuild.extract(run.checkpoint))
    assert again.describe()["controller"] == policy.describe()["controller"]
    with pytest.raises(rebuild.OptionError, match="built in already"):
        run.extract()
    with pytest.raises(rebuild.OptionError, match="--action-scale does not apply"):
        rebuild.extract(run.checkpoint, action_scale=2)


def test_verify_takes_a_recording_and_no_checkpoint(robot, cli):
    run = robot(PHASE)
    run.extract().save("bundle")
    status, _, error = cli("verify", "bundle", "--against", run.checkpoint)
    assert status == 1
    assert "has a controller built in" in error
    assert cli("verify", "bundle", "--against", run.folder / "expected.npz")[0] == 0


@pytest.mark.parametrize("name", [ISAAC_LAB, MJLAB, PHASE])
def test_no_cut_of_a_record_gives_another_action(robot, name):
    run = robot(name)
    path = run.deploy if name == PHASE else run.env
    lines, refused = path.read_text().splitlines(keepends=True), 0
    start = lines.index("actions:\n")
    for count in range(start - 1, min(start + 24, len(lines)) if name != PHASE else len(lines), 2):
        path.write_text("".join(lines[:count]))
        try:
            policy = run.extract()
        except rebuild.RebuildError:
            refused += 1
        else:
            run.check(policy)
    assert refused > 3
