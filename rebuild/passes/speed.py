"""The rewrites that every target gains from. `extract` runs them on every policy, whatever its source."""

import contextlib
from dataclasses import replace

from rebuild.bundle import Bundle
from rebuild.errors import GraphError
from rebuild.graph.builder import Builder
from rebuild.graph.ports import ACTION
from rebuild.graph.values import Value
from rebuild.passes.folding import Folding
from rebuild.passes.look_up import look_up_codes
from rebuild.passes.padding import fuse_padding


def speed_up(bundle: Bundle) -> Bundle:
    """The bundle with a faster graph, or the very same bundle if there is nothing to gain."""
    graph, builder, changed = bundle.graph, Builder(), False
    fold = Folding(graph)

    def rewrite(value: Value) -> Value:
        nonlocal changed
        new = fold(value)
        # A step that was folded gives its operand, which has had its turn.
        if new.name == value.name:
            new = fuse_padding(new)
            # A weight that other layers read would be stored twice.
            weights = [weight for weight in value.operands[1:2] if weight.type.constant]
            if all(len(graph.users[weight.name]) <= 1 for weight in weights):
                new = look_up_codes(new)
        changed |= new is not value
        return new

    # The rewritten graph may be past a limit that the given one is within.
    with contextlib.suppress(GraphError):
        outputs = builder.call(graph, rewrite=rewrite)
        if changed:
            return replace(bundle, graph=builder.finish(outputs.pop(ACTION), graph.action.space, outputs))
    return bundle
