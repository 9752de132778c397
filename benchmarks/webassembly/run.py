"""Size and speed of our C as WebAssembly, with and without SIMD128, against our ONNX in onnxruntime-web.

    python benchmarks/webassembly/run.py

It needs what docs/targets/browser.md installs, and Node.js.
The policies are Stable-Baselines3's defaults, untrained.
"""

import gzip
import json
import subprocess
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3 import DQN, PPO, SAC

import rebuild

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "browser"
RUNTIME = ("ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm")
JOINTS, TORQUES = gym.spaces.Box(-3, 3, (17,)), gym.spaces.Box(-1, 1, (6,))
FRAMES, BUTTONS = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8), gym.spaces.Discrete(6)


class Spaces(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space


def models():
    yield "PPO, 17-64-64-6", PPO("MlpPolicy", Spaces(JOINTS, TORQUES), seed=0)
    yield "SAC, 17-256-256-6", SAC("MlpPolicy", Spaces(JOINTS, TORQUES), buffer_size=1, seed=0)
    yield "DQN, Nature CNN", DQN("CnnPolicy", Spaces(FRAMES, BUTTONS), buffer_size=1, seed=0)


def measure(model, folder):
    """For each contender, the files that a page must download and the microseconds for an action."""
    policy = rebuild.extract(model)
    policy.export(folder / "c", "c")
    policy.export(folder / "policy.onnx")
    downloads = {}
    for name, flag in (("simd128", "-msimd128"), ("plain", "-mno-simd128")):
        subprocess.run([EXAMPLE / "build_wasm.sh", folder / "c", folder / f"{name}.wasm", flag], check=True)
        downloads[name] = [folder / f"{name}.wasm", EXAMPLE / "load_policy.mjs"]
    runtime = [EXAMPLE / "node_modules/onnxruntime-web/dist" / file for file in RUNTIME]
    downloads["onnxruntime-web"] = [folder / "policy.onnx", *runtime]

    model.observation_space.seed(0)
    obs = np.stack([model.observation_space.sample() for _ in range(32)])
    given = {"type": obs.dtype.name, "shape": obs.shape[1:], "rows": obs.reshape(len(obs), -1).tolist()}
    timer = ["node", HERE / "timer.mjs", folder]
    timed = json.loads(subprocess.check_output(timer, input=json.dumps(given), text=True))
    expected = model.predict(obs, deterministic=True)[0].reshape(len(obs), -1)
    for name, files in downloads.items():
        np.testing.assert_allclose(timed[name]["actions"], expected, rtol=0, atol=5e-5)
        yield name, [file.read_bytes() for file in files], timed[name]["microseconds"]


def main():
    print("| Policy | Run as | Download, kB | With gzip, kB | An action, µs |\n|---|---|---|---|---|")
    for title, model in models():
        with tempfile.TemporaryDirectory() as folder:
            for name, files, microseconds in measure(model, Path(folder)):
                size, packed = (sum(map(len, it)) / 1000 for it in (files, map(gzip.compress, files)))
                print(f"| {title} | {name} | {size:,.0f} | {packed:,.0f} | {microseconds:,.1f} |", flush=True)


if __name__ == "__main__":
    main()
