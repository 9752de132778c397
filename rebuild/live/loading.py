"""Loads a checkpoint with its real library, on the CPU. This runs the file's code."""

import base64
import contextlib
import io
import pickle
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from rebuild.containers import pickles
from rebuild.containers.source import Source
from rebuild.containers.torch_files import STREAM_MAGIC
from rebuild.errors import CheckpointError, OptionError, RebuildError, UnsupportedError, cause
from rebuild.readers import baselines, refusing_surprises, with_implied_suffix
from rebuild.readers.baselines.locating import Place, place_of
from rebuild.readers.baselines.policy_file import PolicyFile
from rebuild.readers.baselines.saved import Saved, SavedPolicy
from rebuild.readers.baselines.sb3.policies import ars_always_squashes
from rebuild.readers.benchmarl import files

_PACKAGES = {
    "benchmarl": "benchmarl", "flax": "sbx-rl", "gym": "gym shimmy", "gymnasium": "gymnasium",
    "jax": "sbx-rl", "pettingzoo": "pettingzoo", "sb3_contrib": "sb3-contrib", "sbx": "sbx-rl",
    "shimmy": "shimmy", "stable_baselines3": "stable-baselines3", "tensordict": "torchrl",
    "torch_geometric": "torch-geometric", "torchrl": "torchrl", "vmas": "vmas",
}  # fmt: skip
_SAME_VERSIONS = "Use the Python and library versions that saved it. A stock policy needs no --trust-code."


class LoadingError(CheckpointError):
    """The library could not load the file, or loaded only a part of it."""


@dataclass(frozen=True)
class Loaded:
    library: Literal["sb3", "sbx", "torchrl", "benchmarl"]
    live: Any
    """The policy, which has `predict` (SB3, sb3-contrib, SBX); the module (TorchRL); or the experiment."""
    origin: tuple[Place, Saved] | None = None
    """Where such a policy lies, and what its file says."""


@contextlib.contextmanager
def load_checkpoint(path: Path) -> Iterator[Loaded]:
    """The whole policy in the file, or an error. Inside the block, the current folder is importable."""
    path = with_implied_suffix(path)
    with importing_from_here(), Source(path) as source:
        with refusing_surprises(path):
            archive, origin = source.archive, baselines.find(source)
            experiment = None if origin else files.find(source)
        if origin:
            saved = origin[1]
            with _library_loading(saved.library, path):
                loaded = Loaded("sbx" if saved.is_sbx else "sb3", _load_policy(saved, path), origin)
        elif experiment:
            with _library_loading("BenchMARL", path):
                loaded = Loaded("benchmarl", _load_experiment(source, experiment))
        elif (archive is not None and "data.pkl" in archive) or STREAM_MAGIC in source.head[:32]:
            with _library_loading("PyTorch", path):
                loaded = _whole(_load_module(path), source)
        else:
            raise OptionError(
                f"--trust-code does not apply to {path}: it loads only checkpoints of Stable-Baselines3, "
                "SBX, TorchRL and BenchMARL.",
                "Leave it out, and rebuild reads the file or says what it is. A custom RLlib model needs "
                "--architecture FILE.",
            )
        yield loaded


def as_policy(module: Any) -> Any:
    """The policy of Stable-Baselines3 or SBX that this is, if any. Its action is not what `forward` gives."""
    library = sys.modules.get("stable_baselines3.common.policies")
    policy = getattr(module, "_orig_mod", module)  # Inside what torch.compile wraps it in.
    return policy if library is not None and isinstance(policy, library.BasePolicy) else None


def describe_policy(policy: Any, label: str) -> Saved:
    """All that tracing needs to know of a live policy that comes without its model."""
    names = ("observation_space", "action_space")
    data = {name: pickles.loads(pickle.dumps(getattr(policy, name)), name) for name in names}
    return SavedPolicy(label, data, any(base.__module__.startswith("sbx.") for base in type(policy).__mro__))


def require_torchrl() -> None:
    """A plain torch module loads without it, but is run as TorchRL would run it."""
    try:
        import_module("torchrl")
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"This policy is run by TorchRL, and {error.name} is not installed.",
            "Run `pip install torchrl`. In Python, rebuild.extract(function, example=obs) needs only torch.",
        ) from error


def load_vecnormalize(pickled: bytes, path: Path) -> Any:
    """A VecNormalize with no environment, frozen, whose `normalize_obs` works."""
    with importing_from_here(), _library_loading("Stable-Baselines3", path):
        normaliser = pickle.loads(pickled)
        if not isinstance(normaliser, import_module("stable_baselines3.common.vec_env").VecNormalize):
            raise CheckpointError(f"{path} is not a VecNormalize file.", "Give the file that it saved.")
        normaliser.training = False
        if isinstance(vars(normaliser).get("obs_rms"), dict):
            # Before 1.4 every key was normalised, and the attribute did not exist.
            vars(normaliser).setdefault("norm_obs_keys", list(normaliser.obs_rms))
        return normaliser


