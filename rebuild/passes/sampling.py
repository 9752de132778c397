"""--sample: noise goes into the mean or the scores, and all that the library does after them follows."""

from collections.abc import Collection

from rebuild.bundle import Bundle
from rebuild.errors import OptionError, UnsupportedError
from rebuild.graph import ops
from rebuild.graph.builder import Builder
from rebuild.graph.ports import ACTION, MultiBinary, Noise
from rebuild.graph.values import Value, apply, sources_of
from rebuild.passes.record import surrounded

_NAMES = {"normal": "normal", "gumbel": "Gumbel", "logistic": "logistic"}


def add_noise(bundle: Bundle, wanted: Collection[str] | None) -> Bundle:
    """The graph has `scores`, or `mean` and `log_std`. Only the outputs `wanted` stay, or all for None."""
    builder, port = Builder(), bundle.graph.action
    outputs = builder.call(bundle.graph)
    action = outputs.pop(ACTION)
    kind: Noise
    if {"mean", "log_std"} <= outputs.keys():
        name, kind = "mean", "normal"
    elif "scores" in outputs:
        is_bernoulli = isinstance(port.space, MultiBinary) and outputs["scores"].size == action.size
        name, kind = "scores", "logistic" if is_bernoulli else "gumbel"
    else:
        problem = "This policy gives no distribution to sample from."
        raise OptionError(problem, "Leave out --sample. A traced function can take its noise as an entry.")
    noise, centre = builder.noise(outputs[name].shape, kind), outputs[name].before_reshape
    if not _follows_from(action, centre, only_once=kind == "normal"):
        raise UnsupportedError(
            f"The action does not follow from the policy's {name} alone, so noise cannot be added there.",
            "Leave out --sample, and draw from --outputs yourself.",
        )
    if kind == "normal":
        noise = noise * apply(ops.Exp, _stored(outputs["log_std"]))
    action = builder.substitute(centre, centre + noise.reshape(*centre.shape), action)
    kept = {name: value for name, value in outputs.items() if wanted is None or name in wanted}
    step = f"sampling, with standard {_NAMES[kind]} noise that goes into the {name}"
    return surrounded(bundle, builder.finish(action, port.space, kept), [], [step])


def _follows_from(action: Value, centre: Value, only_once: bool) -> bool:
    """Whether only `centre` and the mask decide the action. A mean's second use may not be of its sample."""
    sources = sources_of([action], [centre])
    inputs = (x for x in sources - {centre} if x.op is None and x.array is None)
    if only_once and sum(x.operands.count(centre) for x in sources) > 1:
        return False
    return centre in sources and all(x.dtype == "bool" for x in inputs)


def _stored(x: Value) -> Value:
    """A constant is broadcast to become an output. This gives the constant back."""
    return x.operands[0] if isinstance(x.op, ops.Broadcast) and x.operands[0].shape == x.shape else x
