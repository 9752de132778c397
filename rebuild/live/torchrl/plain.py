"""A plain torch module, which has no keys: called on the observation, with one result as its action."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from tensordict.nn import TensorDictModule

from rebuild.bundle import Bundle
from rebuild.errors import OptionError, UnsupportedError, listed
from rebuild.live.functions import recurrent_weights
from rebuild.options import Options
from rebuild.passes.head import NO_HEAD
from rebuild.readers.common.memory import doubt_memory
from rebuild.readers.common.notes import Notes
from rebuild.readers.torchscript.interface import chosen_action

ANY_METHOD = (
    "Pass --source FILE in place of --trust-code, with the Python file that defines the class: it follows "
    "any acting method. Or, in Python, call rebuild.extract(function, example=obs), with state= for a memory."
)


class PlainModule(torch.nn.Module):
    def __init__(self, net: Any, options: Options) -> None:
        super().__init__()
        _check_forward(net)
        self.net, self._options = net, options
        self._notes: list[str] = []

    def forward(self, obs: torch.Tensor) -> Any:
        action, self._notes = chosen_action(self.net(obs), self._options, torch.is_tensor, ANY_METHOD)
        return action

    def with_keys(self) -> Any:
        """The module with the keys that TorchRL's collectors would give it."""
        return TensorDictModule(self, ["observation"], ["action"])

    def remarked(self, bundle: Bundle) -> Bundle:
        """The bundle, with the notes on its result, and a doubt if it has dropped a memory."""
        notes = Notes(specific=[*self._notes, *([] if bundle.graph.action.is_discrete else [NO_HEAD])])
        doubt_memory(bundle.graph, notes, ANY_METHOD, recurrent_weights([self.net]))
        said = tuple(dict.fromkeys((*notes.specific, *bundle.notes)))
        return replace(bundle, notes=said, doubts=(*bundle.doubts, *notes.doubts))


def refuse_action_output(options: Options) -> None:
    if options.action_output is not None:
        problem = "--action-output does not apply to a policy that writes its action into a tensordict."
        raise OptionError(problem, "Leave it out.")


def _check_forward(net: Any) -> None:
    name = type(net).__name__
    if getattr(net.forward, "__func__", None) is torch.nn.Module.forward:
        raise UnsupportedError(f"The module {name} has no forward, which is what is traced.", ANY_METHOD)
    try:
        signature = inspect.signature(net.forward)
    except ValueError:  # That of a scripted module has none.
        return
    try:
        signature.bind(None)
    except TypeError:
        problem = f"{name}.forward takes ({listed(signature.parameters)}), and not just the observation."
        raise UnsupportedError(problem, ANY_METHOD) from None
