"""RLlib's PPO and APPO: uint8 frames, channels_last, and a local learner on every core."""

import os
from copy import deepcopy

import gymnasium
import numpy as np
import ray
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.apis import TARGET_NETWORK_ACTION_DIST_INPUTS as TARGET_LOGITS
from ray.rllib.core.rl_module.apis import TargetNetworkAPI, ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from shared import atari, encoder, mark, procgen, workload
from torch import nn

WORK, CORES = workload(), len(os.sched_getaffinity(0))


class Procgen(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(15)

    def __init__(self, config):
        self.env = procgen(WORK.game, 1)

    def reset(self, *, seed=None, options=None):
        return self.env.observe()[1]["rgb"][0], {}

    def step(self, action):
        self.env.act(np.array([action]))
        rewards, views, firsts = self.env.observe()
        return views["rgb"][0], float(rewards[0]), bool(firsts[0]), False, {}


class Atari(gymnasium.Env):
    """One slot of ale-py's vector env, which skips, resizes and stacks in native code."""

    def __init__(self, config):
        self.env = atari(WORK.game, 1)
        self.observation_space = self.env.single_observation_space
        self.action_space = self.env.single_action_space

    def reset(self, *, seed=None, options=None):
        return self.env.reset()[0][0], {}

    def step(self, action):
        stacks, rewards, terminated, truncated, _ = self.env.step(np.array([action]))
        return stacks[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), {}


class Module(TorchRLModule, ValueFunctionAPI, TargetNetworkAPI):
    def setup(self):
        shape = (3, 64) if WORK.family == "procgen" else (4, 84)
        self.encoder, features = encoder(WORK.network, *shape)
        self.policy = nn.Linear(features, int(self.action_space.n))
        self.value = nn.Linear(features, 1)
        self.trained = 0

    def pixels(self, batch):
        frames = batch["obs"]
        frames = frames if WORK.family == "procgen" else frames.permute(0, 2, 3, 1).contiguous()
        return frames.float().div_(255).permute(0, 3, 1, 2)

    def _forward(self, batch, **options):
        return {"action_dist_inputs": self.policy(self.encoder(self.pixels(batch)))}

    def _forward_train(self, batch, **options):
        torch.set_num_threads(CORES)
        if not WORK.synchronous:  # its own count comes late, and in bursts
            mark(self.trained)
            self.trained += (
                len(batch["obs"]) * WORK.rollout // (WORK.rollout + 1)
            )  # less bootstraps
        features = self.encoder(self.pixels(batch))
        return {"action_dist_inputs": self.policy(features), "embeddings": features}

    def compute_values(self, batch, embeddings=None):
        if embeddings is None:
            with torch.no_grad():
                embeddings = torch.cat(
                    [self.encoder(self.pixels({"obs": part})) for part in batch["obs"].split(256)]
                )
        return self.value(embeddings).squeeze(-1)

    def make_target_networks(self):
        self.old_encoder, self.old_policy = deepcopy(self.encoder), deepcopy(self.policy)
        self.old_encoder.requires_grad_(False), self.old_policy.requires_grad_(False)

    def get_target_network_pairs(self):
        return [(self.encoder, self.old_encoder), (self.policy, self.old_policy)]

    def forward_target(self, batch):
        return {TARGET_LOGITS: self.old_policy(self.old_encoder(self.pixels(batch)))}

    def set_state(self, state):
        self.load_state_dict({k: torch.as_tensor(v) for k, v in state.items()}, strict=False)


def configure():
    if WORK.synchronous:
        # It adds a row for each episode, which must not spill into one more minibatch.
        size = None if WORK.batch == WORK.minibatch else round(1.025 * WORK.minibatch)
        config, runners = PPOConfig().training(minibatch_size=size), CORES
    else:
        # A short queue that blocks, so that no time goes on samples which are then dropped.
        config = APPOConfig().training(use_circular_buffer=False, simple_queue_size=2)
        config, runners = config.reporting(min_time_s_per_iteration=1), max(CORES // 2, 1)
    return (
        config.environment(
            Procgen if WORK.family == "procgen" else Atari, disable_env_checking=True
        )
        .env_runners(
            num_env_runners=runners,
            num_envs_per_env_runner=WORK.envs // runners,
            rollout_fragment_length=WORK.rollout,
            num_cpus_per_env_runner=0,
            sample_timeout_s=600,
        )
        .learners(num_learners=0)
        .rl_module(rl_module_spec=RLModuleSpec(Module))
        .training(
            train_batch_size_per_learner=WORK.batch,
            num_epochs=WORK.epochs,
            lr=5e-4,
            use_kl_loss=False,
            entropy_coeff=0.01,
            grad_clip=0.5,
        )
    )


ray.init(num_cpus=CORES, include_dashboard=False, object_store_memory=2 * 1024**3)
torch.set_num_threads(CORES)
algorithm, updates = configure().build_algo(), 0
while True:
    algorithm.train()
    updates += 1
    if WORK.synchronous:
        mark(updates * WORK.batch)
