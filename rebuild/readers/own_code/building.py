"""The interpreter with the saved weights: it builds a subject, and gives them to the network that fits."""

import ast
import re
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

from rebuild.readers.common.torch_modules import kind_of
from rebuild.readers.own_code import fitting, relevance
from rebuild.readers.own_code.changes import HOOKS
from rebuild.readers.own_code.fitting import Misfit
from rebuild.readers.own_code.following import modules
from rebuild.readers.own_code.following.interpreter import Interpreter
from rebuild.readers.own_code.following.run import Context
from rebuild.readers.own_code.following.values import (
    MISSING,
    MODULE,
    REST,
    Cause,
    Class,
    Function,
    Instance,
    Slot,
    Stopped,
    Unknown,
)
from rebuild.readers.own_code.following.ways import Restart, Way
from rebuild.readers.own_code.restoring import Restorer
from rebuild.readers.own_code.saved import CRITIC, Saved
from rebuild.readers.own_code.subjects import NETWORK, Rank, Subject


class Pass(Interpreter):
    def __init__(self, context: Context, way: Way, saved: Saved, networks: Sequence[Subject] = ()) -> None:
        """`networks` may stand in for an argument that takes the network."""
        super().__init__(context, way)
        self.saved = saved
        self.network: Instance | None = None
        """The module that has been given the weights."""
        self.method: Function | None = None
        self.observation_parameter = ""
        self._networks, self._restorer = networks, Restorer(self, saved)
        self._whole: Any = None
        self._called: set[str] = set()

    def restored(self, cls: Any = None) -> Instance | None:
        if self.saved.whole is not None and self._whole is None:
            self._whole = MISSING
            with self.building():
                self._whole = self._restorer.restore(self.saved.whole, self.saved.key)
            if isinstance(self._whole, Unknown):
                raise Stopped(self._whole)
        if not isinstance(self._whole, Instance) or (cls is not None and self._whole.mro[0] not in cls.mro):
            return None
        if cls is not None:
            added = cls.mro[: cls.mro.index(self._whole.mro[0])]
            if any("__init__" in getattr(base, "members", ()) for base in added):
                why = "cannot run on a module that was saved whole. Do its work in `act`"
                raise Stopped(self.unknown(f"{cls.name}.__init__", why))
            self._whole.mro = cls.mro  # A subclass that only adds methods acts for the saved module.
        self.network = self._whole
        return self._whole

    def loaded_file(self, path: Any) -> Any:
        if self.saved.whole is not None and not self.saved.key:
            return self.restored()
        if not isinstance(path, str) or PureWindowsPath(path).name != self.saved.path.name:
            return self.unknown("torch.load", f"is not seen to read {self.saved.path.name}", [path])
        return self._restorer.restore_file()

    def argument(self, key: str, cause: Cause) -> Any:
        self.arguments.add(cause.name)
        may_be_network = NETWORK.fullmatch(cause.name) or cause.name in self._called
        if self._networks and may_be_network and cause.name not in self.context.settings:
            self.context.asked["network", key] = Unknown(key, (cause._replace(can_be_set=True),))
            if index := self.way.choose(("network", key), len(self._networks) + 1):
                networks, self._networks = self._networks, ()
                network, self._networks = self.build(networks[index - 1]), networks
                return network
        return self.named(key, cause)

    def build(self, subject: Subject) -> Any:
        """The subject's object, made with every argument unknown, since training may have passed anything."""
        if not subject.owner:
            return self.restored()
        self._called |= subject.calls if subject.rank == Rank.AGENT else set()
        with self.building():
            owner = self.global_value(self.context.project.main, subject.owner)
            if not (isinstance(owner, Class | Function) and subject.method):
                return owner
            if isinstance(owner, Class) and MODULE not in owner.mro:
                self.skipped = relevance.unneeded(_methods(owner), subject.method)
            rest = Unknown(REST, (Cause("kwargs", self.place, "no file records"),), "kwargs")
            return self.call(owner, [], {REST: rest})

    def check_fit(self, subject: Subject, owner: Any, settles: bool = True) -> Misfit | None:
        """How the owner's networks differ from the weights. Sizes that these settle start the pass again."""
        if self.network is not None:
            return None
        if self.saved.whole is not None and not kind_of(self.saved.whole.callee):
            return Misfit(1, "", "", is_certain=True)  # The file names its class, and no other will do.
        if subject.rank == Rank.FORWARD and modules.is_module(owner):
            misfit = self._give_weights(owner)
            # A module may wrap the saved one, and add steps that have no tensors.
            holders = [
                x for x in owner.registered.values() if modules.is_module(x) and modules.named_slots(x)
            ]
            is_wrapper = len(holders) == 1 and isinstance(holders[0].mro[0], Class)
            is_wrapper = is_wrapper and len(modules.named_slots(holders[0])) == len(
                modules.named_slots(owner)
            )
            return None if misfit and is_wrapper and self._give_weights(holders[0]) is None else misfit
        # A module that has an acting method may be an agent too, of which only a part is saved.
        fits = [fitting.fit(self, x, self.saved) for x in self.instances if x.is_module]
        sizes = [each for each in fits if not isinstance(each, Misfit)]
        if not sizes or subject.rank == Rank.FORWARD:
            misfits = [each for each in fits if isinstance(each, Misfit)]
            is_certain = bool(misfits) and all(each.is_certain for each in misfits)
            return fitting.nearest(misfits)._replace(is_certain=is_certain)
        if settles and all(each == sizes[0] for each in sizes):
            self._settle(sizes[0])
        return None

    def load(self, slot: Slot) -> Any:
        """A network gets the weights when it is first used, which passes over a target network."""
        if slot in self._restorer.slots:
            slot.content = self.saved.tensor(*self._restorer.slots[slot])
            return slot.content
        owners = [x for x in self.instances if x.is_module and slot in modules.named_slots(x).values()]
        owners.sort(key=lambda module: -len(list(modules.named_modules(module))))
        if (
            self.network is None
            and not self._is_passed_over(owners)
            and any(self._give_weights(module) is None for module in owners)
        ):
            return slot.content
        name = owners[0].name if owners else "a parameter"
        return self.unknown(name, f"has weights that are not those in {self.saved.label}")

    def _is_passed_over(self, owners: Sequence[Instance]) -> bool:
        """Whether these are an agent's critic, which may have the actor's class and be called before it."""
        agents = (x for x in self.instances if not x.is_module)
        names = [name for x in agents for name, held in x.attributes.items() if owners and held is owners[0]]
        is_critic = bool(names) and all(
            re.search("critic", re.sub("actor_?critic", "", name)) for name in names
        )
        return is_critic and not CRITIC.search(self.saved.label)

    def _settle(self, sizes: dict[str, int]) -> None:
        if sizes:
            self.way.facts.update(sizes.items())
            raise Restart

    def _give_weights(self, module: Instance) -> Misfit | None:
        if isinstance(sizes := fitting.fit(self, module, self.saved), Misfit):
            return sizes
        self._settle(sizes)
        self.network = module
        for name, slot in fitting.slots_of(module).items():
            if name in self.saved.names:
                self._restorer.slots[slot] = name, self.saved.tensors[self.saved.names[name]]
            slot.content = self.saved.tensor(name) if name in self.saved.names else None
        return None

    def used_names(self) -> set[str]:
        """The names, in the file, of the tensors that were read or that one of torch's layers holds."""
        held = self._restorer.slots.items()
        used = {self.saved.names.get(name, name) for slot, (name, _) in held if slot.is_read or slot.is_stock}
        in_whole = self.saved.names.values() if self.saved.whole else ()
        used |= {name for name in in_whole if name.rpartition(".")[2] in self.trace.attributes_read}
        return used | self._restorer.fetched

    def unfollowed_hooks(self) -> list[str]:
        classes = [base.name for x in self.instances for base in x.mro if isinstance(base, Class)]
        return [
            change.place for change in self.context.changes.of_attribute(HOOKS, classes, self.trace.executed)
        ]


def _methods(cls: Class) -> tuple[ast.FunctionDef, ...]:
    members = (x for base in cls.mro if isinstance(base, Class) for x in base.members.values())
    functions = (getattr(member, "function", member) for member in members)
    return tuple(x.node for x in functions if isinstance(x, Function) and isinstance(x.node, ast.FunctionDef))
