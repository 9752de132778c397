"""--frame-stack, beside the real wrappers."""

import collections
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from tensordict import TensorDict
from torchrl.envs import CatFrames

import rebuild
from rebuild import InputError, OptionError
from tests.support.baselines import make_model, save
from tests.support.episodes import assert_plays_alike, copies
from tests.support.exports import assert_close, runners

pytestmark = pytest.mark.slow

VECTOR = spaces.Box(np.float32([1, -2, 0]), np.float32([2, 3, 9]))
WIDE = spaces.Box(-50, 50, (2,))
HWC, CHW, GREY = (spaces.Box(0, 255, shape, np.uint8) for shape in [(36, 40, 3), (2, 36, 40), (36, 40)])
DICT = spaces.Dict({"image": HWC, "grid": spaces.Box(-1, 1, (2, 3)), "state": VECTOR})


def trained(env, cls=PPO):
    space = env.observation_space
    kind = "MultiInput" if isinstance(space, spaces.Dict) else "Cnn" if space.dtype == np.uint8 else "Mlp"
    return make_model(cls, f"{kind}{'Lstm' * (cls is RecurrentPPO)}Policy", env)


def extract(model, folder, count, way, **options):
    path, statistics = save(model, folder)
    return rebuild.extract(path, frame_stack=count, stacked_by=way, **statistics | options)


@pytest.mark.parametrize(
    "space, cls, options",
    [
        (VECTOR, PPO, {}),
        (VECTOR, RecurrentPPO, {}),
        (CHW, PPO, {}),
        (HWC, PPO, {}),
        (HWC, PPO, {"channels_last": True}),
        (DICT, RecurrentPPO, {"channels_last": True}),
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_vec_frame_stack(tmp_path, space, cls, options, count):
    model = trained(env := VecFrameStack(copies(space, WIDE), count), cls)
    assert_plays_alike(extract(model, tmp_path, count, "vecframestack", **options), model, env)


@pytest.mark.parametrize("space", [VECTOR, GREY, spaces.Dict(a=VECTOR, b=spaces.Discrete(3, start=0))])
def test_frame_stack_observation(tmp_path, space):
    model = trained(env := copies(space, WIDE, lambda env: gym.wrappers.FrameStackObservation(env, 3)))
    assert_plays_alike(extract(model, tmp_path, 3, "FrameStackObservation"), model, env)


def test_frame_stack_observation_flattened(tmp_path):
    def wrap(env):
        return gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(env, 3))

    model = trained(env := copies(VECTOR, WIDE, wrap))
    policy = extract(model, tmp_path, 3, "FrameStackObservation")
    assert_plays_alike(policy, model, env)
    assert policy.describe()["inputs"][0]["space"] == {"type": "box", "low": [1, -2, 0], "high": [2, 3, 9]}


@pytest.mark.parametrize("cls, is_inside", [(PPO, True), (PPO, False), (SAC, False)])
@pytest.mark.parametrize("route", ["file", "live"])
def test_vec_normalize_on_either_side(tmp_path, cls, is_inside, route):
    env = copies(VECTOR, WIDE)
    env = VecFrameStack(VecNormalize(env), 3) if is_inside else VecNormalize(VecFrameStack(env, 3))
    model = trained(env, cls).learn(24)
    model.get_vec_normalize_env().training = False
    if route == "file":
        policy = extract(model, tmp_path, 3, "VecFrameStack")
    else:
        policy = rebuild.extract(model, frame_stack=3, stacked_by="VecFrameStack")
    assert_plays_alike(policy, model, env)
    assert policy.describe()["built_in"][0].startswith("VecNormalize" if is_inside else "3 frames")
    assert not any("VecFrameStack" in note for note in policy.notes)


def test_the_flags_are_named_and_other_statistics_refused(tmp_path):
    model = trained(VecFrameStack(VecNormalize(copies(VECTOR, WIDE)), 4)).learn(24)
    path, statistics = save(model, tmp_path)
    flags = "--frame-stack 4 --stacked-by VecFrameStack"
    with pytest.raises(OptionError, match=f"stats.pkl {flags}"):
        rebuild.extract(path)
    assert any(flags in note for note in rebuild.extract(path, vecnormalize=False).notes)
    with pytest.raises(OptionError, match=r"shape \[3\].* one of 2 frames, \[6\]"):
        rebuild.extract(path, frame_stack=2, stacked_by="VecFrameStack", **statistics)
    described = extract(model, tmp_path, 4, "VecFrameStack").describe()
    assert described["inputs"][0]["space"] == {"type": "box", "low": [1, -2, 0], "high": [2, 3, 9]}


@pytest.mark.parametrize(
    "space, count",
    [
        (spaces.Box(0, 255, (4, 36, 36), np.uint8), 4),
        (spaces.Box(-1, np.float32([[1, 2]] * 3)), 3),
        (HWC, 0),
        (spaces.Box(-1, np.float32([1, 1, 5, 5])), 0),
    ],
)
def test_only_a_space_that_looks_stacked_gets_a_hint(tmp_path, space, count):
    notes = rebuild.extract(save(trained(copies(space, WIDE)), tmp_path)[0]).notes
    assert [
        f"stack {count} " in note and "FrameStackObservation" in note
        for note in notes
        if "looks like" in note
    ] == [True] * bool(count)


def test_a_dict_that_was_stacked_and_flattened(tmp_path):
    space = spaces.Dict(a=VECTOR, b=WIDE)
    env = copies(
        space, WIDE, lambda it: gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(it, 2))
    )
    policy = extract(model := trained(env), tmp_path, 2, "FrameStackObservation", frame_terms=[3, 2])
    flat = SimpleNamespace(predict=lambda obs, *rest: policy.predict(np.hstack([obs["a"], obs["b"]]), *rest))
    assert_plays_alike(flat, model, env)


