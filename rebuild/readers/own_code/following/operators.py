"""Python's operators: arithmetic, comparisons, truth, iteration and subscripts."""

import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, MappingView
from dataclasses import replace
from typing import Any, cast

import numpy as np

from rebuild import limits
from rebuild.graph import ops
from rebuild.graph.values import sources_of
from rebuild.readers.own_code.following import arrays, tensors
from rebuild.readers.own_code.following.run import Run, is_layer, is_learned
from rebuild.readers.own_code.following.values import (
    MISSING,
    NOISE,
    PLAIN,
    Builtin,
    Class,
    External,
    Function,
    Instance,
    LongRange,
    NdArray,
    Slot,
    Unknown,
    is_plain,
    tensor_in,
)
from rebuild.symbolic_torch.functions import FUNCTIONS, subscripts
from rebuild.symbolic_torch.tensors import Device, Tensor

_IN_TORCH = {
    "truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "and": "bitwise_and",
    "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not", "pos": "clone",
}  # fmt: skip
_COMPARED_BY_IDENTITY = (*PLAIN, Class, Function, Device)
_LARGEST_BITS = 4096
WIDE_FORMAT = re.compile(r"\d{5}|\*")
"""A format that may ask for a text of any length."""


def opaque(run: Run, value: Any) -> Any:
    """An unknown in place of something that has no value here, such as `sys.maxsize` or a method."""
    if isinstance(value, External | Builtin | Slot):
        return run.unknown(getattr(value, "name", "a parameter that is not loaded yet"))
    return value


def binary(run: Run, name: str, a: Any, b: Any, in_place: bool = False) -> Any:
    """`name` is that of the special method, such as `add` or `truediv`."""
    if in_place and isinstance(a, Slot):
        return a
    a, b = opaque(run, a), opaque(run, b)
    for owner, other, forms in ((a, b, ["i", ""][not in_place :]), (b, a, ["r"])):
        for form in forms if isinstance(owner, Instance) else ():
            if method := run.special_method(owner, f"__{form}{name}__"):
                return run.call(method, [other])
    if a is NOISE or b is NOISE:
        return _with_noise(run, name, a, b, in_place)
    if isinstance(a, Unknown) or isinstance(b, Unknown):
        return _with_unknown(run, name, a, b, in_place)
    if isinstance(a, Tensor | NdArray) or isinstance(b, Tensor | NdArray):
        return _on_tensors(run, name, a, b, in_place)
    if in_place and name == "add" and isinstance(a, list):
        b = list(iterate(run, b))
    joins = name in ("add", "mul", "or") and any(isinstance(x, list | tuple | dict) for x in (a, b))
    if not joins and not (is_plain(a) and is_plain(b)):
        return run.derived(f"the operator {name}", [a, b])
    if _is_huge(name, a, b):
        return _written(
            run, a, in_place, run.unknown(f"the operator {name}", "gives a result past the limit of size")
        )
    run.step(sum(len(x) for x in (a, b) if isinstance(x, list | tuple)))
    result = run.native(getattr(operator, f"__{'i' if in_place else ''}{name}__"), a, b)
    return run.unknown("a complex number") if isinstance(result, complex) else result


def _is_huge(name: str, a: Any, b: Any) -> bool:
    sizes = [len(x) for x in (a, b) if isinstance(x, str | bytes | list | tuple)]
    numbers = [x for x in (a, b) if isinstance(x, int)]
    if name == "mod" and isinstance(a, str | bytes):
        return bool(WIDE_FORMAT.search(str(a)))
    if sizes:
        return (sizes[0] * numbers[0] if name == "mul" and numbers else sum(sizes)) > limits.SOURCE_ITEMS
    if len(numbers) < 2:
        return False
    bits = {"pow": (abs(a) > 1) * a.bit_length() * b, "lshift": b, "mul": a.bit_length() + b.bit_length()}
    return bool(bits.get(name, 0) > _LARGEST_BITS)


def _written(run: Run, target: Any, in_place: bool, unknown: Unknown) -> Unknown:
    if in_place:
        run.spoil(target, unknown)
    return unknown


