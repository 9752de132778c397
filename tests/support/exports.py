"""Compares an extracted policy, and its exports, with the live object."""

import importlib.util

import numpy as np
import torch

from rebuild.writers.c.runner import CompiledPolicy
from tests.support import jit


def disturb(module, seed=0):
    """Fresh networks hide bugs behind zero biases, unit scales and small outputs."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            if name.endswith(("running_var", "_var", "_std")):
                tensor.uniform_(0.5, 2, generator=generator)
            elif name.endswith(("running_mean", "_mean")) or tensor.requires_grad:
                spread = 0.8 / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 0.2
                tensor.add_(torch.randn(tensor.shape, generator=generator) * spread)
    return module


def kinds(policy):
    return [node.kind() for node in policy._bundle.graph.nodes]


def assert_close(got, expected):
    expected = np.asarray(expected)
    assert got.shape == expected.shape
    if got.dtype.kind == "f":
        scale = max(1, np.abs(expected[np.isfinite(expected)]).max())
        np.testing.assert_allclose(got, expected, rtol=0, atol=5e-5 * scale)
    else:
        np.testing.assert_array_equal(got, expected)


def runners(policy, folder):
    """TorchScript, ONNX and C, each as a function from a list of feeds to a list of outputs."""
    graph = policy._bundle.graph
    policy.export(folder / "script.pt", "torchscript")
    policy.export(folder / "c", "c")
    script = jit.load(folder / "script.pt")

    def run_script(feeds):
        tensors, count = [torch.from_numpy(feed) for feed in feeds], len(graph.observations)
        obs = {port.name: x for port, x in zip(graph.observations, tensors, strict=False)}
        results = script(obs if graph.takes_dict else tensors[0], *tensors[count:])
        return [x.detach().numpy() for x in (results if isinstance(results, tuple) else [results])]

    # ONNX Runtime comes to a new Python later than torch does.
    onnx = [onnx_runner(policy, folder)] if importlib.util.find_spec("onnxruntime") else []
    return [run_script, *onnx, CompiledPolicy(graph, folder / "c" / "policy.h")]


def onnx_runner(policy, folder):
    import onnxruntime

    policy.export(folder / "policy.onnx")
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    names = [port.name for port in session.get_inputs()]
    return lambda feeds: session.run(None, dict(zip(names, feeds, strict=True)))


def assert_exports_match(policy, folder, sample, live):
    """At batch sizes 1 and 7, and over three steps if there is a state.

    `sample(rows)` gives the feeds but the state. `live(feeds, state)` gives the action and its own next
    state, from None at first.
    """
    port, targets = policy._bundle.graph.state, runners(policy, folder)
    for rows in (1, 7):
        theirs, ours = None, [[np.zeros((rows, *port.shape), np.float32)] if port else [] for _ in targets]
        for _ in range(3 if port else 1):
            feeds = [np.ascontiguousarray(feed) for feed in sample(rows)]
            with torch.no_grad():
                expected, theirs = live(feeds, theirs)
            for run, state in zip(targets, ours, strict=True):
                results = run([*feeds, *state])
                assert_close(results[0], expected)
                state[:] = results[-1:] if port else []


def is_traced(policy):
    return "the policy's own code, traced" in policy.describe()["built_in"]
