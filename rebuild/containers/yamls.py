"""YAML as inert data. Python's tags give the same `Global`s and `Record`s as a pickle does."""

from collections import Counter
from typing import Any, NamedTuple

import yaml

from rebuild import limits
from rebuild.containers.arrays import unboxed
from rebuild.containers.damage import damaged
from rebuild.containers.kinds import file_kind
from rebuild.containers.records import Global, Record
from rebuild.containers.repeats import limit_text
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


class _UniqueKeys(_Inert):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if twice := [key for key, count in Counter(keys).items() if count > 1]:
            raise yaml.MarkedYAMLError(
                problem=f"the key {twice[0]} stands twice", problem_mark=node.start_mark
            )
        return super().construct_mapping(node, deep)


def loads(data: bytes, label: str, has_unique_keys: bool = False) -> Any:
    """`has_unique_keys` is for a file that people write. Of two equal keys, PyYAML takes the last."""
    if file_kind(data) == "lfs pointer":
        raise damaged(label, "YAML file", data)
    try:
        if len(data) <= limits.YAML_BYTES and _is_within_limits(data):
            limit_text(tree := yaml.load(data, _UniqueKeys if has_unique_keys else _Inert), len(data), label)
            return tree
    except (yaml.YAMLError, ValueError, LookupError, TypeError) as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())[:300]
        raise CheckpointError(f"{label} is not valid YAML ({cause}).", "Mend it, or copy it again.") from None
    raise CheckpointError(
        f"{label} is past the limit of {limits.YAML_BYTES:,} bytes, {limits.YAML_VALUES:,} values or "
        f"{limits.NESTING} levels, with its aliases written out."
    )


class _Size(NamedTuple):
    values: int
    characters: int
    depth: int = 0


def _is_within_limits(data: bytes) -> bool:
    """Counts values, text and depth as if every alias were written out, before anything is built."""
    values, characters, deepest = 0, 0, [0]
    anchors: dict[str | None, _Size] = {}
    open_nodes: list[tuple[str | None, _Size]] = []
    for event in yaml.parse(data, _Inert):
        if isinstance(event, yaml.CollectionEndEvent):
            (anchor, start), depth = open_nodes.pop(), deepest.pop() + 1
            anchors[anchor] = _Size(values - start.values, characters - start.characters, depth)
            deepest[-1] = max(deepest[-1], depth)
        elif isinstance(event, yaml.NodeEvent):
            size = _own_size(event, anchors)
            if isinstance(event, yaml.CollectionStartEvent):
                open_nodes.append((event.anchor, _Size(values, characters)))
                deepest.append(0)
                # An alias within its own anchor would never end, and as a merge key PyYAML follows it.
                anchors[event.anchor] = _Size(limits.YAML_VALUES, 0)
            elif isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = size
            values, characters = values + size.values, characters + size.characters
            deepest[-1] = max(deepest[-1], size.depth)
        is_too_deep = len(open_nodes) + deepest[-1] > limits.NESTING
        if values > limits.YAML_VALUES or characters > limits.YAML_BYTES or is_too_deep:
            return False
    return True


def _own_size(event: yaml.NodeEvent, anchors: dict[str | None, _Size]) -> _Size:
    if isinstance(event, yaml.AliasEvent):
        return anchors.get(event.anchor, _Size(1, 0))
    # A tag counts too, since a directive can give a short handle a long prefix.
    tag = (getattr(event, "tag", None) or "").removeprefix(_TAG)
    return _Size(1, len(tag) + len(getattr(event, "value", "")))
