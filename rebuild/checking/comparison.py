"""Compares a graph with the live object or the file that it was made from, on inputs that neither has seen.

They are typical, across the space or at its bounds, with more if the action hardly varies on those. Then come
round ones, which lie at jumps, and last those in which the graph finds an index out of range.
"""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rebuild.checking import agreement, jumps, samples
from rebuild.checking.actors import Actor, Outputs
from rebuild.checking.domain import domain_of
from rebuild.checking.samples import ENOUGH
from rebuild.compose import ordering
from rebuild.errors import UnsupportedError, blaming
from rebuild.graph import reference
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, Array, Input, Output

Oracle = Callable[[Sequence[Array]], Mapping[str, Array]]
"""The source's outputs by name, for one batch of each of the graph's inputs, which include any state."""

_MOST_ELEMENTS = 1 << 25
_STEPS = 4
_REAL_EXAMPLE = "Check its weights, and give a real observation as the example."
_AT_A_JUMP = (
    "Such inputs lie right at a jump of `//`, `%`, `floor` or a comparison, where float64 or a fused step "
    "such as `lerp` can fall on the other side. Use plain float32, or move the jump off the round numbers."
)
_KEEP_INSIDE = "Clip the index to its range inside the policy. If it is clipped, please report this."


@dataclass(frozen=True)
class Source:
    """What a graph was made from, as far as that changes the comparison or its words."""

    name: str
    differs: str
    """The start of a refusal, with `{}` for the name of an output."""
    advice: str
    takes_float64: Collection[int] = ()
    """The places of the inputs that the source takes in float64."""
    may_drop_nan: bool = False
    """Whether the source is free to turn NaN into a number, as a runtime's Relu or Clip is."""
    has_hidden_steps: bool = True
    """Whether the source may have a jump that the graph lacks. If not, smooth graphs need few round rows."""


LIVE = Source(
    "the live policy",
    "The rebuilt {} differs from the live one",
    "Look for a step that a trace cannot see or float32 cannot follow: randomness, a change from "
    "call to call, an overridden predict, or float64.",
)


class NoActionError(UnsupportedError):
    """The policy has no action for the inputs that were drawn, so nothing could be compared."""


def check(
    graph: Graph, oracle: Oracle, rows: int, examples: Sequence[Array] = (), source: Source = LIVE
) -> bool:
    """Refuse the policy unless they agree, and tell whether a wrong graph would have been likely to fail.

    `examples` are the user's batches of one, for the first inputs.
    """
    wide = {*source.takes_float64, *(at for at, x in enumerate(examples) if x.dtype == np.float64)}
    comparison = _Comparison(graph, oracle, replace(source, takes_float64=wide))
    feeds = comparison.inputs(rows, examples)
    actions = comparison.compare(feeds)[0]
    if not (source.has_hidden_steps or jumps.has_jumps(graph)):
        feeds = [feed[:ENOUGH] for feed in feeds]
    for batch in jumps.round_batches(graph, feeds):
        comparison.compare_at_jumps(comparison.answerable(batch, feeds))
    comparison.ask_about([x[None] for x in row] for row in comparison.out_of_range)
    return is_informative(graph, actions)


def check_episode(graph: Graph, actor: Actor, rows: int) -> bool:
    """`check` over the first steps of an episode. If the graph has no state, each batch is a new episode."""

    def from_a_reset(feeds: Sequence[Array]) -> Outputs:
        actor.reset(len(feeds[0]))
        return actor.step(list(feeds))

    if graph.state is None:
        return check(graph, from_a_reset, rows)
    comparison = _Comparison(graph, lambda feeds: actor.step(list(feeds[:-1])), LIVE, keeps_state=True)
    *feeds, state = comparison.inputs(rows)
    with _blaming_the_source():
        actor.reset(len(state))
    state, actions = np.zeros_like(state), []
    for step in range(_STEPS):
        action, *_, state = comparison.compare([*(np.roll(feed, step, 0) for feed in feeds), state])
        actions.append(action)
    # A jump that falls the other way leaves the two in different states, so this is the last comparison.
    mixed = jumps.round_batch(graph, [*feeds, state])
    state = comparison.compare_at_jumps(comparison.answerable([*mixed[:-1], state], [*feeds, state]))[-1]
    # Every episode gets the refused observation, since one fault would stop the whole batch.
    batches = ([*(np.stack([x] * len(state)) for x in row[:-1]), state] for row in comparison.out_of_range)
    comparison.ask_about(batch for batch in batches if domain_of(graph, batch).out_of_range.all())
    return is_informative(graph, np.concatenate(actions))


