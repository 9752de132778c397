"""The nodes after a convolution whose work it does, while its results are still in registers."""

from typing import NamedTuple

from rebuild.graph import ops
from rebuild.writers.c import margins
from rebuild.writers.c.forward import Forward
from rebuild.writers.c.views import View


class Ending(NamedTuple):
    result: View
    """Fresh scratch for the last node's value, with room for the padding of a later layer."""
    residual: View | None
    """What is added to the convolution, before any ReLU."""
    has_relu: bool


def take(forward: Forward, node: ops.Conv2d, may_add: bool = False) -> Ending:
    """Enters the values of those nodes, which the caller must then compute."""
    shape, residual = forward.shape(node), _residual(forward, node) if may_add else None
    nodes: list[ops.Op] = [node, *forward.graph.users[node.name]] if residual else [node]
    has_relu = False
    while later := forward.follower(nodes[-1].name):
        if isinstance(later, ops.Relu) and not has_relu:
            has_relu = True
        elif not (forward.has_vectors and _only_changes_rank(later, shape)):
            break
        nodes.append(later)
    while isinstance(nodes[-1], ops.Reshape) and nodes[-1].shape != shape:
        nodes.pop()
    room = forward.padding_after(nodes[-1].name) if forward.shape(nodes[-1]) == shape else (0, 0, 0, 0)
    result = margins.image(forward, shape, room, True)
    for later in nodes[1:]:
        view = result if forward.shape(later) == shape else result.reshaped(forward.shape(later))
        assert view is not None
        forward.values[later.name] = view
    return Ending(result, residual, has_relu)


def _residual(forward: Forward, node: ops.Conv2d) -> View | None:
    """The other operand, if only a sum reads the node, and that operand is there already."""
    users = forward.graph.users[node.name]
    if len(users) != 1 or not isinstance(users[0], ops.Add) or not forward.is_only_for(node.name, users):
        return None
    other = forward.values.get(next(name for name in users[0].inputs if name != node.name))
    if not isinstance(other, View) or other.stored is not None:
        return None
    return other if other.shape == forward.shape(node) and other.is_channels_last else None


def _only_changes_rank(node: ops.Op, shape: tuple[int, ...]) -> bool:
    """Such a reshape, which takes no copy, stands on each side of a convolution with one axis."""
    return isinstance(node, ops.Reshape) and [n for n in node.shape if n > 1] == [n for n in shape if n > 1]
