"""Which keys play which action. Keys go by pygame's names."""

from collections.abc import Set
from contextlib import closing

from levelfleet.envs.making import make_env
from levelfleet.spec.envs import EnvSpec


class Controls:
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
