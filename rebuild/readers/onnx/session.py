"""A file's policy in ONNX Runtime, fed with a graph's inputs: for an import, and for `verify --against`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from rebuild.checking import onnx_runtime
from rebuild.graph.ports import ACTION, NEXT_STATE, Array
from rebuild.readers.onnx.model import Part, Port
from rebuild.readers.onnx.tensors import NUMBERS
from rebuild.readers.onnx.wiring import Wiring


class Feed(NamedTuple):
    """How one of the file's inputs is made from one of the graph's."""

    place: int
    """The index among the graph's inputs."""
    shape: tuple[int, ...]
    """What the file takes for one row. A fixed batch is filled with copies of the row."""
    has_batch: bool = True
    axes: tuple[int, ...] | None = None
    """The transposition of a row, for an image that the file takes in the other layout."""


class Session:
    """The state is laid out as a graph's is, with all pieces of a row one after another."""

    def __init__(self, wiring: Wiring, feeds: Mapping[str, Feed], copies: int = 1) -> None:
        """An input that `feeds` lacks is zero. `copies` is the size of the file's batch, if that is fixed."""
        self._wiring, self._feeds, self._copies = wiring, feeds, copies
        ports = {port.name: port for port in wiring.part.inputs}
        self._pieces = [ports[name] for name in wiring.state]
        self._sizes = [math.prod(port.shape(copies)) for port in self._pieces]
        self._session = _open(wiring.part)

    @property
    def state_has_batch(self) -> bool:
        return all(_batch_axis(port) is not None for port in self._pieces)

    def initial_state(self, rows: int) -> Array:
        return np.zeros((rows, sum(self._sizes) + bool(self._wiring.first_step)))

    def each_row(self, batch: Sequence[Array], state: Array) -> dict[str, Array]:
        """The outputs by a graph's names. All but the next state have the file's own shapes."""
        rows = []
        for row in range(len(state)):
            results, pieces = self._run([feed[row : row + 1] for feed in batch], state[row : row + 1])
            results = {name: y[0, ...] if self._copies > 1 else y for name, y in results.items()}
            (following,) = self._joined([piece.reshape(1, -1) for piece in pieces], 1)
            rows.append(results | {NEXT_STATE: following})
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    def all_rows(self, batch: Sequence[Array], state: Array) -> dict[str, Array]:
        """Like `each_row`, but in one call along the dynamic axis. A state with no such axis is left out."""
        (results, pieces), rows = self._run(batch, state), len(state)
        sizes = [piece.size for piece in pieces]
        if not (pieces and self.state_has_batch and sizes == [rows * size for size in self._sizes]):
            return results
        by_row = [
            np.moveaxis(piece.reshape(port.shape(rows)), _batch_axis(port) or 0, 0).reshape(rows, -1)
            for port, piece in zip(self._pieces, pieces, strict=True)
        ]
        return results | {NEXT_STATE: self._joined(by_row, rows)}

    def _joined(self, pieces: list[Array], rows: int) -> Array:
        return np.concatenate([*pieces, np.ones((rows, int(bool(self._wiring.first_step))))], 1)

    def _run(self, batch: Sequence[Array], state: Array) -> tuple[dict[str, Array], list[Array]]:
        """The outputs, and the pieces of the next state. An input with no batch axis gets the first row."""
        wiring, given = self._wiring, {}
        for name, feed in self._feeds.items():
            rows = (x if feed.axes is None else x.transpose(feed.axes) for x in batch[feed.place])
            shaped = [np.broadcast_to(x, feed.shape) for x in rows]
            given[name] = np.concatenate(shaped) if feed.has_batch else shaped[0]
        for port, piece in zip(self._pieces, np.split(state, np.cumsum(self._sizes), 1), strict=False):
            given[port.name] = _along_batch(port, [x.reshape(port.shape(self._copies)) for x in piece])
        if flag := wiring.first_step:
            shape = flag.shape(self._copies)
            given[flag.name] = _along_batch(flag, [np.full(shape, started <= 0) for started in state[:, -1]])
        whole = {
            port.name: np.array(
                given[port.name] if port.name in given else np.zeros(port.shape(len(state) * self._copies)),
                port.dtype,
                order="C",
            )
            for port in wiring.part.inputs
        }
        results = dict(zip(wiring.part.outputs, self._session.run(wiring.part.outputs, whole), strict=True))
        outputs = {ACTION: results[wiring.action]} | {name: results[name] for name in wiring.further}
        return outputs, [results[name] for name in wiring.state.values()]


def _batch_axis(port: Port) -> int | None:
    return next((axis for axis, dim in enumerate(port.dims or ()) if isinstance(dim, str)), None)


def _along_batch(port: Port, rows: list[Array]) -> Array:
    axis = _batch_axis(port)
    return rows[0] if axis is None else np.concatenate(rows, axis)


def _open(part: Part) -> Any:
    """The runtime is given only the part, from memory, so it opens no file."""
    inputs = [helper.make_tensor_value_info(x.name, NUMBERS[x.dtype], x.dims) for x in part.inputs]
    # Declared output shapes are often wrong, and are left out.
    outputs = [onnx.ValueInfoProto(name=name) for name in part.outputs]
    # The oldest opset in which every operator means the same, since the runtime trails the exporters.
    opset = max([9, *(onnx.defs.get_schema(node.op_type, part.opset).since_version for node in part.nodes)])
    imports = [helper.make_opsetid("", opset)]
    model = helper.make_model(
        helper.make_graph(part.nodes, "part", inputs, outputs, part.stored),
        opset_imports=imports,
        ir_version=max(helper.find_min_ir_version_for(imports), 4),
    )
    return onnx_runtime.session(model.SerializeToString(), optimised=False)