def _with_noise(run: Run, name: str, a: Any, b: Any, in_place: bool) -> Any:
    other = b if a is NOISE else a
    is_sum, writes, tensor = name in ("add", "sub"), in_place and a is not NOISE, tensor_in(other)
    is_scaled = other is not NOISE and (name == "mul" or (name == "truediv" and a is NOISE))
    if is_scaled and isinstance(other, float):
        run.trace.noise_factor = other
    if not writes and (is_scaled or (is_sum and (other is NOISE or _is_zero(other)))):
        return NOISE
    # Noise that is larger than what it is added to would give the sum its shape.
    size = math.prod(tensor.shape) if tensor else 1
    if (
        not is_sum
        or _is_blended(run, tensor)
        or not (isinstance(other, int | float) or (tensor and size >= min(run.trace.noise_size, 2)))
    ):
        return _written(run, a, in_place, run.derived("noise", [a, b]))
    run.trace.replaced["no added noise"] = None
    result = binary(run, "add", unary(run, "neg", b) if (name, a) == ("sub", NOISE) else other, 0.0, writes)
    if (total := tensor_in(result)) and total.read().array is None:
        run.trace.samples.add(total.memory.value.before_reshape)
    return result


def _is_blended(run: Run, tensor: Tensor | None) -> bool:
    """Whether this is the first term of `(1 - share) * action + share * noise`, which all explores."""
    value = tensor.read() if tensor else None
    factors = [x.array for x in value.operands] if value and isinstance(value.op, ops.Mul) else []
    return any(
        x is not None and run.trace.noise_factor and np.allclose(x, 1 - run.trace.noise_factor)
        for x in factors
    )


def _is_zero(value: Any) -> bool:
    tensor = tensor_in(value)
    array = tensor.read().array if tensor else value if isinstance(value, int | float) else None
    return array is not None and not np.any(array)


def _with_unknown(run: Run, name: str, a: Any, b: Any, in_place: bool) -> Any:
    known, unknown = (b, a) if isinstance(a, Unknown) else (a, b)
    if isinstance(known, list | tuple) and not unknown.is_learned:
        if name == "add":
            items = (list if isinstance(known, list) else tuple)(iterate(run, unknown))
            return binary(run, name, items, b) if unknown is a else binary(run, name, a, items, in_place)
        # A row of zeros needs no length until a weight gives one, and a list of widths does.
        if name == "mul" and not all(item is None or item == 0 for item in known):
            return binary(run, name, known, run.count(unknown), in_place and known is a)
    result = run.derived(name, [a, b], is_pure=True)
    if (form := _linear_form(name, a, b)) is not None:
        terms = tuple(sorted((key, factor) for key, factor in form.items() if key and factor))
        result = replace(result, terms=terms, offset=form[""])
    return _written(run, a, in_place, result)


def _linear_form(name: str, a: Any, b: Any) -> Counter[str] | None:
    """The result as a sum of multiples of unknowns, by their keys. The empty key has the plain number."""
    forms = []
    for x in (a, b):
        if not isinstance(x, Unknown) and type(x) is not int:
            return None
        terms = {"": x} if isinstance(x, int) else dict(x.terms or [(x.key, 1)]) | {"": x.offset}
        forms.append(Counter(terms))
    if name in ("add", "sub"):
        (forms[0].update if name == "add" else forms[0].subtract)(forms[1])
        return forms[0]
    if name == "mul" and (isinstance(a, int) or isinstance(b, int)):
        factor, form = (a, forms[1]) if isinstance(a, int) else (b, forms[0])
        return Counter({key: factor * part for key, part in form.items()})
    return None


def _on_tensors(run: Run, name: str, a: Any, b: Any, in_place: bool) -> Any:
    is_observation = isinstance(a, NdArray) and a.tensor.memory.value is run.observation
    if run.has_unknown(a, b) or (name == "add" and is_observation and isinstance(b, list)):
        # The observation may have been a list, which `+` makes longer.
        return _written(run, a, in_place, run.derived("a list added to the observation", [a, b]))
    if name == "mul" and any(isinstance(x, list | tuple) for x in (a, b)) and any(
        getattr(x, "is_number", False) for x in (a, b)
    ):  # fmt: skip
        return run.derived("a list repeated by a computed number", [a, b])
    if not all(isinstance(x, int | float | list | tuple | Tensor | NdArray) for x in (a, b)):
        if name in ("eq", "ne") and (a is None or b is None):
            return name == "ne"
        return _written(run, a, in_place, run.derived(f"the operator {name}", [a, b]))
    if name == "add" and run.trace.samples and (_is_a_pull(run, a, b) or _is_a_pull(run, b, a)):
        why = "explores with more than added noise"
        return _written(run, a, in_place, run.unknown("a sum", why, [a, b], is_random=True))
    writes = in_place and tensor_in(a) is not None and not getattr(a, "is_number", False)
    function = _IN_TORCH.get(name, name) + ("_" if writes else "")

    def compute(*operands: Any) -> Any:
        x, y = (arrays.as_tensor(run, x) if isinstance(x, list | tuple) else x for x in operands)
        return FUNCTIONS[function](x, _as_read_first(a, y) if writes else y)

    result = tensors.apply(run, function, compute, [tensor_in(x) or x for x in (a, b)], {})
    if writes and isinstance(result, Tensor):
        return a
    return result if isinstance(a, Tensor) or isinstance(b, Tensor) else arrays.wrapped(result, a, b)


