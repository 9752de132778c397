"""The C as WebAssembly, built by build_wasm.sh and called through load_policy.mjs."""

import subprocess

import numpy as np
import pytest

from rebuild.checking.agreement import compare
from rebuild.checking.samples import sample_inputs
from rebuild.compose import activations
from rebuild.graph import ports, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import gather
from rebuild.writers.c.interface import Interface
from tests.support.batch_program import batch_program
from tests.support.c_builds import written
from tests.support.kernel_policies import POLICIES
from tests.support.webassembly import RECIPE, build, in_node

pytestmark = pytest.mark.slow

STEPS = 8
PLAIN = "-mno-simd128"
NAN = "The policy did not act. An input or a result holds NaN."


def episode(graph):
    """The feeds and results of the reference, with each step's state from the step before."""
    feeds = sample_inputs(graph, STEPS, np.random.default_rng(0))
    if graph.state:
        feeds[-1][0] = 0
        for step in range(1, STEPS):
            feeds[-1][step] = reference.run(graph, [feed[step - 1 : step] for feed in feeds])[-1][0]
    return feeds, reference.run(graph, feeds)


@pytest.mark.parametrize(
    ("policy", "flags"),
    [
        ("every_op", "-O0"),
        ("tuned", "-O0"),
        ("typical", "-O0"),
        ("typical", f"-O0 {PLAIN}"),
        *(
            pytest.param(policy, flags, marks=pytest.mark.ci_only)
            for policy in ("every_op", "typical", "tuned")
            for flags in ("-O2", f"-O2 {PLAIN}")
        ),
    ],
)
def test_a_module_has_no_imports_and_matches_the_reference(folders, tmp_path, policy, flags):
    graph = POLICIES[policy]()
    interface, (feeds, results) = Interface(graph, "policy"), episode(graph)
    named = list(zip(interface.inputs, feeds, strict=False))
    steps = [{argument.name: feed[step : step + 1] for argument, feed in named} for step in range(STEPS)]
    code = """
        print(WebAssembly.Module.imports(new WebAssembly.Module(bytes)));
        const policy = await loadPolicy(bytes);
        for (const _ of [1, 2]) {
          print(data.map(policy.act));
          policy.reset();
        }"""
    imports, first, second = in_node(build(folders[policy], tmp_path / "m.wasm", *flags.split()), code, steps)
    assert imports == []
    assert first == second
    for argument, expected in zip(interface.outputs, results, strict=False):
        got = np.array([step[argument.name] for step in first], expected.dtype).reshape(expected.shape)
        assert compare(graph, feeds, argument.port, got, expected).holds, argument.name


@pytest.mark.ci_only
@pytest.mark.parametrize("policy", [name for name in POLICIES if name != "every_op"])
def test_the_batched_call(folders, tmp_path, policy):
    main = batch_program(POLICIES[policy](), tmp_path / "main.c")
    flags = "-DREBUILD_BATCH", "-Dmain=first_failure_in_batch", f"-I{folders[policy]}", main
    code = "print((await WebAssembly.instantiate(bytes)).instance.exports.first_failure_in_batch());"
    assert in_node(build(folders[policy], tmp_path / "m.wasm", *flags), code) == [0]


