"""Loads a policy of Stable-Baselines3, sb3-contrib or SBX, and its VecNormalize, with the library."""

import base64
import io
import pickle
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from rebuild.containers import pickles
from rebuild.containers.source import Source
from rebuild.errors import CheckpointError, UnsupportedError
from rebuild.live.loading import Keywords, Loaded, importing_from_here, is_instance, library_loading
from rebuild.readers import baselines, refusing_surprises
from rebuild.readers.baselines.locating import Place, place_of
from rebuild.readers.baselines.policy_file import PolicyFile
from rebuild.readers.baselines.saved import Saved, SavedPolicy
from rebuild.readers.baselines.sb3.policies import ars_always_squashes


def owns(source: Any, keywords: Keywords) -> bool:
    return is_model(source) or as_policy(source) is not None


def load(source: Source) -> Loaded | None:
    with refusing_surprises(source.path):
        found = baselines.recognise(source)
    if found is None:
        return None
    with library_loading(found[1].library, source.path):
        return Loaded(source, _load_policy(found[1], source.path), found)


def policy_of(loaded: Loaded) -> tuple[Any, Place, Saved]:
    """The policy, where it lies and what its file says. `torch.save(policy)` leaves only the policy."""
    if loaded.found is not None:
        return loaded.live, *loaded.found
    policy, path = as_policy(loaded.live), loaded.source.path
    with library_loading("PyTorch", path):
        return policy, place_of(loaded.source), describe_policy(policy, str(path))


def is_model(source: Any) -> bool:
    return is_instance(source, "stable_baselines3.common.base_class", "BaseAlgorithm")


def as_policy(module: Any) -> Any:
    """The policy of Stable-Baselines3 or SBX that this is, if any. Its action is not what `forward` gives."""
    policy = getattr(module, "_orig_mod", module)  # torch.compile keeps the original there.
    return policy if is_instance(policy, "stable_baselines3.common.policies", "BasePolicy") else None


def describe_policy(policy: Any, label: str) -> Saved:
    """All that tracing needs to know of a live policy that comes without its model."""
    names = ("observation_space", "action_space")
    data = {name: pickles.loads(pickle.dumps(getattr(policy, name)), name) for name in names}
    return SavedPolicy(label, data, any(base.__module__.startswith("sbx.") for base in type(policy).__mro__))


def load_vecnormalize(pickled: bytes, path: Path) -> Any:
    """A VecNormalize with no environment, frozen, whose `normalize_obs` works."""
    with importing_from_here(), library_loading("Stable-Baselines3", path):
        normaliser = pickle.loads(pickled)
        if not isinstance(normaliser, import_module("stable_baselines3.common.vec_env").VecNormalize):
            raise CheckpointError(f"{path} is not a VecNormalize file.", "Give the file that it saved.")
        normaliser.training = False
        if isinstance(vars(normaliser).get("obs_rms"), dict):
            # Before 1.4 every key was normalised, and the attribute did not exist.
            vars(normaliser).setdefault("norm_obs_keys", list(normaliser.obs_rms))
        return normaliser


def _load_policy(saved: Saved, path: Path) -> Any:
    if isinstance(saved, PolicyFile):
        return _load_policy_file(saved, path)
    return _load_sbx(saved) if saved.is_sbx else _load_sb3(saved)


def _load_policy_file(saved: PolicyFile, path: Path) -> Any:
    """The policy as its class's own `load` makes it, but with the arguments that `save` left out."""
    cls = getattr(import_module(saved.stock_class.module), saved.stock_class.name)
    contents = import_module("torch").load(path, "cpu", weights_only=False)
    policy = cls(**contents["data"] | saved.implied)
    _load_weights(policy, contents["state_dict"])
    return policy.eval()


