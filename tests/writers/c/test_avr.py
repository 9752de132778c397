"""The C code on AVR, built as Arduino's IDE builds it and run in simavr."""

import ctypes
import itertools
import re
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3

import rebuild
from rebuild import bundle
from rebuild.compose import activations, layers
from rebuild.graph import ops, ports, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import apply, computed, concat, constant, elementwise, gather, matmul, take_along
from rebuild.writers import c
from tests.support.baselines import assert_same, make_model
from tests.support.c_builds import PROGRAMS, STRICT, every_op, float16, need, run, weights, written
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

UNO, MEGA, MOST_RAM = "atmega328p", "atmega2560", "atmega1284p"
IDE = ("-Os", "-flto", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections")
C, CPP = ("-std=gnu11",), ("-x", "c++", "-std=gnu++11")
ARDUINO = Path("/usr/share/arduino/hardware/arduino/avr")


@pytest.fixture(autouse=True)
def tools():
    need("avr-gcc", "avr-size", "simavr")


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    """SB3's default policy, its folder, and what the export printed."""
    model, folder = make_model(sb3.PPO, "MlpPolicy", gym.make("CartPole-v1")), tmp_path_factory.mktemp("uno")
    model.save(folder / "model.zip")
    rebuild.extract(folder / "model.zip").save(folder / "bundle")
    return model, folder, c.write(bundle.load(folder / "bundle"), folder, True)


def build(folder, chip, *more, language=C):
    compiler = ("avr-gcc", f"-mmcu={chip}", *IDE, *STRICT, f"-I{folder}")
    run(*compiler, *language, "-c", folder / "policy.c", "-o", folder / "policy.o")
    run(*compiler, *C, PROGRAMS / "avr.c", folder / "policy.o", *more, "-o", folder / "avr.elf", "-lm")
    return folder / "avr.elf"


def serial_lines(image, chip):
    command = ["simavr", "-m", chip, "-f", "16000000", image]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=20)
    return re.findall(r"\x1b\[32m(.*?)\.+(?:\n|\x1b)", done.stdout)


def simulate(image, chip):
    return np.uint32([int(line, 16) for line in serial_lines(image, chip)])


def act(folder, chip, obs, *more):
    """The status and the action's bits for each observation, from a build that passed its self-test."""
    listed = ",".join(map(hex, np.float32(obs).view(np.uint32).flat))
    failure, _, *words = simulate(build(folder, chip, f"-DOBSERVATIONS={listed}", *more), chip)
    assert failure == 0
    rows = np.reshape(words, (len(obs), -1))
    return rows[:, 0], rows[:, 1:]


def sections(file):
    """The bytes of each kind of section. On most chips .data and .rodata both end up in RAM."""
    sizes = dict.fromkeys(("text", "progmem", "rodata", "data", "bss"), 0)
    for kind, size in re.findall(rf"^\.({'|'.join(sizes)})\S*\s+(\d+)", run("avr-size", "-A", file), re.M):
        sizes[kind] += int(size)
    return sizes


def dense(*sizes):
    rng, builder = np.random.default_rng(0), Builder()
    x = builder.observation("float32", sizes[:1], ports.Box(-1, 1))
    for size in sizes[1:]:
        x = activations.tanh(layers.linear(x, *weights(rng, size, x.size)))
    return builder.finish(x)


def test_cartpole_acts_on_an_uno_as_in_sb3_and_refuses_nan(cartpole):
    model, folder, _ = cartpole
    obs = np.random.default_rng(0).normal(size=(16, 4)).astype("f")
    expected = model.predict(obs, deterministic=True)[0]
    assert set(expected) == {0, 1}
    status, actions = act(folder, UNO, [*obs, [0, np.nan, 0, 0]])
    assert status.tolist() == [0] * 16 + [1]
    assert actions[:-1, 0].tolist() == expected.tolist()


