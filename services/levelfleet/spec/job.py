"""A whole job spec, with every default filled in."""

import math
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Union

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from levelfleet.errors import SpecError
from levelfleet.levels.sets import ALL_LEVELS, LevelSet
from levelfleet.spec.agents import AgentSpec, SearchSpec
from levelfleet.spec.defaults import SEARCH_FRAME_STACK, with_defaults
from levelfleet.spec.envs import EnvSpec, ProcgenSpec
from levelfleet.spec.networks import NetworkSpec
from levelfleet.spec.reading import apply_overrides, plain, read_file
from levelfleet.spec.values import (
    FieldProblem,
    Seconds,
    Section,
    Steps,
    Whole,
    blame,
    check,
    choose,
    one_of,
    or_auto,
    whole_number,
)

MAX_EXPERT_LEVELS = 100_000
MAX_FRAMES_PER_UNROLL = 65_536
MAX_STEPS_PER_UPDATE = 2**22
MAX_NAME_LENGTH = 200

Count = Annotated[Whole, Field(ge=1, le=65_536)]
CountOrAuto = Annotated[Count | None, or_auto(whole_number)]

# What a checkpoint depends on, and so what `resume` cannot change.
_FIXED_FIELDS = (
    "kind", "env", "network", "seed", "algorithm.name", "algorithm.envs", "algorithm.rollout",
    "algorithm.batch_envs", "algorithm.optimizer", "resources.shard_size", "reuse", "init_from",
)  # fmt: skip


def _job_id(value: Any) -> str:
    if not re.fullmatch(r"j[0-9a-f]{10}", text := str(value).strip().lower()):
        raise ValueError(f"{str(value)[:60]!r} is not a job's id; `levelfleet jobs` lists them")
    return text


JobId = Annotated[str, BeforeValidator(_job_id)]


