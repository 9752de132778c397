"""Policies of many kinds, as a user would write them in torch."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


class Design(NamedTuple):
    description: str
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    dtype: str = "float32"
    state: int = 0


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def mlp(activation, *sizes):
    *hidden, last = (nn.Linear(*pair) for pair in itertools.pairwise(sizes))
    return nn.Sequential(*(step for layer in hidden for step in (layer, activation())), last)


def actor(*steps):
    return nn.Sequential(*steps, nn.Tanh())


def seeing(*steps):
    return actor(Step(lambda pixels: pixels.float() / 255), *steps)


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.head = nn.LSTM(32, 256), mlp(nn.Tanh, 256, 64, 64, 6)

    def forward(self, obs, state):
        features, after = self.memory(obs[None], tuple(x.contiguous() for x in state[None].split(256, -1)))
        return self.head(features[0]).clamp(-1, 1), torch.cat(after, -1)[0]


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(32, 128), nn.ReLU())
        self.memory, self.head = nn.GRU(128, 128), actor(nn.Linear(128, 6))

    def forward(self, obs, state):
        features, after = self.memory(self.encoder(obs)[None], state[None])
        return self.head(features[0]), after[0]


class SelfAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.split = heads, width // heads
        self.inward, self.outward = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        query, key, value = self.inward(x).unflatten(-1, (3, *self.split)).permute(2, 0, 3, 1, 4)
        scores = query @ key.transpose(2, 3) * self.split[1] ** -0.5
        return self.outward((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


class OwnWeights(nn.Module):
    """A linear layer for each of eight agents."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, inputs, outputs) * inputs**-0.5)
        self.bias = nn.Parameter(torch.randn(8, outputs) * 0.1)

    def forward(self, x):
        return (x[:, :, None] @ self.weight)[:, :, 0] + self.bias


class GraphAttention(nn.Module):
    """GATv2, with an edge between every two agents."""

    def __init__(self, width):
        super().__init__()
        self.sender, self.receiver = nn.Linear(width, width), nn.Linear(width, width)
        self.attention = nn.Parameter(torch.randn(width) * width**-0.5)

    def forward(self, x):
        messages = self.sender(x)
        pairs = nn.functional.leaky_relu(messages[:, None] + self.receiver(x)[:, :, None], 0.2)
        return (pairs * self.attention).sum(-1).softmax(-1) @ messages


def transformer(inputs, width, heads):
    steps = [nn.Linear(inputs, width)]
    for _ in range(2):
        parts = SelfAttention(width, heads), mlp(nn.GELU, width, 4 * width, width)
        steps += [Residual(nn.LayerNorm(width), part) for part in parts]
    return actor(*steps, Step(lambda tokens: tokens.mean(1)), nn.Linear(width, 6))


def simba():
    blocks = (Residual(nn.LayerNorm(128), mlp(nn.ReLU, 128, 512, 128)) for _ in range(2))
    return actor(nn.Linear(64, 128), *blocks, nn.LayerNorm(128), nn.Linear(128, 12))


def lidar():
    steps = nn.Conv1d(3, 32, 5, 2, 1), nn.ReLU(), nn.Conv1d(32, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()
    return actor(*steps, mlp(nn.ReLU, 4096, 256, 128, 2))


def block(width):
    return Residual(*(step for _ in range(2) for step in (nn.ReLU(), nn.Conv2d(width, width, 3, 1, 1))))


def impala():
    steps = []
    for before, width in itertools.pairwise((3, 16, 32, 32)):
        steps += [nn.Conv2d(before, width, 3, 1, 1), nn.MaxPool2d(3, 2, 1), block(width), block(width)]
    return seeing(*steps, nn.Flatten(), nn.ReLU(), mlp(nn.ReLU, 2048, 256, 15))


def board():
    """A board game's ResNet, as in AlphaZero."""
    steps = nn.Conv2d(16, 64, 3, 1, 1), block(64), block(64), block(64)
    return seeing(*steps, nn.Flatten(), nn.ReLU(), nn.Linear(4096, 16))


def fourier():
    """Learned Fourier features."""

    def waves(x):
        angles = 6 * x
        return torch.cat([angles.sin(), angles.cos()], 1)

    return actor(nn.Linear(17, 512), Step(waves), mlp(nn.ReLU, 1024, 64, 6))


def pooled(steps, width):
    return seeing(*steps, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 6))


