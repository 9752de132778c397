"""Makes the interpreter's objects from a whole pickled module. Its methods come from the source."""

from collections.abc import Callable
from typing import Any

from rebuild import limits
from rebuild.containers.arrays import LazyTensor, Unreadable, find_array
from rebuild.containers.records import Global, Record, as_partial, describe, is_call
from rebuild.containers.torch_files import as_tensor
from rebuild.readers.common.torch_modules import is_module, kind_of, torch_function
from rebuild.readers.own_code.following import modules, names, objects
from rebuild.readers.own_code.following.run import Run
from rebuild.readers.own_code.following.values import (
    MISSING,
    PLAIN,
    Bound,
    Cause,
    Class,
    Instance,
    NdArray,
    Slot,
    Unknown,
)
from rebuild.readers.own_code.saved import Saved
from rebuild.symbolic_torch.modules import LAYERS
from rebuild.symbolic_torch.tensors import CPU

_REGISTERS = ("_parameters", "_buffers", "_modules")
_HOOKS = {"_forward_pre_hooks": "pre", "_forward_hooks": "post"}
_LONGEST_LIST = 2000
_BY_KEY = "is read only where the code asks for it as `file[KEY]`"
_NOT_READ = "is saved in a form that rebuild does not read"
_DEEPEST = 4


class _Entries(dict[Any, Any]):
    """A dict of the file, whose entries are read only when the code asks for one by its key."""

    def __init__(self, saved: dict[Any, Any], path: str, fetch: Callable[[Any, str], Any]) -> None:
        super().__init__(
            dict.fromkeys(saved, Unknown(f"saved {path}", (Cause("an entry", "torch.load", _BY_KEY),)))
        )
        self._saved, self._path, self._fetch = saved, path, fetch

    def __getitem__(self, key: Any) -> Any:
        if key in self._saved and isinstance(super().__getitem__(key), Unknown):
            self[key] = self._fetch(self._saved[key], f"{self._path}.{key}".lstrip("."))
        return super().__getitem__(key)


