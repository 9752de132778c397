"""A NaN that reaches a discrete choice gives no action, in any target."""

import numpy as np
import pytest
import torch

from rebuild import InputError, Policy, targets
from rebuild.compose import layers
from rebuild.graph import ops, ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import concat, elementwise, gather, where
from rebuild.writers.pytorch.module import runner
from tests.support.graphs import bundle_of
from tests.writers.test_every_op import LOADERS

# Infinities pass any check of the input, and become NaN in the first score.
FINE, BROKEN = np.float32([[1, 2]]), np.float32([[[np.nan, 0]], [[np.inf, np.inf]]])


def positive(x):
    return elementwise(ops.Less, 0.0, x)


def zero(x):
    return elementwise(ops.Equal, x, 0.0)


HEADS = {
    "argmax": (lambda x: x.argmax(), ports.Discrete(2), 1),
    "bits": (lambda x: positive(x).cast("float32"), ports.MultiBinary(), [0, 1]),
    "integer bits": (lambda x: positive(x).reshape(2, 1).cast("int64"), ports.MultiBinary(), [[0], [1]]),
    "traced >=": (lambda x: positive(x).cast("float32") + zero(x).cast("float32"), None, [0, 1]),
    "bang-bang": (lambda x: where(positive(x), 2.0, -2.0), ports.Box(-2, 2), [-2, 2]),
    "truth": (lambda x: x.cast("bool").cast("float32"), None, [1, 1]),
    "gripper": (
        lambda x: concat([x.slice(1, 2), positive(x.slice(0, 1)).cast("float32")]) * 2.0,
        None,
        [6, 0],
    ),
    "whole numbers": (lambda x: x.cast("int64"), None, [-1, 3]),
    "table": (lambda x: gather(np.float32([5, 7]), x.argmax()), None, 7),
}


def graph_of(head, space=None):
    builder = Builder()
    scores = layers.linear(builder.observation("float32", (2,)), np.float32([[1, -1], [1, 1]]))
    return builder.finish(head(scores), space)


def loaded(graph, target, folder, monkeypatch):
    policy = Policy(bundle_of(graph))
    if target == "numpy":
        return lambda feeds: [policy.predict(*feeds)[0]]
    if target == "to_torch":
        return runner(graph, policy.to_torch())
    monkeypatch.setenv("CFLAGS", "-O0 -DREBUILD_PORTABLE")
    policy.export(folder / "export", target)
    return LOADERS[target](graph, folder / "export")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["numpy", "to_torch", *targets.TARGETS])
@pytest.mark.parametrize("name", HEADS)
def test_nan_never_becomes_a_discrete_action(name, target, tmp_path, monkeypatch):
    head, space, expected = HEADS[name]
    run = loaded(graph_of(head, space), target, tmp_path, monkeypatch)
    # Often enough for TorchScript to have optimised the graph.
    for obs in [*BROKEN] * 3:
        assert run([FINE])[0].tolist() == [expected]
        if target == "onnx":
            (action,) = run([np.concatenate([obs, FINE])])
            assert (np.isnan(action[0]) if action.dtype == np.float32 else action[0] == -(2**31)).all()
            assert action[1].tolist() == expected
        else:
            with pytest.raises((InputError, ValueError, RuntimeError, torch.jit.Error), match="NaN"):
                run([obs])


@pytest.mark.parametrize("target", ["numpy", "to_torch", *targets.TARGETS])
def test_code_that_replaces_nan_on_purpose_still_acts(target, tmp_path, monkeypatch):
    def head(x):
        is_number = elementwise(ops.Equal, x, x)
        flags = (it.cast("float32") for it in (is_number, elementwise(ops.Less, x, np.inf)))
        return concat([where(is_number, x, 4.0), where(positive(x), x, 5.0), *flags])

    (action,) = loaded(graph_of(head), target, tmp_path, monkeypatch)([BROKEN[1]])
    assert action.tolist() == [[4, np.inf, 5, np.inf, 0, 1, 0, 0]]
