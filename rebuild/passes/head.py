"""--head: the last step, from a network's result to the action."""

from dataclasses import replace

import numpy as np

from rebuild.bundle import Bundle
from rebuild.compose import activations
from rebuild.doubts import Doubt
from rebuild.errors import OptionError
from rebuild.graph import ops
from rebuild.graph.builder import Builder
from rebuild.graph.ports import ACTION, Box, Discrete, Output, Space
from rebuild.graph.values import Value, constant
from rebuild.libraries import FORMATS, LIBRARIES
from rebuild.options import Options
from rebuild.passes.record import LastStep, Wrapping, surrounded
from rebuild.passes.scaling import numbers, shown

NO_HEAD = (
    "The policy is a plain torch module with no action head, so its output is given as the action. If that "
    "holds scores, or is still to be squashed or clipped, pass --head argmax, tanh or clip."
)
_UNSEEN = "; a last step such as an arg-max (--head)"
_LEAVE_OUT = "Leave out --head."
_COPIES = (ops.Reshape, ops.Concat, ops.Cast)
_SCALINGS = (ops.Reshape, ops.Add, ops.Sub, ops.Mul, ops.Div)


def mention_head(bundle: Bundle) -> Bundle:
    """The bundle, with --head among what is not seen if its result may not be the action yet."""
    is_said = NO_HEAD in bundle.notes or _UNSEEN in bundle.not_seen
    if not bundle.lacks_head or is_said or bundle.graph.action.is_discrete:
        return bundle
    return replace(bundle, not_seen=bundle.not_seen + _UNSEEN) if bundle.not_seen else bundle


def add_head(bundle: Bundle, options: Options) -> Bundle:
    kind, port, builder = str(options.head), bundle.graph.action, Builder()
    notes = tuple(note for note in bundle.notes if note != NO_HEAD)
    bundle = replace(bundle, notes=notes, not_seen=bundle.not_seen.replace(_UNSEEN, ""))
    outputs = builder.call(bundle.graph)
    result = outputs.pop(ACTION)
    if port.is_discrete or _is_choice(result):
        if kind in ("argmax", "none"):
            return bundle
        problem = f"--head {kind} does not apply to a discrete action, as this {port.type} is."
        raise OptionError(problem, _LEAVE_OUT)
    finality = _why_final(bundle, options)
    if kind == "none":
        step = "no head, as the result was said to be the action"
        return bundle if finality else surrounded(bundle, bundle.graph, [], [step])
    if finality:
        raise OptionError(f"--head {kind} would change an action that is final: {finality}.", _LEAVE_OUT)

    space: Space
    if kind == "argmax":
        _check_row(port)
        action, space = result.reshape(result.size).argmax(), Discrete(result.size)
        step, record = f"the arg-max of {result.size} scores", LastStep("argmax")
    elif kind == "tanh":
        bundle = _doubt_squashed(bundle, result, options)
        action, space, step, record = activations.tanh(result), Box(-1, 1), "a last tanh", LastStep("tanh")
    else:
        low = numbers(options.action_low, "--action-low", port.shape)
        high = numbers(options.action_high, "--action-high", port.shape)
        if not (low < high).all():
            raise OptionError("--action-low must be below --action-high, in every element.")
        action = result.clip(constant(low, "action_low"), constant(high, "action_high"))
        lows, highs = (np.broadcast_to(x, port.shape).ravel() for x in (low, high))
        space, step = Box.between(lows, highs), f"clipping from {shown(low)} to {shown(high)}"
        record = LastStep("clip", tuple(lows.tolist()), tuple(highs.tolist()))
    return surrounded(bundle, builder.finish(action, space, outputs), [], [step], head=record)


def _why_final(bundle: Bundle, options: Options) -> str:
    """Why no head may follow the bundle's action, or nothing if one may."""
    library, wrapping = bundle.provenance.library, Wrapping.of(bundle)
    if wrapping.head or wrapping.scaling:
        return "an earlier --head, --action-scale or --action-offset is built in"
    is_library = any(library in row.names for row in LIBRARIES if row not in FORMATS)
    # A descriptor may claim any provenance.
    if not is_library or bundle.lacks_head or options.architecture is not None:
        return ""
    # Some libraries leave the clipping to the environment, where no checkpoint records it.
    if options.head == "clip" and not np.isfinite(bundle.graph.action.bounds()).any():
        return ""
    return f"the policy has {library}'s own last step, with any squashing and clipping"


def _check_row(port: Output) -> None:
    if port.type.size < 2:
        problem = f"--head argmax needs at least two scores, and the result is {port.type}."
        raise OptionError(problem, "Check that this is the actor, and not a critic. Or give another --head.")
    if port.type.size not in port.shape:
        raise OptionError(
            f"--head argmax takes one row of scores, and the result is {port.type}, which does not say "
            "along which axis to choose.",
            "Take the arg-max in the policy's own code, or pass --head none and take it outside the export.",
        )


def _is_choice(result: Value) -> bool:
    """Whether the result holds indices that were only turned into floats, which are no scores."""
    pending, seen = [result], {result}
    while pending:
        if isinstance((x := pending.pop()).op, _COPIES):
            pending += (fresh := set(x.operands) - seen)
            seen |= fresh
        elif not isinstance(x.op, ops.Argmax):
            return False
    return True


def _doubt_squashed(bundle: Bundle, result: Value, options: Options) -> Bundle:
    """The bundle, with a word on a result that has been through a tanh or a clip since its last layer."""
    while isinstance(result.op, _SCALINGS):
        computed = [x for x in result.operands if not x.type.constant]
        if len(computed) != 1:
            break
        (result,) = computed
    if not isinstance(result.op, ops.Tanh | ops.Clip):
        return bundle
    seen = f"The result ends in a {result.op.kind()} already, and --head tanh squashes it a second time."
    # With --source a head is the answer to a refusal, and the code that shows it is the user's to read.
    if options.source is not None:
        return replace(bundle, notes=(*bundle.notes, seen))
    doubt = Doubt("output", seen, "If the result is the action, pass --head none.")
    return replace(bundle, doubts=(*bundle.doubts, doubt))
