"""Modules that take a tensordict, each as what it writes into the flow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rebuild.compose.activations import log_softmax
from rebuild.containers.records import Global, Record, as_partial, describe
from rebuild.containers.torch_files import SavedTensor, as_tensor
from rebuild.errors import TRUST_CODE, UnsupportedError
from rebuild.graph import ops
from rebuild.graph.ports import Array
from rebuild.graph.values import Value, apply
from rebuild.readers.common.heads import Head
from rebuild.readers.common.keys import Key, as_key, shown
from rebuild.readers.common.notes import refuse_custom
from rebuild.readers.common.torch_modules import Module, kind_of, refuse, tensordict_entries
from rebuild.readers.torchrl import attributes, distributions, heads, networks, recurrent, sequences, specs
from rebuild.readers.torchrl.flow import Entry, Flow, ShapeHint
from rebuild.readers.torchrl.heads import Bounds
from rebuild.readers.torchrl.transforms import TRANSFORMS


@dataclass
class Steps:
    flow: Flow
    heads: dict[Value, Head] = field(default_factory=dict)
    """What is known of the values that are actions."""
    chosen: list[Key] = field(default_factory=list)
    """The keys that a module treated as an action."""

    def run(self, module: Module) -> None:
        if module.kind not in TRANSFORMS and module.kind not in _STEPS:
            refuse(module.cls, "The module")
        if _STEPS.get(module.kind) is not Steps._network:  # A network is checked only if it is needed.
            attributes.check(module)
        if module.kind in TRANSFORMS:
            TRANSFORMS[module.kind](self.flow, module)
        else:
            _STEPS[module.kind](self, module)
        self._run_hooks(module)

    def head_of(self, action: Value) -> Head:
        return self.heads.get(action) or Head(action)

    def _run_hooks(self, module: Module) -> None:
        for hook in module.hooks:
            if kind_of(hook) == "torchrl._forward_hook_safe_action":
                for key, spec in specs.of_outputs(module).items():
                    self._project(key, spec)
            elif isinstance(hook, Record) and kind_of(hook.callee) == "tensordict._OutKeysSelect":
                # Before 0.15 it removes what other modules wrote, too.
                owner = next(part for part in module.walk() if "td_module" not in part.children)
                keys = map(as_key, hook["source"]) if hook.get("source") else self.flow.entries
                self.flow.removed.update(set(keys) - {*owner.in_keys, *map(as_key, hook["out_keys"])})
            else:
                refuse_custom(f"The hook {describe(hook)} on a {module.name}")

    def _project(self, key: Key, spec: Record) -> None:
        def project(x: Value) -> Value:
            return self._record_head(specs.project(self.head_of(x), spec, self.flow.notes))

        if bounds := specs.bounds_of(spec):
            self._note_agents(key, bounds[0])
        # A stack of specs stands for all the entries of a group.
        within = [entry for entry in self.flow.entries if entry[: len(key)] == key]
        for written in [entry for entry in within if entry not in self.flow.removed]:
            self.flow.map(written, written, project, is_view=True)

    def _record_head(self, head: Head) -> Value:
        self.heads[head.action] = head
        return head.action

    def _choose(
        self, key: Key, reads: Sequence[Entry], head: Callable[[ShapeHint], Head], is_view: bool = False
    ) -> None:
        self.chosen.append(key)
        self.flow.write([key], reads, lambda hint: [self._record_head(head(hint))], is_view)

    def _note_agents(self, action: Key, low: SavedTensor | Array | None) -> None:
        """A group's bounds tell its size, where its network is a plain one that takes any number."""
        if len(action) > 1 and low is not None and len(low.shape) > 1:
            self.flow.agents.setdefault(action[:-1], low.shape[-2])

    def _mask_key(self, key: Key) -> Key:
        if key in self.flow.entries:
            raise UnsupportedError(f"The policy computes its own action mask, {shown(key)}.", TRUST_CODE)
        return key

    def _sequence(self, module: Module) -> None:
        sequences.run(self.flow, module, self.run, self._run_hooks)

    def _wrapper(self, module: Module) -> None:
        self.run(module.child("td_module"))

    def _compose(self, module: Module) -> None:
        for part in module.children.get("transforms", module).children.values():
            self.run(part)

    def _exploration(self, module: Module) -> None:
        """Noise and epsilon-greedy choice are left out of a deterministic action."""
        self.chosen += module.out_keys[:1]

    def _network(self, module: Module) -> None:
        flow, reads, writes = self.flow, module.in_keys, module.all_out_keys
        entries, net = [flow.entry(key) for key in reads], module.children.get("module")

        def compute(hint: ShapeHint) -> Sequence[Value]:
            attributes.check(module)
            if net is None:
                refuse_custom(f"The function that a {module.name} wraps to write {shown(writes[0])}")
            networks.check_known(net)
            values = flow.side_by_side(entries, networks.hint_of(net, hint))
            if net.kind != "nn.Identity" and any(
                flow.plain(x, net) in self.heads and x.dtype == "int64" for x in values
            ):
                raise UnsupportedError(
                    f"A {net.name} reads a discrete action, which is not supported.", TRUST_CODE
                )
            if any(value.dtype == "float32" for value in values):
                values = [value.cast("float32") for value in values]
            return networks.forward(net, values)

        for part in net.walk() if net else ():
            if part.kind in networks.MULTI_AGENT:
                flow.agents.update({key[:-1]: part.integer("n_agents") for key in (*reads, *writes)})
        # Only an MLP takes several tensors and goes on with them, and it joins them in a copy.
        is_joined = net is not None and net.kind == "torchrl.MLP" and len(reads) > 1
        if net and entries and not is_joined and networks.overwrites_input(net):
            flow.overwrite(entries[0])
        is_view = net is not None and not is_joined and networks.gives_view(net)
        flow.write(writes, entries, compute, is_view, keeps_type=is_view)

    def _dropout(self, module: Module) -> None:
        self.flow.set(module.out_keys[0], self.flow.entry(module.in_keys[0]))

    def _probabilistic(self, module: Module) -> None:
        cls, settings = _distribution(module)
        writes = module.all_out_keys
        if "log_prob_key" in module.settings:  # Old releases list it among the samples.
            writes = [key for key in writes if key != as_key(module["log_prob_key"])]
        if len(writes) != 1 or kind_of(cls) == "tensordict.CompositeDistribution":
            refuse(cls, "The distribution")
        keys = {name[-1]: key for name, key in zip(module.keys("dist_keys"), module.in_keys, strict=True)}
        mask = self._mask_key(keys.pop("mask")) if "mask" in keys else None
        entries = {name: self.flow.entry(key) for name, key in keys.items()}
        self._note_agents(writes[0], as_tensor(settings.get("low")))
        settings = {name: value for name, value in settings.items() if name not in entries}
        takes_means = "_log_prob_keys" in module.settings
        call = distributions.Call(cls, entries, settings, mask, self.flow, takes_means)
        if module.get("return_log_prob") and (key := module.get("_log_prob_key", module.get("log_prob_key"))):
            self.flow.forbid(as_key(key), f"A module reads the log-probability {shown(as_key(key))}.")
        self._choose(writes[0], call.reads, lambda hint: distributions.deterministic(call), call.gives_view)

    def _q_value(self, module: Module) -> None:
        flow, (action, *others), space = self.flow, module.out_keys, module["action_space"]
        entry, mask_key = flow.entry(module.in_keys[0]), module.get("action_mask_key")
        mask_key = None if mask_key is None else self._mask_key(as_key(mask_key))
        is_distributional = module.kind == "torchrl.DistributionalQValueModule"

        def head(hint: ShapeHint) -> Head:
            supported = ("categorical", "one_hot", *(() if is_distributional else ("mult_one_hot",)))
            if space not in supported or (is_distributional and mask_key):
                masked = " and a mask" if mask_key else ""
                problem = f"A {module.name} with the action space {describe(space)}{masked} is not supported."
                raise UnsupportedError(problem, TRUST_CODE)
            # TorchRL's own are methods, which are pickled as calls of getattr or by their dotted names.
            chooser = module.get("action_func_mapping", {}).get(space)
            if as_partial(chooser) or (isinstance(chooser, Global) and not kind_of(chooser)):
                refuse_custom(f"The function {describe(chooser)} in a {module.name}")
            scores = entry.get(ShapeHint())
            if is_distributional:
                scores = (apply(ops.Exp, scores) * module.array("support").reshape(-1, 1)).sum(-2)
            sizes = module.integers("var_nums") if space == "mult_one_hot" else ()
            if sizes and isinstance(module["var_nums"], int):
                sizes *= scores.shape[-1] // sizes[0]
            mask = flow.mask(mask_key, scores.shape) if mask_key else None
            best = heads.greedy(scores, flow.notes, mask, heads.LOWEST, sizes)
            if space != "categorical":
                return distributions.one_hot(best, flow)
            spec = specs.of_outputs(module).get(action)
            if module.get("strict_shape") == "auto" and spec and specs.shape_of(spec)[-1:] == (1,):
                return best._replace(action=best.action.reshape(*best.action.shape, 1))
            return best

        for key in others:
            flow.forbid(
                key, f"A module reads {shown(key)} after the action was chosen, which is not supported."
            )
        self._choose(action, [entry], head)

    def _log_softmax(self, module: Module) -> None:
        for source, target in zip(module.in_keys, module.out_keys, strict=True):
            self.flow.map(source, target, lambda x: log_softmax(x, -2))

    def _tanh(self, module: Module) -> None:
        def squash(entry: Entry, key: Key) -> None:
            def head(hint: ShapeHint) -> Head:
                x = entry.get(hint)
                low, high = (module.array(f"{'_'.join(key)}_{end}") for end in ("low", "high"))
                bounds = Bounds.of(low, high, x)
                action = heads.squashed(x, bounds, self.flow.notes, bool(module["clamp"]))
                return Head(action, bounds.box, self.head_of(x).extra_outputs)

            self._note_agents(key, module.tensors.get(f"{'_'.join(key)}_low"))
            self._choose(key, [entry], head)

        for entry, key in zip([*map(self.flow.entry, module.in_keys)], module.out_keys, strict=True):
            squash(entry, key)

    def _recurrent(self, module: Module) -> None:
        recurrent.run(self.flow, module)


