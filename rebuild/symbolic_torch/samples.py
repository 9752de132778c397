"""Runs a layer on one sample, which has no batch axis, as most readers hold it.

`lead` is how many of the sample's first axes torch saw as part of the batch, as it does the agents in a
ConvNet, or under vmap.
"""

import math
from typing import Any

from rebuild.errors import TRUST_CODE, GraphError, NoRule, UnsupportedError
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, constant
from rebuild.symbolic_torch.functions import call
from rebuild.symbolic_torch.modules import LAYERS
from rebuild.symbolic_torch.tensors import Tensor


def run_layer(name: str, x: Value, lead: int = 0, /, **attributes: Any) -> Value:
    """The result of `torch.nn.NAME`. Tensors are arrays, and an absent setting has its default."""
    layer = LAYERS[name]
    given = {key: attributes.get(key, layer.parameters[key]) for key in layer.settings}
    given |= {key: attributes[key] for key in layer.derived if key in attributes}
    given |= {key: _stored(attributes.get(key)) for key in layer.tensors}
    # A value is never written to. Readers that care ask for themselves whether a layer works in place.
    given |= {"inplace": False} if "inplace" in given else {}
    for key in given.keys() & {"dim", "start_dim", "end_dim"}:
        if given[key] is None and x.rank != lead + 1:
            raise UnsupportedError(f"A {name} has no stated dim, and its input is no vector.", TRUST_CODE)
        given[key] = sample_axis(name, -1 if given[key] is None else given[key], x.rank, lead) - x.rank
    is_batched = layer.needs_batch_axis or lead > 1
    batch = x.reshape(math.prod(x.shape[:lead]), *x.shape[lead:]) if is_batched else x
    try:
        result = call(layer.forward, [Tensor.of(batch, x.dtype)], given)
    except NoRule as error:
        raise UnsupportedError(f"The policy uses {name} {error}.", TRUST_CODE) from None
    except GraphError as error:
        raise error.within(name) from None
    y: Value = result.read().reshape(*x.shape[:lead], *result.shape[1:]) if is_batched else result.read()
    if not is_batched and x.dtype == "float32":
        return y
    from rebuild.passes.simplify import simplify

    # This takes out the batch axis, and the casts of an integer input.
    return simplify([y if "float" in result.dtype else y.cast("int64")], {x: x})[0]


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
