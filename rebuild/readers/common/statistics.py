"""The statistics of a normaliser, recognised by the names of a file's tensors."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

# These match the words of a name, as `_words` gives them. `rs._M` and `rs._S` are those of a ZFilter.
_STATISTIC = re.compile(
    r"\b(?:(?P<spread>(?:summed )?variances?|vars?|(?:inv ?|[ir])?stds?|std ?dev|sigma|scale|ssq|sum ?sq\w*"
    r"|m2|rs s)|(?P<centre>means?|mu|loc|avg|average|shift|offset|sum|rs m)|(?P<low>min)|(?P<high>max))\b"
)
_NORMALISER = re.compile(
    r"normali[sz]|scaler|meanstd|\brms\b(?! norm| prop)|\b(?:vec|obs?|observation|state|input) ?norm\b"
    r"|\b(?:obs?|observations?|input) \*$|^states? \*$"
)
_LAYER = re.compile(r"\b(?:weight|bias|kernel|layer norm|[wb]$)\b")
_NOT_THE_ACTOR = re.compile(
    r"\b(?:critics?|values?|valuenorm|[vq]f|q(?=\d| net)|v(?= net)|baseline|privileged|teacher"
    r"|rewards?|rews?|returns?|ret|adv|advantages?|costs?|pop ?art|scores?|loss|ep len|noise"
    r"|rnd|amp|disc|discriminator|central val|optim\w*|opt state|storage"
    r"|target(?= (?:actor|policy|net|model|q))|(?:actor|policy|net|model) target)(?=\d*\b)"
)
# A variable of Flax NNX ends in `value`.
_MISLEADING = re.compile(r"\b(?:actor critic|state dict|running(?= )|(?:raw )?value$)")


def normaliser_names(names: Collection[str], used: Iterable[str]) -> list[list[str]]:
    """The names of each centre and each spread that may be the actor's, whose tensors are `used`."""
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
    """The names that are not a critic's, a reward's or the like, unless that is the described network."""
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
    """A name's words in lower case, with spaces between them, and without those that would mislead."""
    words = " ".join(re.findall(r"[a-z\d]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    words = re.sub(r"\b(obs?|state)(mean|std|var)\b", r"\1 \2", words)
    return " ".join(_MISLEADING.sub("", words).replace("mean std", "meanstd").split())
