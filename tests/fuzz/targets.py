"""Fuzz targets. Each takes bytes, and raises only if `rebuild` misbehaves.

Any input must give a result or one of our own errors, with no warning and no file but the output. The seeds
are the recorded cases under tests/, and those under the folder named by REBUILD_FUZZ_CASES.
"""

import contextlib
import functools
import io
import json
import os
import shutil
import tempfile
import warnings
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np

import rebuild
from rebuild import bundle
from rebuild.checking.samples import sample_inputs
from rebuild.cli import main
from rebuild.containers import msgpacks, pickles, torch_files, yamls
from rebuild.containers.arrays import as_array
from rebuild.containers.records import Global, Record, describe
from rebuild.graph import ops, reference
from rebuild.readers.torchscript import builtins
from rebuild.symbolic_torch.functions import FUNCTIONS
from tests.support import onnx_mutations, source_mutations
from tests.support.graphs import bundle_of, op_graph, random_graph
from tests.support.paths import ROOT

ODD = [
    *(None, True, False, 0, 1, -1, 2, 3, 7, 255, 2**16, 2**24, 2**31, 2**62, -(2**63), 10**400),
    *(0.0, -0.5, 1e-45, 1e38, 1e300, float("inf"), float("-inf"), float("nan")),
    *("", "x", "0", "action", "../../x", "\x1b[2J\n", "\ud800", "é" * 5000, b"", b"\0" * 12),
    *(
        [],
        [[]],
        [0],
        [-1, 2],
        [2**30] * 3,
        [1] * 5000,
        ["a", None],
        (),
        (0,),
        (2**24, 2**24),
        {},
        {"": {}},
        {0: 1},
    ),
]


class Choices:
    """Decisions that are read from the fuzzer's bytes."""

    def __init__(self, data):
        self._bytes = io.BytesIO(data)

    def below(self, count):
        return int.from_bytes(self._bytes.read((count.bit_length() + 7) // 8), "little") % count

    def of(self, options):
        return options[self.below(len(options))]

    def damage(self, data):
        data = bytearray(data)
        for _ in range(1 + self.below(4)):
            position = self.below(len(data) + 1)
            data[position : position + self.of([1, 1, 1, 0, 4, 50])] = self._bytes.read(
                self.of([1, 1, 1, 0, 4])
            )
        return bytes(data)

    def disturb(self, root):
        """Puts an odd value somewhere in a tree of dicts, lists and records, or takes a value away."""
        places, pending, seen = [], [root], set()
        while pending:
            holder = pending.pop()
            if id(holder) in seen or (isinstance(holder, Record) and "cloudpickle" in repr(holder)):
                continue
            seen.add(id(holder))
            holder = vars(holder) if isinstance(holder, Record) else holder
            if isinstance(holder, dict | list | tuple):
                keys = list(holder) if isinstance(holder, dict) else range(min(len(holder), 60))
                pending += [holder[key] for key in keys]
                # The machine only ever gives a record containers of the right types.
                fixed = (
                    ("kwargs", "items", "elements") if isinstance(holder, dict) and "callee" in holder else ()
                )
                places += [
                    (holder, key) for key in keys if not isinstance(holder, tuple) and key not in fixed
                ]
        if not places:
            return root
        holder, key = self.of(places)
        is_record, (other, other_key) = isinstance(holder, dict) and "callee" in holder, self.of(places)
        new = self.of([self.of(ODD), self.of(ODD), other[other_key], root, Global("os", "system")])
        if isinstance(old := holder[key], tuple) and old and (self.below(4) or is_record):
            position = self.below(len(old))
            holder[key] = (*old[:position], new, *old[position + 1 :])
        elif self.below(5) == 0 and not is_record:
            del holder[key]
        elif key != "args" or not is_record:
            holder[key] = new
        return root


@functools.cache
def cases():
    folders = [ROOT / "tests", *map(Path, filter(None, [os.environ.get("REBUILD_FUZZ_CASES")]))]
    found = sorted(path.resolve() for folder in folders for path in folder.rglob("case.json"))
    size = lambda folder: sum(path.stat().st_size for path in folder.rglob("*"))  # noqa: E731
    return [(path.parent, json.loads(path.read_text())) for path in found if size(path.parent) < 400_000]


@contextlib.contextmanager
def well_behaved():
    with warnings.catch_warnings(), contextlib.suppress(rebuild.RebuildError):
        warnings.simplefilter("error")
        yield


def extract(folder, case):
    """The command, as a user runs it. What it writes must load and run."""
    printed, before = io.StringIO(), Path.cwd()
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("error")
        os.chdir(folder)
        try:
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                status = main(
                    ["extract", case["checkpoint"], *case["extract_args"], "-o", f"{scratch}/bundle"]
                )
        finally:
            os.chdir(before)
        assert printed.getvalue().replace("\n", "").isprintable()
        assert os.listdir(scratch) == ["bundle"] * (status == 0)
        if status == 0:
            run(bundle.load(Path(scratch, "bundle")).graph)
        else:
            assert (status, printed.getvalue().count("\n") <= 2) == (1, True)


def run(graph):
    if sum(type.size for type in graph.types.values()) < 2_000_000:
        with contextlib.suppress(rebuild.InputError):
            results = reference.run(graph, sample_inputs(graph, 2, np.random.default_rng(0)))
            assert [(x.dtype, x.shape[1:]) for x in results] == [(it.dtype, it.shape) for it in graph.outputs]


def pickle_bytes(data):
    """Any bytes as a pickle."""
    with well_behaved():
        value = pickles.loads(data, "fuzz")
        describe(value)
        torch_files.as_tensor(value)
        as_array(value, "fuzz")


def msgpack_bytes(data):
    """Any bytes as a msgpack file."""
    with well_behaved():
        msgpacks.loads(data, "fuzz")


def yaml_bytes(data):
    """Any bytes as a YAML file."""
    with well_behaved():
        describe(yamls.loads(data, "fuzz"))


def _damaged(data, choices):
    """Damage in a file, or inside the zips that it holds, where their checksums would otherwise stop it."""
    if not zipfile.is_zipfile(io.BytesIO(data)) or choices.below(6) == 0:
        return choices.damage(data)
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result := io.BytesIO(), "w") as new:
        parsed = [name for name in old.namelist() if name.endswith(("data", "policy.pth", ".pkl", ".py"))]
        chosen = choices.of(parsed * 4 + old.namelist())
        for name in old.namelist():
            new.writestr(name, _damaged(old.read(name), choices) if name == chosen else old.read(name))
    return result.getvalue()


def damaged_files(data):
    """A real checkpoint with a few bytes changed: zips, torch files, Orbax, pickles, JSON and YAML."""
    choices = Choices(data)
    folder, case = choices.of(cases())
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, "case"), copy_function=shutil.copyfile)
        files = [path for path in sorted(copy.rglob("*")) if path.is_file()]
        path = choices.of([path for path in files if path.name not in ("case.json", "expected.npz")])
        path.write_bytes(_damaged(path.read_bytes(), choices))
        extract(copy, case)


