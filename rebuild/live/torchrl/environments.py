"""What a TorchRL environment, or an example of its data, says of a policy's inputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl import data as specs
from torchrl import envs

from rebuild.errors import OptionError, UnsupportedError
from rebuild.graph import ports
from rebuild.live.loading import is_a
from rebuild.live.torchrl import statistics, wrappers
from rebuild.live.torchrl.inverse import Inverse
from rebuild.live.torchrl.transforms import (
    after_transforms,
    as_keys,
    check_frozen,
    ignores_keys,
    is_input,
    unwrapped,
)
from rebuild.readers.common.keys import Key, shown
from rebuild.readers.common.notes import Notes
from rebuild.readers.common.observations import Observation

IS_INIT = ("is_init",)


@dataclass
class InputSpec:
    """The tensordict that a policy is given, for one sample."""

    entries: dict[Key, Observation] = field(default_factory=dict)
    """The entries before the transforms. The policy need not use them all."""
    dtypes: dict[Key, torch.dtype] = field(default_factory=dict)
    groups: dict[Key, tuple[int, ...]] = field(default_factory=dict)
    """The batch size of each nested tensordict, outer ones first."""
    transforms: list[Any] = field(default_factory=list)
    transformed: list[Key] = field(default_factory=list)
    """The keys that the policy reads, and the transforms may have written."""
    left_raw: set[Key] = field(default_factory=set)
    """The keys whose transforms were left out, because the policy does not say that it reads them."""
    actions: Any = None
    """The spec of the actions, if known."""
    inverse: Inverse | None = None
    """What the environment does to the policy's action, if anything."""
    notes: Notes = field(default_factory=Notes)

    def add(
        self, key: Key, shape: Sequence[int], dtype: torch.dtype, space: ports.Space | None = None
    ) -> None:
        kind: ports.DType = "uint8" if dtype == torch.uint8 else "float32"
        if dtype == torch.bool or isinstance(space, ports.MultiBinary):
            kind, space = "float32", ports.MultiBinary()
        elif not (dtype.is_floating_point or dtype == torch.uint8):
            kind = "int64"
        is_pixels = kind == "uint8" and len(shape) >= 3 and shape[-1] <= 4 < shape[-3]
        self.entries[key] = Observation(tuple(shape), kind, space, "hwc" if is_pixels else None)
        self.dtypes[key] = dtype

    def tensordict(self, tensors: Mapping[Key, torch.Tensor], rows: int) -> Any:
        """The entries as the policy gets them."""
        return after_transforms(self.transforms, self.raw_tensordict(tensors, rows))

    def raw_tensordict(self, tensors: Mapping[Key, torch.Tensor], rows: int) -> Any:
        data = TensorDict({}, [rows])
        for key, shape in self.groups.items():
            data.set(key, TensorDict({}, [rows, *shape]))
        for key, tensor in tensors.items():
            data.set(key, tensor.to(self.dtypes.get(key, tensor.dtype)))
        return data


def from_example(example: Any, reads: Sequence[Key]) -> InputSpec:
    if not isinstance(example, Mapping):
        if len(reads) != 1:
            problem = f"The policy reads {', '.join(map(shown, reads))}, and `example` is one tensor."
            raise OptionError(problem, "Give a TensorDict with a batch size of [1].")
        example = {reads[0]: example}
    data = example if hasattr(example, "batch_size") else TensorDict(dict(example), [])
    input_spec = InputSpec()
    for key in as_keys(data.keys(True)):
        item = data.get(key)
        if key[0] == "next" or not (torch.is_tensor(item) or isinstance(item, TensorDict)):
            continue
        if isinstance(item, TensorDict):
            input_spec.groups[key] = tuple(item.batch_size[1:])
        elif item.shape[:1] == (1,):
            input_spec.add(key, item.shape[1:], item.dtype)
        else:
            problem = f"{shown(key)} in `example` has shape {list(item.shape)}, and no batch axis of one."
            raise OptionError(problem, "Use data.unsqueeze(0) for one step, or data[:1] for a batch.")
    input_spec.groups = dict(sorted(input_spec.groups.items()))
    return input_spec


