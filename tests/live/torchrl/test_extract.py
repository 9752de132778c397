"""Live TorchRL policies, with and without their environments."""

import sys

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs, modules
from torchrl.data import Binary, Bounded, Categorical, MultiOneHot, OneHot, Unbounded

import rebuild
from tests.live.torchrl.toy import ACTION, Custom, Noise, Squash, act, assert_plays_alike, gaussian, stock
from tests.support.exports import assert_close, assert_exports_match, disturb, is_traced

pytestmark = pytest.mark.slow


class Difference(envs.Transform):
    """It does not say which keys it reads and writes."""

    def _call(self, data):
        return data.set("observation", data["observation"] - data["goal"])

    def _reset(self, tensordict, reset):
        return self._call(reset)


class Undeclared(TensorDictModule):
    def forward(self, data):
        return data.set("action", data["observation"][..., :2] * data["goal"][..., :2])


class Counting(Custom):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += 1
        return super().forward(x / self.total)


def test_a_stock_policy_gives_the_graph_of_its_file(tmp_path):
    policy = gaussian(stock(4, 4))
    torch.save(policy, tmp_path / "policy.pt")
    results = [
        rebuild.extract(tmp_path / "policy.pt"),
        rebuild.extract(tmp_path / "policy.pt", trust_code=True),
        rebuild.extract(policy),
        rebuild.extract(policy, example=torch.ones(1, 4)),
    ]
    assert len({result.describe()["fingerprint"] for result in results}) == 1
    assert policy.training


def test_a_custom_module_from_its_file(cli, tmp_path):
    policy, rng = gaussian(Custom(4, 4)), np.random.default_rng(0)
    torch.save(policy, "policy.pt")
    assert "--trust-code" in cli("extract", "policy.pt")[2]
    assert cli("extract", "policy.pt", "--trust-code", "--outputs", "mean,log_std")[0] == 0
    rebuilt = rebuild.load("bundle")
    assert_exports_match(
        rebuilt,
        tmp_path,
        lambda rows: [rng.standard_normal((rows, 4), np.float32)],
        lambda feeds, _: (act(policy, TensorDict({"observation": feeds[0]}, len(feeds[0])))["action"], None),
    )
    outputs, data = rebuilt.run(np.ones(4)), act(policy, TensorDict({"observation": torch.ones(4)}))
    assert_close(outputs["mean"], data["loc"])
    assert_close(outputs["log_std"], data["scale"].log())


@pytest.mark.parametrize("net", [stock, Custom])
@pytest.mark.parametrize("normaliser", ["ObservationNorm", "VecNorm", "VecNormV2"])
def test_the_environments_transforms_are_built_in(net, normaliser):
    settings = {"loc": torch.arange(4.0), "scale": 2.0} if normaliser == "ObservationNorm" else {"decay": 0.9}
    transform = getattr(envs, normaliser)(in_keys=["observation"], out_keys=["observation"], **settings)
    others = [
        Squash(["observation"], ["observation"]),
        envs.RenameTransform(["observation"], ["seen"]),
        envs.StepCounter(),
        envs.RewardSum(),
    ]
    env = envs.TransformedEnv(Noise(), envs.Compose(envs.DoubleToFloat(), transform, *others))
    env.rollout(5)
    policy = gaussian(net(4, 4), "seen")
    if normaliser != "ObservationNorm":
        with pytest.raises(rebuild.UnsupportedError, match="still updates its statistics"):
            rebuild.extract(policy, env=env)
        transform.freeze()
    rebuilt = rebuild.extract(policy, env=env)
    assert is_traced(rebuilt) == (net is Custom) and normaliser in rebuilt.describe()["built_in"]
    assert_plays_alike(rebuilt, policy, env)


