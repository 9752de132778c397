"""The table of export targets, and the one way to write any of them."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from rebuild.errors import ExportError, OptionError
from rebuild.packages import needing_packages

if TYPE_CHECKING:
    from rebuild.bundle import Bundle
    from rebuild.checking.actors import Export


class Writer(Protocol):
    def write(self, bundle: "Bundle", path: Path, force: bool, /, *args: Any, **settings: Any) -> str:
        """Gets each of its row's settings by keyword, and gives a remark on what was made."""

    def open_export(self, path: Path, bundle: "Bundle", /) -> "Export":
        """Load an export in the runtime that its users would, for `verify`."""


class Setting(NamedTuple):
    help: str
    kind: str
    """How the setting is written on the command line: a key of `cli.arguments.SPELLINGS`."""
    default: str | None = None


class Target(NamedTuple):
    module: str
    """Its `Writer`, within `rebuild`."""
    help: str
    default_output: str
    suffixes: tuple[str, ...] = ()
    """The suffixes of a target that is one file. That file's `Source.kind` is the target's name."""
    folder_mark: str = ""
    """For a target that is a folder: a pattern that one of its files matches."""
    settings: dict[str, Setting] = {}  # noqa: RUF012


TARGETS = {
    "torchscript": Target(
        "targets.torchscript", "Write a TorchScript file, which needs only libtorch.",
        "policy.torchscript.pt", (".pt", ".pth", ".ts", ".jit"),
    ),
    "pytorch": Target(
        "writers.pytorch.folder", "Write a readable policy.py, which needs only torch and safetensors.",
        "policy_torch", folder_mark="policy.py",
    ),
    "pt2": Target(
        "writers.pytorch.pt2", "Write a torch.export program with a dynamic batch.", "policy.pt2", (".pt2",)
    ),
    "onnx": Target(
        "writers.onnx", "Write an ONNX model with a dynamic batch.", "policy.onnx", (".onnx",),
        settings={
            "opset": Setting(
                "From 9, which suits Unity's Barracuda. The default is 15, or 9 for ML-Agents.", "integer"
            ),
            "engine": Setting("Write the tensors that this engine wants: ml-agents or godot.", "name"),
            "sensors": Setting(
                "ML-Agents: the size of each sensor, in the order of their names. A camera is 3x84x84.",
                "sensors",
            ),
            "branches": Setting("ML-Agents: the branches that were flattened into one action.", "branches"),
            "actions": Setting("Godot: the entries of get_action_space(), in the game's order.", "actions"),
        },
    ),
    "c": Target(
        "writers.c", "Write dependency-free C99, with a C++ header.", "policy_c", folder_mark="*.[ch]",
        settings={"name": Setting("Starts every file name and C identifier.", "name", "policy")},
    ),
}  # fmt: skip


def export(bundle: "Bundle", path: Path, format: str | None, force: bool, **settings: Any) -> str:
    """Write `bundle` in this format, or the one that the path's suffix stands for, and say what was made."""
    by_suffix = {suffix: name for name, target in TARGETS.items() for suffix in target.suffixes}
    name = format or by_suffix.get(path.suffix.lower())
    if name not in TARGETS:
        problem = (
            f"There is no format {format!r}." if format else f"The name {path} does not tell the format."
        )
        raise OptionError(problem, f"Pass format= as one of: {', '.join(TARGETS)}.")
    defaults = {key: setting.default for key, setting in TARGETS[name].settings.items()}
    if extra := [setting for setting in settings if setting not in defaults]:
        raise OptionError(f"{extra[0]} does not apply to the {name} format.", "Leave it out.")
    remark = writer(name).write(bundle, path, force, **defaults | settings)
    if (suggested := by_suffix.get(path.suffix.lower(), name)) != name:
        return f"{remark}\nIt is in the {name} format, although its name suggests {suggested}."
    return remark


def writer(name: str) -> Writer:
    """The target's module, imported only when it is used, since torch is slow to load."""
    with needing_packages(ExportError, f"The {name} target"):
        return import_module(f"rebuild.{TARGETS[name].module}")
