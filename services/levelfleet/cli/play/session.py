"""The rules of `levelfleet play`: what keys do, and what is recorded. It knows no window."""

from collections.abc import Callable, Set
from contextlib import closing
from typing import Any

from levelfleet.cli.play.episode import Episode
from levelfleet.cli.play.replay_file import ReplayFile
from levelfleet.core.episodes import PlaySettings
from levelfleet.core.errors import BadInput
from levelfleet.core.levels import LevelSet
from levelfleet.envs.making import make_env
from levelfleet.exporting.subjects import Subject
from levelfleet.policies.playing import policy_in
from levelfleet.spec.envs import EnvSpec


class Controls:
    """Which keys play which action. Keys go by pygame's names."""

    def __init__(self, env: EnvSpec) -> None:
        with closing(make_env(env, 1, lambda slot: env.levels[0])) as simulator:
            bindings, self.help = simulator.key_bindings()
        self._actions = {frozenset(keys.split()): action for keys, action in bindings.items()}
        self.keys = frozenset[str]().union(*self._actions)

    @property
    def can_idle(self) -> bool:
        """Whether the game has an action that does nothing, and so can run in real time."""
        return frozenset() in self._actions

    def action(self, pressed: Set[str]) -> int | None:
        """That of the largest combination among these keys."""
        fitting = [keys for keys in self._actions if keys <= pressed]
        return self._actions[max(fitting, key=len)] if fitting else None


class Session:
    help = "Tab: policy  P: pause  F5: save  F9: restore  R: restart  N: next  Esc: quit"

    def __init__(
        self,
        subject: Subject,
        levels: LevelSet | list[int],
        settings: PlaySettings,
        by_turns: bool,
        recording: ReplayFile | None,
        say: Callable[[str], None],
    ) -> None:
        self._subject, self._levels, self._settings = subject, levels, settings
        self._recording, self._say = recording, say
        self.controls = Controls(subject.env)
        self._by_turns = by_turns or not self.controls.can_idle
        self._saved: tuple[int, list[Any]] | None = None
        self.is_watching = True
        self._begin(0)
        if not (self.is_watching or self.controls.keys):
            raise BadInput(
                f"{subject.env.id} has no keys for its actions, so only a policy can play it"
            )

    @property
    def caption(self) -> str:
        episode, who = self.episode, "policy" if self.is_watching else "you"
        facts = f"level {episode.level}  step {len(episode.actions)}  return {episode.raw_return:g}"
        if episode.has_ended:
            return f"{facts}  {'completed' if episode.completed else 'over'}: Enter goes on"
        return f"{facts}  {'paused: a game key goes on' if self._is_paused else who}"

    def press(self, key: str, held: Set[str] = frozenset()) -> None:
        if key in self.controls.keys:  # taking over needs no other key
            self.is_watching = self._is_paused = False
            if self._by_turns:
                self._step(self.controls.action({key, *held}))
        elif key == "tab" and self._has_policy and self.controls.keys:
            self.is_watching = not self.is_watching
            self._is_paused = not self.is_watching
        elif key == "p":
            self._is_paused = not self._is_paused
        elif key == "." and self.controls.can_idle:
            self._step(self.controls.action(set()))
        elif key == "f5":
            self._saved = self._place, list(self.episode.actions)
            self._say(f"saved step {len(self.episode.actions)}")
        elif key == "f9" and self._saved:
            self._record(is_kept=self.episode.completed)
            self._restore(*self._saved)
        elif key == "r":
            self._record(is_kept=self.episode.has_ended)
            self._begin(self._place)
        elif key == "n" or (key == "return" and self.episode.has_ended):
            self._record()
            self._begin((self._place + 1) % len(self._levels))

    def tick(self, pressed: Set[str]) -> None:
        """One frame's time has passed."""
        if not self._is_paused and (self.is_watching or not self._by_turns):
            self._step(None if self.is_watching else self.controls.action(pressed))

    def close(self) -> None:
        self._record()

    def _begin(self, place: int) -> None:
        self._place, level = place, self._levels[place]
        policy = self._subject.policy(level)
        self._has_policy = bool(policy)
        self.is_watching &= self._has_policy
        self._is_paused = not (self.is_watching or self._by_turns)
        player = policy_in(policy) if policy else None
        self.episode = Episode(self._subject.env, level, player, self._settings)

    def _restore(self, place: int, actions: list[Any]) -> None:
        self._begin(place)
        for action in actions:
            self.episode.step(action)
        self._is_paused = self.is_watching or not self._by_turns
        self._say(f"restored step {len(actions)}")

    def _step(self, action: int | None) -> None:
        if (episode := self.episode).has_ended:
            return
        if action is not None and not episode.allows(action):
            if self._by_turns:
                self._say("that action is not legal now")
            return
        episode.step(action)
        if episode.has_ended:
            outcome = "completed" if episode.completed else "over"
            self._say(
                f"level {episode.level} {outcome} after {len(episode.actions)} steps, "
                f"with return {episode.raw_return:g}"
            )

    def _record(self, is_kept: bool = True) -> None:
        """An episode is kept when it is left, as until then it can be taken back."""
        if is_kept and self._recording is not None and self.episode.actions:
            self._recording.add(*self.episode.replay())
