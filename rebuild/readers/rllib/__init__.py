"""Ray RLlib checkpoints of both API stacks. The action is the one that `step` gets with explore=False."""

from rebuild.bundle import Bundle, Provenance
from rebuild.graph.builder import Builder
from rebuild.options import Options
from rebuild.readers.common.infinite_variance import zero_infinite_variance
from rebuild.readers.common.notes import Notes
from rebuild.readers.rllib import layout

_LAST_KNOWN_RELEASE = (2, 61)


recognise = layout.find


def read(checkpoint: layout.Checkpoint, options: Options) -> Bundle:
    from rebuild.readers.rllib import new_stack, old_stack

    name = checkpoint.choose(options.module)
    builder, notes = Builder(), Notes(specific=list(checkpoint.notes))
    if checkpoint.is_old_stack(name):
        algorithm, head = old_stack.build(checkpoint, name, builder, notes)
    else:
        algorithm, head = new_stack.build(checkpoint, checkpoint.policies[name], builder, options, notes)

    notes.not_seen = "environment wrappers, such as frame stacking or scaling, and callbacks"
    if checkpoint.release is not None and checkpoint.release > _LAST_KNOWN_RELEASE:
        notes.specific.append(
            f"Ray {checkpoint.ray_version} is read by the rules of Ray 2.61, the latest that rebuild knows. "
            "Compare some actions with RLlib's own."
        )
    versions = {"ray": checkpoint.ray_version} if checkpoint.ray_version else {}
    graph = head.finish(builder, options, f"This RLlib {algorithm} policy")
    # RLlib's images are channels-last already.
    options.check_channels_last(any(len(port.shape) == 3 for port in graph.observations))
    return notes.bundle(zero_infinite_variance(graph, notes), Provenance("RLlib", algorithm, versions))