def _is_a_pull(run: Run, term: Any, action: Any) -> bool:
    """Whether a term is like `rate * (centre - action) + noise`, which stays when the noise is taken out."""
    added, target = tensor_in(term), tensor_in(action)
    if not (added and target and "no added noise" in run.trace.replaced and is_learned(target)):
        return False
    start = target.read().before_reshape
    steps = sources_of([added.read()], [start])
    return (
        start in steps
        and not run.trace.samples.isdisjoint(steps - {start})
        and not any(map(is_layer, steps - {start}))
    )


def _as_read_first(target: Any, source: Any) -> Any:
    """NumPy reads all of a source that overlaps its target before it writes. torch leaves the order open."""
    return (
        FUNCTIONS["clone"](source) if isinstance(target, NdArray) and isinstance(source, Tensor) else source
    )


def unary(run: Run, name: str, a: Any) -> Any:
    if tensor := tensor_in(a):
        result = tensors.apply(run, name, FUNCTIONS[_IN_TORCH.get(name, name)], [tensor], {})
        return result if a is tensor else arrays.wrapped(result, a)
    if isinstance(a, int | float):
        return run.native(getattr(operator, name), a)
    if name == "neg" and (a is NOISE or isinstance(a, Unknown)):
        return binary(run, "mul", a, -1)
    return run.derived(name, [a], is_pure=True)


def compare(run: Run, name: str, a: Any, b: Any) -> Any:
    """`name` is `eq`, `ne`, `lt`, `le`, `gt`, `ge`, `is` or `in`."""
    if name == "in":
        return _contains(run, b, a)
    if isinstance(a, Unknown) or isinstance(b, Unknown):
        if name == "ne":
            return negated(run, compare(run, "eq", a, b))
        unknown, other = (a, b) if isinstance(a, Unknown) else (b, a)
        if name not in ("eq", "is") and unknown.is_chance and tensor_in(other) and is_learned(other):
            # This samples a Bernoulli distribution, whose mode is the side with more than half.
            run.trace.replaced["the mode in place of a sample"] = None
            return compare(run, name, *(0.5 if x is unknown else x for x in (a, b)))
        if name not in ("eq", "is"):
            return run.derived(name, [a, b], is_pure=True)
        # The device changes no result, so it needs no second way.
        is_device = unknown.name.rpartition(".")[2] == "device"
        if other is None and (unknown.is_learned or unknown.terms or is_device):
            return False
        settles = (other is None or isinstance(other, str)) and bool(unknown.name)
        return run.derived(
            "eq", [unknown, other], is_pure=True, equals=(unknown.key, other) if settles else None
        )
    if name in ("eq", "ne", "is") and isinstance(b, str | None):
        run.check_spelling(a, b)
    if name == "is":
        return a == b if isinstance(a, External) else a is b
    if tensor_in(a) or tensor_in(b):
        return _on_tensors(run, name, a, b, in_place=False)
    if is_plain(a) and is_plain(b):
        return run.native(getattr(operator, name), a, b)
    if name in ("eq", "ne") and (is_equal := _is_equal(run, a, b)) is not None:
        return is_equal == (name == "eq")
    return run.derived(f"the comparison {name}", [a, b])


def _is_equal(run: Run, a: Any, b: Any) -> bool | None:
    if a is None or b is None:
        return a is b
    if isinstance(a, External) and isinstance(b, External):
        return a == b or (False if a.name.startswith("torch.nn.") else None)
    for x in (a, b):
        is_object = isinstance(x, Instance) and run.special_method(x, "__eq__") is None
        is_object = is_object and not any(getattr(base, "is_dataclass", False) for base in x.mro)
        if not (is_object or isinstance(x, (*_COMPARED_BY_IDENTITY, External))):
            return None
    names_a_type = any(isinstance(x, External) and not x.name.startswith("torch.nn.") for x in (a, b))
    return None if names_a_type and not any(isinstance(x, Class) for x in (a, b)) else bool(a == b)


