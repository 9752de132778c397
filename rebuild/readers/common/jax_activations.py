"""Which JAX activation a pickled `activation_fn` is."""

from collections.abc import Callable
from typing import Any

from rebuild import limits
from rebuild.compose import activations as act
from rebuild.compose.activations import Activation
from rebuild.containers.arrays import as_float
from rebuild.containers.records import Global, Record, as_partial, describe, identity, is_call
from rebuild.errors import UnsupportedError
from rebuild.graph import ops
from rebuild.graph.values import Value, apply
from rebuild.readers.common.notes import refuse_custom

_Known = tuple[Callable[..., Value], dict[str, float]]
"""A function, and the keywords that it may be given, in order, with their defaults."""

_NN: dict[str, _Known] = {
    "identity": (act.identity, {}),
    "relu": (act.relu, {}),
    "relu6": (act.relu6, {}),
    "sigmoid": (act.sigmoid, {}),
    "silu": (act.silu, {}),
    "mish": (act.mish, {}),
    "selu": (act.selu, {}),
    "softplus": (act.softplus, {}),
    "soft_sign": (act.softsign, {}),
    "log_sigmoid": (act.log_sigmoid, {}),
    "hard_tanh": (act.hardtanh, {}),
    "hard_sigmoid": (act.hardsigmoid, {}),
    "hard_silu": (act.hardswish, {}),
    "leaky_relu": (act.leaky_relu, {"negative_slope": 0.01}),
    "elu": (act.elu, {"alpha": 1.0}),
    "celu": (act.celu, {"alpha": 1.0}),
    "squareplus": (act.squareplus, {"b": 4.0}),
    "gelu": (lambda x, approximate: act.gelu(x, "tanh" if approximate else "erf"), {"approximate": True}),
}
_ELEMENTARY: dict[str, _Known] = {
    "tanh": (act.tanh, {}),
    "sin": (lambda x: apply(ops.Sin, x), {}),
    "cos": (lambda x: apply(ops.Cos, x), {}),
}
_LAX: dict[str, _Known] = _ELEMENTARY | {"logistic": (act.sigmoid, {})}
_ALIASES = {"swish": "silu", "hard_swish": "hard_silu", "linear": "identity"}
_BY_MODULE = {
    "jax._src.nn.functions": _NN,
    "jax.nn": _NN,
    # Up to jax 0.4.25 these functions carry their public path in their name.
    "jax._src.numpy.ufuncs": _ELEMENTARY
    | {f"jax.numpy.{name}": known for name, known in _ELEMENTARY.items()},
    "jax.numpy": _ELEMENTARY,
    "jax._src.lax.lax": _LAX,
    "jax.lax": _LAX,
}


def canonical(name: str) -> str:
    """jax's own name for an activation."""
    return _ALIASES.get(name.lower(), name.lower())


def by_name(name: str) -> Activation:
    """The function of `jax.nn`, with its defaults."""
    known = _NN | {"tanh": _ELEMENTARY["tanh"]}
    if canonical(name) not in known:
        problem = f"The activation {name!r} is not an elementwise one of Flax that rebuild knows."
        raise UnsupportedError(problem, f"It knows {', '.join(sorted({*known, *_ALIASES}))}.")
    compute, defaults = known[canonical(name)]
    return lambda x: compute(x, *defaults.values())


def read_activation(saved: Any) -> Activation:
    function, keywords = _unwrap(saved)
    named = identity(function)
    known = _BY_MODULE.get(named.module, {}).get(named.name) if named else None
    if named is None or known is None or not _is_genuine(function, named):
        refuse_custom(f"The activation function {describe(function)}")
    compute, defaults = known
    if unknown := [name for name in keywords if name not in defaults]:
        refuse_custom(f"The activation function {named} with the argument {describe(unknown[0])}")
    settings = [as_float(value, f"{name} of {named.name}") for name, value in (defaults | keywords).items()]
    return lambda x: compute(x, *settings)


def _unwrap(function: Any) -> tuple[Any, dict[str, Any]]:
    """The function inside jit, custom_jvp and partial, and the keywords that were bound on the way."""
    keywords: dict[str, Any] = {}
    for _ in range(limits.NESTING):
        if (partial := as_partial(function)) and not partial.args:
            function, keywords = partial.function, partial.keywords | keywords
        elif is_call(function, "jax._src.custom_derivatives", "custom_jvp") or any(
            is_call(function, module, "PjitFunction") for module in ("jaxlib._jax", "jaxlib.xla_extension")
        ):
            function = function["fun"]
        else:
            break
    return function, keywords


def _is_genuine(function: Any, named: Global) -> bool:
    """`functools.wraps` lends a user's function the name of one in jax, but not the module it was made in."""
    return not isinstance(function, Record) or function.args[1].get("__name__") == named.module
