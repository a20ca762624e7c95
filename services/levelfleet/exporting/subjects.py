"""What there is to watch, play or export in a job or in a file."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from levelfleet.core.errors import BadInput
from levelfleet.core.formats.layout import (
    POLICY_NAME,
    REPLAYS_FOLDER,
    SOLUTION_NAME,
    inputs_folder,
    task_folder_name,
)
from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.core.formats.solution import Solution
from levelfleet.core.levels import LevelSet
from levelfleet.envs.replays import REPLAY_FORMAT, Replays
from levelfleet.jobs.evaluate.spec import PlaySpec
from levelfleet.jobs.files import JobFiles, read_if_there, spec_of
from levelfleet.spec.envs import EnvSpec, stored_env, vary_env
from levelfleet.spec.reading import read_overrides
from levelfleet.spec.references import RANDOM
from levelfleet.spec.training import TrainingSpec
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

    def levels(self, written: Any = None) -> "LevelSet | list[int]":
        """As a user names them, where a bare number is that level. By default, its first."""
        if written is None:
            return self.replays().levels[:1] if self.replays else [self.env.levels[0]]
        with blame("levels"):
            return LevelSet.parse([written] if str(written).strip().isdecimal() else written)

    def policy_for(self, level: int) -> bytes:
        if found := self.policy(level):
            return found
        raise self.lacks_policy(level)

    def lacks_policy(self, level: int) -> BadInput:
        return BadInput(f"{self.name} has no policy{f' for level {level}' * self.is_expert}")

    def varied(self, overrides: Iterable[str] | Mapping[str, Any]) -> "Subject":
        """With changes to its env, as `env.mode=hard`."""
        changes: dict[str, Any] = {}
        for path, value in read_overrides(overrides).items():
            field, _, option = path.removeprefix("env.").partition(".")
            changes[field] = changes.get(field, {}) | {option: value} if option else value
        return replace(self, env=vary_env(self.env, changes, "env")) if changes else self


def subject_of(job: JobFiles) -> Subject:
    spec, name = spec_of(job), f"job {job.id}"

    def expert(level: int) -> bytes:
        return read_if_there(job, task_folder_name(level) + POLICY_NAME)

    if not isinstance(spec, TrainingSpec | PlaySpec):
        members = ", ".join(f"{each.id} ({each.name})" for each in job.status().jobs[:12])
        hint = f"; name one of its jobs, such as {members}" if members else ""
        raise BadInput(f"{name} is a {spec.kind} job, with no policy{hint}")
    if spec.kind == "experts":
        return Subject(name, spec.env, expert, partial(_best_route, job), is_expert=True)
    if isinstance(spec, TrainingSpec):
        newest = cache(lambda: read_if_there(job, POLICY_NAME))  # one policy for a whole grid
        return Subject(name, spec.env, lambda level: newest())
    if spec.kind == "replays":
        return Subject(name, spec.env, replays=cache(lambda: _replays_of(job)))
    if spec.policy == RANDOM:
        return Subject(name, spec.env, is_random=True)
    if policy := read_if_there(job, f"inputs/{POLICY_NAME}"):
        return Subject(name, spec.env, lambda level: policy)
    experts = inputs_folder(spec.policy)
    return Subject(
        name, spec.env, lambda n: read_if_there(job, f"{experts}/{n}.safetensors"), is_expert=True
    )


def subject_in(path: Path) -> Subject:
    """A policy file or a replay file."""
    try:
        if REPLAY_FORMAT.is_format_of(data := path.read_bytes()):
            replays = Replays([data])
            return Subject(str(path), stored_env(replays.metadata["env"]), replays=lambda: replays)
        header = POLICY_FORMAT.loads(data)[0]
        is_expert = len((env := stored_env(header["env"])).levels) == 1
        return Subject(str(path), env, lambda level: data, is_expert=is_expert)
    except (OSError, KeyError, TypeError, BadInput) as error:
        raise BadInput(f"cannot use {path}: {getattr(error, 'strerror', None) or error}") from None


def _replays_of(job: JobFiles) -> Replays:
    if not (parts := [path for path in job.files() if path.startswith(f"{REPLAYS_FOLDER}/part-")]):
        raise BadInput(f"job {job.id} has recorded no replays yet")
    return Replays(map(job.read, parts))


def _best_route(job: JobFiles, level: int) -> bytes:
    """Where nothing has paid yet, the longest way that search keeps shows how far it has got."""
    from levelfleet.jobs.experts.search.checkpoint import SearchCheckpoint

    folder = task_folder_name(level)
    stored = read_if_there(job, folder + SOLUTION_NAME)
    if stored and (actions := Solution.loads(stored).actions):
        return actions
    saved = [path for path in job.files() if path.startswith(f"{folder}checkpoints/step-")]
    if not saved:
        return b""
    state = SearchCheckpoint.loads(job.read(saved[-1]))
    if state.route or not state.search:
        return (state.route or state.best).actions
    tables = (table for _, table in state.search.archive.tables())
    ways = (cell.best.route.actions for table in tables for cell in table.cells.values())
    return state.search.best.actions or max(ways, key=len, default=b"")
