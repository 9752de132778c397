"""The old stack's preprocessors, and its choice of a model for an observation space."""

from rebuild.graph.builder import Builder
from rebuild.graph.values import Value, concat
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.observations import Observed
from rebuild.readers.common.spaces import Box, Discrete, MultiDiscrete
from rebuild.readers.rllib import observations, old_models, spaces
from rebuild.readers.rllib.networks import RayWeights
from rebuild.readers.rllib.observations import Filter, Parts
from rebuild.readers.rllib.saved import Config, refuse
from rebuild.readers.rllib.spaces import Tree

_ATARI_SCREEN, _ATARI_RAM = (210, 160, 3), (128,)


class Preprocessing:
    """The observation on its way to the model."""

    def __init__(self, builder: Builder, saved: Config, connectors: list[str] | None, notes: Notes) -> None:
        self._notes = notes
        what = "the observation space"
        self._model_space = spaces.from_dict(saved["space"], what).only
        self._raw = spaces.from_dict(saved.get("original_space", saved)["space"], what)
        self._preprocessed = (
            "original_space" in saved if connectors is None else "ObsPreprocessorConnector" in connectors
        )
        self._parts = observations.declare(builder, self._raw, notes, has_images=True)
        self._flat: Value | None = None
        if self._preprocessed:
            self._parts = _preprocess(self._parts, self._raw, notes)
            if self._raw.only is None:
                self._flat = concat([part.value.flatten() for part in self._parts.values()])

    def filter(self, filter: Filter) -> None:
        if self._flat is None:
            self._parts = filter(self._parts, self._notes)
            return
        self._flat = filter({(): Observed.of_floats(self._flat)}, self._notes)[()].value
        pieces = self._flat.split([part.value.size for part in self._parts.values()])
        self._parts = {
            path: Observed.of_floats(piece.reshape(*part.value.shape))
            for (path, part), piece in zip(self._parts.items(), pieces, strict=True)
        }

    def through_model(self, weights: RayWeights, prefix: str, config: Config, has_outputs: bool) -> Value:
        """The result of the model that RLlib picks for this space."""
        leaves = self._raw.leaves.values()
        values = [observations.encoded(part, False) for part in self._parts.values()]
        rank = len(self._model_space.shape) if isinstance(self._model_space, Box) else None
        if rank == 3:
            return old_models.vision(weights, prefix, config, values[0], has_outputs)
        if rank == 1 and not any(isinstance(leaf, Box) and len(leaf.shape) > 1 for leaf in leaves):
            x = values[0] if self._flat is None else self._flat
            return old_models.fully_connected(weights, prefix, config, x, has_outputs)
        parts = [Observed(value, leaf) for value, leaf in zip(values, leaves, strict=True)]
        return old_models.complex_input(weights, prefix, config, parts, has_outputs)


def _preprocess(parts: Parts, raw: Tree, notes: Notes) -> Parts:
    if not raw.was_sorted:
        refuse(
            "A Dict observation whose keys are not sorted",
            "the old API stack orders them by the type of dict that the environment returns",
        )
    if raw.only is None:
        notes.built_in.append("flattening of the observation")

    def one(part: Observed) -> Observed:
        if isinstance(part.space, Discrete | MultiDiscrete):
            notes.built_in.append("one-hot encoding")
            return Observed.of_floats(observations.encoded(part, True))
        if part.space.shape == _ATARI_SCREEN:
            refuse("An observation of shape [210, 160, 3]", "RLlib resizes it as an Atari screen")
        if part.space.shape == _ATARI_RAM:
            notes.specific.append(
                "RLlib takes any observation of shape [128] for Atari memory, and maps it to "
                "(x - 128) / 128. This policy does the same."
            )
            return Observed.of_floats((part.value - 128.0) / 128.0)
        return part

    return {path: one(part) for path, part in parts.items()}
