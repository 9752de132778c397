"""The files and parts of files that are made from the code. `make generated` writes them."""

import inspect
import json
import re
import textwrap
from pathlib import Path

import msgspec

from rebuild import bundle, doubts, limits
from rebuild.graph import ops
from rebuild.readers.described import form
from rebuild.readers.keras import activations as keras_activations
from rebuild.readers.keras import model  # noqa: F401  It fills the tables of rules.
from rebuild.readers.keras import rules as keras_rules
from rebuild.readers.onnx import interpreter as onnx_reader
from rebuild.symbolic_torch import aten, functions, modules
from rebuild.symbolic_torch.functions.functional import FUNCTIONAL
from rebuild.tracing.jax.rules import PRIMITIVES
from rebuild.tracing.torch import probed_rules

ROOT = Path(__file__).parents[1]


def json_schema(descriptor):
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(descriptor)}
    return json.dumps(schema, indent=1) + "\n"


def op_table():
    def attribute(field):
        return f"`{field.name}`" + ("" if field.required else f" = {json.dumps(field.default)}")

    rules = ops.__doc__[ops.__doc__.index("- ") :]
    rows = ["| Op | Attributes | Inputs and result |", "|---|---|---|"]
    for kind, op in ops.OPS.items():
        fields = [field for field in msgspec.structs.fields(op) if field.name not in ("name", "inputs")]
        rows.append(
            f"| `{kind}` | {', '.join(map(attribute, fields))} | {' '.join(inspect.getdoc(op).split())} |"
        )
    return rules + "\n" + "\n".join(rows)


def limit_table():
    rows = {
        "A file or zip member that is read whole": f"{limits.MEMBER_BYTES >> 30} GiB",
        f"Compression of a member over {limits.ZIP_RATIO_FROM_BYTES >> 20} MiB": f"{limits.ZIP_RATIO}-fold",
        "Members of a zip": f"{limits.ZIP_MEMBERS:,}, listed in {limits.ZIP_DIRECTORY_BYTES >> 20} MiB",
        "Groups and tensors of an HDF5 file": f"{limits.ZIP_MEMBERS:,}",
        "Zips around the checkpoint's own": limits.ZIP_NESTING,
        "Pickle opcodes, and JSON and msgpack values, in a checkpoint": f"{limits.PICKLE_OPCODES:,}",
        "A YAML file, with its aliases written out": (
            f"{limits.YAML_BYTES >> 20} MiB and {limits.YAML_VALUES:,} values"
        ),
        "Characters of a pickle, msgpack, JSON or YAML file, with repeats and full names written out": (
            f"{limits.FREE_TEXT:,}, and {limits.TEXT_PER_BYTE} more for each byte"
        ),
        "The code of a TorchScript file, and one call of it": (
            f"{limits.SCRIPT_BYTES >> 20} MiB, {limits.SCRIPT_STEPS:,} steps and {2 * limits.NESTING} levels"
        ),
        "The code in one source file, and a notebook with its outputs": (
            f"{limits.SOURCE_BYTES >> 20} MiB and {limits.NOTEBOOK_BYTES >> 20} MiB"
        ),
        "A controller's joints or motors, and the characters of a name": (
            f"{limits.JOINTS:,} and {limits.JOINT_NAME}"
        ),
        "Repeats, such as `*`, in a pattern of joints. A group cannot be repeated": limits.PATTERN_REPEATS,
        "Frames in the history of a controller's term, and numbers in one frame": (
            f"{limits.FRAMES:,} and {limits.TERM_SIZE:,}"
        ),
        "Source files that are parsed for one policy": limits.SOURCE_FILES,
        "Steps through a source": (
            f"{limits.SOURCE_STEPS:,} in one pass, and {limits.SOURCE_STEPS_IN_ALL:,} in all"
        ),
        "Ways through the branches of one call in a source": f"{limits.SOURCE_WAYS:,}",
        "Calls within each other in a source": limits.NESTING // 2,
        "Items of a list or text, and elements of an array, that a source makes. A larger one is unknown": (
            f"{limits.SOURCE_ITEMS:,} and {limits.SOURCE_ELEMENTS:,}"
        ),
        "Nesting of modules, wrappers and parameter trees": limits.NESTING,
        "A descriptor": f"{limits.DESCRIPTOR_BYTES >> 20} MiB and {limits.NODES:,} nodes",
        "Axes of a tensor": limits.RANK,
        "Elements of a stored tensor": f"{limits.TENSOR_ELEMENTS:,}",
        "Elements of an input or a computed value, for one sample": f"{limits.VALUE_ELEMENTS:,}",
        "Elements of all of those together": f"{limits.GRAPH_ELEMENTS:,}",
        "Elements of all tensors and spaces that a checkpoint leads to": (
            f"{limits.FREE_ELEMENTS:,}, and {limits.ELEMENTS_PER_BYTE} more for each byte read"
        ),
    }
    return "\n".join(
        ["| What | At most |", "|---|---|", *(f"| {what} | {most} |" for what, most in rows.items())]
    )