def test_normalised_frames_that_the_stack_truncates(tmp_path):
    env = VecFrameStack(VecNormalize(copies(spaces.Box(0, 255, (6,), np.uint8), WIDE)), 3)
    model = make_model(PPO, "MlpPolicy", env)
    env.reset()
    for route in (
        lambda: extract(model, tmp_path, 3, "VecFrameStack"),
        lambda: rebuild.extract(model, env=env),
    ):
        with pytest.raises(rebuild.UnsupportedError, match="keeps these frames as integers"):
            route()


@pytest.mark.parametrize("shape", [(8, 8, 2), (8, 8, 3), (7, 7, 3)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_small_image_needs_its_environment(tmp_path, shape, channels_last):
    env = VecFrameStack(copies(spaces.Box(0, 255, shape, np.uint8), WIDE), 4)
    model = make_model(PPO, "MlpPolicy", env)
    with pytest.raises(OptionError, match="along either end"):
        extract(model, tmp_path, 4, "VecFrameStack", channels_last=channels_last)
    assert_plays_alike(rebuild.extract(model, env=env), model, env)


@pytest.mark.parametrize(
    "wrap, way",
    [
        (lambda env: VecFrameStack(env(), 4), "VecFrameStack"),
        (lambda env: VecFrameStack(env(), 2), "CatFrames"),
        (lambda env: VecFrameStack(VecFrameStack(env(), 2), 2), "VecFrameStack"),
        (
            lambda env: env(lambda it: gym.wrappers.FrameStackObservation(it, 2, padding_type="zero")),
            "FrameStackObservation",
        ),
    ],
)
def test_flags_that_a_live_wrapper_contradicts(wrap, way):
    model = trained(wrap(lambda *inner: copies(VECTOR, WIDE, *inner)))
    with pytest.raises(OptionError, match="does not stack as frame_stack"):
        rebuild.extract(model, frame_stack=2, stacked_by=way)


def test_a_traced_image_is_stacked_on_the_channels_of_its_convolution():
    conv = torch.nn.Conv2d(4, 1, 8)
    policy = rebuild.extract(
        lambda x: conv(x / 2).flatten(1),
        example=torch.zeros(1, 4, 8, 8),
        frame_stack=4,
        stacked_by="CatFrames",
    )
    frame = torch.rand(1, 8, 8)
    assert_close(policy.predict(frame)[0], conv(frame.repeat(4, 1, 1) / 2).flatten().detach())


def convolved(before, channels):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(channels, 2, 3)
    return lambda x: conv(before(x)).flatten(1)


def standardised(x):
    return (x - x.mean((1, 2, 3), keepdim=True)) / (x.std((1, 2, 3), keepdim=True) + 1)


@pytest.mark.parametrize("way", ["VecFrameStack", "CatFrames"])
@pytest.mark.parametrize(
    "before, channels",
    [
        (torch.nn.ZeroPad2d(2), 4),
        (torch.nn.ReflectionPad2d(1), 4),
        (lambda x: x[:, :, 2:-2, 1:], 4),
        (torch.nn.MaxPool2d(2), 4),
        (torch.nn.GroupNorm(2, 4), 4),
        (torch.nn.LayerNorm([4, 16, 16]), 4),
        (torch.nn.Upsample(scale_factor=1.5, mode="bilinear"), 4),
        (torch.nn.PixelUnshuffle(2), 16),
        (standardised, 4),
        (lambda x: x.transpose(2, 3), 4),
        (lambda x: x[:, 1:] - x[:, :-1], 3),
        (lambda x: x.amax(1, keepdim=True), 1),
    ],
)
def test_the_channels_are_followed_to_the_first_convolution(before, channels, way):
    network = convolved(before, channels)
    policy = rebuild.extract(network, example=torch.zeros(1, 4, 16, 16), frame_stack=4, stacked_by=way)
    assert policy.describe()["inputs"][0]["shape"] == [1, 16, 16]
    frames, state = torch.rand(5, 1, 16, 16), None
    for frame in frames:
        action, state = policy.predict(frame, state)
    assert_close(action, network(frames[1:].transpose(0, 1))[0].detach())


@pytest.mark.parametrize(
    "shape, before, channels, frame",
    [
        ((16, 16, 4), lambda x: torch.nn.functional.pad(x.permute(0, 3, 1, 2), [1] * 4), 4, [16, 16, 1]),
        ((256,), lambda x: x.view(-1, 4, 8, 8), 4, [64]),
        ((48,), lambda x: x.view(-1, 4, 4, 3).permute(0, 2, 3, 1), 4, [12]),
        ((8, 12), lambda x: x[:, None], 1, [8, 3]),
    ],
    ids=["channels last", "flat", "over time", "one channel"],
)
def test_frames_along_the_last_axis_that_raise_no_doubt(shape, before, channels, frame):
    network, example = convolved(before, channels), torch.zeros(1, *shape)
    policy = rebuild.extract(network, example=example, frame_stack=4, stacked_by="VecFrameStack")
    assert policy.describe()["inputs"][0]["shape"] == frame


@pytest.mark.parametrize(
    "shape, network",
    [
        ((2, 4, 8, 8), convolved(lambda x: x.flatten(1, 2), 8)),
        ((8, 4, 8), convolved(lambda x: x.transpose(1, 2), 4)),
        ((256,), convolved(lambda x: x.view(-1, 8, 8, 4).permute(0, 3, 1, 2), 4)),
        ((4, 32), torch.nn.Sequential(torch.nn.Conv1d(4, 1, 3), torch.nn.Flatten())),
        ((4, 8, 8), torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 2))),
    ],
    ids=["two cameras", "channels between", "flat and interleaved", "lidar", "no convolution"],
)
def test_frames_that_may_lie_along_another_axis(shape, network):
    options = {"example": torch.zeros(1, *shape), "frame_stack": 4, "stacked_by": "CatFrames"}
    with pytest.raises(OptionError, match=r"(?s)strip of each frame.*--accept inputs"):
        rebuild.extract(network, **options)
    described = rebuild.extract(network, accept="inputs", **options).describe()
    assert (described["accepted"], described["inputs"][0]["shape"]) == (
        ["inputs"],
        [*shape[:-1], shape[-1] // 4],
    )


def shown(shape, **options):
    """A policy whose action is the stack that it was given."""
    return rebuild.extract(lambda x: x * 1, example=torch.zeros(1, *shape), **options)


def frames_and_starts(shape, seed):
    rng = np.random.default_rng(seed)
    frames = rng.normal(size=(9, 3, *shape)).astype(np.float32) * (
        rng.random((9, 3, *[1] * len(shape))) > 0.3
    )
    return zip(frames.astype(np.float32), [np.ones(3, bool), *(rng.random((8, 3)) < 0.3)], strict=True)


@pytest.mark.parametrize(
    "shape, dim, options", [((2,), -1, {}), ((3, 2), -1, {}), ((2, 5, 4), -3, {"channels_last": True})]
)
def test_cat_frames(shape, dim, options):
    stacks = [CatFrames(3, dim, ["x"], reset_key="_reset") for _ in range(3)]
    whole = torch.cat([torch.zeros(shape)] * 3, dim).shape
    policy, state = shown(whole, frame_stack=3, stacked_by="CatFrames", **options), None
    for frames, starts in frames_and_starts(shape, 0):
        got, state = policy.predict(np.moveaxis(frames, 1, -1) if options else frames, state, starts)
        for stack, frame, is_start, row in zip(stacks, frames, starts, got, strict=True):
            data = TensorDict({"x": torch.from_numpy(frame)}, [])
            assert_close(row, (stack._reset(data.empty(), data) if is_start else stack._call(data))["x"])


@settings(max_examples=12)
@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 4), st.booleans(), st.integers(0, 99)
)
def test_isaac_lab_and_newest_first_by_their_description(terms, count, is_isaac, seed):
    way = {"stacked_by": "IsaacLab", "frame_terms": terms} if is_isaac else {"stacked_by": "Newest-First"}
    policy, state, kept = shown((sum(terms) * count,), frame_stack=count, **way), None, [None] * 3
    for frames, starts in frames_and_starts((sum(terms),), seed):
        got, state = policy.predict(frames, state, starts)
        for row, frame in enumerate(frames):
            if starts[row]:
                kept[row] = collections.deque([frame * is_isaac] * count, count)
            kept[row].append(frame)
            by_term = np.split(np.stack(kept[row]), np.cumsum(terms)[:-1], 1)
            wanted = np.concatenate([it.ravel() for it in by_term] if is_isaac else list(reversed(kept[row])))
            assert_close(got[row], wanted)


