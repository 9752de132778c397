"""For mypy, and never run: each module that a table loads by name, held to its Protocol.

`test_tables.py` checks that no module is missing here.
"""

from typing import TypeVar

import rebuild.live.baselines.extract
import rebuild.live.baselines.load
import rebuild.live.baselines.oracle
import rebuild.live.benchmarl.extract
import rebuild.live.benchmarl.load
import rebuild.live.benchmarl.oracle
import rebuild.live.brax.extract
import rebuild.live.brax.load
import rebuild.live.brax.oracle
import rebuild.live.torchrl.extract
import rebuild.live.torchrl.load
import rebuild.live.torchrl.oracle
import rebuild.live.torchscript.extract
import rebuild.live.torchscript.load
import rebuild.readers.baselines
import rebuild.readers.benchmarl
import rebuild.readers.brax
import rebuild.readers.keras
import rebuild.readers.onnx
import rebuild.readers.rllib
import rebuild.readers.robots
import rebuild.readers.torchrl
import rebuild.readers.torchscript
import rebuild.targets.torchscript
import rebuild.verify.foreign_exports.onnx
import rebuild.verify.foreign_exports.torchscript
import rebuild.writers.c
import rebuild.writers.onnx
import rebuild.writers.pytorch.folder
import rebuild.writers.pytorch.pt2
from rebuild.live.routes import FileExtractor, Loader, ObjectExtractor
from rebuild.readers import Reader
from rebuild.targets import Writer
from rebuild.verify.foreign_exports import Runtime
from rebuild.verify.library import OracleModule

Found = TypeVar("Found")


def reader(module: Reader[Found]) -> None:
    """A call makes mypy check that `read` takes what `recognise` gives, as `Reader[Any]` would not."""


reader(rebuild.readers.baselines)
reader(rebuild.readers.benchmarl)
reader(rebuild.readers.brax)
reader(rebuild.readers.keras)
reader(rebuild.readers.onnx)
reader(rebuild.readers.rllib)
reader(rebuild.readers.robots)
reader(rebuild.readers.torchrl)
reader(rebuild.readers.torchscript)

loaders: list[Loader] = [
    rebuild.live.baselines.load,
    rebuild.live.benchmarl.load,
    rebuild.live.brax.load,
    rebuild.live.torchrl.load,
    rebuild.live.torchscript.load,
]
file_extractors: list[FileExtractor] = [rebuild.live.brax.extract]
object_extractors: list[ObjectExtractor] = [
    rebuild.live.baselines.extract,
    rebuild.live.benchmarl.extract,
    rebuild.live.torchrl.extract,
    rebuild.live.torchscript.extract,
]
oracles: list[OracleModule] = [
    rebuild.live.baselines.oracle,
    rebuild.live.benchmarl.oracle,
    rebuild.live.brax.oracle,
    rebuild.live.torchrl.oracle,
]
writers: list[Writer] = [
    rebuild.targets.torchscript,
    rebuild.writers.c,
    rebuild.writers.onnx,
    rebuild.writers.pytorch.folder,
    rebuild.writers.pytorch.pt2,
]
runtimes: list[Runtime] = [rebuild.verify.foreign_exports.onnx, rebuild.verify.foreign_exports.torchscript]