def _contains(run: Run, container: Any, item: Any) -> Any:
    if isinstance(container, Instance) and (method := run.special_method(container, "__contains__")):
        return run.call(method, [item])
    if is_plain(item) and (isinstance(container, str | dict | set | range) or is_plain(container)):
        return run.native(operator.contains, container, item)
    if isinstance(container, list | tuple | dict | set | MappingView) and not (
        isinstance(item, Unknown) and not item.name
    ):
        return any(
            part is item or truth(run, compare(run, "eq", item, part)) for part in iterate(run, container)
        )
    return run.derived("in", [item, container], is_pure=True)


def condition(run: Run, value: Any) -> bool | Unknown:
    """The truth of a value, with no branch taken yet."""
    if isinstance(value := opaque(run, value) if isinstance(value, Builtin | Slot) else value, Unknown):
        return value
    if tensor := tensor_in(value):
        if not isinstance(number := tensors.as_number(run, tensor), NdArray):
            return bool(number)
        return run.unknown("a branch", "depends on the data. An export takes the same steps for all", [value])
    if value is NOISE:
        return run.derived("noise", [value])
    if isinstance(value, External) and not value.name.startswith(("torch.nn.", "builtins.")):
        is_function = value.name in tensors.CALLS or value.name in arrays.CALLS
        return is_function or run.unknown(value.name)
    if isinstance(value, Instance):
        method = run.special_method(value, "__bool__") or run.special_method(value, "__len__")
        return condition(run, run.call(method)) if method else True
    run.check_spelling(value, False)
    return bool(value)


def truth(run: Run, value: Any) -> bool:
    return run.decide(known) if isinstance(known := condition(run, value), Unknown) else known


def negated(run: Run, value: Any) -> Any:
    if isinstance(known := condition(run, value), Unknown):
        return run.derived("not", [known], is_pure=True, negates=known)
    return not known


def length(run: Run, value: Any) -> Any:
    if tensor := tensor_in(value):
        return tensor.shape[0] if tensor.rank else run.fail("TypeError", "a number has no length")
    if isinstance(value, Instance) and (method := run.special_method(value, "__len__")):
        return run.call(method)
    if isinstance(value, (*PLAIN, list, tuple, dict, set, MappingView)):
        return run.native(len, value)
    return run.current(run.derived("len", [opaque(run, value)], is_pure=True))


def iterate(run: Run, value: Any) -> Iterator[Any]:
    for item in _items(run, value := run.current(value)):
        run.step()
        yield run.current(item)


def _items(run: Run, value: Any) -> Iterable[Any]:
    if isinstance(value, LongRange):
        return value.numbers
    if isinstance(value, Iterator | list | tuple | range | str):
        return value
    if isinstance(value, dict | MappingView) or (isinstance(value, set | frozenset) and len(value) < 2):
        return list(cast(Iterable[Any], value))
    if isinstance(value, Instance) and (method := run.special_method(value, "__iter__")):
        return _items(run, run.call(method))
    if isinstance(value, PLAIN):
        run.fail("TypeError", f"{type(value).__name__} is not iterable")
    if not isinstance(value, Unknown) and not tensor_in(value):
        value = run.unknown(f"the order of a {type(value).__name__.lower()}")
    return (get_item(run, value, index) for index in range(run.count(length(run, value))))


def get_item(run: Run, owner: Any, key: Any) -> Any:
    if isinstance(owner, Instance) and (method := run.special_method(owner, "__getitem__")):
        return run.call(method, [key])
    if isinstance(owner, Unknown):
        return _unknown_item(run, owner, key)
    if owner is NOISE or (isinstance(owner, External) and owner.name.startswith(("typing.", "builtins."))):
        return owner
    if tensor := tensor_in(owner):
        if isinstance(key, str):
            run.fail("IndexError", f"an array has no item {key!r}: the observation must be one array")
        result = tensors.apply(run, "a subscript", subscripts.get_item, [tensor, _index(run, owner, key)], {})
        return result if owner is tensor else arrays.wrapped(result)
    if isinstance(owner, (*PLAIN, list, tuple, dict)):
        if index := tensor_in(key):
            key = tensors.as_number(run, index)
        if isinstance(key, NdArray):
            return _looked_up(run, owner, key)
        if is_key(run, key):
            return run.current(run.native(operator.getitem, owner, key))
    return run.derived("a subscript", [key, opaque(run, owner)], aliases=(owner,))


def is_key(run: Run, key: Any) -> bool:
    """Whether Python's own lists and dicts give the right item for it."""
    return all(isinstance(part, (*_COMPARED_BY_IDENTITY, External, slice, tuple)) for part in run.leaves(key))


