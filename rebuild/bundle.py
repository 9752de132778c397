"""The bundle: a graph with its provenance and notes, and its two files on disk."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Final, Literal

import msgspec
import numpy as np
import safetensors.numpy
from msgspec import Meta, Struct

from rebuild import _version, limits
from rebuild.containers.archive import read_file
from rebuild.controller.description import Controller
from rebuild.controller.run_facts import RunFacts
from rebuild.doubts import Doubt, refuse_unless_accepted
from rebuild.errors import BundleError, CheckpointError, GraphError
from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.graph.ports import Array, Input, Output
from rebuild.libraries import FORMATS
from rebuild.output import STAMP, is_ours, staged_folder

FORMAT: Final = "rebuild-bundle"
VERSION: Final = 1
DESCRIPTOR_FILE = "architecture.json"
WEIGHTS_FILE = "weights.safetensors"

_EXTRACT_AGAIN = "Run `rebuild extract` on the checkpoint again."
_Sha256 = Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
_MARK = "unprefixed"
"""0.1.0 put this field on a key that kept its name in ONNX, as every key now does unless it collides."""
_OPTIONAL_FIELDS = ("not_seen", "accepted", "acts_as", "controller")
_HASHED_FIELDS = ("provenance", "inputs", "outputs", "nodes", "controller")
"""The fields that can change an export's action. The others are words, or free for the user to edit."""


class Provenance(Struct, frozen=True, forbid_unknown_fields=True):
    """Where a policy came from. `versions` holds those that the checkpoint records, by package."""

    library: str
    algorithm: str
    versions: dict[str, str] = {}


class _Header(Struct):
    format: str
    version: int


class Descriptor(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A policy as a list of nodes over one sample. Its tensors are in weights.safetensors."""

    format: Literal["rebuild-bundle"]
    version: Literal[1]
    comment: str = ""
    # It goes into the comments of generated code, so it holds nothing but a version.
    rebuild_version: Annotated[str, Meta(pattern=r"^[0-9][0-9a-z.+]{0,39}$(?!\n)")] | None = None
    provenance: Provenance
    built_in: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    not_seen: str = ""
    accepted: tuple[str, ...] = ()
    acts_as: Literal["training", "inference"] | None = None
    controller: Controller | None = None
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    nodes: tuple[ops.AnyOp, ...]
    graph_sha256: _Sha256 | None = None
    weights_sha256: _Sha256
    metadata: dict[str, Any] = {}


@dataclass(frozen=True, eq=False)
class Bundle:
    """All that a reader gives and a writer needs."""

    graph: Graph
    provenance: Provenance
    built_in: tuple[str, ...] = ()
    """The steps around the network that the graph performs, in words."""
    notes: tuple[str, ...] = ()
    """Sentences about this particular policy."""
    not_seen: str = ""
    """What could change the action, and no source of this kind can show."""
    doubts: tuple[Doubt, ...] = ()
    """The reader's doubts. They are settled before the bundle reaches a user, and never saved."""
    accepted: tuple[str, ...] = ()
    """The names of the doubts that the user overruled."""
    acts_as: str | None = None
    """The user's choice, where the library acts otherwise in training than in inference."""
    controller: Controller | None = None
    """What the run's files record of the robot around the policy, whether or not the graph does it."""
    lacks_head: bool = False
    """Whether the action is a network's result as it is, with nothing to show that it is final. Not saved."""
    run: RunFacts = field(default_factory=RunFacts)
    """What the source showed of a robot's training run. Not saved."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    rebuild_version: str | None = _version.VERSION
    """The version that read the checkpoint. Versions before 0.2.0 did not record it."""
    marked_keys: tuple[str, ...] = ()
    """The inputs that 0.1.0 stored with a field that now means nothing, but is part of their fingerprint."""

    @property
    def built_controller(self) -> Controller | None:
        """The controller, if the graph takes the robot's sensors and gives its joint targets."""
        return self.controller if self.controller and self.controller.is_built_in else None

    @property
    def is_imported(self) -> bool:
        """Whether it was read from a file format, such as ONNX, and not from a library's checkpoint."""
        return any(self.provenance.library in row.names for row in FORMATS)

    @property
    def title(self) -> str:
        """The first sentence of an export's comments."""
        origin, kind = self.provenance, "sampled" if self.graph.noise else "deterministic"
        if self.built_controller:
            return f"{origin.library} {origin.algorithm}, from the robot's sensors to its joint targets."
        end = "that file's output" if self.is_imported else f"the final {kind} action"
        return f"{origin.library} {origin.algorithm}, from the raw observation to {end}."

    @property
    def remarks(self) -> list[str]:
        """What an export's comments say about the policy, a sentence or two in each."""
        return [
            *([f"Built in: {'; '.join(self.built_in)}."] if self.built_in else []),
            *([f"Not seen: {self.not_seen}."] if self.not_seen else []),
            *(f"Note: {note}" for note in self.notes),
        ]

    def settled(self, accept: Collection[str]) -> "Bundle":
        """The bundle with each doubt turned into a note. It is refused unless the user accepts them all."""
        refuse_unless_accepted(self.doubts, accept)
        notes = dict.fromkeys([*(doubt.seen for doubt in self.doubts), *self.notes])
        accepted = sorted({*self.accepted, *(doubt.name for doubt in self.doubts)})
        return replace(self, doubts=(), notes=tuple(notes), accepted=tuple(accepted))

    def interface(self) -> dict[str, Any]:
        """How to call the policy, as JSON data that exports carry inside them."""
        graph = self.graph
        ports = msgspec.to_builtins({"inputs": graph.inputs, "outputs": graph.outputs})
        for port in (*ports["inputs"], *ports["outputs"]):
            del port["value"]
        names = ("provenance", "built_in", "notes", "not_seen", "accepted", "acts_as", "controller")
        described = {name: getattr(self, name) for name in names}
        data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(ports | described))
        versions = {"bundle": self.rebuild_version, "export": _version.VERSION}
        return data | {"rebuild_version": versions, "fingerprint": self.fingerprint()}

    def stored_inputs(self) -> tuple[dict[str, Any], ...]:
        ports = msgspec.to_builtins(self.graph.inputs)
        return tuple(port | {_MARK: True} if port["name"] in self.marked_keys else port for port in ports)

    def fingerprint(self) -> str:
        """A hash of the computation and its weights, which tells whether an export came from this bundle."""
        graph = self.graph
        types = {name: (tensor.dtype.name, tensor.shape) for name, tensor in graph.tensors.items()}
        layout = msgspec.to_builtins((self.stored_inputs(), graph.outputs, graph.nodes, types))
        if robot := self.built_controller:  # An export holds these as constants.
            targets = [(target.motor, target.type) for target in robot.targets or ()]
            layout += (
                robot.period,
                robot.motors,
                robot.default_pose,
                robot.stiffness,
                robot.damping,
                targets,
            )
        # Exports outlive releases, so the text must not follow the order of fields or msgspec's version.
        digest = hashlib.sha256(json.dumps(layout, sort_keys=True).encode())
        for name in sorted(graph.tensors):
            digest.update(np.ascontiguousarray(graph.tensors[name]).data)
        return digest.hexdigest()


