"""The layers of `torch.nn`: which tensors each one holds, and how it is called."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rebuild.errors import NoRule
from rebuild.readers.own_code.following import operators, tensors
from rebuild.readers.own_code.following.run import Run
from rebuild.readers.own_code.following.trace import FirstLayer, Recurrence
from rebuild.readers.own_code.following.values import (
    MISSING,
    MODULE,
    REST,
    Cause,
    External,
    Instance,
    NdArray,
    Slot,
    Unknown,
)
from rebuild.symbolic_torch.functions import FUNCTIONS
from rebuild.symbolic_torch.functions.functional import FUNCTIONAL
from rebuild.symbolic_torch.modules import BATCH_NORMS, DROPOUTS, LAYERS, NORMS, Layer
from rebuild.symbolic_torch.tensors import Tensor

_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_SEQUENCE = """input_size, hidden_size, num_layers=1, {}bias=True, batch_first=False, dropout=0.0,
    bidirectional=False, proj_size=0"""
_SIGNATURES = {
    "LSTM": _SEQUENCE.format(""),
    "GRU": _SEQUENCE.format(""),
    "RNN": _SEQUENCE.format("nonlinearity='tanh', "),
    "LSTMCell": "input_size, hidden_size, bias=True",
    "GRUCell": "input_size, hidden_size, bias=True",
    "RNNCell": "input_size, hidden_size, bias=True, nonlinearity='tanh'",
}
_RECURRENT = {name: Layer(lambda: None, signature) for name, signature in _SIGNATURES.items()}
_LAZY = ("LazyLinear", "LazyConv1d", "LazyConv2d", "LazyBatchNorm1d", "LazyBatchNorm2d")
NAMES = {*LAYERS, *_RECURRENT, *_LAZY}
_SHOWN_BY_THE_WEIGHT = ("kernel_size", "normalized_shape")
_FIXED: dict[str, dict[str, Any]] = {
    "ReLU6": {"min_val": 0, "max_val": 6},
    "ZeroPad1d": {"value": 0.0},
    "ZeroPad2d": {"value": 0.0},
    "UpsamplingNearest2d": {"mode": "nearest", "align_corners": None, "recompute_scale_factor": None},
    "UpsamplingBilinear2d": {"mode": "bilinear", "align_corners": True, "recompute_scale_factor": None},
}
_MODE = (
    "no file records. A batch norm over images also works in training mode, where it gives other actions. "
    "It is False if the script calls eval(), and True if it acts without that"
)


def construct(run: Run, layer: Instance, kind: str, /, *args: Any, **keywords: Any) -> None:
    if kind in _LAZY:
        kind, args = kind.removeprefix("Lazy"), (run.unknown("the size of a lazy layer"), *args)
    row, rest = _RECURRENT.get(kind) or LAYERS[kind], keywords.pop(REST, None)
    if len(args) > len(row.parameters) and kind in ("Linear", "Conv1d", "Conv2d"):
        run.fail("TypeError", f"{kind} is given too many arguments")
    given = {} if kind == "Identity" else row.attributes(args, keywords)
    for name in list(row.parameters)[len(args) :] if rest else ():
        given[name] = keywords.get(name, operators.part_of(run, rest, f".{name}"))
    if missing := [name for name in row.parameters if name not in given]:
        run.fail("TypeError", f"{kind} needs {missing[0]}")
    if "Pad" in kind and type(given["padding"]) is int:
        given["padding"] = (given["padding"],) * (2 * int(kind[-2]))
    layer.attributes |= given | _FIXED.get(kind, {})
    shapes = _recurrent_shapes(run, kind, given) if kind in _RECURRENT else _shapes(run, kind, given)
    for name in (*row.tensors, *shapes):
        shape, is_there = shapes.get(name, (None, False))
        layer.attributes.pop(name, None)
        is_optional = isinstance(is_there, Unknown)
        slot = Slot(shape, not name.startswith("running"), is_optional, is_stock=True)
        layer.registered[name] = slot if is_optional or is_there else None
    layer.registered |= _children(run, kind, given)


Shapes = dict[str, tuple[tuple[Any, ...] | None, Any]]
"""Each tensor's shape, and whether the layer has it. Any part may be unknown."""


