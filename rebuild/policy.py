"""The public API: `extract`, `load` and the `Policy` that they give."""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rebuild import bundle as bundles
from rebuild import readers, targets
from rebuild.errors import ExportError, OptionError
from rebuild.graph import feeds, reference
from rebuild.graph.ports import ACTION, NEXT_STATE, Array
from rebuild.options import WRAPPING, Options, StrPath, given
from rebuild.packages import needing_packages
from rebuild.passes.head import mention_head
from rebuild.passes.speed import speed_up

if TYPE_CHECKING:
    import torch

    from rebuild.writers.c.in_process import InProcess


_TURN = threading.RLock()
"""Traces and exports wait for each other, since torch keeps their state for the whole process."""


class Policy:
    """A policy, from the raw observation to the final action. Made by `extract` or `load`."""

    def __init__(
        self, bundle: bundles.Bundle, measured: tuple[str, ...] = (), compiled: "InProcess | None" = None
    ) -> None:
        self._bundle, self._measured, self._compiled = bundle, measured, compiled

    def __repr__(self) -> str:
        graph, origin = self._bundle.graph, self._bundle.provenance
        inputs = ", ".join(f"{port.name!r}: {port.type}" for port in graph.inputs)
        outputs = ", ".join(f"{port.name!r}: {port.type}" for port in graph.outputs)
        remark = ", compiled" if self._compiled else ""
        return f"<Policy {origin.library} {origin.algorithm}: ({inputs}) -> ({outputs}){remark}>"

    @property
    def notes(self) -> tuple[str, ...]:
        """What there is to say about this very policy, such as the doubts that were accepted.

        After `extract(weights="float16")`, the first says how far the actions moved. It is not saved.
        """
        return (*self._measured, *self._bundle.notes)

    def describe(self) -> dict[str, Any]:
        """The inputs, outputs, provenance and notes, as the JSON data that exports carry."""
        return self._bundle.interface()

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        action_masks: Any = None,
        *,
        deterministic: bool = True,
        rng: np.random.Generator | int | None = None,
    ) -> tuple[Array, Array | None]:
        """The action and the next state for one observation or a batch, as in Stable-Baselines3.

        The state is None for a feed-forward policy. With no mask, every action is allowed. A policy that
        was extracted with `sample=True` draws from `rng`, a generator or a seed, if `deterministic` is false.
        """
        compiled = self._compiled if deterministic and action_masks is None else None
        if compiled and (results := compiled.predict(observation, state, episode_start)):
            return results
        noise = None if deterministic else np.random.default_rng(rng)
        outputs = self.run(observation, state, episode_start, action_masks, noise)
        return outputs[ACTION], outputs.get(NEXT_STATE)

    def run(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        action_masks: Any = None,
        noise: Any = None,
    ) -> dict[str, Array]:
        """Every output by name: `action`, those chosen with `outputs`, and `next_state`.

        A policy that samples takes `noise`, which is zero if it is left out.
        """
        graph = self._bundle.graph
        batch, batched = feeds.prepare(graph, observation, state, episode_start, action_masks, noise)
        outputs = self._compiled(batch) if self._compiled else reference.run(graph, batch)
        results = zip(graph.outputs, outputs, strict=True)
        return {port.name: result if batched else result.squeeze(0) for port, result in results}

    def compile(self) -> "Policy":
        """The same policy, whose `predict` and `run` use the C of `rebuild c`, and so are much faster.

        It is built by gcc or clang in about a second, and checked against this policy.
        """
        from rebuild.writers.c.in_process import InProcess

        return Policy(self._bundle, self._measured, self._compiled or InProcess(self._bundle))

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Write the bundle into the folder `path`."""
        bundles.save(self._bundle, Path(path), force)

    def to_torch(self) -> "torch.nn.Module":
        """A plain module in evaluation mode, which takes batches in the declared layout."""
        with _TURN:
            with needing_packages(ExportError, "to_torch()"):
                from rebuild.writers.pytorch.module import build_module
            return build_module(self._bundle)

    def export(
        self,
        path: StrPath,
        format: str | None = None,
        *,
        force: bool = False,
        opset: int | None = None,
        name: str | None = None,
        engine: str | None = None,
        sensors: Sequence[int | Sequence[int]] | None = None,
        branches: Sequence[int] | None = None,
        actions: str | Sequence[str] | None = None,
    ) -> None:
        """Write an export. The suffix tells the format, unless `format` names one of the export commands.

        `name` starts the identifiers in C. The others are for ONNX: `engine` is "ml-agents" or "godot", and
        ML-Agents may need the sizes of its `sensors`, with a shape for a camera, and of its `branches`.
        Godot may need the game's `actions` in its order, as in "steer:1,fire:2:discrete".
        """
        game = {"engine": engine, "sensors": sensors, "branches": branches, "actions": actions}
        keywords = {"opset": opset, "name": name, **game}
        settings = {key: value for key, value in keywords.items() if value is not None}
        with _TURN:
            targets.export(self._bundle, Path(path), format, force, **settings)


def extract(
    policy_or_path: Any,
    /,
    *,
    vecnormalize: StrPath | bool | None = None,
    no_vecnormalize: bool = False,
    channels_last: bool = False,
    outputs: str | Sequence[str] = (),
    group: str | None = None,
    module: str | None = None,
    agents: int | None = None,
    obs_shape: Sequence[int] | None = None,
    action_low: Any = None,
    action_high: Any = None,
    config: StrPath | None = None,
    activation: str | None = None,
    normalize: bool | None = None,
    no_normalize: bool = False,
    obs_key: str | None = None,
    action_output: str | None = None,
    state_pair: Mapping[str, str] | None = None,
    architecture: StrPath | None = None,
    source: StrPath | None = None,
    set: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    accept: str | Sequence[str] = (),
    act_as: str | None = None,
    head: str | None = None,
    controller: StrPath | None = None,
    frame_stack: int | None = None,
    stacked_by: str | None = None,
    frame_terms: Sequence[int] | None = None,
    action_scale: Any = None,
    action_offset: Any = None,
    sample: bool = False,
    weights: str | None = None,
    example: Any = None,
    state: Any = None,
    env: Any = None,
) -> Policy:
    """Read the policy in a checkpoint, given its path, or in a live model, module or function.

    Most keywords are the options of `rebuild extract`. `vecnormalize=False` means the same as
    `no_vecnormalize=True`, and likewise `normalize=False`. `trust_code=True` runs the checkpoint's code.
    `source` names the Python file of bare torch weights, and `set` is a dict of what that file leaves open.
    Three are for live objects only:

    - `example` is an input of a torch or JAX function, with a batch axis of one.
    - `state` is the zero state of a recurrent one, which is called as `fn(obs, state) -> (action, state)`.
    - `env` is the environment of a Stable-Baselines3, SBX or TorchRL policy. Its wrappers are built in.

    With a function whose `example` is a dict, `obs_key` keeps that one entry as a plain observation.
    """
    options = Options.from_keywords(locals())
    if source is not None and trust_code:
        raise OptionError(
            "--source and --trust-code contradict each other here: the source is followed, and never run.",
            "Leave out --trust-code. Only `rebuild verify --against` runs the source.",
        )
    is_path = isinstance(policy_or_path, str | os.PathLike)
    if is_path and hasattr(vecnormalize, "normalize_obs"):
        problem = "A VecNormalize object goes with a live model."
        raise OptionError(problem, "Save it, and pass the file's path.")
    if is_path and not trust_code and example is state is env is None:
        bundle = readers.read_checkpoint(Path(policy_or_path), options)
    else:
        with _TURN:
            from rebuild.live import loading, routes

            keywords = loading.Keywords(example, state, env)
            if is_path:
                keywords.allow_only("a checkpoint")
                bundle = routes.extract_trusted(Path(policy_or_path), options)
                bundle = readers.with_its_run(bundle, Path(policy_or_path), options)
            else:
                bundle = routes.extract_live(policy_or_path, options, keywords)
    if controller is not None:
        bundle = readers.with_controller(bundle, Path(controller))
    bundle = mention_head(bundle)
    if bundle.run.lacks_clips or not given(vars(options)).keys().isdisjoint(WRAPPING):
        from rebuild.passes import surround

        bundle = surround.apply_options(bundle, options)
    if act_as and not bundle.acts_as:
        raise OptionError(
            "--act-as does not apply: this policy acts in inference as it did in training.", "Leave it out."
        )
    bundle = speed_up(bundle.settled(options.accept))
    if options.weights is None:
        return Policy(bundle)
    from rebuild.checking.float16 import movement
    from rebuild.passes.rounding import round_weights

    rounded = round_weights(bundle)
    return Policy(rounded, () if rounded.graph is bundle.graph else (movement(bundle.graph, rounded.graph),))


def load(path: StrPath) -> Policy:
    """Open the bundle in the folder `path`."""
    return Policy(bundles.load(Path(path)))