def is_bundle(path: Path) -> bool:
    """Whether `path` is a bundle's folder, perhaps a damaged one, or its descriptor."""
    if path.name == DESCRIPTOR_FILE:
        return os.path.isfile(path)  # noqa: PTH113
    # A checkpoint's folder may hold a descriptor that its user wrote.
    files = [path / name for name in (DESCRIPTOR_FILE, WEIGHTS_FILE)]
    present = list(filter(os.path.isfile, files))
    return present == files or any(map(is_ours, present))


def save(bundle: Bundle, folder: Path, force: bool = False) -> None:
    graph = bundle.graph
    weights = encode_tensors(graph.tensors)
    descriptor = {
        "format": FORMAT,
        "version": VERSION,
        "comment": STAMP,
        **({"rebuild_version": bundle.rebuild_version} if bundle.rebuild_version else {}),
        "provenance": bundle.provenance,
        "built_in": bundle.built_in,
        "notes": bundle.notes,
        **{name: value for name in _OPTIONAL_FIELDS if (value := getattr(bundle, name))},
        "inputs": bundle.stored_inputs(),
        "outputs": graph.outputs,
        "nodes": graph.nodes,
    }
    document = msgspec.to_builtins(descriptor)
    # A bundle of 0.1.0 is saved as it was, so that 0.1.0 still opens it.
    if bundle.rebuild_version:
        document["graph_sha256"] = _graph_sha256(document)
    document["weights_sha256"] = hashlib.sha256(weights).hexdigest()
    document["metadata"] = msgspec.to_builtins(bundle.metadata)
    text = _one_item_a_line(document).encode()
    if len(text) > limits.DESCRIPTOR_BYTES or len(weights) > limits.MEMBER_BYTES:
        problem = "The bundle's files would be past the limit on their size, and could not be opened."
        raise BundleError(problem)
    with staged_folder(folder, (DESCRIPTOR_FILE, WEIGHTS_FILE), force) as scratch:
        (scratch / DESCRIPTOR_FILE).write_bytes(text)
        (scratch / WEIGHTS_FILE).write_bytes(weights)