@pytest.mark.parametrize(("flags", "lanes"), [([], 4), ([PLAIN], 1), (["-DREBUILD_PORTABLE"], 1)])
def test_the_flags_choose_the_vectors(folders, tmp_path, flags, lanes):
    source = build(folders["typical"], tmp_path / "text", "-E", "-Qunused-arguments", *flags).read_text()
    assert f"forward_x{lanes}(" in source


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A policy with every type of input. Its state counts the steps."""
    builder = Builder()
    x = builder.observation("float32", (5,), ports.Box(-9, 9), key="joints")
    pixels = builder.observation("uint8", (2,), ports.Box(0, 255), key="pixels")
    row = builder.observation("int64", (1,), ports.MultiDiscrete((3,)), key="row")
    mask, noise, steps = builder.action_mask((2,)), builder.noise((3,), "normal"), builder.state(1)
    builder.update(steps, steps + 1.0)
    further = {
        "steps": steps + 1.0,
        "total": pixels.cast("float32") + mask.cast("float32") + gather(np.float32([10, 20, 30]), row),
        "drawn": noise * 1.0,
    }
    # Infinity makes a NaN inside the network, which must outlast a maximum and a minimum.
    action = activations.relu(x * 0.5 - x).clip(-1.0, 1.0)
    return written(builder.finish(action, None, further), tmp_path_factory.mktemp("wasm") / "a folder")


@pytest.fixture(scope="module", params=["-msimd128", PLAIN])
def module(request, folder):
    return build(folder, folder.with_name(f"module{request.param}.wasm"), request.param)


GOOD = "{joints: [1, 2, 3, 4, 5], pixels: [7, 255], row: [2], action_mask: [true, 0], noise: [0, 0, 0]}"
REFUSALS = {
    "joints: [1, 2, 3, 4, NaN]": NAN,
    "joints: [Infinity, 2, 3, 4, 5]": NAN,
    "joints: [1, 2, 3, 4, Infinity]": NAN,
    "row: [3]": "The policy did not act. An index is out of range.",
    "joints: [1, 2, 3, 4]": "joints must be a flat array of length 5.",
    "joints: undefined": "joints must be a flat array of length 5.",
    "state: [0]": "The policy has no input state.",
    "joints: [1, null, 3, 4, 5]": "joints[1] is null, which does not fit the type float.",
    "row: 2": "row must be a flat array of length 1.",
    "pixels: [0.5, 1]": "pixels[0] is 0.5, which does not fit the type uint8_t.",
    "pixels: new Int32Array([1, 256])": "pixels[1] is 256, which does not fit the type uint8_t.",
    "row: [NaN]": "row[0] is NaN, which does not fit the type int32_t.",
    "action_mask: new Uint8Array([1, 2])": "action_mask[1] is 2, which does not fit the type bool.",
}


def test_bad_input_is_refused_and_leaves_the_state_alone(module):
    code = f"""
        const policy = await loadPolicy(bytes), good = {GOOD};
        for (const bad of [{", ".join(f"{{{bad}}}" for bad in REFUSALS)}]) {{
          try {{ print(policy.act({{...good, ...bad}})); }} catch (error) {{ print(error.message); }}
        }}
        print(policy.act(good));"""
    *messages, result = in_node(module, code)
    assert messages == list(REFUSALS.values())
    assert (result["steps"], result["total"]) == ([1], [38, 285])


def test_each_policy_has_its_own_state_and_noise(module):
    code = f"""
        const [one, other] = [await loadPolicy(bytes), await loadPolicy(bytes)];
        print([one, one, other].map((policy) => policy.act({{...{GOOD}, noise: policy.drawNoise()}})));
        print(Array.from({{length: 2000}}, one.drawNoise));"""
    results, noise = in_node(module, code)
    assert [result["steps"] for result in results] == [[1], [2], [1]]
    assert len({tuple(result["drawn"]) for result in results}) == 3
    assert (np.mean(noise), np.std(noise)) == pytest.approx((0, 1), abs=0.1)


def failure_to_load(module):
    return in_node(module, "await loadPolicy(bytes).catch((error) => print(error.message));")[0]


def test_a_module_with_a_changed_weight_does_not_load(module, tmp_path):
    right, wrong = (np.float32(table).tobytes() for table in ([10, 20, 30], [11, 21, 31]))
    (tmp_path / "m.wasm").write_bytes(module.read_bytes().replace(right[2:], wrong[2:]))
    assert failure_to_load(tmp_path / "m.wasm") == "The module fails its self-test, at example 1."


def test_an_overflow_of_the_stack_stops_the_call(folder, tmp_path):
    module = build(folder, tmp_path / "m.wasm", "-O0", "-Wl,-z,stack-size=16")
    assert "out of bounds" in failure_to_load(module)


def test_another_module_does_not_load(tmp_path):
    (tmp_path / "empty.wasm").write_bytes(b"\0asm\1\0\0\0")
    assert "Build it with build_wasm.sh" in failure_to_load(tmp_path / "empty.wasm")


def test_the_script_says_how_to_call_it():
    done = subprocess.run([RECIPE / "build_wasm.sh", "policy_c"], capture_output=True, text=True)
    assert (done.returncode, done.stderr[:6]) == (2, "Usage:")