def test_pixels_and_a_vector_into_a_one_hot_action():
    base = Noise(
        OneHot(5),
        pixels=Bounded(0, 255, (8, 2, 3), dtype=torch.uint8),
        speed=Unbounded(2),
        other=Unbounded(1),
    )
    steps = [envs.ToTensorImage(), envs.GrayScale(), envs.FlattenObservation(-3, -1)]
    env = envs.TransformedEnv(base, envs.Compose(*steps, envs.CatTensors(["pixels", "speed"], "observation")))
    for net in (stock, Custom):
        policy = disturb(modules.QValueActor(net(18, 5), spec=env.action_spec))
        rebuilt = rebuild.extract(policy, env=env)
        inputs = [(port["name"], port["dtype"], port.get("layout")) for port in rebuilt.describe()["inputs"]]
        assert inputs == [("pixels", "uint8", "hwc"), ("speed", "float32", None)]
        assert is_traced(rebuilt) == (net is Custom)
        assert_plays_alike(rebuilt, policy, env, ("pixels", "speed"), lambda data: data["action"].argmax())


@pytest.mark.parametrize("net", [stock, Custom])
def test_a_recurrent_masked_policy(net):
    lstm = modules.LSTMModule(4, 3, num_layers=2, in_key="observation", out_key="memory")
    base = Noise(Categorical(5), observation=Unbounded(4), action_mask=Categorical(2, (5,), dtype=torch.bool))
    env = envs.TransformedEnv(base, envs.Compose(envs.InitTracker(), lstm.make_tensordict_primer()))
    policy = TensorDictSequential(
        lstm,
        TensorDictModule(net(3, 5), ["memory"], ["action_value"]),
        modules.QValueModule("categorical", action_mask_key="action_mask"),
        modules.EGreedyModule(env.action_spec),
    )
    rebuilt = rebuild.extract(disturb(policy), env=env, outputs="scores")
    assert [port["role"] for port in rebuilt.describe()["inputs"]] == ["observation", "action_mask", "state"]
    assert is_traced(rebuilt) == (net is Custom)
    assert np.abs(rebuilt.run(np.ones(4), action_masks=[0, 0, 0, 0, 1])["scores"]).max() < 100
    assert_plays_alike(rebuilt, policy, env)
    assert_plays_alike(rebuild.extract(policy), policy, env)


@pytest.mark.parametrize("distribution", [torch.distributions.Laplace, torch.distributions.Bernoulli])
def test_distributions_that_no_reader_knows(distribution):
    is_normal, env = distribution is torch.distributions.Laplace, Noise(observation=Unbounded(4))
    net = nn.Sequential(stock(4, 4), NormalParamExtractor()) if is_normal else stock(4, 2)
    keys = ["loc", "scale"] if is_normal else ["logits"]
    policy = modules.ProbabilisticActor(
        TensorDictModule(disturb(net), ["observation"], keys), keys, distribution_class=distribution
    )
    assert_plays_alike(rebuild.extract(policy), policy, env)


@pytest.mark.parametrize("spec", [ACTION, OneHot(2), Categorical(2)], ids=lambda spec: type(spec).__name__)
def test_a_safe_module_is_no_branch(spec):
    env, actor = (
        Noise(spec, observation=Unbounded(4)),
        modules.Actor if spec is ACTION else modules.QValueActor,
    )
    policy = disturb(actor(Custom(4, 2), spec=spec.clone(), safe=True))
    chosen = torch.argmax if isinstance(spec, OneHot) else torch.clone
    assert_plays_alike(
        rebuild.extract(policy, env=env), policy, env, expected=lambda data: chosen(data["action"] * 1)
    )


def choosing(choose):
    """Its first score is the only positive one for an observation of zeros."""
    net = disturb(Custom(4, 5))
    net.last.bias.data += torch.tensor([0.1, -0.1, -0.1, -0.1, -0.1]) - net(torch.zeros(4)).detach()
    return TensorDictSequential(
        TensorDictModule(net, ["observation"], ["logits"]), TensorDictModule(choose, ["logits"], ["action"])
    )


def best(x):
    return (x == x.max(-1, keepdim=True).values).long()


