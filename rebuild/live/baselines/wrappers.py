"""The wrappers around a live Stable-Baselines3 or SBX model's environment that its export lacks."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from rebuild.errors import OptionError
from rebuild.live.loading import is_a
from rebuild.options import Options

_LIBRARIES = ("gym", "gymnasium", "stable_baselines3")
_BASES = ("Wrapper", "VectorWrapper")
_HARMLESS = {
    *_BASES, "AutoResetWrapper", "Autoreset", "Env", "EpisodicLifeEnv", "HumanRendering", "Monitor",
    "NoopResetEnv", "NormalizeReward", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics",
    "RecordVideo", "RenderCollection", "RewardWrapper", "StepAPICompatibility", "TimeLimit", "VecCheckNan",
    "VecEnv", "VecEnvWrapper", "VecMonitor", "VecNormalize", "VecVideoRecorder", "VectorEnv",
    "VectorRewardWrapper",
}  # fmt: skip
"""The libraries' classes whose steps pass observations and actions on. VecNormalize is dealt with apart."""
_STEPS = {"reset", "step", "step_async", "step_wait"}
_ADVICE = {
    "VecFrameStack": "Pass env=model.get_env() to build it in.",
    "RescaleAction": "Pass env=model.get_env(), unless action_scale and action_offset do the same.",
    "VecTransposeImage": "Pass channels_last=True, or give the export its images channel-first.",
}
_CHAIN = re.compile(r"((?:<\w+)*?)<\w+(?: instance|<[^<> ]*>)>+")
"""How Gymnasium prints an environment: `<Monitor<TimeLimit<PendulumEnv<Pendulum-v1>>>>`."""


def vec_envs(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the VecEnv inside them all."""
    # By `vars`, since a wrapper passes unknown attributes on to the environment inside.
    while env is not None:
        yield env
        env = vars(env).get("venv")


def wrapper_notes(env: Any, options: Options, normalises: bool) -> list[str]:
    """One for each wrapper that may change observations or actions. `normalises` is about the export."""
    notes, layers = [], list(vec_envs(env))
    for index, layer in enumerate(layers):
        is_built_in = type(layer).__name__ == "VecTransposeImage" and (options.channels_last or layer.skip)
        is_built_in |= _is_stacked(layer, options)
        if is_a(layer, "VecEnvWrapper") and acts(layer) and not is_built_in:
            note = _note(type(layer).__name__, type(layer))
            if normalises and any(vars(it).get("norm_obs") for it in layers[index + 1 :]):
                note += (
                    " It acts after VecNormalize, which is built in: if it changes observations and env= "
                    "cannot build it in, pass vecnormalize=False and apply both yourself."
                )
            notes.append(note)
    if layers and is_a(layers[-1], "SubprocVecEnv"):
        notes += in_workers(layers[-1])
    for member in members(layers[-1]) if layers else []:
        notes += [
            _note(type(it).__name__, type(it))
            for it in gym_wrappers(member)
            if acts(it) and not _is_stacked(it, options)
        ]
    return list(dict.fromkeys(notes))


def members(env: Any) -> list[Any]:
    """The environments inside a VecEnv."""
    # A user's adapter for another kind of vectorised environment keeps that under either name.
    found = vars(env).get("envs", vars(env).get("env"))
    return list(found) if isinstance(found, list | tuple) else [found]


def _is_stacked(wrapper: Any, options: Options) -> bool:
    """Whether frame_stack= stands for this wrapper. It must then say the same."""
    name, count = type(wrapper).__name__, options.frame_stack
    if not count or name not in ("VecFrameStack", "FrameStackObservation"):
        return False
    if name == "VecFrameStack":
        whole = wrapper.stacked_obs
        stacks = getattr(whole, "sub_stacked_observations", {None: whole}).values()
        is_usual = all(
            it.n_stack == count and (not it.channels_first or len(it.stacked_shape) == 3) for it in stacks
        )
        is_usual &= not any(type(it) is type(wrapper) for it in vec_envs(wrapper.venv))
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


def in_workers(env: Any) -> list[str]:
    """Only names can be asked for safely: a worker dies if its answer does not pickle."""
    chains: list[re.Match[str] | None] = [None]
    if not (env.closed or env.waiting):
        with contextlib.suppress(EOFError, OSError):
            chains = [_CHAIN.fullmatch(text) for text in env.env_method("__str__")]
    notes = []
    known = [cls for base in _wrapper_bases() for cls in _descendants(base)]
    for name in (name for chain in chains if chain for name in chain[1].split("<")[1:]):
        classes = [cls for cls in known if cls.__name__ == name]
        if not classes or any(map(_overrides_steps, classes)):
            notes.append(_note(name, classes[0] if len(classes) == 1 else object))
    if None in chains:
        notes.append(
            f"The wrappers inside the {type(env).__name__} cannot be seen, as happens once it is closed. "
            "None of them is built in."
        )
    return notes


def _wrapper_bases() -> list[type]:
    return [sys.modules[name].Wrapper for name in ("gym", "gymnasium") if name in sys.modules]


def _descendants(cls: type[object]) -> list[type]:
    return [cls, *(it for child in cls.__subclasses__() for it in _descendants(child))]


def acts(wrapper: Any) -> bool:
    return _overrides_steps(type(wrapper)) or not _STEPS.isdisjoint(vars(wrapper))


def _overrides_steps(cls: type) -> bool:
    owners = [base for base in cls.__mro__ if not _STEPS.isdisjoint(vars(base))]
    return not all(base.__name__ in _HARMLESS and _is_libraries(base) for base in owners)


def _is_libraries(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _LIBRARIES


def _note(name: str, cls: type) -> str:
    bases = {base.__name__ for base in cls.__mro__}
    if "ActionWrapper" in bases:
        what = "changes actions"
    elif not bases.isdisjoint({"ObservationWrapper", *_ADVICE}):
        what = "changes observations"
    else:
        what = "may change observations or actions"
    advice = _ADVICE.get(name, "Do the same around the export.")
    return f"The environment's {name} {what}, and is not built in. {advice}"
