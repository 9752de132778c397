"""The table of the options of `rebuild extract`: what the user can tell that a checkpoint does not record."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from rebuild import doubts
from rebuild.errors import OptionError

T = TypeVar("T")
StrPath = str | os.PathLike[str]


def is_size(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _is_list_of(kind: str) -> Callable[[object], bool]:
    return lambda value: isinstance(value, Sequence) and all(map(_KINDS[kind][0], value))


_KINDS: dict[str, tuple[Callable[[object], bool], str]] = {
    "flag": (lambda value: isinstance(value, bool), "True or False"),
    "path": (lambda value: isinstance(value, str | os.PathLike), "a path"),
    "statistics": (
        lambda value: isinstance(value, str | os.PathLike) or hasattr(value, "normalize_obs"),
        "a path or a VecNormalize",
    ),
    "name": (lambda value: isinstance(value, str), "a name"),
    "names": (_is_list_of("name"), "a list of names"),
    "size": (is_size, "a positive integer"),
    "shape": (_is_list_of("size"), "a list of sizes"),
    "sizes": (_is_list_of("size"), "a list of sizes"),
    "pairs": (
        lambda value: isinstance(value, Mapping) and _is_list_of("name")([*value, *value.values()]),
        "a dict from names to names",
    ),
    "code": (lambda value: isinstance(value, str | os.PathLike), "a path, or FILE:NAME as text"),
    "values": (
        lambda value: isinstance(value, Mapping) and _is_list_of("name")(list(value)),
        "a dict from names to values",
    ),
    "numbers": (lambda value: True, ""),  # Only the reader knows which shapes fit.
}


def _section(heading: str) -> Callable[[str, str], Any]:
    """Makes the options that --help lists under one heading."""
    return lambda kind, help: field(
        default={"flag": False, "names": ()}.get(kind),
        metadata={"kind": kind, "help": help, "section": heading},
    )


_any = _section("Any checkpoint")
_missing = _section("Where the checkpoint does not record it")
_around = _section("Around any policy")
_own = _section("Your own PyTorch code")
_baselines = _section("Stable-Baselines3 and SBX")
_agents = _section("TorchRL, BenchMARL and RLlib")
_robots = _section("Brax, rsl_rl, rl_games and skrl")
_onnx = _section("Keras, ONNX and TorchScript files")


WRAPPING = (
    "head", "frame_stack", "stacked_by", "frame_terms", "action_scale", "action_offset", "sample", "weights",
    "controller",
)  # fmt: skip
"""The options that passes carry out, for every source."""

_OF_A_CONTROLLER = ("frame_stack", "stacked_by", "frame_terms", "action_scale", "action_offset")

_DECISIONS = ("accept", "act_as")
"""The options that answer a refusal, which any source may give."""

_HEADS = ("argmax", "tanh", "clip", "none")

_NO_INT8 = " int8 took a CartPole agent's return from 500 to 85, while agreeing on 98% of random inputs."
_OR_FLOAT32 = "Give --weights float16, or leave it out to keep the weights as they are."


@dataclass(frozen=True)
class Options:
    """Each is a flag of the commands and a keyword of `extract`. One that is left out is false or empty."""

    outputs: Sequence[str] = _any("names", "Return more: action,scores,mean,log_std,value.")
    channels_last: bool = _any("flag", "Take images as height, width, channels.")
    architecture: StrPath | None = _any("path", "A descriptor for a file of bare weights.")
    trust_code: bool = _any(
        "flag", "Load the checkpoint with its library. This runs the file's code: you must trust it."
    )
    accept: Sequence[str] = _any("names", "Go on in spite of the doubts that a refusal named.")
    act_as: str | None = _any("name", "training or inference, where the library's two actions differ.")
    source: StrPath | None = _own("code", "The .py or .ipynb file of the weights. It is followed, never run.")
    set: Mapping[str, Any] | None = _own("values", "A value that the source leaves open. Repeatable.")
    obs_shape: Sequence[int] | None = _missing("shape", "The observation's shape. Also for --source.")
    action_low: Any = _missing("numbers", "Lower action bound: a number or a JSON list.")
    action_high: Any = _missing("numbers", "Upper action bound, likewise. Both are also for --head clip.")
    head: str | None = _around("name", "argmax, tanh, clip or none: the step from a result to the action.")
    controller: StrPath | None = _around(
        "path", "Take a robot's sensors and give joint targets: deploy.yaml, env.yaml or your own file."
    )
    frame_stack: int | None = _around("size", "Take one frame, and keep this many in all.")
    stacked_by: str | None = _around(
        "name", "VecFrameStack, FrameStackObservation, CatFrames, IsaacLab or newest-first."
    )
    frame_terms: Sequence[int] | None = _around("sizes", "Each term's size in one frame, as IsaacLab needs.")
    action_scale: Any = _around("numbers", "Multiply the action: a number or a JSON list.")
    action_offset: Any = _around("numbers", "Then add this to it.")
    sample: bool = _around("flag", "Take noise as one more input, and draw the action.")
    weights: str | None = _around("name", "float16: round the large weights, which halves them in C.")
    vecnormalize: StrPath | None = _baselines("statistics", "The model's statistics.")
    no_vecnormalize: bool = _baselines("flag", "Observations were not normalised.")
    group: str | None = _agents("name", "BenchMARL, TorchRL: the group of agents to read.")
    agents: int | None = _agents("size", "BenchMARL, TorchRL: the number of agents, if unrecorded.")
    module: str | None = _agents("name", "RLlib: the module or policy. --source: the dict or prefix.")
    config: StrPath | None = _robots(
        "path", "The training config, if it is elsewhere. Keras: to_json's file."
    )
    activation: str | None = _robots("name", "The hidden layers' activation, if unrecorded.")
    normalize: bool = _robots("flag", "Brax: the saved statistics were applied.")
    no_normalize: bool = _missing("flag", "Leave out the statistics that are seen. Also for --source.")
    obs_key: str | None = _robots("name", "Brax: the one Dict entry that the policy reads.")
    action_output: str | None = _onnx("name", "The output that is the action. Also for --source.")
    state_pair: Mapping[str, str] | None = _onnx(
        "pairs", "ONNX: a recurrent input and its output. Repeatable."
    )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        """The options in the arguments of `extract`, which has some shorthands."""
        given: dict[str, Any] = {option.name: keywords[option.name] for option in fields(cls)}
        if given["vecnormalize"] is True:
            problem = "vecnormalize=True does not say where the statistics are."
            raise OptionError(problem, "Pass the file's path.")
        if given["vecnormalize"] is False:
            given |= {"vecnormalize": None, "no_vecnormalize": True}
        if given["normalize"] is False:
            given["no_normalize"] = True
        given["normalize"] = given["normalize"] or False
        for name in ("outputs", "accept"):
            names = given[name]
            given[name] = list(map(str.strip, names.split(","))) if isinstance(names, str) else names or ()
        return cls(**given)

    def __post_init__(self) -> None:
        # The text "false" is true, and must not switch on trust_code.
        for option in fields(self):
            fits, wanted = _KINDS[option.metadata["kind"]]
            if (value := getattr(self, option.name)) is not None and not fits(value):
                raise OptionError(f"{option.name} must be {wanted}, not {value!r}.")
        for name in ("vecnormalize", "normalize"):
            if {name, f"no_{name}"} <= given(vars(self)).keys():
                raise OptionError(f"--{name} and --no-{name} contradict each other.", "Give only one.")
        doubts.check_names(self.accept)
        if self.act_as not in (None, "training", "inference"):
            raise OptionError(f"--act-as takes training or inference, not {self.act_as!r}.")
        if self.head not in (None, *_HEADS):
            raise OptionError(f"--head takes argmax, tanh, clip or none, not {self.head!r}.")
        if self.head == "clip" and (self.action_low is None or self.action_high is None):
            raise OptionError("--head clip needs the bounds.", "Give --action-low and --action-high.")
        if self.source is not None:
            source_parts(self.source)
            if self.architecture is not None:
                problem = "--source and --architecture contradict each other: each describes the network."
                raise OptionError(problem, "Give only one.")
        elif self.set:
            raise OptionError("--set needs --source, whose values it gives.", "Add it, or leave out --set.")
        if self.weights not in (None, "float16"):
            reason = _NO_INT8 if "int8" in str(self.weights).lower() else ""
            raise OptionError(f"--weights takes only float16, not {self.weights!r}.{reason}", _OR_FLOAT32)
        if self.controller is not None and (
            rivals := [x for x in _OF_A_CONTROLLER if x in given(vars(self))]
        ):
            raise OptionError(
                f"--controller and {flags(rivals[:1])} contradict each other: the controller has the "
                "history, the scale and the offset.",
                f"Leave out {flags(rivals)}.",
            )
        if self.frame_terms and not self.stacked_by:
            raise OptionError("--frame-terms needs --frame-stack and --stacked-by.", "Give all three.")
        if (self.frame_stack is None) != (self.stacked_by is None):
            raise OptionError(
                "--frame-stack and --stacked-by go together: no checkpoint records how frames were stacked.",
                "Give both. The ways are VecFrameStack, FrameStackObservation, CatFrames, IsaacLab and "
                "newest-first.",
            )

    def allow_only(self, subject: str, *names: str) -> None:
        """Refuse any other option, since ignoring it would hide a misunderstanding."""
        bounds = ("action_low", "action_high") if self.head == "clip" else ()
        allowed = (*names, *bounds, *WRAPPING, *_DECISIONS)
        if extra := [name for name in given(vars(self)) if name not in allowed]:
            others = f", nor does {flags(extra[1:])}" if extra[1:] else ""
            raise OptionError(f"{flags(extra[:1])} does not apply to {subject}{others}.", "Leave it out.")

    def check_channels_last(self, has_image: bool) -> None:
        if self.channels_last and not has_image:
            problem = "--channels-last does not apply: the observation holds no image."
            raise OptionError(problem, "Leave it out.")

    def chosen_outputs(
        self, available: Mapping[str, T], subject: str, has_logits: bool = False
    ) -> dict[str, T]:
        """The `available` outputs that --outputs asks for, in its order, and then the ones that
        --sample needs. `has_logits` says that the scores are those of a distribution, and not Q-values."""
        names = [name for name in self.outputs if name != "action"]
        if unknown := [name for name in names if name not in available]:
            has = ", ".join(["action", *available])
            raise OptionError(f"{subject} has no output {unknown[0]!r}.", f"--outputs can list: {has}.")
        distribution = ["scores"] if has_logits else ["mean", "log_std"]
        needed = distribution if self.sample else []
        if not available.keys() >= set(needed):
            raise OptionError(
                f"{subject} has no Gaussian, categorical or Bernoulli distribution that rebuild can sample.",
                "Leave out --sample. Q-learning and deterministic actors have no distribution. Traced code "
                "needs a stock one, with its default settings.",
            )
        return {name: available[name] for name in (*names, *needed)}


def source_parts(source: StrPath) -> tuple[Path, str]:
    """The file and the name in FILE[:NAME[.METHOD]], split after the suffix since a drive has a colon too."""
    text = os.fspath(source)
    parts = re.fullmatch(r"(.*?\.(?:py|ipynb))(?::([^/\\]*))?", text, re.IGNORECASE | re.DOTALL)
    advice = "Give FILE, FILE:NAME or FILE:NAME.METHOD, as in agent.py:Agent.act."
    if parts is None:
        raise OptionError(f"--source takes a .py or .ipynb file, not {text!r}.", advice)
    file, name = parts.groups()
    if name is not None and not all(part.isidentifier() for part in name.split(".")):
        raise OptionError(f"{name!r} in --source is not the name of a class, function or method.", advice)
    return Path(file), name or ""


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were not left out."""
    return {
        name: value
        for name, value in options.items()
        if not (value is None or value is False or (isinstance(value, tuple | list | Mapping) and not value))
    }


def flags(names: Iterable[str]) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in names)
