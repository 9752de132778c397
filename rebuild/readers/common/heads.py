"""The end of a policy: its action, and what else it can give. A library's own arithmetic is in its reader."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rebuild import limits
from rebuild.errors import GraphError
from rebuild.graph.builder import Builder
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Discrete, MultiDiscrete, Space
from rebuild.graph.values import Value, constant, stack
from rebuild.options import Options
from rebuild.readers.common.notes import Notes


class Head(NamedTuple):
    action: Value
    space: Space | None = None
    extra_outputs: Mapping[str, Callable[[], Value]] = {}
    """What --outputs may ask for. Each is built only then, so that a critic is otherwise never read."""
    has_logits: bool = False
    """Whether `scores` are those of a distribution, which --sample can draw from."""

    def with_output(self, name: str, build: Callable[[], Value]) -> "Head":
        return self._replace(extra_outputs={**self.extra_outputs, name: build})

    def finish(self, builder: Builder, options: Options, subject: str) -> Graph:
        """The graph with the chosen outputs. `subject` names the policy in a refusal: "This PPO policy"."""
        chosen = options.chosen_outputs(self.extra_outputs, subject, self.has_logits)
        return builder.finish(self.action, self.space, {name: build() for name, build in chosen.items()})


def best(scores: Value, sizes: Sequence[int] = (), masked: Value | None = None) -> Head:
    """The arg-max of the last axis or, with `sizes`, of each part of it. `masked` scores decide, if given."""
    deciding, extra_outputs = masked or scores, {"scores": lambda: scores}
    if not sizes:
        return Head(deciding.argmax(), Discrete(scores.shape[-1]), extra_outputs)
    if len(sizes) * (scores.size // scores.shape[-1]) > limits.NODES:
        raise GraphError(f"an action has more than {limits.NODES:,} parts, which is the limit")
    action = stack([part.argmax() for part in deciding.split(sizes)], -1)
    return Head(action, MultiDiscrete(tuple(sizes) * (action.size // len(sizes))), extra_outputs)


def clip_to_bounds(x: Value, low: Array, high: Array, notes: Notes) -> Value:
    notes.built_in.append("clipping to the action bounds")
    return x.clip(constant(low, "action_low"), constant(high, "action_high"))
