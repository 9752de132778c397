"""`to_torch()` and policy.py, and what the TorchScript file shares with them."""

import json
import runpy
import subprocess
import sys
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import rebuild
from rebuild.bundle import Bundle, Provenance
from rebuild.checking.samples import sample_inputs
from rebuild.compose import layers
from rebuild.graph import ops, ports, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import apply, concat
from rebuild.writers.pytorch import pt2, spelling
from rebuild.writers.pytorch.module import arguments, runner
from rebuild.writers.pytorch.spelling import Code
from tests.support import jit
from tests.support.graphs import bundle_of, random_graph
from tests.support.paths import PENDULUM_ACTIONS

RECORDED = np.load(PENDULUM_ACTIONS)
OBS, ACTIONS = torch.from_numpy(RECORDED["obs"]), torch.from_numpy(RECORDED["action"])

pytestmark = pytest.mark.slow


def close(got, expected):
    torch.testing.assert_close(got, torch.as_tensor(expected), rtol=0, atol=5e-5)


def test_the_module_prints_like_a_hand_written_one(td3):
    expected = nn.Sequential(
        nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1), nn.Tanh()
    )
    assert repr(td3.to_torch().net) == repr(expected)


def test_making_the_module_leaves_the_random_generator_and_the_policy_alone(td3):
    before = torch.get_rng_state()
    td3.to_torch().net[0].weight.zero_()
    assert torch.equal(torch.get_rng_state(), before)
    close(td3.to_torch()(OBS), ACTIONS)


def test_the_module_moves_to_another_device(everything):
    policy, (obs, mask, _) = everything
    module = policy.to_torch().to("meta")
    results = module({key: x.to("meta") for key, x in obs.items()}, mask.to("meta"), module.initial_state(8))
    assert [result.device.type for result in results] == ["meta"] * 3


def test_the_module_refuses_the_other_layout(everything):
    policy, (obs, mask, state) = everything
    with pytest.raises(ValueError, match=r"image must be a batch of shape \[2, 3, 4\]"):
        policy.to_torch()(obs | {"image": obs["image"].permute(0, 2, 3, 1)}, mask, state)


@pytest.mark.parametrize("form", ["to_torch", "script", "trace", "pytorch", "pt2"])
def test_floats_are_refused_where_whole_numbers_are_declared(form, tmp_path):
    builder = Builder()
    image = builder.observation("uint8", (2,), ports.Box(0, 255), key="image").cast("float32") / 255.0
    room = builder.observation("int64", (1,), ports.MultiDiscrete((3,)), key="room").cast("float32")
    policy = rebuild.Policy(bundle_of(builder.finish(concat([image, room]))))
    if form in ("pytorch", "pt2"):
        policy.export(tmp_path / "out", form)
    module = {
        "to_torch": policy.to_torch,
        "script": lambda: jit.script(policy.to_torch()),
        "trace": lambda: lambda obs: jit.trace(policy.to_torch(), (obs,))(obs),
        "pytorch": lambda: runpy.run_path(str(tmp_path / "out/policy.py"))["load"](),
        "pt2": lambda: pt2.load(tmp_path / "out"),
    }[form]()
    obs = {"image": torch.tensor([[0, 255]], dtype=torch.uint8), "room": torch.tensor([[2]])}
    close(module(obs), [[0.0, 1.0, 2.0]])
    for key in obs:
        with pytest.raises((ValueError, RuntimeError, torch.jit.Error), match=r"not floats|dtype mismatch"):
            module(obs | {key: obs[key] / 255})


