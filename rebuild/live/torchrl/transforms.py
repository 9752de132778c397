"""The transforms of a live TorchRL environment: which they are, what they may touch, and how they are run."""

from collections.abc import Iterable, Sequence
from typing import Any

from torchrl import envs

from rebuild.errors import UnsupportedError, cause
from rebuild.live.loading import is_a
from rebuild.readers.common.keys import Key

STOCK_PACKAGES = ("torchrl.", "tensordict.")
_WITH_MEMORY = ("CatFrames", "TimeMaxPool")
_ONLY_FROM_THE_LAST_STEP = ("InitTracker", "RewardSum", "StepCounter", "TensorDictPrimer", "TrajCounter")
"""Transforms whose entries do not come from the observation. One that the policy reads is an input."""
_RUN_OTHER_CODE = ("_CallableTransform", "_InvertTransform", "ModuleTransform", "RayTransform")
"""TorchRL's own classes that hand the whole tensordict to a function, a module or another transform."""


def as_keys(keys: Iterable[Any] | None) -> list[Key]:
    return list(dict.fromkeys((key,) if isinstance(key, str) else tuple(key) for key in keys or ()))


def unwrapped(env: Any) -> tuple[Any, list[Any]]:
    """The bare environment, and its transforms in their order."""
    if not isinstance(env, envs.TransformedEnv):
        return env, []
    base, chain = unwrapped(env.base_env)
    return base, [*chain, *_flattened(env.transform)]


def _flattened(transform: Any) -> list[Any]:
    if isinstance(transform, envs.Compose) and not has_own(transform, "_step", "_reset", "_inv_call", "inv"):
        return [part for inner in transform.transforms for part in _flattened(inner)]
    return [transform]


def has_own(owner: Any, *methods: str) -> bool:
    """Whether the user wrote one of these methods."""
    modules = (getattr(getattr(owner, name), "__module__", "") for name in methods)
    return not all(str(module).startswith(STOCK_PACKAGES) for module in modules)


def is_custom(transform: Any) -> bool:
    return not type(transform).__module__.startswith(STOCK_PACKAGES)


def is_input(transform: Any) -> bool:
    """Whether a transform only adds entries that are not computed from the observation."""
    return is_a(transform, *_ONLY_FROM_THE_LAST_STEP) and not is_custom(transform)


def ignores_keys(transform: Any) -> bool:
    """Whether the user's own code gets the whole tensordict, and so may read and write any entry."""
    if is_a(transform, "ModuleTransform") and transform.inverse and not is_custom(transform):
        return False
    if isinstance(transform, envs.Compose) or is_a(transform, *_RUN_OTHER_CODE):
        return True
    return has_own(transform, "_call", "_step")


def remembers(transform: Any) -> bool:
    """Whether a transform's result depends on earlier observations."""
    is_updating = is_a(transform, "VecNorm", "VecNormV2") and not transform.frozen
    return is_updating or is_a(transform, *_WITH_MEMORY)


def check_frozen(transform: Any) -> None:
    name = type(transform).__name__
    if is_a(transform, *_WITH_MEMORY):
        raise UnsupportedError(
            f"The environment's {name} remembers earlier observations, which cannot be built in.",
            "Pass example= in place of env=, and the export takes the observation as the policy gets it.",
        )
    if remembers(transform):
        raise UnsupportedError(
            f"The environment's {name} still updates its statistics at every step.",
            "Call its `freeze()` first. Or pass example= in place of env=, and the export takes the "
            "observation as it is after the transforms.",
        )


def after_transforms(transforms: Sequence[Any], data: Any) -> Any:
    for transform in transforms:
        try:
            # The last step's data is left empty, so that a transform which needs it fails.
            data = transform._step(data.empty(), data)
        except KeyError as error:
            raise UnsupportedError(
                f"The environment's {type(transform).__name__} reads an entry that an export does not have, "
                f"such as the last step's action ({cause(error)}).",
                "If it changes only the reward, pass an environment without it. Otherwise pass example= in "
                "place of env=, and the export takes the observation as it is after the transforms.",
            ) from error
    return data
