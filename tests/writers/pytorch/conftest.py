import numpy as np
import pytest

import rebuild
from rebuild.checking.samples import sample_inputs
from rebuild.compose import layers
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import concat, one_hot, where
from rebuild.writers.pytorch.module import arguments
from tests.support.graphs import bundle_of
from tests.support.paths import PENDULUM


@pytest.fixture(scope="module")
def td3():
    return rebuild.extract(PENDULUM)


@pytest.fixture(scope="module")
def everything():
    """A Dict with an image and an index, a mask, state and a further output."""
    b, rng = Builder(), np.random.default_rng(0)
    image = (
        b.observation("uint8", (2, 3, 4), ports.Box(0, 255), key="image", layout="chw").cast("float32")
        / 255.0
    )
    mode = one_hot(b.observation("int64", (), ports.Discrete(3), key="mode"), 3)
    x, h = concat([image.flatten(), mode, b.observation("float32", (2,), key="speed")]), b.state(5)
    scores = layers.gru_cell(x, h, rng.normal(size=(15, 29)) / 4, rng.normal(size=(15, 5)))
    b.update(h, scores)
    action = where(b.action_mask((5,)), scores, -1e8).argmax()
    graph = b.finish(action, ports.Discrete(5), {"scores": scores})
    return rebuild.Policy(bundle_of(graph)), arguments(graph, sample_inputs(graph, 8, rng))
