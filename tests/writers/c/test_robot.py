"""The constants and types in the headers of a built-in controller."""

import json
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from rebuild import Policy
from rebuild.compose import layers
from rebuild.controller.description import INPUT_MEANINGS, Controller, Group, Target, Term
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import concat
from rebuild.writers import c
from tests.support.c_builds import PROGRAMS, STRICT, need, run, weights
from tests.support.graphs import bundle_of

PLAIN = "-DREBUILD_PORTABLE"
SIZES = {"base_ang_vel": 3, "base_quat_wxyz": 4, "command": 3, "joint_pos": 4, "joint_vel": 4}
ROBOT = Controller(
    period=0.005,
    motors=("hip", "spare", "wheel", "knee"),
    default_pose=(-0.1, None, 0.0, 0.3),
    stiffness=(100.0, None, 0.0, 150.0),
    damping=(2.0, 7.0, 0.5, 4.0),
    targets=(
        Target(motor=0, type="position"),
        Target(motor=2, type="velocity"),
        Target(motor=3, type="effort"),
    ),
)


def robot_bundle(sizes=SIZES, **changes):
    builder = Builder()
    x = concat([builder.observation("float32", (size,), ports.Box(), key=key) for key, size in sizes.items()])
    graph = builder.finish(layers.linear(x, *weights(np.random.default_rng(0), 3, x.size)), ports.Box())
    return replace(bundle_of(graph), controller=structs.replace(ROBOT, **changes))


def written(folder, name="policy", **changes):
    c.write(robot_bundle(**changes), folder, False, name)
    return folder


def header_text(folder):
    """policy.h with its comments unwrapped."""
    return re.sub(r"\s*\n \*\s+", " ", (folder / "policy.h").read_text())


def constants(folder):
    """As a C99 program sees them, in which trigraphs count."""
    need("cc")
    run("cc", "-std=c99", *STRICT, f"-I{folder}", PROGRAMS / "robot_constants.c", "-o", folder / "print")
    found = json.loads(run(folder / "print"))
    if "names" in found:
        found["names"] = [bytes.fromhex(name).decode() for name in found["names"]]
    return found


