"""Rows that a graph refuses are put to its source."""

import numpy as np
import pytest

from rebuild.checking import comparison
from rebuild.errors import UnsupportedError
from rebuild.graph import ports
from rebuild.graph.builder import Builder
from rebuild.graph.values import gather
from tests.support.small_graphs import graph_of

TABLE = np.float32([0.3, -1.2, 0.7, 2.1, 0.4, 0.9])
SPACE = ports.Box(0, 8)


def looked_up(x):
    return gather(TABLE, x.cast("int64"))


@pytest.mark.parametrize("outside", ["raise", "nan"])
def test_a_source_may_have_no_action_either(outside):
    def oracle(feeds):
        table = TABLE if outside == "raise" else np.append(TABLE, [np.nan] * 3)
        return {"action": table[feeds[0].astype(int)]}

    assert comparison.check(graph_of(looked_up, SPACE, shape=(1,)), oracle, 32)


@pytest.mark.parametrize("space", [SPACE, ports.Box(7, 8)])
def test_a_source_that_answers_where_the_graph_refuses_an_index(space):
    def oracle(feeds):
        return {"action": TABLE.take(feeds[0].astype(int), mode="clip")}

    with pytest.raises(UnsupportedError, match=r"no action for \[[678].*live policy has one.*out of range"):
        comparison.check(graph_of(looked_up, space, shape=(1,)), oracle, 32)


def test_a_source_may_choose_among_scores_that_hold_nan():
    def oracle(feeds):
        return {"action": np.where(feeds[0] == 0, np.nan, feeds[0]).argmax(1)}

    assert comparison.check(graph_of(lambda x: (x / x * x).argmax(), ports.Box(), shape=(4,)), oracle, 32)


class Summing:
    def __init__(self, mode):
        self.mode = mode

    def reset(self, rows):
        self.total = np.zeros((rows, 1), np.float32)

    def step(self, step):
        self.total = self.total + TABLE.take(step[0].astype(int), mode=self.mode)
        return {"action": self.total}


def test_a_source_that_keeps_its_state_is_asked_too():
    builder = Builder()
    x, total = builder.observation("float32", (1,), SPACE), builder.state(1)
    builder.update(total, action := total + looked_up(x))
    graph = builder.finish(action)
    assert comparison.check_episode(graph, Summing("raise"), 32)
    with pytest.raises(UnsupportedError, match="live policy has one"):
        comparison.check_episode(graph, Summing("clip"), 32)