def _label(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError("must be text; put it in quotes")
    text = str(value)
    if not 0 < len(text) <= MAX_NAME_LENGTH:
        raise ValueError(f"must have 1 to {MAX_NAME_LENGTH} characters, not {len(text)}")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError("must be one line of text, without control characters")
    return text


class Resources(Section):
    actors: CountOrAuto = None
    device: Annotated[str, one_of("auto", "cpu", "cuda")] = "auto"
    actor_device: Annotated[str, one_of("auto", "cpu", "cuda")] = "cpu"
    learners: Annotated[Whole, Field(ge=1, le=256)] = 1
    threads: CountOrAuto = None
    shard_size: Count
    micro_batch: Count


class JobSpec(Section):
    """A resolved spec. Make one with `load_spec`."""

    name: Annotated[str, BeforeValidator(_label)]
    kind: str
    env: SerializeAsAny[EnvSpec]
    algorithm: SerializeAsAny[AgentSpec]
    network: SerializeAsAny[NetworkSpec]
    steps: Steps
    time_limit: Seconds | None = None
    stop_when_solved: bool = True
    reuse: JobId | None = None
    init_from: JobId | None = None
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    priority: Annotated[Whole, Field(ge=-(10**9), le=10**9)] = 0
    checkpoint_every: Seconds = 60.0
    milestones: Annotated[tuple[Steps, ...], Field(max_length=1000)] = ()
    precision: Annotated[str, one_of("auto", "float32", "bfloat16")] = "auto"
    resources: Resources

    @model_validator(mode="after")
    def _check_sections_agree(self) -> "JobSpec":
        agent, shard_size = self.algorithm, self.resources.shard_size
        if self.kind == "experts" and len(self.env.levels) > MAX_EXPERT_LEVELS:
            count = "all" if self.env.levels == ALL_LEVELS else f"{len(self.env.levels):,}"
            raise FieldProblem(
                "env.levels",
                f"an experts job takes at most {MAX_EXPERT_LEVELS:,} levels, not {count}; "
                "name them, as in 0-9",
            )
        if self.reuse and self.kind != "experts":
            raise FieldProblem("reuse", "only experts jobs reuse levels; did you mean init_from?")
        if self.resources.learners > 1 and self.kind != "train":
            raise FieldProblem("resources.learners", "each level has one learner; leave it out")
        if isinstance(agent, SearchSpec):
            if self.env.frame_stack > SEARCH_FRAME_STACK:
                most = f"a distilled expert sees at most {SEARCH_FRAME_STACK} frames"
                raise FieldProblem("env.frame_stack", most)
            if self.milestones:
                raise FieldProblem("milestones", "search has no policy until its end; leave it out")
            if self.init_from:
                raise FieldProblem("init_from", "search starts afresh; use ppo, or reuse")
        if self.network.name != "mlp" and self.network.pool > 1:
            raise FieldProblem("network.pool", "leaves too few pixels for convolutions; use mlp")
        if agent.envs % shard_size or agent.envs_per_update % shard_size:
            common = math.gcd(agent.envs, agent.envs_per_update)
            raise FieldProblem(
                "resources.shard_size", f"must divide {common}, so that envs fill whole shards"
            )
        if shard_size * agent.rollout > MAX_FRAMES_PER_UNROLL:
            raise FieldProblem(
                "algorithm.rollout",
                f"times resources.shard_size ({shard_size}) must be at most "
                f"{MAX_FRAMES_PER_UNROLL:,}; lower one of them",
            )
        if agent.envs * agent.rollout > MAX_STEPS_PER_UPDATE:
            raise FieldProblem(
                "algorithm.envs",
                f"times rollout must be at most {MAX_STEPS_PER_UPDATE:,}; lower one of them",
            )
        return self

    @property
    def shards(self) -> int:
        return self.algorithm.envs // self.resources.shard_size

    @property
    def budget(self) -> int:
        """`steps`, rounded up to a whole update where it is all training."""
        if self.algorithm.stages[0] != "train":
            return self.steps
        update = self.algorithm.steps_per_update
        return -(-self.steps // update) * update

    def for_level(self, level: int | None) -> "JobSpec":
        """What a level's task needs of the spec, without the list of all the other levels."""
        if level is None:
            return self
        env = self.env.model_copy(update={"levels": LevelSet.parse([level])})
        return self.model_copy(update={"env": env})

    def passes_milestone(self, before: int, after: int) -> bool:
        return any(before < milestone <= after for milestone in self.milestones)

    def warnings(self) -> list[str]:
        found = []
        if self.steps < self.algorithm.steps_per_update <= self.budget:
            found.append(
                f"steps: {self.steps:,} is less than the {self.algorithm.steps_per_update:,} "
                "that this agent gathers before it first learns; the job runs one update"
            )
        if (self.resources.actors or 0) > self.shards:
            found.append(
                f"resources.actors: there are only {self.shards} shards to share among "
                f"{self.resources.actors} actors, so at most {self.shards} are used; "
                "lower resources.shard_size for more"
            )
        if self.kind == "experts" and not isinstance(self.env, ProcgenSpec):
            found.append(
                f"env.id: {self.env.id} never reports a level as completed, so every level "
                "trains for its whole budget and counts as unsolved"
            )
        return found

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def amended(self, changes: Iterable[str] | Mapping[str, Any]) -> "JobSpec":
        """This spec with changes that its checkpoints can go on under."""
        amended = load_spec(self, changes)
        if change := self.first_difference(amended, self._fixed_fields):
            raise SpecError(f"{change[0]}: cannot change once a job has begun; submit a new job")
        return amended

    @property
    def _fixed_fields(self) -> tuple[str, ...]:
        # Scores of robustness hold for one level of noise.
        robustifies = isinstance(self.algorithm, SearchSpec) and self.algorithm.robustify
        return (*_FIXED_FIELDS, "algorithm.noise") if robustifies else _FIXED_FIELDS

    def check_source(self, field: str, source: "JobSpec") -> None:
        """Refuses a job that `reuse` or `init_from` names, unless its files fit this one."""
        paths: Sequence[str] = (
            "kind",
            "env.id",
            "env.frame_stack",
            "env.full_action_space",
            "network",
        )
        if field == "reuse":
            paths = [path for path in source._fixed_fields if path not in ("reuse", "init_from")]
        ignored = ("env.levels", "network.dropout")
        if change := self.first_difference(source, paths, ignored):
            path, ours, theirs = change
            raise SpecError(
                f"{field}: job {getattr(self, field)} has {path}: {theirs}, and this one has "
                f"{ours}; make them equal"
            )

    def first_difference(
        self, other: "JobSpec", paths: Sequence[str], ignored: Sequence[str] = ()
    ) -> tuple[str, Any, Any] | None:
        """A field at or under `paths`, with its value here and in the other spec."""
        ours, theirs = _flat(self.to_dict()), _flat(other.to_dict())
        for path in ours | theirs:
            counts = path not in ignored and (path in paths or path.partition(".")[0] in paths)
            if counts and ours.get(path) != theirs.get(path):
                return path, ours.get(path), theirs.get(path)
        return None


SpecSource = Union[JobSpec, Mapping[str, Any], str, "os.PathLike[str]"]


def load_spec(source: SpecSource, overrides: Iterable[str] | Mapping[str, Any] = ()) -> JobSpec:
    """Resolves a spec given as a mapping or as the path of a YAML or JSON file."""
    if isinstance(source, JobSpec):
        data = source.to_dict()
    elif isinstance(source, str | os.PathLike):
        data = read_file(Path(source))
    else:
        data = plain(source)
    if not isinstance(data, dict):
        raise SpecError("a spec is a mapping of fields; the least is env: {id: procgen/coinrun}")
    apply_overrides(data, overrides)
    return _resolve({key: value for key, value in data.items() if value is not None})


def _resolve(written: dict[str, Any]) -> JobSpec:
    with blame("kind"):
        JobSpec.refuse_unknown_keys(written)
        kind = choose(written.get("kind", "train"), ("train", "experts"), "kind")
    return check(JobSpec, with_defaults(written, kind))


def _flat(spec: dict[str, Any]) -> dict[str, Any]:
    """With the fields of each section under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in spec.items():
        section = value if isinstance(value, dict) else {"": value}
        flat |= {f"{name}.{key}".rstrip("."): inner for key, inner in section.items()}
    return flat
