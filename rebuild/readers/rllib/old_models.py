"""The old stack's built-in torch models."""

from collections.abc import Sequence

from rebuild.compose import activations
from rebuild.containers.arrays import as_int
from rebuild.errors import GraphError
from rebuild.graph.values import Value, concat
from rebuild.readers.common.observations import Observed
from rebuild.readers.common.spaces import Box, Discrete, MultiDiscrete
from rebuild.readers.rllib import networks
from rebuild.readers.rllib.networks import RayWeights
from rebuild.readers.rllib.saved import Config, refuse


def fully_connected(weights: RayWeights, prefix: str, config: Config, x: Value, has_outputs: bool) -> Value:
    """RLlib's FullyConnectedNetwork. Without outputs, as under an LSTM, it gives its last features."""
    first = config.get("fcnet_hiddens") or ()
    count = len(first) + len(config.get("post_fcnet_hiddens") or ())
    # The later layers have an activation of their own only when there are no earlier ones.
    setting = "fcnet_activation" if first else "post_fcnet_activation"
    ends_hidden = has_outputs and config.get("no_final_linear")
    for index in range(max(count, 1) if ends_hidden else count):
        x = networks.activation(config, setting)(weights.dense(x, f"{prefix}_hidden_layers.{index}._model.0"))
    return weights.dense(x, f"{prefix}_logits._model.0") if has_outputs and not ends_hidden else x


def vision(weights: RayWeights, prefix: str, config: Config, image: Value, has_outputs: bool) -> Value:
    filters = networks.conv_filters(config, image)
    activation = networks.activation(config, "conv_activation")
    x = image.transpose(2, 0, 1)
    for index, (_, _, stride) in enumerate(filters):
        padded = index < len(filters) - 1
        x = activation(weights.conv(x, f"{prefix}_convs.{index}._model.{int(padded)}", stride, padded))
    if not has_outputs:
        return x.flatten()
    if x.shape[1:] != (1, 1):
        raise GraphError(f"the convolutions end in {x.type}, and not in one pixel")
    later = len(config.get("post_fcnet_hiddens") or ())
    if config.get("no_final_linear"):
        if later:
            refuse("post_fcnet_hiddens after convolutions with no_final_linear")
        return x.flatten()
    if not later:
        return weights.conv(x, f"{prefix}_logits._model.1", 1, same=False).flatten()
    x = x.flatten()
    for index in range(later):
        x = weights.dense(x, f"{prefix}_convs.{len(filters) + 1 + index}._model.0")
        if index < later - 1:  # RLlib leaves the last hidden layer without its activation.
            x = networks.activation(config, "post_fcnet_activation")(x)
    return weights.dense(x, f"{prefix}_logits._model.0")


def complex_input(
    weights: RayWeights, prefix: str, config: Config, parts: Sequence[Observed], has_outputs: bool
) -> Value:
    """A network for each leaf of the observation, whose indices are one-hot already, and one for the join."""
    kept = ("fcnet_hiddens", "fcnet_activation", "conv_filters", "conv_activation")
    inner = {setting: config.get(setting) for setting in kept}
    features = []
    for index, (x, space) in enumerate(parts):
        if isinstance(space, Box) and len(space.shape) == 3:
            features.append(vision(weights, f"{prefix}cnns.{index}.", inner, x, False))
        else:
            kind = "one_hot" if isinstance(space, Discrete | MultiDiscrete) else "flatten"
            features.append(fully_connected(weights, f"{prefix}{kind}.{index}.", inner, x.flatten(), False))
    later = {setting: config.get(setting) for setting in ("post_fcnet_hiddens", "post_fcnet_activation")}
    x = fully_connected(weights, f"{prefix}post_fc_stack.", later, concat(features), False)
    return weights.dense(x, f"{prefix}logits_layer._model.0") if has_outputs else x


def q_values(weights: RayWeights, config: Config, features: Value, actions: int) -> Value:
    """DQN's heads. `config` is the algorithm's."""

    def stream(module: str, letter: str) -> Value:
        x = features
        for index in range(len(config["hiddens"] or ())):
            x = activations.relu(weights.dense(x, f"{module}.dueling_{letter}_{index}._model.0"))
        return weights.dense(x, f"{module}.{letter}._model.0") if config["hiddens"] else x

    scores = stream("advantage_module", "A")
    is_distributional = as_int(config["num_atoms"], "num_atoms") > 1
    if is_distributional:
        scores = scores.reshape(actions, -1)
    if config["dueling"]:
        scores = scores - scores.mean(0, keepdims=True) + stream("value_module", "V")
    return networks.expected_values(scores, config) if is_distributional else scores
