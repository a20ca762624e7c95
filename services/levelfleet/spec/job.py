"""A whole job spec, with every default filled in."""

import math
import os
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Union

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from levelfleet.errors import SpecError
from levelfleet.levels.sets import ALL_LEVELS, LevelSet
from levelfleet.spec.agents import AgentSpec, resolve_agent
from levelfleet.spec.envs import EnvSpec, ProcgenSpec, resolve_env
from levelfleet.spec.networks import NetworkSpec, resolve_network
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
    "algorithm.batch_envs", "algorithm.optimizer", "resources.shard_size",
)  # fmt: skip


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
        """`steps`, rounded up to a whole update."""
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
        if self.steps < self.algorithm.steps_per_update:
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
        before, after = self.to_dict(), amended.to_dict()
        for path in _FIXED_FIELDS:
            if _lookup(before, path) != _lookup(after, path):
                raise SpecError(f"{path}: cannot change once a job has begun; submit a new job")
        return amended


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
    expert = kind == "experts"
    env = resolve_env(written.get("env"))
    agent = resolve_agent(written.get("algorithm"), env, expert)
    network = resolve_network(written.get("network"), _default_network(env, expert), expert)
    preset = {
        "name": f"{env.game}-{'experts' if expert else agent.name}",
        "steps": _default_steps(env, expert),
    }
    resources = written.get("resources", {})
    if isinstance(resources, dict):
        resources = {
            "shard_size": _default_shard_size(agent, expert),
            "micro_batch": 64 if network.name == "impala" else 128,
        } | resources
    sections = {"env": env, "algorithm": agent, "network": network, "resources": resources}
    return check(JobSpec, preset | written | sections | {"kind": kind})


def _default_network(env: EnvSpec, expert: bool) -> str:
    if env.family == "gym":
        return "mlp"
    return "impala" if env.family == "procgen" and not expert else "nature"


def _default_steps(env: EnvSpec, expert: bool) -> int:
    if expert or env.family == "gym":
        return 500_000
    if isinstance(env, ProcgenSpec):
        return 25_000_000 if env.mode == "easy" else 200_000_000
    return 10_000_000


def _default_shard_size(agent: AgentSpec, expert: bool) -> int:
    """Large enough to batch inference; a train job keeps two shards, so that actors can share."""
    largest = min(16, agent.envs if expert else max(agent.envs // 2, 1))
    common = math.gcd(agent.envs, agent.envs_per_update)
    return max(size for size in range(1, largest + 1) if common % size == 0)


def _lookup(data: Any, path: str) -> Any:
    for key in path.split("."):
        data = data.get(key)
    return data
