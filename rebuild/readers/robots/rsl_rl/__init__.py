"""rsl_rl 1.0 to 6. The action is that of `get_inference_policy()`, with the wrapper's clipping."""

import re

from rebuild.bundle import Bundle
from rebuild.errors import OptionError
from rebuild.graph.ports import Box
from rebuild.graph.values import Value
from rebuild.readers.robots import clips, terms
from rebuild.readers.robots.config import DESCRIBE
from rebuild.readers.robots.rsl_rl import cnn
from rebuild.readers.robots.rsl_rl.heads import read_head
from rebuild.readers.robots.rsl_rl.model import RoleNetwork, class_name, is_first_release
from rebuild.readers.robots.run import Run

CONFIG_KEYS = ("algorithm", "num_steps_per_env")

_MODELS = (
    "ActorCritic", "ActorCriticRecurrent", "ActorCriticCNN", "StudentTeacher", "StudentTeacherRecurrent",
    "MLPModel", "RNNModel", "CNNModel",
)  # fmt: skip
_TRAINERS = r"(rsl_rl[\w.]*[.:])?(PPO|SAC|Distillation|(OnPolicy|OffPolicy|Distillation)Runner)"
_SETTINGS = (
    r"class_name|activation|(critic|teacher)_.*|(actor_|student_)?(hidden_dims|obs_normalization|cnn_cfg)|"
    r"rnn_(type|hidden_dim|hidden_size|num_layers)|init_noise_std|noise_std_type|state_dependent_std|"
    r"stochastic|network_cfg|distribution_cfg"
)
_FOR_TRAINING = (
    r"infos|.*optimizer.*|rnd_.*|(teacher|target_critic|return_normalizer)_state_dict|log_alpha|"
    r"max_abs_return"
)
_FOR_THE_REWARD = (
    r"((amp_)?discriminator(_normalizer)?|amp_(style_reward_)?normalizer)(_state_dict)?|amp_state(_dict)?"
)
"""What the forks with adversarial motion priors (AMP) save beside a stock actor."""
_NOT_THE_ACTORS = r"critic_|privileged_obs_norm_|model_state_dict\.(critic|teacher|memory_[ct]\.)"


def read(run: Run) -> Bundle:
    tensors = run.tensors(f"{_FOR_TRAINING}|{_FOR_THE_REWARD}")
    is_student = tensors.has_module("student_state_dict") or tensors.has_module("model_state_dict.student")
    actor, critic = (
        RoleNetwork(run, tensors, role) for role in ("student" if is_student else "actor", "critic")
    )
    # A fork is named here, before its sizes can fail to fit.
    tensors.require_all_used(f"{_NOT_THE_ACTORS}|{actor.stock_names}")
    if run.config:
        _require_whole(run, actor)
        _check_config(run, actor)
    elif run.files.has_env:  # Isaac Lab and mjlab write agent.yaml beside it, and their wrappers may clip.
        run.assume("that the run's agent.yaml set no clip_actions")

    images = cnn.declare_images(run, actor)
    features = cnn.features(actor, images)
    vector = _declare_vector(run, actor, actor.width - sum(part.size for part in features))
    vector = None if vector is None else run.clip_observation(vector)
    head = read_head(run, actor, actor.forward(vector, features))
    tensors.require_all_used(_NOT_THE_ACTORS)

    def value() -> Value:
        if not critic.groups and terms.ends_early(run.env.values):
            run.notes.specific.append("`value` is right only if the critic had no observation of its own.")
        is_shared = run.config.section("algorithm").flag("share_cnn_encoders")
        return critic.forward(vector, features if is_shared else cnn.features(critic, images))

    if "0.weight" in critic.mlp and _sees_the_same(run, actor, critic):
        head = head.with_output("value", value)
    head = run.clip_action(head, run.config.limit("clip_actions"))
    algorithm = "Distillation" if is_student else "SAC" if "log_alpha" in run.saved else "PPO"
    return run.finish(head, algorithm, actor.groups)