def odd_values(data):
    """A real checkpoint whose parsed contents hold an odd value: every reader."""
    choices = Choices(data)
    folder, case = choices.of(cases())

    def disturbing(parse):
        def wrapper(*arguments, **keywords):
            value = parse(*arguments, **keywords)
            return choices.disturb(value) if choices.below(4) == 1 else value

        return wrapper

    with (
        mock.patch.object(pickles._Machine, "run", disturbing(pickles._Machine.run)),
        mock.patch.object(msgpacks, "loads", disturbing(msgpacks.loads)),
        mock.patch.object(yamls, "loads", disturbing(yamls.loads)),
        mock.patch("rebuild.containers.jsons.json", mock.Mock(loads=disturbing(json.loads))),
    ):
        extract(folder, case)


@functools.cache
def _bundles():
    with tempfile.TemporaryDirectory() as scratch:
        files = []
        for graph in [*map(op_graph, ops.OPS), *map(random_graph, range(8))]:
            bundle.save(bundle_of(graph), Path(scratch))
            files.append({path.name: path.read_bytes() for path in Path(scratch).iterdir()})
        return files


def descriptors(data):
    """A bundle whose descriptor holds an odd value, loaded as a bundle and as a hand-written descriptor."""
    choices = Choices(data)
    files = choices.of(_bundles())
    text = files[bundle.DESCRIPTOR_FILE]
    with contextlib.suppress(ValueError):  # A cycle cannot be written.
        text = json.dumps(choices.disturb(json.loads(text)), default=str).encode()
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, bundle.WEIGHTS_FILE).write_bytes(files[bundle.WEIGHTS_FILE])
        Path(scratch, bundle.DESCRIPTOR_FILE).write_bytes(
            choices.damage(text) if choices.below(8) == 1 else text
        )
        with well_behaved():
            run(bundle.load(Path(scratch)).graph)
        extract(
            scratch,
            {"checkpoint": bundle.WEIGHTS_FILE, "extract_args": ["--architecture", bundle.DESCRIPTOR_FILE]},
        )


SCRIPT = ROOT / "tests/readers/torchscript/recorded/lstm-state-in-buffers/policy.pt"
SCRIPT_CALLS = [*builtins.CALLS, *(f"torch.{name}" for name in (*builtins.ON_PLAIN, *FUNCTIONS))]
SCRIPT_ATOMS = """x x x x s s.hidden_state s.cell_state s.n.std s.memory.weight_ih_l0 s.memory._flat_weights
torch.view(x,[1,1,1,7]) torch.view(x,[1,1,7]) torch.gt(x,0) torch.argmax(x,1) torch.ones([1,1,1,1])
torch.ones([7,7]) torch.tensor([1,0]) torch.to(x,7) None True False 0 0 1 1 -1 -1 2 3 4 6 7 -9 4096 16777216
9223372036854775807 0.5 -0. 1e300 inf nan "" "same" "floor" "reflect" "\\x1b" [] [0] [1] [1,1] [-1] [1,7]
[0,1] torch.device("cuda")""".split()  # noqa: SIM905
SCRIPT_KEYWORDS = ("dtype", "alpha", "out", "rounding_mode", "correction", "decimals", "memory_format")
SCRIPT_STATEMENTS = (
    *["x = {}"] * 3, *["{1} = {0}"] * 6, "{1}, _ = {0}", "s.hidden_state = {}", "if {}:\n      x = s.n.std",
    "with {}:\n      pass", "x = ({}).forward(x)",
)  # fmt: skip