def _distribution(module: Module) -> tuple[Any, Mapping[str, Any]]:
    """The class and its keywords, which may be in a tensordict so that they move between devices."""
    held = module.children.get("distribution_kwargs")
    saved = held.get("_param_td", held.cls) if held else module["distribution_kwargs"]
    settings = saved if isinstance(saved, dict) else tensordict_entries(saved)
    if settings is None:
        raise UnsupportedError(f"distribution_kwargs in a {describe(saved)} are not supported.", TRUST_CODE)
    cls = module["distribution_class"]
    if (partial := as_partial(cls)) and not partial.args:
        return partial.function, partial.keywords | dict(settings)
    return cls, settings


_STEPS: dict[str, Callable[[Steps, Module], None]] = {
    **dict.fromkeys(
        ("tensordict.TensorDictModule", "torchrl.SafeModule", "torchrl.Actor", "torchrl.ValueOperator"),
        Steps._network,
    ),
    **dict.fromkeys(
        (
            "tensordict.TensorDictSequential", "tensordict.ProbabilisticTensorDictSequential",
            "torchrl.SafeSequential", "torchrl.SafeProbabilisticTensorDictSequential",
            "torchrl.ProbabilisticActor", "torchrl.QValueActor", "torchrl.DistributionalQValueActor",
            "torchrl.ActorValueOperator", "torchrl.ActorCriticOperator", "torchrl.ActorCriticWrapper",
        ),
        Steps._sequence,
    ),
    **dict.fromkeys(
        (
            "tensordict.TensorDictModuleWrapper", "torchrl.EGreedyWrapper", "torchrl.AdditiveGaussianWrapper",
            "torchrl.OrnsteinUhlenbeckProcessWrapper",
        ),
        Steps._wrapper,
    ),
    **dict.fromkeys(
        ("torchrl.EGreedyModule", "torchrl.AdditiveGaussianModule", "torchrl.OrnsteinUhlenbeckProcessModule"),
        Steps._exploration,
    ),
    **dict.fromkeys(sequences.PROBABILISTIC, Steps._probabilistic),
    **dict.fromkeys(("torchrl.QValueModule", "torchrl.DistributionalQValueModule"), Steps._q_value),
    **dict.fromkeys(("torchrl.LSTMModule", "torchrl.GRUModule"), Steps._recurrent),
    "torchrl.DistributionalDQNnet": Steps._log_softmax,
    "torchrl.TanhModule": Steps._tanh,
    "torchrl.ConsistentDropoutModule": Steps._dropout,
    **dict.fromkeys(("torchrl.Compose", "nn.Sequential"), Steps._compose),
}  # fmt: skip


def takes_tensordict(module: Module) -> bool:
    if module.kind == "nn.Sequential":
        return any(map(takes_tensordict, module.children.values()))
    has_keys = "_in_keys" in module.settings or "in_keys" in module.settings
    return has_keys or module.kind in _STEPS or module.kind in TRANSFORMS