@contextlib.contextmanager
def importing_from_here() -> Iterator[None]:
    here, wrote_no_bytecode = str(Path.cwd()), sys.dont_write_bytecode
    sys.path.insert(0, here)
    # The user's modules often lie beside the checkpoint, where nothing may be written.
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_no_bytecode
        sys.path.remove(here)


@contextlib.contextmanager
def _library_loading(library: str, path: Path) -> Iterator[None]:
    """Keeps the library's chatter off the terminal, and turns its failures into ours."""
    failed = f"{library} failed to load {path}"
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except RebuildError:
        raise
    except Exception as error:
        missing = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        name = missing.name or "" if isinstance(missing, ModuleNotFoundError) else ""
        if name in _PACKAGES:
            problem = f"Loading {path} needs {name}, which is not installed."
            raise UnsupportedError(problem, f"Run `pip install {_PACKAGES[name]}`.") from error
        if name and name.partition(".")[0] not in sys.modules:
            advice = "Install it or, if it is your own, run rebuild in the folder that holds it."
            raise LoadingError(f"{failed}: it needs the module {name}.", advice) from error
        advice = _SAME_VERSIONS
        if "'__main__'" in str(error):
            advice = "The class was defined in the training script: call rebuild.extract(policy) there."
        raise LoadingError(f"{failed} ({cause(error)}).", advice) from error


def _load_policy(saved: Saved, path: Path) -> Any:
    if isinstance(saved, PolicyFile):
        return _load_policy_file(saved, path)
    return _load_sbx(saved) if saved.is_sbx else _load_sb3(saved)


def _load_policy_file(saved: PolicyFile, path: Path) -> Any:
    """As the class's own `load` does it, but with the arguments that `save` left out."""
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
    """Of the installed Stable-Baselines3."""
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


def _load_module(path: Path) -> Any:
    torch = import_module("torch")
    module = torch.load(path, "cpu", weights_only=False)
    if isinstance(module, torch.nn.Module):
        return module
    raise UnsupportedError(
        f"{path} holds no module ({type(module).__name__}), so it has no code to trust.",
        "Load the weights into your policy and call rebuild.extract(policy), or use --architecture FILE.",
    )


def _whole(module: Any, source: Source) -> Loaded:
    if (policy := as_policy(module)) is None:
        return Loaded("torchrl", module)
    saved = describe_policy(policy, str(source.path))
    return Loaded("sbx" if saved.is_sbx else "sb3", policy, (place_of(source), saved))


def _load_experiment(source: Source, found: files.ExperimentFiles) -> Any:
    # Reloading rewrites config.pkl and starts logs, so it gets a copy.
    scratch = Path(source.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
    copy = scratch / "experiment" / "checkpoints" / "checkpoint.pt"
    copy.parent.mkdir(parents=True)
    original = found.file()
    original.seek(0)
    with copy.open("wb") as file:
        shutil.copyfileobj(original, file)
    (copy.parent.parent / files.CONFIG).write_bytes(found.config)
    devices = ("sampling_device", "train_device", "buffer_device", "restore_map_location")
    patch = {
        "save_folder": str(scratch),
        "loggers": [],
        "create_json": False,
        **dict.fromkeys(devices, "cpu"),
    }
    experiment = import_module("benchmarl.experiment").Experiment.reload_from_file(str(copy), patch)
    source.callback(experiment.close)

    torch = import_module("torch")
    saved = torch.load(copy, "cpu", weights_only=False, mmap=True)
    for group, loss in experiment.losses.items():
        ours, theirs = loss.state_dict(), saved[f"loss_{group}"]
        for name in sorted({*ours, *theirs}):
            if not _is_restored(ours.get(name), theirs.get(name)):
                raise ValueError(f"the weights {name} of the group {group} were not restored")
    return experiment


def _is_restored(ours: Any, theirs: Any) -> bool:
    torch = import_module("torch")
    if not (torch.is_tensor(ours) and torch.is_tensor(theirs)):
        return not (torch.is_tensor(ours) or torch.is_tensor(theirs))
    # A loss keeps empty placeholders beside the tensors that it uses. NaN is for the reader to report.
    return bool(ours.is_meta or theirs.is_meta or torch.allclose(ours, theirs, 0, 0, equal_nan=True))
