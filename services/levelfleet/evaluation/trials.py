"""Whether an expert solves its level, and how well it recovers from random actions."""

import math
from collections.abc import Callable
from contextlib import closing
from itertools import compress
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from levelfleet.envs.procgen import SPACES, stock_env
from levelfleet.envs.simulator import Simulator
from levelfleet.evaluation.playing import play
from levelfleet.networks.actor_critic import ActorCritic
from levelfleet.networks.policy import policy_from_bytes
from levelfleet.plans import Manner, Played, Start
from levelfleet.spec.envs import EnvSpec, ProcgenSpec
from levelfleet.stacking import push
from levelfleet.task import Task
from levelfleet.unroll import Trial

MIN_MARGIN = 0.01
"""Between the top two logits. Another CPU or batch size moves a logit by far less."""
_NOISY_EPISODES = 24
_MOST_ROUNDS = 3


class Proof(NamedTuple):
    actions: bytes
    raw_return: float
    completed: bool
    clear_steps: int
    """How many actions it chose before the first whose margin was too thin."""

    @property
    def solved(self) -> bool:
        return self.completed and self.clear_steps == len(self.actions)


def prove(
    policy_file: bytes, spec: ProcgenSpec, level: int, check_stop: Callable[[], None] = lambda: None
) -> Proof:
    """Loads a policy afresh and plays it greedily in a fresh stock env, as a user would."""
    policy, actions, margins, score = policy_from_bytes(policy_file), bytearray(), [], 0.0
    with closing(stock_env(spec, level)) as env:
        ended, views = [False], env.observe()[1]
        while not ended[0] and len(actions) < (spec.max_episode_steps or math.inf):
            check_stop()
            (logits,) = policy.logits(views["rgb"])
            actions.append(logits.argmax())
            margins.append(np.diff(np.sort(logits)[-2:]).item())
            env.act(np.array(actions[-1:]))
            rewards, views, ended = env.observe()
            score += rewards.item()
        completed = bool(ended[0] and env.get_info()[0]["prev_level_complete"])
    thin = (step for step, margin in enumerate(margins) if not margin >= MIN_MARGIN)
    return Proof(bytes(actions), score, completed, next(thin, len(actions)))


def play_greedily(
    network: ActorCritic, env: EnvSpec, level: int, check_stop: Callable[[], None]
) -> Played:
    return play(network, env, [Start(level, 0)], Manner(greedy=True), check_stop)[0][0]


def try_expert(network: ActorCritic, task: Task, check_stop: Callable[[], None]) -> Trial:
    spec, level = task.spec, task.level
    assert level is not None
    episode = play_greedily(network, spec.env, level, check_stop)
    if not (episode.completed and isinstance(spec.env, ProcgenSpec)):
        return Trial(episode.raw_return, episode.completed)
    proof = prove(task.policy_file(network, 0), spec.env, level, check_stop)
    if not (proof.solved and (practice := spec.algorithm.practice)):
        return Trial(proof.raw_return, proof.solved)

    rng = task.rng("trial")
    steps = 3 * len(proof.actions) + 100  # beyond this, it counts as stuck
    simulators = [Simulator(spec.env, level) for _ in range(_NOISY_EPISODES)]
    shares: list[float] = []
    # A promising share is measured again, so that one lucky draw does not end the practice.
    while len(shares) < _MOST_ROUNDS and (not shares or fmean(shares) >= practice.target - 0.15):
        shares.append(_completion_rate(network, simulators, practice.noise, rng, steps, check_stop))
    return Trial(proof.raw_return, True, fmean(shares))


@torch.inference_mode()
def _completion_rate(
    network: ActorCritic,
    simulators: list[Simulator],
    noise: float,
    rng: np.random.Generator,
    steps: int,
    check_stop: Callable[[], None],
) -> float:
    """Of greedy episodes in which each action is replaced, with chance `noise`, by a random one."""
    for simulator in simulators:
        simulator.restore(simulator.opening)
    playing, completed = simulators, 0
    stacks = np.zeros((len(playing), network.frame_stack, *SPACES.frame_shape), np.uint8)
    for _ in range(min(steps, simulators[0].max_length)):
        check_stop()
        stacks = push(stacks, np.stack([s.frame for s in playing]), np.zeros(len(playing), bool))
        greedy = network(torch.from_numpy(stacks))[0].argmax(dim=1).numpy()
        random = rng.integers(SPACES.actions, size=len(playing))
        actions = np.where(rng.random(len(playing)) < noise, random, greedy).tolist()
        ended = np.array([s.step(action)[1] for s, action in zip(playing, actions, strict=True)])
        if ended.any():
            completed += sum(simulator.completed for simulator in compress(playing, ended))
            playing, stacks = list(compress(playing, ~ended)), stacks[~ended]
            if not playing:
                break
    return completed / len(simulators)
