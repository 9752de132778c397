import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl import envs
from torchrl import modules as rl
from torchrl.data import Categorical

from tests.readers.torchrl.oracle import ROWS, act, assert_same, check, extract, random, resize, wrap

PIXELS = {"in_keys": ["pixels"]}


@pytest.fixture(autouse=True, scope="module")
def resizing_with_torch():
    """torchvision's `resize` hands a tensor to this function."""

    def interpolate(self, x):
        mode = self.interpolation.value
        antialias = mode in ("bilinear", "bicubic")
        return nn.functional.interpolate(x.float(), (self.w, self.h), mode=mode, antialias=antialias).to(
            x.dtype
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(envs.Resize, "_apply_transform", interpolate)
        yield


def pixels(*shape):
    return torch.randint(256, (ROWS, *shape), dtype=torch.uint8)


def shown(*transforms):
    """A policy whose action is the transformed image."""
    return TensorDictSequential(envs.Compose(*transforms), wrap(nn.Flatten(), "pixels"))


def turned():
    return envs.PermuteTransform((-1, -3, -2), **PIXELS)


def cast(**keys):
    return envs.DTypeCastTransform(torch.uint8, torch.float32, **keys)


@settings(max_examples=60)
@given(
    mode=st.sampled_from(["nearest", "nearest-exact", "bilinear", "bicubic"]),
    shape=st.tuples(st.sampled_from([1, 2, 7, 26, 84, 210]), st.integers(2, 30)),
    size=st.tuples(st.sampled_from([1, 7, 14, 22, 84]), st.integers(1, 60)),
)
def test_resize(tmp_path_factory, mode, shape, size):
    policy = shown(envs.ToTensorImage(), resize(*size, mode))
    check(policy, tmp_path_factory.getbasetemp(), pixels(*shape, 2), "pixels", obs_shape=(*shape, 2))


def test_the_pixel_policy_of_the_export_tutorial(tmp_path):
    steps = [envs.ToTensorImage(), resize(84, 84, "nearest"), envs.GrayScale()]
    net = wrap(rl.ConvNet.default_atari_dqn(num_actions=6), "pixels", "action_value")
    explorer = TensorDictSequential(
        net, rl.QValueModule(spec=Categorical(6)), rl.EGreedyModule(Categorical(6))
    )
    policy, frames = (
        TensorDictSequential(envs.Compose(*steps, envs.StepCounter())[:-1], explorer),
        pixels(210, 160, 3),
    )
    expected = act(policy, {"pixels": frames})
    got = extract(policy.select_out_keys("action"), tmp_path, obs_shape=(210, 160, 3), outputs="scores").run(
        frames.numpy()
    )
    assert_same(got["scores"], expected["action_value"])
    assert (got["action"] == expected["action"].numpy()).all()


BYTES = {
    "gray-then-cast": lambda: [turned(), envs.GrayScale(), cast(**PIXELS)],
    "gray-then-cast-of-all": lambda: [turned(), envs.GrayScale(), cast()],
    "gray-moved-then-cast": lambda: [turned(), envs.GrayScale(), turned(), cast(**PIXELS)],
    "cast-then-gray": lambda: [cast(**PIXELS), turned(), envs.GrayScale()],
    "cast-of-all-then-gray": lambda: [cast(), turned(), envs.GrayScale()],
    "cast-of-all-stops-scaling": lambda: [cast(), envs.ToTensorImage()],
    "moved-then-scaled": lambda: [envs.PermuteTransform((-2, -3, -1), **PIXELS), envs.ToTensorImage()],
    "gray-then-scaled": lambda: [turned(), envs.GrayScale(), envs.ToTensorImage(shape_tolerant=True)],
    "resized-then-gray": lambda: [turned(), resize(4, 5, "nearest"), envs.GrayScale(), cast(**PIXELS)],
    "bytes-kept": lambda: [envs.ToTensorImage(False, dtype=torch.uint8), envs.GrayScale(), cast(**PIXELS)],
    "clipped-then-gray": lambda: [envs.ClipTransform(high=200, **PIXELS), turned(), envs.GrayScale(), cast()],
    "clipped-is-float": lambda: [envs.ClipTransform(high=200, **PIXELS), envs.ToTensorImage()],
}


@pytest.mark.parametrize("name", BYTES)
def test_transforms_that_depend_on_the_type(name, tmp_path):
    rebuilt = check(shown(*BYTES[name]()), tmp_path, pixels(16, 9, 3), "pixels", obs_shape=(16, 9, 3))
    assert not any("type of the pixels" in note for note in rebuilt.notes)
    takes_floats = name in ("cast-of-all-then-gray", "moved-then-scaled", "clipped-then-gray")
    assert rebuilt.describe()["inputs"][0]["dtype"] == ("float32" if takes_floats else "uint8")


def test_pixels_whose_type_nothing_shows(tmp_path):
    policy = shown(envs.GrayScale(), envs.ObservationNorm(0.0, 2.0, **PIXELS))
    assert (
        "If they were uint8"
        in check(policy, tmp_path, random(3, 4, 4), "pixels", obs_shape=(3, 4, 4)).notes[0]
    )
