"""`rebuild extract` on Keras files, against a process that loads them with Keras. It fails below 5 times."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import REBUILD, machine, measure

LEAST = 5
BACKENDS = ("jax", "torch")
SAVE = """
import keras
from keras import layers as L
trunk = [*(L.Conv2D(*sizes, activation="relu") for sizes in [(32, 8, 4), (64, 4, 2), (64, 3)]), L.Flatten()]
models = {
    "mlp.h5": [keras.Input((8,)), L.Dense(256, "relu"), L.Dense(256, "relu"), L.Dense(4)],
    "nature_cnn.keras": [keras.Input((84, 84, 4)), *trunk, L.Dense(512, "relu"), L.Dense(6)],
    "lstm_60_steps.keras": [keras.Input((60, 10)), L.LSTM(64, return_sequences=True), L.LSTM(64), L.Dense(3)],
}
for name, layers in models.items():
    keras.Sequential(layers).save(name)
"""
LOAD = """
import os, sys
os.environ["KERAS_BACKEND"] = sys.argv[2]
import keras
keras.models.load_model(sys.argv[1], compile=False)
"""


def main() -> bool:
    print(machine())
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        env = os.environ | {"KERAS_BACKEND": BACKENDS[0]}
        subprocess.run([sys.executable, "-c", SAVE], cwd=scratch, env=env, check=True, capture_output=True)
        for file in sorted(Path(scratch).iterdir()):
            extract = [REBUILD, "extract", file, "--head", "argmax", "-o", Path(scratch, "bundle")]
            ours, *loads = measure(extract, *([sys.executable, "-c", LOAD, file, name] for name in BACKENDS))
            theirs, backend = min(zip(loads, BACKENDS, strict=True))
            ratios.append(theirs.seconds / ours.seconds)
            print(
                f"{file.name}: {ours.seconds:.2f} s and {ours.megabytes:.0f} MB. Keras on {backend}: "
                f"{theirs.seconds:.2f} s and {theirs.megabytes:.0f} MB. {ratios[-1]:.1f} times faster"
            )
    return min(ratios) < LEAST


if __name__ == "__main__":
    sys.exit(int(main()))
