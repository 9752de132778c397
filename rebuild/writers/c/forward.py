"""What the lowerings of all ops share: where each value of the graph lies, and which node reads it next."""

from collections.abc import Sequence
from typing import NamedTuple

from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array
from rebuild.writers.c import schemes
from rebuild.writers.c.interface import Interface
from rebuild.writers.c.program import Across, Program
from rebuild.writers.c.views import View, loops


class Pixels(NamedTuple):
    """An image that is still bytes, and the arithmetic with single numbers that it awaits."""

    bytes: View
    steps: list[ops.Op]


def last_layer(graph: Graph) -> str | None:
    layers = [node.name for node in graph.nodes if isinstance(node, ops.Linear | ops.Matmul)]
    return layers[-1] if layers else None


class Forward:
    def __init__(self, graph: Graph, interface: Interface, program: Program, has_vectors: bool) -> None:
        self.graph, self.program = graph, program
        self.has_vectors = has_vectors
        """Whether this pass is for processors with vectors, which have memory to spend on speed."""
        self.schemes = schemes.choose(graph) if has_vectors else {}
        """The convolutions that take Winograd's method."""
        self.on_nan, self.on_index = (f"return {interface.macro(f'ERROR_{e}')};" for e in ("NAN", "INDEX"))
        self.values: dict[str, View | Pixels] = {}
        """A lowering that does the work of the next node too enters that node's value here."""
        self.places = {node.name: place for place, node in enumerate(graph.nodes)}
        self.mostly_zero: set[str] = set()
        self.input_orders: dict[str, Array] = {}
        """For a linear layer that takes its inputs as they lie in memory, which input each one is."""
        self.with_margins: dict[tuple[View, ops.Padding], View] = {}
        """For an image that has room for some padding, the image with that room."""
        self._seen_outside = {last_layer(graph), *(port.value for port in graph.outputs)}

    def view(self, name: str) -> View:
        """A view of the value that any kernel can read. A kernel that can read flash takes it `uncopied`."""
        if name not in self.values:
            self.values[name] = self.program.in_ram(self.program.constant(name, self.graph.tensors[name]))
        view = self.values[name]
        assert isinstance(view, View)
        return view

    def first(self, node: ops.Op) -> View:
        return self.view(node.inputs[0])

    def shape(self, node: ops.Op) -> tuple[int, ...]:
        return self.graph.types[node.name].shape

    def is_only_for(self, name: str, nodes: Sequence[ops.Op]) -> bool:
        """Whether nothing but these nodes can see the value."""
        return name not in self._seen_outside and all(user in nodes for user in self.graph.users[name])

    def follower(self, name: str) -> ops.Op | None:
        """The one node that sees this value, if that takes it once, as its first operand."""
        users = self.graph.users[name]
        is_alone = len(users) == 1 and users[0].inputs[0] == name and self.is_only_for(name, users)
        return users[0] if is_alone else None

    def padding_after(self, name: str) -> ops.Padding:
        """What a later layer will put around this image, so that room can be left for it."""
        users = (user for user in self.graph.users[name] if user.name not in self.schemes)
        paddings = [user.padding for user in users if isinstance(user, ops.Conv2d | ops.Pool)]
        paddings += [scheme.padding for scheme in self.schemes.values() if scheme.source == name]
        return max(paddings, default=(0, 0, 0, 0))

    def call(self, kernel: str, views: Sequence[View], *settings: object, for_rows: str = "") -> None:
        """Call the kernel for each element of these views, with a pointer into each.

        A batch calls the kernel `for_rows` in its place, if there is one: see `Across`.
        """
        rest = [str(setting) for setting in settings]
        lines = loops(views, lambda *at: f"{kernel}({', '.join([x.pointer for x in at] + rest)});")
        self.program.add(*lines, across=Across(for_rows, views, rest) if for_rows else None)

    def refuse_nan(self, view: View) -> None:
        self.program.add(f"if (has_nan({view.pointer}, {view.size})) {self.on_nan}")