def _shapes(run: Run, kind: str, given: dict[str, Any]) -> Shapes:
    has_bias = given.get("bias", True)
    if kind == "Linear":
        rows = given["out_features"]
        return {"weight": ((rows, given["in_features"]), True), "bias": ((rows,), has_bias)}
    if kind.startswith("Conv"):
        rows, kernel, groups = given["out_channels"], given["kernel_size"], given["groups"]
        columns = (
            given["in_channels"]
            if groups == 1
            else operators.binary(run, "floordiv", given["in_channels"], groups)
        )
        # An unknown kernel may be one number or several, so only the weight says.
        sizes = kernel if isinstance(kernel, list | tuple) else [kernel] * int(kind[-2])
        return {"weight": ((rows, columns, *sizes), True), "bias": ((rows,), has_bias)}
    if kind == "Embedding":
        return {"weight": ((given["num_embeddings"], given["embedding_dim"]), True)}
    if kind == "PReLU":
        return {"weight": ((given["num_parameters"],), True)}
    if kind == "MultiheadAttention":
        if given["kdim"] is not None or given["vdim"] is not None or given["add_bias_kv"] is not False:
            raise NoRule("with kdim, vdim or add_bias_kv")
        rows = operators.binary(run, "mul", 3, given["embed_dim"])
        return {"in_proj_weight": ((rows, given["embed_dim"]), True), "in_proj_bias": ((rows,), has_bias)}
    if kind not in NORMS:
        return {}
    size = next(given[name] for name in ("num_features", "num_channels", "normalized_shape") if name in given)
    shape = tuple(size) if isinstance(size, list | tuple) else None if isinstance(size, Unknown) else (size,)
    is_affine, tracks = given.get("affine", given.get("elementwise_affine")), given.get("track_running_stats")
    shapes = {
        "weight": is_affine,
        "bias": is_affine and has_bias,
        "running_mean": tracks,
        "running_var": tracks,
    }
    return {name: (shape, shapes[name]) for name in LAYERS[kind].tensors}


def _suffixes(run: Run, kind: str, given: dict[str, Any]) -> list[str]:
    return (
        [""] if kind.endswith("Cell") else [f"_l{index}" for index in range(run.count(given["num_layers"]))]
    )


def _recurrent_shapes(run: Run, kind: str, given: dict[str, Any]) -> Shapes:
    if any(operators.truth(run, given.get(name, False)) for name in ("bidirectional", "proj_size")):
        raise NoRule("in both directions, or with projections")
    width, shapes = given["hidden_size"], Shapes()
    rows = operators.binary(run, "mul", _GATES[kind.removesuffix("Cell")], width)
    for index, suffix in enumerate(_suffixes(run, kind, given)):
        shapes[f"weight_ih{suffix}"] = (rows, width if index else given["input_size"]), True
        shapes[f"weight_hh{suffix}"] = (rows, width), True
        shapes |= {f"bias_{part}{suffix}": ((rows,), given["bias"]) for part in ("ih", "hh")}
    return shapes


def _children(run: Run, kind: str, given: dict[str, Any]) -> dict[str, Any]:
    def made(name: str, *args: Any, **keywords: Any) -> Any:
        return run.call(External(f"torch.nn.{name}"), args, keywords)

    if kind == "MultiheadAttention":
        return {"out_proj": made("Linear", given["embed_dim"], given["embed_dim"], given["bias"])}
    if kind == "TransformerEncoder":
        copies = range(run.count(given["num_layers"]))
        layers = [run.call(External("copy.deepcopy"), [given["encoder_layer"]]) for _ in copies]
        return {"layers": made("ModuleList", layers), "norm": given["norm"]}
    if kind != "TransformerEncoderLayer":
        return {}
    width, inner, bias, activation = (
        given[name] for name in ("d_model", "dim_feedforward", "bias", "activation")
    )
    return {
        "self_attn": made(
            "MultiheadAttention", width, given["nhead"], bias=bias, batch_first=given["batch_first"]
        ),
        "linear1": made("Linear", width, inner, bias),
        "linear2": made("Linear", inner, width, bias),
        **{name: made("LayerNorm", width, given["layer_norm_eps"], bias=bias) for name in ("norm1", "norm2")},
        **{name: made("Dropout") for name in ("dropout", "dropout1", "dropout2")},
        "activation": External(f"torch.nn.functional.{activation}")
        if isinstance(activation, str)
        else activation,
    }