def is_informative(graph: Graph, actions: Array) -> bool:
    """Whether agreement on these actions is evidence, since a wrong policy would hardly give them."""
    return bool(agreement.informative_rows(graph.action, actions).sum() >= ENOUGH)


def proves_little(other: str) -> str:
    """What to say of a comparison with `other` that was not informative."""
    return (
        "The action was the same, or at its bounds, on nearly every input that was tried, so the comparison "
        f"with {other} shows little. Compare the two on real observations."
    )


class _Comparison:
    def __init__(self, graph: Graph, oracle: Oracle, source: Source, keeps_state: bool = False) -> None:
        self._graph, self._oracle, self._source, self._keeps_state = graph, oracle, source, keeps_state
        self.out_of_range: list[Sequence[Array]] = []
        """The rows that were left out because the graph refuses an index in them."""

    def inputs(self, rows: int, examples: Sequence[Array] = ()) -> list[Array]:
        """Fresh feeds, with only the rows for which the graph has a result."""
        graph, rng = self._graph, np.random.default_rng(0)
        rows = min(rows, max(16, _MOST_ELEMENTS // graph.elements))
        feeds = samples.sample_inputs(graph, rows, rng)
        for port, feed in zip(graph.inputs, feeds, strict=True):
            if port.space is None and not port.is_discrete:
                # Rows at made-up bounds are full of ties, which a library may break in any order.
                feed *= rng.uniform(0.9, 1, feed.shape)
        for port, feed, example in zip(graph.inputs, feeds, examples, strict=False):
            # With no space to go by, only the example shows where real observations lie.
            feed[::2] = _around(port, example.reshape(port.shape), len(feed[::2]), rng)
        answered, problem = self._screen(feeds)
        if answered.sum() < min(ENOUGH, rows):
            if not self._keeps_state:
                self.ask_about([x[None] for x in row] for row in self.out_of_range)
            raise NoActionError(
                f"The policy has no action for the inputs that it was to be checked on. {problem}",
                _REAL_EXAMPLE,
            )
        return samples.with_informative_rows(graph, [feed[answered] for feed in feeds], rng)

    def answerable(self, batch: Sequence[Array], spare: Sequence[Array]) -> list[Array]:
        """`batch`, with a row of `spare` in place of each that the graph refuses."""
        answered, _ = self._screen(batch)
        return [np.where(answered, new.T, old.T).T.copy() for new, old in zip(batch, spare, strict=True)]

    def _screen(self, feeds: Sequence[Array]) -> tuple[Array, str]:
        domain = domain_of(self._graph, feeds)
        self.out_of_range += zip(*(feed[domain.out_of_range] for feed in feeds), strict=True)
        return domain.answered, domain.problem

    def ask_about(self, refused: Iterable[Sequence[Array]]) -> None:
        """Refuse the graph if the source has an action for a batch in which the graph finds a bad index.

        NaN is another matter: libraries choose some action among scores that hold it, and exports must not.
        """
        # On a GPU, an index out of range spoils every later call of the process.
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            return
        for feeds in refused:
            if (action := self._asked(feeds).get(ACTION)) is not None and np.isfinite(action).all():
                raise UnsupportedError(
                    f"The rebuilt policy has no action for {_shown(feeds[0][0])}, and {self._source.name} "
                    f"has one. {domain_of(self._graph, feeds).problem}",
                    _KEEP_INSIDE,
                )

    def _asked(self, feeds: Sequence[Array]) -> Mapping[str, Array]:
        """The source's outputs, or none if it rejects the feeds. It may, as it has answered other inputs."""
        try:
            with np.errstate(all="ignore"):
                return self._oracle([feed.copy() for feed in feeds])
        except Exception:
            return {}

    def compare(self, feeds: list[Array]) -> list[Array]:
        """Compare each output that the oracle has, and give the graph's own."""
        with _blaming_the_source():
            expected = self._oracle([feed.copy() for feed in feeds])
        results = reference.run(self._graph, feeds)
        for port, got in zip(self._graph.outputs, results, strict=True):
            if port.name in expected:
                self._compare_output(feeds, port, got, np.asarray(expected[port.name]))
        return results

    def _compare_output(self, feeds: list[Array], port: Output, got: Array, theirs: Array) -> None:
        graph, source = self._graph, self._source
        differs = source.differs.format(port.name)
        if theirs.size != got.size:
            raise UnsupportedError(f"{differs} in its size.", source.advice)
        theirs = theirs.reshape(got.shape)
        if source.may_drop_nan and port.dtype == "float32":
            theirs = np.where(np.isnan(got), got, theirs)
        if not np.isfinite(theirs).any():
            problem = f"The {port.name} of {source.name} is NaN or infinite for every input that was tried."
            raise NoActionError(problem, _REAL_EXAMPLE)
        # A fraction must not be rounded into agreement with an index.
        is_fraction = port.dtype == "int64" and (theirs % 1).any()
        theirs = theirs if is_fraction else theirs.astype(got.dtype)
        result = agreement.compare(graph, feeds, port, got, theirs)
        if result.holds:
            return
        problem = f"{differs} on {result.wrong + result.near_ties} of {result.rows} fresh inputs."
        untied = ~ordering.open_ties(graph, feeds)
        if untied.sum() < ENOUGH and not untied.all():
            raise UnsupportedError(
                f"{problem} Its top-k or sort has ties, whose order is open.", ordering.BREAK_TIES
            )
        if not agreement.compare(graph, [x[untied] for x in feeds], port, got[untied], theirs[untied]).holds:
            raise UnsupportedError(problem, source.advice)

    def compare_at_jumps(self, feeds: list[Array]) -> list[Array]:
        """Compare on round inputs, and give the graph's outputs."""
        results = reference.run(self._graph, feeds)
        wrong = self._jumping_rows(feeds, results)
        if wrong.any() and "jax" in sys.modules and not self._keeps_state:
            # Compiled code fuses and reorders arithmetic. Step by step, JAX rounds as it is written.
            with sys.modules["jax"].disable_jit():
                wrong &= self._jumping_rows(feeds, results)
        if wrong.any():
            raise UnsupportedError(
                f"{self._source.differs.format('result')} on {wrong.sum()} of {len(wrong)} inputs with "
                f"round, equal or zero elements, such as {_shown(feeds[0][wrong.argmax()])}.",
                _AT_A_JUMP,
            )
        return results

    def _jumping_rows(self, feeds: list[Array], results: list[Array]) -> Array:
        graph, wide, wrong = self._graph, self._source.takes_float64, np.zeros(len(feeds[0]), bool)
        expected = self._asked([samples.as_written(x) if at in wide else x for at, x in enumerate(feeds)])
        for port, got in zip(graph.outputs, results, strict=True):
            if port.name in expected:
                theirs = np.reshape(expected[port.name], got.shape)
                wrong |= jumps.unexplained(graph, feeds, port, got, theirs)
        return wrong & ~ordering.open_ties(graph, feeds)


def _blaming_the_source() -> contextlib.AbstractContextManager[None]:
    advice = "It must take any observation of the right shape and type."
    return blaming(UnsupportedError, "The policy failed when it was called", advice)


def _shown(sample: Array) -> str:
    return np.array2string(sample.ravel(), separator=", ", threshold=8, formatter={"all": str})


def _around(port: Input, example: Array, rows: int, rng: np.random.Generator) -> Array:
    """The example itself, then rows in which more and more of its elements are changed."""
    shape, axes = (rows, *port.shape), (rows, *(1,) * len(port.shape))
    changed: Array
    if port.is_discrete:
        changed = rng.integers(min(int(example.min()), 0), int(example.max()) + 1, shape)
    else:
        changed = example * rng.uniform(0.5, 1.5, shape) + 0.1 * rng.standard_normal(shape)
    return np.where(rng.random(shape) < np.linspace(0, 1, rows).reshape(axes), changed, example)
