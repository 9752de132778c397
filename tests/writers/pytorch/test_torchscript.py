"""The TorchScript file, as torch runs it."""

import hashlib
import json
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rebuild
from rebuild import limits
from rebuild.checking.samples import sample_inputs
from rebuild.compose import arithmetic
from rebuild.graph import ops, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import apply, concat, constant
from rebuild.writers.pytorch.module import runner
from rebuild.writers.pytorch.torchscript import archive
from tests.support import jit
from tests.support.graphs import bundle_of, random_graph
from tests.support.paths import PENDULUM_ACTIONS

RECORDED = np.load(PENDULUM_ACTIONS)
OBS, ACTIONS = torch.from_numpy(RECORDED["obs"]), torch.from_numpy(RECORDED["action"])

pytestmark = pytest.mark.slow


def scripted(policy, folder):
    policy.export(folder / "policy.pt")
    return jit.load(folder / "policy.pt")


def close(got, expected):
    torch.testing.assert_close(got, torch.as_tensor(expected), rtol=0, atol=5e-5)


def test_torchscript_answers_in_kind(td3, tmp_path):
    module = scripted(td3, tmp_path)
    for rows in (0, slice(0, 1), slice(0, 3), slice(None)):
        close(module(OBS[rows]), ACTIONS[rows])
        close(module(OBS[rows].double()), ACTIONS[rows])


@pytest.mark.parametrize("shape", [(), (1,), (4,), (3, 1), (2, 4), (1, 1, 3)])
def test_torchscript_names_the_shape_that_it_expects(td3, shape, tmp_path):
    with pytest.raises(torch.jit.Error, match=r"obs must have shape \[3\] or \[batch, 3\], not"):
        scripted(td3, tmp_path)(torch.zeros(shape))


def test_torchscript_takes_what_predict_takes(everything, tmp_path):
    policy, (obs, mask, state) = everything
    module, turned = scripted(policy, tmp_path), obs | {"image": obs["image"].permute(0, 2, 3, 1).double()}
    for rows, state_rows in ((slice(None), slice(None)), (2, 2), (2, slice(2, 3))):
        expected = policy.run({key: x[rows] for key, x in obs.items()}, state[rows], None, mask[rows])
        for given_obs in (obs, turned):
            action, scores, after = module(
                {k: x[rows] for k, x in given_obs.items()}, mask[rows], state[state_rows]
            )
            close(action, expected["action"])
            close(scores, expected["scores"])
            close(after, expected["next_state"].reshape(state[state_rows].shape))
    close(module.initial_state(3), torch.zeros(3, 5))


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda obs: obs | {"image": obs["image"] / 255}, "whole numbers from 0 to 255"),
        (lambda obs: obs | {"mode": obs["mode"] + 0.5}, "whole numbers"),
        (lambda obs: obs | {"mode": obs["mode"] + 3}, "out of range|smaller than num_classes"),
        (lambda obs: obs | {"speed": obs["speed"] * np.nan}, "NaN"),
        (lambda obs: obs | {"speed": obs["speed"][:1]}, "batch sizes|rows"),
        (lambda obs: {"image": obs["image"]}, "lacks.*mode"),
    ],
)
def test_predict_and_torchscript_refuse_what_would_give_a_wrong_action(everything, change, words, tmp_path):
    policy, (obs, mask, state) = everything
    with pytest.raises(rebuild.InputError, match=words):
        policy.predict(change(obs), state, None, mask)
    with pytest.raises((torch.jit.Error, RuntimeError), match=words):
        scripted(policy, tmp_path)(change(obs), mask, state)


def test_torchscript_carries_its_description(td3, tmp_path):
    module = scripted(td3, tmp_path)
    assert json.loads(module.describe()) == td3.describe()
    assert (
        json.loads(zipfile.ZipFile(tmp_path / "policy.pt").read("archive/extra/rebuild.json"))
        == td3.describe()
    )


