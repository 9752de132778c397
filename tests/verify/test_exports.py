"""`verify` with no library: exports against the bundle."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from rebuild.compose import activations, layers
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.policy import Policy
from tests.support import jit
from tests.support.graphs import bundle_of, random_graph
from tests.support.paths import PENDULUM

pytestmark = pytest.mark.slow

EXPORTS = {"p.pt": "torchscript", "p.pt2": "pt2", "p.onnx": "onnx", "c": "c", "module": "pytorch"}


def small_policy(seed=0, gain=1.0, recurrent=False, discrete=False):
    """Its observations lie far from zero, where only its normaliser can lead `verify`."""
    rng, builder = np.random.default_rng(seed), Builder()
    x = layers.standardize(
        builder.observation("float32", (4,), ports.Box()), [500, -80, 9, 0], [2, 0.1, 1, 7]
    )
    x = activations.relu(layers.linear(x.clip(-5.0, 5.0), rng.normal(size=(8, 4)) / 2, rng.normal(size=8)))
    if recurrent:
        h = builder.state(6)
        x = layers.gru_cell(x, h, rng.normal(size=(18, 8)) / 2, rng.normal(size=(18, 6)))
        builder.update(h, x)
    x = layers.linear(x, rng.normal(size=(3, x.size)) / 3 * gain, np.full(3, gain - 1))
    if discrete:
        return Policy(bundle_of(builder.finish(x.argmax(), ports.Discrete(3))))
    return Policy(bundle_of(builder.finish((activations.tanh(x) + 1.0) * 1.5 + -1.0, ports.Box(-1, 2))))


def write(policy, *exports):
    policy.save("bundle")
    for name in exports:
        policy.export(name, EXPORTS[name])


def edit_onnx(edit):
    """Changes p.onnx, which still claims to come from the bundle."""
    model = onnx.load("p.onnx")
    tensors = {tensor.name: numpy_helper.to_array(tensor).copy() for tensor in model.graph.initializer}
    edit(model, tensors)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(tensors[tensor.name]), tensor.name))
    onnx.save(model, "p.onnx")


def wrong(report):
    return {(it["subject"], it["output"]) for it in report["comparisons"] if it["wrong"]}


def test_every_kind_of_export_matches_and_the_table_says_what_that_shows(cli):
    write(small_policy(recurrent=True), *EXPORTS)
    status, out, err = cli("verify", "bundle", *EXPORTS)
    assert (status, err) == (0, "")
    for name in EXPORTS:
        assert re.search(rf"{name}/? +action +bundle +\d\.\de[-+]\d\d +(\d+) of \1 +0 +match", out)
    assert "only that exports agree with the bundle" in out
    assert all(sample in out for sample in ("typical", "across the space", "at the bounds"))


@pytest.mark.parametrize("seed", range(12))
def test_no_false_alarm_on_random_policies(verify, seed):
    write(Policy(bundle_of(random_graph(seed))), "p.onnx")
    status, report, _ = verify("bundle", "p.onnx")
    assert (status, report["verdict"]) == (0, "match")


def test_an_export_is_known_by_its_content(verify):
    write(small_policy(), "p.onnx", "p.pt")
    Path("p.onnx").rename("first"), Path("p.pt").rename("second.onnx")
    assert verify("bundle", "first", "second.onnx")[1]["verdict"] == "match"


def test_a_checkpoint_can_stand_for_the_bundle(cli, verify):
    cli("onnx", PENDULUM)
    assert verify(PENDULUM, "policy.onnx")[1]["verdict"] == "match"


def test_with_nothing_to_compare_it_claims_no_match(verify):
    write(small_policy())
    status, report, _ = verify("bundle")
    assert (status, report["verdict"], report["comparisons"]) == (0, "not compared", [])


def change_a_weight(model, tensors):
    tensors["linear_1_weight"][2, 1] += 0.01


def drop_the_normaliser(model, tensors):
    tensors["obs_mean"][:], tensors["obs_std"][:] = 0, 1


def swap_the_bounds(model, tensors):
    tensors["mul_1_constant"], tensors["add_2_constant"] = np.float32(-1.5), np.float32(2)


@pytest.mark.parametrize("fault", [change_a_weight, drop_the_normaliser, swap_the_bounds])
def test_catches_a_fault_in_an_export(verify, fault):
    write(small_policy(), "p.onnx", "p.pt")
    edit_onnx(fault)
    status, report, err = verify("bundle", "p.onnx", "p.pt")
    assert (status, report["verdict"], wrong(report)) == (1, "mismatch", {("p.onnx", "action")})
    assert err.startswith("error: p.onnx differs from the bundle")


@pytest.mark.parametrize("discrete", [False, True])
def test_catches_c_whose_reset_does_nothing(verify, discrete):
    write(small_policy(recurrent=True, discrete=discrete), "c")
    assert verify("bundle", "c")[0] == 0
    source = Path("c/policy.c")
    broken, count = re.subn(r"(void policy_reset\([^)]*\)\s*\{)", r"\1 return;", source.read_text())
    assert count == 1
    source.write_text(broken)
    status, report, _ = verify("bundle", "c")
    assert status == 1 and ("c/", "action") in wrong(report)


@pytest.mark.parametrize(
    ("function", "call"), [("int forward", "c/"), ("int stage_3", "c/ (rebuild_act_batch)")]
)
def test_a_build_with_the_batch_has_both_calls_checked(verify, monkeypatch, function, call):
    monkeypatch.setenv("CFLAGS", "-O0 -DREBUILD_NO_DISPATCH -DREBUILD_BATCH")
    write(policy := small_policy())
    policy.export("c", "c", name="rebuild")
    status, report, _ = verify("bundle", "c")
    assert status == 0 and {"c/", "c/ (rebuild_act_batch)"} <= {
        row["subject"] for row in report["comparisons"]
    }
    source = Path("c/rebuild.c")
    # The self-test's examples do not reach the fault.
    fault = r"\1if (obs[0] == 0.0f && obs[1] == 0.0f) action[0] += 1.0f; return 0;"
    broken, count = re.subn(rf"({function}\([^)]*\) {{.*?)return 0;", fault, source.read_text(), flags=re.S)
    assert count
    source.write_text(broken)
    status, report, _ = verify("bundle", "c")
    assert status == 1 and (call, "action") in wrong(report)


def test_catches_c_that_agrees_but_fails_its_self_test(verify):
    write(small_policy(), "c")
    source = Path("c/policy.c")
    source.write_text(source.read_text().replace("return POLICY_ERROR_NAN;", "{}"))
    status, _, err = verify("bundle", "c")
    assert status == 1 and "c/policy.c fails its self-test" in err


class NeverReset(torch.nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy, self.kept = policy, torch.zeros(0, 6)

    def forward(self, obs, state):
        action, state = self.policy(obs, self.kept if self.kept.shape == state.shape else state)
        self.kept = state
        return action, state


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_catches_a_foreign_module_that_keeps_its_state(verify):
    policy = small_policy(recurrent=True)
    write(policy)
    jit.script(NeverReset(policy.to_torch())).save("theirs.pt")
    status, report, _ = verify("bundle", "theirs.pt")
    assert status == 1 and ("theirs.pt", "action") in wrong(report)
    assert "theirs.pt does not say which bundle it came from." in report["notes"]


def test_catches_an_export_that_takes_only_one_batch_size(verify):
    write(small_policy(), "p.onnx")

    def fix_the_batch(model, tensors):
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1

    edit_onnx(fix_the_batch)
    status, _, err = verify("bundle", "p.onnx")
    assert status == 1 and "p.onnx cannot be run" in err


def test_a_saturated_policy_proves_nothing(verify):
    write(small_policy(gain=1e7), "p.onnx")
    status, report, err = verify("bundle", "p.onnx")
    assert (status, report["verdict"]) == (1, "inconclusive")
    assert "saturated, which proves nothing" in err


def test_one_saturated_sample_is_pointed_out(verify):
    builder = Builder()
    action = activations.tanh(builder.observation("float32", (2,), ports.Box(-50, 50)))
    write(Policy(bundle_of(builder.finish(action, ports.Box(-1, 1)))), "p.onnx")
    status, report, _ = verify("bundle", "p.onnx")
    assert status == 0
    assert report["notes"] == [
        'Every action in the sample "at the bounds" is saturated, so that sample proves nothing.'
    ]


def tied_policy():
    """Where x is positive, the first two scores are a hair apart."""
    builder = Builder()
    x = builder.observation("float32", (1,), ports.Box(-3, 1))
    scores = layers.linear(x, np.float32([[1], [1], [-1]]), np.float32([0.25 + 2e-6, 0.25, 0]))
    return Policy(bundle_of(builder.finish(scores.argmax(), ports.Discrete(3))))


def test_near_ties_are_reported_as_such(verify):
    write(tied_policy(), "p.onnx")
    edit_onnx(lambda model, tensors: tensors.update(linear_1_bias=np.float32([0.25, 0.25 + 2e-6, 0])))
    _, report, _ = verify("bundle", "p.onnx")
    (comparison,) = report["comparisons"]
    assert comparison["wrong"] == 0 and comparison["near_ties"] > 100
    assert any("near-ties of action" in note for note in report["notes"])


def chaotic_policy(seed):
    rng, builder = np.random.default_rng(seed), Builder()
    x, h = builder.observation("float32", (3,), ports.Box(-1, 1)), builder.state(64)
    x = activations.tanh(
        layers.linear(x, rng.normal(size=(64, 3))) + layers.linear(h, rng.normal(size=(64, 64)))
    )
    builder.update(h, x)
    return Policy(bundle_of(builder.finish(layers.linear(x, rng.normal(size=(2, 64)) / 8))))


@pytest.mark.parametrize("seed", range(3))
def test_rounding_that_grows_in_a_chaotic_state_is_no_fault_and_hides_none(verify, seed):
    write(chaotic_policy(seed), "p.onnx")
    status, report, _ = verify("bundle", "p.onnx")
    assert status == 0 and all(it["near_ties"] for it in report["comparisons"])
    edit_onnx(
        lambda model, tensors: tensors.update(linear_2_weight=tensors["linear_2_weight"] * np.float32(1.001))
    )
    assert verify("bundle", "p.onnx")[1]["verdict"] == "mismatch"


def test_a_near_tie_does_not_excuse_a_third_action(verify):
    write(tied_policy(), "p.onnx")
    edit_onnx(lambda model, tensors: tensors.update(linear_1_bias=np.float32([0, 0, 9])))
    status, report, _ = verify("bundle", "p.onnx")
    assert status == 1 and report["comparisons"][0]["near_ties"] == 0


def test_narrow_bounds_hide_nothing(verify):
    builder = Builder()
    action = activations.tanh(builder.observation("float32", (2,))) * 2e-5
    write(Policy(bundle_of(builder.finish(action, ports.Box(-2e-5, 2e-5)))), "p.onnx")
    edit_onnx(lambda model, tensors: tensors.update(mul_1_constant=np.float32(-2e-5)))
    assert verify("bundle", "p.onnx")[1]["verdict"] == "mismatch"


@pytest.mark.parametrize("other", [small_policy(gain=1 + 1e-6), small_policy(recurrent=True)])
def test_an_export_of_another_bundle_never_passes(verify, other):
    names = list(EXPORTS)
    write(other, *names)
    write(small_policy())
    status, report, err = verify("bundle", *names)
    assert (status, report["verdict"]) == (1, "mismatch")
    assert len(re.findall("was made from another bundle", err)) == len(names)


def test_a_damaged_export_never_passes(verify):
    write(small_policy(), "p.pt", "p.pt2", "p.onnx", "c")
    damaged = []
    for name in ("p.pt", "p.pt2", "p.onnx"):
        content = Path(name).read_bytes()
        for size in (0, 3, len(content) // 2):
            damaged.append(f"{size}-{name}")
            Path(damaged[-1]).write_bytes(content[:size])
    with zipfile.ZipFile("p.pt") as archive:
        weights = archive.read(next(name for name in archive.namelist() if name.endswith("data/2")))
    Path("flipped.pt").write_bytes(
        Path("p.pt").read_bytes().replace(weights, bytes([weights[0] ^ 1]) + weights[1:])
    )
    shutil.copytree("c", "cut"), shutil.copytree("c", "headless")
    Path("cut/policy.c").write_text(Path("c/policy.c").read_text()[:-300])
    Path("headless/policy.h").unlink()
    damaged += ["flipped.pt", "cut", "headless", "missing.onnx", "bundle", str(PENDULUM)]

    status, report, err = verify("bundle", "p.onnx", *damaged)
    assert status == 1 and [it["subject"] for it in report["comparisons"]] == ["p.onnx"]
    assert len(err.splitlines()) == 2 * len(damaged)
    for name, problem in zip(damaged, report["problems"], strict=True):
        assert name in problem["problem"]


def test_a_missing_compiler_is_named(verify, monkeypatch):
    write(small_policy(), "c")
    monkeypatch.setenv("CC", str(Path("no-such-cc").absolute()))
    status, report, err = verify("bundle", "c")
    assert (status, report) == (1, None) and "C compiler" in err and "no-such-cc" in err


def test_a_missing_runtime_is_named(verify, monkeypatch):
    write(small_policy(), "p.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "rebuild.writers.onnx")
    status, report, err = verify("bundle", "p.onnx")
    assert (status, report) == (1, None) and "pip install onnx onnxruntime" in err


@pytest.mark.parametrize("name", ["p.pt", "p.pt2", "module"])
def test_missing_torch_is_no_mismatch(cli, name):
    write(small_policy(), name)
    code = (
        "import sys; sys.modules['torch'] = None; from rebuild.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    result = subprocess.run(
        [sys.executable, "-c", code, "verify", "bundle", name], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (1, "") and "the extra `torch`" in result.stderr


def test_options_of_a_checkpoint_need_one(verify):
    write(small_policy())
    status, _, err = verify("bundle", "--no-vecnormalize")
    assert status == 1 and "applies to a checkpoint" in err
