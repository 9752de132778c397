"""The table of the libraries whose checkpoints rebuild reads."""

from typing import NamedTuple

from rebuild.errors import listed_with_and


class Library(NamedTuple):
    package: str
    """Its `Reader`, in `rebuild.readers`. Imported on demand, since start-up is most of `extract`'s time."""
    names: tuple[str, ...]
    options: tuple[str, ...]
    """The options that apply to its checkpoints. Any other is refused."""
    marks: tuple[str, ...]
    """A folder with one of these files is a checkpoint, which is never written to."""
    is_live: bool
    """Whether `rebuild.live` has a package of that name too."""


BASELINES = Library(
    "baselines", ("Stable-Baselines3", "SBX"),
    ("vecnormalize", "no_vecnormalize", "channels_last", "outputs"),
    ("_stable_baselines3_version", "policy.pth"), is_live=True,
)  # fmt: skip
TORCHRL = Library(
    "torchrl", ("TorchRL",), ("outputs", "obs_shape", "agents", "group", "channels_last"), (), is_live=True
)
BRAX = Library(
    "brax", ("Brax",),
    ("config", "activation", "normalize", "no_normalize", "obs_key", "obs_shape", "channels_last", "outputs"),
    ("_METADATA", "manifest.ocdbt"), is_live=True,
)  # fmt: skip

FORMATS = (
    Library("onnx", ("ONNX",), ("action_output", "state_pair", "obs_shape"), (), is_live=False),
    Library("torchscript", ("TorchScript",), ("obs_shape", "action_output"), (), is_live=True),
    Library("keras", ("Keras",), ("action_output", "obs_shape", "config"), ("model.weights.h5",), False),
)

# Their readers are offered a file in this order.
LIBRARIES = (
    *FORMATS,
    BASELINES,
    Library("rllib", ("RLlib",), ("module", "outputs", "channels_last"), ("rllib_checkpoint.json",), False),
    Library(
        "benchmarl", ("BenchMARL",), ("outputs", "group", "agents", "action_low", "action_high"), (), True
    ),
    TORCHRL,
    BRAX,
    Library(
        "robots", ("rsl_rl", "rl_games", "skrl"),
        ("config", "activation", "action_low", "action_high", "obs_shape", "channels_last", "outputs"),
        ("params/agent.yaml", "cfgs.pkl"), is_live=False,
    ),
)  # fmt: skip

REFERENCE_OPTIONS = (
    "vecnormalize", "no_vecnormalize", "group", "config", "activation", "normalize", "no_normalize", "obs_key"
)  # fmt: skip
"""The options that describe the checkpoint after `verify --against`, when its library loads it."""

SOURCE_REFERENCE_OPTIONS = (
    "source", "set", "module", "obs_shape", "action_output", "no_normalize",
    "head", "action_low", "action_high",
)  # fmt: skip
"""The options that describe the weights after `verify --against`, when the user's own class is run."""

FILE_REFERENCE_OPTIONS = {
    "onnx": ("action_output", "state_pair"),
    "torchscript": ("action_output",),
    "pt2": ("action_output",),
}
"""The options that describe another tool's export after `verify --against`, by its kind."""


def names(libraries: tuple[Library, ...] = LIBRARIES) -> str:
    """Words that follow "checkpoints of". A format is no library, so its files are named apart."""
    trainers = listed_with_and(name for row in libraries if row not in FORMATS for name in row.names)
    formats = listed_with_and(name for row in libraries if row in FORMATS for name in row.names)
    return f"{trainers}, and {formats} files" if formats else trainers
