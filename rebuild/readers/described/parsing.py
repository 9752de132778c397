"""Reads a descriptor's text, and says where it is wrong and what was probably meant."""

import difflib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from msgspec import inspect

from rebuild import limits
from rebuild.bundle import VERSION, remove_marks
from rebuild.containers.archive import read_file
from rebuild.containers.records import describe
from rebuild.errors import BundleError, CheckpointError
from rebuild.readers.described.form import DescribedPolicy

_EXAMPLE = '{"inputs": [{"shape": [4]}], "nodes": [{"op": "linear", "layer": "model.0"}, {"op": "tanh"}]}'
_NEAREST = 4


class Mistake(Exception):
    """Something wrong at one place in a descriptor, such as `nodes[2].inputs[1]`."""

    def __init__(self, where: str, problem: str, advice: str = "") -> None:
        self.where, self.problem, self.advice = where, problem, advice

    def in_file(self, path: Path) -> BundleError:
        place = f"{path}, {self.where}" if self.where else str(path)
        return BundleError(
            f"{place}: {self.problem.rstrip('.')}.", self.advice or f"A descriptor looks like {_EXAMPLE}."
        )


def nearest(name: str, known: Iterable[str]) -> list[str]:
    """The few known names most like `name`. Those that only add a prefix, as nesting does, come first."""
    known, name = list(dict.fromkeys(known)), name[:200]
    longer = [other for other in known if other.endswith((f".{name}", f"/{name}"))]
    short = [other for other in known[:5000] if len(other) < 200]
    alike = difflib.get_close_matches(name, short, _NEAREST, 0)
    return list(dict.fromkeys(longer + alike))[:_NEAREST]


def parse(path: Path) -> DescribedPolicy:
    try:
        # Given bytes, json sees to a byte-order mark, and to the UTF-16 that PowerShell writes.
        data = json.loads(
            read_file(path, limits.DESCRIPTOR_BYTES),
            object_pairs_hook=_without_repeats,
            parse_constant=_not_a_number,
        )
        # 1e999 and half of a surrogate pair are read without complaint, and no bundle could hold them.
        json.dumps(data, allow_nan=False, ensure_ascii=False).encode()
    except CheckpointError as error:
        raise BundleError(error.problem, "--architecture takes the path of a JSON descriptor.") from None
    except (ValueError, RecursionError) as error:
        advice = 'JSON allows no comma after the last item, and no comments but a "comment" field.'
        raise BundleError(f"{path} is not valid JSON: {error}.", advice) from None
    if isinstance(data, dict) and type(data.get("version")) is int and data["version"] > VERSION:
        raise Mistake("version", f"{describe(data['version'])} is newer than {VERSION}", "Upgrade rebuild.")
    remove_marks(data)
    try:
        descriptor = msgspec.convert(data, DescribedPolicy)
    except msgspec.ValidationError as error:
        raise _explained(str(error), data) from None
    if len(descriptor.nodes) > limits.NODES:
        raise Mistake("nodes", f"there are more than {limits.NODES:,}, which is the limit")
    return descriptor


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise Mistake("", f"an object has the field {key!r} twice", "Remove one of the two.")
        fields[key] = value
    return fields


def _not_a_number(word: str) -> NoReturn:
    raise Mistake("", f"{word} is not JSON", 'Infinity is written "inf" or "-inf", with the quotes.')


def _explained(message: str, data: Any) -> Mistake:
    """msgspec's message, with the names that would have been right."""
    problem, at, where = message.rpartition(" - at `$")
    problem, where = (problem, where.strip(".`")) if at else (message, "")
    wrong = re.fullmatch(
        r"(Object contains unknown field|Invalid value|Invalid enum value) [`'](.*)[`']", problem
    )
    if not wrong:
        return Mistake(where, problem[0].lower() + problem[1:])
    steps = [int(step) if step.isdecimal() else step for step in re.findall(r"\w+", where)]
    known = _known_names(inspect.type_info(DescribedPolicy), data, steps)
    if "field" in wrong[1]:
        where, problem = f"{where}.{wrong[2]}".lstrip("."), "there is no such field"
    else:
        problem = f"there is no {steps[-1] if isinstance(steps[-1], str) else 'value'} {wrong[2]!r}"
    advice = f"The nearest are: {', '.join(nearest(wrong[2].lower(), known))}." if known else ""
    return Mistake(where, problem, advice)


def _known_names(kind: inspect.Type, data: Any, steps: list[str | int]) -> list[str]:
    """The fields of the object, or the choices for the value, that `steps` lead to."""
    kinds = list(kind.types) if isinstance(kind, inspect.UnionType) else [kind]
    structs = [one for one in kinds if isinstance(one, inspect.StructType)]
    if isinstance(data, dict) and structs:
        tag = structs[0].tag_field
        if steps == [tag]:
            return [str(struct.tag) for struct in structs]
        struct = next(one for one in structs if tag is None or one.tag == data.get(tag, one.tag))
        fields = {field.encode_name: field.type for field in struct.fields}
        return _known_names(fields[str(steps[0])], data[steps[0]], steps[1:]) if steps else list(fields)
    if steps:
        items = [one.item_type for one in kinds if isinstance(one, inspect.VarTupleType)]
        return _known_names(items[0], data[steps[0]], steps[1:]) if items else []
    return [str(value) for one in kinds if isinstance(one, inspect.LiteralType) for value in one.values]
