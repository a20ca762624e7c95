"""Sample Factory's APPO: batched envs in two halves, and channels_last.

On two cores its one-process mode, which gives torch every core, is much the fastest.
"""

import os
import tempfile

import gymnasium
import numpy as np
import torch
from sample_factory.algo.utils.context import global_model_factory
from sample_factory.algo.utils.misc import LEARNER_ENV_STEPS
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.model.encoder import Encoder
from sample_factory.train import make_runner
from shared import atari, encoder, mark, procgen, workload

WORK = workload()
HALVES = 2
# Sample Factory reads `num_agents` through wrappers, which Gymnasium 1 no longer passes on.
gymnasium.Wrapper.__getattr__ = lambda self, name: getattr(
    object.__getattribute__(self, "env"), name
)


class Batched(gymnasium.Env):
    num_agents, is_multiagent = WORK.envs // HALVES, True

    def __init__(self, *arguments, **options):
        if WORK.family == "procgen":
            self.env = procgen(WORK.game, self.num_agents)
            shape, actions = (3, 64, 64), 15
        else:
            self.env = atari(WORK.game, self.num_agents)
            shape, actions = (4, 84, 84), int(self.env.single_action_space.n)
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(actions)

    def reset(self, **options):
        if WORK.family == "procgen":
            return self.env.observe()[1]["rgb"].transpose(0, 3, 1, 2), {}
        return self.env.reset()[0], {}

    def step(self, actions):
        actions = np.asarray(actions).ravel()
        if WORK.family != "procgen":
            stacks, rewards, terminated, truncated, _ = self.env.step(actions)
            return stacks, rewards.astype(np.float32), terminated, truncated, {}
        self.env.act(actions)
        rewards, views, firsts = self.env.observe()
        return views["rgb"].transpose(0, 3, 1, 2), rewards, firsts, np.zeros_like(firsts), {}


class ChannelsLast(Encoder):
    def __init__(self, cfg, space):
        super().__init__(cfg)
        self.layers, self.features = encoder(WORK.network, *space["obs"].shape[:2])

    def forward(self, observations):
        return self.layers(observations["obs"].contiguous(memory_format=torch.channels_last))

    def get_out_size(self):
        return self.features


def main():
    settings = {
        "env": "batched",
        "train_dir": tempfile.mkdtemp(),
        "device": "cpu",
        "batched_sampling": True,
        "num_workers": 1,
        "num_envs_per_worker": HALVES,
        "worker_num_splits": HALVES,
        "set_workers_cpu_affinity": False,
        "decorrelate_envs_on_one_worker": False,
        "rollout": WORK.rollout,
        "batch_size": WORK.batch,
        "num_epochs": WORK.epochs,
        "use_rnn": False,
        "serial_mode": len(os.sched_getaffinity(0)) <= 2,
        "normalize_input": False,
        "obs_scale": 255,
    }
    arguments = [f"--{name}={value}" for name, value in settings.items()]
    register_env("batched", Batched)
    global_model_factory().register_encoder_factory(ChannelsLast)
    _, runner = make_runner(parse_full_cfg(parse_sf_args(arguments)[0], arguments))
    handlers = runner.policy_msg_handlers[LEARNER_ENV_STEPS]
    handlers.append(lambda runner, message, policy: mark(message[LEARNER_ENV_STEPS]))
    runner.init()
    runner.run()


if __name__ == "__main__":
    main()
