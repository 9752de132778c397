"""YAML as inert data. Python's tags give the same `Global`s and `Record`s as a pickle does."""

from typing import Any

import yaml

from rebuild import limits
from rebuild.containers.arrays import unboxed
from rebuild.containers.damage import damaged
from rebuild.containers.kinds import file_kind
from rebuild.containers.records import Global, Record
from rebuild.errors import CheckpointError

_TAG = "tag:yaml.org,2002:"
_LONGEST_NUMBER = 64


def _construct(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> Any:
    kind, _, dotted = tag.removeprefix(_TAG).partition(":")
    named = Global(*dotted.rpartition(".")[::2])
    if isinstance(node, yaml.ScalarNode):
        # Reading a number in base 60, which YAML has, takes quadratic time.
        if kind == "binary" or (
            kind in ("null", "bool", "int", "float") and len(node.value) < _LONGEST_NUMBER
        ):
            return yaml.SafeLoader.yaml_constructors[_TAG + kind](loader, node)
        return named if kind == "python/name" else node.value
    if isinstance(node, yaml.SequenceNode):
        items = loader.construct_sequence(node, deep=True)
        if dotted:
            return unboxed(Record(named, tuple(items)))
        return tuple(items) if kind == "python/tuple" else items
    entries = loader.construct_mapping(node, deep=True)  # type: ignore[arg-type]
    if kind == "python/object":
        return Record(named, state=entries)
    if dotted:
        return Record(named, tuple(entries.get("args", ())), state=entries.get("state"))
    return set(entries) if kind == "set" else entries


class _Inert(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    yaml_constructors: Any = {}  # noqa: RUF012
    yaml_multi_constructors: Any = {"": _construct}  # noqa: RUF012


def loads(data: bytes, label: str) -> Any:
    if file_kind(data) == "lfs pointer":
        raise damaged(label, "YAML file", data)
    try:
        if len(data) <= limits.YAML_BYTES and _is_within_limits(data):
            return yaml.load(data, _Inert)
    except (yaml.YAMLError, ValueError, LookupError, TypeError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())[:300]
        raise CheckpointError(f"{label} is not valid YAML ({cause}).", "Mend it, or copy it again.") from None
    raise CheckpointError(
        f"{label} is past the limit of {limits.YAML_BYTES:,} bytes, {limits.YAML_VALUES:,} values or "
        f"{limits.NESTING} levels, with its aliases written out."
    )


def _is_within_limits(data: bytes) -> bool:
    """Counts values and depth as if every alias were written out, before anything is built."""
    values, deepest = 0, [0]
    anchors: dict[str | None, tuple[int, int]] = {}
    open_nodes: list[tuple[str | None, int]] = []
    for event in yaml.parse(data, _Inert):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            deepest.append(0)
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start), depth = open_nodes.pop(), deepest.pop() + 1
            anchors[anchor], deepest[-1] = (values - start, depth), max(deepest[-1], depth)
        elif isinstance(event, yaml.NodeEvent):
            size, depth = anchors.get(event.anchor, (1, 0)) if isinstance(event, yaml.AliasEvent) else (1, 0)
            values, deepest[-1] = values + size, max(deepest[-1], depth)
        if values > limits.YAML_VALUES or len(open_nodes) + deepest[-1] > limits.NESTING:
            return False
    return True
