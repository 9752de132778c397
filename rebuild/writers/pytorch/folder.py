"""`rebuild pytorch`: a policy.py and its weights."""

import hashlib
import json
import runpy
import textwrap
from pathlib import Path

from rebuild.bundle import Bundle, encode_tensors
from rebuild.checking.actors import Export
from rebuild.checking.exports import check_export
from rebuild.output import STAMP, VERSIONED_STAMP, staged_folder
from rebuild.writers.pytorch.module import actor, runner
from rebuild.writers.pytorch.source import argument, module_source

_CODE_FILE, _WEIGHTS_FILE = "policy.py", "policy.safetensors"

_IMPORTS = """
from pathlib import Path

import safetensors.torch
import torch
{functional}from torch import Tensor, nn

"""

_FOR_CODE = "for the code "
"""The weights' comment names the code that they fit. Weights that a user saves have none, and still load."""

_LOAD = f'''

def load(device: str = "cpu") -> Policy:
    """The trained policy. A bare `Policy()` has no trained weights."""
    policy = Policy()
    # Read whole, since Windows would lock a memory-mapped file for as long as the policy lives.
    weights = Path(__file__).with_name("{_WEIGHTS_FILE}").read_bytes()
    header = weights[:200]
    if b"{_FOR_CODE}" in header and b"{_FOR_CODE}{{code_id}}" not in header:
        raise ValueError("{_WEIGHTS_FILE} is of another network. Copy both files of one export.")
    policy.load_state_dict(safetensors.torch.load(weights), assign=True)
    return policy.to(device).eval().requires_grad_(False)
'''

_DESCRIPTION = """

# The inputs, outputs and notes as JSON, with the fingerprint of the bundle that this file came from.
DESCRIPTION = {literal}
"""


def write(bundle: Bundle, path: Path, force: bool) -> str:
    source = module_source(bundle.graph)
    functional = "import torch.nn.functional as F\n" if "F." in source.code else ""
    code_id = hashlib.sha256(source.code.encode()).hexdigest()[:16]
    code = _heading(bundle) + _IMPORTS.format(functional=functional) + source.code
    code += _LOAD.format(code_id=code_id) + _DESCRIPTION.format(literal=ascii(json.dumps(bundle.interface())))
    with staged_folder(path, (_CODE_FILE, _WEIGHTS_FILE), force) as scratch:
        (scratch / _CODE_FILE).write_bytes(code.encode())
        weights = encode_tensors(source.state_dict, f"{STAMP}, {_FOR_CODE}{code_id}")
        (scratch / _WEIGHTS_FILE).write_bytes(weights)
        written = runpy.run_path(str(scratch / _CODE_FILE))["load"]()
        caveat = check_export(bundle.graph, runner(bundle.graph, written), "PyTorch module")
    return f"It matches the NumPy reference. load() in {_CODE_FILE} gives the module.{caveat}"


def open_export(path: Path, bundle: Bundle) -> Export:
    names = runpy.run_path(str(path / _CODE_FILE))
    return Export(json.loads(names.get("DESCRIPTION", "null")), lambda: actor(bundle.graph, names["load"]()))


def _heading(bundle: Bundle) -> str:
    graph = bundle.graph
    ports = [("Takes", argument(port), port) for port in graph.inputs]
    paragraphs = [
        bundle.title,
        *(
            f"{verb} {name}: {port.dtype}[{', '.join(['batch', *map(str, port.shape)])}]"
            for verb, name, port in [*ports, *(("Gives", port.name, port) for port in graph.outputs)]
        ),
        *bundle.remarks,
    ]
    # A checkpoint's text goes only into comments, as ASCII, below the two lines that may name an encoding.
    escaped = (paragraph.encode("unicode_escape").decode() for paragraph in paragraphs)
    comments = [f"# {line}\n" for text in escaped for line in textwrap.wrap(text, 98, subsequent_indent="  ")]
    docstring = f'"""{VERSIONED_STAMP}, which replaces this file when it runs again. Use `load()`."""\n\n'
    return docstring + "".join(comments)
