import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rebuild import CheckpointError, limits
from rebuild.containers import yamls
from rebuild.containers.arrays import as_array
from rebuild.containers.records import Global, is_call

SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SCALARS | st.binary() | st.sets(st.integers(0, 9)),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@given(VALUES, st.booleans())
def test_plain_data_comes_back_as_it_was_dumped(value, flow):
    assert yamls.loads(yaml.dump(value, default_flow_style=flow).encode(), "file") == value


def test_tags_are_inert(tmp_path):
    mark = tmp_path / "ran"
    text = f"[!!python/object/apply:os.mkdir ['{mark}'], !!python/name:os.mkdir '', !own 3, 2026-13-45]"
    call, *others = yamls.loads(text.encode(), "file")
    assert is_call(call, "os", "mkdir")
    assert others == [Global("os", "mkdir"), "3", "2026-13-45"]
    assert not mark.exists()


def test_numpy_values():
    scalar, array = yamls.loads(yaml.dump([np.int64(3), np.eye(2)]).encode(), "file")
    assert (scalar, as_array(array, "it").tolist()) == (3, [[1, 0], [0, 1]])


LONG = "a" * 100_000


def test_aliases_and_merges_within_the_limit():
    text = f"a: &a {{x: &x {LONG}}}\nb: [{'{<<: *a, y: *x}, ' * 9}]"
    assert yamls.loads(text.encode(), "file")["b"] == [{"x": LONG, "y": LONG}] * 9


def chained(each, count):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{i + 1}: &a{i + 1} {each.replace('N', str(i))}\n" for i in range(count)
    )


@pytest.mark.parametrize(
    "text",
    [
        chained("[*aN, *aN]", 40),
        chained("{<<: [*aN, *aN]}", 40),
        chained("[*aN]", 100),
        "- " * 100_000,
        "#" * (limits.YAML_BYTES + 1),
        "- 1\n" * limits.YAML_VALUES,
        f"a: &a {LONG}\nb: [{'*a, ' * 21}]",
        f"a: &a [{LONG}]\nb: [{'*a, ' * 21}]",
        f"a: &a {{x: {LONG}}}\nb: [{'{<<: *a}, ' * 21}]",
        f"&a {{x: 1, <<: [{'*a, ' * 21}]}}",
        f"%TAG !a! tag:{LONG}\n---\n[{'!a!x 1, ' * 21}]",
        f"? {LONG}\n: [{'1, ' * 1000}]",
    ],
    ids=[
        "aliases", "merges", "depth by aliases", "depth", "bytes", "values", "text", "text in a list",
        "merged text", "a merge of itself", "tags", "a long key",
    ],
)  # fmt: skip
def test_past_a_limit(text):
    with pytest.raises(CheckpointError, match="past the limit"):
        yamls.loads(text.encode(), "file")


@pytest.mark.parametrize(
    "data", [b"a:\n\tb: 1", b"a: *b", b"\xff\x00\xfe", b"? [1]\n: 2", b"a: !!int x", b"a: 1\n---\nb: 2"]
)
def test_what_is_not_yaml(data):
    with pytest.raises(CheckpointError, match="file is not valid YAML"):
        yamls.loads(data, "file")
