"""The forms in which people hold a JAX policy: how each is called, and where its action is.

A form that would take a guess is refused with the line to write, in which `policy` is what was given.
"""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from rebuild.errors import OptionError, UnsupportedError
from rebuild.graph.ports import Array
from rebuild.live.loading import is_a, is_instance
from rebuild.live.second_result import follows_from
from rebuild.tracing.jax.nnx_clones import Clones
from rebuild.tracing.reachable import ReachableObjects
from rebuild.tracing.refusals import SamplingError

Flat = Callable[..., list[Any]]
"""A policy from the arrays of the observation and the state, to those of the action and the next state."""

_JITS = ("PjitFunction", "_JitWrapper")
_KEY = re.compile(r"(^|_)(key|rng|prng)(_|$)")
_MEMORIES = ("carry", "h", "hidden", "hidden_state", "hstate", "rnn_state")
_BRAX = " For Brax, write `rebuild.extract(make_policy(params, deterministic=True), example=obs)`."
_EQUINOX = " For Equinox's dropout and batch norm, first write `model = eqx.nn.inference_mode(model)`."
_RECURRENT = (
    " If a part is a recurrent state, that would forget it: write fn(obs, state) to return (action, state), "
    "and pass the zero state as `state=`."
)


class _Dropped(NamedTuple):
    """A result that was taken for a critic's value."""

    value: Any
    distribution: Any
    mode: Any
    lines: tuple[str, str]
    """The calls of `extract` that take this result for the action, and the mode."""


