"""Whole episodes of a fixed policy."""

from collections.abc import Callable

import numpy as np
import torch
import xxhash

from levelfleet.envs import make_env
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.networks.stacking import push
from levelfleet.spec.envs import EnvSpec
from levelfleet.unroll import Episode


@torch.inference_mode()
def play_greedily(
    network: ActorCritic, spec: EnvSpec, level: int, check_stop: Callable[[], None]
) -> Episode:
    """Plays one level in a fresh env, a frame at a time, as `Policy.act` would."""
    env = make_env(spec, 1, lambda slot: level)
    stacks = np.zeros((1, spec.frame_stack, *env.spaces.frame_shape), env.spaces.frame_dtype)
    chosen: dict[bytes, np.ndarray] = {}  # a stuck policy sees the same frames over and over
    while True:
        check_stop()
        stacks = push(stacks, env.frames, np.zeros(1, bool))
        key = xxhash.xxh3_128_digest(stacks.tobytes())
        if key not in chosen:
            chosen[key] = network(torch.from_numpy(stacks))[0].numpy().argmax(axis=1)
        step = env.step(chosen[key])
        if step.ended[0]:
            raw_return, length = float(step.returns[0]), int(step.lengths[0])
            return Episode(level, raw_return, length, bool(step.completed[0]))
