"""Stable-Baselines3's PPO: Procgen's batched env, channels_last, and torch on every core."""

import os

import numpy as np
import torch
from gymnasium import spaces
from shared import encoder, mark, procgen, workload
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

WORK = workload()


class ProcgenVecEnv(VecEnv):
    def __init__(self):
        self.env = procgen(WORK.game, WORK.envs, threads=len(os.sched_getaffinity(0)))
        super().__init__(WORK.envs, spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Discrete(15))

    def reset(self):
        return self.env.observe()[1]["rgb"]

    def step_async(self, actions):
        self.env.act(actions)

    def step_wait(self):
        rewards, views, firsts = self.env.observe()
        return views["rgb"], rewards, firsts, [{} for _ in range(self.num_envs)]

    def get_attr(self, name, indices=None):
        return [None] * self.num_envs

    def env_is_wrapped(self, wrapper, indices=None):
        return [False] * self.num_envs

    def _unused(self, *arguments, **options):
        pass

    close = set_attr = env_method = _unused


class Encoder(BaseFeaturesExtractor):
    def __init__(self, space):
        layers, features = encoder(WORK.network, 3, 64)
        super().__init__(space, features)
        self.layers = layers

    def forward(self, pixels):
        return self.layers(pixels.contiguous(memory_format=torch.channels_last))


class MarkedPPO(PPO):
    def train(self):
        super().train()
        mark(self.num_timesteps)


MarkedPPO(
    "CnnPolicy",
    VecNormalize(ProcgenVecEnv(), norm_obs=False, gamma=0.999),
    n_steps=WORK.rollout,
    batch_size=WORK.minibatch,
    n_epochs=WORK.epochs,
    learning_rate=5e-4,
    gamma=0.999,
    ent_coef=0.01,
    clip_range_vf=0.2,
    policy_kwargs={"features_extractor_class": Encoder, "net_arch": []},
    device="cpu",
).learn(10**9)
