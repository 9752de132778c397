"""NAME_act_batch: each row has the result of the single call, whatever the other rows hold."""

import numpy as np
import pytest

import rebuild
from rebuild.checking.samples import sample_inputs
from rebuild.compose import activations, layers
from rebuild.graph import ports, reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import concat, gather, matmul
from tests.support.c_builds import (
    EACH_WIDTH,
    PROGRAMS,
    STRICT,
    assert_batch_is_single,
    compiled,
    float16,
    need,
    run,
    weights,
    width_flags,
    written,
)
from tests.support.paths import EXAMPLES

pytestmark = pytest.mark.slow

BATCH = "-DREBUILD_BATCH"
SIZES = [1, 3, 8, 9, 16, 17, 33, 48, 63, 64, 65, 100, 129, 200, 257]


def random_network(seed):
    """Linear layers of every kind, on the observation, the state and each other, with long skips."""
    rng, builder = np.random.default_rng(seed), Builder()
    obs = builder.observation("float32", (int(rng.choice(SIZES)),), ports.Box(-2, 2))
    state = builder.state(int(rng.choice(SIZES)))

    def linear(x, outputs=None):
        make = rng.choice([weights, weights, float16])
        return layers.linear(x, *make(rng, outputs or int(rng.choice(SIZES)), x.shape[-1]))

    def for_each_agent(x):
        agents = linear(x, 3 * 20).reshape(3, 1, 20)
        return matmul(agents, weights(rng, 3, 20, int(rng.choice(SIZES[:8])))[0]).flatten()

    moves = [
        linear,
        lambda x: linear(activations.relu(x)),
        lambda x: linear(activations.relu(x - 1.0)),
        lambda x: linear(x.slice(x.size // 2, x.size)),
        lambda x: activations.tanh(x) + linear(x, x.size),
        lambda x: concat([x, values[rng.integers(len(values))]]),
        lambda x: linear(linear(x, 4 * 9).reshape(4, 9), 17).flatten(),
        for_each_agent,
    ]
    values = [obs, state, concat([linear(obs), linear(state)])]
    for _ in range(8):
        values.append(rng.choice(moves)(values[-1]))
    builder.update(state, activations.tanh(linear(values[-2], state.size)))
    return builder.finish(values[-1], None, {"early": values[3]})


@pytest.mark.parametrize("seed", range(8))
def test_random_networks_at_every_count_around_the_tiles_and_blocks(tmp_path, seed):
    graph, rng = random_network(seed), np.random.default_rng(seed)
    policy = compiled(graph, tmp_path / "c", "-O0", BATCH, *width_flags(EACH_WIDTH[seed % 4]))
    for count in (*range(2, 12), 47, 48, 49, 50, 101):
        feeds = sample_inputs(graph, count, rng)
        assert_batch_is_single(policy, feeds)
    for got, expected in zip(policy(feeds), reference.run(graph, feeds), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=5e-5 * max(1, np.abs(expected).max()))


def with_faults():
    """An index that may be out of range, and a result that is NaN after the last layer if `x` is infinite."""
    rng, builder = np.random.default_rng(0), Builder()
    index = builder.observation("int64", (), ports.Discrete(3), key="count")
    x = builder.observation("float32", (4,), ports.Box(-2, 2), key="errors")
    state = builder.state(2)
    hidden = layers.linear(x, *weights(rng, 40, 4)) + gather(weights(rng, 3, 40)[0], index)
    builder.update(state, state + 1.0)
    return builder.finish(layers.linear(hidden, *weights(rng, 20, 40)), None, {"batch": hidden})


@pytest.mark.parametrize("width", ["portable", "dispatch"])
def test_a_row_that_does_not_act_keeps_what_it_had_and_the_others_act(tmp_path, width):
    graph = with_faults()
    policy = compiled(graph, tmp_path / "c", "-O0", BATCH, *width_flags(width))
    index, x, state = sample_inputs(graph, 97, np.random.default_rng(0))
    expected = reference.run(graph, [index, x, state])
    index, wanted = index.astype(np.int32), np.zeros(97, np.intc)
    index[3], x[5, 1], x[48], x[96, 0] = 3, np.nan, np.inf, np.nan
    wanted[[3, 5, 48, 96]] = 2, 1, 1, 1
    acts = wanted == 0

    for errors, hidden in ((np.full(97, 9, np.intc), np.full((97, 40), 7, "f")), (None, None)):
        after, action = state.copy(), np.full((97, 20), 7, "f")
        assert policy.act_batch(97, index, x, after, action, hidden, errors) == 2
        np.testing.assert_allclose(action, np.where(acts[:, None], expected[0], 7), atol=1e-5)
        np.testing.assert_array_equal(after, np.where(acts[:, None], expected[2], state))
        if errors is not None:
            np.testing.assert_array_equal(errors, wanted)
            np.testing.assert_allclose(hidden, np.where(acts[:, None], expected[1], 7), atol=1e-5)
    assert policy.act_batch(0, *[None] * 6) == 0


def test_a_row_that_needs_much_scratch_makes_the_blocks_smaller(tmp_path):
    rng, builder = np.random.default_rng(0), Builder()
    x = builder.observation("float32", (100_000,), ports.Box(-1, 1))
    graph = builder.finish(layers.linear(activations.tanh(x), *weights(rng, 1, x.size)))
    policy = compiled(graph, tmp_path / "c", "-O0", BATCH, "-DREBUILD_NO_DISPATCH")
    assert policy.batch_memory.nbytes < 5e6
    assert_batch_is_single(policy, sample_inputs(graph, 13, rng))


def test_without_the_flag_there_is_none_of_it_and_with_it_no_second_weight(tmp_path):
    need("cc", "nm")
    rebuild.extract(EXAMPLES / "sbx_td3.zip").export(tmp_path, "c", force=True)

    def symbols(*flags):
        run("cc", "-O0", "-DREBUILD_NO_DISPATCH", *flags, "-c", "policy.c", cwd=tmp_path)
        return {line.split()[-1] for line in run("nm", "policy.o", cwd=tmp_path).splitlines()}

    without, with_it = symbols(), symbols(BATCH)
    assert not [name for name in without if "batch" in name or "_rows" in name]
    assert "policy_act_batch" in with_it
    assert not [name for name in with_it - without if name.startswith("w_")]


def test_from_cpp_through_cmake(tmp_path):
    need("cmake", "c++")
    graph = with_faults()
    written(graph, tmp_path / "policy_c")
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.13)
        project(batch CXX)
        set(CMAKE_CXX_STANDARD 17)
        add_compile_options({" ".join(STRICT)} -DREBUILD_NO_DISPATCH)
        set(REBUILD_BATCH ON)
        add_subdirectory(policy_c)
        add_executable(batch "{PROGRAMS / "batch.cpp"}")
        target_link_libraries(batch PRIVATE rebuild::policy)
    """)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    run("cmake", "--build", tmp_path / "build")
    rows = np.arange(60)
    feeds = [rows % 3, np.repeat(rows[:, None] / 32, 4, 1).astype("f"), np.zeros((60, 2), "f")]
    action = reference.run(graph, feeds)[0][:, 19]
    expected = np.where(rows[:, None] == 50, [2, 0, 0], np.stack([0 * rows, 0 * rows + 2, action], 1))
    got = np.array(run(tmp_path / "build" / "batch").split(), float).reshape(-1, 3)
    np.testing.assert_allclose(got, expected, atol=1e-5)
