"""The tuple that Brax's trainers give: the observation's statistics, the policy and perhaps the critic."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rebuild.containers import pickles
from rebuild.containers.arrays import Array, as_array
from rebuild.containers.records import Record, class_name, is_call
from rebuild.containers.source import Source
from rebuild.errors import Advice, Remedy, UnsupportedError
from rebuild.readers.common import flax

DESCRIBE = Advice(
    "Describe the network with --architecture FILE, or give its live policy to `rebuild.extract`.",
    Remedy.DESCRIPTOR,
)
_MSGPACK_TUPLES = (b"\x82\xa10", b"\x83\xa10")
"""How `flax.serialization.to_bytes` starts a tuple of two or three."""
_STATISTICS = {"mean", "std", "count", "summed_variance"}


class Saved(NamedTuple):
    source: Source
    statistics: Mapping[str, Any]
    policy: Any
    """A Flax module's variables or, for ARS, one matrix."""
    has_critic: bool

    @property
    def is_recent(self) -> bool:
        """Whether Brax 0.14 or later wrote it."""
        return "std_eps" in self.statistics

    def moment(self, name: str) -> dict[str | None, Array]:
        """The mean or the deviation of each entry of the observation. A plain one is under None."""
        entries = flax.branches(saved := self.statistics[name])
        if entries is None:
            return {None: as_array(saved, name)}
        return {key: as_array(entry, name) for key, entry in entries.items() if flax.branches(entry) is None}


def find(source: Source) -> Saved | None:
    if source.orbax is not None:
        tree = source.orbax.tree
    elif source.head.startswith(_MSGPACK_TUPLES) or _starts_with_statistics(source.head):
        tree = source.tree
    else:
        return None
    match dict(zip("0123", tree, strict=False)) if isinstance(tree, tuple | list) else tree:
        case {"0": statistics, "1": policy, **others} if _fields(statistics).keys() >= _STATISTICS:
            _require_stock(statistics, "brax.training.acme.running_statistics", "RunningStatisticsState")
        case _:
            return None
    unknown_statistics = _fields(statistics).keys() - {*_STATISTICS, "std_eps", "mode"}
    extra = sorted(map(str, (others.keys() - {"2"}) | unknown_statistics))
    if is_pair := "policy" in _fields(policy):
        _require_stock(policy, "brax.training.agents.ppo.losses", "PPONetworkParams")
        extra += map(str, _fields(policy).keys() - {"policy", "value"})
        policy = _fields(policy)["policy"]
    if extra:
        raise UnsupportedError(
            f"{source.path} has the part {extra[0]!r}, which only a fork of Brax saves.", DESCRIBE
        )
    return Saved(source, _fields(statistics), policy, is_pair or "2" in others)


def _starts_with_statistics(head: bytes) -> bool:
    return not {"mean", "count"}.isdisjoint(pickles.leading_names(head)[:3])


def _fields(saved: Any) -> Mapping[Any, Any]:
    return flax.branches(saved) or (saved.attributes if isinstance(saved, Record) else {})


def _require_stock(saved: Any, module: str, name: str) -> None:
    if flax.branches(saved) is None and not is_call(saved, module, name):
        problem = (
            f"The checkpoint holds a {class_name(saved)}, which is not Brax's own and may act otherwise."
        )
        raise UnsupportedError(problem, DESCRIBE)
