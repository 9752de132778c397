"""A saved `torch.nn.Module` as a tree of classes, settings and tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from rebuild import limits
from rebuild.containers.arrays import as_array, as_float, as_int
from rebuild.containers.records import UNEXPECTED, Global, Record, class_name, describe, expect, is_call
from rebuild.containers.torch_files import SavedTensor, as_tensor, is_tensor
from rebuild.errors import TRUST_CODE, CheckpointError, UnsupportedError
from rebuild.graph.ports import Array
from rebuild.readers.common.keys import MOST_KEYS, Key, as_key
from rebuild.readers.common.notes import refuse_custom

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")

# Classes move between a package's modules from one release to the next, so only the package counts.
_FAMILIES = {
    "torch.nn.modules.": "nn",
    "torch.distributions.": "distributions",
    "torch._dynamo.eval_frame.": "dynamo",
    "torchrl.": "torchrl",
    "tensordict.": "tensordict",
    "benchmarl.": "benchmarl",
    "torch_geometric.nn.conv.": "geometric",
}


def kind_of(cls: Any) -> str:
    """A library's class or function as `nn.Linear`, `torchrl.MLP` and so on. Empty for anything else."""
    if isinstance(cls, Global):
        for prefix, family in _FAMILIES.items():
            if f"{cls.module}.".startswith(prefix):
                return f"{family}.{cls.name}"
    return ""


def torch_function(saved: Any) -> str:
    """The name of a pickled function of torch, tensordict or TorchRL. Empty for anything else."""
    if isinstance(saved, Record) and str(saved.callee).endswith(".getattr"):  # How torch.exp is pickled.
        saved = Global("torch", saved.args[1]) if str(saved.args[0]).startswith("torch.") else None
    is_stock = isinstance(saved, Global) and saved.module.split(".")[0] in ("torch", "tensordict", "torchrl")
    return str(saved.name) if is_stock else ""


def refuse(cls: Any, role: str) -> NoReturn:
    """Stop at a class that has no rule here. `role` is "The module" or the like."""
    name = (class_name(cls) if isinstance(cls, Record) else "") or describe(cls)
    if not kind_of(cls):
        refuse_custom(f"{role} {name}")
    raise UnsupportedError(f"{role} {name} is not supported.", TRUST_CODE)


@dataclass(frozen=True, eq=False)
class Module:
    cls: Any
    settings: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, SavedTensor] = field(default_factory=dict)
    """The module's own parameters and buffers."""
    children: Mapping[str, Module] = field(default_factory=dict)
    agent: int | None = None
    """Set where each tensor stacks the weights of several agents, of which one is meant."""
    weight_types: frozenset[str] = frozenset()
    """The types of the weights in the whole tree, which stand for that of an input to a layer with none."""

    @property
    def kind(self) -> str:
        kind = kind_of(self.cls)
        # Before 0.15 this one keeps its class after its first run.
        return "torchrl.NoisyLinear" if kind == "torchrl.NoisyLazyLinear" else kind

    @property
    def name(self) -> str:
        return self.cls.name if isinstance(self.cls, Global) else describe(self.cls)

    def __getitem__(self, setting: str) -> Any:
        if setting not in self.settings:
            raise CheckpointError(f"The saved {self.name} has no {setting!r}.", UNEXPECTED)
        return self.settings[setting]

    def get(self, setting: str, default: Any = None) -> Any:
        return self.settings.get(setting, default)

    def integer(self, setting: str) -> int:
        return as_int(self[setting], f"{setting} of {self.name}")

    def integers(self, setting: str) -> tuple[int, ...]:
        """A setting that is a sequence of integers, or a single one."""
        return integers(self[setting], f"{setting} of {self.name}")

    def number(self, setting: str, default: float) -> float:
        what = f"{setting} of {self.name}"
        return as_float(self.array(setting) if self.has(setting) else self.get(setting, default), what)

    def child(self, name: str) -> Module:
        if name not in self.children:
            raise CheckpointError(f"The saved {self.name} has no {name!r}.", UNEXPECTED)
        return self.children[name]

    def array(self, name: str) -> Array:
        if name not in self.tensors:
            advice = "If it is lazy, run the policy once before you save it. If it is sparse, make it dense."
            raise CheckpointError(f"The saved {self.name} has no plain data for {name!r}.", advice)
        array = self.tensors[name].read()
        return array if self.agent is None else array[self.agent, ...]

    def has(self, name: str) -> bool:
        """Whether the module has this tensor. One that cannot be read counts, so that `array` refuses it."""
        holders = (self.get("_parameters", {}), self.get("_buffers", {}), self.settings)
        return name in self.tensors or any(is_tensor(holder.get(name)) for holder in holders)

    def optional(self, name: str) -> Array | None:
        return self.array(name) if self.has(name) else None

    def keys(self, *settings: str) -> list[Key]:
        """The keys in the first of these settings that is there, as their names differ between releases."""
        setting = next((name for name in settings if name in self.settings), settings[0])
        if len(self[setting]) > MOST_KEYS:
            raise CheckpointError(f"A {self.name} is past the limit of {MOST_KEYS} keys.")
        return [as_key(key) for key in self[setting]]

    @property
    def in_keys(self) -> list[Key]:
        return self.keys("_in_keys", "in_keys")

    @property
    def out_keys(self) -> list[Key]:
        return self.keys("_out_keys_apparent", "_out_keys", "out_keys")

    @property
    def all_out_keys(self) -> list[Key]:
        """The output keys, with those that `select_out_keys` hides."""
        return self.keys("_out_keys", "out_keys")

    @property
    def hooks(self) -> list[Any]:
        """The hooks that run after `forward`."""
        return list(self.get("_forward_hooks", {}).values())

    def walk(self) -> Iterator[Module]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def with_tensors(self, tensors: Mapping[str, SavedTensor], agent: int | None = None) -> Module:
        """The same tree with other tensors, named as in a state dict."""
        return self._holding(tensors, agent).knowing_weight_types()

    def _holding(self, tensors: Mapping[str, SavedTensor], agent: int | None) -> Module:
        nested: dict[str, dict[str, SavedTensor]] = {}
        for name, tensor in tensors.items():
            owner, _, rest = name.partition(".")
            nested.setdefault(owner if rest else "", {})[rest or name] = tensor
        children = {
            name: child._holding(nested.get(name, {}), agent) for name, child in self.children.items()
        }
        return replace(self, tensors=nested.get("", {}), children=children, agent=agent)

    def knowing_weight_types(self) -> Module:
        """The same tree, with `weight_types` set in each of its modules."""
        weights = (part.tensors["weight"] for part in self.walk() if "weight" in part.tensors)
        types = frozenset(weight.torch_type for weight in weights if not weight.unreadable)

        def told(part: Module) -> Module:
            children = {name: told(child) for name, child in part.children.items()}
            return replace(part, children=children, weight_types=types)

        return told(self)


