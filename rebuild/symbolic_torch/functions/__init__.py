"""torch's functions over tensors, under their own names and with their own keywords.

A function has the signature of its namesake, so an argument that it does not know is a TypeError.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rebuild.errors import NoRule
from rebuild.symbolic_torch.functions import (
    attention,
    creation,
    layers,
    layout,
    pointwise,
    products,
    reductions,
    resizing,
)
from rebuild.symbolic_torch.tensors import Function

FUNCTIONS = {
    name: function
    for part in (pointwise, reductions, layout, creation, layers, products, resizing, attention)
    for name, function in part.FUNCTIONS.items()
}
"""By ATen's name, which is also the name in `torch` where that has the function."""

_KEYWORD_SYNONYMS = {
    "self": "input",
    "t": "data",
    "split_sizes": "split_size",
    "axis": "dim",
    "keepdims": "keepdim",
}


def call(function: Function, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Call any function of this package."""
    if keywords.get("out") is not None:
        raise NoRule("with out=")
    named = {_KEYWORD_SYNONYMS.get(key, key): given for key, given in keywords.items() if key != "out"}
    with np.errstate(all="ignore"):
        return function(*args, **named)
