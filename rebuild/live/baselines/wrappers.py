"""The wrappers around a live Stable-Baselines3 or SBX model's environment that its export lacks."""

import contextlib
import math
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rebuild.errors import OptionError
from rebuild.live.baselines import passing
from rebuild.live.loading import is_a
from rebuild.options import Options
from rebuild.readers.baselines import known_wrappers
from rebuild.readers.common.notes import Notes

_BASES = ("Wrapper", "VectorWrapper")
_ATARI = "stable_baselines3.common.atari_wrappers"
_BUILD_IN = (
    "Pass env=model.get_env(), which builds in the libraries' usual wrappers, and names any that it cannot. "
    "If you do a wrapper's work yourself, or it changes only rewards, accept this."
)
_HOW = {
    "VecFrameStack": " Pass env=model.get_env() to build it in.",
    "VecTransposeImage": " Pass channels_last=True for images as the environment gives them.",
}
_CHAIN = re.compile(r"((?:<\w+)*?)<\w+(?: instance|<[^<> ]*>)>+")
"""How Gymnasium prints an environment: `<Monitor<TimeLimit<PendulumEnv<Pendulum-v1>>>>`."""


class Acting(NamedTuple):
    """A wrapper that may change observations or actions."""

    name: str
    cls: type
    """The wrapper's class, or `object` if that is not known."""
    wrapper: Any = None
    """The wrapper itself, or None if it is in another process."""

    @classmethod
    def of(cls, wrapper: Any) -> "Acting":
        return cls(type(wrapper).__name__, type(wrapper), wrapper)

    def is_libraries(self, *names: str) -> bool:
        return self.name in names and known_wrappers.is_libraries(self.cls.__module__)


class Chains(NamedTuple):
    """The acting wrappers around each member of an environment, from the model inwards."""

    members: list[list[Acting]]
    is_whole: bool
    """False if the wrappers in other processes cannot be seen."""

    @classmethod
    def of(cls, env: Any) -> "Chains":
        *outer, core = vec_envs(env) if is_a(env, "VecEnv") else [None]
        shared = [Acting.of(layer) for layer in outer if is_a(layer, "VecEnvWrapper") and acts(layer)]
        if is_a(core, "SubprocVecEnv"):
            inner = _in_workers(core)
        else:
            bare = [env] if core is None else members(core)
            inner = [[Acting.of(layer) for layer in gym_wrappers(member) if acts(layer)] for member in bare]
        return cls([shared + chain for chain in inner or [[]]], bool(inner))

    @property
    def is_bare(self) -> bool:
        return self.is_whole and not any(self.members)


def vec_envs(env: Any) -> Iterator[Any]:
    """Each VecEnv, from the outermost wrapper to the one inside them all."""
    # By `vars`, since a wrapper passes unknown attributes on to the environment inside.
    while env is not None:
        yield env
        env = vars(env).get("venv")


def check_left_out(env: Any, chains: Chains, options: Options, normalises: bool, notes: Notes) -> None:
    """Doubt each wrapper that the export lacks, unless the shape of the export's input shows the lack.

    `normalises` says whether a VecNormalize is built in.
    """
    layers = list(vec_envs(env)) if normalises else []
    normalised = [
        outer for at, outer in enumerate(layers) if any(vars(x).get("norm_obs") for x in layers[at:])
    ]
    for chain in chains.members:
        stacks = [at for at, found in enumerate(chain) if _is_stacked(found, options)]
        for at, found in enumerate(chain):
            is_after_frames = any(at < stack for stack in stacks)
            if at in stacks or _is_done(found, chain, options, is_after_frames):
                continue
            subject = f"The environment's {found.name}"
            if _reshapes(found, chain) and (found.name == "VecTransposeImage" or not is_after_frames):
                note = f"{subject} is not built in, so the export takes the observation as it is after that."
                notes.specific.append(note + _HOW.get(found.name, ""))
                continue
            seen = f"{subject} {_effect(found.cls)}, and is not built in."
            if found.wrapper in normalised:
                seen += (
                    " It acts after VecNormalize, which is built in: to do its work on observations "
                    "yourself, pass vecnormalize=False and apply both."
                )
            notes.doubt("wrappers", seen, _BUILD_IN)


def _is_done(found: Acting, chain: list[Acting], options: Options, is_after_frames: bool) -> bool:
    """Whether the options do the wrapper's work, or it has none to do."""
    wrapper = found.wrapper
    if found.is_libraries("FlattenObservation") and is_after_frames:
        return True
    if wrapper is None or is_patched(wrapper):
        return False
    if found.is_libraries("FlattenObservation"):
        return bool(wrapper.observation_space == wrapper.env.observation_space)
    if found.is_libraries("DtypeObservation"):
        return all(env.observation_space.dtype in (np.float32, np.float64) for env in (wrapper, wrapper.env))
    if found.is_libraries("VecTransposeImage"):
        return bool(options.channels_last or wrapper.skip)
    if not found.is_libraries("RescaleAction", "ClipAction"):
        return False
    outer, inner = (np.stack([env.action_space.low, env.action_space.high]) for env in (wrapper, wrapper.env))
    if found.name == "ClipAction":
        return bool(np.array_equal(outer, np.clip(outer, *inner)))
    if sum(other.name == found.name for other in chain) == 1:
        # Numbers that do not fit are refused by the pass that scales.
        with contextlib.suppress(TypeError, ValueError):
            scale = 1 if options.action_scale is None else options.action_scale
            offset = 0 if options.action_offset is None else options.action_offset
            outer = outer * np.asarray(scale) + np.asarray(offset)
    return outer.shape == inner.shape and bool(np.allclose(outer, inner, rtol=1e-6, atol=1e-7))


