"""A module that takes a tensordict: how to call it, trace it, and compare a graph with it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torchrl import data as specs
from torchrl.envs.utils import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode

from rebuild.bundle import Bundle, Provenance
from rebuild.checking import comparison
from rebuild.checking.actors import Carrying, Outputs, Step
from rebuild.doubts import Doubt
from rebuild.errors import UnsupportedError
from rebuild.graph import ops, ports
from rebuild.graph.graph import Graph
from rebuild.graph.ports import ACTION, Type
from rebuild.graph.values import Value, sources_of
from rebuild.live import verdicts
from rebuild.live.torchrl import one_hot
from rebuild.live.torchrl.environments import IS_INIT, InputSpec, space_of
from rebuild.live.torchrl.episodes import Episode
from rebuild.live.torchrl.frames import CatFrames
from rebuild.live.torchrl.keys import can_be_split, state_keys
from rebuild.live.torchrl.transforms import STOCK_PACKAGES, as_keys, ignores_keys, is_custom
from rebuild.options import Options
from rebuild.passes.simplify import simplify
from rebuild.readers.common.infinite_variance import zero_infinite_variance
from rebuild.readers.common.keys import Key, shown
from rebuild.readers.torchrl.action_key import ActionKey
from rebuild.readers.torchrl.distributions import ONE_HOT, note_exploration
from rebuild.readers.torchrl.flow import Flow, ShapeHint
from rebuild.tracing.refusals import running_our_code, running_their_code
from rebuild.tracing.torch.modules import device_of, evaluating, is_patched
from rebuild.tracing.torch.tracer import Tracer

TensorsByKey = Mapping[Key, torch.Tensor]

_ROWS = 64
_ADVICE = "Check that env=, example= or --obs-shape gives it all the entries that it reads, in their shapes."
MASKS = ("action_mask", "mask")
_SAMPLED = (
    "Normal", "IndependentNormal", "TanhNormal", "Categorical", "OneHotCategorical", "MaskedCategorical",
    "MaskedOneHotCategorical",
)  # fmt: skip
_EXTRA = {"scores": one_hot.SCORES, "mean": ("loc",), "log_std": ("scale",), "value": ("state_value",)}


class LivePolicy:
    def __init__(self, module: Any, action: ActionKey, input_spec: InputSpec, options: Options) -> None:
        self._module, self._input_spec, self._options = module, input_spec, options
        self._choice, self._action = action, action.key
        self._reads, self._states = as_keys(module.in_keys), state_keys(module)
        self._tracer = Tracer(device_of(module) or "cpu")
        self._flow = Flow(options)
        """The flow that made the latest graph."""
        self._is_traced = False
        self._episode: Episode | None = None
        """Runs the transforms in place of the input spec, for the last comparison."""

    def extract(
        self,
        read: Callable[[], Bundle],
        provenance: Provenance,
        guess: Callable[[str], None],
        frames: CatFrames | None = None,
    ) -> Bundle:
        """The policy's bundle, read or else traced. `read` must pass its flow to `write_transforms`.

        `guess` fills in the input spec before a trace, and is told why the policy could not be read.
        """
        bundle = self._read_or_trace(read, provenance, guess)
        if frames:
            bundle, self._flow = frames.build_in(bundle, self._flow, self._action[:-1])
            self._input_spec = frames.rejoined(self._input_spec)
        doubts = [*self._check_episode(bundle.graph, bool(frames)), *self._check_is_choice(bundle.graph)]
        return replace(bundle, doubts=(*bundle.doubts, *doubts))

    def _read_or_trace(
        self, read: Callable[[], Bundle], provenance: Provenance, guess: Callable[[str], None]
    ) -> Bundle:
        refusal = ""

        def read_if_stock() -> Bundle:
            nonlocal refusal
            try:
                if is_patched(self._module, own_hooks=STOCK_PACKAGES):
                    raise UnsupportedError("The policy has hooks or replaced methods.")
                return read()
            except UnsupportedError as error:
                refusal = error.problem
                raise

        def trace() -> Bundle:
            guess(refusal)
            with running_their_code(_ADVICE), _always_projecting(self._module):
                return self._trace(provenance)

        # Only a trace has the tensordict that an inverse is given, with a one-hot action as it is.
        if inverse := self._input_spec.inverse:
            try:
                with self._deterministic():
                    return verdicts.checked(trace(), self._check)
            except UnsupportedError as error:
                self._input_spec.inverse, self._is_traced = None, False
                self._input_spec.notes.doubt(
                    "wrappers",
                    f"The environment changes the action with {', '.join(inverse.names)}, which cannot be "
                    f"built in, so the export gives the action as it is before. {error.problem}",
                    "Write that step so that it can be traced: with no randomness, memory or branch.",
                )
        with self._deterministic():
            return verdicts.read_or_trace(read_if_stock, trace, self._check)

    def _check_episode(self, graph: Graph, has_frames: bool) -> list[Doubt]:
        """The trace saw one step, and no CatFrames. This compares with all transforms, from a reset on."""
        transforms = self._input_spec.transforms
        own = [type(step).__name__ for step in transforms if is_custom(step) or ignores_keys(step)]

        def compare(resets: bool) -> None:
            self._episode = Episode(transforms, resets)
            with self._deterministic():
                self._check(graph)

        try:
            if own or has_frames:
                compare(resets=True)
        except UnsupportedError as error:
            if not own:
                raise
            if has_frames:
                compare(resets=False)
            seen = (
                f"The environment's {', '.join(own)} does not treat an episode's first observation as it "
                f"does the later ones, and the export treats all alike. {error.problem}"
            )
            advice = (
                "Give the transform a `_reset` that does what its step does, and keeps nothing. Or pass "
                "example= in place of env=, and the export takes the observation as it is after them."
            )
            return [Doubt("wrappers", seen, advice)]
        return []

    def _check_is_choice(self, graph: Graph) -> list[Doubt]:
        spec, action = self._spec(), graph.action
        if type(spec) is not specs.Categorical or action.shape != (*spec.shape, spec.space.n):
            return []
        if self._options.head in ("argmax", "none"):
            return []
        seen = f"The action's spec is one of {spec.space.n} choices, and the policy gives a score for each."
        advice = "Pass --head argmax, or give the whole policy, with its ProbabilisticActor or QValueModule."
        return [Doubt("output", seen, advice)]

    def write_transforms(self, flow: Flow) -> None:
        """Put the environment's transforms, traced, in front of a policy that a reader is about to read."""
        self._begin(flow)
        keys = [key for key in self._input_spec.transformed if key != IS_INIT]
        if not keys:
            return
        with running_their_code(_ADVICE):
            stand_ins, results = self._traced(lambda tensors: self._transformed(tensors, keys), {})
        raw = {key: flow.entry(key) for key in stand_ins}

        def compute(result: Value, used: list[Key], hint: ShapeHint) -> list[Value]:
            return simplify([result], {stand_ins[key]: raw[key].get(ShapeHint()) for key in used})

        for key, result in zip(keys, results, strict=True):
            used = [key for key, stand_in in stand_ins.items() if stand_in in sources_of([result])]
            flow.write([key], [raw[key] for key in used], functools.partial(compute, result, used))

    @contextlib.contextmanager
    def _deterministic(self) -> Iterator[None]:
        inverse = self._input_spec.inverse
        with (
            evaluating(self._module, *self._input_spec.transforms, *(inverse.transforms if inverse else ())),
            set_exploration_type(ExplorationType.DETERMINISTIC),
            set_recurrent_mode(False),
        ):
            yield

    def _begin(self, flow: Flow) -> None:
        self._flow = flow
        flow.notes.built_in += [type(transform).__name__ for transform in self._input_spec.transforms]
        known = self._input_spec.notes
        flow.notes.specific += known.specific
        flow.notes.doubts += known.doubts
        flow.notes.not_seen = known.not_seen

    def _transformed(self, tensors: TensorsByKey, keys: Sequence[Key]) -> list[torch.Tensor]:
        data = self._input_spec.tensordict(tensors, 1)
        return [data.get(key) for key in keys]

    def _call(self, tensors: TensorsByKey, rows: int = 1, starts: bool = False) -> Any:
        if self._episode:
            data = self._episode(self._input_spec.raw_tensordict(tensors, rows), starts)
        else:
            data = self._input_spec.tensordict(tensors, rows)
        # An export has no such input: its caller zeroes the state instead.
        for key in {IS_INIT, *(key for key in self._reads if key[-1:] == IS_INIT)}:
            shape = (*self._input_spec.groups.get(key[:-1], ()), 1)
            data.set(key, torch.full((rows, *shape), starts, device=self._tracer.device))
        module = self._module
        if set(self._reads) - set(as_keys(data.keys(True))) - set(self._states) and can_be_split(module):
            # What is missing may be for a critic in the same sequence.
            with contextlib.suppress(AttributeError, ValueError):
                module = module.select_subsequence(out_keys=[self._action, *self._states.values()])
        data = module(data)
        inverse = self._input_spec.inverse
        return data.set(self._action, inverse(data)) if inverse else data

    def _next_state(self, data: Any) -> dict[Key, torch.Tensor]:
        """The next state, by the keys that it is read from. A module may write undeclared "next" keys."""
        written = as_keys(data.keys(True, True))
        states = {key[1:]: key for key in written if key[0] == "next" and key[1:] in self._reads}
        return {read: data.get(write) for read, write in (states | self._states).items() if write in written}

    def _fillers(self, rows: int) -> dict[Key, torch.Tensor]:
        """Every entry of the input spec as zeros, or as True if it holds bools."""
        dtypes, device = self._input_spec.dtypes, self._tracer.device
        return {
            key: torch.full((rows, *entry.shape), dtypes[key] == torch.bool, dtype=dtypes[key], device=device)
            for key, entry in self._input_spec.entries.items()
            if key[-1:] != IS_INIT
        }

    def _traced(
        self, function: Callable[[TensorsByKey], list[torch.Tensor]], state: TensorsByKey
    ) -> tuple[dict[Key, Value], list[Value]]:
        """Stand-ins for all entries, as only the trace shows which are used, and the unbatched results."""
        examples = {key: tensor.cpu().numpy() for key, tensor in {**self._fillers(1), **state}.items()}
        stand_ins = {key: Value(Type("float32", example.shape[1:])) for key, example in examples.items()}
        results = self._tracer.trace(
            lambda *tensors: function(dict(zip(examples, tensors, strict=True))),
            list(stand_ins.values()),
            list(examples.values()),
        )
        return stand_ins, [result.reshape(*result.shape[1:]) for result in results]

    def _trace(self, provenance: Provenance) -> Bundle:
        self._is_traced, input_spec, group = True, self._input_spec, self._action[:-1]
        inverse = input_spec.inverse
        first = self._call(self._fillers(1))
        state = {key: torch.zeros_like(tensor) for key, tensor in self._next_state(first).items()}
        available = self._available(first) if not self._options.sample or self._samples() else {}
        names = list(self._options.chosen_outputs(available, "This policy", "log_std" not in available))
        stand_ins, results = self._traced(lambda tensors: self._outputs(tensors, names, list(state)), state)
        if sizes := self._one_hot_sizes(first, results[0]):
            with running_our_code():
                results[0] = one_hot.traced_indices(results[0], sizes)
        used = [key for key, stand_in in stand_ins.items() if stand_in in sources_of(results)]
        mask = self._mask([key for key in used if key not in state])
        observed = [key for key in used if key != mask and key not in state]
        if undeclared := [key for key in observed if key in input_spec.left_raw and key not in self._reads]:
            problem = f"The policy reads {shown(undeclared[0])}, which is not among its in_keys."
            raise UnsupportedError(problem, "Add it there, so that its transforms are built in.")
        if not observed:
            raise UnsupportedError("The policy's action depends on no observation.", _ADVICE)

        flow = Flow(replace(self._options, obs_shape=None), input_spec.entries)
        self._begin(flow)
        flow.notes.built_in.append("the policy's own code, traced")
        flow.notes.built_in += [f"the inverse of {name}" for name in inverse.names] if inverse else []
        self._choice.tell(flow.notes)
        classes = (type(part).__name__ for part in self._module.modules())
        flow.notes.specific += note_exploration(classes, self._options)
        if sizes:
            flow.notes.built_in.append(ONE_HOT)
        flow.name_inputs(map(flow.entry, observed), group)
        hint = ShapeHint(layout="chw" if self._options.channels_last else None)
        inputs = {key: flow.entry(key).get(hint) for key in observed}
        inputs |= {mask: flow.mask(mask, stand_ins[mask].shape)} if mask else {}
        inputs |= {key: flow.builder.state(*stand_ins[key].shape) for key in state}
        action, *rest = simplify(results, {stand_ins[key]: value for key, value in inputs.items()})
        for key, update in zip(state, rest[len(names) :], strict=True):
            flow.builder.update(inputs[key], update)
        graph = flow.builder.finish(action, self._space(action, sizes), dict(zip(names, rest, strict=False)))
        return flow.notes.bundle(zero_infinite_variance(graph, flow.notes), provenance)

    def _samples(self) -> bool:
        """Whether the action is drawn by a stock distribution from its entries, as they are."""
        for part in self._module.modules():
            if "distribution_class" in vars(part) and self._action in as_keys(part.out_keys):
                kind = part.distribution_class
                names = dict(zip(part.dist_keys, as_keys(part.in_keys), strict=True))
                is_stock = kind.__module__.startswith(("torch.", *STOCK_PACKAGES))
                is_plain = all(name == key[-1] for name, key in names.items() if name != "mask")
                fits = is_stock and kind.__name__ in _SAMPLED and is_plain and "probs" not in names
                return fits and not part.distribution_kwargs.get("tanh_loc")
        return False

    def _outputs(
        self, tensors: TensorsByKey, names: Sequence[str], carried: Sequence[Key]
    ) -> list[torch.Tensor]:
        data = self._call(tensors)
        state = self._next_state(data)
        extra = self._extra_outputs(tensors, data, names)
        return [data.get(self._action), *extra, *(state[key] for key in carried)]

    def _extra_outputs(
        self, tensors: TensorsByKey, data: Any, names: Sequence[str], starts: bool = False
    ) -> list[Any]:
        results = {name: data.get(key) for name, key in self._available(data).items()}
        if "scores" in names and (mask := self._mask(list(tensors))):
            # A QValueModule overwrites the scores with the masked ones.
            unmasked = self._call({**tensors, mask: torch.ones_like(tensors[mask])}, len(data), starts)
            results["scores"] = unmasked.get(self._available(data)["scores"])
        return [results[name].log() if name == "log_std" else results[name] for name in names]

    def _available(self, data: Any) -> dict[str, Key]:
        present, group = as_keys(data.keys(True, True)), self._action[:-1]
        keys = ((name, (*group, last)) for name, lasts in _EXTRA.items() for last in lasts)
        return {name: key for name, key in keys if key in present}

    def _mask(self, keys: Sequence[Key]) -> Key | None:
        masks = ((*group, name) for name in MASKS for group in (self._action[:-1], ()))
        dtypes = self._input_spec.dtypes
        return next((key for key in masks if key in keys and dtypes.get(key) == torch.bool), None)

    def _spec(self) -> Any:
        if self._input_spec.inverse:
            return self._input_spec.inverse.spec
        for composite in (self._input_spec.actions, getattr(self._module, "spec", None)):
            if isinstance(composite, specs.Composite) and self._action in as_keys(composite.keys(True, True)):
                return composite[self._action]
        return None

    def _scores(self, data: Any) -> Any:
        key = self._available(data).get("scores")
        return key and data.get(key)

    def _one_hot_sizes(self, data: Any, traced: Value) -> list[int]:
        """The lengths of the one-hot vectors that make up the action. Empty for any other action."""
        spec, action, scores = self._spec(), data.get(self._action), self._scores(data)
        if isinstance(spec, specs.MultiOneHot):
            return [int(size) for size in spec.nvec]
        sizes = list(action.shape[-1:])
        if spec is not None:
            return sizes if isinstance(spec, specs.OneHot) else []
        # A single 1 may be chance, so the trace must show a choice too. The comparison then tests every row.
        is_scored = scores is not None and scores.shape == action.shape
        with running_our_code():
            fits = is_scored and traced.rank and one_hot.picks_the_best(traced)
            return sizes if fits and (one_hot.indices(action, sizes, scores) >= 0).all() else []

    def _space(self, action: Value, sizes: Sequence[int]) -> ports.Space | None:
        if sizes:
            many = tuple(sizes) * (action.size // len(sizes))
            return ports.Discrete(sizes[0]) if len(sizes) == 1 else ports.MultiDiscrete(many)
        spec = self._spec()
        return space_of(spec) if spec is not None and tuple(spec.shape) == action.shape else None

    def _check(self, graph: Graph) -> bool:
        """Compare over a short episode. Each side keeps its own state, whose layout then does not matter."""
        flow, device = self._flow, self._tracer.device
        keys = [*(flow.input_keys()[port.name] for port in graph.observations), *flow.masks]
        # A reader's further outputs follow the library's distributions, which the tensordict does not show.
        names = [port.name for port in graph.outputs if port.name in _EXTRA and self._is_traced]
        # Further outputs take a second call, which would be a further step of an episode.
        names = [] if self._episode else names

        def act(feeds: Step, state: TensorsByKey | None) -> tuple[Outputs, TensorsByKey]:
            rows, starts = len(feeds[0]), state is None
            tensors = {**self._fillers(rows), **(state or {})}
            for key, feed in zip(keys, feeds, strict=False):
                op = flow.inputs[key].op if key in flow.inputs else None
                axes = op.axes if isinstance(op, ops.Transpose) else range(feed.ndim - 1)
                batch = torch.tensor(feed, device=device)
                tensors[key] = batch.permute(0, *(axis + 1 for axis in axes)).contiguous()
            data = self._call(tensors, rows, starts)
            state = self._next_state(data)
            if state and not graph.state:
                raise UnsupportedError(f"The policy carries {shown(next(iter(state)))} from step to step.")
            action = one_hot.as_exported(graph.action, data.get(self._action), self._scores(data))
            results = [action, *self._extra_outputs(tensors, data, names, starts)]
            outputs = zip([ACTION, *names], results, strict=True)
            return {name: result.cpu().numpy() for name, result in outputs}, state

        return comparison.check_episode(graph, Carrying(act, lambda rows: None), _ROWS)


@contextlib.contextmanager
def _always_projecting(module: Any) -> Iterator[None]:
    """With safe=True, an output is projected onto its spec if it lies outside. That is a branch on the data,
    and a needless one, as projecting leaves any other output as it is."""
    with contextlib.ExitStack() as patches:
        if any(getattr(part, "safe", False) for part in module.modules()):
            for kind in (specs.Bounded, specs.Categorical):
                patches.enter_context(mock.patch.object(kind, "is_in", lambda spec, value: False))
            # OneHot projects by sampling, so a deterministic policy's output is inside already.
            patches.enter_context(mock.patch.object(specs.OneHot, "is_in", lambda spec, value: True))
        yield
