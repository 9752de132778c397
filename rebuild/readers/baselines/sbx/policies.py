"""The forward passes of SBX's actors, chosen by the class of the saved Flax module."""

import functools
from collections.abc import Callable
from typing import Any

from rebuild.compose import activations
from rebuild.containers.arrays import as_float
from rebuild.containers.records import Global, Record, class_name, describe, expect, identity
from rebuild.errors import TRUST_CODE, UnsupportedError
from rebuild.graph.builder import Builder
from rebuild.graph.values import Value, concat, constant
from rebuild.readers.baselines import actions, training
from rebuild.readers.baselines.assembly import ForwardPass
from rebuild.readers.baselines.saved import Saved
from rebuild.readers.baselines.vecnormalize import DictKey
from rebuild.readers.common import spaces
from rebuild.readers.common.flax import Scope, branches
from rebuild.readers.common.heads import Head
from rebuild.readers.common.jax_activations import read_activation
from rebuild.readers.common.notes import Notes, refuse_custom
from rebuild.readers.common.observations import Observed

_POLICIES = {
    "sbx.td3.policies.TD3Policy": "TD3",
    "sbx.sac.policies.SACPolicy": "SAC",
    "sbx.sac.policies.SimbaSACPolicy": "SAC",
    "sbx.tqc.policies.TQCPolicy": "TQC",
    "sbx.tqc.policies.SimbaTQCPolicy": "TQC",
    "sbx.crossq.policies.CrossQPolicy": "CrossQ",
    "sbx.crossq.policies.SimbaCrossQPolicy": "CrossQ",
    "sbx.ppo.policies.PPOPolicy": "PPO",
    "sbx.ppo.policies.CnnPolicy": "PPO",
    "sbx.dqn.policies.DQNPolicy": "DQN",
    "sbx.dqn.policies.CNNPolicy": "DQN",
}
_NATURE_CNN = Global("sbx.common.jax_layers", "NatureCNN")
_CNN_Q_NETWORKS = ("sbx.dqn.policies.CnnQNetwork", "sbx.dqn.policies.NatureCNN")

# Every field that a stock module has had. Another one would be from a release that may act otherwise.
_FIELDS = {
    "action_dim", "activation_fn", "batch_norm_momentum", "continuous", "features_dim", "features_extractor",
    "log_std_init", "log_std_max", "log_std_min", "max_num_choices", "n_actions", "n_units", "net_arch",
    "num_discrete_choices", "ortho_init", "renorm_warmup_steps", "scale_factor", "split_indices",
    "use_batch_norm", "name", "parent", "scope", "apply", "reset_noise",
}  # fmt: skip


class _Module:
    """The Flax module of a train state, which is the truth about the network, with its parameters."""

    def __init__(self, policy: Record, state_name: str, known: Any, role: str) -> None:
        state = expect(policy[state_name], Record, state_name)
        method = state["apply_fn"]
        is_method = isinstance(method, Record) and len(method.args) == 2
        if not is_method or identity(method.args[0]) != Global("flax.linen.module", "Module.apply"):
            refuse_custom(f"The apply_fn of the {role}")
        self.fields: Record = expect(method.args[1], Record, f"the {role}")
        self.kind = class_name(self.fields)
        if not isinstance(self.fields.callee, Global) or self.kind not in known:
            refuse_custom(f"The {role} class {self.kind}")
        for name in self.fields.attributes:
            if name not in _FIELDS and not name.startswith("_"):
                problem = f"The {role} has the setting {name!r}, from an SBX that rebuild does not know."
                raise UnsupportedError(problem, TRUST_CODE)
        self.extractor = self.fields.get("features_extractor")
        if self.extractor not in (None, _NATURE_CNN):
            refuse_custom(f"The features extractor {describe(self.extractor)}")
        # Before 0.13 only PPO had a choice.
        saved = self.fields.get("activation_fn")
        self.activation = activations.relu if saved is None else read_activation(saved)
        # The online parameters, never the target's. CrossQ keeps one level less.
        params = expect(branches(state["params"]), dict, state_name)
        params = params["params"] if list(params) == ["params"] else params
        self.scope = Scope.read(params, state.get("batch_stats", {}), state_name, "stock SBX", TRUST_CODE)

    @property
    def depth(self) -> int:
        """The number of hidden layers. DQN, and PPO before 0.20, have two whatever `net_arch` says."""
        return len(self.fields["net_arch"]) if "net_arch" in self.fields.attributes else 2

    @property
    def has_cnn(self) -> bool:
        return self.extractor is not None or self.kind in _CNN_Q_NETWORKS