def _index(run: Run, owner: Any, key: Any) -> Any:
    parts = key if isinstance(key, tuple) else (key,)
    kinds = {"array" if isinstance(part, list | Tensor | NdArray) else type(part) for part in parts}
    if isinstance(owner, NdArray) and {"array", int} <= kinds and kinds != {"array", int}:
        return run.unknown("an index of numbers, arrays and slices", "NumPy and torch read differently")
    return tuple(
        _plain_slice(run, part) if isinstance(part, slice) else tensor_in(part) or part for part in parts
    )


def _plain_slice(run: Run, part: slice) -> slice:
    ends = (part.start, part.stop, part.step)
    return slice(*(tensors.as_number(run, tensor) if (tensor := tensor_in(end)) else end for end in ends))


def _looked_up(run: Run, table: Any, index: NdArray) -> Any:
    """The entry of a table of numbers at an index that the network has computed."""
    if isinstance(table, dict):
        table = (
            [table[key] for key in range(len(table))] if table.keys() == set(range(len(table))) else [None]
        )
    parts = run.leaves(list(table))
    if run.has_unknown(parts):
        return run.derived("a table", [table, index])
    if not all(isinstance(part, int | float | list | tuple | Tensor | NdArray) for part in parts):
        return run.unknown("a table of actions", "holds other things than numbers", [index])
    entry = get_item(run, NdArray(tensors.from_data(run, list(table), None, "float32")), index)
    if isinstance(entry, NdArray) and isinstance(table[0], list | tuple):
        return tensors.as_list(run, entry.tensor)
    return entry.tensor if isinstance(entry, NdArray) and isinstance(table[0], Tensor) else entry


def _unknown_item(run: Run, owner: Unknown, key: Any) -> Any:
    if type(key) is int and key < 0 and type(count := length(run, owner)) is int:
        key += count
    if isinstance(key, slice) and owner.name and is_key(run, key) and not run.is_acting:
        return list(iterate(run, owner))[key]
    if type(key) in (int, str):
        return part_of(run, owner, f".{key}" if isinstance(key, str) else f"[{key}]")
    return run.derived("a subscript", [owner, key], is_pure=True, aliases=owner.aliases)


def part_of(run: Run, owner: Unknown, suffix: str) -> Any:
    """An attribute or an item of an unknown."""
    key, member = owner.key + suffix, (owner, suffix[1:])
    if owner.name and key not in run.stand_ins:
        cause = owner.causes[0]._replace(name=owner.name + suffix)
        return run.named(key, cause, aliases=owner.aliases, member=member)
    part = Unknown(key, owner.causes, aliases=owner.aliases, member=member)
    part.is_random, part.is_learned, part.is_statistic = owner.is_random, owner.is_learned, owner.is_statistic
    return run.current(part)


def set_item(run: Run, owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, Instance) and (method := run.special_method(owner, "__setitem__")):
        run.call(method, [key, value])
    elif (tensor := tensor_in(owner)) is not None:
        source = _as_read_first(owner, tensor_in(value) or value)
        if isinstance(value, list | tuple) and not run.has_unknown(value):
            source = arrays.as_tensor(run, value)
        tensors.apply(
            run, "an assignment_", subscripts.set_item, [tensor, _index(run, owner, key), source], {}
        )
    elif isinstance(owner, list | dict) and is_key(run, key):
        run.native(
            operator.setitem, owner, key, list(iterate(run, value)) if isinstance(key, slice) else value
        )
    elif isinstance(owner, list) and tensor_in(key) and _holds_numbers(run, [*owner, value]):
        array = NdArray(tensors.from_data(run, owner, None if type(value) is int else "float32", "float32"))
        set_item(run, array, key, value)
        is_known = run.current(array) is array
        owner[:] = tensors.as_list(run, array.tensor) if is_known else [run.current(array)] * len(owner)
    elif isinstance(owner, Unknown) and type(key) in (int, str):
        run.stand_ins[owner.key + (f".{key}" if isinstance(key, str) else f"[{key}]")] = value
        run.spoil(owner, run.derived("an assignment", [owner, value]))
    else:
        run.spoil(
            owner,
            run.derived("an assignment", [key, value, owner if isinstance(owner, Unknown) else MISSING]),
        )


def _holds_numbers(run: Run, items: list[Any]) -> bool:
    return all(isinstance(item, int | float) or getattr(item, "is_number", False) for item in items)