@pytest.mark.parametrize(("chip", "flash"), [(UNO, "progmem"), ("attiny3217", "rodata")])
def test_the_printed_flash_is_true_and_no_constant_is_in_ram(cartpole, chip, flash):
    """The ATtiny3217 stands for the chips whose flash is mapped into memory, where .rodata stays in it."""
    _, folder, printed = cartpole
    stored, examples, _ = (int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", printed))
    run("avr-gcc", f"-mmcu={chip}", "-Os", "-c", "policy.c", cwd=folder)
    found = {kind: size for kind, size in sections(folder / "policy.o").items() if size and kind != "text"}
    assert found == {flash: stored + examples}


def test_the_printed_ram_is_true_and_the_stack_is_small(cartpole):
    _, folder, printed = cartpole
    image = build(folder, UNO)
    assert f"RAM: {sections(image)['bss']:,} bytes" in printed
    assert 0 < simulate(image, UNO)[1] < 200


def test_the_sketch_of_the_docs_fits_an_uno_and_acts(cartpole, tmp_path):
    need("avr-g++", ARDUINO)
    model, folder, _ = cartpole
    (sketch,) = re.findall(
        r"```cpp\n(.*?)```", (ROOT / "docs" / "targets" / "arduino.md").read_text(), re.DOTALL
    )
    (tmp_path / "sketch.cpp").write_text(f"""
        #include <Arduino.h>
        #include <avr/sleep.h>
        #define loop first_loop
        {sketch}
        #undef loop
        void loop() {{ first_loop(); Serial.flush(); cli(); sleep_mode(); }}
    """)
    core = ARDUINO / "cores" / "arduino"
    flags = [f"-mmcu={UNO}", "-DF_CPU=16000000L", *IDE, f"-I{core}", f"-I{ARDUINO}/variants/standard"]
    run("avr-gcc", *flags, *C, "-c", folder / "policy.c", core / "wiring.c", core / "hooks.c", cwd=tmp_path)
    parts = [core / f"{name}.cpp" for name in ("main", "abi", "Print", "HardwareSerial", "HardwareSerial0")]
    flags += ["-std=gnu++11", "-fno-exceptions", "-fno-threadsafe-statics", f"-I{folder}"]
    run("avr-g++", *flags, "sketch.cpp", *parts, "policy.o", "wiring.o", "hooks.o", cwd=tmp_path)

    sizes = sections(tmp_path / "a.out")
    assert sizes["text"] + sizes["data"] <= 32256
    action = model.predict(np.float32(re.search(r"= \{(.*)\};", sketch)[1].split(",")), deterministic=True)[0]
    (line,) = serial_lines(tmp_path / "a.out", UNO)
    assert re.fullmatch(rf"Action {action} in \d+ us", line)


def every_layout():
    """Each linear kernel, with floats and with float16, and constants where a computed value is usual."""
    rng, builder = np.random.default_rng(0), Builder()
    x = builder.observation("float32", (15,), ports.Box(-2, 2), key="x")
    index = builder.observation("int64", (2,), ports.MultiDiscrete((5, 5)), key="index")
    wide = activations.relu(layers.linear(x, *float16(rng, 70, 15)))
    sparse = activations.relu(layers.linear(wide, *float16(rng, 130, 70)))
    block, rows = computed(constant(weights(rng, 5, 6)[0])), sparse.slice(0, 128).reshape(4, 32)
    further = {
        "narrow": layers.linear(sparse, *float16(rng, 8, 130)),
        "sparse": layers.linear(wide, *weights(rng, 9, 70)),
        "plain": layers.linear(x, *weights(rng, 67, 15)),
        "tiles": layers.linear(rows, *float16(rng, 32, 32)),
        "table": gather(float16(rng, 205, 5)[0], index),
        "queries": layers.linear(activations.tanh(block), *weights(rng, 3, 6)),
        "keys": matmul(x.reshape(3, 5), block),
        "turned": x.slice(0, 5) + block.transpose(1, 0),
        "column": x.reshape(5, 3) * weights(rng, 5, 1)[0],
        "taken": take_along(block, index.reshape(2, 1), 0),
    }
    return builder.finish(layers.linear(wide, *weights(rng, 3, 70)), None, further)


def groups():
    """As many ops as a chip's RAM holds. The cases of `linear` are too large: see `every_layout`."""
    kinds, starts = (
        [kind for kind in ops.OPS if kind != "linear"],
        ("max_pool2d", "relu", "div", "reduce_sum", "concat", "take_along"),
    )
    edges = [0, *map(kinds.index, starts), len(kinds)]
    return [tuple(kinds[start:stop]) for start, stop in itertools.pairwise(edges)]


@pytest.mark.parametrize("kinds", groups(), ids=lambda kinds: f"{kinds[0]}-{kinds[-1]}")
def test_every_op_passes_the_self_test(tmp_path, kinds):
    """The groups with most outputs are those that avr-gcc miscompiles, unless the callers are unoptimised."""
    image = build(written(every_op(kinds), tmp_path), MOST_RAM)
    assert simulate(image, MOST_RAM)[0] == 0
    assert sections(image)["data"] == 0


def test_every_layout_of_constants_passes_as_cpp_within_the_ram_that_is_checked_for(tmp_path):
    image = build(written(every_layout(), tmp_path), MEGA, language=CPP)
    failure, stack = simulate(image, MEGA)
    assert (failure, sections(image)["data"]) == (0, 0)
    allowed = re.search(r"about (\d+) bytes of RAM", (tmp_path / "policy.c").read_text())[1]
    assert sections(image)["bss"] + stack <= int(allowed)


def many_reads():
    builder = Builder()
    x = builder.observation("float32", (2, 2), ports.Box(-1, 1))
    for step in range(70):
        x = x * np.float32([[1], [1 + step / 4096]])
    return builder.finish(x)


def many_shapes():
    rng, builder = np.random.default_rng(0), Builder()
    x = builder.observation("float32", (2, 2), ports.Box(-1, 1))
    for size in range(3, 23):
        x = layers.linear(x, *weights(rng, size, x.shape[-1]))
    return builder.finish(x)


@pytest.mark.parametrize("graph", [many_reads, many_shapes])
def test_the_ram_that_is_checked_for_grows_with_the_steps(tmp_path, graph):
    image = build(written(graph(), tmp_path), MEGA, "-Wl,--no-gc-sections")
    (failure, stack), sizes = simulate(image, MEGA), sections(image)
    allowed = re.search(r"about (\d+) bytes of RAM", (tmp_path / "policy.c").read_text())[1]
    assert failure == 0
    assert sizes["data"] + sizes["bss"] + stack <= int(allowed)


def test_the_simulator_runs_a_narrow_layer_rightly(tmp_path):
    """Here simavr 1.6 would skip one instruction too many, if the kernel rounded a length up by dividing."""
    assert simulate(build(written(dense(8, 4, 70, 3), tmp_path), UNO), UNO)[0] == 0


def test_large_angles_whole_powers_and_small_erf_are_right(tmp_path):
    builder = Builder()
    x = builder.observation("float32", (4,), ports.Box(1, 2))
    angle, base, exponent, small = (x.slice(i, i + 1) for i in range(4))
    results = [apply(ops.Sin, angle), apply(ops.Cos, angle), apply(ops.Erf, small) / small]
    graph = builder.finish(concat([elementwise(ops.Pow, base, exponent), *results]))
    obs = np.float32([[3e7, 3, 2, 1e-6], [-8e8, -7, 5, -1e-4], [5e6, 49, 0.5, 0.24], [1, 4, -3, -0.26]])
    statuses, bits = act(written(graph, tmp_path), UNO, [*obs, [1e12, 1, 1, 1]])
    assert statuses.tolist() == [0, 0, 0, 0, 1]
    actions = bits[:-1].view(np.float32)
    assert actions[:, 0].tolist() == [9, -16807, 7, 1 / 64]
    assert_same(actions[:, 1:], reference.run(graph, [obs])[0][:, 1:])


def test_a_seed_draws_the_same_noise_as_on_this_machine(tmp_path):
    need("cc")
    builder, expected = Builder(), np.zeros(50, np.float32)
    graph = builder.finish(builder.observation("float32", (1,), ports.Box()) + builder.noise((50,), "normal"))
    run("cc", "-DREBUILD_PORTABLE", "-shared", "-fPIC", "policy.c", "-lm", cwd=written(graph, tmp_path))
    draw = ctypes.CDLL(str(tmp_path / "a.out")).policy_draw_noise
    draw(ctypes.byref(ctypes.c_uint64(0)), ctypes.c_void_p(expected.ctypes.data))
    assert_same(act(tmp_path, UNO, [[0]])[1].view(np.float32)[0], expected)


def test_weights_that_other_data_pushes_out_of_reach_give_an_error_and_no_action(tmp_path):
    """The linker puts sections that are named .progmem.gcc* before all other data."""
    folder = written(dense(4, 70, 3), tmp_path)

    def pushed(size):
        (tmp_path / "other.s").write_text(
            f'.section .progmem.gcc_other, "a"\n.global other\nother: .skip {size}\n'
        )
        flags = tmp_path / "other.s", "-Wl,--undefined=other", "-DOBSERVATIONS=0,0,0,0"
        return simulate(build(folder, MEGA, *flags), MEGA)

    failure, _, status, *action = pushed(61_000)
    assert (failure, status) == (0, 0) and all(action)
    failure, _, status, *action = pushed(64_000)
    assert (failure, status) == (1, 3) and not any(action)


def long_broadcast():
    builder = Builder()
    x = builder.observation("float32", (2,), ports.Box(-1, 1))
    return builder.finish(x.broadcast(40_000, 2).max(0))


@pytest.mark.parametrize(
    ("graph", "chip", "file", "words"),
    [
        (lambda: dense(64, 128), MEGA, "policy.c", "an array of 32768 bytes"),
        (long_broadcast, MEGA, "policy.c", "an array of 320000 bytes"),
        (lambda: dense(64, 64, 64), UNO, "policy.c", "33280 bytes of weights"),
        (lambda: dense(64, 64, 64, 64, 64), MEGA, "policy.c", "must fit the first 64 kB"),
        (lambda: dense(2, 450, 1), UNO, "policy.c", "bytes of RAM, which this chip does not have"),
        (lambda: dense(2, 2), UNO, "policy.hpp", "Include policy.h"),
    ],
)
def test_what_the_chip_cannot_run_does_not_compile_and_says_why(tmp_path, graph, chip, file, words):
    command = ["avr-gcc", f"-mmcu={chip}", "-E", written(graph(), tmp_path) / file]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and re.search(f"#error.*{words}", done.stderr)


def test_tiled_layers_compile_without_a_warning_at_o2(tmp_path):
    run("avr-gcc", f"-mmcu={MEGA}", "-O2", *STRICT, "-c", "policy.c", cwd=written(many_shapes(), tmp_path))
