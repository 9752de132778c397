"""A graph of one observation, from a function over values."""

from rebuild.graph.builder import Builder


def graph_of(function, space, dtype="float32", shape=(2,), action_space=None):
    builder = Builder()
    return builder.finish(function(builder.observation(dtype, shape, space).cast("float32")), action_space)