def depthwise(widths, kernel):
    steps = [nn.Conv2d(3, widths[0], 3, 2, 1), nn.ReLU()]
    for stride, (before, width) in zip(itertools.cycle((1, 2)), itertools.pairwise(widths)):
        steps += [nn.Conv2d(before, before, kernel, stride, kernel // 2, groups=before), nn.ReLU()]
        steps += [nn.Conv2d(before, width, 1), nn.ReLU()]
    return pooled(steps, widths[-1])


def cnn(widths, kernel, norm=nn.Identity):
    steps = []
    for before, width in itertools.pairwise((3, *widths)):
        steps += [nn.Conv2d(before, width, kernel, 2, kernel // 2), norm(width), nn.ReLU()]
    return pooled(steps, widths[-1])


def wide():
    return actor(mlp(nn.ELU, 128, 1024, 1024, 1024, 16))


def shared():
    return actor(mlp(nn.Tanh, 18, 256, 256, 2))


def per_agent():
    return actor(OwnWeights(18, 256), nn.Tanh(), OwnWeights(256, 256), nn.Tanh(), OwnWeights(256, 2))


def gatv2():
    return actor(nn.Linear(18, 64), nn.Tanh(), GraphAttention(64), nn.Tanh(), nn.Linear(64, 2))


def one_hot():
    return actor(Step(lambda obs: nn.functional.one_hot(obs, 5000).float()), mlp(nn.Tanh, 5000, 64, 64, 6))


_CAMERA = (3, 64, 64), "uint8"
_SMALL = 16, 32, 64
DESIGNS = {
    "mlp1024x3": Design("128-1024-1024-1024-16, ELU", wide, (128,)),
    "simba": Design("two residual blocks of 128", simba, (64,)),
    "fourier": Design("sines and cosines of 512", fourier, (17,)),
    "one_hot5000": Design("Discrete(5000)-64-64-6", one_hot, (), "int64"),
    "lstm256": Design("LSTM of 256, then an MLP", Lstm, (32,), state=512),
    "gru128": Design("GRU of 128", Gru, (32,), state=128),
    "shared8": Design("18-256-256-2 for 8 agents", shared, (8, 18)),
    "shared32": Design("the same for 32 agents", shared, (32, 18)),
    "per_agent8": Design("the same, 8 sets of weights", per_agent, (8, 18)),
    "odd_rows": Design("11-130-70-9 for 23 agents", lambda: actor(mlp(nn.ReLU, 11, 130, 70, 9)), (23, 11)),
    "gatv2": Design("graph attention, 16 agents", gatv2, (16, 18)),
    "transformer": Design("32 tokens of 64, two blocks", lambda: transformer(16, 64, 4), (32, 16)),
    "odd_tokens": Design("21 tokens of 60, two blocks", lambda: transformer(13, 60, 3), (21, 13)),
    "lidar": Design("1-D CNN, 3x512", lidar, (3, 512)),
    "impala": Design("residual CNN, 3x64x64", impala, *_CAMERA),
    "board": Design("ResNet of 64, 16x8x8", board, (16, 8, 8), "uint8"),
    "depthwise": Design("separable CNN, 3x64x64", lambda: depthwise((16, 32, 64, 64, 128), 3), *_CAMERA),
    "odd_depthwise": Design("the same, 5x5, odd", lambda: depthwise((12, 20, 36, 52, 99), 5), *_CAMERA),
    "batch_norm": Design("CNN 16-32-64, 3x64x64", lambda: cnn(_SMALL, 3, nn.BatchNorm2d), *_CAMERA),
    "group_norm": Design("the same", lambda: cnn(_SMALL, 3, lambda width: nn.GroupNorm(4, width)), *_CAMERA),
    "odd_cnn": Design("CNN 20-37-50, 5x5, 3x45x45", lambda: cnn((20, 37, 50), 5), (3, 45, 45), "uint8"),
}  # fmt: skip


def seeded(design):
    """With weights large enough that the action depends on the observation, and norms that do something."""
    torch.manual_seed(0)
    module = design.make().eval().requires_grad_(False)
    for part in module.modules():
        if isinstance(part, nn.Linear | nn.Conv1d | nn.Conv2d):
            part.weight.mul_(1.5)
        elif isinstance(part, nn.LayerNorm | nn.GroupNorm | nn.BatchNorm2d):
            for name, tensor in part.state_dict().items():
                if tensor.ndim:
                    tensor.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.2, 0.2)))
    return module
