"""What one pass has seen, by which its result is judged afterwards."""

import ast
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rebuild.graph.ports import Array
from rebuild.graph.values import Value
from rebuild.readers.own_code.following.values import Unknown


@dataclass(eq=False)
class Recurrence:
    """One call of a recurrent layer, with the parts of its state."""

    before: list[Value]
    after: list[Value] = field(default_factory=list)
    weights: list[tuple[Array, Array]] = field(default_factory=list)
    """Those of the input and of the state, for each of its layers."""
    steps: int = 1


class FirstLayer(NamedTuple):
    """The first layer with weights that the observation has reached."""

    kind: str
    input_shape: tuple[int, ...]
    rows: int
    """The length of its weight's first axis."""


@dataclass(eq=False)
class Trace:
    executed: set[ast.stmt] = field(default_factory=set)
    entered: set[ast.AST] = field(default_factory=set)
    """The functions that were called."""
    attributes_read: set[str] = field(default_factory=set)
    result_names: dict[int, tuple[Any, list[str]]] = field(default_factory=dict)
    """By the id of a tuple that was returned, the tuple and the source text of its parts."""
    replaced: dict[str, None] = field(default_factory=dict)
    """What was left out or replaced, as phrases for the summary."""

    truths_tested: set[str] = field(default_factory=set)
    """The names of the unknowns that the code has branched on as they are."""
    branch_on_the_network: Unknown | None = None

    draws: int = 0
    noise_size: int = 1
    """How many numbers the last draw of noise has, as far as that is known."""
    noise_factor: float = 0.0
    """The number by which noise was last multiplied."""
    samples: set[Value] = field(default_factory=set)
    """The nodes that mark where a sample was replaced. Each adds zero to the mode."""
    hidden_samples: set[Value] = field(default_factory=set)
    """Those of the distributions that the method returns, and leaves to other code to draw from."""

    first_layer: FirstLayer | None = None
    layers_passed: int = 0
    recurrences: list[Recurrence] = field(default_factory=list)
