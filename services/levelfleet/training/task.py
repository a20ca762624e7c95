"""One policy's worth of training: the unit that the coordinator schedules."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from levelfleet.code.running import current
from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.core.formats.solution import Solution
from levelfleet.core.formats.tensors import Arrays
from levelfleet.core.levels import LevelSet
from levelfleet.core.unroll import UnrollLayout
from levelfleet.policies.file import new_policy, policy_kind
from levelfleet.policies.networks.actor_critic import ActorCritic
from levelfleet.policies.policy import Policy
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.job import stored_spec
from levelfleet.spec.stages import Order
from levelfleet.spec.training import TrainingSpec

_PURPOSES = ("network", "update", "shard", "search", "distil", "trial", "levels", "parts", "agent")


@dataclass(frozen=True)
class Task:
    spec: TrainingSpec
    level: int | None = None
    """The one level of an expert. A train job's task has none, and plays them all."""
    attempt: int = 0
    solution: Solution | None = None
    """What search found, if this task is to make that expert robust."""
    trained_levels: Mapping[str, str] = field(default_factory=dict)
    """By game, every level that the policy learns from, here or through other jobs."""

    @classmethod
    def of(cls, order: Order) -> "Task":
        spec = stored_spec(json.loads(order.spec))
        assert isinstance(spec, TrainingSpec)
        solution = Solution.loads(order.solution) if order.solution else None
        return cls(spec, order.level, order.attempt, solution, order.trained_levels)

    @property
    def envs(self) -> tuple[EnvSpec, ...]:
        """That of each phase."""
        return self.spec.for_level(self.level).envs

    @property
    def layout(self) -> UnrollLayout:
        spec, agent = self.spec, self.spec.algorithm
        return UnrollLayout(
            spec.resources.shard_size,
            agent.rollout,
            spec.env.frame_stack,
            spec.env.spaces,
            spec.network.memory_size,
            len(spec.env.logged_info),
            agent.columns | ({"skills": "int32"} if agent.heads.skills else {}),
            agent.sees_endings,
        )

    def new_network(self) -> ActorCritic:
        spec, seed = self.spec, int(self.rng("network").integers(2**62))
        return ActorCritic(
            spec.network, spec.env.spaces, spec.env.frame_stack, seed, spec.algorithm.heads
        )

    def new_policy(self) -> Policy:
        """Made as that of its file is, so the two act alike. It has yet to be given weights."""
        return new_policy(self._header(0))

    def policy_file(self, weights: Arrays, steps: int, reported: np.ndarray | None = None) -> bytes:
        """`reported` are all the levels that its envs said they played."""
        header = self._header(steps)
        if reported is not None and len(reported):
            header["reported_levels"] = str(LevelSet.parse(reported.tolist()))
        if snapshot := current():
            commit = self.spec.code and self.spec.code.commit
            header["code"] = {"hash": snapshot.hash, "commit": commit, "archive": snapshot.archive}
        return POLICY_FORMAT.dumps(header, weights)

    def _header(self, steps: int) -> dict[str, Any]:
        spec, agent = self.spec, self.spec.algorithm
        return {
            "policy": policy_kind(agent),
            "network": spec.network.model_dump(mode="json"),
            "spaces": asdict(spec.env.spaces),
            "frame_stack": spec.env.frame_stack,
            "heads": agent.heads._asdict(),
            "env": self.envs[0].model_dump(mode="json"),
            "env_build": spec.env.build,
            "algorithm": agent.name,
            "options": agent.model_dump(mode="json"),
            "steps": steps,
            "trained_levels": dict(self.trained_levels),
            "method": spec.method,
            "seed": spec.seed,
            "recipe": spec.recipe,
        }

    def rng(self, purpose: str, *position: int) -> np.random.Generator:
        """A random stream that depends on where it is used, and not on the attempt or the host."""
        key = (0 if self.level is None else self.level + 1, _PURPOSES.index(purpose), *position)
        return np.random.default_rng(np.random.SeedSequence(self.spec.seed, spawn_key=key))

    def weight_version(self, updates: int) -> int:
        """Grows by one with each update, and never goes back: a restore is a new attempt."""
        return (self.attempt << 40) + updates
