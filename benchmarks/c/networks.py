"""The five policies that are timed, and their observations."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

import rebuild
from rebuild.bundle import Bundle, Provenance
from rebuild.compose import activations, layers
from rebuild.graph import ops, ports, reference
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph

OBS_BOUND = 10.0

DESCRIPTIONS = {
    "A": "17-64-64-6, tanh",
    "B": "17-256-256-6, ReLU",
    "C": "3-400-300-1, ReLU",
    "D": "48-512-256-128-12, ELU",
    "E": "Nature CNN, 4x84x84",
}
_TRAINED = {
    "A": ("trpo-halfcheetah-v3", "halfcheetah"),
    "B": ("sac-halfcheetah-v3", "halfcheetah"),
    "C": ("ddpg-pendulum-v1", "pendulum"),
}


@dataclass
class Network:
    letter: str
    graph: Graph
    observations: np.ndarray
    is_trained: bool = False
    action_bound: float = 1.0

    @property
    def bundle(self):
        return Bundle(self.graph, Provenance("benchmark", self.letter))

    @property
    def layers(self):
        return [node for node in self.graph.nodes if isinstance(node, ops.Linear | ops.Conv2d)]

    @property
    def bare_nodes(self):
        """From the first layer to the last: no normalising, squashing, clipping or arg-max."""
        nodes = self.graph.nodes
        return nodes[nodes.index(self.layers[0]) : nodes.index(self.layers[-1]) + 1]

    @cached_property
    def values(self):
        return reference.evaluate(self.graph, [self.observations])

    def weights(self, node):
        return [self.graph.tensors[name] for name in node.inputs[1:]]

    def without_zeros(self):
        """The worst case for zero-skipping: the same shapes, with every ReLU's input positive."""
        tensors = dict(self.graph.tensors)
        for node in self.layers[:-1]:
            weight, bias = node.inputs[1:]
            tensors[weight], tensors[bias] = tensors[weight] * 1e-4, np.ones_like(tensors[bias])
        worst = replace(self, graph=replace(self.graph, tensors=tensors))
        assert all(worst.values[node.name].min() > 0 for node in self.layers[:-1])
        return worst


def load(letter, data: Path):
    """With the RL Zoo's weights and real observations if `data` has them, else seeded."""
    folder, episodes = _TRAINED.get(letter, ("", ""))
    agent, recorded = data / "conformance" / "zoo" / folder, data / "benchmark" / "observations.npz"
    bound = 2.0 if letter == "C" else 1.0
    if folder and (agent / "model.zip").exists() and recorded.exists():
        statistics = agent / "vecnormalize.pkl"
        policy = rebuild.extract(
            agent / "model.zip", vecnormalize=statistics if statistics.exists() else False
        )
        return Network(letter, policy._bundle.graph, np.load(recorded)[episodes], True, bound)
    rng = np.random.default_rng(ord(letter))
    if letter == "E":
        return Network(letter, _nature_cnn(rng), rng.integers(0, 256, (32, 4, 84, 84), np.uint8))
    sizes, activation = DESCRIPTIONS[letter].split(", ")
    sizes = [int(size) for size in sizes.split("-")]
    graph = _mlp(rng, sizes, activation.lower(), bound)
    return Network(letter, graph, rng.standard_normal((1024, sizes[0]), np.float32), False, bound)


def _seeded(rng, *shape):
    return rng.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:])), rng.normal(0, 0.1, shape[0])


def _mlp(rng, sizes, activation, bound):
    """Like SAC or DDPG for ReLU, else like PPO with normalised observations."""
    builder = Builder()
    x = builder.observation("float32", sizes[:1], ports.Box())
    if activation != "relu":
        x = layers.standardize(x, rng.normal(0, 0.1, x.shape), rng.uniform(0.5, 2, x.shape))
        x = x.clip(-OBS_BOUND, OBS_BOUND)
    for size in sizes[1:-1]:
        x = getattr(activations, activation)(layers.linear(x, *_seeded(rng, size, x.size)))
    x = layers.linear(x, *_seeded(rng, sizes[-1], x.size))
    action = activations.tanh(x) * bound if activation == "relu" else x.clip(-bound, bound)
    return builder.finish(action, ports.Box(-bound, bound))


def _nature_cnn(rng):
    builder = Builder()
    x = builder.observation("uint8", (4, 84, 84), ports.Box(0, 255), layout="chw").cast("float32") / 255.0
    for channels, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
        weights = _seeded(rng, channels, x.shape[0], size, size)
        x = activations.relu(layers.conv2d(x, *weights, stride=(stride, stride)))
    x = activations.relu(layers.linear(x.flatten(), *_seeded(rng, 512, x.size)))
    return builder.finish(layers.linear(x, *_seeded(rng, 6, 512)).argmax(), ports.Discrete(6))
