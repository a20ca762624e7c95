"""An episode that a person and a policy play by turns."""

from typing import Any

import numpy as np

from levelfleet.core.actions import action_dtype
from levelfleet.core.episodes import EpisodeResult, PlaySettings, Start
from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.masks import are_legal
from levelfleet.envs.making import make_camera, make_env
from levelfleet.envs.replays import EpisodeRecorder
from levelfleet.policies.playing import Autopilot
from levelfleet.policies.policy import Policy
from levelfleet.spec.envs import EnvSpec


class Episode:
    """Its `actions` are its whole state: playing them again restores it, on any env."""

    def __init__(
        self, env: EnvSpec, level: int, policy: Policy | None, settings: PlaySettings
    ) -> None:
        self.level, self.actions, self.raw_return = level, list[Any](), 0.0
        self.has_ended = self.completed = False
        self._env, self.camera = make_env(env, 1, lambda slot: level), make_camera(env, level)
        self._recorder, self._is_cut = EpisodeRecorder(), True
        self._last_frame = self._env.frames[0]
        self._pilot = Autopilot(policy, env, Start(level, 0), settings) if policy else None
        self.picture = self.camera.render()

    def allows(self, action: int) -> bool:
        return are_legal(self._env.spaces, self._env.frames, np.array([action]))

    def step(self, action: Any = None) -> None:
        """Without an action, the policy chooses. It sees every frame, whoever plays."""
        frames = self._env.frames
        if self._pilot:
            action = self._pilot.act(frames, overruled_by=action)
        actions = np.array([action], action_dtype(self._env.spaces))
        step = self._env.step(actions)
        self._recorder.add(frames[0], actions[0], actions[0], float(step.game_rewards[0]))
        self.actions.append(action)
        self.raw_return, self.completed = float(step.returns[0]), bool(step.completed[0])
        self.has_ended, self._last_frame = bool(step.ended[0]), step.last_frames[0]
        if self.has_ended:
            self._is_cut = bool(step.truncated[0])
        else:
            self.camera.step(actions)
            self.picture = self.camera.render()

    def replay(self) -> tuple[EpisodeResult, Arrays]:
        """It cannot be played on after this."""
        score, length = self.raw_return, len(self.actions)
        played = EpisodeResult(self.level, 0, self.level, score, score, length, self.completed)
        return played, self._recorder.finish(self._last_frame, self._is_cut)
