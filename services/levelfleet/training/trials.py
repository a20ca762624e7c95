"""Whether an expert solves its level, and how well it recovers from random actions."""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import compress, islice
from statistics import fmean
from typing import NamedTuple

import numpy as np

from levelfleet.core.episodes import EpisodeResult, PlaySettings, Start
from levelfleet.core.stacking import push
from levelfleet.core.unroll import Trial
from levelfleet.envs.base import StockSimulator
from levelfleet.policies.file import policy_from_bytes
from levelfleet.policies.playing import PolicyRunner, play
from levelfleet.policies.policy import Policy
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.registry import implementation
from levelfleet.training.task import Task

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
    policy_file: bytes, spec: EnvSpec, level: int, check_stop: Callable[[], None] = lambda: None
) -> Proof:
    """Loads a policy afresh and plays it greedily in a fresh stock env, as a user would."""
    policy, actions, margins, score = policy_from_bytes(policy_file), bytearray(), [], 0.0
    with closing(_stock_simulator(spec, level)) as simulator:
        ended = False
        while not ended and len(actions) < simulator.max_length:
            check_stop()
            action, _, logits, _ = policy.decide(simulator.frame[None], greedy=True)
            actions.append(int(action))
            margins.append(math.inf if logits is None else -float(logits.topk(2).values.diff()))
            reward, ended = simulator.step(actions[-1])
            score += reward
        completed = ended and simulator.completed
    thin = (step for step, margin in enumerate(margins) if not margin >= MIN_MARGIN)
    return Proof(bytes(actions), score, completed, next(thin, len(actions)))


def _stock_simulator(spec: EnvSpec, level: int) -> StockSimulator:
    assert spec.stock_simulator
    return implementation(spec.stock_simulator)(spec, level)


def play_greedily(
    policy: Policy, env: EnvSpec, level: int, check_stop: Callable[[], None]
) -> EpisodeResult:
    return play(policy, env, [Start(level, 0)], PlaySettings(greedy=True), check_stop)[0][0]


def try_expert(policy: Policy, task: Task, check_stop: Callable[[], None]) -> Trial:
    spec, level = task.spec, task.level
    assert level is not None
    episode = play_greedily(policy, spec.env, level, check_stop)
    if not (episode.completed and spec.env.stock_simulator):
        return Trial(episode.raw_return, episode.completed)
    proof = prove(task.policy_file(policy.weights(), 0), spec.env, level, check_stop)
    if not (proof.solved and (robust := spec.algorithm.robustification)):
        return Trial(proof.raw_return, proof.solved)

    trials = _noisy_trials(policy, task, len(proof.actions), task.rng("trial"), check_stop)
    shares: list[float] = []
    # A promising share is measured again, so that one lucky draw does not end the training.
    while len(shares) < _MOST_ROUNDS and (not shares or fmean(shares) >= robust.target - 0.15):
        shares.append(next(trials))
    return Trial(proof.raw_return, True, fmean(shares))


def fresh_robustness(policy: Policy, task: Task) -> float:
    """The best of several trials errs high, so the policy that they chose is tried on new noise."""
    assert task.level is not None
    length = play_greedily(policy, task.spec.env, task.level, lambda: None).length
    trials = _noisy_trials(policy, task, length, task.rng("trial", 1), lambda: None)
    return fmean(islice(trials, _MOST_ROUNDS))


def _noisy_trials(
    policy: Policy,
    task: Task,
    route_length: int,
    rng: np.random.Generator,
    check_stop: Callable[[], None],
) -> Iterator[float]:
    """Shares of greedy episodes that complete the level, though some actions are random ones."""
    env, robust = task.spec.env, task.spec.algorithm.robustification
    assert robust and task.level is not None
    simulators = [_stock_simulator(env, task.level) for _ in range(_NOISY_EPISODES)]
    steps = min(3 * route_length + 100, simulators[0].max_length)  # beyond this, it counts as stuck
    spaces, settings = policy.spaces, PlaySettings(greedy=True, epsilon=robust.noise)
    shape = (len(simulators), policy.frame_stack, *spaces.frame_shape)
    while True:
        for simulator in simulators:
            simulator.restore(simulator.initial_state)
        runner, completed = PolicyRunner(policy, spaces, settings), 0
        playing = [(s, runner.begin(Start(0, 0), random.Random(rng.random()))) for s in simulators]
        stacks = np.zeros(shape, spaces.frame_dtype)
        for _ in range(steps):
            check_stop()
            games, states = zip(*playing, strict=True)
            stacks = push(stacks, np.stack([g.frame for g in games]), np.zeros(len(games), bool))
            moves = runner.act(list(zip(states, stacks, strict=True)))
            ended = np.array([g.step(move[1])[1] for g, move in zip(games, moves, strict=True)])
            if ended.any():
                completed += sum(game.completed for game in compress(games, ended))
                playing, stacks = list(compress(playing, ~ended)), stacks[~ended]
                if not playing:
                    break
        yield completed / len(simulators)