def forward(run: Run, layer: Instance, kind: str, /, *args: Any, **keywords: Any) -> Any:
    kind = kind.removeprefix("Lazy")
    if kind in DROPOUTS:
        run.trace.replaced["no dropout"] = None
    if kind in DROPOUTS or kind == "Identity":
        return args[0] if args else keywords["input"]
    if any(isinstance(x, NdArray) for x in args):
        run.fail("TypeError", f"a {kind} is given a NumPy array in place of a tensor")
    held = {name: run.current(x) for name, x in _tensors(layer, kind).items()}
    has_weights = any(x is not None for x in held.values())
    if has_weights and not run.is_acting:
        return run.unknown(f"a {kind}", "is called before the weights are loaded", args)
    if has_weights and run.trace.first_layer is None and args and isinstance(args[0], Tensor):
        rows = next((x.shape[0] for x in held.values() if isinstance(x, Tensor)), 0)
        run.trace.first_layer = FirstLayer(kind, args[0].shape, rows)
    if kind == "Embedding" and isinstance(args[0], Tensor) and "int" not in args[0].dtype:
        run.fail("RuntimeError", "an Embedding takes integers")
    if kind in (*BATCH_NORMS, "GroupNorm") and isinstance(args[0], Tensor):
        _check_channels(run, kind, args[0], held)
    if kind in _RECURRENT:
        result = _recur(run, layer, kind, held, *args, **keywords)
    else:
        settings = _settings(run, layer, kind, held, args)
        function = _by_own_statistics if settings.get("training") is True else LAYERS[kind].forward
        result = tensors.apply(run, f"nn.{kind}", function, args, keywords | settings)
    run.trace.layers_passed += has_weights
    if isinstance(result, Unknown) and has_weights:
        return replace(result, is_learned=True, is_statistic=False, aliases=())
    return result


def _check_channels(run: Run, kind: str, input: Tensor, held: dict[str, Any]) -> None:
    """A norm's arithmetic would broadcast where torch raises."""
    sizes = {x.shape[0] for x in held.values() if isinstance(x, Tensor)}
    ranks = {"BatchNorm1d": (2, 3), "BatchNorm2d": (4,)}.get(kind, range(2, 9))
    if input.rank not in ranks or sizes - {input.shape[1]}:
        run.fail("RuntimeError", f"a {kind} cannot take a tensor of shape {list(input.shape)}")


def _tensors(layer: Instance, kind: str) -> dict[str, Any]:
    """The layer's own tensors. Pruning and `weight_norm` leave one as a plain attribute."""
    held = layer.registered | layer.attributes
    if kind in _RECURRENT:
        return {name: x for name, x in held.items() if name.startswith(("weight_", "bias_"))}
    return {name: held.get(name) for name in LAYERS[kind].tensors}


def _settings(
    run: Run, layer: Instance, kind: str, held: dict[str, Any], args: Sequence[Any]
) -> dict[str, Any]:
    """All that the layer's row takes beside its inputs."""
    row = LAYERS[kind]
    names = (name for name in (*row.settings, *row.also_reads) if name in layer.attributes)
    settings = {name: run.current(layer.attributes[name]) for name in names}
    settings |= {name: held.get(name) for name in row.tensors}
    settings |= {
        name: _child(run, layer.registered.get(name, layer.attributes.get(name))) for name in row.children
    }
    if isinstance(weight := held.get("weight"), Tensor):
        shown = {"kernel_size": weight.shape[2:], "normalized_shape": weight.shape}
        settings |= {name: shown[name] for name in _SHOWN_BY_THE_WEIGHT if name in settings}
    if isinstance(settings.get("inplace"), Unknown):
        settings["inplace"] = operators.truth(run, settings["inplace"])
    if "track_running_stats" in settings:
        settings["track_running_stats"] = held.get("running_mean") is not None
    if settings.get("padding_mode", "zeros") != "zeros" and isinstance(weight, Tensor):
        settings.setdefault("_reversed_padding_repeated_twice", _pad_widths(settings))
    is_over_images = bool(args) and isinstance(args[0], Tensor) and np.prod(args[0].shape[2:]) > 1
    if kind in BATCH_NORMS and not is_over_images and held.get("running_mean") is None:
        raise NoRule("with no running statistics, so that an action depends on the rest of its batch")
    if settings.get("track_running_stats") and is_over_images and not layer.is_evaluating:
        is_training = run.named("training", Cause("training", run.place, _MODE))
        if isinstance(is_training, Unknown):
            return {"training": is_training}
        if is_training:
            run.trace.replaced["norms by the observation's own statistics, as in training mode"] = None
            return {"training": True} | {name: settings[name] for name in ("weight", "bias", "eps")}
    return settings