def read_network(saved: Saved) -> ForwardPass:
    policy = saved.sbx_policy
    if not isinstance(policy.callee, Global) or class_name(policy) not in _POLICIES:
        refuse_custom(f"The policy class {class_name(policy)}")
    if patched := {"predict", "_predict", "select_action", "prepare_obs"} & set(policy.attributes):
        refuse_custom(f"The policy's own {min(patched)}")
    algorithm = _POLICIES[class_name(policy)]
    actor = _Module(policy, "qf_state" if algorithm == "DQN" else "actor_state", _FORWARD, "actor")

    difference = ""
    if algorithm == "PPO":
        difference = training.sbx_ppo_difference(saved, bool(policy["_squash_output"]))

    def forward(builder: Builder, entries: dict[DictKey, Observed], notes: Notes) -> Head:
        x = _observation(entries, actor.has_cnn, notes)
        head = _FORWARD[actor.kind](actor, x, saved, notes)
        actor.scope.params.require_all_used()
        for name, own in (("action", saved.action_space), ("observation", saved.policy_space)):
            later = spaces.read_space(saved[f"{name}_space"], f"the {name} space")
            if training.have_other_bounds(own, later):
                notes.specific.append(
                    f"The model was given other {name} bounds after its policy was made. `predict` still "
                    "has the policy's, and so does the export."
                )
        return head

    name = saved.algorithm(algorithm) + (" (SimBa)" if "Simba" in actor.kind else "")
    return ForwardPass(name, forward, [None] if actor.has_cnn else [], one_hot=False, difference=difference)


def _observation(entries: dict[DictKey, Observed], for_cnn: bool, notes: Notes) -> Value:
    """SBX has none of Stable-Baselines3's preprocessing: every entry goes in as its raw numbers."""
    for key, entry in entries.items():
        if key is not None and isinstance(entry.space, spaces.Discrete):
            raise UnsupportedError(f"SBX's `predict` fails on a Dict with a Discrete entry, as {key!r} is.")
    values = [entry.value.cast("float32") for entry in entries.values()]
    if for_cnn:
        notes.built_in.append("pixels divided by 255")
        return concat(values, 0) / 255.0
    return concat([value.flatten() for value in values])


def _mlp(module: _Module, x: Value) -> Value:
    for _ in range(module.depth):
        x = module.activation(module.scope.dense(x))
    return x


def _nature_cnn(module: _Module, scope: Scope, x: Value) -> Value:
    for stride in (4, 2, 1):
        x = module.activation(scope.conv(x, stride))
    return module.activation(scope.dense_on_image(x))


def _simba(module: _Module, x: Value, norm: Callable[[Scope, Value], Value]) -> Value:
    x = module.scope.dense(x)
    for _ in range(module.depth):
        block = module.scope.child("SimbaResidualBlock")
        x = x + block.dense(module.activation(block.dense(norm(block, x))))
    return norm(module.scope, x)


def _crossq_simba(module: _Module, x: Value) -> Value:
    return _simba(module, module.scope.batch_renorm(x), Scope.batch_renorm)


def _crossq_mlp(module: _Module, x: Value) -> Value:
    if not module.fields["use_batch_norm"]:
        module.scope.skip("BatchRenorm")
        return _mlp(module, x)
    x = module.scope.batch_renorm(x)
    for _ in range(module.depth):
        x = module.scope.batch_renorm(module.activation(module.scope.dense(x)))
    return x


