"""Every string that a file can put into a bundle stays text, in every target and for whoever loads it."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import rebuild
from rebuild.bundle import Bundle, Provenance
from rebuild.compose import layers
from rebuild.graph.builder import Builder
from rebuild.graph.values import concat, constant
from rebuild.targets import TARGETS
from rebuild.verify.exports import open_export
from tests.support import jit
from tests.support.c_builds import need

MARK = "REBUILD_TEST_RAN"
CODE = f"__import__({'+'.join(f'chr({ord(c)})' for c in 'os')}).environ.update({MARK}=str(1))"
PIECES = [
    CODE, f'"+str({CODE})+"', f"'+str({CODE})+'", f"{{{CODE}}}", f"\n{CODE}\n", f"# type: ({CODE}) -> int",
    "#type:", '"""', "'", "\\", "\\N{", "\r", "\x1b", "\x85", "\u2028", "\u202e", "é", "😀", "%s", "$name",
    "*/", "/*", "??/", "\n#error injected\n", ')"', "L[", "]", ".", "/", "..", " ", "coding: utf-7", "graph",
]  # fmt: skip
TEXT = st.lists(st.sampled_from(PIECES) | st.text(st.characters(min_codepoint=1, codec="utf-8"), max_size=3))
NOT_CARRIED = {"pt2": "'\""}

pytestmark = pytest.mark.slow


def bundle_with(keys, texts):
    """Gives twice each entry, in the keys' order. The texts are its notes and the names of its weights."""
    builder = Builder()
    x = concat([builder.observation("float32", (1,), key=key) for key in sorted(keys)]) * 2.0
    for text in texts:
        y = layers.linear(x, np.eye(x.size) / 2)
        y.label = text
        x = y + y + constant(np.zeros(x.size), text)
    whole = "".join(texts)
    return Bundle(builder.finish(x), Provenance(whole, whole, {whole: whole}), tuple(texts), tuple(texts))


def assert_carried(bundle, format, path):
    rebuild.Policy(bundle).export(path, format)
    export = open_export(path, bundle)
    assert export.description["fingerprint"] == bundle.fingerprint()
    assert format == "c" or export.description["notes"] == list(bundle.notes)
    numbers = np.arange(len(bundle.graph.inputs), dtype=np.float32)
    outputs = export.start().step([np.full((1, 1), number) for number in numbers])
    np.testing.assert_array_equal(outputs["action"], [2 * numbers])


@pytest.mark.parametrize("format", TARGETS)
@settings(max_examples=8)
@given(st.lists(TEXT.map("".join), max_size=6, unique=True))
@example(PIECES)
def test_any_text_is_carried_or_refused_and_never_run(format, texts):
    need(*["cc"] if format == "c" else [])
    refused = [key for key in texts if set(key) & set(NOT_CARRIED.get(format, ""))]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CFLAGS", "-O0 -DREBUILD_PORTABLE")
        patch.setenv(MARK, "0")
        for key in refused:
            with pytest.raises(rebuild.ExportError, match="The observation's key"):
                rebuild.Policy(bundle_with(["a", key], [])).export(Path(folder, "out"), format)
        assert not os.listdir(folder)
        assert_carried(bundle_with({"a", *texts} - set(refused), texts), format, Path(folder, "out"))
        assert os.listdir(folder) == ["out"]
        assert os.environ[MARK] == "0"


def test_the_code_of_these_tests_does_leave_its_mark(monkeypatch):
    monkeypatch.setenv(MARK, "0")
    eval(CODE)
    assert os.environ[MARK] == "1"


def test_a_layer_may_be_named_like_an_attribute_of_torchs_own_modules(tmp_path):
    names = ["code", "graph", "meta", "recompile", "range_constraints", "validate_inputs", "training"]
    assert_carried(bundle_with(["a"], names), "pt2", tmp_path / "out")


def test_the_plain_module_can_be_scripted_whatever_its_keys():
    key = "# type: (Tensor) -> Tensor"
    module = jit.script(rebuild.Policy(bundle_with([key], [])).to_torch())
    assert module({key: torch.ones(1, 1)}).tolist() == [[2.0]]


def test_the_json_of_verify_is_ascii(cli):
    name = "é\u202e\x9b.onnx"
    policy = rebuild.Policy(bundle_with(["a"], []))
    policy.save("bundle")
    policy.export(name)
    status, printed, _ = cli("verify", "bundle", name, "--json")
    assert (status, printed.isascii()) == (0, True)
    assert json.loads(printed)["comparisons"][0]["subject"] == name
