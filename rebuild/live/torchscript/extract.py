"""Traces the module in a TorchScript or .pt2 file, with its hidden memory as the state."""

import contextlib
import io
from dataclasses import replace
from typing import Any

import torch

from rebuild.bundle import Bundle, Provenance
from rebuild.checking import comparison
from rebuild.containers.source import Source
from rebuild.live import functions
from rebuild.live.loading import Loaded
from rebuild.live.torchscript.calling import Caller, ModuleActor
from rebuild.live.torchscript.load import fresh
from rebuild.live.torchscript.memory import Memory
from rebuild.options import Options
from rebuild.output import ZIP_STAMP
from rebuild.readers.common import imported
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.own_files import Remarks, decode_description
from rebuild.readers.torchscript import interface, state

_ROWS = 16


def extract_loaded(loaded: Loaded, options: Options) -> Bundle:
    library = "TorchScript" if loaded.source.kind == "torchscript" else "torch.export"
    subject = f"a {library} file"
    options.allow_only(
        subject, "obs_shape", "action_output", "agents", "channels_last", "outputs", "no_normalize"
    )
    options.chosen_outputs({}, "The module")
    # Some modules print at each call.
    with contextlib.redirect_stdout(io.StringIO()):
        bundle = _traced(loaded, _example(loaded.live, options), options)
    provenance = Provenance(library, "traced code", bundle.provenance.versions)
    bundle = replace(bundle, provenance=provenance, not_seen=imported.NOT_SEEN)
    return _own_remarks(loaded.source).onto(bundle, options)


def _own_remarks(source: Source) -> Remarks:
    """The remarks that rebuild left in its own export. Empty for the file of another tool."""
    for name in (f"{folder}/{ZIP_STAMP}" for folder in ("extra", "extra_files")):
        if source.archive is not None and name in source.archive:
            return decode_description(source.archive.read(name), Remarks, source.path)
    return Remarks()


def _traced(loaded: Loaded, example: torch.Tensor, options: Options) -> Bundle:
    module, call = loaded.live, Caller(loaded.source, [example], options)
    memory = Memory(module, fresh(loaded.source), lambda spare: call(spare, example.clone()))

    def act(obs: torch.Tensor, pieces: Any = None) -> Any:
        return call(module, obs) if pieces is None else memory.around(lambda: call(module, obs), pieces)

    traced_with = Options(channels_last=options.channels_last, no_normalize=options.no_normalize)
    bundle = functions.extract(act, example, memory.zeros() or None, traced_with, interface.KEEP_THE_STATE)
    if memory.paths:
        # The trace gave each attribute a tensor of its own, which the module as it was saved may not have.
        comparison.check_episode(bundle.graph, ModuleActor(call, bundle.graph.observations), _ROWS)
    notes = Notes(specific=list(call.notes))
    if not memory.starts_as_zeros:
        state.remark_on_start(notes, memory.changed_by_reset(fresh(loaded.source)))
    return replace(bundle, notes=(*notes.specific, *bundle.notes), doubts=(*notes.doubts, *bundle.doubts))


def _example(module: Any, options: Options) -> torch.Tensor:
    """Zeros for a batch of one. A .pt2 file records its input."""
    dtype, recorded = torch.float32, None
    if isinstance(module, torch.jit.ScriptModule):
        args = module._c._get_method("forward").schema.arguments[1:] if hasattr(module, "forward") else []
        if not args or not all(arg.has_default_value() for arg in args[1:]):
            interface.refuse_arguments([f"{arg.name}: {arg.type}" for arg in args])
    else:
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        if len(inputs) != 1 or not torch.is_tensor(given := inputs[0].meta.get("val")):
            interface.refuse_arguments([node.name for node in inputs])
        dtype, recorded = given.dtype, tuple(map(int, given.shape[1:] if given.ndim > 1 else given.shape))
    shape = recorded if options.obs_shape is None and recorded else interface.observation_shape(options)
    if options.agents and not (len(shape) > 1 and shape[0] == options.agents):
        shape = (options.agents, *shape)
    return torch.zeros((1, *shape), dtype=dtype)