def from_environment(env: Any, reads: Sequence[Key], with_frames: bool = False) -> InputSpec:
    """The entries of `env`, and those of its transforms that the keys `reads` pass through.

    With `with_frames`, CatFrames may be among them.
    """
    for transform in unwrapped(env)[1]:
        statistics.check_initialised(transform)
    # Before their keys are read, since some transforms settle those only when they are asked for a spec.
    final = env.full_observation_spec_unbatched
    base, chain = unwrapped(env)
    used, notes = _passed_through(chain, reads, as_keys(env.reward_keys)), Notes()
    for transform in used:
        if not (with_frames and type(transform) is envs.CatFrames):
            check_frozen(transform)
        statistics.check_trained(transform, notes)
    wrappers.check_below(env, base, notes)
    written = {key for transform in used for key in as_keys(transform.out_keys)}
    is_opaque = any(not transform.out_keys or ignores_keys(transform) for transform in used)
    skipped = [transform for transform in chain if transform not in used and not is_input(transform)]
    input_spec = InputSpec(
        transforms=used,
        transformed=[key for key in reads if key in written or is_opaque],
        left_raw={key for transform in skipped for key in as_keys(transform.out_keys)},
        actions=env.full_action_spec_unbatched,
        notes=notes,
    )
    for spec in (base.full_observation_spec_unbatched, base.full_reward_spec_unbatched):
        _add_specs(input_spec, spec, as_keys(spec.keys(True)))
    later = [key for key in as_keys(final.keys(True)) if key not in input_spec.entries and key not in written]
    _add_specs(input_spec, final, later)
    input_spec.groups = dict(sorted(input_spec.groups.items()))
    return input_spec


def space_of(spec: Any) -> ports.Space | None:
    if isinstance(spec, specs.OneHot | specs.Binary):
        return ports.MultiBinary()
    if isinstance(spec, specs.MultiCategorical):
        return ports.MultiDiscrete(tuple(np.broadcast_to(spec.nvec.cpu(), spec.shape).ravel().tolist()))
    if isinstance(spec, specs.Categorical):
        return ports.Discrete(int(spec.space.n))
    if isinstance(spec, specs.Bounded):
        return ports.Box.between(*(bound.cpu().numpy() for bound in (spec.space.low, spec.space.high)))
    return None


def _add_specs(input_spec: InputSpec, composite: Any, keys: Iterable[Key]) -> None:
    for key in keys:
        spec = composite[key]
        if spec is None or isinstance(spec, specs.NonTensor) or min(spec.shape, default=1) < 1:
            continue
        if isinstance(spec, specs.Composite):
            input_spec.groups.setdefault(key, tuple(spec.shape))
        else:
            input_spec.add(key, spec.shape, spec.dtype, space_of(spec))


def _passed_through(chain: Sequence[Any], reads: Sequence[Key], rewards: Sequence[Key]) -> list[Any]:
    """The transforms that the keys `reads` depend on, in their order."""
    needed, used = set(reads), []
    for transform in reversed(chain):
        _check_primer(transform, reads)
        keys = as_keys(transform.out_keys)
        writes_needed = any(key == other[: len(key)] for key in keys for other in needed)
        # With no keys of their own, these two act on whatever they find.
        acts_on_all = not keys and is_a(transform, "DTypeCastTransform", "VecNorm")
        if ignores_keys(transform):
            needed |= {key for other in chain for key in as_keys(other.out_keys)} - set(rewards)
        elif is_input(transform) or not (writes_needed or acts_on_all):
            continue
        used.append(transform)
        needed |= set(as_keys(transform.in_keys))
    return used[::-1]


def _check_primer(transform: Any, reads: Sequence[Key]) -> None:
    if not is_a(transform, "TensorDictPrimer"):
        return
    for key in as_keys(transform.primers.keys(True, True)):
        start = transform.default_value
        if isinstance(start, Mapping):
            start = start.get(key if len(key) > 1 else key[0], 0)
        if key in reads and (transform.random or callable(start) or np.any(np.asarray(start or 0))):
            raise UnsupportedError(
                f"The environment does not start {shown(key)} at zero, as every export does with its state.",
                "Wrap the policy in a function that adds the start, and pass example= and state=.",
            )
