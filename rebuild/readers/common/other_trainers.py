"""Knows the files of d3rlpy, Tianshou and Sample Factory, which have no reader, and names the way for each.

Each mark is one that a hand-written network would not have: the wrong library's advice leads nowhere.
"""

import re
from collections.abc import Iterator
from typing import Any

from rebuild.containers import pickles
from rebuild.containers.archive import Archive
from rebuild.containers.records import class_name
from rebuild.containers.source import Source
from rebuild.errors import Advice, CheckpointError, RebuildError, Remedy, UnsupportedError

_SAVE_POLICY = 'save_policy("policy.pt")`, and give that file. It is TorchScript, with the scalers built in.'
_D3RLPY = f"Call `d3rlpy.load_learnable(FILE).{_SAVE_POLICY}"
_D3RLPY_WEIGHTS = (
    'Build the algorithm with its scalers, as `algo = SAC.from_json("params.json")` does for SAC. Then call '
    f"`algo.load_model(FILE)` and `algo.{_SAVE_POLICY}"
)
_TIANSHOU = (
    "Load the policy in Python, with deterministic_eval, and call `rebuild.extract(act, example=obs)`. Have "
    "act(obs) take `policy(Batch(obs=obs, info={})).act` and, if continuous, bound and scale it in torch as "
    "`policy.map_action` does. For DQN, return `policy.compute_q_value(policy.model(obs)[0], None)"
    ".argmax(-1)`. If training used VectorEnvNormObs, first normalise and clip as its `obs_rms` does. "
    "Compare the result with the policy's own action."
)
_SAMPLE_FACTORY = (
    "Build and load the model as `sample_factory.enjoy` does, and call `rebuild.extract(act, example=obs, "
    "state=zeros)`. Have act(obs, state) call `model(prepare_and_normalize_obs(model, dict(obs)), state)`, "
    "and return `argmax_actions(model.action_distribution())` and that call's `new_rnn_states`. "
    "The environment's wrappers and its clipping of actions are not built in."
)
_BY_HAND = "With --source or --architecture, adding what the file lacks is up to you."

_TIANSHOU_POLICIES = ("tianshou.policy.", "tianshou.algorithm.")
_TIANSHOU_ACTOR = re.compile(r"(|.*\.)preprocess\.model\.model\.0\.weight")
"""The first layer of its `Net`, as the trunk of one of its actors or critics."""


def explain_pickled_policy(source: Source) -> UnsupportedError | None:
    """The refusal of Tianshou's `torch.save(policy)`. It sees every file, so it parses only likely ones."""
    if b"tianshou." in source.pickle_head and class_name(source.tree).startswith(_TIANSHOU_POLICIES):
        return UnsupportedError(f"{source.path} is a pickled policy of Tianshou.", _TIANSHOU)
    return None


def explain_file(source: Source) -> RebuildError | None:
    # Only a likely pickle is parsed, since another may be a replay buffer of gigabytes.
    is_likely = source.kind == "pickle" and pickles.leading_names(source.head)[:1] == ["torch"]
    if is_likely and isinstance(source.tree, dict) and source.tree.keys() == {"torch", "config", "version"}:
        return CheckpointError(f"{source.path} is a .d3 file of d3rlpy.", _D3RLPY)
    if source.kind != "torch" or not isinstance(saved := source.tree, dict):
        return None
    for is_its_own, library, lacks, advice in (
        (_is_d3rlpy, "d3rlpy", "the scalers of observations and actions", _D3RLPY_WEIGHTS),
        (_is_sample_factory, "Sample Factory", "the activations and `obs_scale`", _SAMPLE_FACTORY),
        (_is_tianshou, "Tianshou", "the bounds and scale of `map_action`, and any normaliser", _TIANSHOU),
    ):
        if is_its_own(saved):
            # What is lacking goes with the problem, which is all that `inspect --json` shows.
            problem = f"{source.path} is a state_dict of {library}, which lacks {lacks}."
            return UnsupportedError(problem, Advice(f"{advice} {_BY_HAND}", Remedy.DESCRIPTOR))
    return None


def explain_folder(archive: Archive) -> CheckpointError | None:
    """The refusal of a run's folder, or of a zip of one."""
    names = archive.children()
    if any(name.endswith(".d3") for name in names):
        return CheckpointError(f"{archive.label} holds .d3 files of d3rlpy.", _D3RLPY)
    is_run = "checkpoint_p0/" in names and ("config.json" in names or "cfg.json" in names)
    if is_run or any(re.fullmatch(r"checkpoint_\d{9}_\d+\.pth", name) for name in names):
        return CheckpointError(f"{archive.label} holds checkpoints of Sample Factory.", _SAMPLE_FACTORY)
    return None


def _is_d3rlpy(saved: dict[Any, Any]) -> bool:
    networks = {"q_funcs": "0._encoder.", "imitator": "_encoder.", "transformer": "_position_encoding."}
    return ("optim" in saved or "actor_optim" in saved) and any(
        name.startswith(start) for network, start in networks.items() for name in _names(saved.get(network))
    )


def _is_sample_factory(saved: dict[Any, Any]) -> bool:
    return {"train_step", "env_steps", "best_performance", "model"} <= saved.keys() and any(
        name.startswith("action_parameterization.") for name in _names(saved["model"])
    )


def _is_tianshou(saved: dict[Any, Any]) -> bool:
    """Its examples save a state dict alone, or under a key beside the optimiser's or the normaliser's."""
    # By identity, since a small file can hold one large dict under many keys.
    for state in {id(value): value for value in (saved, *saved.values())}.values():
        names = set(_names(state))
        if "_optimizers" in names and any(name.startswith("policy.") for name in names):  # Since 2.0.
            return True
        if {"model.model.model.0.weight", "model_old.model.model.0.weight"} <= names:  # DQN, before that.
            return True
        for trunk in filter(None, map(_TIANSHOU_ACTOR.fullmatch, names)):
            if any(f"{trunk[1]}{head}.model.0.weight" in names for head in ("mu", "last")):
                return True
    return False


def _names(state: Any) -> Iterator[str]:
    return (name for name in (state if isinstance(state, dict) else ()) if isinstance(name, str))
