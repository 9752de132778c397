"""Checkpoints of other versions, with custom classes or with odd settings: each is refused for its cause."""

import json

import numpy as np
import pytest

import rebuild
from rebuild import CheckpointError, UnsupportedError
from rebuild.containers.records import Global, Record
from tests.support.rllib import (
    CONSTRUCTOR,
    INBOUND,
    MODULE,
    OUTBOUND,
    POLICY,
    as_text,
    box,
    connector,
    container,
    old_box,
)

FILTER = f"{INBOUND}MeanStdFilter/state.pkl"
ARGUMENTS = "ctor_args_and_kwargs"
ONE_CONFIG = ((Record(Global("ray.rllib.core.rl_module.rl_module", "RLModuleConfig")),), {})
FLATTEN = connector("common.it", "FlattenObservations")


def space(kind, module, **state):
    return Record(Global(f"gymnasium.spaces.{module}", kind), state=state)


def module(**changes):
    return {MODULE + CONSTRUCTOR: {f"{ARGUMENTS}.1.{path}": value for path, value in changes.items()}}


def inbound(observation, *connectors):
    return {INBOUND + CONSTRUCTOR: {ARGUMENTS: ((observation, None), {"connectors": list(connectors)})}}


def policy(changes):
    return {POLICY: {f"policy_spec.{path}": value for path, value in changes.items()}}


def tensor(name, value):
    return {f"{MODULE}module_state.pkl": {(name,): value}}


def edit(recorded, files):
    """Set each dotted path to its value, or with `...` delete it."""
    for name, changes in files.items():
        with recorded.editing(name) as saved:
            for path, value in changes.items():
                steps = path.split(".") if isinstance(path, str) else path
                *outer, last = (int(step) if step and step.isdecimal() else step for step in steps)
                holder = saved
                for step in outer:
                    holder = holder[step]
                if value is ...:
                    del holder[last]
                else:
                    holder[last] = value


def nested(depth):
    return container("Tuple", (nested(depth - 1),)) if depth else box(5)


STATISTICS = (None, "running_stats", "0")
UNSUPPORTED = {
    "mine.Own is custom": (
        "sac",
        {MODULE + CONSTRUCTOR: {"class": Global("mine", "Own"), ARGUMENTS: ONE_CONFIG}},
    ),
    "as one RLModuleConfig": ("sac", {MODULE + CONSTRUCTOR: {ARGUMENTS: ONE_CONFIG}}),
    "order of its connectors": ("sac", {INBOUND + CONSTRUCTOR: {f"{ARGUMENTS}.1.connectors": ...}}),
    "mine.Pipeline is custom": (
        "sac",
        {OUTBOUND + CONSTRUCTOR: {"class": Global("mine", "Pipeline"), ARGUMENTS: ((), {})}},
    ),
    "mine.Step is custom": ("sac", inbound(box(5), (Global("mine", "Step"), (), None))),
    "RLModule DreamerV3TorchRLModule": (
        "sac",
        {MODULE + CONSTRUCTOR: {"class": Global("ray.rllib.algorithms.it", "DreamerV3TorchRLModule")}},
    ),
    "connector Smooth": (
        "sac",
        {OUTBOUND + CONSTRUCTOR: {f"{ARGUMENTS}.1.connectors.0": connector("it", "Smooth")}},
    ),
    "MultiBinary action": ("sac", module(action_space=space("MultiBinary", "multi_binary", n=3))),
    "not a Box": ("sac", module(observation_space=space("Discrete", "discrete", n=5))),
    "no encoder for an observation of float32[5, 1]": ("sac", module(observation_space=box(5, 1))),
    "observation space is empty": ("sac", module(observation_space=container("Dict", {}))),
    "key 0.5 in the observation": ("sac", module(observation_space=container("Dict", {0.5: box(5)}))),
    "does not start at 0": ("sac", inbound(space("Discrete", "discrete", n=5, start=1), FLATTEN)),
    "FrameStacking of float32[5]": ("sac", inbound(box(5), connector("it", "FrameStacking", num_frames=2))),
    "without a space for each agent": (
        "sac",
        inbound(
            box(5),
            connector("it", "FlattenObservations", multi_agent=True),
            connector("it", "AgentToModuleMapping"),
        ),
    ),
    "spaces of no agent": (
        "multi-agent-two-modules",
        {
            MODULE.replace("default_policy", "right") + CONSTRUCTOR: {f"{ARGUMENTS}.1.action_space": box(77)},
        },
    ),
    "without conv_filters": ("ppo-cnn-same-padding", module(**{"model_config.conv_filters": None})),
    "MeanStdFilter of this Ray": ("ppo-mean-std-filter", {FILTER: {(None, "running_stats"): ...}}),
    "without its policy_spec": ("v2-9-sac", {POLICY: {"policy_spec": ...}}),
    "env_runner_cls mine.Runner": ("v2-9-sac", policy({"config.env_runner_cls": Global("mine", "Runner")})),
    "action space of uint8": ("v2-9-sac", policy({"action_space.space": old_box((3,), 0, 9, "uint8")})),
    "order of the connectors": (
        "v2-9-sac",
        {
            POLICY: {
                "connector_configs.action": (
                    "",
                    [("ClipActionsConnector", None), ("NormalizeActionsConnector", None)],
                )
            }
        },
    ),
    "post_fcnet_hiddens after convolutions": (
        "v2-9-ppo-cnn",
        policy({"config.model.no_final_linear": True, "config.model.post_fcnet_hiddens": [4]}),
    ),
}
ODD = {
    "action space needs 14 numbers": ("v2-9-sac", policy({"action_space.space": old_box((7,), -1, 1)})),
    "not in one pixel": ("v2-9-ppo-cnn", policy({"observation_space.space": old_box((60, 60, 2))})),
    "'none' in place of numbers": ("v2-9-sac", policy({"action_space.space.low": "none"})),
    "None in place of numbers": ("v2-9-sac", policy({"action_space.space.low": as_text(np.array(["a"]))})),
    "0 is not a stride": ("ppo-cnn-same-padding", module(**{"model_config.conv_filters": [[4, 4, 0]]})),
    "no tensor pi.net.mlp.0.bias": ("ppo-lstm", tensor("pi.net.mlp.0.bias", ...)),
    "pi.net.mlp.0.weight is not a matrix": ("ppo-lstm", tensor("pi.net.mlp.0.weight", np.ones(3))),
    "pi.net.mlp.0.bias is complex64": ("ppo-lstm", tensor("pi.net.mlp.0.bias", np.ones(3, "c8"))),
    "or too deep": ("sac", module(observation_space=nested(66))),
    "MeanStdFilter do not fit": ("ppo-mean-std-filter", {FILTER: {(None, "running_stats"): []}}),
    "do not fit the observation": (
        "ppo-mean-std-filter",
        {FILTER: {(*STATISTICS, "mean_array"): np.ones(2)}},
    ),
    "not laid out as expected": ("sac", {MODULE + CONSTRUCTOR: {ARGUMENTS: ...}}),
}


