"""The self-test must notice a faulty build, and must pass a sound one."""

import numpy as np
import pytest

from rebuild.compose import activations, layers
from rebuild.graph import ops, ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import apply
from rebuild.writers import c
from rebuild.writers.c.examples import choose_examples
from tests.support.c_builds import compiled, typical, weights, width_flags, written
from tests.support.graphs import bundle_of

pytestmark = pytest.mark.slow


def network(head):
    rng, builder = np.random.default_rng(0), Builder()
    x = builder.observation("float32", (9,), ports.Box(-1, 1))
    x = activations.tanh(layers.linear(x, *weights(rng, 40, 9)))
    return builder.finish(head(x, *weights(rng, 3, 40)))


def faulty(graph, folder, sound, broken):
    source = written(graph, folder) / "policy.c"
    assert sound in source.read_text()
    source.write_text(source.read_text().replace(sound, broken))
    return compiled(graph, folder)


HEADS = {
    "saturated": lambda x, weight, bias: layers.linear(x, weight, bias + 9).clip(-1.0, 1.0),
    "one_action": lambda x, weight, bias: layers.linear(x, weight, bias + np.array([0, 9, 0])).argmax(),
}


@pytest.mark.parametrize("head", HEADS)
def test_it_sees_a_small_fault_behind_an_action_that_never_changes(tmp_path, head):
    graph = network(HEADS[head])
    assert compiled(graph, tmp_path / "sound").self_test() == 0
    assert faulty(graph, tmp_path / "c", "add(x, splat(2.0f))", "add(x, splat(2.01f))").self_test() == 1


@pytest.mark.parametrize(
    ("sound", "broken"),
    [
        ("x[i] > most ? i : best", "x[i] < most ? i : best"),
        ("memcpy(p->state, x", "if (!p) memcpy(p->state, x"),
        ("if (out_scores)", "memset(out_scores, 0, 20);\nif (!out_scores)"),
        ("return has_sign(from_bits(found))", "return has_sign(from_bits(found)) > 999"),
    ],
)
def test_it_sees_faults_in_the_head_the_state_further_outputs_and_the_nan_check(tmp_path, sound, broken):
    assert faulty(typical(), tmp_path / "c", sound, broken).self_test() != 0


def test_it_leaves_the_policy_reset(folders):
    policy = compiled(typical(), folders["typical"])
    assert policy.self_test() == 0
    assert not policy.memory[:42].any()


def test_it_prefers_actions_that_differ_and_are_not_saturated():
    graph = network(lambda x, weight, bias: layers.linear(x, weight[:1] * 3).clip(-1.0, 1.0))
    actions = [
        example.expected[graph.action.value] for example in choose_examples(graph, [graph.action.value])
    ]
    assert len(np.unique(actions)) == 4
    assert np.abs(actions).max() < 1


@pytest.mark.parametrize("width", ["portable", "baseline", "avx512"])
def test_it_passes_a_policy_that_is_always_on_a_near_tie(tmp_path, width):
    def head(x, weight, bias):
        rows = np.nextafter(weight[0].astype("f"), np.random.default_rng(0).normal(size=(8, 40)).astype("f"))
        return layers.linear(x, rows).argmax()

    graph = network(head)
    assert choose_examples(graph, [graph.action.value]) == []
    assert compiled(graph, tmp_path / "c", *width_flags(width), "-O0").self_test() == 0


def test_it_passes_a_policy_whose_sums_cancel(tmp_path):
    rng, builder = np.random.default_rng(0), Builder()
    weight = rng.normal(size=(20, 300))
    x = builder.observation("float32", (300,), ports.Box(1000, 1001))
    graph = builder.finish(layers.linear(x, weight - weight.mean(1, keepdims=True)))
    assert compiled(graph, tmp_path / "c").self_test() == 0
    broken = faulty(graph, tmp_path / "faulty", "k < count; k++", "k < count - 1; k++")
    assert broken.self_test() == 1


def test_with_no_usable_example_it_fails_and_the_command_says_so(tmp_path):
    builder = Builder()
    graph = builder.finish(apply(ops.Sqrt, builder.observation("float32", (2,), ports.Box(-2, -1))))
    assert "policy_self_test will fail" in c.write(bundle_of(graph), tmp_path / "c", False)
    assert compiled(graph, tmp_path / "c").self_test() == -1
