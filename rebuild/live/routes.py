"""Chooses the route for a live object, or for a checkpoint whose code is trusted."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rebuild.bundle import Bundle
from rebuild.errors import OptionError
from rebuild.live.loading import Loaded, as_policy, load_checkpoint, require_torchrl
from rebuild.options import Options


def extract_live(source: Any, options: Options, example: Any, state: Any, env: Any) -> Bundle:
    # A live object's code is the caller's own, so it is trusted whether they say so or not.
    options = replace(options, trust_code=False)
    keywords = {"example": example, "state": state, "env": env}
    if _is(source, "stable_baselines3.common.base_class", "BaseAlgorithm"):
        from rebuild.live.baselines import extract as baselines

        refuse_keywords("a Stable-Baselines3 or SBX model", **keywords)
        return baselines.extract_model(source, options)
    if (policy := as_policy(source)) is not None:
        from rebuild.live.baselines import extract as baselines

        # Its spaces say all that an example could.
        refuse_keywords("a Stable-Baselines3 or SBX policy", state=state, env=env)
        return baselines.extract_policy(policy, options)
    if _is(source, "benchmarl.experiment", "Experiment"):
        from rebuild.live.benchmarl import extract as benchmarl

        refuse_keywords("a BenchMARL experiment", **keywords)
        return benchmarl.extract(source, options)
    if _is_torchrl(source, example, env):
        require_torchrl()
        from rebuild.live.torchrl import extract as torchrl

        refuse_keywords("a TorchRL policy", state=state)
        return torchrl.extract(source, options, env, example)
    if not callable(source):
        raise OptionError(
            f"rebuild.extract cannot take a {type(source).__name__}.",
            "Give a checkpoint's path, a live model, or a function from the observation to the action.",
        )
    if example is None:
        raise OptionError(
            "A module or a function does not say what it takes.",
            "Pass example=obs, with a batch axis of one, or env=env for a policy in a TorchRL environment.",
        )
    from rebuild.live import functions

    refuse_keywords("a function or module that is traced with `example`", env=env)
    return functions.extract(source, example, state, options)


def extract_trusted(path: Path, options: Options) -> Bundle:
    """Load the checkpoint with its library, which runs its code, and take the live route."""
    if options.architecture is not None:
        raise OptionError("--architecture and --trust-code contradict each other.", "Give only one.")
    options = replace(options, trust_code=False)
    with load_checkpoint(path) as loaded:
        return _route(loaded)(loaded.live, options)


def refuse_keywords(subject: str, **keywords: Any) -> None:
    if given := [name for name, value in keywords.items() if value is not None]:
        raise OptionError(f"`{given[0]}` does not apply to {subject}.", "Leave it out.")


def _route(loaded: Loaded) -> Callable[[Any, Options], Bundle]:
    if loaded.library == "benchmarl":
        from rebuild.live.benchmarl import extract as benchmarl

        return benchmarl.extract_reloaded
    if loaded.origin is None:
        require_torchrl()
        from rebuild.live.torchrl import extract as torchrl

        return torchrl.extract
    from rebuild.live.baselines import extract as baselines

    return functools.partial(baselines.extract_file, *loaded.origin)


def _is_torchrl(source: Any, example: Any, env: Any) -> bool:
    if not _is(source, "torch.nn", "Module"):
        return False
    takes_tensordict = hasattr(source, "in_keys") and hasattr(source, "out_keys")
    return takes_tensordict or (env is not None and example is None)


def _is(source: Any, module: str, name: str) -> bool:
    """Without importing a library that the caller has not."""
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], name))
