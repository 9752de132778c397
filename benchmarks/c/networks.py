"""The policies that are timed, their observations, and what the other runtimes are given."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from modules import DESIGNS, seeded

import rebuild
from rebuild.bundle import Bundle, Provenance
from rebuild.compose import activations, layers
from rebuild.graph import ops, ports, reference
from rebuild.graph.builder import Builder

OBS_BOUND = 10.0

STOCK = {
    "A": "17-64-64-6, tanh",
    "B": "17-256-256-6, ReLU",
    "C": "3-400-300-1, ReLU",
    "D": "48-512-256-128-12, ELU",
    "E": "Nature CNN, 4x84x84",
}
"""The networks that the libraries make by default."""
DESCRIPTIONS = STOCK | {name: design.description for name, design in DESIGNS.items()}
BATCHED = "A", "B", "D", "lstm256", "E"
"""Those that are also timed in batches, and from Python."""
_TRAINED = {
    "A": ("trpo-halfcheetah-v3", "halfcheetah"),
    "B": ("sac-halfcheetah-v3", "halfcheetah"),
    "C": ("ddpg-pendulum-v1", "pendulum"),
}


@dataclass
class Network:
    name: str
    bundle: Bundle
    observations: np.ndarray
    module: torch.nn.Module
    """What the other runtimes run, on `inputs`."""
    inputs: np.ndarray
    state: int = 0
    is_trained: bool = False
    rows: int = 1
    """The observations in one call."""

    @property
    def graph(self):
        return self.bundle.graph

    @property
    def layers(self):
        return _layers(self.graph)

    @property
    def first_state(self):
        return np.zeros((self.rows, self.state), np.float32) if self.state else None

    @property
    def example(self):
        arrays = self.batches(self.inputs)[0], self.first_state
        return tuple(torch.from_numpy(array) for array in arrays if array is not None)

    def batches(self, inputs=None):
        """The observations or the `inputs`, as a batch for each call. They repeat to fill a large one."""
        inputs = self.observations if inputs is None else inputs
        calls = max(2 if self.state else 1, len(inputs) // self.rows)  # A second call shows the state.
        return np.resize(inputs, (calls, self.rows, *inputs.shape[1:]))

    @cached_property
    def actions(self):
        """Those of the NumPy reference, in one episode."""
        return self._episode(rebuild.Policy(self.bundle).predict, self.observations)

    @cached_property
    def module_results(self):
        def step(batch, state):
            if state is None:
                return self.module(torch.from_numpy(batch)).numpy(), None
            return [part.numpy() for part in self.module(torch.from_numpy(batch), torch.from_numpy(state))]

        return self._episode(step, self.inputs)

    def _episode(self, step, inputs):
        if self.rows > len(inputs) and not self.state:  # The rows repeat, and so do their results.
            return self.batches(step(inputs, None)[0])
        results, state = [], self.first_state
        for batch in self.batches(inputs):
            result, state = step(batch, state)
            results.append(result)
        return results

    @property
    def skips_zeros(self):
        """Whether a linear layer reads what a ReLU gives."""
        layers = (node for node in self.layers if isinstance(node, ops.Linear))
        return any(isinstance(source, ops.Relu) for node in layers for source in self._sources(node))

    def _sources(self, node):
        """The nodes that make a node's operands, seen through sums, pools and reshapes."""
        for source in filter(None, map(self.graph.producers.get, node.inputs)):
            is_clear = isinstance(source, ops.Add | ops.MaxPool2d | ops.Reshape)
            yield from self._sources(source) if is_clear else [source]

    def without_zeros(self):
        """The worst case for zero-skipping: the same shapes, with every ReLU's input positive."""
        tensors = dict(self.graph.tensors)
        relus = [node for node in self.graph.nodes if isinstance(node, ops.Relu)]
        for node in {source for relu in relus for source in self._sources(relu)}:
            weight, bias = node.inputs[1:]
            tensors[weight], tensors[bias] = (
                tensors[weight] * 1e-4,
                np.linspace(1, 2, len(tensors[bias]), dtype="f"),
            )
        graph = replace(self.graph, tensors=tensors)
        values = reference.evaluate(graph, [self.observations[:1], *[self.first_state] * bool(self.state)])
        assert all(values[node.name].min() > 0 for node in relus)
        return replace(self, bundle=Bundle(graph, self.bundle.provenance))


def load(name, data=Path()):
    """A to C get the RL Zoo's weights and real observations, if `data` has them. All else is seeded."""
    rng = np.random.default_rng(list(name.encode()))
    if name in DESIGNS:
        return _traced(name, rng)
    folder, episodes = _TRAINED.get(name, ("", ""))
    agent, recorded = data / "conformance" / "zoo" / folder, data / "benchmark" / "observations.npz"
    if folder and (agent / "model.zip").exists() and recorded.exists():
        statistics = agent / "vecnormalize.pkl"
        policy = rebuild.extract(
            agent / "model.zip", vecnormalize=statistics if statistics.exists() else False
        )
        return replace(_stock(name, policy._bundle.graph, np.load(recorded)[episodes]), is_trained=True)
    if name == "E":
        return _stock(name, _nature_cnn(rng), rng.integers(0, 256, (32, 4, 84, 84), np.uint8))
    sizes, activation = STOCK[name].split(", ")
    sizes = [int(size) for size in sizes.split("-")]
    graph = _mlp(rng, sizes, activation.lower(), 2.0 if name == "C" else 1.0)
    return _stock(name, graph, rng.standard_normal((1024, sizes[0]), np.float32))


def _traced(name, rng):
    design = DESIGNS[name]
    if design.dtype == "float32":
        obs = rng.standard_normal((256, *design.shape), np.float32)
    else:
        obs = rng.integers(0, 256 if design.dtype == "uint8" else 5000, (32, *design.shape), design.dtype)
    module, state = seeded(design), torch.zeros(1, design.state) if design.state else None
    policy = rebuild.extract(module, example=torch.tensor(obs[:1]), state=state)
    return Network(name, policy._bundle, obs, module, obs, design.state)


def _layers(graph):
    return [node for node in graph.nodes if isinstance(node, ops.Linear | ops.Conv2d)]


def _stock(name, graph, obs):
    """The other runtimes get only the layers: no normalising, squashing, clipping or arg-max."""
    first, *_, last = _layers(graph)
    bare = graph.nodes[graph.nodes.index(first) : graph.nodes.index(last) + 1]
    module = torch.nn.Sequential(*(_torch_layer(graph, node) for node in bare)).eval().requires_grad_(False)
    inputs = reference.evaluate(graph, [obs])[first.inputs[0]]
    return Network(name, Bundle(graph, Provenance("benchmark", name)), obs, module, inputs)


def _torch_layer(graph, node):
    nn = torch.nn
    if not isinstance(node, ops.Linear | ops.Conv2d):
        return {
            "relu": nn.ReLU(True),
            "elu": nn.ELU(inplace=True),
            "tanh": nn.Tanh(),
            "reshape": nn.Flatten(),
        }[node.kind()]
    weight, bias = (torch.tensor(graph.tensors[name]) for name in node.inputs[1:])
    outputs, inputs, *kernel = weight.shape
    layer = nn.Conv2d(inputs, outputs, kernel, node.stride) if kernel else nn.Linear(inputs, outputs)
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer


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
