"""A researcher's file, in which each part shows which version of it ran."""

import json

from safetensors.numpy import load_file

SOURCE = """\
import os
from pathlib import Path

import gymnasium
import torch
from torch import nn

VERSION = {version}
print(f"version {{VERSION}} is imported by {{os.getpid()}}")


class Short(gymnasium.Wrapper):
    def reset(self, **options):
        self.steps = 0
        return super().reset(**options)

    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        self.steps += 1
        return observation, reward, terminated, self.steps >= 2 + VERSION, info


class Net(nn.Sequential):
    def __init__(self, shape, width=8):
        super().__init__(nn.Linear(shape[0], width), nn.BatchNorm1d(width), nn.Tanh())
        self.register_buffer("version", torch.zeros(()))

    def forward(self, observations):
        self.version.fill_(VERSION)
        return super().forward(observations)


def stamp(features):
    return 0 * features.mean() + VERSION
"""
UPDATE = 64
SPEC = {
    "code": "idea.py",
    "env": {"id": "gym/CartPole-v1", "wrappers": ["idea:Short"]},
    "network": {"name": "idea:Net", "width": 6},
    "algorithm": {
        "envs": 4, "rollout": 16, "epochs": 1, "minibatches": 2, "losses": ["idea:stamp"],
    },
    "steps": 2 * UPDATE,
}  # fmt: skip


def write_idea(folder, version=1, spec=SPEC, source=SOURCE):
    """Returns the spec's path."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "idea.py").write_text(source.format(version=version))
    (folder / "job.yaml").write_text(json.dumps(spec))
    return folder / "job.yaml"


def versions_run(job):
    """Those that its wrapper, its loss and its network have shown."""
    rows, weights = job.metrics(), load_file(job.status().policy)
    (loss,) = (name for name in rows if "stamp" in name)
    (network,) = (array for name, array in weights.items() if name.endswith("version"))
    return {*(rows["episode_length"] - 2), *rows[loss].round(3), network.item()}