def _require_whole(run: Run, actor: RoleNetwork) -> None:
    """Refuse a config from which no release with this layout of tensors could make its runner."""
    config = run.config
    if not actor.settings:
        raise config.misfit(actor.settings.path[:-1], "the layout of a release that needs this section")
    if is_first_release(config):
        config.section("runner").require("rsl_rl", "algorithm_class_name", "num_steps_per_env")
        return
    models = ["policy"] if actor.prefix else [actor.role, "teacher" if actor.role == "student" else "critic"]
    config.require("rsl_rl", "algorithm", *models, "num_steps_per_env")
    sections = [config.section(name) for name in ("algorithm", *models)]
    # A runner takes all these names out of the config, and mjlab has saved it only after that.
    if any("class_name" in section.values for section in sections):
        for section in sections:
            section.require("rsl_rl", "class_name")
    # 2.x has no groups, and needs this setting instead.
    if not (actor.prefix and "empirical_normalization" in config.values):
        config.require("rsl_rl", "obs_groups")
    if run.options.config is None and "scene" in run.env.values and "obs_groups" in config.values:
        clips.doubt_missing(config, run.notes)


def _check_config(run: Run, actor: RoleNetwork) -> None:
    config, settings, runner = run.config, actor.settings, run.config.section("runner")
    holder, key = (settings, "class_name") if settings.get("class_name") else (runner, "policy_class_name")
    if name := class_name(holder, _MODELS, key):
        if name.endswith(("Recurrent", "RNNModel")) != (has_rnn := bool(actor.rnn.names())):
            raise holder.misfit(key, "an RNN" if has_rnn else "no RNN")
        if actor.prefix and name.startswith("Student") != (actor.role == "student"):
            raise holder.misfit(key, f"the tensors of `{actor.role}`")
    settings.allow_only(_SETTINGS)
    # Up to 3.x, a config can ask for a normaliser in a way that the release ignores.
    if not actor.prefix or actor.own.has_module(f"{actor.prefix}obs_normalizer"):
        settings.confirm(f"{actor.prefix}obs_normalization", bool(actor.normaliser.names()))
    if actor.prefix and "obs_groups" not in config.values and not is_first_release(config):
        config.confirm("empirical_normalization", bool(actor.normaliser.names()))
    clips.doubt_unapplied(config, ["clip_actions"], run.notes)
    for section, key in (
        (config, "class_name"),
        (config, "runner_class_name"),
        (config.section("algorithm"), "class_name"),
        (runner, "algorithm_class_name"),
    ):
        if (trainer := section.text(key)) and not re.fullmatch(_TRAINERS, trainer):
            run.notes.doubt(
                "custom",
                f"{trainer[:80]}, which trained this run, is not rsl_rl's own. If it changes the observation "
                "or the action around the stock policy, the export lacks that.",
                DESCRIBE.text,
            )


def _declare_vector(run: Run, actor: RoleNetwork, size: int) -> Value | None:
    """One input for all groups but the images, joined, since no file has the size of each."""
    groups = [group for group in actor.groups if group not in actor.cameras]
    if len(groups) > 1:
        run.notes.specific.append(f"Join the observation groups in this order: {', '.join(groups)}.")
    if "_mean" in actor.normaliser:
        run.notes.built_in.append("the observation's normalisation")
    if not actor.cameras:
        return run.builder.observation("float32", (size,), Box())
    recorded = actor.normaliser["_mean"].size if "_mean" in actor.normaliser else size
    if size < 0 or (size > 0) != bool(groups) or size != recorded:
        problem = "With this --obs-shape, the CNN's features do not fit the layer that follows."
        raise OptionError(problem, "Give the image's size in training, as CHANNELS,HEIGHT,WIDTH.")
    key = "_".join(groups)
    return run.builder.observation("float32", (size,), Box(), key=key) if groups else None


def _sees_the_same(run: Run, actor: RoleNetwork, critic: RoleNetwork) -> bool:
    """Whether the critic has no privileged observation, as far as the files show."""
    if (critic.width, critic.cameras) != (actor.width, actor.cameras):
        return False
    if critic.groups:
        return critic.groups == (actor.groups or ["policy"])
    is_privileged = run.env.section("observations").get("critic") or run.env.get("state_space")
    return not is_privileged and actor.groups in ([], ["policy"])
