"""Contenders, the check of their results, and the race in which they take turns."""

import ctypes
import functools
import hashlib
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "benchmark-c"
CC, CXX = os.environ.get("CC", "cc"), os.environ.get("CXX", "c++")
CFLAGS = os.environ.get("CFLAGS", "-O2")

_ROUND_MICROSECONDS = 1000
_FEWEST_WARMING_CALLS = 4
_LONG_CALL_MICROSECONDS = 10_000
"""Beside a call this long, filling the caches takes little time."""
_FEWEST_ROUNDS = 3


class Contender:
    """One way to run one network. `inputs` has a batch for each call. Of several with one name, the fastest
    counts."""

    def __init__(self, name, inputs, expected):
        self.name, self.inputs, self.expected = name, inputs, expected

    def check(self):
        """It must be new, since the results are those of one episode."""
        for batch, expected in zip(self.inputs, self.expected, strict=True):
            result = self.call(batch)
            if not np.abs(result - expected).max() <= 5e-5 * max(1, np.abs(expected).max()):
                sys.exit(f"{self.name} gave {result} in place of {expected}.")


class FromC(Contender):
    """`act(instance, batch, result)` is a C function, which a C++ loop calls."""

    def __init__(self, name, act, instance, inputs, expected):
        inputs = np.ascontiguousarray(inputs)
        super().__init__(name, inputs, expected)
        self.act, self.instance = act, instance
        self.result = np.zeros(expected[0].shape, np.int32 if expected[0].dtype == np.int64 else np.float32)

    def call(self, batch):
        if status := self.act(self.instance, pointer(batch), pointer(self.result)):
            sys.exit(f"{self.name} failed with status {status}.")
        return self.result

    def microseconds(self, first, calls):
        sizes, span = (self.inputs[0].nbytes, len(self.inputs)), (first, calls)
        arguments = pointer(self.inputs), *map(ctypes.c_long, sizes), pointer(self.result)
        return _timer()(self.act, self.instance, *arguments, *map(ctypes.c_long, span))


class FromPython(Contender):
    """`step(batch, state)` gives the result and the next state."""

    def __init__(self, name, step, inputs, expected, state=None):
        super().__init__(name, inputs, expected)
        self.step, self.state = step, state

    def call(self, batch):
        result, self.state = self.step(batch, self.state)
        return result

    def microseconds(self, first, calls):
        batches = [self.inputs[call % len(self.inputs)] for call in range(first, first + calls)]
        step, state, start = self.step, self.state, time.thread_time()
        for batch in batches:
            _, state = step(batch, state)
        return (time.thread_time() - start) / calls * 1e6


def race(field, seconds):
    """The median microseconds of a call, by name.

    Contenders take turns on one core, so that whatever else the machine does falls on all alike.
    """
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    order, times = [], {contender: [] for contender in field}
    for contender in field:
        if (estimate := contender.microseconds(0, 1)) > _LONG_CALL_MICROSECONDS:
            times[contender].append(estimate)
            order.append((contender, 0, 1))
        else:
            estimate = min(contender.microseconds(0, 4) for _ in range(3))
            calls = max(1, round(_ROUND_MICROSECONDS / estimate))
            order.append((contender, max(_FEWEST_WARMING_CALLS, calls // 4), calls))
    shuffle, end, turn = random.Random(0).shuffle, time.perf_counter() + seconds, 0
    while min(map(len, times.values())) < _FEWEST_ROUNDS or time.perf_counter() < end:
        shuffle(order)  # A fixed order would charge one contender for always following the heaviest.
        for contender, warming, calls in order:
            first = turn * (warming + calls)
            if warming:  # Untimed calls, on earlier inputs, bring the weights back into the caches.
                contender.microseconds(first, warming)
            times[contender].append(contender.microseconds(first + warming, calls))
        turn += 1
    os.sched_setaffinity(0, cores)
    medians = {}
    for contender, taken in times.items():
        medians[contender.name] = min(statistics.median(taken), medians.get(contender.name, np.inf))
    return medians


def pointer(array):
    return array.ctypes.data_as(ctypes.c_void_p)


def opened(function, *arguments):
    """The instance that a C function makes."""
    function.restype = ctypes.c_void_p
    return ctypes.c_void_p(function(*arguments))


@functools.cache
def library(source, *flags):
    """A C++ file of this folder, compiled once for each text and set of flags."""
    key = hashlib.sha256(repr((CXX, (HERE / source).read_bytes(), flags)).encode()).hexdigest()[:16]
    path = BUILD / f"{Path(source).stem}-{key}.so"
    if not path.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        subprocess.run([CXX, "-std=c++20", "-shared", "-fPIC", HERE / source, "-o", path, *flags], check=True)
    return ctypes.CDLL(str(path))


def _timer():
    function = library("timer.cpp", "-O2").time_calls
    function.restype = ctypes.c_double
    return function