@pytest.mark.parametrize(
    ("choose", "spec", "is_index"),
    [
        (lambda x: (x > 0).long(), None, False),
        (lambda x: x > 0, Binary(5), False),
        (lambda x: (x >= x.topk(2).values[..., 1:]).long(), None, False),
        (best, None, True),
        (best, OneHot(5), True),
        (lambda x: torch.cat([best(x[..., :2]), best(x[..., 2:])], -1), MultiOneHot([2, 3]), True),
    ],
)
def test_only_a_one_hot_action_becomes_an_index(choose, spec, is_index):
    policy, obs = choosing(choose), torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
    known = {"example": obs[:1]} if spec is None else {"env": Noise(spec, observation=Unbounded(4))}
    expected = act(policy, TensorDict({"observation": obs}, [50]))["action"]
    if is_index:
        expected = expected.argmax(-1) if spec is None else spec.to_categorical(expected)
    assert_close(rebuild.extract(policy, **known).predict(obs.numpy())[0], expected)


@pytest.mark.parametrize("step", ["picks_the_best", "indices", "traced_indices"])
def test_our_failure_on_a_one_hot_action_is_not_blamed_on_the_policy(step, monkeypatch):
    monkeypatch.setattr(f"rebuild.live.torchrl.one_hot.{step}", lambda *_: 1 / 0)
    with pytest.raises(rebuild.UnsupportedError, match=r"^rebuild failed.*ZeroDivisionError"):
        rebuild.extract(choosing(best), example=torch.zeros(1, 4))


def test_an_action_that_belies_its_one_hot_spec_is_refused():
    with pytest.raises(rebuild.UnsupportedError, match="differs from the live one"):
        rebuild.extract(choosing(lambda x: (x > 0).long()), env=Noise(OneHot(5), observation=Unbounded(4)))


def test_a_missing_torchrl_is_named(tmp_path, monkeypatch):
    torch.save(Custom(4, 2), tmp_path / "policy.pt")
    monkeypatch.setitem(sys.modules, "torchrl", None)
    for name in ("extract", "keys"):
        monkeypatch.delitem(sys.modules, f"rebuild.live.torchrl.{name}", raising=False)
    for source, keywords in [(tmp_path / "policy.pt", {"trust_code": True}), (Custom(4, 2), {"env": 1})]:
        with pytest.raises(rebuild.UnsupportedError, match="pip install torchrl"):
            rebuild.extract(source, **keywords)


def test_no_transform_is_missed_where_keys_are_not_declared():
    def make_env(*others):
        scaling = envs.ObservationNorm(1.0, 3.0, in_keys=["goal"])
        return envs.TransformedEnv(
            Noise(observation=Unbounded(4), goal=Unbounded(4)), envs.Compose(scaling, *others)
        )

    policy, env = gaussian(stock(4, 4)), make_env(Difference())
    assert_plays_alike(rebuild.extract(policy, env=env), policy, env, ("goal", "observation"))
    with pytest.raises(rebuild.UnsupportedError, match="reads 'goal', which is not among its in_keys"):
        rebuild.extract(Undeclared(nn.Identity(), ["observation"], ["action"]), env=make_env())


def test_a_refused_policy_is_left_as_it_was():
    net = Counting()
    with pytest.raises(rebuild.UnsupportedError, match="from one call to the next"):
        rebuild.extract(gaussian(net))
    assert net.total == 0 and net.training


def test_a_hook_is_traced_and_a_plain_module_is_a_policy():
    env, net = Noise(observation=Bounded(-2, 3, (4,))), disturb(stock(4, 2))
    net.register_forward_hook(lambda module, inputs, y: y.cos())
    rebuilt = rebuild.extract(net, env=env)
    assert rebuilt.describe()["inputs"][0]["space"] == {"type": "box", "low": -2, "high": 3}
    assert_plays_alike(rebuilt, TensorDictModule(net, ["observation"], ["action"]), env)


def frames(count=2, key="observation", dim=-1, **settings):
    return envs.CatFrames(count, dim, [key], **settings)


def norm(size):
    return envs.ObservationNorm(torch.rand(size) + 1, torch.rand(size) + 1, ["observation"])