def _reshapes(found: Acting, chain: list[Acting]) -> bool:
    """Whether the wrapper changes the observation's shape, and shows no sign of changing the action."""
    if known_wrappers.reshapes(found.cls.__module__, found.name):
        return True
    if found.cls.__module__ == _ATARI:
        # Together they are the Atari preprocessing, which nobody can forget.
        return any(other.is_libraries("WarpFrame") for other in chain)
    if found.wrapper is None or is_a(found.wrapper, "ActionWrapper"):
        return False
    outer, inner = found.wrapper, inside(found.wrapper)
    # A time feature or a history writes its own space into the wrapper inside it.
    beyond = (
        other.wrapper
        for other in chain[: chain.index(found)]
        if other.wrapper is not None and known_wrappers.reshapes(other.cls.__module__, other.name)
    )
    if any(wrapper.observation_space is outer.observation_space for wrapper in beyond):
        return False
    is_resized = _sizes(outer.observation_space) != _sizes(inner.observation_space)
    return bool(is_resized and outer.action_space == inner.action_space)


def _sizes(space: Any) -> Any:
    parts = getattr(space, "spaces", None)
    if isinstance(parts, dict):
        return {key: _sizes(part) for key, part in parts.items()}
    return math.prod(space.shape or ()) if parts is None else [_sizes(part) for part in parts]


def inside(wrapper: Any) -> Any:
    return wrapper.venv if is_a(wrapper, "VecEnvWrapper") else wrapper.env


def frame_stacks(wrapper: Any) -> dict[str | None, Any]:
    """What keeps the frames of each entry in a VecFrameStack."""
    return getattr(wrapper.stacked_obs, "sub_stacked_observations", {None: wrapper.stacked_obs})


def members(env: Any) -> list[Any]:
    """The environments inside a VecEnv."""
    # A user's adapter for another kind of vectorised environment keeps that under either name.
    found = vars(env).get("envs", vars(env).get("env"))
    return list(found) if isinstance(found, list | tuple) else [found]


def _is_stacked(found: Acting, options: Options) -> bool:
    """Whether frame_stack= stands for this wrapper. It must then say the same."""
    name, wrapper, count = found.name, found.wrapper, options.frame_stack
    if not count or name not in ("VecFrameStack", "FrameStackObservation"):
        return False
    if wrapper is None:
        is_usual = True  # Its settings are in another process.
    elif name == "VecFrameStack":
        is_usual = all(
            stack.n_stack == count and (not stack.channels_first or len(stack.stacked_shape) == 3)
            for stack in frame_stacks(wrapper).values()
        )
        is_usual &= not any(type(inner) is type(wrapper) for inner in vec_envs(wrapper.venv))
    else:
        is_usual = (wrapper.stack_size, wrapper.padding_type) == (count, "reset")
    if not is_usual or name.lower() != str(options.stacked_by).lower():
        problem = f"The environment's {name} does not stack as frame_stack and stacked_by say."
        raise OptionError(problem, "Leave them out, and pass env=model.get_env().")
    return True


def gym_wrappers(env: Any) -> Iterator[Any]:
    while env is not None:
        if any(is_a(env, name) for name in _BASES):
            yield env
            env = vars(env).get("env")
        else:
            # Shimmy's adapter is no wrapper, but has Gym's inside.
            env = getattr(env, "__dict__", {}).get("gym_env")


def _in_workers(env: Any) -> list[list[Acting]]:
    """The acting wrappers in each worker of a SubprocVecEnv. Empty if they cannot be seen."""
    texts = []
    if not (env.closed or env.waiting):
        with contextlib.suppress(EOFError, OSError):
            # Only names are asked for: a worker dies if its answer does not pickle.
            texts = env.env_method("__str__")
    chains: list[list[Acting]] = []
    for text in texts:
        if (printed := _CHAIN.fullmatch(text)) is None:
            return []
        chains.append([])
        for name in printed[1].split("<")[1:]:
            classes = gym_wrapper_classes(name)
            if not classes or any(map(_class_acts, classes)):
                # Gym and Gymnasium have classes of the same name, which do the same.
                are_stock = all(known_wrappers.is_libraries(cls.__module__) for cls in classes)
                is_clear = len(classes) == 1 or (classes and are_stock)
                chains[-1].append(Acting(name, classes[0] if is_clear else object))
    return chains


def gym_wrapper_classes(name: str) -> list[type]:
    """The wrapper classes of Gym or Gymnasium that have this name, the user's own among them."""
    bases = [sys.modules[package].Wrapper for package in ("gym", "gymnasium") if package in sys.modules]
    return list(dict.fromkeys(cls for base in bases for cls in descendants(base) if cls.__name__ == name))


def descendants(cls: type[object]) -> list[type]:
    return [cls, *(below for child in cls.__subclasses__() for below in descendants(child))]


def acts(wrapper: Any) -> bool:
    return _class_acts(type(wrapper)) or not passing.STEPS.isdisjoint(vars(wrapper))


def is_patched(wrapper: Any) -> bool:
    return not vars(wrapper).keys().isdisjoint((*passing.STEPS, "observation", "action"))


def _class_acts(cls: type) -> bool:
    for base in cls.__mro__:
        owner = base.__module__, base.__name__
        # VecNormalize is dealt with apart.
        if known_wrappers.passes_on(*owner) or known_wrappers.is_vecnormalize(*owner):
            continue
        methods = (vars(base)[name] for name in passing.STEPS.intersection(vars(base)))
        if not all(passing.passes_on(cls, method) for method in methods):
            return True
    return False


def _effect(cls: type) -> str:
    bases = {base.__name__ for base in cls.__mro__}
    if "ActionWrapper" in bases:
        return "changes actions"
    return "changes observations" if "ObservationWrapper" in bases else "may change observations or actions"