def _pad_widths(settings: dict[str, Any]) -> list[int]:
    """What a convolution adds at each end of each axis, from the last axis on."""
    kernel, padding = np.array(settings["kernel_size"]), settings["padding"]
    is_named = isinstance(padding, str)
    totals = (kernel - 1) * settings["dilation"] * (padding == "same") if is_named else 2 * np.array(padding)
    return [
        int(end)
        for total in np.broadcast_to(totals, kernel.shape)[::-1]
        for end in (total // 2, -(-total // 2))
    ]


def _by_own_statistics(input: Tensor, training: bool, **settings: Any) -> Any:
    """A norm in training mode. For a batch of one, a batch norm is an instance norm."""
    if input.shape[0] != 1:
        raise NoRule("in training mode, on several rows")
    return FUNCTIONAL["instance_norm"](input, **settings)


def _child(run: Run, child: Any) -> Any:
    """A part of an attention layer, as the function that its row takes."""
    if isinstance(child, Instance) and child.stock == "ModuleList":
        return [_child(run, part) for part in child.registered.values()]
    if child is None or isinstance(child, Unknown):
        return child

    def call(*args: Any) -> Any:
        if isinstance(result := run.call(child, args), Unknown):
            raise NoRule(f"since it needs {result.causes[0].name}")
        return result

    return call


def _show_state(run: Run, kind: str, held: dict[str, Any]) -> None:
    """Record a layer's state for a batch of one. Its input may be unknown for lack of that state."""
    of_state = [x for name, x in held.items() if name.startswith("weight_hh") and isinstance(x, Tensor)]
    if of_state:
        shape = (*(() if kind.endswith("Cell") else (len(of_state),)), 1, of_state[0].shape[1])
        run.trace.recurrences.append(Recurrence([FUNCTIONS["zeros"](shape).read()] * (1 + ("LSTM" in kind))))


def _recur(run: Run, layer: Instance, kind: str, held: dict[str, Any], input: Any, hx: Any = None) -> Any:
    given = {name: run.current(value) for name, value in layer.attributes.items()}
    family = kind.removesuffix("Cell")
    needed = [input, held, given.get("batch_first"), given.get("nonlinearity")]
    if run.has_unknown(needed):
        _show_state(run, kind, held)
        return run.derived(f"nn.{kind}", needed)
    if any("reverse" in name or name.startswith("weight_hr") for name in held):
        raise NoRule("in both directions, or with projections")
    function = family.lower() if family != "RNN" else f"rnn_{given['nonlinearity']}"
    weights = [x for x in held.values() if x is not None]
    matrices = [x.read().array for x in weights if x.rank == 2]
    depth, width = len(matrices) // 2, matrices[1].shape[1]
    is_cell, batch_axis = kind != family, 0 if kind != family or given["batch_first"] else 1
    if input.rank not in ((1, 2) if is_cell else (2, 3)):
        run.fail("ValueError", f"a {kind} cannot take a tensor of shape {list(input.shape)}")
    is_bare = input.rank == (1 if is_cell else 2)
    batch = () if is_bare else (input.shape[batch_axis],)
    shape = (*batch, width) if is_cell else (depth, *batch, width)
    zeros = [FUNCTIONS["zeros"](shape) for _ in range(2 if family == "LSTM" else 1)]
    # An unknown state still shows the shapes that one must have.
    run.trace.recurrences.append(recurrence := Recurrence([x.read() for x in zeros]))
    if run.has_unknown(hx):
        return run.derived(f"nn.{kind}", [hx, input])
    state = zeros if hx is None else list(hx) if isinstance(hx, list | tuple) else [hx]
    if [getattr(x, "shape", MISSING) for x in map(run.current, state)] != [shape] * len(zeros):
        run.fail("RuntimeError", f"a {kind} needs a state of shape {list(shape)}")
    recurrence.steps = 1 if is_cell else input.shape[0 if is_bare else 1 - batch_axis]
    recurrence.before, state_axis = [x.read() for x in state], 0 if is_cell else 1
    if is_bare:
        input, state = (
            FUNCTIONS["unsqueeze"](input, batch_axis),
            [FUNCTIONS["unsqueeze"](x, state_axis) for x in state],
        )
    start = state if family == "LSTM" else state[0]
    if is_cell:
        result = FUNCTIONS[f"{function}_cell"](input, start, *weights)
        output, state = None, list(result) if family == "LSTM" else [result]
    else:
        settings = len(weights) > len(matrices), depth, 0.0, False, False, given["batch_first"]
        output, *state = FUNCTIONS[function](input, start, weights, *settings)
    if is_bare:
        output = output and FUNCTIONS["squeeze"](output, batch_axis)
        state = [FUNCTIONS["squeeze"](x, state_axis) for x in state]
    recurrence.after, recurrence.weights = (
        [x.read() for x in state],
        list(zip(matrices[::2], matrices[1::2], strict=True)),
    )
    end = tuple(state) if family == "LSTM" else state[0]
    return end if is_cell else (output, end)


def member(run: Run, layer: Instance, kind: str, name: str) -> Any:
    """The function behind one of a layer's own methods, or None."""
    if name == "reset_parameters" or name == "flatten_parameters":
        return lambda: None
    return {
        "__init__": partial(construct, run, layer, kind),
        "forward": partial(forward, run, layer, kind),
    }.get(name)


def bases(name: str) -> list[External]:
    """A class of `torch.nn`, and the classes that it is an instance of."""
    return list(dict.fromkeys([External(name), MODULE]))
