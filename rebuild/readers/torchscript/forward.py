"""The saved module's `forward`: whether there is one, and what it takes."""

import ast
from typing import NoReturn

from rebuild.errors import Advice, Remedy, UnsupportedError, listed
from rebuild.readers.torchscript import interface
from rebuild.readers.torchscript.saved import Script
from rebuild.symbolic_torch.refusals import refuse

_MOST_TENSORS = 6
_DESCRIBE = Advice(
    "List them with `rebuild inspect`, name them in a descriptor of the network, and pass that with "
    "--architecture FILE.",
    Remedy.DESCRIPTOR,
)


def refuse_without_forward(script: Script) -> NoReturn:
    members = script.root_class.members
    if methods := [name for name, node in members.items() if isinstance(node, ast.FunctionDef)]:
        raise UnsupportedError(
            f"The module has no forward, but only {listed(methods)}.",
            "In Python, load it and call rebuild.extract(lambda obs: module.METHOD(obs), example=obs).",
        )
    raise UnsupportedError(
        f"{script.label} holds tensors and no code, as an archive of C++ libtorch's torch::save does.",
        _DESCRIBE,
    )


def check_forward(script: Script) -> tuple[list[str], list[str]]:
    """The names of the tensors that `forward` needs, and the notes on its other arguments."""
    members = script.root_class.members
    if not isinstance(forward := members.get("forward"), ast.FunctionDef):
        refuse_without_forward(script)
    for kind in ("__forward_hooks__", "__forward_pre_hooks__"):
        if getattr(getattr(members.get(kind), "value", None), "elts", None):
            refuse("has hooks around its forward, which Python runs and libtorch's forward does not")
    arguments = forward.args.args[1:]
    needed = arguments[: max(len(arguments) - len(forward.args.defaults), 1)]
    are_tensors = all(getattr(argument.annotation, "id", "") == "Tensor" for argument in needed)
    if not (are_tensors and 0 < len(needed) <= _MOST_TENSORS):
        interface.refuse_arguments([ast.unparse(argument) for argument in arguments])
    return [argument.arg for argument in needed], [
        f"The module's argument {argument.arg} is left at its default, {ast.unparse(default)}."
        for argument, default in zip(arguments[:0:-1], forward.args.defaults[::-1], strict=False)
    ]
