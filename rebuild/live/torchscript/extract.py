"""Traces the module in a TorchScript or .pt2 file, with its hidden memory as the state."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rebuild.bundle import Bundle, Provenance
from rebuild.checking import comparison
from rebuild.graph.ports import ACTION, Array
from rebuild.live import functions
from rebuild.live.loading import Loaded
from rebuild.live.torchscript.calling import Caller
from rebuild.live.torchscript.load import fresh
from rebuild.live.torchscript.memory import Memory
from rebuild.options import Options
from rebuild.readers.torchscript import interface, state

_ROWS = 16


def extract_loaded(loaded: Loaded, options: Options) -> Bundle:
    library = "TorchScript" if loaded.source.kind == "torchscript" else "torch.export"
    subject = f"a {library} file"
    options.allow_only(subject, "obs_shape", "action_output", "agents", "channels_last", "outputs")
    options.chosen_outputs({}, "The module")
    # Some modules print at each call.
    with contextlib.redirect_stdout(io.StringIO()):
        bundle = _traced(loaded, _example(loaded.live, options), options)
    return replace(bundle, provenance=Provenance(library, "traced code", bundle.provenance.versions))


def _traced(loaded: Loaded, example: torch.Tensor, options: Options) -> Bundle:
    module, call = loaded.live, Caller(loaded.source, example, options)
    memory = Memory(module, fresh(loaded.source), lambda spare: call(spare, example.clone()))

    def act(obs: torch.Tensor, pieces: Any = None) -> Any:
        return call(module, obs) if pieces is None else memory.around(lambda: call(module, obs), pieces)

    bundle = functions.extract(
        act, example, memory.zeros() or None, Options(channels_last=options.channels_last)
    )
    if memory.paths:
        # The trace gave each attribute a tensor of its own, which the module as it was saved may not have.
        players = [call.player(bundle.graph.inputs[0]) for _ in range(_ROWS)]

        def play(feeds: Sequence[Array]) -> dict[str, Array]:
            return {ACTION: np.stack([player(row) for player, row in zip(players, feeds[0], strict=False)])}

        comparison.check_episode(bundle.graph, play, _ROWS)
    notes = [*call.notes, *[state.SAVED_START] * (not memory.starts_as_zeros), *bundle.notes]
    return replace(bundle, notes=tuple(notes))


def _example(module: Any, options: Options) -> torch.Tensor:
    """Zeros for a batch of one. A .pt2 file records its input."""
    dtype, recorded = torch.float32, None
    if isinstance(module, torch.jit.ScriptModule):
        arguments = (
            module._c._get_method("forward").schema.arguments[1:] if hasattr(module, "forward") else []
        )
        if not arguments or not all(it.has_default_value() for it in arguments[1:]):
            interface.refuse_arguments([f"{it.name}: {it.type}" for it in arguments])
    else:
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        if len(inputs) != 1 or not torch.is_tensor(given := inputs[0].meta.get("val")):
            interface.refuse_arguments([node.name for node in inputs])
        dtype, recorded = given.dtype, tuple(map(int, given.shape[given.ndim > 1 :]))
    shape = recorded if options.obs_shape is None and recorded else interface.observation_shape(options)
    if options.agents and not (len(shape) > 1 and shape[0] == options.agents):
        shape = (options.agents, *shape)
    return torch.zeros((1, *shape), dtype=dtype)
