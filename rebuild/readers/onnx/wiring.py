"""Which port is what: the action, the recurrent state, the mask and the observations."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from rebuild.doubts import Doubt
from rebuild.errors import OptionError, UnsupportedError, listed
from rebuild.graph.ports import ACTION, NEXT_STATE, Layout, Noise, Role, Space
from rebuild.options import Options
from rebuild.output import ZIP_STAMP
from rebuild.readers.common.own_files import Remarks, decode_description
from rebuild.readers.onnx.joins import Joins, find_joins
from rebuild.readers.onnx.model import EXPORT_THE_ACTOR, ModelFile, Part, Port

_DETERMINISTIC = ("deterministic_continuous_actions", "deterministic_discrete_actions")
_USUAL = ("action", "actions", "output")
_IS_INIT = "is_init"
_MOST_LISTED = 12
_LIKELIEST = "Pass --head argmax, which turns each draw into the likeliest choice."


class Described(msgspec.Struct):
    """A port in the description that rebuild puts into its own files."""

    name: str
    dtype: str = ""
    shape: tuple[int, ...] = ()
    role: Role | None = None
    key: str | None = None
    space: Space | None = None
    layout: Layout | None = None
    distribution: Noise | None = None


class Description(Remarks, frozen=True, kw_only=True):
    inputs: tuple[Described, ...] = ()
    outputs: tuple[Described, ...] = ()
    engine: object = None

    @classmethod
    def of(cls, model: ModelFile) -> "Description":
        """The file's description: empty for another tool's file, and without ports if those have changed."""
        found = decode_description(model.metadata.get(ZIP_STAMP, "{}"), cls, model.path)
        fits = (
            (port := ports.get(claim.name)) and port.dtype == claim.dtype and port.takes((1, *claim.shape))
            for described, ports in ((found.inputs, model.inputs), (found.outputs, model.outputs))
            for claim in described
        )
        if found.engine is None and all(fits):
            return found
        return msgspec.structs.replace(found, inputs=(), outputs=(), built_in=())

    def doubt(self, path: Path) -> Doubt | None:
        if self.engine is None:
            return None
        return Doubt(
            "output",
            f"{path.name} was written with --engine, so it takes and gives that engine's tensors, which may "
            "differ from the policy's own observation and action in their order, scale and coding.",
            "For the policy's own, give the bundle or checkpoint that it was made from.",
        )

    def port(self, name: str) -> Described:
        return next((port for port in (*self.inputs, *self.outputs) if port.name == name), Described(name))


class Wiring(NamedTuple):
    part: Part
    action: str
    further: list[str]
    """The other outputs that the policy gives, which only a file of ours has."""
    state: dict[str, str]
    """For each recurrent input that matters to the action, the output that feeds it."""
    first_step: Port | None
    """The input that is true at the first step of an episode. One more element of the state, the last, is
    zero until then, and so tells what to give it."""
    given: list[Port]
    """The other inputs whose values matter to the action."""
    roles: dict[str, Role]
    """The role of each given input that is no observation."""
    description: Description
    joins: Joins
    was_sampled: bool
    """Whether --head argmax has replaced the file's samples."""

    @property
    def observations(self) -> list[Port]:
        return [port for port in self.given if port.name not in self.roles]

    def key(self, observation: Port) -> str | None:
        """The input's key in a Dict observation, or None if the observation is no Dict."""
        key = self.description.port(observation.name).key
        return observation.name if key is None and len(self.observations) > 1 else key


def wire(model: ModelFile, options: Options, to_likeliest: str = _LIKELIEST) -> Wiring:
    """`to_likeliest` is the advice for a sample that --head argmax can replace."""
    description = Description.of(model)
    joins = find_joins(model)
    pairs = _pairs(model, options.state_pair or {}, description, joins.pairs)
    action = _action(model, options.action_output, pairs, to_likeliest)
    sources = model.sources([action], pairs)
    if sampler := model.sampler(sources):
        if not (model.draws_only_choices(sources) and options.head == "argmax"):
            others = _unsampled(model, [name for name in model.outputs if name not in pairs.values()], pairs)
            choose = f"Or choose another with --action-output: {_choices(model, others)}." if others else ""
            advice = to_likeliest if _has_likeliest(model, action, pairs) else EXPORT_THE_ACTOR
            raise UnsupportedError(
                f"The output {action!r} of {model.path} is a sample, drawn by the operator {sampler}.",
                f"{advice} {choose}".rstrip(),
            )
        model.take_likeliest(sources)
    # A file of ours keeps all its inputs and outputs, so that it is called as before. It does not record
    # whether its scores are a distribution's, so --sample must not find them.
    kept = {port.name for port in description.inputs if port.role != "state"}
    own = [port.name for port in description.outputs if port.name not in (ACTION, NEXT_STATE)]
    further = own if action == ACTION and not options.sample else []
    sources |= kept | model.sources(further, pairs)
    state = {name: output for name, output in pairs.items() if name in sources}
    part = model.part(list(dict.fromkeys([action, *further, *state.values()])), kept)
    given = [port for port in part.inputs if port.name in sources and port.name not in state]
    flag = first_step_flag(model) if state and not description.inputs and _IS_INIT in sources else None
    given = [port for port in given if port != flag]
    roles: dict[str, Role] = {
        port.name: port.role for port in description.inputs if port.role in ("action_mask", "noise")
    }
    # Only in ML-Agents is it known that 1 allows an action.
    if "version_number" in model.outputs:
        roles["action_masks"] = "action_mask"
    wiring = Wiring(part, action, further, state, flag, given, roles, description, joins, bool(sampler))
    if not wiring.observations:
        raise OptionError(
            f"The output {action!r} of {model.path} depends on no observation.",
            f"Check --action-output and --state-pair. The outputs are: {_choices(model, [*model.outputs])}.",
        )
    return wiring


