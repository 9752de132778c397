"""The other runtimes, as contenders."""

import ctypes
import itertools
from pathlib import Path

import ai_edge_litert
import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import tflite
import torch
from ai_edge_litert.interpreter import Interpreter
from networks import OBS_BOUND, STOCK
from ours import for_c
from report import EIGEN, LITERT, ONNX_RUNTIME, SB3, VECTORS
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO, SAC
from timing import BUILD, FromC, FromPython, library, opened, pointer

from rebuild.graph import ops, reference


class OnnxRuntime:
    def __init__(self, network):
        self._network, self._path = network, BUILD / f"{network.name}.onnx"
        self._inputs, count = network.batches(network.inputs), len(network.example)
        names = {"input_names": ["x", "state"][:count], "output_names": ["y", "next_state"][:count]}
        torch.onnx.export(
            network.module, network.example, self._path, opset_version=17, dynamo=False, **names
        )

    def from_c(self):
        """With its tensors passed to each call, and bound beforehand."""
        runtime = next((Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so*"))
        ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)
        peer, inputs, expected = (
            library("onnxruntime_peer.cpp", "-O2"),
            self._inputs,
            self._network.module_results,
        )
        shapes = [np.array(batch.shape, np.int64) for batch in (inputs[0], expected[0])]
        described = [part for shape in shapes for part in (pointer(shape), ctypes.c_long(len(shape)))]
        more = onnx.helper.np_dtype_to_tensor_dtype(inputs.dtype), inputs.itemsize, self._network.state
        # Binding saves about a microsecond, which a batch does not notice.
        for variant in (0, 1) if self._network.rows == 1 else (1,):
            instance = opened(
                peer.open_peer, bytes(self._path), *described, *map(ctypes.c_long, (variant, *more))
            )
            yield FromC(ONNX_RUNTIME, peer.act, instance, inputs, expected)

    def from_python(self):
        options, network = onnxruntime.SessionOptions(), self._network
        options.intra_op_num_threads = 1
        run = onnxruntime.InferenceSession(self._path, options, ["CPUExecutionProvider"]).run

        def step(x, state):
            if state is None:
                return run(["y"], {"x": x})[0], None
            return run(["y", "next_state"], {"x": x, "state": state})

        return FromPython(ONNX_RUNTIME, step, self._inputs, network.module_results, network.first_state)


class LiteRt:
    """It gets pixels ready-scaled and channels last, and of a stock network only the layers."""

    def __init__(self, network):
        graph, inputs = network.graph, network.observations
        start, ends = graph.inputs[0].value, [port.value for port in graph.outputs]
        if network.name in STOCK or inputs.dtype == np.uint8:
            start = network.layers[0].inputs[0]
            inputs = reference.evaluate(graph, [inputs], only=[start])[start]
        if network.name in STOCK:
            ends = [network.layers[-1].name]
        # LiteRT maps the file, so each has a name of its own.
        self._network, self._path = network, BUILD / f"{network.name}-{network.rows}.tflite"
        self._inputs = network.batches(for_c(tflite.arranged(graph, inputs)))
        self._path.unlink(missing_ok=True)
        self._path.write_bytes(tflite.translate(graph, start, ends, network.rows))

    def from_c(self):
        ctypes.CDLL(str(Path(ai_edge_litert.__file__).parent / "libLiteRt.so"), ctypes.RTLD_GLOBAL)
        peer, count = library("litert_peer.cpp", "-O2"), len(self._network.example)
        instance = opened(peer.open_peer, bytes(self._path), ctypes.c_long(count))
        return FromC(LITERT, peer.act, instance, self._inputs, self._network.module_results)

    def from_python(self):
        interpreter, network = Interpreter(str(self._path), num_threads=1), self._network
        interpreter.allocate_tensors()
        inputs = [port["index"] for port in interpreter.get_input_details()]
        outputs = [port["index"] for port in interpreter.get_output_details()]
        put, invoke, get = interpreter.set_tensor, interpreter.invoke, interpreter.get_tensor

        def step(x, state):
            put(inputs[0], x)
            if state is not None:
                put(inputs[1], state)
            invoke()
            return get(outputs[0]), None if state is None else get(outputs[1])

        return FromPython(LITERT, step, self._inputs, network.module_results, network.first_state)


def stable_baselines(network):
    """A model of the network's shape, with its weights. It gets observations that are already normalised."""
    graph, nn = network.graph, torch.nn
    is_image, shape = network.observations.dtype == np.uint8, graph.inputs[0].shape
    env = gym.Env()
    env.observation_space = (
        gym.spaces.Box(0, 255, shape, np.uint8) if is_image else gym.spaces.Box(-9, 9, shape)
    )
    outputs = graph.types[network.layers[-1].name].size
    env.action_space = gym.spaces.Discrete(outputs) if is_image else gym.spaces.Box(-1, 1, (outputs,))
    *widths, _ = (part.out_features for part in network.module.modules() if isinstance(part, nn.Linear))
    activation = next(
        type(part) for part in network.module.modules() if isinstance(part, nn.Tanh | nn.ELU | nn.ReLU)
    )
    settings = {"net_arch": [] if is_image else widths, "activation_fn": activation}
    if activation is nn.ReLU and not is_image:
        model = SAC("MlpPolicy", env, buffer_size=1, policy_kwargs=settings)
        parts = [model.actor.latent_pi, model.actor.mu]
    else:
        kind = "MlpLstmPolicy" if network.state else "CnnPolicy" if is_image else "MlpPolicy"
        model = (RecurrentPPO if network.state else PPO)(kind, env, n_steps=64, policy_kwargs=settings)
        first = model.policy.lstm_actor if network.state else model.policy.features_extractor
        parts = [first, model.policy.mlp_extractor.policy_net, model.policy.action_net]
    for theirs, given in zip(nn.ModuleList(parts).parameters(), network.module.parameters(), strict=True):
        theirs.data.copy_(given)
    inputs = network.batches(None if is_image else network.inputs)
    return FromPython(
        SB3, lambda x, state: model.predict(x, state, deterministic=True), inputs, network.actions
    )


def eigen(network, headers):
    """Both storage orders, and both with and without AVX-512 where there is that."""
    graph, sizes = network.graph, [network.graph.inputs[0].shape[0]]
    sizes += [graph.types[node.name].size for node in network.layers]
    normalises = "obs_mean" in graph.tensors
    statistics = [
        graph.tensors[name] if normalises else np.zeros(sizes[0]) for name in ("obs_mean", "obs_std")
    ]
    weights = [graph.tensors[name].ravel() for node in network.layers for name in node.inputs[1:]]
    bound = graph.action.bounds()[1].max()
    numbers = np.concatenate([*weights, *statistics, [OBS_BOUND, bound]]).astype(np.float32)
    after_last = graph.users[network.layers[-1].name][0]
    flags = [
        *("-O3", "-march=native", "-DNDEBUG", "-w", "-fvisibility-inlines-hidden", f"-I{headers}"),
        f"-DSIZES={','.join(map(str, sizes))}",
        f"-DACTIVATION={type(graph.users[network.layers[0].name][0]).__name__}",
        f"-DNORMALISES={int(normalises)}",
        f"-DSQUASHES={int(isinstance(after_last, ops.Tanh))}",
    ]
    widths = [[], ["-mno-avx512f"]] if VECTORS == "avx512f" else [[]]
    for order, width in itertools.product(("ColMajor", "RowMajor"), widths):
        peer = library("eigen_peer.cpp", *flags, f"-DORDER={order}", *width)
        instance = opened(peer.open_peer, pointer(numbers))
        yield FromC(EIGEN, peer.act, instance, network.batches(), network.actions)
