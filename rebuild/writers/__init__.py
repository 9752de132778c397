"""Writers turn a bundle into a target's files. None knows of any library or algorithm."""

from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from rebuild.bundle import Bundle
from rebuild.errors import ExportError, OptionError


class Target(NamedTuple):
    module: str
    """Has `write(bundle, path, force, **settings)`. Imported only when used, since torch is slow to load."""
    suffixes: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()


TARGETS = {
    "torchscript": Target("pytorch.torchscript", (".pt", ".pth", ".ts", ".jit")),
    "pytorch": Target("pytorch.folder"),
    "pt2": Target("pytorch.pt2", (".pt2",)),
    "onnx": Target("onnx", (".onnx",), ("opset",)),
    "c": Target("c", settings=("name",)),
}


def export(bundle: Bundle, path: Path, format: str | None, force: bool, **settings: Any) -> str | None:
    """Write `bundle` in this format, or in the one that the path's suffix stands for.

    A writer may return a few words on what it made.
    """
    by_suffix = {suffix: name for name, target in TARGETS.items() for suffix in target.suffixes}
    name = format or by_suffix.get(path.suffix.lower())
    if name not in TARGETS:
        problem = (
            f"There is no format {format!r}." if format else f"The name {path} does not tell the format."
        )
        raise OptionError(problem, f"Pass format= as one of: {', '.join(TARGETS)}.")
    if extra := [setting for setting in settings if setting not in TARGETS[name].settings]:
        raise OptionError(f"{extra[0]} does not apply to the {name} format.", "Leave it out.")
    try:
        writer = import_module(f"{__name__}.{TARGETS[name].module}")
    except ImportError as error:
        packages = "onnx onnxruntime" if name == "onnx" else "torch"
        problem = f"The {name} target needs the package {error.name}, which could not be imported."
        raise ExportError(problem, f"Run `pip install {packages}`.") from None
    remark: str | None = writer.write(bundle, path, force, **settings)
    if (suggested := by_suffix.get(path.suffix.lower(), name)) != name:
        return f"{remark or ''}\nIt is in the {name} format, although its name suggests {suggested}.".lstrip()
    return remark
