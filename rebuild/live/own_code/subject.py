"""Builds the user's object, and calls its method on one observation."""

import contextlib
import inspect
import re
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rebuild.graph.ports import Array
from rebuild.live.own_code import weights
from rebuild.live.own_code.definitions import Project
from rebuild.live.own_code.draws import TorchDraws
from rebuild.live.own_code.plan import ATTRIBUTE, GLOBAL, Plan
from rebuild.live.own_code.stand_ins import MISSING, Stage, StandIn, leaves, stand_in_among
from rebuild.readers.own_code.settings import OBSERVATION_TYPE

State = list[torch.Tensor] | None
"""A recurrent layer's state. None at the start of an episode."""


class Way(NamedTuple):
    """How to fill in what the action does not need."""

    uses_defaults: bool
    is_tensor: bool
    """Whether the observation is given as a tensor, or as an array."""
    flipped: frozenset[Hashable] = frozenset()
    keywords: frozenset[str] = frozenset()
    """The names that a constructor has been found to want in its `**kwargs`."""


class NoAction(Exception):
    """The code has run, and has not given the network's action. The text says why."""


class Subject:
    def __init__(self, plan: Plan, way: Way) -> None:
        self._plan, self._way = plan, way
        self.stage = Stage(plan, way.flipped)
        self._networks = weights.Networks(self.stage)
        self.project = Project(self.stage, self._adopt)
        self.takes_keywords = False

    @contextlib.contextmanager
    def _running(self, is_acting: bool) -> Iterator[None]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # For one row, more of them mostly wait for each other.
        try:
            with self.stage.phase(is_acting), TorchDraws(self.stage), torch.no_grad():
                yield
        finally:
            torch.set_num_threads(threads)

    def build(self, path: Path, kind: str) -> None:
        plan, stage = self._plan, self.stage
        held = dict(weights.by_name(weights.load(path, kind, self.project)))
        if plan.is_whole:
            stage.whole = held[plan.key]
        else:
            self._networks.tensors = {name: _saved(held, key) for name, key in plan.tensors.items()}
        with self._running(is_acting=False):
            owner = self._global(plan.owner) if plan.owner else stage.whole
            owner = self._made(owner) if plan.method else owner
            method = getattr(owner, plan.method) if plan.method else owner
            self._call = owner if plan.method == "forward" and isinstance(owner, nn.Module) else method
            self._parameters = inspect.signature(method).parameters if plan.parameter else {}
            given = {plan.parameter, *plan.flags, *plan.state_parameters}
            self._keywords = self._arguments(method, given, is_method=True) if plan.parameter else {}
            for root in (stage.whole, owner, self._keywords):
                self._adopt(root)
            self._is_training = stage.evaluate("training") is True
        if "float32" not in str(stage.evaluate(OBSERVATION_TYPE)) and OBSERVATION_TYPE in plan.settings:
            raise NoAction(f"--set {OBSERVATION_TYPE} names another type than the samples' float32")

    def _global(self, name: str) -> Any:
        if isinstance(value := self.project.main.value(name), StandIn):
            raise NoAction(f"it needs {value.cause_}")
        if value is MISSING:
            raise NoAction(f"only the script's top level gives {name}")
        return value

    def _made(self, maker: Any) -> Any:
        """The object that a class or a function makes. Any other value is that object already."""
        if maker is type(self.stage.whole):
            return self.stage.whole
        if not (inspect.isclass(maker) or inspect.isfunction(maker)):
            return maker
        keywords = self._arguments(maker, set(), is_method=False)
        parameters = inspect.signature(maker).parameters.values()
        return maker(*(keywords.pop(x.name) for x in parameters if x.kind is x.POSITIONAL_ONLY), **keywords)

    def _arguments(self, function: Any, given: set[str], is_method: bool) -> dict[str, Any]:
        stage, keywords = self.stage, dict[str, Any]()
        parameters = inspect.signature(function).parameters
        stage.arguments |= parameters.keys()
        for name, parameter in parameters.items():
            default, cause = parameter.default, f"the argument {name}, which no file records"
            if parameter.kind is parameter.VAR_KEYWORD and not is_method:
                keywords |= {key: x for key, x in self._further(name).items() if key not in parameters}
            elif name in given or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            elif stage.given(name) is not MISSING or stage.has_given_parts(name):
                keywords[name] = stage.named(name, cause)
            elif name in self._plan.network_parameters and function.__name__ != self._plan.network:
                is_whole = self._plan.is_whole
                keywords[name] = stage.whole if is_whole else self._made(self._global(self._plan.network))
            elif default is parameter.empty or not (
                self._way.uses_defaults or (is_method and isinstance(default, bool | None))
            ):
                keywords[name] = stage.named(name, cause)
            elif parameter.kind is parameter.POSITIONAL_ONLY:
                keywords[name] = default
        return keywords

    def _further(self, rest: str) -> dict[str, Any]:
        """What goes into a constructor's `**rest`, to be looked up, passed on, or made attributes."""
        self.takes_keywords, plan, keys = True, self._plan, {}
        for key in (*(ATTRIBUTE + name for name in self._way.keywords), *plan.settled, *plan.settings):
            found = re.match(rf"({rest}\.|{re.escape(ATTRIBUTE)})?(\w+)", key)
            if found and not key.startswith(GLOBAL) and key != "training":
                keys[found[2]] = found[0]
        why = "the argument {}, which no file records"
        return {name: self.stage.named(key, why.format(name)) for name, key in keys.items()}

    def _adopt(self, root: Any) -> None:
        """Give the weights to the networks in `root`, and the values of --set to its attributes."""
        self._networks.adopt(root)
        for each in filter(weights.is_users, weights.objects_in(root)):
            for key in self._plan.settings:
                name = key.removeprefix(ATTRIBUTE)
                is_argument = key in self.stage.arguments or key == "training"
                if not is_argument and (name in vars(each) or hasattr(type(each), name)):
                    vars(each)[name] = self.stage.evaluate(key)

    def act(self, observation: Array, state: State) -> tuple[Array, State]:
        plan = self._plan
        array = np.array(observation[None] if plan.is_batched else observation)
        given = torch.from_numpy(array) if self._way.is_tensor else array if array.ndim else array.item()
        keywords = {plan.parameter: given, **self._keywords, **plan.flags, **self._state_arguments(state)}
        # Hooks see only what is given by position.
        is_first = plan.parameter == next(iter(self._parameters), "")
        args = [keywords.pop(plan.parameter)] if is_first else []
        # Not by `eval()`, which calls `train`: an agent's method of that name may do just that.
        for module in () if self._is_training else self._networks.modules:
            vars(module)["training"] = False
        with self._running(is_acting=True):
            result = self._call(*args, **keywords)
            action = _part(result, plan.part)
            action = action.sample() if isinstance(action, torch.distributions.Distribution) else action
            if not self.stage.weights and stand_in_among(action) is None:
                raise NoAction(self._networks.misfit)
            if (stand_in := stand_in_among(action)) is not None:
                raise NoAction(f"its action depends on {stand_in.cause_}")
            if not self.stage.has_used_weights:
                raise NoAction("it does not use the weights")
        return _numbers(action), self._next_state(result, action)

    def _state_arguments(self, state: State) -> dict[str, Any]:
        names = self._plan.state_parameters
        if state is None:
            if all(self._parameters[name].default is not inspect.Parameter.empty for name in names):
                return {}
            state = list(map(torch.zeros, self._plan.state_shapes))
        return dict(zip(names, state if len(state) == len(names) else [tuple(state)], strict=True))

    def _next_state(self, result: Any, action: Any) -> State:
        """The last results that have the state's sizes."""
        tensors = [x for x in leaves(result) if isinstance(x, torch.Tensor | np.ndarray) and x is not action]
        state: list[torch.Tensor] = []
        for shape in reversed(self._plan.state_shapes):
            while tensors and np.prod(tensors[-1].shape) != np.prod(shape):
                tensors.pop()
            if not tensors:
                raise NoAction("it does not return its state")
            state.insert(0, torch.as_tensor(tensors.pop()).reshape(shape))
        return state


def _saved(held: dict[str, Any], key: str) -> torch.Tensor:
    """A tensor of the file, which may lie in a pickled module of which --module names a part."""
    for name, value in () if key in held else held.items():
        if isinstance(value, nn.Module) and key.startswith(prefix := f"{name}." if name else ""):
            tensor: torch.Tensor = nn.Module.state_dict(value)[key.removeprefix(prefix)]
            return tensor
    return torch.as_tensor(held[key])


def _part(result: Any, key: str | None) -> Any:
    if isinstance(result, StandIn | torch.distributions.Distribution):
        return result
    if hasattr(result, "_fields") or weights.is_users(result):
        result = result._asdict() if hasattr(result, "_fields") else vars(result)
    if isinstance(result, dict):
        named = {str(name): value for name, value in result.items()}
        return next(iter(named.values())) if key is None else named[key]
    if key is None:
        return result[0] if isinstance(result, tuple) else result
    return result[int(key)]


def _numbers(action: Any) -> Array:
    array = action.detach().numpy() if isinstance(action, torch.Tensor) else np.asarray(action)
    if array.dtype.kind not in "biuf":
        raise NoAction(f"it gives a {type(action).__name__}, and not numbers")
    return array.copy()