class Restorer:
    def __init__(self, run: Run, saved: Saved) -> None:
        self._run, self._saved = run, saved
        self._made: dict[int, Any] = {}
        self.slots: dict[Slot, tuple[str, LazyTensor]] = {}
        """The data of each parameter and buffer, which is read only if it is used."""
        self.fetched: set[str] = set()
        """The names of the tensors that the code has taken from the file itself."""

    def restore_file(self) -> Any:
        """All of the file, for code that takes a normaliser's statistics or the like from it."""
        return self._fetching(self._saved.tree, "")

    def _fetching(self, value: Any, path: str) -> Any:
        if isinstance(value, list | tuple) and not path and len(value) <= _LONGEST_LIST:
            return [self._fetched(item, str(index)) for index, item in enumerate(value)]
        is_wrapper = isinstance(value, dict) and path.count(".") < _DEEPEST and len(value) <= _LONGEST_LIST
        return _Entries(value, path, self._fetched) if is_wrapper else self.restore(value, path)

    def _fetched(self, value: Any, path: str) -> Any:
        if not isinstance(value, dict):
            self.fetched |= {path, *(name for name in self._saved.tensors if name.startswith(f"{path}."))}
        found = self._fetching(value, path)
        return self._saved.tensor(*self.slots[found]) if isinstance(found, Slot) else found

    def restore(self, value: Any, path: str, depth: int = 0) -> Any:
        if isinstance(value, PLAIN):
            return value
        if id(value) not in self._made:
            self._run.step()
            is_too_much = depth > limits.NESTING or (
                isinstance(value, list | tuple | dict) and len(value) > _LONGEST_LIST
            )
            self._made[id(value)] = Unknown(
                f"saved {path}", (Cause(path or "its object", self._saved.path.name, _NOT_READ),)
            )
            if not is_too_much and (made := self._restore(value, path, depth + 1)) is not MISSING:
                self._made[id(value)] = made
        return self._made[id(value)]

    def _restore(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, dict):
            is_plain = all(isinstance(key, PLAIN) for key in value)
            return (
                {key: self.restore(x, f"{path}.{key}", depth) for key, x in value.items()}
                if is_plain
                else MISSING
            )
        if isinstance(value, list | tuple):
            return type(value)(self.restore(x, f"{path}.{index}", depth) for index, x in enumerate(value))
        if isinstance(value, Global):
            return self._named(value)
        if not isinstance(value, Record):
            return MISSING
        if not as_tensor(value) and (name := torch_function(value)):
            return names.external(f"torch.{name}")
        if is_call(value, "torch", "device", "Size"):
            return CPU if value.callee.name == "device" else tuple(value.args[0])
        if partial := as_partial(value):
            return Bound(*(self.restore(part, path, depth) for part in partial))
        if kind_of(value.callee) == "dynamo.OptimizedModule":
            return self.restore(value.args[0] if value.args else value["_modules"]["_orig_mod"], path, depth)
        if depth == 1 and str(value.callee).startswith("torch.nn.parallel."):
            return self.restore(value["_modules"]["module"], f"{path}.module".lstrip("."), depth)
        if (tensor := as_tensor(value)) and not tensor.unreadable:
            slot = Slot(tensor.shape)
            self.slots[slot] = path, LazyTensor(tensor.dtype.name, tensor.shape, tensor.read)
            return slot
        if (array := find_array(value)) is not None and not isinstance(array, Unreadable):
            if array.size > limits.SOURCE_ELEMENTS or not array.size:
                return MISSING
            return (
                NdArray(self._saved.tensor(path, LazyTensor.of(array, path))) if array.ndim else array.item()
            )
        return self._instance(value, path, depth)

    def _named(self, name: Global) -> Any:
        run = self._run
        if name.module in ("torch._C._nn", "torch.nn.functional"):
            return names.external(f"torch.nn.functional.{name.name.replace('log_sigmoid', 'logsigmoid')}")
        if name.module.partition(".")[0] in ("torch", "numpy"):
            return names.external(str(name).replace("NonDynamicallyQuantizable", ""))
        # The file that the user names comes first, since a module may have been renamed.
        project = run.context.project
        paths = project.find(project.main, name.module)
        is_main = name.module == "__main__" or len(paths) != 1 or project.read(paths[0]) is project.main
        found = run.global_value(project.main if is_main else project.read(paths[0]), name.name)
        # A subclass's file may import the script that defined a class of `__main__`.
        for file in list(project.files.values()) if found is MISSING and is_main else ():
            if found is MISSING and name.name in file.bindings and file.path.stem in project.main.bindings:
                found = run.global_value(file, name.name)
        return run.unknown(describe(name), "is not in the source") if found is MISSING else found

    def _instance(self, record: Record, path: str, depth: int) -> Any:
        cls = self.restore(record.callee, path, depth)
        if not isinstance(cls, Class) and getattr(cls, "name", "") not in modules.CLASSES:
            return cls if isinstance(cls, Unknown) else MISSING
        mro = objects.lineage(self._run, cls)
        if any("__setstate__" in base.members for base in mro if isinstance(base, Class)):
            return self._run.unknown(f"{cls.name}.__setstate__")
        instance = self._made[id(record)] = Instance(mro, is_restored=True)
        self._run.instances.append(instance)
        saved = dict(record.attributes)

        def restored(held: dict[str, Any]) -> dict[str, Any]:
            return {name: self.restore(x, f"{path}.{name}".lstrip("."), depth) for name, x in held.items()}

        if is_module(record):
            instance.is_evaluating = saved.pop("training", True) is False
            for register in _REGISTERS:
                instance.registered |= restored(saved.pop(register, {}))
            instance.registered.pop("num_batches_tracked", None)
            for name, kind in _HOOKS.items():
                instance.hooks += [(kind, hook) for hook in restored(saved.pop(name, {})).values()]
                if saved.get(f"{name}_with_kwargs"):
                    return self._run.unknown(f"a hook of {instance.name}", "takes keywords")
            for slot in instance.registered.values() if not isinstance(cls, Class) else ():
                if isinstance(slot, Slot):
                    slot.is_stock = True
            # An older torch saved fewer settings, and acted as with their defaults.
            row = LAYERS.get(instance.stock)
            saved = {name: row.parameters[name] for name in row.settings} | saved if row else saved
        instance.attributes = restored({name: x for name, x in saved.items() if "_hooks" not in name})
        return instance