def is_module(saved: Any) -> bool:
    return isinstance(saved, Record) and "_modules" in saved.attributes and "_parameters" in saved.attributes


def read_module(saved: Any) -> Module:
    """The tree of a pickled module."""
    parts = 0

    def read(record: Any, depth: int) -> Module:
        nonlocal parts
        settings = expect(record, Record, "a module").attributes
        parts += 1 + sum(
            len(settings.get(name, ())) for name in ("_parameters", "_buffers", "_forward_hooks")
        )
        parts += len(settings) // 64
        if depth > limits.NESTING or parts > limits.NODES:
            limit = f"{limits.NODES:,} modules and tensors, or {limits.NESTING} levels"
            raise CheckpointError(f"The saved module is past the limit of {limit}.")
        if kind_of(record.callee) == "dynamo.OptimizedModule":  # What torch.compile wraps a module in.
            wrapped = read(record.args[0] if record.args else settings["_modules"]["_orig_mod"], depth + 1)
            hooks = {
                name: {**wrapped.get(name, {}), **settings[name]} for name in _HOOKS if settings.get(name)
            }
            return replace(wrapped, settings={**wrapped.settings, **hooks}) if hooks else wrapped
        # `TensorDict.to_module` can leave weights as plain attributes.
        held = {**settings.get("_parameters", {}), **settings.get("_buffers", {}), **settings}
        tensors = {name: tensor for name, value in held.items() if (tensor := as_tensor(value))}
        # These two are kept out of `_modules`, always or in some releases.
        hidden = {
            name: settings[name] for name in ("_det_part", "_empty_net") if is_module(settings.get(name))
        }
        inner = {**hidden, **settings.get("_modules", {})}
        children = {name: read(child, depth + 1) for name, child in inner.items() if child is not None}
        return Module(record.callee, settings, tensors, children)

    return read(saved, 0).knowing_weight_types()


def tensordict_entries(saved: Any) -> Mapping[str, Any] | None:
    """The entries of a pickled TensorDict or TensorDictParams. None for all else."""
    if not isinstance(saved, Record):
        return None
    saved = saved.get("_param_td", saved)
    is_reduced = is_call(saved, "tensordict._reductions", "_make_td")
    entries: Mapping[str, Any] | None = (saved.args[1] if is_reduced else saved).get("_tensordict")
    return entries


def numbers(saved: Any, what: str) -> Array:
    """The numbers of a saved tensor, array or number."""
    tensor = as_tensor(saved)
    return as_array(saved, what) if tensor is None else tensor.read()


def integers(saved: Any, what: str) -> tuple[int, ...]:
    array = numbers(saved.args[0] if is_call(saved, "torch", "Size") else saved, what)
    return tuple(as_int(x, what) for x in array.ravel().tolist())


def refuse_setting(module: Module, setting: str) -> NoReturn:
    problem = f"A {module.name} with {setting}={describe(module[setting])} is not supported."
    raise UnsupportedError(problem, TRUST_CODE)
