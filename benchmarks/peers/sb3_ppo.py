"""Stable-Baselines3 on the synchronous workload. Prints the time at which each update ended.

It runs in an environment of its own, on Procgen's batched env, with torch on every core.
"""

import json
import sys
import time

import numpy as np
from gymnasium import spaces
from procgen import ProcgenGym3Env
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecNormalize


class ProcgenVecEnv(VecEnv):
    def __init__(self, envs):
        self.env = ProcgenGym3Env(
            envs, "starpilot", distribution_mode="easy", num_levels=200, num_threads=2
        )
        super().__init__(envs, spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Discrete(15))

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


class TimedPPO(PPO):
    def train(self):
        super().train()
        ends.append(time.time())


ends = []
env = VecNormalize(ProcgenVecEnv(64), norm_obs=False, gamma=0.999)
options = {"n_steps": 256, "batch_size": 2048, "n_epochs": 3, "learning_rate": 5e-4}
model = TimedPPO("CnnPolicy", env, gamma=0.999, ent_coef=0.01, clip_range_vf=0.2, **options)
model.learn(int(sys.argv[1]) * 64 * 256)
print(json.dumps(ends))