def script_code(data):
    """A TorchScript file whose `forward` starts with any known calls, on any arguments."""
    choices, names, lines = Choices(data), ["x"], []

    def argument():
        kind = choices.below(8)
        if kind == 7:
            return f"[{choices.of(names + SCRIPT_ATOMS)}, {choices.of(names + SCRIPT_ATOMS)}]"
        return choices.of(names if kind < 2 else SCRIPT_ATOMS)

    for index in range(1 + choices.below(5)):
        arguments = [argument() for _ in range(choices.of([1, 1, 2, 2, 2, 3, 3, 4, 5, 6, 7, 9, 0]))]
        arguments += [f"{choices.of(SCRIPT_KEYWORDS)}={argument()}"] if choices.below(8) == 7 else []
        names.append(f"v{index}")
        call = f"{choices.of(SCRIPT_CALLS)}({', '.join(arguments)})"
        lines.append(choices.of(SCRIPT_STATEMENTS).format(call, names[-1]))
    start = "".join(f"    {line}\n" for line in lines).encode()
    is_whole, is_damaged = choices.below(8) == 7, choices.below(8) == 7
    with tempfile.TemporaryDirectory() as scratch:
        with zipfile.ZipFile(SCRIPT) as old, zipfile.ZipFile(Path(scratch, "policy.pt"), "w") as new:
            for name in (name for name in old.namelist() if not name.endswith("debug_pkl")):
                text = old.read(name)
                if name.endswith("code/__torch__.py"):
                    head, mark, rest = text.partition(b"-> Tensor:\n")
                    ending = f"    return {choices.of(names)}\n  def rest(s):\n".encode()
                    text = head + mark + start + (b"" if is_whole else ending) + rest
                    text = choices.damage(text) if is_damaged else text
                new.writestr(name, text)
        with well_behaved():
            run(rebuild.extract(Path(scratch, "policy.pt"), obs_shape=(7,))._bundle.graph)


def own_code(data):
    """A user's source with any statements in it, or a few bytes changed, as a script or a notebook."""
    choices = Choices(data)
    is_notebook, is_damaged, is_set = (choices.below(8) == 7 for _ in range(3))
    options = ["--head", choices.of(["none", "argmax"])]
    options += ["--set", f"{choices.of(['width', 'SCALE'])}={source_mutations.expression(choices)}"] * is_set
    name, text = "model.ipynb" if is_notebook else "model.py", source_mutations.mutated(choices)
    if is_notebook:
        cells = [{"cell_type": "code", "source": cell} for cell in ("%time\n!ls", text.splitlines(True))]
        text = json.dumps({"cells": cells})
    with tempfile.TemporaryDirectory() as scratch:
        # Modules are looked for in the folders above the source too.
        (folder := Path(scratch, "a", "b", "c")).mkdir(parents=True)
        shutil.copyfile(source_mutations.WEIGHTS, folder / "weights.pth")
        (folder / name).write_bytes(choices.damage(text.encode()) if is_damaged else text.encode())
        extract(folder, {"checkpoint": "weights.pth", "extract_args": ["--source", name, *options]})


def onnx_files(data):
    """An ONNX file with a few bytes changed, or with odd nodes, attributes, tensors or ports."""
    choices = Choices(data)
    content = choices.of(onnx_mutations.seeds())
    content = onnx_mutations.mutated(content, choices) if choices.below(5) else choices.damage(content)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "policy.onnx").write_bytes(content)
        extract(scratch, {"checkpoint": "policy.onnx", "extract_args": []})


def keras_files(data):
    """A Keras file with a few bytes changed, or with an odd value in its config."""
    choices = Choices(data)
    folder, case = choices.of([(folder, case) for folder, case in cases() if "keras" in folder.parts])

    def disturbed(text):
        saved = json.loads(text)
        for _ in range(1 + choices.below(2)):
            choices.disturb(saved)
        return saved

    if choices.below(2):
        with mock.patch("rebuild.containers.jsons.json", mock.Mock(loads=disturbed)):
            return extract(folder, case)
    with tempfile.TemporaryDirectory() as scratch:
        content = _damaged((folder / case["checkpoint"]).read_bytes(), choices)
        Path(scratch, case["checkpoint"]).write_bytes(content)
        return extract(scratch, case)


TARGETS = {
    target.__name__: target
    for target in (
        pickle_bytes,
        msgpack_bytes,
        yaml_bytes,
        damaged_files,
        odd_values,
        descriptors,
        script_code,
        own_code,
        onnx_files,
        keras_files,
    )
}