def test_the_exports_agree_and_nan_leaves_the_c_state_alone(tmp_path):
    policy = shown((6,), frame_stack=3, stacked_by="IsaacLab", frame_terms=[1, 1])
    targets = runners(policy, tmp_path)
    state = np.zeros((3, 5), np.float32)
    for frames, _ in frames_and_starts((2,), 1):
        wanted = policy.run(frames, state)
        for run in targets:
            for got, name in zip(run([frames, state]), wanted, strict=True):
                assert_close(got, wanted[name])
        state = wanted["next_state"]
    with pytest.raises(InputError, match="did not act"):
        targets[-1]([np.float32([[1, np.nan]]), state[:1]])
    np.testing.assert_array_equal(targets[-1].memory[:5], state[0])


@pytest.mark.parametrize(
    "shape, count, way, terms, words",
    [
        (
            (7,),
            3,
            "VecFrameStack",
            None,
            r"3 frames do not make up axis 0 of the observation, whose shape is \[7\]",
        ),
        ((6, 2), 3, "FrameStackObservation", None, "3 frames do not make up axis 0"),
        ((12,), 3, "IsaacLab", [1, 2], "add up to 3, but one of 3 frames of the observation has 4"),
        ((12,), 3, "IsaacLab", None, "IsaacLab and --frame-terms go together"),
        ((12,), 3, "CatFrames", [4], "IsaacLab and --frame-terms go together"),
        ((2, 6), 3, "newest-first", None, "newest-first does not give the observation"),
        ((12,), 3, "Stack", None, "It can be: VecFrameStack, "),
        ((12,), None, None, [4], "--frame-terms needs"),
        ((12,), 3, None, None, "no checkpoint records how"),
        ((12,), None, "CatFrames", None, "no checkpoint records how"),
        ((12,), 0, "CatFrames", None, "a positive integer"),
    ],
)
def test_refusals(shape, count, way, terms, words):
    with pytest.raises(OptionError, match=words):
        shown(shape, frame_stack=count, stacked_by=way, frame_terms=terms)


def test_a_stack_past_the_limit_on_axes(tmp_path):
    (tmp_path / "a.json").write_text('{"inputs": [{"shape": [1,1,1,1,1,1,1,2]}], "nodes": [{"op": "tanh"}]}')
    np.savez(tmp_path / "w.npz", unused=np.ones(1))
    with pytest.raises(OptionError, match="cannot be stacked"):
        rebuild.extract(
            tmp_path / "w.npz", architecture=tmp_path / "a.json", frame_stack=2, stacked_by="CatFrames"
        )
