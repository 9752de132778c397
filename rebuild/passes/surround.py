"""What the options put around a policy, whatever its source."""

from rebuild.bundle import Bundle
from rebuild.errors import OptionError
from rebuild.options import WRAPPING, Options, flags, given
from rebuild.passes import clipping, controller, frames, head, sampling, scaling
from rebuild.passes.record import Wrapping

_AROUND = set(WRAPPING) - {"weights"}


def apply_options(bundle: Bundle, options: Options) -> Bundle:
    if bundle.built_controller and (extra := [name for name in given(vars(options)) if name in _AROUND]):
        problem = f"{flags(extra[:1])} does not apply: the policy has a controller built in already."
        raise OptionError(problem, "Leave it out, or give the checkpoint that this file came from.")
    if options.sample:
        # A descriptor's outputs are all returned, unless --outputs chooses among them.
        is_whole = options.architecture is not None and not options.outputs
        bundle = sampling.add_noise(bundle, None if is_whole else options.outputs)
    # Noise goes into the mean or the scores, and so comes before the head.
    if options.head:
        bundle = head.add_head(bundle, options)
    if options.controller is not None:
        return controller.build_controller(bundle)
    if bundle.run.lacks_clips:
        bundle = clipping.add_clips(bundle, *bundle.run.clips)
    # A reader has stacked already if it had a step to take on each frame.
    if options.frame_stack and not Wrapping.of(bundle).frames:
        bundle = frames.stack(bundle, frames.Stacking.of(options))
    if options.action_scale is not None or options.action_offset is not None:
        bundle = scaling.scale_action(bundle, options.action_scale, options.action_offset)
    return bundle
