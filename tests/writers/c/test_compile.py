"""`Policy.compile`: the same results and errors as the plain policy, from the C."""

import copy
import gc
import pickle
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import rebuild
from rebuild.checking.samples import sample_inputs
from rebuild.compose import activations, layers
from rebuild.errors import ExportError, RebuildError
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import gather
from rebuild.policy import Policy
from rebuild.writers.c import toolchain
from tests.support import c_builds
from tests.support.c_builds import STRICT, need, run, weights
from tests.support.exports import assert_close
from tests.support.graphs import bundle_of
from tests.support.paths import EXAMPLES, PENDULUM_ACTIONS

pytestmark = pytest.mark.slow


def recurrent():
    rng, builder = np.random.default_rng(0), Builder()
    x, state = builder.observation("float32", (3,), ports.Box(-2, 2)), builder.state(400)
    hidden = layers.linear(x, *weights(rng, 400, 3)) + layers.linear(state, *weights(rng, 400, 400))
    builder.update(state, hidden := activations.tanh(hidden))
    return builder.finish(layers.linear(hidden, *weights(rng, 2, 400)))


def camera():
    rng, builder = np.random.default_rng(0), Builder()
    image = builder.observation("uint8", (3, 5, 6), ports.Box(0, 255), layout="chw").cast("float32") / 255.0
    scores = layers.linear(layers.conv2d(image, *weights(rng, 4, 3, 3, 3)).flatten(), *weights(rng, 9, 48))
    return builder.finish(scores.argmax(), ports.Discrete(9))


def sampling():
    rng, builder = np.random.default_rng(0), Builder()
    index = builder.observation("int64", (), ports.Discrete(30))
    return builder.finish(gather(weights(rng, 30, 20)[0], index) + builder.noise((20,), "normal"))


GRAPHS = {"recurrent": recurrent, "camera": camera, "sampling": sampling, "typical": c_builds.typical}


@pytest.fixture(scope="module")
def pairs():
    need("cc")
    plain = {name: Policy(bundle_of(make())) for name, make in GRAPHS.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CFLAGS", "-O1 -DREBUILD_NO_DISPATCH -mtune=generic")
        return {name: (policy, policy.compile()) for name, policy in plain.items()}


def outcome(call, *arguments, **keywords):
    try:
        result = call(*arguments, **keywords)
    except RebuildError as error:
        return type(error), str(error)
    return result if isinstance(result, dict) else dict(enumerate(result))


def assert_same(pair, *arguments, method="predict", **keywords):
    expected, got = (outcome(getattr(policy, method), *arguments, **keywords) for policy in pair)
    if not isinstance(expected, dict):
        assert got == expected
        return expected
    assert list(got) == list(expected)
    for ours, theirs in zip(got.values(), expected.values(), strict=True):
        assert type(ours) is type(theirs)
        if theirs is not None:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)
    return expected


def given(policy, rows, seed=0):
    """The observation, and the state and the mask as keywords. With no `rows` there is no batch axis."""
    graph = policy._bundle.graph
    feeds = sample_inputs(graph, max(rows or 1, 1), np.random.default_rng(seed))
    named = {
        port.name: x[0] if rows is None else x[:rows] for port, x in zip(graph.inputs, feeds, strict=True)
    }
    obs = {port.name: named[port.name] for port in graph.observations}
    keywords = {"state": named.get("state"), "action_masks": named.get("action_mask")}
    return obs if graph.takes_dict else obs["obs"], keywords


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("rows", [None, 1, 2, 49, 800])
def test_any_number_of_rows_is_computed_by_the_c(pairs, name, rows):
    plain, compiled = pairs[name]
    obs, keywords = given(plain, rows)
    for method in ("predict", "run"):
        assert_same(pairs[name], obs, method=method, **keywords)
        assert_same(pairs[name], obs, method=method)
    with mock.patch("rebuild.graph.reference.run", side_effect=AssertionError):
        compiled.predict(obs, **keywords)


X, STATE = np.float32([[1, 2, 3], [0, 0, 0], [-1, 0.5, 2]]), np.full((3, 400), 0.1, np.float32)
IMAGES = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 6), np.uint8)
NAN_ROW = np.where([[0], [1], [0]], np.nan, X).astype(np.float32)


ODD_OBSERVATIONS = {
    "recurrent": [
        *(X.tolist(), X.astype(float), X.astype(int), X.astype(">f4"), X.T, X[::-1], X[:0]),
        *(X[:, :2], X[:, :1], X[None], X[0, 0], np.float32([]), "text", None, (X[0], {})),
        *(NAN_ROW, NAN_ROW[1], X + np.inf, X.astype(float) * 1e300),
    ],
    "camera": [
        *(IMAGES.transpose(0, 2, 3, 1), IMAGES[0].transpose(1, 2, 0), IMAGES + 0.0),
        *(IMAGES / 255, IMAGES.astype(np.int8), IMAGES[..., :1]),
    ],
    "sampling": [3, [0, 29], [0, 30], -1, 2**32 + 3, [1] * 800 + [2**32 + 3], 2.0, 2.5],
    "typical": [
        {"camera": np.zeros((3, 11, 9)), "joints": np.full(19, np.nan)},
        {"camera": np.zeros((3, 11, 9))},
    ],
}


@pytest.mark.parametrize("name", ODD_OBSERVATIONS)
def test_an_odd_or_bad_observation_has_the_outcome_of_the_plain_policy(pairs, name, recwarn):
    for observation in ODD_OBSERVATIONS[name]:
        assert_same(pairs[name], observation)
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


