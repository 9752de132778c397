"""Finds the attributes in which a loaded module remembers, so that a trace can take them as its state."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from rebuild.readers.torchscript import state
from rebuild.symbolic_torch.refusals import refuse
from rebuild.tracing.refusals import running_their_code

Path = tuple[str, ...]


class Memory:
    """The attributes that a call changes. `spare` is another copy of the module, which `call` may change."""

    def __init__(self, module: Any, spare: Any, call: Callable[[Any], Any]) -> None:
        self._module, reads = module, _reads(spare)
        # The tensors are held, so that no new one can get the address of an old one.
        held = {path: tree_leaves(_get(spare, path)) for path in reads}
        before = {path: list(map(_fingerprint, leaves)) for path, leaves in held.items()}
        versions = [(x, x._version) for x in _tensors(held.values())]
        with running_their_code(""), torch.no_grad():
            call(spare)
        self.paths: list[Path] = []
        for path, old in held.items():
            new = tree_leaves(_get(spare, path))
            if before[path] == list(map(_fingerprint, new)):
                continue
            if len(old) == len(new) and all(map(torch.is_tensor, old + new)):
                for a, b in zip(old, new, strict=True):
                    state.check_change(path[-1], *((str(x.dtype)[6:], tuple(x.shape)) for x in (a, b)))
                    state.check_type(path[-1], str(a.dtype)[6:])
                self.paths.append(path)
            elif reads[path]:
                state.refuse_plain(path[-1])
        if any(x._version != version for x, version in versions):
            for tensors in (held, {path: _get(spare, path) for path in reads}):
                _refuse_sharing(tensors, self.paths)
        leaves, self._layout = tree_flatten([_get(module, path) for path in self.paths])
        self._saved = [x.detach().clone() for x in leaves]
        self.starts_as_zeros = not any(x.any() for x in self._saved)

    def zeros(self) -> list[torch.Tensor]:
        """The first state. If the module starts elsewhere, a last element says that the episode has begun."""
        pieces = [torch.zeros(x.numel()) for x in self._saved]
        return pieces if self.starts_as_zeros else [*pieces, torch.zeros(1)]

    def changed_by_reset(self, spare: Any) -> str | None:
        """The method for starting an episode that changes the memory of `spare`, which was just loaded."""
        for name in state.RESETS:
            # Most modules lack the method, and one that fails shows nothing.
            with contextlib.suppress(AttributeError, RuntimeError, torch.jit.Error), torch.no_grad():
                getattr(spare, name)()
                if not all(map(torch.equal, self._saved, tree_leaves([_get(spare, x) for x in self.paths]))):
                    return name
        return None

    def around(
        self, call: Callable[[], Any], pieces: Sequence[torch.Tensor]
    ) -> tuple[Any, list[torch.Tensor]]:
        """The result of `call` with this state, and the next state."""
        pairs = zip(pieces, self._saved, strict=False)
        leaves = [piece.view(saved.shape).to(saved.dtype, copy=True) for piece, saved in pairs]
        if not self.starts_as_zeros:
            has_begun = pieces[-1][0] != 0
            leaves = [torch.where(has_begun, *pair) for pair in zip(leaves, self._saved, strict=True)]
        for path, value in zip(self.paths, tree_unflatten(leaves, self._layout), strict=True):
            setattr(_get(self._module, path[:-1]), path[-1], value)
        result = call()
        after = [x.float().flatten() for x in tree_leaves([_get(self._module, path) for path in self.paths])]
        return result, after if self.starts_as_zeros else [*after, torch.ones(1)]


def _get(module: Any, path: Path) -> Any:
    return functools.reduce(getattr, path, module)


def _tensors(trees: Iterable[Any]) -> list[torch.Tensor]:
    return [x for x in tree_leaves(list(trees)) if torch.is_tensor(x)]


def _refuse_sharing(values: dict[Path, Any], changing: Sequence[Path]) -> None:
    """Each piece of the state gets a tensor of its own, so a write in place would not reach the others."""
    holders = Counter(x.untyped_storage().data_ptr() for x in _tensors(values.values()))
    for path in changing:
        if any(holders[x.untyped_storage().data_ptr()] > 1 for x in _tensors([values[path]])):
            refuse(
                f"changes its attributes in place, and {path[-1]} shares its memory with another",
                "In the module's source, give each attribute a tensor of its own, with `clone()`.",
            )


def _fingerprint(x: Any) -> Any:
    """A value that differs once `x` has been changed or replaced."""
    if torch.is_tensor(x):
        return x.data_ptr(), x._version, x.shape, x.stride()
    return repr(x) if x is None or isinstance(x, int | float | str) else None


def _reads(module: Any) -> dict[Path, bool]:
    """The attributes that a call may read before it sets them, each with whether it may matter."""
    if not isinstance(module, torch.jit.ScriptModule):
        return {tuple(name.split(".")): True for name, _ in module.named_buffers()}
    graph = module.inlined_graph
    paths: dict[int, Path] = {next(graph.inputs()).unique(): ()}
    reads, assigned, mattering = [], set(), set()
    for node, is_certain in _nodes(graph):
        if node.kind() not in ("prim::GetAttr", "prim::SetAttr"):
            continue
        name, is_read = node.s("name"), node.kind() == "prim::GetAttr"
        if is_read and _may_matter(node.output(), name):
            mattering.add(name)
        if (owner := paths.get(node.inputsAt(0).unique())) is None or (path := (*owner, name)) in assigned:
            continue
        if is_read:
            paths[node.output().unique()] = path
            reads.append(path)
        elif is_certain:
            assigned.add(path)
    return {path: path[-1] in mattering for path in reads}


def _nodes(block: Any, is_certain: bool = True) -> Iterator[tuple[Any, bool]]:
    for node in block.nodes():
        yield node, is_certain
        for inner in node.blocks():
            yield from _nodes(inner, is_certain=False)


def _may_matter(value: Any, name: str) -> bool:
    """Whether a value can reach more than its own attribute and the terminal. A count of calls cannot."""
    for node in (use.user for use in value.uses()):
        if node.kind() == "prim::Print" or (node.kind() == "prim::SetAttr" and node.s("name") == name):
            continue
        is_sum = node.kind() in ("aten::add", "aten::sub")
        is_number = is_sum and str(node.output().type()) in ("int", "float")
        if not is_number or _may_matter(node.output(), name):
            return True
    return False