def compile_cpp(folder, code, compiler="c++"):
    need(compiler)
    command = compiler, "-std=c++17", *STRICT, f"-I{folder}", "-fsyntax-only", "-xc++", "-"
    return subprocess.run(command, input=code, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return written(tmp_path_factory.mktemp("robot") / "c")


def test_the_constants_are_in_the_motors_order(folder):
    found = constants(folder)
    assert len(set(found["types"])) == 3 and found.pop("types") == found.pop("codes")
    assert found == {
        "period": 0.005,
        "count": 4,
        "names": ["hip", "spare", "wheel", "knee"],
        "stiffness": [100, 0, 0, 150],
        "damping": [2, 7, 0.5, 4],
        "default_pose": [-0.1, 0, 0, 0.3],
        "motors": [0, 2, 3],
    }
    assert header_text(folder).count("does not drive motor 1.") == 2


def test_what_no_file_has_is_left_out(tmp_path):
    folder = written(tmp_path / "c", motors=(None,) * 4, stiffness=(100.0, 1.0, None, 150.0), damping=None)
    assert constants(folder).keys() & {"names", "stiffness", "damping", "default_pose"} == {"default_pose"}
    for missing in ("names the motors", "gives the stiffness of motor 2,", "gives the damping of any motor"):
        assert f"No file {missing}" in header_text(folder)
    defined = re.findall(r"> (\w+)\{\{?POLICY", (folder / "policy.hpp").read_text())
    assert defined == ["default_pose", "action_motors"]


def test_the_header_says_what_each_argument_is(tmp_path):
    scan = Term(name="Height scan", kind="input", size=2, function="task.mdp:scan */")
    sizes, observation = SIZES | {scan.name: 2}, (Group(name="policy", terms=(scan,)),)
    text = header_text(written(tmp_path / "c", sizes=sizes, observation=observation))
    for key, size in SIZES.items():
        assert f"{key} (in): float[{size}] {INPUT_MEANINGS[key]}." in text
    assert re.search(r"the key 'Height scan' A term that the caller computes.*task.mdp:scan \* /", text)
    assert "action (out): float[3] The joint targets of the driven motors" in text
    assert "observation" not in text.partition("int policy_act(")[0]


def test_a_controller_that_is_only_recorded_gives_no_constants(tmp_path):
    folder = written(tmp_path / "c", targets=None)
    assert "MOTOR" not in (folder / "policy.h").read_text() + (folder / "policy.hpp").read_text()


def test_a_header_with_other_targets_belongs_to_another_export(folder, tmp_path):
    other = written(tmp_path / "c", targets=ROBOT.targets[::-1])
    assert len({re.search(r"EXPORT_ID 0x\w+", header_text(each))[0] for each in (folder, other)}) == 2


def test_names_stay_text(tmp_path):
    names = (
        '", exit(1), "', "back\\", "*/ int /* //", "??/", "???=", "two\nlines\r\n#error", "\\x41", "\x01f00d",
        "\x017", "épaule 膝 🦿", "\u202e", "$name ${NAME} %s", "", "long " * 800,
    )  # fmt: skip
    changes = dict.fromkeys(("default_pose", "stiffness", "damping"))
    folder = written(tmp_path / "c", motors=(*names, "hip\0left"), **changes)
    assert constants(folder)["names"] == [*names, "hip\\x00left"]
    assert compile_cpp(folder, '#include "policy.hpp"\n').stderr == ""


@pytest.mark.slow
def test_the_cpp_loop_sends_each_motor_its_target_and_gains(folder, tmp_path):
    need("c++")
    sources = folder / "policy.c", PROGRAMS / "control_loop.cpp"
    run("c++", "-std=c++17", *STRICT, PLAIN, f"-I{folder}", "-xc++", *sources, "-o", tmp_path / "loop")
    sent = np.array([line.split() for line in run(tmp_path / "loop").splitlines()])
    assert (
        sent[:, [0, 2, 3]].tolist() == [["hip", "100", "2"], ["wheel", "0", "0.5"], ["knee", "150", "4"]] * 2
    )
    sensors = [0.1, 0.2, 0.3], [0.8, 0, 0.6, 0], [0.5, 0, 0], [1, 2, 3, 4], [-1, 0, 1, 2]
    expected, _ = Policy(robot_bundle()).predict(dict(zip(SIZES, map(np.float32, sensors), strict=True)))
    np.testing.assert_allclose(sent[:3, 1].astype(float), expected, atol=1e-5)


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_cpp_takes_a_sensor_only_under_its_own_type(folder, compiler):
    right = [
        "gyro, quat, command, pos, vel, action",
        "BaseAngVel{plain}, quat, Command{1, 0, 0}, JointPos{default_pose}, vel, plain",
    ]
    wrong = [
        "command, quat, gyro, pos, vel, action",
        "gyro, quat, command, vel, pos, action",
        "gyro, pos, command, quat, vel, action",
        "plain, quat, command, pos, vel, action",
        "gyro, quat, {1, 0, 0}, pos, vel, action",
        "BaseAngVel{command}, quat, command, pos, vel, action",
        "gyro, quat, command, pos, vel, command",
    ]
    code = """#include "policy.hpp"
        using namespace rebuild::policy;
        Policy policy; BaseAngVel gyro; BaseQuatWxyz quat; Command command; JointPos pos; JointVel vel;
        Action action; std::array<float, 3> plain;
    """
    calls = [*right, *wrong]
    for number, call in enumerate(calls):
        code += f'#line 1 "call{number}"\nResult f{number}() {{ return policy.act({call}); }}\n'
    errors = compile_cpp(folder, code, compiler).stderr
    assert {calls[int(n)] for n in re.findall(r"^call(\d+):1:\d+: error", errors, re.MULTILINE)} == set(wrong)


def test_two_controllers_share_a_program_whatever_their_inputs_are_called(tmp_path):
    written(
        tmp_path / "legs", "legs", sizes={"target_type": 1, "period": 1, "stiffness": 1, "motor_count": 1}
    )
    written(tmp_path / "arm", "arm", period=0.1)
    code = """#include "legs/legs.hpp"
        #include "arm/arm.hpp"
        static_assert(rebuild::legs::period == 0.005 && rebuild::arm::period == 0.1 && ARM_MOTOR_COUNT == 4);
    """
    assert compile_cpp(tmp_path, code).stderr == ""


@pytest.mark.parametrize("language", [("-std=c99",), ("-xc++", "-std=gnu++11")], ids=["C", "C++"])
def test_on_avr_unused_constants_take_no_memory_and_used_ones_can_stay_in_flash(folder, tmp_path, language):
    need("avr-gcc", "avr-size")

    def flash_and_ram(code):
        command = "avr-gcc", "-mmcu=atmega328p", "-O0", *STRICT, f"-I{folder}", "-xc", *language, "-c", "-"
        run(
            *command,
            "-o",
            tmp_path / "main.o",
            input=f'#include <avr/pgmspace.h>\n#include "policy.h"\n{code}',
        )
        text, data, bss = map(int, run("avr-size", tmp_path / "main.o").splitlines()[1].split()[:3])
        return text, data + bss

    assert flash_and_ram("") == (0, 0)
    assert flash_and_ram("extern const float kp[];\nconst float kp[] PROGMEM = POLICY_STIFFNESS;\n") == (
        16,
        0,
    )
