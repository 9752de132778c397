"""TorchScript files of other tools. Their code is parsed, and followed over graph values."""

from rebuild.bundle import Bundle
from rebuild.containers.source import Source
from rebuild.errors import TRUST_CODE, UnsupportedError
from rebuild.options import Options
from rebuild.output import is_stamped


def recognise(source: Source) -> Source | None:
    """Our own exports are left to be explained as such: their bundle holds more than they could give back."""
    if source.kind not in ("torchscript", "pt2") or source.archive is None or is_stamped(source.archive):
        return None
    if source.kind == "pt2":
        problem = f"{source.path} is a torch.export program, and loading one can run code from the file."
        raise UnsupportedError(problem, TRUST_CODE)
    return source


def read(source: Source, options: Options) -> Bundle:
    from rebuild.readers.torchscript.policy import read_policy

    return read_policy(source, options)
