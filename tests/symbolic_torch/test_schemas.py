"""Every overload of every known call, with arguments drawn from its schema: torch's result, or a refusal."""

import inspect
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import rebuild
from rebuild import limits
from rebuild.graph import reference
from rebuild.graph.builder import Builder
from rebuild.graph.values import concat, constant
from rebuild.passes.simplify import simplify
from rebuild.readers.torchscript import calls
from rebuild.symbolic_torch.functions import FUNCTIONS, attention, layers
from rebuild.symbolic_torch.tensors import CPU, TYPES, Tensor

ROUNDS = 3
SCRIPT = types.SimpleNamespace(version=10, is_from_torch_2=True)
SHAPES = [(), (3,), (1, 3), (2, 3), (3, 3), (3, 1), (1, 3, 3), (2, 1, 3), (1, 3, 4, 3), (3, 3, 1, 2)]
WORDS = {
    "rounding_mode": ["floor", "trunc"], "approximate": ["none", "tanh"], "padding": ["same", "valid"],
    "mode": ["constant", "reflect", "replicate", "circular"],
    "equation": ["...i,...i", "ij,kj->ki", "...ij->j..."],
    "reduce": ["add", "multiply", "sum", "prod", "mean", "amax", "amin"],
}  # fmt: skip


def drawn(rng, kind, name, usual):
    """An argument of this type. Most tensors of one call are alike, so that torch accepts them."""
    if kind.startswith("Optional["):
        return None if rng.random() < 0.4 else drawn(rng, kind[9:-1], name, usual)
    if kind.startswith("List["):
        return [drawn(rng, kind[5:-1], name, usual) for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 2, 3]))]
    if kind == "Tensor":
        shape, dtype = (
            it if rng.random() < 0.6 else new for it, new in zip(usual, any_type(rng), strict=True)
        )
        dtype = "int64" if name.startswith("ind") else "bool" if name in ("mask", "condition") else dtype
        low = 0 if dtype in ("bool", "uint8") else -2
        array = np.random.default_rng(rng.getrandbits(32)).uniform(low, 3, shape)
        x = torch.tensor(array > 1 if dtype == "bool" else array.astype("float32").astype(dtype))
        return x.mT.contiguous().mT if x.ndim > 1 and rng.random() < 0.2 else x
    if kind == "int":
        return rng.choice([*TYPES] if name == "dtype" else [0, 0, 1, 1, 1, 2, 2, 3, -1, -1, -2])
    options = {"bool": [False, True], "float": [0.3, 2.0], "number": [0.3, -1.5, 2.0, 0, 1, 2, -1, 3]}
    return rng.choice(options.get(kind) or WORDS.get(name) or [torch.device("cpu")])


def any_type(rng):
    return rng.choice(SHAPES), rng.choice([*TYPES.values(), *["float32"] * 8])


def agrees(name, schema, rng, by_keyword=False):
    """Whether both gave a result. It must be the same, and share memory with the same arguments."""
    usual, given = any_type(rng), {}
    for argument in schema.arguments:
        if not (argument.kwarg_only and argument.has_default_value() and rng.random() < 0.7):
            given[argument.name] = drawn(rng, str(argument.type), argument.name, usual)
    args = [given.pop(argument.name) for argument in schema.arguments if not argument.kwarg_only]
    while args and schema.arguments[len(args) - 1].has_default_value() and rng.random() < 0.4:
        args.pop()
    theirs = [x for x in tree_leaves((args, given)) if torch.is_tensor(x)]
    builder, arrays = Builder(), [x.numpy().astype("float32") for x in theirs]
    obs, ours = builder.observation("float32", (40 * len(theirs) + 1,)), {}
    for at, (x, array) in enumerate(zip(theirs, arrays, strict=True)):
        value = obs.slice(40 * at, 40 * at + array.size).reshape(*x.shape)
        value = value if rng.random() < (0.5 if at else 0.9) else constant(array)
        ours[id(x)] = Tensor.of(value, str(x.dtype)[6:], x.is_contiguous())
    feed = np.concatenate([*(np.resize(array, 40) for array in arrays), np.zeros(1, "float32")])
    named = {argument.name: x for argument, x in zip(schema.arguments, args, strict=False)}
    spelled = ([], named | given) if by_keyword else (args, given)
    mine = tree_map(lambda x: CPU if isinstance(x, torch.device) else ours.get(id(x), x), spelled)
    try:
        with limits.metered():
            result = calls.call(f"torch.{name}", *mine, SCRIPT)
        pairs = list(zip(theirs, ours.values(), strict=True))
        results = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        values = simplify([x.read() for x in (*results, *ours.values())], {obs: obs})
        graph = builder.finish(concat([obs, *(x.flatten() for x in values)]))
        (got,) = reference.run(graph, [feed[None]])
    except rebuild.RebuildError:
        return False
    try:
        expected = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")(*args, **given)
    except (RuntimeError, IndexError, ValueError, TypeError):
        return False
    expected = tree_leaves(expected)[: len(results) if name.startswith("adaptive_max") else None]
    # torch may give the index of any of several equal elements.
    if name in ("topk", "kthvalue", "median") and len(theirs[0].unique()) < theirs[0].numel():
        return False
    case = f"{schema} on {tree_map_only(torch.Tensor, lambda x: (x.dtype, x.tolist()), (args, given))}"
    assert [(x.shape, f"torch.{x.dtype}") for x in results] == [(x.shape, str(x.dtype)) for x in expected], (
        case
    )
    for x, y in zip(results, expected, strict=True):
        assert y.is_contiguous() or not x.is_contiguous, case
        for source, own in pairs:
            shares = y.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
            assert x.memory.storage is own.memory.storage if shares else x.memory is not own.memory, case
    wanted = np.concatenate([x.detach().double().flatten().numpy() for x in (*expected, *theirs)])
    np.testing.assert_allclose(got[0, feed.size :], wanted, 1e-4, 1e-4, err_msg=case)
    return True


def schemas_of(name):
    return torch._C._jit_get_schemas_for_operator(f"aten::{name}")


def overloads():
    for name in FUNCTIONS:
        for schema in schemas_of(name):
            if schema.returns and "Tensor" in str(schema.returns[0].type):
                yield name, schema


@pytest.mark.filterwarnings("ignore")
def test_any_arguments_are_honoured_or_refused_by_position_and_by_keyword():
    compared, only_by_position = 0, []
    for (name, schema), seed in itertools.product(overloads(), range(ROUNDS)):
        if agrees(name, schema, random.Random(f"{schema}{seed}")):
            compared += 1
            if not agrees(name, schema, random.Random(f"{schema}{seed}"), by_keyword=True):
                only_by_position.append(str(schema))
    # TorchScript keeps these overloads for old files, which pass no keywords to them.
    assert {schema for schema in only_by_position if not schema.startswith("aten::copy_.")} == set()
    assert compared > 150 * ROUNDS


def test_the_layers_have_the_parameter_names_of_a_schema():
    """Drawn arguments seldom fit a convolution or a recurrent layer, so their names are compared instead."""
    rules = {
        name: function.args[0]
        for name, function in FUNCTIONS.items()
        if getattr(function, "func", None) in (layers.on_values, attention._fused)
    }
    assert len(rules) > 30
    for name, rule in rules.items():
        ours = list(inspect.signature(rule).parameters)
        schemas = [[part.name for part in schema.arguments] for schema in schemas_of(name)]
        theirs = [["input" if part == "self" else part for part in names] for names in schemas]
        shared = [part for part in ours if part != "factors"]
        assert any(all(a == b for a, b in zip(shared, names, strict=False)) for names in theirs), name