def _load_sbx(saved: Saved) -> Any:
    """The policy itself, where SBX's `load` would carry on with fresh weights after an error."""
    import_module("sbx")
    jax = import_module("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        return _entry(saved, "policy")


def _load_sb3(saved: Saved) -> Any:
    """The policy, as the algorithm's `load` makes it. That would also want an environment for HER, and
    memory for a replay buffer."""
    import_module("stable_baselines3")  # So that it is named if it is missing, and not one of its own needs.
    if patched := {"predict", "policy"} & set(saved.data):
        raise UnsupportedError(
            f"{saved.label} was saved with a `{min(patched)}` of its own.",
            "Load the model in Python, and call rebuild.extract(model).",
        )
    saved_space = _entry(saved, "observation_space")
    spaces = saved_space, _entry(saved, "action_space")
    if _release() >= (2, 0):  # Earlier ones take Gym's spaces as they are.
        convert = import_module("stable_baselines3.common.vec_env.patch_gym")._convert_space
        spaces = convert(spaces[0]), convert(spaces[1])
    if list(getattr(saved_space, "spaces", ())) != list(getattr(spaces[0], "spaces", ())):
        raise ValueError("this version puts the keys of the observation in another order")
    policy = _new_policy(_entry(saved, "policy_class"), spaces, _entry(saved, "policy_kwargs"), saved.data)
    if _release() >= (1, 7) and _loses_tanh(policy, saved.version):
        raise ValueError("this version drops the tanh of an ARS policy from before 1.7")
    weights = io.BytesIO(saved.members.read(saved.prefix + "policy.pth"))
    _load_weights(policy, import_module("torch").load(weights, "cpu", weights_only=False))
    return policy.eval()


def _release() -> tuple[int, ...]:
    """The major and minor version of the installed Stable-Baselines3."""
    return tuple(map(int, re.findall(r"\d+", import_module("stable_baselines3").__version__)[:2]))


def _entry(saved: Saved, key: str) -> Any:
    entry, info = saved.data[key], saved.prefix + "system_info.txt"
    if not (isinstance(entry, dict) and ":serialized:" in entry):
        return entry
    pickled = base64.b64decode(entry[":serialized:"])
    found = re.search(rb"Python: (\d+\.\d+)", saved.members.read(info)) if info in saved.members else None
    theirs, ours = found and found[1].decode(), "{}.{}".format(*sys.version_info)
    # Another version's bytecode may load, and then crash the interpreter.
    if theirs and theirs != ours and b"CodeType" in pickled:
        raise ValueError(f"its {key} holds bytecode of Python {theirs}, and this is Python {ours}")
    return pickle.loads(pickled)


def _new_policy(policy_class: Any, spaces: tuple[Any, Any], saved: Any, data: dict[str, Any]) -> Any:
    settings = {name: value for name, value in saved.items() if name != "device"}
    layers = settings.get("net_arch")
    if isinstance(layers, list) and layers and isinstance(layers[0], dict) and _release() >= (1, 8):
        settings["net_arch"] = layers[0]
    bases = {base.__name__ for base in policy_class.__mro__}
    if "ARSPolicy" in bases:
        return policy_class(*spaces, **settings)
    if "ActorCriticPolicy" in bases:
        settings["use_sde"] = data["use_sde"]
    return policy_class(*spaces, lambda progress: 0.0, **settings)


def _loses_tanh(policy: Any, version: str) -> bool:
    is_clipped = hasattr(policy.action_space, "low") and not policy.squash_output
    return type(policy).__name__ == "ARSPolicy" and is_clipped and ars_always_squashes(version)


def _load_weights(policy: Any, weights: dict[str, Any]) -> None:
    missing, unexpected = policy.load_state_dict(weights, strict=False)
    # Files from before 1.7 lack the second and third names of a shared extractor, which is no loss.
    tensors = policy.state_dict(keep_vars=True)
    filled = {id(tensors[name]) for name in weights if name in tensors}
    if fresh := [name for name in missing if id(tensors[name]) not in filled]:
        raise ValueError(f"the file has no weights for {fresh[0]}")
    if unexpected:
        raise ValueError(f"the policy has no place for the file's {unexpected[0]}")