def test_the_checks_do_not_stop_torch_export_or_compile(everything):
    policy, given = everything
    module = policy.to_torch()
    exported = [torch.export.export(module, given, strict=strict).module() for strict in (False, True)]
    for other in (*exported, torch.compile(module, fullgraph=True, backend="eager")):
        close(other(*given)[0], module(*given)[0])


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_a_trace_of_any_module_serves_other_batch_sizes(seed):
    graph = random_graph(seed)
    feeds = sample_inputs(graph, 7, np.random.default_rng(seed))
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = jit.trace(
            rebuild.Policy(bundle_of(graph)).to_torch(), arguments(graph, [x[:1] for x in feeds])
        )
    for got, expected in zip(runner(graph, traced)(feeds), reference.run(graph, feeds), strict=True):
        assert got.flags.c_contiguous
        np.testing.assert_allclose(
            got, expected, rtol=0, atol=5e-5 * max(1, np.abs(expected).max()), strict=True
        )


def test_both_exports_run_where_rebuild_cannot_be_imported(td3, tmp_path):
    td3.export(tmp_path / "policy_torch", format="pytorch")
    td3.export(tmp_path / "policy.pt")
    assert len((tmp_path / "policy_torch" / "policy.py").read_text().splitlines()) < 70
    script = (
        "import sys; sys.modules['rebuild'] = None; import torch; from policy_torch import policy\n"
        f"for module in policy.load(), torch.jit._serialization.load('policy.pt'):\n"
        f"    print(module(torch.tensor({OBS[:1].tolist()})).item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    close(torch.tensor([*map(float, printed.split())]), ACTIONS[0].expand(2))


def test_policy_py_refuses_the_weights_of_another_network_of_the_same_sizes(tmp_path):
    for activation in (ops.Relu, ops.Tanh):
        builder = Builder()
        x = layers.linear(builder.observation("float32", (2,)), np.eye(2) * 3, np.ones(2))
        policy = rebuild.Policy(bundle_of(builder.finish(apply(activation, x))))
        policy.export(tmp_path / activation.kind(), "pytorch")
    load = runpy.run_path(str(tmp_path / "relu" / "policy.py"))["load"]
    weights, own = tmp_path / "relu" / "policy.safetensors", load().state_dict()
    weights.write_bytes((tmp_path / "tanh" / "policy.safetensors").read_bytes())
    with pytest.raises(ValueError, match="of another network"):
        load()
    safetensors.torch.save_file({name: tensor * 2 for name, tensor in own.items()}, weights)
    assert load()(torch.ones(1, 2)).tolist() == [[8, 8]]


def test_policy_py_carries_its_description(td3, tmp_path):
    td3.export(tmp_path / "out", "pytorch")
    assert json.loads(runpy.run_path(str(tmp_path / "out/policy.py"))["DESCRIPTION"]) == td3.describe()


@pytest.mark.parametrize("format", ["torchscript", "pytorch"])
def test_an_export_that_differs_from_the_reference_is_not_put_in_place(td3, format, tmp_path, monkeypatch):
    monkeypatch.setitem(spelling.LAYERS, ops.Relu, lambda node, x: "nn.LeakyReLU(0.001)")
    monkeypatch.setitem(spelling.EXPRESSIONS, ops.Relu, lambda node, x: Code(f"F.leaky_relu({x}, 0.001)"))
    with pytest.raises(rebuild.ExportError, match="does not match the NumPy reference"):
        td3.export(tmp_path / "out", format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["torchscript", "pytorch"])
@pytest.mark.parametrize(
    "text",
    [
        '"""\nraise SystemExit #',
        "a'b\"c\\",
        "coding: utf-7 +AAo-raise",
        "{0} é 観 \x1b 😀",
        "state",
        "class",
        "",
    ],
)
def test_text_from_a_checkpoint_stays_text(format, text, tmp_path):
    builder = Builder()
    graph = builder.finish(builder.observation("float32", (2,), key=text) * 2.0)
    policy = rebuild.Policy(Bundle(graph, Provenance(text, text), (text,), (text,)))
    policy.export(tmp_path / "out", format)
    module = jit.load(tmp_path / "out") if format == "torchscript" else policy.to_torch()
    close(module({text: torch.ones(1, 2)}), torch.full((1, 2), 2.0))
