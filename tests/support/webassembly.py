"""Builds C into WebAssembly by the recipe in examples/browser, and calls the module in Node.js."""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.c_builds import STRICT, need, run
from tests.support.paths import EXAMPLES

RECIPE = EXAMPLES / "browser"

_START = f"""
import {{ readFileSync }} from "node:fs";
import {{ loadPolicy }} from "{(RECIPE / "load_policy.mjs").as_uri()}";
const bytes = readFileSync(process.argv[1]);
const data = JSON.parse(readFileSync(0, "utf8"));
const print = (value) => console.log(JSON.stringify(value, (_, x) => (ArrayBuffer.isView(x) ? [...x] : x)));
"""


@functools.cache
def _has_libraries():
    """Asked for a file that it lacks, clang gives a path that does not exist."""
    questions = ("-print-file-name=libc.a", "-print-libgcc-file-name")
    answers = (subprocess.check_output(["clang", "--target=wasm32-wasi", it], text=True) for it in questions)
    return all(Path(answer.strip()).is_file() for answer in answers)


def build(folder, module, *flags):
    need("clang", "wasm-ld")
    if not _has_libraries():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs wasi-libc, libclang-rt-dev-wasm32")
    run(RECIPE / "build_wasm.sh", folder, module, "-std=c99", *STRICT, *flags)
    return module


def in_node(module, code, data=None):
    """What `code` passes to each `print`. It has `loadPolicy`, the module's `bytes`, and `data`."""
    need("node")
    given = json.dumps(data, default=lambda array: array.ravel().tolist())
    printed = run("node", "--input-type=module", "-e", _START + code, module, input=given)
    return [json.loads(line) for line in printed.splitlines()]