class JaxCall:
    """Called as `call(obs)` for the action, or as `call(obs, state)` for the action and the next state."""

    def __init__(self, function: Any, example: Any, state: Any, reachable: ReachableObjects) -> None:
        self._function, self._has_state = function, state is not None
        self.built_in: list[str] = []
        self._dropped: _Dropped | None = None
        """The result that the latest call took for a critic's value, if any."""
        self._row = "{name: x[0] for name, x in obs.items()}" if isinstance(example, Mapping) else "obs[0]"
        inner = _without_jit(function)
        equinox = sys.modules.get("equinox")
        self.uses_equinox = bool(equinox and reachable.of_type(equinox.Module))
        self.is_equinox = is_instance(_owner(inner), "equinox", "Module") and not is_a(inner, "_VmapWrapper")
        self.rows = 1
        """The largest batch that the policy is called with."""
        if equinox and self.is_equinox:
            self._function = equinox.nn.inference_mode(inner)
        parameters = _parameters(function)
        further = parameters[2:] if self._has_state else parameters[1:]
        required = [parameter.name for parameter in further if parameter.default is parameter.empty]
        self._keys = list(filter(_KEY.search, required))
        self._refuse_flax_calls(inner, parameters)
        signature = "fn(obs, state)" if self._has_state else "fn(obs)"
        self.advice = f"It must run under `jax.jit` as {signature}, with obs like `example`."
        self.advice += _EQUINOX if self.uses_equinox else ""

    def __call__(self, *arguments: Any) -> Any:
        # The key is itself a sample, so the tracer refuses an action that depends on it in any way.
        keys = {name: jax.random.PRNGKey(jax.random.bits(jax.random.key(0))) for name in self._keys}
        returned = self._function(*arguments, **keys)
        if not self._has_state:
            return self._action(returned)
        if isinstance(returned, tuple) and len(returned) == 3 and _is_distribution(returned[1]):
            # PureJaxRL's order. The first part is still held against the state's layout.
            if not self._is_value(returned[2]):
                return returned
            lines = self.line("{}", place=2), self.line("{}", place=1)
            self._dropped = _Dropped(returned[2], returned[1], self._action(returned[1]), lines)
            return self._dropped.mode, returned[0]
        return (self._action(returned[0]), returned[1]) if _is_pair(returned) else returned

    def line(self, action: str = "{}", takes_row: bool = False, place: int = 0) -> str:
        """The call of `extract` for a function that makes `action` of what the policy returns.

        A recurrent policy returns that at `place`, and its state second, or else first.
        """
        obs = self._row if takes_row else "obs"
        arguments = [obs, "state"] if self._has_state else [obs]
        arguments += [f"{key}=jax.random.key(0)" for key in self._keys]
        call = f"{'eqx.nn.inference_mode(policy)' if self.is_equinox else 'policy'}({', '.join(arguments)})"
        if not self._has_state:
            return f"`rebuild.extract(lambda obs: {action.replace('{}', call)}, example=obs)`"
        picked = action.replace("{}", f"(out := {call})[{place}]")
        body = call if (action, place) == ("{}", 0) else f"({picked}, out[{0 if place else 1}])"
        return f"`rebuild.extract(lambda obs, state: {body}, example=obs, state=zeros)`"

    def check_value(self, flat: Flat, examples: Sequence[Array]) -> None:
        """Refuse if what was taken for a value may be the action. `flat` calls this, and has been traced."""
        if self._dropped is None:
            return
        clones = Clones()

        def parts(*arrays: Any) -> list[Any]:
            with clones.standing_in():
                flat(*arrays)
            assert self._dropped is not None
            value, distribution, mode, _ = self._dropped
            return [value, mode, *(x for x in jax.tree.leaves(distribution) if isinstance(x, jax.Array))]

        is_float = jax.numpy.issubdtype(self._dropped.value.dtype, jax.numpy.floating)
        if not is_float or follows_from(parts, examples):
            reason = "is computed from it" if is_float else f"is {self._dropped.value.dtype}"
            as_action, as_mode = self._dropped.lines
            raise OptionError(
                f"The policy returns a distribution, and a further result that {reason}. That is no critic's "
                "value, and may be the action.",
                f"If it is, write {as_action}. If the action is the distribution's mode, write {as_mode}.",
            )

    @contextlib.contextmanager
    def advising_on_sampling(self) -> Iterator[None]:
        """Adds to a refusal of sampling how the policy's library turns it off."""
        try:
            yield
        except SamplingError as error:
            for_brax = _BRAX if "brax" in sys.modules else ""
            switch = _EQUINOX if self.uses_equinox else for_brax
            raise SamplingError(error.problem, error.advice + switch) from error

    def _refuse_flax_calls(self, inner: Any, parameters: list[inspect.Parameter]) -> None:
        """Refuse a linen module that lacks its weights, and a network that takes its state first."""
        call, has_weights = "policy(", isinstance(inner, functools.partial) and len(inner.args) == 1
        method = _without_jit(inner.func) if has_weights else inner
        if is_instance(module := _owner(method), "flax.linen", "Module"):
            if method == module.apply:
                call, parameters = call if has_weights else "policy(params, ", _parameters(module)
            elif inner is module and module.scope is None:
                call = "policy.apply(params, "
        unbound = "" if call == "policy(" else "A Flax linen module holds no weights. "
        if len(parameters) > 1 and parameters[0].name in _MEMORIES and (self._has_state or unbound):
            raise OptionError(
                f"{unbound}The policy takes its state before the observation.",
                "For PureJaxRL's actor, which takes (obs, dones), give obs no time axis and write "
                f"`rebuild.extract(lambda obs, state: ((out := {call}state, (obs[None], jnp.zeros((1, 1), "
                "bool))))[1].mode()[0], out[0]), example=obs, state=ScannedRNN.initialize_carry(1, size))`. "
                "For a cell that returns (state, action), write "
                f"`rebuild.extract(lambda obs, state: {call}state, obs)[::-1], example=obs, state=zeros)`.",
            )
        if unbound:
            names, zeros = ("obs, state", ", state=zeros") if self._has_state else ("obs", "")
            line = f"rebuild.extract(lambda {names}: {call}{names}), example=obs{zeros})"
            raise OptionError(unbound.strip(), f"Write `{line}`.")

    def _action(self, returned: Any) -> Any:
        action, path = returned, "{}"
        if _is_pair(returned):
            first, second = returned
            if _is_distribution(first) and self._is_value(second):
                lines = self.line("{}[1]"), self.line("{}[0]")
                self._dropped = _Dropped(second, first, self._mode(first, "{}[0]"), lines)
                return self._dropped.mode
            # Brax's policies return a dict of extras beside the action.
            if isinstance(second, Mapping) and (not second or (self._keys and "action" not in second)):
                action, path = first, "{}[0]"
        if _is_distribution(action):
            return self._mode(action, path)
        if inspect.isfunction(action):
            raise OptionError("What was given makes a policy, and is none.", f"Give what it returns.{_BRAX}")
        if isinstance(action, Mapping | tuple | list) and action:
            parts = dict(action if isinstance(action, Mapping) else enumerate(action))
            likely = max(parts, key=lambda key: key == "action" or _is_distribution(parts[key]))
            raise OptionError(
                f"The policy returns a {type(action).__name__}, and does not say which part is the action.",
                f"If it is part {likely!r}, write {self.line(f'{path}[{likely!r}]')}."
                + ("" if self._has_state else _RECURRENT),
            )
        return action

    def _is_value(self, part: Any) -> bool:
        """Whether a result is one number for each row, as a critic gives."""
        return getattr(part, "size", None) in (1, self.rows)

    def _mode(self, distribution: Any, path: str) -> Any:
        self.built_in.append("the mode of its distribution")
        try:
            return distribution.mode()
        except NotImplementedError as error:
            squashed = self.line(f"(pi := {path}).bijector.forward(pi.distribution.mode())")
            raise UnsupportedError(
                f"The policy returns a {type(distribution).__name__}, for which its library has no mode.",
                f"To transform the mode of its base, as SAC does with tanh, write {squashed}."
                if hasattr(distribution, "bijector")
                else "Give a function that returns the action with which you evaluate the policy.",
            ) from error


def _without_jit(function: Any) -> Any:
    return _without_jit(function.__wrapped__) if type(function).__name__ in _JITS else function


def _owner(function: Any) -> Any:
    return function.__self__ if inspect.ismethod(function) else function


def _parameters(function: Any) -> list[inspect.Parameter]:
    # A decorator that names its own parameters may supply the others itself.
    names_own = inspect.isfunction(function) and not function.__code__.co_flags & inspect.CO_VARARGS
    try:
        return list(inspect.signature(function, follow_wrapped=not names_own).parameters.values())
    except (TypeError, ValueError):
        return []


def _is_pair(returned: Any) -> bool:
    return isinstance(returned, tuple | list) and len(returned) == 2


def _is_distribution(returned: Any) -> bool:
    """distrax and TFP both name their base class Distribution."""
    return is_a(returned, "Distribution") and callable(getattr(returned, "mode", None))
