"""Signs, in the names of a file's tensors, that a descriptor leaves out the normalisation of observations."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

_MOST_LISTED = 8

# These match the words of a name, as `_words` gives them.
_STATISTIC = re.compile(
    r"\b(?:(?P<spread>(?:summed )?variances?|vars?|stds?|std ?dev|sigma|scale|ssq|sum ?sq\w*|m2)"
    r"|(?P<centre>means?|mu|loc|avg|average|shift|offset|sum)|(?P<low>min)|(?P<high>max))\b"
)
_NORMALISER = re.compile(
    r"normali[sz]|scaler|meanstd|\brms\b(?! norm| prop)|\b(?:vec|obs?|observation|state|input) ?norm\b"
    r"|\b(?:obs?|observations?|input) \*$"
)
_LAYER = re.compile(r"\b(?:weight|bias|kernel)\b")
_NOT_THE_ACTOR = re.compile(
    r"\b(?:critics?|values?|[vq]f|q(?=\d| net)|privileged|teacher|rewards?|rews?|returns?|ret|adv|advantages?"
    r"|rnd|amp|disc|discriminator|central val|optim\w*|opt state|storage"
    r"|target(?= (?:actor|policy|net|model|q))|(?:actor|policy|net|model) target)(?=\d*\b)"
)
# A variable of Flax NNX ends in `value`.
_MISLEADING = re.compile(r"\b(?:actor critic|state dict|running(?= )|(?:raw )?value$)")


def omissions(names: Collection[str], used: Collection[str], standardizes: bool) -> list[str]:
    """The notes for a descriptor that takes the `used` tensors, and may have a `standardize` node."""
    statistics = _statistics(names, used)
    # A normaliser may hold its spread in several forms, of which one is enough.
    unused = [name for forms in statistics if not any(name in used for name in forms) for name in forms]
    if unused:
        more = f" and {len(unused) - _MOST_LISTED} more" if len(unused) > _MOST_LISTED else ""
        return [
            "These tensors look like a normaliser, and the descriptor leaves them unused: "
            f"{', '.join(unused[:_MOST_LISTED])}{more}. If training applied them, the actions are wrong "
            "until the descriptor does too: see its `standardize` op."
        ]
    is_cleanrl = any(re.search(r"\bactor log ?std$", _words(name)) for name in names)
    if is_cleanrl and not (statistics or standardizes):
        return [
            "These weights look like CleanRL's continuous PPO or RPO, which train under NormalizeObservation "
            "and save no statistics. If this policy did, its actions are wrong for raw observations: apply "
            "the training environment's `obs_rms` with a `standardize` node, and clip to [-10, 10]."
        ]
    return []


def _statistics(names: Collection[str], used: Iterable[str]) -> list[list[str]]:
    """The names of each centre and each spread that may be the actor's."""
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in _of_the_actor(names, used):
        words = _words(name)
        if (matches := list(_STATISTIC.finditer(words))) and not _LAYER.search(words):
            last = matches[-1]
            found[f"{words[: last.start()]}*{words[last.end() :]}", str(last.lastgroup)].append(name)
    # A centre and a spread side by side need no telling name: Brax's are just `0.mean` and `0.std`.
    return [
        forms
        for (pattern, _), forms in found.items()
        if _NORMALISER.search(pattern) or ((pattern, "centre") in found and (pattern, "spread") in found)
    ]


def _of_the_actor(names: Collection[str], used: Iterable[str]) -> list[str]:
    """Without those of critics, rewards and the like, unless that is the network which is described."""
    described = {owner for name in used for owner in _NOT_THE_ACTOR.findall(_words(name))}
    # TorchRL's exploration noise has a mean and a deviation too.
    noise = {name.rpartition(".")[0] for name in names if name.endswith((".sigma_init", ".eps_init"))}
    # In skrl 2, the state is the critic's input.
    state_is_critics = any("observation_preprocessor" in name for name in names)
    return [
        name
        for name in names
        if described.issuperset(_NOT_THE_ACTOR.findall(_words(name)))
        and name.rpartition(".")[0] not in noise
        and not (state_is_critics and "state_preprocessor" in name)
    ]


def _words(name: str) -> str:
    """In lower case, with a space between words, and without those that would mislead."""
    words = " ".join(re.findall(r"[a-z\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    return " ".join(_MISLEADING.sub("", words).replace("mean std", "meanstd").split())
