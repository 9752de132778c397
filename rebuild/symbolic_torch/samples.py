"""Runs a layer on one sample, which has no batch axis, as most readers hold it.

`lead` is how many of the sample's first axes torch saw as part of the batch, as it does the agents in a
ConvNet, or under vmap.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from rebuild.errors import TRUST_CODE, GraphError, NoRule, UnsupportedError
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, constant
from rebuild.symbolic_torch.functions import call
from rebuild.symbolic_torch.modules import LAYERS
from rebuild.symbolic_torch.tensors import Function, Tensor


def layer_function(name: str, attributes: Mapping[str, Any]) -> Function:
    """The `forward` of a `torch.nn.NAME`. Tensors are arrays, and an absent setting has its default."""
    layer = LAYERS[name]
    given = {key: attributes.get(key, layer.parameters[key]) for key in layer.settings}
    given |= {key: attributes[key] for key in (*layer.also_reads, *layer.children) if key in attributes}
    given |= {key: _stored(attributes.get(key)) for key in layer.tensors}
    # A value is never written to. Readers that care ask for themselves whether a layer works in place.
    return partial(layer.forward, **given | ({"inplace": False} if "inplace" in given else {}))


def run_layer(name: str, x: Value, **attributes: Any) -> Value:
    """The result of a layer that takes and gives one tensor."""
    return results_of(name, [x], attributes)[0]


def results_of(
    name: str, inputs: Sequence[Value], attributes: Mapping[str, Any], lead: int = 0
) -> list[Value]:
    x, from_the_end = inputs[0], {}
    for key in {"dim", "start_dim", "end_dim"}.intersection(LAYERS[name].settings):
        if (dim := attributes.get(key, LAYERS[name].parameters[key])) is None and x.rank != lead + 1:
            raise UnsupportedError(f"A {name} has no stated dim, and its input is no vector.", TRUST_CODE)
        from_the_end[key] = sample_axis(name, -1 if dim is None else dim, x.rank, lead) - x.rank
    if "Pad" in name and len(attributes["padding"]) > 2 * (x.rank - lead):
        raise GraphError(f"a {name} pads more axes than {x.type} has, and so would pad the batch")
    is_batched, batch = LAYERS[name].needs_batch_axis or lead > 1, math.prod(x.shape[:lead])
    tensors = [Tensor.of(x.reshape(batch, *x.shape[lead:]) if is_batched else x, x.dtype) for x in inputs]
    try:
        returned = call(layer_function(name, {**attributes, **from_the_end}), tensors, {})
    except NoRule as error:
        raise UnsupportedError(f"The policy uses {name} {error}.", TRUST_CODE) from None
    except GraphError as error:
        raise error.within(name) from None
    results = []
    for tensor in returned if isinstance(returned, tuple) else [returned]:
        y = tensor.read().reshape(*x.shape[:lead], *tensor.shape[1:]) if is_batched else tensor.read()
        results.append(y if "float" in tensor.dtype else y.cast("int64"))
    if not is_batched and x.dtype == "float32":
        return results
    from rebuild.passes.simplify import simplify

    # This takes out the batch axis, and the casts of an integer input.
    return simplify(results, {x: x for x in inputs})


def sample_axis(name: str, dim: int, rank: int, lead: int = 0) -> int:
    """The axis of one sample that the layer's `dim` means. A positive one counts from a single batch axis."""
    axis = dim + rank if dim < 0 else dim - 1 + lead
    if axis < lead:
        problem = f"A {name} works along dim {dim}, which is the batch."
        raise UnsupportedError(problem, "Count its dims from the end, or check --obs-shape.")
    if axis >= rank:
        raise GraphError(f"a {name} works along dim {dim}, but its input has only {rank} axes")
    return axis


def _stored(array: Array | None) -> Tensor | None:
    return None if array is None else Tensor.of(constant(array), "float32")
