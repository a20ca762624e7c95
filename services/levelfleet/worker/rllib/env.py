"""Our envs as RLlib trains on them, with rewards and endings as our own agents see them."""

from typing import Any

import numpy as np
from ray.rllib.callbacks.callbacks import RLlibCallback

from levelfleet.algorithms.rewards import RewardShaper
from levelfleet.code.running import stay_in
from levelfleet.code.snapshot import Snapshot
from levelfleet.envs.as_gymnasium import GymnasiumEnv, flat_action_space, observation_space
from levelfleet.spec.job import stored_spec
from levelfleet.spec.training import TrainingSpec

EPISODES_KEY = "levelfleet_episodes"


class TrainingEnv(GymnasiumEnv):
    """It has the network's stacks and actions. Each env keeps its own statistics of rewards."""

    def __init__(self, config: dict[str, Any]) -> None:
        stay_in(config["code"] and Snapshot.loads(config["code"]))  # a runner is its own process
        spec = stored_spec(config["spec"])
        assert isinstance(spec, TrainingSpec)
        super().__init__(spec.env)
        self.observation_space = observation_space(self._spaces, self._stack.shape[1:])
        self.action_space = flat_action_space(self._spaces)
        self._shaper = RewardShaper(spec.algorithm)
        self._bootstraps = spec.algorithm.bootstrap_time_limits
        self._return, self._length, self._lost_life = 0.0, 0, False

    def reset(self, **options: Any) -> tuple[np.ndarray, dict[str, Any]]:
        if self._lost_life:  # the game itself goes on
            self._lost_life = False
            return self._observation(), {}
        self._return, self._length = 0.0, 0
        return super().reset(**options)[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        stack, raw, terminated, truncated, facts = super().step(action)
        reward = self._shaper(np.array([[raw]]), np.array([[not self._length]]), np.zeros(1, int))
        self._return, self._length = self._return + facts.get("game_reward", raw), self._length + 1
        info = {}
        if terminated or truncated:
            info[EPISODES_KEY] = [self._return, self._length, facts["completed"]]
        self._lost_life = facts["life_lost"] and not info
        terminated = terminated or self._lost_life or (truncated and not self._bootstraps)
        return stack, reward.item(), terminated, truncated and not terminated, info

    def _ours(self, action: Any) -> np.ndarray:
        return np.array([action])

    def _observation(self) -> np.ndarray:
        return self._stack[0].copy()


class RawEpisodes(RLlibCallback):
    """RLlib's own returns are of shaped rewards, and of single lives."""

    def on_episode_end(self, *, episode: Any, metrics_logger: Any, **others: Any) -> None:
        if found := episode.get_infos(-1).get(EPISODES_KEY):
            metrics_logger.log_value(EPISODES_KEY, tuple(found), reduce="item_series")