def load(folder: Path) -> Bundle:
    if not is_bundle(folder):
        lacks = f"is not a bundle, which is a folder with {DESCRIPTOR_FILE} and {WEIGHTS_FILE}"
        problem = lacks if os.path.lexists(folder) else "does not exist"
        raise BundleError(f"{folder} {problem}.", "Make a bundle with `rebuild extract CHECKPOINT`.")
    folder = folder if folder.is_dir() else folder.parent
    descriptor, graph_sha256, marked_keys = _read_descriptor(folder / DESCRIPTOR_FILE)
    weights = _read(folder / WEIGHTS_FILE, limits.MEMBER_BYTES)
    if hashlib.sha256(weights).hexdigest() != descriptor.weights_sha256:
        problem = "is damaged, or belongs to another bundle: its SHA-256 is not the recorded one"
        raise BundleError(f"{folder / WEIGHTS_FILE} {problem}.", _EXTRACT_AGAIN)
    try:
        tensors = safetensors.numpy.load(weights)
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise BundleError(f"{folder / WEIGHTS_FILE} is damaged ({error}).", _EXTRACT_AGAIN) from None
    try:
        graph = Graph(descriptor.inputs, descriptor.outputs, descriptor.nodes, dict(sorted(tensors.items())))
    except GraphError as error:
        problem = f"{folder / DESCRIPTOR_FILE} is invalid: {error.problem}."
        raise BundleError(problem, _EXTRACT_AGAIN) from None
    if descriptor.graph_sha256 not in (None, graph_sha256):
        raise BundleError(
            f"{folder / DESCRIPTOR_FILE} is damaged or was edited: its graph has another SHA-256.",
            f"{_EXTRACT_AGAIN} If the change is meant, read the file as a descriptor: "
            f"`rebuild extract {WEIGHTS_FILE} --architecture {DESCRIPTOR_FILE} -o NEW`.",
        )
    if descriptor.controller and not descriptor.controller.fits(graph.action.shape):
        problem = f"{folder / DESCRIPTOR_FILE} is invalid: its controller's targets are not its action."
        raise BundleError(problem, _EXTRACT_AGAIN)
    if name := graph.unsound_tensor():
        raise BundleError(f"In {folder / WEIGHTS_FILE}, {name} holds NaN or infinity.", _EXTRACT_AGAIN)
    return Bundle(
        graph, descriptor.provenance, descriptor.built_in, descriptor.notes, descriptor.not_seen,
        accepted=descriptor.accepted, acts_as=descriptor.acts_as, controller=descriptor.controller,
        metadata=descriptor.metadata, rebuild_version=descriptor.rebuild_version, marked_keys=marked_keys,
    )  # fmt: skip


def encode_tensors(tensors: Mapping[str, Array], comment: str = STAMP) -> bytes:
    """A safetensors file that is the same, byte for byte, for the same tensors."""
    # safetensors scrambles an array that is not C-contiguous, and orders several metadata keys at random.
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    return safetensors.numpy.save(contiguous, metadata={"comment": comment})


def remove_marks(document: Any) -> tuple[str, ...]:
    """Take the field of 0.1.0 out of a descriptor's JSON data, and name the inputs that had it."""
    inputs = document.get("inputs") if isinstance(document, dict) else None
    ports = [port for port in inputs if isinstance(port, dict)] if isinstance(inputs, list) else []
    return tuple(port.get("name", "") for port in ports if port.pop(_MARK, False))


def _graph_sha256(document: Mapping[str, Any]) -> str:
    # The data is hashed, and not its text: line ends, indentation and writing 1.0 as 1 are no damage.
    hashed = [document[field] for field in _HASHED_FIELDS if field in document]
    data = json.loads(json.dumps(hashed), parse_int=float)
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def _read(path: Path, most: int) -> bytes:
    try:
        return read_file(path, most)
    except CheckpointError as error:
        raise BundleError(error.problem, _EXTRACT_AGAIN) from None
    except OSError as error:
        raise BundleError(f"Could not read {path}: {error.strerror}.") from None


def _read_descriptor(path: Path) -> tuple[Descriptor, str, tuple[str, ...]]:
    """The descriptor, the hash of the graph as the file has it, and the keys that 0.1.0 marked."""
    try:
        text = _read(path, limits.DESCRIPTOR_BYTES).decode("utf-8-sig")
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise BundleError(f"{path} has the format {header.format!r}, not {FORMAT!r}.", _EXTRACT_AGAIN)
        if header.version > VERSION:
            problem = f"{path} is in bundle format version {header.version}, which is newer than {VERSION}."
            raise BundleError(problem, "Upgrade rebuild, or extract the checkpoint again with this version.")
        document = msgspec.json.decode(text)
        marked_keys = remove_marks(document)
        return msgspec.convert(document, Descriptor), _graph_sha256(document), marked_keys
    except msgspec.ValidationError as error:
        advice = "If a newer rebuild wrote it, upgrade. Otherwise run `rebuild extract` again."
        raise BundleError(f"{path} is invalid: {error}.", advice) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BundleError(f"{path} is damaged: {error}.", _EXTRACT_AGAIN) from None


def _one_item_a_line(document: dict[str, Any]) -> str:
    def written(value: Any) -> str:
        if isinstance(value, tuple) and value:
            return "[\n" + ",\n".join(f"    {json.dumps(item, allow_nan=False)}" for item in value) + "\n  ]"
        return json.dumps(value, allow_nan=False)

    return "{\n" + ",\n".join(f'  "{key}": {written(value)}' for key, value in document.items()) + "\n}\n"