@pytest.mark.parametrize("net", [stock, Custom])
@pytest.mark.parametrize(
    "transforms",
    [
        lambda: [frames()],
        lambda: [norm(4), frames(padding="constant")],
        lambda: [frames(padding="constant"), norm(8), envs.StepCounter()],
        lambda: [Squash(["observation"], ["observation"]), frames(), norm(8)],
    ],
)
def test_cat_frames_is_built_in_where_it_stands(net, transforms):
    env = envs.TransformedEnv(
        Noise(observation=Unbounded(4), unread=Unbounded(2)), envs.Compose(*transforms())
    )
    policy = gaussian(net(8, 4))
    rebuilt = rebuild.extract(policy, env=env)
    assert [port["name"] for port in rebuilt.describe()["inputs"]] == ["obs", "state"]
    for _ in range(2):
        assert_plays_alike(rebuilt, policy, env)


def test_cat_frames_of_pixels_beside_a_vector():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.last = nn.Conv2d(9, 1, 5), nn.Linear(2 + 4 + 1, 2)

        def forward(self, seen, vector, goal):
            return self.last(torch.cat([self.conv(seen).flatten(-3), vector, goal], -1))

    entries = {
        "pixels": Bounded(0, 255, (5, 6, 3), dtype=torch.uint8),
        "vector": Unbounded(2),
        "goal": Unbounded(1),
    }
    transforms = [envs.ToTensorImage(), frames(3, "pixels", -3, out_keys=["seen"]), frames(2, "vector")]
    env = envs.TransformedEnv(Noise(**entries), envs.Compose(*transforms))
    policy = TensorDictModule(disturb(Both()), ["seen", "vector", "goal"], ["action"])
    assert_plays_alike(rebuild.extract(policy, env=env), policy, env, list(entries))


@pytest.mark.parametrize(
    "transforms, options, words",
    [
        (lambda: [frames(), norm(4), frames()], {}, "at several points"),
        (lambda: [frames(out_keys=["s"]), frames(2, "s", out_keys=["observation"])], {}, "at several points"),
        (lambda: [frames(4, padding="constant", padding_value=1)], {}, "not zero"),
        (lambda: [frames(4)], {"frame_stack": 2, "stacked_by": "CatFrames"}, "do not go with a CatFrames"),
    ],
)
def test_cat_frames_that_cannot_be_built_in(transforms, options, words):
    env = envs.TransformedEnv(Noise(observation=Unbounded(2)), envs.Compose(*transforms()))
    with pytest.raises(rebuild.RebuildError, match=words):
        rebuild.extract(gaussian(stock(8, 4)), env=env, **options)


def test_refusals():
    policy = gaussian(Custom(8, 4))
    pooled = envs.TransformedEnv(Noise(observation=Unbounded(8)), envs.TimeMaxPool(["observation"], T=2))
    with pytest.raises(rebuild.UnsupportedError, match="TimeMaxPool remembers"):
        rebuild.extract(policy, env=pooled)
    stacked = envs.TransformedEnv(Noise(observation=Unbounded(4)), envs.CatFrames(2, -1, ["observation"]))
    assert is_traced(rebuild.extract(policy, example=stacked.reset().unsqueeze(0)))
    with pytest.raises(rebuild.UnsupportedError, match="failed when it was called"):
        rebuild.extract(policy, env=Noise(observation=Unbounded(4)))
    with pytest.raises(rebuild.OptionError, match="TorchRL environment"):
        rebuild.extract(policy, env="Pendulum-v1")
    with pytest.raises(rebuild.OptionError, match="--obs-shape"):
        rebuild.extract(gaussian(nn.Sequential(nn.Conv1d(2, 2, 3), nn.Flatten(), Custom(4, 4))))
    with pytest.raises(rebuild.UnsupportedError, match="writes no action"):
        rebuild.extract(policy.module[0])


def test_a_state_that_does_not_start_at_zero_is_refused():
    step = TensorDictModule(lambda x, h: (x + h, x), ["observation", "h"], ["action", ("next", "h")])
    env = envs.TransformedEnv(
        Noise(observation=Unbounded(2)), envs.TensorDictPrimer(h=Unbounded(2), default_value=1.0)
    )
    with pytest.raises(rebuild.UnsupportedError, match="does not start 'h' at zero"):
        rebuild.extract(step, env=env)

    def starts_at_one(x, h, is_init):
        return x + torch.where(is_init, 1.0, h), x

    step = TensorDictModule(starts_at_one, ["observation", "h", "is_init"], ["action", ("next", "h")])
    with pytest.raises(rebuild.UnsupportedError, match="differs from the live one"):
        rebuild.extract(step, example={"observation": torch.ones(1, 2), "h": torch.zeros(1, 2)})


