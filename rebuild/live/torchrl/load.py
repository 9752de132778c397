"""Loads a module that `torch.save` wrote. A plain one needs no TorchRL to load, but is run as it would."""

from importlib import import_module
from typing import Any

from rebuild.containers.source import Source
from rebuild.errors import Advice, Remedy, UnsupportedError
from rebuild.live.loading import Keywords, Loaded, is_instance, library_loading
from rebuild.readers.torchrl.losses import refuse_state_of_loss

_IF_PLAIN = (
    "For a plain torch module, pass --source FILE in place of --trust-code, with the Python file that "
    "defines its class."
)


def owns(source: Any, keywords: Keywords) -> bool:
    if not is_instance(source, "torch.nn", "Module"):
        return False
    takes_tensordict = hasattr(source, "in_keys") and hasattr(source, "out_keys")
    return takes_tensordict or (keywords.env is not None and keywords.example is None)


def load(source: Source) -> Loaded | None:
    if source.kind != "torch":
        return None
    with library_loading("PyTorch", source.path, _IF_PLAIN):
        module = import_module("torch").load(source.path, "cpu", weights_only=False)
    if is_instance(module, "torch.nn", "Module"):
        return Loaded(source, module)
    refuse_state_of_loss(module, source.path)
    advice = (
        "Pass --source FILE in place of --trust-code, with the Python file that defines the network. Or load "
        "the weights into your policy and call rebuild.extract(policy), or use --architecture FILE."
    )
    raise UnsupportedError(
        f"{source.path} holds no module ({type(module).__name__}), so it has no code to trust.",
        Advice(advice, Remedy.DESCRIPTOR),
    )