def test_so_has_an_odd_or_bad_state(pairs):
    pair, nan_row = pairs["recurrent"], np.where([[0], [0], [1]], np.nan, STATE).astype(np.float32)
    for state in (STATE.astype(float), STATE.tolist(), STATE[:1], STATE[0], STATE[:, :1], nan_row):
        for observation in (X, X[:1], X[0]):
            assert_same(pair, observation, state)
    for start in (True, [0, 1, 0], np.zeros(3, bool), [0, 1]):
        assert_same(pair, X, STATE, start)
    # These are too many for the buffers, so the C reads them where they are.
    assert_same(pair, np.asfortranarray(NAN_ROW.repeat(30, 0)), np.asfortranarray(nan_row.repeat(30, 0)))
    assert_same(pair, X, STATE, None, [True])
    assert_same(pairs["camera"], IMAGES, STATE, [True])


def test_sampling(pairs):
    drawn = assert_same(pairs["sampling"], [1, 2], deterministic=False, rng=3)
    assert not np.allclose(drawn[0], assert_same(pairs["sampling"], [1, 2])[0])
    assert_same(pairs["sampling"], 1, noise=np.ones(20), method="run")
    assert assert_same(pairs["recurrent"], X, deterministic=False)[0] is rebuild.OptionError


@pytest.mark.parametrize("copies", [1, 30])
def test_a_later_call_changes_neither_a_result_nor_an_argument(pairs, copies):
    _, policy = pairs["recurrent"]
    x, state = X.repeat(copies, 0), STATE.repeat(copies, 0)
    results = [*policy.predict(x, state), *policy.run(x, state).values()]
    kept = copy.deepcopy(results)
    policy.predict(-x, results[1])
    policy.run(-x)
    for result, before in zip([*results, state], [*kept, STATE.repeat(copies, 0)], strict=True):
        np.testing.assert_array_equal(result, before)


def test_threads_do_not_share_memory(pairs):
    plain, policy = pairs["recurrent"]
    calls = [given(plain, 1 + seed % 9, seed) for seed in range(100)]
    alone = [policy.predict(obs, **keywords) for obs, keywords in calls]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda call: policy.predict(call[0], **call[1]), calls))
    np.testing.assert_equal(together, alone)


def test_it_is_a_whole_policy_and_pickles(pairs, tmp_path, monkeypatch):
    plain, policy = pairs["camera"]
    assert type(policy) is Policy and repr(policy) == f"{repr(plain)[:-1]}, compiled>"
    assert policy.describe() == plain.describe()
    policy.save(tmp_path / "bundle")
    assert rebuild.load(tmp_path / "bundle").describe() == plain.describe()
    again = pickle.loads(pickle.dumps(policy))
    assert repr(again) == repr(policy)
    assert_same((plain, again), IMAGES)
    monkeypatch.setenv("CC", "no-such-compiler")
    for same in (policy.compile(), copy.copy(policy), copy.deepcopy(policy)):
        assert_same((plain, same), IMAGES)


@pytest.mark.parametrize("flags", [None, "-Ofast -g -DREBUILD_PORTABLE"])
def test_the_example_gives_sbx_actions_and_leaves_nothing_behind(tmp_path, monkeypatch, flags):
    need("cc", maps := Path("/proc/self/maps"))
    monkeypatch.setenv("CFLAGS", " ".join([flags, *STRICT])) if flags else monkeypatch.delenv("CFLAGS")
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path / "temporary files"))
    folder.mkdir()
    policy, recorded = rebuild.extract(EXAMPLES / "sbx_td3.zip").compile(), np.load(PENDULUM_ACTIONS)
    gc.collect()
    assert_close(policy.predict(recorded["obs"])[0], recorded["action"])
    assert not list(folder.iterdir()) and str(folder) in maps.read_text()
    del policy
    gc.collect()
    assert str(folder) not in maps.read_text()


def test_flags_that_do_not_optimise_still_get_a_fast_build(monkeypatch):
    monkeypatch.setenv("CFLAGS", "-I/opt/include")
    assert toolchain.fastest_flags()[0] == "-O2"
    monkeypatch.setenv("CFLAGS", "-mavx2 -mfma")
    assert "-march=native" not in toolchain.fastest_flags()


def test_with_no_compiler_it_says_what_to_install(pairs, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(ExportError, match="Could not run the C compiler") as refusal:
        pairs["camera"][0].compile()
    assert "apt install gcc" in refusal.value.advice


@pytest.mark.parametrize(("byte", "words"), [(0, "does not match"), (0xFF, "acts on none")])
def test_a_build_that_computes_wrongly_or_gives_only_nan_is_refused(
    pairs, tmp_path, monkeypatch, byte, words
):
    spoils_weights = f"#define memcpy(y, x, n) ((n) > 9999 ? memset(y, {byte}, n) : memcpy(y, x, n))"
    (tmp_path / "fault.h").write_text(f"#include <string.h>\n{spoils_weights}\n")
    monkeypatch.setenv("CFLAGS", f"-O0 -DREBUILD_PORTABLE -include {tmp_path / 'fault.h'}")
    with pytest.raises(ExportError, match=words):
        pairs["recurrent"][0].compile()


def test_a_thread_that_outlives_the_main_one_can_compile(monkeypatch):
    need("cc")
    monkeypatch.setenv("CFLAGS", "-O0 -DREBUILD_PORTABLE")
    program = """if True:
        import sys, threading, rebuild
        policy = rebuild.extract(sys.argv[1])
        threading.Thread(target=lambda: print(threading.main_thread().join() or policy.compile())).start()
    """
    assert "compiled>" in run(sys.executable, "-c", program, EXAMPLES / "sbx_td3.zip")
