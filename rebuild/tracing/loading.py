"""Loads a checkpoint with its real library, on the CPU. This runs the file's code."""

import base64
import contextlib
import io
import json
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

from rebuild.containers.archive import Archive
from rebuild.containers.source import Source
from rebuild.containers.torch_files import STREAM_MAGIC
from rebuild.errors import CheckpointError, RebuildError, UnsupportedError
from rebuild.readers import foreign, refusing_surprises, with_implied_suffix

_PACKAGES = {
    "benchmarl": "benchmarl", "flax": "sbx-rl", "gym": "gym shimmy", "gymnasium": "gymnasium",
    "jax": "sbx-rl", "pettingzoo": "pettingzoo", "sb3_contrib": "sb3-contrib", "sbx": "sbx-rl",
    "shimmy": "shimmy", "stable_baselines3": "stable-baselines3", "tensordict": "torchrl",
    "torch_geometric": "torch-geometric", "torchrl": "torchrl", "vmas": "vmas",
}  # fmt: skip
_SAME_VERSIONS = "Use the Python and library versions that saved it. A stock policy needs no --trust-code."


@dataclass(frozen=True)
class Loaded:
    library: Literal["sb3", "sbx", "torchrl", "benchmarl"]
    live: Any
    """The policy, which has `predict` (SB3, sb3-contrib, SBX); the module (TorchRL); or the experiment."""


@contextlib.contextmanager
def load_checkpoint(path: Path) -> Iterator[Loaded]:
    """The whole policy in the file, or an error. Inside the block, the current folder is importable."""
    path = with_implied_suffix(path)
    with _importing_from_here(), Source(path) as source:
        with refusing_surprises(path):
            archive = source.archive
            experiment = _experiment_files(path)
        if archive is not None and "data" in archive and "parameter_list" not in archive:
            with _library_loading("Stable-Baselines3", path):
                loaded = _load_baselines(archive, path)
        elif experiment:
            with _library_loading("BenchMARL", path):
                loaded = Loaded("benchmarl", _load_experiment(*experiment, source))
        elif (archive is not None and "data.pkl" in archive) or STREAM_MAGIC in source.head[:32]:
            with _library_loading("PyTorch", path):
                loaded = Loaded("torchrl", _load_module(path))
        else:
            problem = foreign.explain(source).problem
            raise CheckpointError(
                problem, "--trust-code loads files of Stable-Baselines3, SBX, TorchRL and BenchMARL."
            )
        yield loaded


def load_vecnormalize(path: Path) -> Any:
    """A VecNormalize with no environment, frozen, whose `normalize_obs` works."""
    with _importing_from_here(), _library_loading("Stable-Baselines3", path):
        normaliser = pickle.loads(path.read_bytes())
        if not isinstance(normaliser, import_module("stable_baselines3.common.vec_env").VecNormalize):
            raise CheckpointError(f"{path} is not a VecNormalize file.", "Give the file that it saved.")
        normaliser.training = False
        if isinstance(vars(normaliser).get("obs_rms"), dict):
            # Before 1.4 every key was normalised, and the attribute did not exist.
            vars(normaliser).setdefault("norm_obs_keys", list(normaliser.obs_rms))
        return normaliser


@contextlib.contextmanager
def _importing_from_here() -> Iterator[None]:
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
            raise CheckpointError(f"{failed}: it needs the module {name}.", advice) from error
        advice = _SAME_VERSIONS
        if "'__main__'" in str(error):
            advice = "The class was defined in the training script: call rebuild.extract(policy) there."
        detail = " ".join(f"{type(error).__name__}: {error}".split())
        raise CheckpointError(f"{failed} ({detail}).", advice) from error


def _load_baselines(archive: Archive, path: Path) -> Loaded:
    """Only the policy, as the algorithm's `load` makes it. That `load` would also want an environment for
    HER, fill a replay buffer's worth of memory, and carry on with fresh weights after an error."""
    data = json.loads(archive.read("data"))
    if "policy" in data and "policy.pth" not in archive:
        with _library_loading("SBX", path):
            import_module("sbx")
            jax = import_module("jax")
            with jax.default_device(jax.devices("cpu")[0]):
                return Loaded("sbx", _entry(archive, data, "policy"))

    convert = import_module("stable_baselines3.common.vec_env.patch_gym")._convert_space
    saved_space = _entry(archive, data, "observation_space")
    spaces = convert(saved_space), convert(_entry(archive, data, "action_space"))
    if list(getattr(saved_space, "spaces", ())) != list(getattr(spaces[0], "spaces", ())):
        raise ValueError("this version puts the keys of the observation in another order")
    policy = _new_policy(
        _entry(archive, data, "policy_class"), spaces, _entry(archive, data, "policy_kwargs"), data
    )
    if _loses_tanh(policy, archive):
        raise ValueError("this version drops the tanh of an ARS policy from before 1.7")
    torch = import_module("torch")
    _load_weights(policy, torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=False))
    return Loaded("sb3", policy.eval())