def test_freezing_keeps_the_action_the_errors_and_the_preserved_methods(everything, tmp_path):
    policy, (obs, mask, state) = everything
    module = scripted(policy, tmp_path)
    frozen = jit.freeze(module, preserved_attrs=["initial_state", "describe"])
    for faster in (frozen, jit.optimize_for_inference(jit.freeze(module))):
        torch.testing.assert_close(faster(obs, mask, state), module(obs, mask, state))
        with pytest.raises(torch.jit.Error, match="speed holds NaN"):
            faster(obs | {"speed": obs["speed"] * np.nan}, mask, state)
    close(frozen.initial_state(2), torch.zeros(2, 5))
    assert frozen.describe() == module.describe()


def test_the_file_moves_to_another_device(everything, tmp_path):
    policy, (obs, mask, _) = everything
    policy.export(tmp_path / "policy.pt")
    module = torch.jit._serialization.load(tmp_path / "policy.pt", map_location="meta")
    results = module({key: x.to("meta") for key, x in obs.items()}, mask.to("meta"), module.initial_state(8))
    assert [x.device.type for x in (*results, next(module.parameters()))] == ["meta"] * 4


def test_noise_is_drawn_on_the_device_of_the_module(tmp_path):
    builder = Builder()
    graph = builder.finish(builder.observation("float32", (2, 3)) + builder.noise((2, 3), "gumbel"))
    noise = scripted(rebuild.Policy(bundle_of(graph)), tmp_path).to("meta").draw_noise(4)
    assert (noise.device.type, noise.shape) == ("meta", (4, 2, 3))


def test_torch_can_save_the_file_again(everything, tmp_path):
    policy, given = everything
    (module := scripted(policy, tmp_path)).save(str(tmp_path / "again.pt"))
    torch.testing.assert_close(jit.load(tmp_path / "again.pt")(*given), module(*given))


def assert_acts_like_the_reference(graph, folder, feeds=None):
    feeds = feeds or sample_inputs(graph, 7, np.random.default_rng(0))
    run = runner(graph, scripted(rebuild.Policy(bundle_of(graph)), folder))
    # torch optimises the graph after a few calls.
    for _ in range(3):
        for got, expected in zip(run(feeds), reference.run(graph, feeds), strict=True):
            assert got.flags.c_contiguous
            scale = max(1, np.abs(expected).max())
            np.testing.assert_allclose(got, expected, rtol=0, atol=5e-5 * scale, strict=True)


@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_any_graph(tmp_path_factory, seed):
    assert_acts_like_the_reference(random_graph(seed), tmp_path_factory.mktemp("graph"))


@pytest.mark.parametrize(
    "last_step", [lambda x: x, lambda x: x.clip(-np.inf, np.inf), lambda x: apply(ops.Cast, x, to="float32")]
)
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_result_is_dense_and_no_view_of_a_weight(last_step, is_constant, tmp_path):
    builder = Builder()
    x = builder.observation("float32", (4,))
    whole = apply(ops.Broadcast, constant([1.0, 2, 3, 4]), shape=(4,)) if is_constant else x * 2.0
    graph = builder.finish(last_step(apply(ops.Slice, whole, axis=0, start=0, stop=2)))
    module = scripted(rebuild.Policy(bundle_of(graph)), tmp_path)
    before = module(torch.ones(1, 4)).clone()
    module(torch.ones(1, 4)).zero_()
    after = module(torch.ones(3, 4))
    assert after.is_contiguous()
    close(after, before.expand(3, 2))


def test_awkward_numbers(tmp_path):
    builder = Builder()
    x = builder.observation("float32", (3,))
    tiny, largest = np.float32(1e-45), np.finfo(np.float32).max
    parts = [-2.0 - x, x - -2.0, 1.0 / x, -3.0 / x, arithmetic.less(-0.5, x), arithmetic.equal(1.0, x)]
    parts += [x * 1e-20 * 1e20, arithmetic.less(x * 0.0, tiny), arithmetic.less(x, largest)]
    parts += [arithmetic.less(-np.inf, x), arithmetic.sign_bit(x * 0.0), arithmetic.sign_bit(x * -0.0)]
    assert_acts_like_the_reference(builder.finish(concat(parts)), tmp_path, [np.float32([[1, -0.5, 3]])])


