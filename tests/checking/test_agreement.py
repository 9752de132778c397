"""The rule for agreement: rounding excuses a near-tie, and nothing else."""

import numpy as np
import pytest

from rebuild.checking.agreement import compare
from rebuild.compose import activations, layers
from rebuild.graph import ops, ports, reference
from rebuild.graph.values import apply, concat
from tests.support.small_graphs import graph_of

CHOICE = graph_of(lambda x: x.argmax(), ports.Box(), shape=(3,), action_space=ports.Discrete(3))
CLOSE, CLEAR = [0.5, 0.5000001, 0], [0, 1, 0]


def judged_choice(scores, got):
    """The second score is the best in every row."""
    result = compare(CHOICE, [np.float32(scores)], CHOICE.action, np.array(got), np.ones(len(got), np.int64))
    return result.holds, result.wrong, result.near_ties


def test_agreement_excuses_a_near_tie_and_nothing_else():
    scores = [CLOSE, [0.5, 0.6, 0], CLEAR, CLEAR]
    assert judged_choice(scores, [1, 1, 1, 1]) == (True, 0, 0)
    assert judged_choice(scores, [0, 1, 1, 1]) == (True, 0, 1)
    assert judged_choice(scores, [2, 1, 1, 1]) == (False, 1, 0)
    assert judged_choice(scores, [1, 0, 1, 1]) == (False, 1, 0)


@pytest.mark.parametrize(
    ("ties", "rows", "holds"), [(4, 8, True), (5, 8, False), (3, 5, False), (1, 1, False)]
)
def test_at_most_half_of_the_rows_may_be_near_ties(ties, rows, holds):
    scores, got = [CLOSE] * ties + [CLEAR] * (rows - ties), [0] * ties + [1] * (rows - ties)
    assert judged_choice(scores, got) == (holds, 0, ties)


@pytest.mark.parametrize("error, holds", [(1e-5, True), (1e-4, False), (np.nan, False)])
def test_agreement_of_continuous_actions(error, holds):
    graph = graph_of(activations.tanh, ports.Box(), shape=(3,))
    obs = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    got = np.tanh(obs)
    got[2, 1] += error
    assert compare(graph, [obs], graph.action, got, np.tanh(obs)).holds == holds


def test_an_ill_conditioned_element_excuses_only_itself():
    graph = graph_of(lambda x: concat([apply(ops.Sin, x * 30000.0), x]), ports.Box(-1, 1), shape=(1,))
    feeds = [np.linspace(0.31117, 0.93119, 8, dtype=np.float32)[:, None]]
    (expected,) = reference.run(graph, feeds)

    def judged(error):
        got = expected.copy()
        got[:4] += np.float32(error)
        result = compare(graph, feeds, graph.action, got, expected)
        return result.wrong, result.near_ties

    assert judged([2e-4, 0]) == (0, 4)
    assert judged([0, 2e-4]) == judged([2e-4, 2e-4]) == (4, 0)


def test_large_inputs_that_cancel_may_be_summed_in_any_order():
    graph = graph_of(
        lambda x: layers.linear(x, np.float32([[0.7, 0.3, -0.7]])), ports.Box(0, 1e5), shape=(3,)
    )
    x = np.random.default_rng(0).uniform(0, [1e5, 1], (50, 2)).astype(np.float32)[:, [0, 1, 0]]
    (rounded,), exact = reference.run(graph, [x]), np.float32(0.3) * x[:, 1:2]
    assert compare(graph, [x], graph.action, rounded, exact).wrong == 0
    assert compare(graph, [x], graph.action, rounded, exact + np.float32(0.2)).wrong == 50


def test_a_huge_row_hides_no_error_in_a_small_one():
    graph, feeds = graph_of(lambda x: x * 2.0, ports.Box(0, 1e8)), [np.float32([[1e8, 1e8], [1, 2]])]
    assert not compare(graph, feeds, graph.action, np.float32([[2e8, 2e8], [2, 5]]), 2 * feeds[0]).holds
