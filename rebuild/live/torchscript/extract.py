"""Traces the module in a TorchScript or .pt2 file, with its hidden memory as the state."""

import contextlib
import io
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rebuild.bundle import Bundle, Provenance
from rebuild.checking import comparison
from rebuild.containers.source import Source
from rebuild.errors import UnsupportedError, blaming
from rebuild.live import functions
from rebuild.live.loading import Keywords, Loaded
from rebuild.live.torchscript.calling import Caller, ModuleActor
from rebuild.live.torchscript.load import fresh
from rebuild.live.torchscript.memory import Memory
from rebuild.options import Options
from rebuild.output import ZIP_STAMP
from rebuild.readers import refusing_surprises
from rebuild.readers.common import imported
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.own_files import Remarks, decode_description
from rebuild.readers.torchscript import interface, state
from rebuild.readers.torchscript.forward import refuse_without_forward
from rebuild.readers.torchscript.observation import only_shapes
from rebuild.readers.torchscript.saved import Script

_ROWS = 16
_GIVE_EXAMPLE = "Pass example=obs, with a batch axis of one."


def extract(live: Any, options: Options, keywords: Keywords) -> Bundle:
    """A loaded module is saved and read as its file, since only the file has its code as text."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "module.pt")
        with blaming(
            UnsupportedError, "The module cannot be saved, to find out what it takes", _GIVE_EXAMPLE
        ):
            live.save(str(path))
        with Source(path) as source:
            return extract_loaded(Loaded(source, fresh(source)), options)


def extract_loaded(loaded: Loaded, options: Options) -> Bundle:
    library = "TorchScript" if loaded.source.kind == "torchscript" else "torch.export"
    subject = f"a {library} file"
    options.allow_only(
        subject, "obs_shape", "action_output", "agents", "channels_last", "outputs", "no_normalize"
    )
    options.chosen_outputs({}, "The module")
    # Some modules print at each call.
    with contextlib.redirect_stdout(io.StringIO()):
        bundle = _traced(loaded, _example(loaded, options), options)
    provenance = Provenance(library, "traced code", bundle.provenance.versions)
    bundle = replace(bundle, provenance=provenance, not_seen=imported.NOT_SEEN)
    if options.obs_shape is None and loaded.source.kind == "torchscript":
        bundle = replace(bundle, notes=(interface.WIDTH_IS_INFERRED, *bundle.notes))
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


def _example(loaded: Loaded, options: Options) -> torch.Tensor:
    """Zeros for a batch of one. A .pt2 file records its input, and TorchScript's code may settle it."""
    module, dtype, shape = loaded.live, torch.float32, tuple(options.obs_shape or ())
    if isinstance(module, torch.jit.ScriptModule):
        if not hasattr(module, "forward"):
            refuse_without_forward(Script(loaded.source))
        args = module._c._get_method("forward").schema.arguments[1:]
        if not args or not all(arg.has_default_value() for arg in args[1:]):
            interface.refuse_arguments([f"{arg.name}: {arg.type}" for arg in args])
        if options.obs_shape is None:
            with refusing_surprises(loaded.source.path):
                (shape,) = only_shapes(Script(loaded.source, is_limited=False), options, [args[0].name])
    else:
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        if len(inputs) != 1 or not torch.is_tensor(given := inputs[0].meta.get("val")):
            interface.refuse_arguments([node.name for node in inputs])
        dtype, recorded = given.dtype, tuple(map(int, given.shape[1:] if given.ndim > 1 else given.shape))
        if options.obs_shape is None:
            shape = recorded or interface.ask_for_shape()
    if options.agents and not (len(shape) > 1 and shape[0] == options.agents):
        shape = (options.agents, *shape)
    return torch.zeros((1, *shape), dtype=dtype)