@pytest.mark.parametrize("zero", [0.0, [0.0, 1.0, 0.0]])
def test_freezing_tells_minus_zero_from_zero(zero, tmp_path):
    builder = Builder()
    x, plus = builder.observation("float32", (3,)), np.float32(zero)
    minus = np.where(plus == 0, -plus, plus)
    layer = apply(ops.Linear, x, constant(np.eye(3)), constant(np.broadcast_to(minus, 3)))
    graph = builder.finish(concat([layer, x / constant(plus), x / constant(minus)]))
    module, obs = scripted(rebuild.Policy(bundle_of(graph)), tmp_path), np.ones((1, 3), np.float32)
    expected = torch.from_numpy(reference.run(graph, [obs])[0])
    assert expected[0, [3, 6]].tolist() == [np.inf, -np.inf]
    for form in (module, jit.freeze(module), jit.optimize_for_inference(jit.freeze(module))):
        for _ in range(3):
            close(form(torch.from_numpy(obs)), expected)


def test_a_layer_may_be_named_like_a_part_of_the_file(tmp_path):
    builder = Builder()
    x = builder.observation("float32", (2,), key="key") + builder.noise((2,), "normal")
    builder.update(builder.state(2), x)
    names = "training forward describe description all_keys key_0 zero_state in torch self"
    for name in names.split():
        x = x * constant([0.9, 1.1], name)
    assert_acts_like_the_reference(builder.finish(x), tmp_path)


def test_the_limits_on_other_tools_files_do_not_bind_our_own(tmp_path, monkeypatch):
    builder = Builder()
    x = builder.observation("float32", (2,) * limits.RANK)
    graph = builder.finish(apply(ops.Tanh, x).transpose(*range(limits.RANK)[::-1]).argmax())
    for name, value in {"SCRIPT_BYTES": 10, "SCRIPT_STEPS": 10, "NODES": 3, "GRAPH_ELEMENTS": 1}.items():
        monkeypatch.setattr(limits, name, value)
    assert_acts_like_the_reference(graph, tmp_path)


def test_the_bytes_are_the_same_on_every_machine(tmp_path, monkeypatch):
    policy = rebuild.load(Path(__file__).parents[2] / "bundle" / "format_1" / "every_op")
    monkeypatch.setattr("rebuild._version.VERSION", "9.9")
    for platform, name in (("linux", "a.pt"), ("win32", "b.ts")):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", platform)
            archive.write_archive(policy._bundle, tmp_path / name)
        # A deliberate change to what is written changes this too.
        assert hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()[:16] == "dcd119188b6a9452"


@pytest.mark.parametrize(
    "member, old, new, words",
    [
        ("data/0", b"", b"\0\0\x80\x3f", "does not match the NumPy reference"),
        ("code/__torch__.py", b"v5, 2.0", b"v5, 1.0", "does not match the NumPy reference"),
        ("code/__torch__.py", b"[3], [3]", b"[4], [4]", "cannot be read back.*raises"),
        ("code/__torch__.py", b"torch.tanh", b"torch.tahn", "cannot be read back.*torch.tahn"),
    ],
)
def test_it_is_the_written_file_that_is_checked(td3, member, old, new, words, tmp_path, monkeypatch):
    add = archive._add

    def add_changed(file, name, data):
        add(file, name, data.replace(old, new, 1) if name == member else data)

    monkeypatch.setattr(archive, "_add", add_changed)
    with pytest.raises(rebuild.ExportError, match=words):
        td3.export(tmp_path / "policy.pt")
    assert not list(tmp_path.iterdir())


def test_loading_makes_no_noise_about_deprecation(td3, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        close(scripted(td3, tmp_path)(OBS), ACTIONS)


@pytest.mark.parametrize(
    "command",
    [
        "verify bundle policy.pt",
        "verify bundle --against policy.pt --trust-code",
        "extract policy.pt --trust-code --obs-shape 3 -o other",
    ],
)
def test_a_torch_that_cannot_load_torchscript_is_named(td3, command, cli, monkeypatch):
    td3.save("bundle")
    td3.export("policy.pt")
    monkeypatch.delattr("torch.jit._serialization.load")
    status, _, error = cli(*command.split())
    assert status == 1 and "cannot run TorchScript" in error and 'pip install "torch<2.17"' in error