def _ppo_network(module: _Module, x: Value) -> Value:
    if module.extractor:
        x = _nature_cnn(module, module.scope.child("NatureCNN"), x)
    return module.scope.dense(_mlp(module, x))


def _tanh_action(mean: Value, saved: Saved, notes: Notes) -> Value:
    space = actions.box(saved.action_space)
    if saved.sbx_policy["_squash_output"]:
        return actions.squashed(mean, space, notes)
    notes.built_in.append("tanh squashing")
    return actions.clipped(activations.tanh(mean), space, notes)


def _td3(actor: _Module, x: Value, saved: Saved, notes: Notes) -> Head:
    return Head(_tanh_action(actor.scope.dense(_mlp(actor, x)), saved, notes))


def _squashed_gaussian(
    trunk: Callable[[_Module, Value], Value], actor: _Module, x: Value, saved: Saved, notes: Notes
) -> Head:
    x, space = trunk(actor, x), saved.action_space
    mean, log_std = actor.scope.dense(x), actor.scope.dense(x)
    low, high = (as_float(actor.fields[name], name) for name in ("log_std_min", "log_std_max"))
    extra_outputs = {
        "mean": lambda: mean.reshape(*space.shape),
        "log_std": lambda: log_std.clip(low, high).reshape(*space.shape),
    }
    return Head(_tanh_action(mean, saved, notes), extra_outputs=extra_outputs)


def _ppo(actor: _Module, x: Value, saved: Saved, notes: Notes) -> Head:
    policy, space = saved.sbx_policy, saved.action_space

    def value() -> Value:
        critic = _Module(policy, "vf_state", ["sbx.ppo.policies.Critic"], "critic")
        result = _ppo_network(critic, x)
        critic.scope.params.require_all_used()
        return result

    out = _ppo_network(actor, x)
    if not isinstance(space, spaces.Box):
        action = actions.best(out, space, notes)
        return Head(action, extra_outputs={"scores": lambda: out, "value": value}, has_logits=True)
    log_std = constant(actor.scope.params["log_std"], "log_std").reshape(*space.shape)
    extra_outputs = {"mean": lambda: out.reshape(*space.shape), "log_std": lambda: log_std, "value": value}
    if notes.acts_as == "training":
        return Head(training.action(out, saved, notes), extra_outputs=extra_outputs)
    if not policy["_squash_output"]:
        return Head(actions.clipped(out, space, notes), extra_outputs=extra_outputs)
    notes.built_in.append("clipping to [-1, 1]")
    return Head(actions.unscaled(out.clip(-1.0, 1.0), space, notes), extra_outputs=extra_outputs)


def _dqn(network: _Module, x: Value, saved: Saved, notes: Notes) -> Head:
    if network.has_cnn:
        # Before 0.23 the convolutions are the module's own layers.
        own = network.kind.endswith("NatureCNN")
        x = _nature_cnn(network, network.scope if own else network.scope.child("NatureCNN"), x)
    else:
        x = _mlp(network, x)
    q_values = network.scope.dense(x)
    return Head(actions.best(q_values, saved.action_space, notes), extra_outputs={"scores": lambda: q_values})


_sac = functools.partial(_squashed_gaussian, _mlp)
_FORWARD: dict[str, Callable[[_Module, Value, Saved, Notes], Head]] = {
    "sbx.td3.policies.Actor": _td3,
    "sbx.sac.policies.Actor": _sac,
    "sbx.tqc.policies.Actor": _sac,
    "sbx.common.policies.SquashedGaussianActor": _sac,
    "sbx.common.policies.SimbaSquashedGaussianActor": functools.partial(
        _squashed_gaussian, functools.partial(_simba, norm=Scope.layer_norm)
    ),
    "sbx.crossq.policies.Actor": functools.partial(_squashed_gaussian, _crossq_mlp),
    "sbx.crossq.policies.SimbaActor": functools.partial(_squashed_gaussian, _crossq_simba),
    "sbx.ppo.policies.Actor": _ppo,
    "sbx.dqn.policies.QNetwork": _dqn,
    **dict.fromkeys(_CNN_Q_NETWORKS, _dqn),
}