def linear(reads, writes):
    return disturb(TensorDictModule(nn.Linear(4, 4), [reads], [writes]))


def assert_acts_alike(policy, key="observation", **known):
    obs = torch.randn(9, 4, generator=torch.Generator().manual_seed(0))
    rebuilt = rebuild.extract(policy, example={key: obs[:1]}, **known)
    assert_close(rebuilt.predict(obs.numpy())[0], act(policy, TensorDict({key: obs.clone()}, [9]))["action"])


def test_the_example_chooses_among_the_tasks_of_a_tolerant_policy():
    policy = TensorDictSequential(linear("stand", "action"), linear("walk", "action"), partial_tolerant=True)
    for task in ("stand", "walk"):
        assert_acts_alike(policy, task)
    with pytest.raises(rebuild.OptionError, match=r"(?s)partial_tolerant.*example="):
        rebuild.extract(policy)


def test_views_and_repeats_that_no_file_settles_are_traced():
    block = linear("h", "h")
    parts = {
        "first": linear("observation", "h"), "block1": block, "block2": block,
        "skip": TensorDictModule(nn.Identity(), ["h"], ["skip"]),
        "relu": TensorDictModule(nn.ReLU(inplace=True), ["h"], ["positive"]),
        "head": linear("skip", "action"),
    }  # fmt: skip
    assert_acts_alike(TensorDictSequential(parts))


def test_a_hook_is_not_lost_with_a_critic_that_lacks_its_input():
    policy = TensorDictSequential(linear("observation", "action"), linear("privileged", "state_value"))
    policy.register_forward_hook(lambda module, inputs, data: data.set("action", -data["action"]))
    with pytest.raises(rebuild.UnsupportedError, match="all the entries that it reads"):
        rebuild.extract(policy, example={"observation": torch.ones(1, 4)})


@pytest.mark.parametrize("reshapes", [False, True])
def test_the_recurrent_policy_of_the_export_tutorial(reshapes):
    keys = {"in_keys": ["observation", "h", "c"], "out_keys": ["features", "h", "c"]}
    parts = [modules.LSTMModule(4, 4, 2, **keys).make_python_based(), linear("features", "action")]
    if reshapes:
        parts.insert(0, envs.BatchSizeTransform(reshape_fn=lambda data: data.unsqueeze(0)))
        parts.append(envs.BatchSizeTransform(reshape_fn=lambda data: data.squeeze(0)))
    policy = disturb(TensorDictSequential(*parts).select_out_keys("action", "h", "c"))
    rebuilt, state, data = rebuild.extract(policy), None, TensorDict({"is_init": torch.tensor(False)})
    assert is_traced(rebuilt) == reshapes
    for obs in torch.randn(3, 4, generator=torch.Generator().manual_seed(0)):
        data = act(policy, data.set("observation", obs))
        action, state = rebuilt.predict(obs.numpy(), state)
        assert_close(action, data["action"])


def test_a_transform_that_reads_the_last_step():
    class Penalty(envs.Transform):
        def _step(self, last, data):
            return data.set("reward", data["reward"] - last["action"].abs().sum(-1, keepdim=True))

    env, policy = envs.TransformedEnv(Noise(observation=Unbounded(8)), Penalty()), gaussian(stock(8, 4))
    with pytest.raises(rebuild.UnsupportedError, match=r"(?s)Penalty reads an entry.*without it"):
        rebuild.extract(policy, env=env)
    data = env.reset().unsqueeze(0)
    for way in ({"env": env.base_env}, {"example": data}):
        action, _ = rebuild.extract(policy, **way).predict(data["observation"].numpy())
        assert_close(action, act(policy, data.clone())["action"])