def _entry(archive: Archive, data: dict[str, Any], key: str) -> Any:
    if not (isinstance(data[key], dict) and ":serialized:" in data[key]):
        return data[key]
    pickled = base64.b64decode(data[key][":serialized:"])
    info = archive.read("system_info.txt").decode(errors="replace") if "system_info.txt" in archive else ""
    saved, ours = re.search(r"Python: (\d+\.\d+)", info), "{}.{}".format(*sys.version_info)
    # Another version's bytecode may load, and then crash the interpreter.
    if saved and saved[1] != ours and b"CodeType" in pickled:
        raise ValueError(f"its {key} holds bytecode of Python {saved[1]}, and this is Python {ours}")
    return pickle.loads(pickled)


def _new_policy(policy_class: Any, spaces: tuple[Any, Any], saved: Any, data: dict[str, Any]) -> Any:
    settings = {name: value for name, value in saved.items() if name != "device"}
    layers = settings.get("net_arch")
    if isinstance(layers, list) and layers and isinstance(layers[0], dict):
        settings["net_arch"] = layers[0]
    bases = {base.__name__ for base in policy_class.__mro__}
    if "ARSPolicy" in bases:
        return policy_class(*spaces, **settings)
    if "ActorCriticPolicy" in bases:
        settings["use_sde"] = data["use_sde"]
    return policy_class(*spaces, lambda progress: 0.0, **settings)


def _loses_tanh(policy: Any, archive: Archive) -> bool:
    if (
        type(policy).__name__ != "ARSPolicy"
        or policy.squash_output
        or not hasattr(policy.action_space, "low")
    ):
        return False
    version = re.findall(rb"\d+", archive.read("_stable_baselines3_version"))
    return tuple(map(int, version[:2])) < (1, 7)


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
    if isinstance(module, dict) and any(str(key).startswith("loss_") for key in module) and "state" in module:
        raise UnsupportedError(
            f"{path} is a BenchMARL checkpoint with no config.pkl in the folder above its own.",
            "Restore the experiment in Python, and call rebuild.extract(experiment, group=...).",
        )
    raise UnsupportedError(
        f"{path} holds no module ({type(module).__name__}), so it has no code to trust.",
        "Load the weights into your policy and call rebuild.extract(policy), or use --architecture FILE.",
    )


def _experiment_files(path: Path) -> tuple[Path, Path] | None:
    """BenchMARL's config.pkl and checkpoint. In a folder, that is the latest one."""
    path = path.resolve()
    if path.is_dir():
        found = [*path.glob("checkpoints/checkpoint_*.pt"), *path.glob("checkpoint_*.pt")]
        path = max(found, key=lambda file: (len(file.name), file.name), default=path)
    config = path.parent.parent / "config.pkl"
    return (config, path) if path.is_file() and config.is_file() else None


def _load_experiment(config: Path, checkpoint: Path, closer: contextlib.ExitStack) -> Any:
    # Reloading rewrites config.pkl and starts logs, so it gets a copy.
    scratch = Path(closer.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
    copy = scratch / "experiment" / "checkpoints" / "checkpoint.pt"
    copy.parent.mkdir(parents=True)
    shutil.copyfile(checkpoint, copy)
    shutil.copyfile(config, copy.parent.parent / "config.pkl")
    devices = ("sampling_device", "train_device", "buffer_device", "restore_map_location")
    patch = {
        "save_folder": str(scratch),
        "loggers": [],
        "create_json": False,
        **dict.fromkeys(devices, "cpu"),
    }
    experiment = import_module("benchmarl.experiment").Experiment.reload_from_file(str(copy), patch)
    closer.callback(experiment.close)

    torch = import_module("torch")
    saved = torch.load(copy, "cpu", weights_only=False, mmap=True)
    for group, loss in experiment.losses.items():
        ours, theirs = loss.state_dict(), saved[f"loss_{group}"]
        for name in sorted({*ours, *theirs}):
            pair = ours.get(name), theirs.get(name)
            if any(map(torch.is_tensor, pair)) and not (
                all(map(torch.is_tensor, pair)) and torch.equal(*pair)
            ):
                raise ValueError(f"the weights {name} of the group {group} were not restored")
    return experiment