def first_step_flag(model: ModelFile) -> Port | None:
    """TorchRL's input `is_init`, by which its recurrent policies are known."""
    port = model.inputs.get(_IS_INIT)
    return port if port and port.dtype == "bool" else None


def _pairs(
    model: ModelFile, asked: Mapping[str, str], description: Description, joined: Mapping[str, str]
) -> dict[str, str]:
    """Pairs state by names or by a recurrent node, never by shape: many files call an observation `state`."""
    for pair in asked.items():
        for name, ports, side in zip(pair, (model.inputs, model.outputs), ("input", "output"), strict=True):
            if name not in ports:
                raise OptionError(
                    f"{model.path} has no {side} {name!r} for --state-pair.", f"It has: {listed(ports)}."
                )
    usual = {
        name: f"{found[1]}_out{found[2]}"
        for name in model.inputs
        if (found := re.fullmatch(r"(?!obs)(.+)_in(s?)", name))
    }
    usual["rnn_states"] = "output_rnn_states"
    if first_step_flag(model) and not description.inputs:
        # In other files such an output may be what a model predicts.
        usual |= {
            name: f"next_{name}"
            for name in model.inputs
            if f"next_{name}" in model.outputs and not name.startswith("obs") and name != _IS_INIT
        }
    if NEXT_STATE in model.outputs:
        usual |= {port.name: NEXT_STATE for port in description.inputs if port.role == "state"}
    pairs = {
        name: output for name, output in usual.items() if name in model.inputs and output in model.outputs
    }
    # A lone `x_in` with its `x_out` is an observation and an action.
    pairs = {**(pairs if len(pairs) < len(model.inputs) else {}), **asked}
    further = {name: y for name, y in joined.items() if name not in pairs and y not in pairs.values()}
    return pairs | further if len(pairs) + len(further) < len(model.inputs) else pairs


def _action(model: ModelFile, asked: str | None, pairs: Mapping[str, str], to_likeliest: str) -> str:
    names: list[str] = list(model.outputs)
    fed_back = set(pairs.values())
    if asked in names:
        return str(asked)
    if asked is None:
        deterministic = [name for name in names if name in _DETERMINISTIC]
        left = [name for name in names if name not in fed_back]
        usual = [name for name in names if name in _USUAL and not deterministic]
        for candidates in (names, deterministic, left, usual, _computed(model, left)):
            if len(candidates) == 1:
                return candidates[0]
        if (samples := _computed(model, left)) and not _unsampled(model, left, pairs):
            choices = [name for name in samples[:_MOST_LISTED] if _has_likeliest(model, name, pairs)]
            choose = f"For one of them alone, give --action-output: {listed(choices)}. {to_likeliest}"
            raise UnsupportedError(
                f"The action of {model.path} is a sample, in any output that may hold it: "
                f"{_choices(model, samples)}.",
                f"{EXPORT_THE_ACTOR} {choose}" if choices else EXPORT_THE_ACTOR,
            )
    has = f"several outputs that may be the {ACTION}" if asked is None else f"no output {asked!r}"
    advice = f"Choose one with --action-output: {_choices(model, names)}."
    raise OptionError(f"{model.path} has {has}.", advice)


def _computed(model: ModelFile, names: list[str]) -> list[str]:
    """The outputs that are no constants. Beyond those that a message lists, none is looked into."""
    first = [name for name in names[:_MOST_LISTED] if not model.sources([name]).isdisjoint(model.inputs)]
    return [*first, *names[_MOST_LISTED:]]


def _unsampled(model: ModelFile, names: list[str], pairs: Mapping[str, str]) -> list[str]:
    """The outputs that are neither constants nor samples."""
    names = _computed(model, names)
    first = [name for name in names[:_MOST_LISTED] if not model.sampler(model.sources([name], pairs))]
    return [*first, *names[_MOST_LISTED:]]


def _has_likeliest(model: ModelFile, output: str, pairs: Mapping[str, str]) -> bool:
    """Whether --head argmax makes an action of this sample."""
    is_choice = "int" in model.outputs[output].dtype or model.copies_draws(output)
    return is_choice and model.draws_only_choices(model.sources([output], pairs))


def _choices(model: ModelFile, names: list[str]) -> str:
    def choice(name: str) -> str:
        sources = model.sources([name])
        if sampler := model.sampler(sources):
            return f"{name} (a sample, by {sampler})"
        if sources.isdisjoint(model.inputs):
            return f"{name} (a constant)"
        shape = listed(size or "?" for size in model.outputs[name].dims or ())
        return f"{name} [{shape}]" if shape else name

    return listed([*map(choice, names[:_MOST_LISTED]), *names[_MOST_LISTED:]], _MOST_LISTED)
