"""Which keys play which action. Keys go by pygame's names."""

from collections.abc import Set

from levelfleet.envs.atari.spec import AtariSpec
from levelfleet.envs.gym import ids
from levelfleet.envs.procgen.spec import ProcgenSpec
from levelfleet.spec.envs import EnvSpec

_PROCGEN = (
    "left down", "left", "left up", "down", "", "up", "right down", "right", "right up",
    "d", "a", "w", "s", "q", "e",
)  # fmt: skip
_MINIGRID = ("left", "right", "up", "g", "d", "space", "e")
_ATARI_WORDS = {"UP": "up", "DOWN": "down", "LEFT": "left", "RIGHT": "right", "FIRE": "space"}


class Controls:
    def __init__(self, env: EnvSpec) -> None:
        combinations, self.help = _bindings(env)
        self._actions = {frozenset(keys.split()): action for keys, action in combinations}
        self.keys = frozenset[str]().union(*self._actions)

    @property
    def can_idle(self) -> bool:
        """Whether the game has an action that does nothing, and so can run in real time."""
        return frozenset() in self._actions

    def action(self, pressed: Set[str]) -> int | None:
        """That of the largest combination among these keys."""
        fitting = [keys for keys in self._actions if keys <= pressed]
        return self._actions[max(fitting, key=len)] if fitting else None


def _bindings(env: EnvSpec) -> tuple[list[tuple[str, int]], str]:
    if isinstance(env, ProcgenSpec):
        return [
            *_numbered(_PROCGEN),
            ("space", 9),
        ], "Arrows move, and Space fires. Some games also use D, A, W, S, Q and E."
    if isinstance(env, AtariSpec):
        from levelfleet.envs.atari.env import action_names

        names = action_names(env)
        keys = (" ".join(k for word, k in _ATARI_WORDS.items() if word in name) for name in names)
        return _numbered(tuple(keys)), "arrows move, Space fires"
    if env.is_continuous:
        return [], "continuous actions have no keys"
    count = env.spaces.actions
    if ids.is_minigrid(env.game):
        return _numbered(_MINIGRID[:count]), "arrows move, G gets, D drops, Space toggles"
    digits = _numbered(tuple("0123456789"[:count]))
    return [*digits, ("left", 0), ("right", count - 1)], "digits act; left is first, right last"


def _numbered(combinations: tuple[str, ...]) -> list[tuple[str, int]]:
    return [(keys, action) for action, keys in enumerate(combinations)]