def doubt_table():
    rows = (f"| `{name}` | {meaning} |" for name, meaning in doubts.DOUBTS.items())
    return "\n".join(["| Name | The doubt |", "|---|---|", *rows])


def operations():
    calls = functions.FUNCTIONS
    in_place = {name for name in calls if name.endswith("_") and name[:-1] in calls}
    sections = [
        ("Layers of `torch.nn`", "A pickled module may hold these classes, in a `Sequential` or in TorchRL's "
         "models. Attention needs `batch_first=True`.", modules.LAYERS),
        ("Functions of torch, and TorchScript", "A TorchScript file may call these, under ATen's names. A "
         "star marks one that is also followed in place, as `add_`, where torch has such a form. A layer of "
         "`torch.nn` is read there if it is made of them, as LSTM, GRU and all the layers above are.",
         [name + ("*" if f"{name}_" in in_place else "") for name in calls.keys() - in_place]),
        ("", "These functions of `torch.nn.functional` are made of them.", FUNCTIONAL),
        ("Live torch code", "A trace takes these ops of ATen, also in place, and every function that torch "
         "decomposes into them. That includes all the layers and functions above.",
         {*aten.RULES, *probed_rules.RULES} - {"same_mask"}),
        ("JAX", "A trace takes these primitives, also under `jit`, `vmap`, `scan`, `checkpoint` and custom "
         "derivatives.", PRIMITIVES),
        ("ONNX", "A file may have these operators. `RandomNormalLike` and `RandomUniformLike` are read only "
         "for their shape: an action that depends on their numbers is refused.", onnx_reader.RULES),
        ("Keras", "A model may have these layers.", keras_rules.LAYERS),
        ("", "It may name these activations.", [*keras_activations.ELEMENTWISE, *keras_activations.OF_ROWS]),
        ("", "Arithmetic on tensors may be saved as these operations. Those in capitals are Keras 3's, or "
         "the ops of TensorFlow up to 2.3. The others are functions of `tf`.", keras_rules.OPERATIONS),
    ]  # fmt: skip
    parts = []
    for title, text, names in sections:
        listed = ", ".join(
            f"`{name}`" for name in sorted(names, key=lambda name: (name.lower().strip("_"), name))
        )
        parts += [f"## {title}"] if title else []
        parts += [textwrap.fill(words, 120, break_on_hyphens=False) for words in (text, listed)]
    return "\n\n".join(parts)


def with_part(name, part):
    marks = r"(?<=`make generated`\. -->\n).*(?=<!-- End of the generated part)"
    text, count = re.subn(marks, lambda match: f"\n{part}\n\n", (ROOT / name).read_text(), flags=re.DOTALL)
    assert count == 1
    return text


def contents():
    return {
        "architectures/bundle.schema.json": json_schema(bundle.Descriptor),
        "architectures/descriptor.schema.json": json_schema(form.DescribedPolicy),
        "docs/reference/bundle.md": with_part("docs/reference/bundle.md", op_table()),
        "docs/reference/doubts.md": with_part("docs/reference/doubts.md", doubt_table()),
        "docs/reference/operations.md": with_part("docs/reference/operations.md", operations()),
        "docs/reference/security.md": with_part("docs/reference/security.md", limit_table()),
    }


if __name__ == "__main__":
    for name, text in contents().items():
        (ROOT / name).write_text(text)
