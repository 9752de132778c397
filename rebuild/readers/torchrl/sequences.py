"""TensorDictSequential and its kin: which of their parts run, and which results they pass on."""

from collections.abc import Callable, Iterable

from rebuild.readers.common.keys import Key, shown
from rebuild.readers.common.torch_modules import Module
from rebuild.readers.torchrl.flow import LIVE, Entry, Flow

PROBABILISTIC = ("tensordict.ProbabilisticTensorDictModule", "torchrl.SafeProbabilisticModule")

Run = Callable[[Module], None]


def run(flow: Flow, module: Module, run_part: Run, run_hooks: Run) -> None:
    selects = module.get("_select_before_return")
    before = dict(flow.entries) if selects else {}
    if "_requires_sample" in module.settings:
        _probabilistic(flow, module, run_part, run_hooks)
    else:
        _each_part(flow, module, _tolerantly(flow, run_part) if module.get("partial_tolerant") else run_part)
    for key in set(flow.entries) - set(module.out_keys) if selects else ():
        if module.get("inplace") is True:
            flow.entries.pop(key)
            if key in before:
                flow.entries[key] = before[key]
        elif key not in before and key not in module.in_keys:
            flow.removed.add(key)


def _each_part(flow: Flow, module: Module, run_part: Run) -> None:
    holder = module.child("module")
    if holder.kind != "nn.ModuleDict":
        for part in holder.children.values():
            run_part(part)
        return
    # For each module: its first name, the keys that it wrote, and the entries that it read or left.
    first_runs: dict[int, tuple[str, list[Key], dict[Key, Entry]]] = {}
    for name, part in holder.children.items():
        if id(part.settings) not in first_runs:
            with flow.watching() as (reads, replaced):
                run_part(part)
            left = {key: flow.entries[key] for key in replaced}
            first_runs[id(part.settings)] = name, list(replaced), left | reads
            continue
        first, writes, entries = first_runs[id(part.settings)]
        if any(flow.entry(key) is not entry for key, entry in entries.items()):
            _forbid(
                flow,
                writes,
                f"A {module.name} holds one module as both {first!r} and {name!r}. tensordict runs it once "
                "up to 0.15.0 and twice from 0.15.2 on",
            )


def _tolerantly(flow: Flow, run_part: Run) -> Run:
    """With partial_tolerant, a part runs only if all its keys are there."""
    may_lose_entries = False

    def run_if_possible(part: Module) -> None:
        nonlocal may_lose_entries
        with flow.optional("partial_tolerant=True", may_lose_entries):
            run_part(part)
        may_lose_entries |= part.get("inplace") in (False, "empty")

    return run_if_possible


def _probabilistic(flow: Flow, module: Module, run_part: Run, run_hooks: Run) -> None:
    """Run a probabilistic sequence. Its last distribution only scores a sample that is written already."""
    last = _last_part(module)

    def run_or_score(part: Module) -> None:
        is_last = part.settings is last.settings
        sampler = _last_part(part) if is_last and "_requires_sample" in part.settings else part
        if module["_requires_sample"] or sampler.kind not in PROBABILISTIC:
            return run_part(part)
        written = [key for key in sampler.all_out_keys if key in flow.entries]
        # Up to 0.15.0 none of the distributions samples then. `_generator` came before that changed.
        if sampler is part and (is_last or (written and "_generator" not in part.settings)):
            return run_hooks(part)
        run_part(part)
        for key in written:
            problem = f"A distribution's sample {shown(key)} is written before it too. Releases of tensordict"
            _forbid(flow, [key], f"{problem} differ on which is kept")

    if "_det_part" in module.children and not module.get("return_composite"):
        run_part(module.child("_det_part"))
        run_or_score(last)
    else:
        _each_part(flow, module, run_or_score)


def _last_part(module: Module) -> Module:
    return list(module.child("module").children.values())[-1]


def _forbid(flow: Flow, keys: Iterable[Key], problem: str) -> None:
    for key in keys:
        flow.forbid(
            key, f"{problem}, and the file does not record its version.", f"Where it was trained, {LIVE}."
        )
