"""Builds a network's C, and runs it."""

import ctypes
import statistics
import subprocess
import sys
import time

import numpy as np
from timing import BUILD, CC, CFLAGS, HERE, FromC, opened

from rebuild import bundle

_FRESH_PROCESSES = 15


class Build:
    """The object file of a network, with the `seconds` and `megabytes` that generating and compiling took."""

    def __init__(self, network, variant, has_batch=False):
        self._network, self._folder = network, BUILD / f"{network.name}-{variant}"
        source, self._object = self._folder / "c", self._folder / "policy.o"
        self._compiler = [CC, "-std=c99", *CFLAGS.split(), "-fPIC", f"-I{source}"]
        self._compiler += ["-DREBUILD_BATCH", f"-DSTATE={network.state}"] if has_batch else []
        bundle.save(network.bundle, self._folder / "bundle", True)
        seconds, megabytes = zip(
            _measured(sys.executable, "-m", "rebuild", "c", self._folder / "bundle", "-o", source, "--force"),
            _measured(*self._compiler, "-c", source / "policy.c", "-o", self._object),
            strict=True,
        )
        self.seconds, self.megabytes = sum(seconds), max(megabytes)
        self._library = ctypes.CDLL(str(self._linked("calls.c", "policy.so", "-shared", "-Wl,-Bsymbolic")))

    def single(self, name):
        network, instance = self._network, opened(self._library.open_policy)
        return FromC(name, self._library.policy_act, instance, for_c(network.batches()), network.actions)

    def batched(self, name, network):
        instance = opened(self._library.open_batch, ctypes.c_size_t(network.rows))
        return FromC(name, self._library.act_batch, instance, for_c(network.batches()), network.actions)

    def delays(self):
        """The median microseconds of each kind of call that delays.c knows."""
        program, obs = self._linked("delays.c", "delays"), for_c(self._network.observations[:1]).tobytes()

        def median(kind, processes):
            outputs = [subprocess.check_output([program, kind], input=obs) for _ in range(processes)]
            return statistics.median(map(float, b"".join(outputs).split()))

        kinds = {"first": _FRESH_PROCESSES, "prepared": _FRESH_PROCESSES, "emptied": 1}
        return {kind: median(kind, processes) for kind, processes in kinds.items()}

    def _linked(self, source, name, *flags):
        command = [*self._compiler, *flags, HERE / source, self._object, "-o", self._folder / name, "-lm"]
        subprocess.run(command, check=True)
        return self._folder / name


def for_c(array):
    return array.astype(np.int32) if array.dtype == np.int64 else array


def _measured(*command):
    """The seconds and the peak megabytes of a command."""
    script = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL)"
    script += "; print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    start = time.perf_counter()
    kilobytes = subprocess.check_output([sys.executable, "-c", script, *command])
    return time.perf_counter() - start, int(kilobytes) / 1000
