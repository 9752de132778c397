"""Signs, in the names of a file's tensors, that a descriptor leaves out a normaliser or a bias."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from rebuild.errors import OptionError, RebuildError, listed
from rebuild.graph import ops
from rebuild.graph.graph import Graph
from rebuild.options import Options
from rebuild.readers.common.notes import Notes
from rebuild.readers.described.form import DescribedPolicy
from rebuild.readers.described.tensors import Tensors

_MOST_LISTED = 8
_MOST_COMPARED = 64
_IF_MEANT = 'pass --no-normalize, or write "no_normalize": true at the top of the descriptor.'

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


def check_normaliser(
    tensors: Tensors, graph: Graph, descriptor: DescribedPolicy, options: Options, notes: Notes
) -> None:
    """Refuse a descriptor that lacks a normaliser of which the file shows a sign, unless that is meant."""
    is_meant = options.no_normalize or descriptor.no_normalize
    statistics = _statistics(tensors.tensors, tensors.used)
    applied = [name for forms in statistics for name in forms if name in tensors.used]
    # A normaliser may hold its spread in several forms, of which one is enough.
    lacking = [forms for forms in statistics if not any(name in tensors.used for name in forms)]
    copies = [forms for forms in lacking[:_MOST_COMPARED] if _has_copy(tensors, forms, applied)]
    if unused := [name for forms in lacking if forms not in copies for name in forms]:
        names = listed(unused, _MOST_LISTED)
        seen = f"These tensors look like a normaliser, and the descriptor leaves them unused: {names}."
        if not is_meant:
            raise OptionError(
                f"{seen} If training applied them, the actions would be wrong.",
                "Apply them with a `standardize` node, and your library's epsilon and clip. If they were not "
                f"applied, or the export is to take normalised observations, {_IF_MEANT}",
            )
        notes.specific.append(f"{seen} That was said to be meant.")
    elif not statistics and _is_cleanrl(tensors.tensors) and not _shifts_observation(graph):
        if not is_meant:
            raise OptionError(
                "These weights look like CleanRL's continuous PPO or RPO, which train under "
                "NormalizeObservation and save no statistics. Without them, the actions would be wrong.",
                "Apply that wrapper's `obs_rms` with a `standardize` node, and clip to [-10, 10]. "
                f"If training had no such wrapper, or the export is to take its observations, {_IF_MEANT}",
            )
    elif options.no_normalize:
        raise OptionError(
            "--no-normalize does not apply: the file shows no normaliser that the descriptor leaves out.",
            "Leave it out.",
        )


def doubt_biases(tensors: Tensors, notes: Notes) -> None:
    """Doubt a descriptor that takes a layer's weight, and not the bias beside it."""
    biases = (
        re.sub(r"(?:weight|kernel)(?=(?:_[ih]h(?:_l\d+)?|[./,]value)?$)", "bias", x) for x in tensors.used
    )
    unused = sorted(name for name in biases if name in tensors.tensors and name not in tensors.used)
    if unused := [name for name in unused if not _is_zero(tensors, name)]:
        notes.doubt(
            "config",
            "The descriptor takes the weights of these layers and not their biases, without which the "
            f"actions are wrong: {listed(unused, _MOST_LISTED)}.",
            'Name each bias after its weight in `inputs`, or give the node a "layer" in their place.',
        )


def _is_zero(tensors: Tensors, name: str) -> bool:
    with contextlib.suppress(RebuildError):
        return not tensors.tensors[name].read().any()
    return False


def _has_copy(tensors: Tensors, forms: Iterable[str], applied: Sequence[str]) -> bool:
    """Whether the descriptor applies the same numbers under another name, as of a layer that is shared."""
    stored = tensors.tensors
    with contextlib.suppress(RebuildError):
        return any(
            stored[name].shape == stored[other].shape
            and np.array_equal(stored[name].read(), stored[other].read())
            for name in forms
            for other in applied[:_MOST_COMPARED]
        )
    return False


def _is_cleanrl(names: Iterable[str]) -> bool:
    """Whether there is CleanRL's `actor_logstd`. Not `actor.log_std`, which much other code has."""
    return any(re.search(r"\bactor_?log_?std$", name, re.IGNORECASE) for name in names)


def _shifts_observation(graph: Graph) -> bool:
    """Whether numbers are added to an observation, or taken from it, before its first layer."""
    raw = {port.value for port in graph.observations}
    for node in graph.nodes:
        if not raw.isdisjoint(node.inputs) and not isinstance(node, ops.Linear | ops.Conv2d | ops.Matmul):
            if isinstance(node, ops.Add | ops.Sub) and any(name in graph.tensors for name in node.inputs):
                return True
            raw.add(node.name)
    return False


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
