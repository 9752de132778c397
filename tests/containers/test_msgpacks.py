import msgspec
from hypothesis import given
from hypothesis import strategies as st

from rebuild.containers import msgpacks

BYTES = st.sampled_from([0, 1, 2, 4, 8, 16, 31, 32, 300, 70_000]).map(lambda size: b"\x90" * size)
ATOMS = st.one_of(
    st.none(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    BYTES,
    BYTES.map(lambda data: "x" * len(data)),
    BYTES.map(lambda data: msgspec.msgpack.Ext(9, data)),
)


@given(st.lists(ATOMS, max_size=20))
def test_values_are_counted_without_decoding_them(atoms):
    data = msgspec.msgpack.encode([atoms, dict(enumerate(atoms))])
    assert msgpacks._count_values(data) == 3 + 3 * len(atoms)
