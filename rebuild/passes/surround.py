"""What the options put around a policy, whatever its source."""

from rebuild.bundle import Bundle
from rebuild.options import Options
from rebuild.passes import frames, head, sampling, scaling
from rebuild.passes.record import Wrapping


def apply_options(bundle: Bundle, options: Options) -> Bundle:
    if options.sample:
        # A descriptor's outputs are all returned, unless --outputs chooses among them.
        is_whole = options.architecture is not None and not options.outputs
        bundle = sampling.add_noise(bundle, None if is_whole else options.outputs)
    # Noise goes into the mean or the scores, and so comes before the head.
    if options.head:
        bundle = head.add_head(bundle, options)
    # A reader has stacked already if it had a step to take on each frame.
    if options.frame_stack and not Wrapping.of(bundle).frames:
        bundle = frames.stack(bundle, frames.Stacking.of(options))
    if options.action_scale is not None or options.action_offset is not None:
        bundle = scaling.scale_action(bundle, options.action_scale, options.action_offset)
    return bundle
