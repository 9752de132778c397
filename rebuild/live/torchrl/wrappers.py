"""What acts below a TorchRL environment's transforms, and so is not built in: wrappers, and workers."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from torchrl import envs

from rebuild.live.baselines.wrappers import acts, descendants, gym_wrapper_classes, gym_wrappers
from rebuild.live.loading import is_a
from rebuild.live.torchrl.transforms import has_own
from rebuild.readers.common.notes import Notes

_HARMLESS = {
    "ActionMask", "AutoResetTransform", "BinarizeReward", "Compose", "DeviceCastTransform", "DoubleToFloat",
    "EndOfLifeTransform", "ExcludeTransform", "FiniteTensorDictCheck", "FrameSkipTransform", "InitTracker",
    "LineariseRewards", "NoopResetEnv", "RemoveEmptySpecs", "RenameTransform", "RewardClipping",
    "RewardScaling", "RewardSum", "SelectTransform", "StepCounter", "TensorDictPrimer", "Timer",
    "TrajCounter", "VecGymEnvTransform",
}  # fmt: skip
"""The transforms that leave the numbers of observations and actions as they are."""
_RESHAPING = {
    "CatFrames", "CatTensors", "CenterCrop", "Crop", "FlattenObservation", "GrayScale", "Resize",
    "ToTensorImage", "AtariPreprocessing", "FrameStack", "FrameStackObservation", "GrayscaleObservation",
    "ResizeObservation",
}  # fmt: skip
"""The transforms and wrappers after which an observation has another shape, which an export checks."""
_TRANSFORM = re.compile(r"^\s*(?:transform=)?(\w+)\((.*)", re.MULTILINE)
"""How a TransformedEnv prints each of its transforms."""
_ONLY_REWARD = re.compile(r"(?!.*_inv).*\b(in_)?keys=\['reward'\]")
_GYM_WRAPPER = re.compile(r"<(\w+)(?=<)")
_AS_TRANSFORM = "Write what it does as a transform of a TransformedEnv, which is built in."


def check_below(env: Any, base: Any, notes: Notes) -> None:
    """Note or doubt all that acts below the transforms. `base` is the bare environment inside `env`."""
    while env is not base:
        if has_own(env, "_step", "step"):
            _tell(notes, f"The environment's class {type(env).__name__}", False, _AS_TRANSFORM)
        env = env.base_env
    if isinstance(base, envs.SerialEnv | envs.ParallelEnv):
        advice = (
            "Pass one such environment as env=, with the outer transforms on it, to build its transforms in."
        )
        for name in dict.fromkeys(_in_workers(base)):
            subject = f"The {name} in the workers of the {type(base).__name__}"
            _tell(notes, subject, name in _RESHAPING, advice)
        return
    for name, changes_shapes in _acting_wrappers(vars(base).get("_env")):
        _tell(notes, f"The wrapper {name} inside the {type(base).__name__}", changes_shapes, _AS_TRANSFORM)


def _tell(notes: Notes, subject: str, changes_shapes: bool, advice: str) -> None:
    if changes_shapes:
        note = f"{subject} is not built in: the export takes the observation as it is after it."
        notes.specific.append(note)
    else:
        notes.doubt("wrappers", f"{subject} may change observations or actions, and is not built in.", advice)


def _acting_wrappers(inner: Any) -> Iterator[tuple[str, bool]]:
    """Each acting wrapper of Gymnasium or PettingZoo by name, and whether it reshapes the observation."""
    wrappers = list(gym_wrappers(inner))
    yield from ((type(wrapper).__name__, _changes_shapes(wrapper)) for wrapper in wrappers if acts(wrapper))
    inner = vars(wrappers[-1]).get("env") if wrappers else inner
    if is_a(inner, "SyncVectorEnv"):
        yield from _acting_wrappers(inner.envs[0])
    elif is_a(inner, "AsyncVectorEnv"):
        # A closed one has no workers to ask, but still has the functions that made their environments.
        texts = inner.call("__str__") if not inner.closed else [_text_of_new(inner.env_fns[0])]
        yield from ((name, name in _RESHAPING) for text in set(texts) for name in _printed_wrappers(text))
    while hasattr(inner, "possible_agents"):
        is_wrapper = is_a(inner, "BaseWrapper", "BaseParallelWrapper")
        if is_wrapper and not type(inner).__module__.startswith("pettingzoo."):
            yield type(inner).__name__, False
        inner = vars(inner).get("env", vars(inner).get("aec_env"))


def _text_of_new(make_env: Callable[[], Any]) -> str:
    with contextlib.closing(make_env()) as env:
        return str(env)


def _changes_shapes(wrapper: Any) -> bool:
    if is_a(wrapper, "ActionWrapper"):
        return False
    return _shapes(wrapper.observation_space) != _shapes(wrapper.env.observation_space)


def _shapes(space: Any) -> object:
    parts = getattr(space, "spaces", None)
    if parts is None:
        return space.shape
    return [_shapes(part) for part in (parts.values() if isinstance(parts, dict) else parts)]


def _in_workers(batched: Any) -> Iterator[str]:
    """What acts in the workers, by the text that their environments printed. To ask one would start it."""
    workers = batched.meta_data if isinstance(batched.meta_data, list) else [batched.meta_data]
    transforms = {cls.__name__ for cls in descendants(envs.Transform)}
    for text in dict.fromkeys(worker.env_str for worker in workers):
        for name, settings in _TRANSFORM.findall(text):
            if name in transforms - _HARMLESS and not _ONLY_REWARD.match(settings):
                yield name
        yield from _printed_wrappers(text)


def _printed_wrappers(text: str) -> Iterator[str]:
    """The wrappers that may act, in Gymnasium's text for an environment: `<ClipAction<TimeLimit<...>>>`."""
    for name in _GYM_WRAPPER.findall(text):
        if any(acts(object.__new__(cls)) for cls in gym_wrapper_classes(name)):
            yield name
