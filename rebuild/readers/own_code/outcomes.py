"""How a method is called, and what one pass through it can come to."""

import enum
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rebuild.errors import OptionError
from rebuild.graph.values import Value
from rebuild.readers.own_code.building import Pass
from rebuild.readers.own_code.fitting import Misfit
from rebuild.readers.own_code.following.values import Unknown
from rebuild.readers.own_code.results import Part
from rebuild.readers.own_code.subjects import Subject


class State(NamedTuple):
    """A recurrent layer's state, as arguments of the method."""

    parameters: tuple[str, ...]
    """One takes an LSTM's pair, or two take a part each."""
    values: tuple[Value, ...]


class Call(NamedTuple):
    subject: Subject
    observation: Value
    is_tensor: bool
    is_batched: bool
    dtype: Literal["float32", "int64"] = "float32"
    """The observation's type in torch. Its value is float32, like that of every tensor that is followed."""
    flags: tuple[tuple[str, bool], ...] = ()
    """The arguments that are given the opposite of their defaults."""
    state: State | None = None


@dataclass(eq=False)
class Acted:
    call: Call
    run: Pass
    action: Value
    is_integer: bool
    next_state: list[Value]
    mark: Hashable
    """Equal for actions that are computed in the same way."""
    trunk: frozenset[int]
    """Equal for actions that are computed in the same way up to their last layers."""
    is_final: bool
    """Whether the code shows that no head is missing."""
    along_one: set[str]
    """The kinds of its reductions over one number, as when an axis is mistaken for the batch."""
    is_sampled: bool
    part: Part | None
    """Which of several results the action is."""
    size_depends_on: Unknown | None = None
    """The unknown by which another way gives the first layer another number of inputs."""
    fails_some_way: bool = False
    """Whether another way through the code does not take an observation of this shape."""
    passed_over: Sequence[str] = ()
    """The agents' methods that were not taken, because they lack their network."""


class Blocked(NamedTuple):
    """The action needs something that is not known."""

    call: Call
    run: Pass
    cause: Unknown | OptionError


class Failure(enum.Enum):
    RAISES = ""
    EXPLORES = "its result is random"
    IGNORES_THE_NETWORK = "its result does not come from the network"
    LOSES_THE_STATE = "it does not take and give its state"


class Failed(NamedTuple):
    call: Call
    run: Pass
    kind: Failure
    error: str = ""

    @property
    def is_of_shape(self) -> bool:
        """Whether another shape of observation might have helped. A pair of inputs is unpacked into two."""
        is_of_values = self.error.startswith(("RuntimeError", "IndexError", "ValueError", "AssertionError"))
        return is_of_values and not self.error.endswith(("unpacked into 2", "is given no tensors"))

    @property
    def progress(self) -> tuple[int, ...]:
        """How far the call got. The furthest is the likeliest to have been meant."""
        is_of_form = self.error.startswith(("TypeError", "AttributeError"))
        run = self.run
        return (
            run.is_acting,
            run.network is not None,
            run.trace.layers_passed,
            self.kind != Failure.EXPLORES,
            not is_of_form,
            bool(run.trace.first_layer),
        )


Outcome = Acted | Blocked | Failed | Misfit
