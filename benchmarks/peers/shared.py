"""What the peers' scripts share. Each runs in an environment of its own, without Levelfleet.

A script takes its workload as JSON, and prints a mark whenever it has trained on more steps.
"""

import json
import sys
import time
from types import SimpleNamespace

from torch import nn


def workload():
    return SimpleNamespace(**json.loads(sys.argv[1]))


def mark(steps):
    print(f"\nmark {time.time()} {steps}", flush=True)


def procgen(game, envs, threads=0):
    from procgen import ProcgenGym3Env

    return ProcgenGym3Env(envs, game, distribution_mode="easy", num_levels=200, num_threads=threads)


def atari(game, envs):
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(game, envs, num_threads=1, autoreset_mode="SameStep")


class Residual(nn.Sequential):
    def __init__(self, channels):
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        super().__init__(nn.ReLU(), first, nn.ReLU(inplace=True), second)

    def forward(self, maps):
        return maps + super().forward(maps)


def encoder(name, channels, side):
    """The network's layers, and how many features they give."""
    layers = []
    if name == "nature":
        for outputs, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            layers += [nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU(inplace=True)]
            channels, side = outputs, (side - kernel) // stride + 1
    else:
        for outputs in (16, 32, 32):
            layers += [nn.Conv2d(channels, outputs, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
            layers += [Residual(outputs), Residual(outputs)]
            channels, side = outputs, side // 2
        layers.append(nn.ReLU())
    features = 512 if name == "nature" else 256
    layers += [nn.Flatten(), nn.Linear(channels * side * side, features), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers), features