@pytest.mark.parametrize("words", UNSUPPORTED | ODD)
def test_a_whole_checkpoint_is_refused_for_its_cause_and_not_as_damaged(case, words):
    name, files = (UNSUPPORTED | ODD)[words]
    recorded = case(name)
    (recorded.path / "rllib_checkpoint.json").write_text(json.dumps({"ray_version": "3.0.0.dev0"}))
    edit(recorded, files)
    with pytest.raises(UnsupportedError if words in UNSUPPORTED else CheckpointError) as caught:
        recorded.extract(module="right" if "multi-agent" in name else None)
    assert words in caught.value.problem
    assert "damaged" not in str(caught.value)


def test_the_tensors_of_an_early_build_can_still_be_described(case, cli):
    recorded = case("ppo-mean-std-filter")
    edit(recorded, UNSUPPORTED["as one RLModuleConfig"][1])
    status, printed, _ = cli("inspect", recorded.path)
    assert (status, "observation_filter.mean" in printed) == (0, True)


@pytest.mark.parametrize(
    ("files", "given", "words"),
    [
        (["checkpoint-10"], "checkpoint-10", r"Ray 2\.0 or earlier"),
        (["checkpoint-10", "checkpoint-10.tune_metadata"], "", r"Ray 2\.0 or earlier"),
        (
            ["algorithm_state.pkl", "learner/module_state/default_policy/module_state_dir/module_state.pt"],
            "",
            r"new API stack of a Ray before 2\.40",
        ),
    ],
)
def test_the_layout_of_an_early_ray(tmp_path, files, given, words):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"\x80\x04}.")
    with pytest.raises(UnsupportedError, match=words):
        rebuild.extract(tmp_path / given)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("rllib_checkpoint.json", b'{"ray_v', "truncated or damaged JSON"),
        (f"{MODULE}module_state.pkl", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (MODULE + CONSTRUCTOR, None, f"has no {MODULE}{CONSTRUCTOR}"),
    ],
)
def test_a_file_that_was_not_copied_whole(case, name, content, words):
    recorded = case("sac")
    (recorded.path / name).unlink()
    if content:
        (recorded.path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=words):
        recorded.extract()


@pytest.mark.parametrize(
    ("name", "file", "path"),
    [
        ("v2-9-ppo-discrete", POLICY, ("policy_spec", "config", "model", "fcnet_activation")),
        ("v2-9-ppo-cnn", POLICY, ("policy_spec", "config", "model", "conv_activation")),
        ("v2-9-ppo-discrete", POLICY, ("policy_spec", "config", "model")),
        ("v2-9-ppo-mean-std-filter", POLICY, ("policy_spec", "config", "observation_filter")),
        ("dqn-dueling", MODULE + CONSTRUCTOR, (ARGUMENTS, 1, "model_config", "dueling")),
    ],
)
def test_a_setting_that_rllib_always_saves_gets_no_default(case, name, file, path):
    recorded = case(name)
    with recorded.editing(file) as saved:
        for key in path[:-1]:
            saved = saved[key]
        del saved[path[-1]]
    with pytest.raises(CheckpointError, match=f"lacks {path[-1]}, which RLlib always saves"):
        recorded.extract()
