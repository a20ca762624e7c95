"""What there is to watch, play or export, in a job or in a file."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from levelfleet.code.running import running
from levelfleet.code.snapshot import Snapshot, snapshot_in
from levelfleet.core.errors import BadInput
from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.core.levels import LevelSet
from levelfleet.envs.replays import REPLAY_FORMAT, Replays
from levelfleet.spec.envs import EnvSpec, stored_env, vary_env
from levelfleet.spec.reading import read_overrides
from levelfleet.spec.values import blame


@dataclass(frozen=True)
class Subject:
    name: str
    env: EnvSpec
    policy: Callable[[int], bytes] = lambda level: b""
    """The file of the policy that plays a level, or nothing."""
    route: Callable[[int], bytes] = lambda level: b""
    """The actions of the best that search has found on a level, or nothing."""
    replays: Callable[[], Replays] | None = None
    is_expert: bool = False
    is_random: bool = False
    code: Callable[[], Snapshot | None] = lambda: None

    def running(self, is_trusted: bool) -> AbstractContextManager[None]:
        """Within this, its code can be imported. What needs code that is not trusted is refused."""
        return running(self.code()) if is_trusted else nullcontext()

    def levels(self, written: Any = None) -> "LevelSet | list[int]":
        """As a user names them, where a bare number is that level. By default, its first."""
        if written is None:
            return self.replays().levels[:1] if self.replays else [self.env.levels[0]]
        with blame("levels"):
            return LevelSet.parse([written] if str(written).strip().isdecimal() else written)

    def lacks_policy(self, level: int) -> BadInput:
        return BadInput(f"{self.name} has no policy{f' for level {level}' * self.is_expert}")

    def lacks_replays(self) -> BadInput:
        return BadInput(f"{self.name} has no replays; record some with a job of kind: replays")

    def varied(self, overrides: Iterable[str] | Mapping[str, Any]) -> "Subject":
        """With changes to its env, as `env.mode=hard`."""
        changes: dict[str, Any] = {}
        for path, value in read_overrides(overrides).items():
            field, _, option = path.removeprefix("env.").partition(".")
            changes[field] = changes.get(field, {}) | {option: value} if option else value
        return replace(self, env=vary_env(self.env, changes, "env")) if changes else self


def subject_in(path: Path) -> Subject:
    """A policy file or a replay file."""
    try:
        if REPLAY_FORMAT.is_format_of(data := path.read_bytes()):
            replays = Replays([data])
            return Subject(str(path), stored_env(replays.metadata["env"]), replays=lambda: replays)
        header = POLICY_FORMAT.loads(data)[0]
        is_expert = len((env := stored_env(header["env"])).levels) == len(env.ids) == 1
        snapshot = snapshot_in(header)
        return Subject(
            str(path), env, lambda level: data, is_expert=is_expert, code=lambda: snapshot
        )
    except (OSError, KeyError, TypeError, BadInput) as error:
        raise BadInput(f"cannot use {path}: {getattr(error, 'strerror', None) or error}") from None
