"""Live TorchRL policies: read like their files if stock, and otherwise traced."""

import io
from dataclasses import replace
from typing import Any

import torch
from torchrl import envs

from rebuild.bundle import Bundle, Provenance
from rebuild.containers import torch_files
from rebuild.errors import OptionError, UnsupportedError
from rebuild.libraries import TORCHRL
from rebuild.live.loading import Keywords, Loaded
from rebuild.live.torchrl.environments import IS_INIT, InputSpec, from_environment, from_example
from rebuild.live.torchrl.frames import CatFrames
from rebuild.live.torchrl.inverse import Inverse
from rebuild.live.torchrl.keys import action_key, has_head, is_tolerant, state_keys
from rebuild.live.torchrl.plain import ANY_METHOD, PlainModule, refuse_action_output
from rebuild.live.torchrl.tensordicts import MASKS, LivePolicy
from rebuild.live.torchrl.transforms import STOCK_PACKAGES, as_keys
from rebuild.options import Options
from rebuild.readers.common.keys import Key, shown
from rebuild.readers.common.notes import Notes
from rebuild.readers.torchrl.losses import refuse_loss
from rebuild.readers.torchrl.policy import NO_ENVIRONMENT, LiveInputs, read_policy
from rebuild.tracing.refusals import running_their_code

_GIVE_SHAPE = "Give it with --obs-shape or, in Python, pass env= or example= to rebuild.extract."


def extract_loaded(loaded: Loaded, options: Options) -> Bundle:
    try:
        return extract(loaded.live, options, Keywords())
    except UnsupportedError as error:
        is_stock = type(loaded.live).__module__.startswith(("torch.", *STOCK_PACKAGES))
        if is_stock or hasattr(loaded.live, "in_keys") or error.advice == ANY_METHOD:
            raise
        # What stops a trace of the user's own forward, such as a sample, need not stop --source.
        raise UnsupportedError(error.problem, f"{ANY_METHOD} {error.advice}") from error


def extract(policy: Any, options: Options, keywords: Keywords) -> Bundle:
    refuse_loss(dict(policy.named_children()))
    keywords.allow_only("a TorchRL policy", "example", "env")
    options.allow_only("a TorchRL policy", *TORCHRL.options, "action_output")
    plain = None if hasattr(policy, "in_keys") else PlainModule(policy, options)
    if plain is None:
        refuse_action_output(options)
    module = policy if plain is None else plain.with_keys()
    reads, states = as_keys(module.in_keys), state_keys(module)
    observed = [key for key in reads if key[-1:] != IS_INIT and key not in states]
    env = keywords.env
    input_spec = _input_spec(env, keywords.example, reads, observed, options)
    frames = CatFrames.split_off(input_spec, options)
    action = action_key(module, options.group, [] if env is None else as_keys(env.action_keys))
    if env is not None:
        input_spec.inverse = Inverse.of(env, action.key)
    live = LivePolicy(module, action, input_spec, options)

    def read() -> Bundle:
        known = {*input_spec.entries, *input_spec.transformed}
        if input_spec.entries and is_tolerant(module) and not known.issuperset(observed):
            raise UnsupportedError("Only a call shows which modules partial_tolerant skips.")
        return read_policy(
            inert(policy), options, LiveInputs(input_spec.entries, live.write_transforms, action)
        )

    def guess(refusal: str) -> None:
        if input_spec.entries:
            return
        try:
            _fill_in(input_spec, module, observed, options)
        except OptionError as error:
            raise OptionError(f"{refusal} {error.problem}".strip(), error.advice) from None

    bundle = live.extract(read, Provenance("TorchRL", type(policy).__name__), guess, frames)
    # A head would come after the environment's own transforms of the action, and so in the wrong place.
    bundle = replace(bundle, lacks_head=not has_head(module) and not input_spec.inverse)
    return bundle if plain is None else plain.remarked(bundle)


def inert(live: Any) -> Any:
    """What a reader would find in the file that `torch.save` writes."""
    file = io.BytesIO()
    with running_their_code("", "The policy cannot be pickled"):
        torch.save(live, file)
    file.seek(0)
    return torch_files.load(file, "the policy")


def _input_spec(env: Any, example: Any, reads: list[Key], observed: list[Key], options: Options) -> InputSpec:
    if env is None and example is None:
        return InputSpec(notes=Notes(not_seen=NO_ENVIRONMENT))
    if env is not None and example is not None:
        raise OptionError("`env` and `example` contradict each other.", "Give only one.")
    if env is not None and not isinstance(env, envs.EnvBase):
        raise OptionError(f"`env` is a {type(env).__name__}.", "Give the policy's TorchRL environment.")
    options.allow_only(
        "a policy with `env` or `example`", "outputs", "group", "channels_last", "action_output"
    )
    with running_their_code("Check that it works with the policy.", "Could not read `env` or `example`"):
        if env is not None:
            return from_environment(env, reads, with_frames=True)
        input_spec = from_example(example, observed)
    input_spec.notes.not_seen = NO_ENVIRONMENT
    return input_spec


def _fill_in(input_spec: InputSpec, module: Any, observed: list[Key], options: Options) -> None:
    """Add the one observation, shaped by the options or else the first layer, and masks by the last."""
    masks = [key for key in observed if key[-1] in MASKS]
    if len(observed) - len(masks) != 1:
        raise OptionError(
            f"The policy must be traced, and the shapes of {', '.join(map(shown, observed))} are not known.",
            "In Python, pass env= or example= to rebuild.extract.",
        )
    (key,) = set(observed) - set(masks)
    parts = list(module.modules())
    agents = options.agents or next((part.n_agents for part in parts if hasattr(part, "n_agents")), None)
    lead, shape = (agents,) if agents else (), tuple(options.obs_shape or ())
    if not shape:
        shape = (_width(parts, key, "in_features", "input_size", "n_agent_inputs"),)
        input_spec.notes.specific.append(
            f"The observation is taken to have {shape[0]} elements, as the first layer does. If it has "
            "another shape, extract again with --obs-shape."
        )
    input_spec.add(key, shape if len(shape) > 1 and shape[:1] == lead else (*lead, *shape), torch.float32)
    for mask in masks:
        width = _width(parts[::-1], mask, "out_features", "n_agent_outputs")
        input_spec.add(mask, (*lead, width), torch.bool)
    if agents and len(key) > 1:
        input_spec.groups[key[:1]] = lead


def _width(parts: list[Any], key: Key, *names: str) -> int:
    """The size that the first of these modules to have weights records under one of `names`."""
    for part in parts:
        if sizes := [size for name in names if isinstance(size := vars(part).get(name), int)]:
            return sizes[0]
        if part._parameters:
            break
    raise OptionError(f"The policy must be traced, and the shape of {shown(key)} is not known.", _GIVE_SHAPE)
