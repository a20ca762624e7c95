"""The `algorithm` section: each agent's options and presets."""

import math
from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from levelfleet.spec.envs import EnvSpec, ProcgenSpec
from levelfleet.spec.parts import CloningSpec, Samples, SimilaritySpec
from levelfleet.spec.references import JobId
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import (
    FieldProblem,
    Fraction,
    NonNegative,
    Positive,
    Section,
    Whole,
    blame,
    check,
    choose,
    one_of,
    whole_number,
)

Size = Annotated[Whole, Field(ge=1, le=65_536)]


class AgentSpec(Section):
    implementation: ClassVar[str]
    """`module:Class` of the agent. It is imported only by workers."""
    presets: ClassVar[dict[str, dict[str, Any]]]
    """Defaults by env family, and under "expert" what changes for a single level."""

    name: str
    envs: Size
    rollout: Size
    learning_rate: Schedule
    entropy: Schedule
    gamma: Fraction
    value_coef: NonNegative = 0.5
    max_grad_norm: Positive
    reward: Annotated[str, one_of("normalize", "sign", "clip", "raw")]
    reward_scale: Positive = 1.0
    novelty: NonNegative = 0.0
    bootstrap_time_limits: bool = True
    bc: CloningSpec | None = None
    pse: SimilaritySpec | None = None

    @property
    def cloning(self) -> CloningSpec | None:
        return self.bc

    @property
    def lag_limit(self) -> int:
        """How many updates old an unroll's weights may be. At 0, the agent is synchronous."""
        return 0

    @property
    def stages(self) -> tuple[str, ...]:
        """What a task goes through. `train` takes a learner and actors; the others, one worker."""
        return ("train",)

    @property
    def envs_per_update(self) -> int:
        return self.envs

    @property
    def steps_per_update(self) -> int:
        return self.envs_per_update * self.rollout

    @classmethod
    def preset(cls, env: EnvSpec, expert: bool, written: dict[str, Any]) -> dict[str, Any]:
        preset = cls.presets[env.family] | (cls.presets["expert"] if expert else {})
        if isinstance(env, ProcgenSpec) and env.max_episode_steps is None:
            # Published Procgen results take the game's own timeout for a true ending.
            preset["bootstrap_time_limits"] = False
        return preset


class AsyncSpec(AgentSpec):
    batch_envs: Size
    max_lag: Size

    @property
    def lag_limit(self) -> int:
        return self.max_lag

    @property
    def envs_per_update(self) -> int:
        return self.batch_envs

    @classmethod
    def preset(cls, env: EnvSpec, expert: bool, written: dict[str, Any]) -> dict[str, Any]:
        preset = super().preset(env, expert, written)
        try:
            envs = whole_number(written.get("envs", preset["envs"]))
            preset["batch_envs"] = max(1, min(preset["batch_envs"], envs))
            batch_envs = whole_number(written.get("batch_envs", preset["batch_envs"]))
            # An unroll may wait for every other shard's before its turn comes.
            return preset | {"max_lag": max(8, 2 * math.ceil(envs / batch_envs))}
        except (ValueError, ArithmeticError):
            return preset | {"max_lag": 8}  # the field's own check names the bad value

    @model_validator(mode="after")
    def _check_batch(self) -> "AsyncSpec":
        if self.batch_envs > self.envs:
            raise FieldProblem("batch_envs", f"must be at most envs, which is {self.envs}")
        return self


_PPO_PROCGEN = {
    "envs": 64, "rollout": 256, "epochs": 3, "minibatches": 8, "learning_rate": 5e-4,
    "entropy": 0.01, "gamma": 0.999, "clip_range": 0.2, "max_grad_norm": 0.5, "reward": "normalize",
}  # fmt: skip
# Tuned on maze, where the reward is rare: a raw reward stays small until it is found, and novelty
# leads there. The short horizon makes dawdling cost something, so the greedy policy does not loop.
_ONE_LEVEL = {
    "envs": 16, "rollout": 64, "learning_rate": 5e-4, "gamma": 0.95, "novelty": 0.1,
    "reward": "raw", "reward_scale": 0.1,
}  # fmt: skip


class PPOSpec(AgentSpec):
    implementation: ClassVar[str] = "levelfleet.algorithms.ppo:PPO"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "procgen": _PPO_PROCGEN,
        "atari": _PPO_PROCGEN | {
            "envs": 8, "rollout": 128, "epochs": 4, "minibatches": 4, "gamma": 0.99,
            "learning_rate": {"start": 2.5e-4, "end": 0}, "clip_range": 0.1, "reward": "sign",
        },
        "gym": _PPO_PROCGEN | {
            "envs": 8, "rollout": 128, "epochs": 4, "minibatches": 4, "gamma": 0.99,
            "learning_rate": {"start": 1e-3, "end": 0},
        },
        "expert": _ONE_LEVEL | {"epochs": 4, "minibatches": 2},
    }  # fmt: skip

    epochs: Size
    minibatches: Size
    gae_lambda: Fraction = 0.95
    clip_range: Schedule
    value_clip: Schedule | None = None
    """Follows `clip_range` unless given."""

    @model_validator(mode="after")
    def _check_minibatches(self) -> "PPOSpec":
        if 2 * self.minibatches > self.steps_per_update:
            raise FieldProblem(
                "minibatches",
                f"an update of {self.steps_per_update} steps cannot fill {self.minibatches} "
                "minibatches with two steps each; lower it, or raise envs or rollout",
            )
        return self


class PSESpec(PPOSpec):
    @classmethod
    def preset(cls, env: EnvSpec, expert: bool, written: dict[str, Any]) -> dict[str, Any]:
        return super().preset(env, expert, written) | {"pse": {}}


_CLONING = {
    "envs": 16, "rollout": 32, "learning_rate": {"start": 1e-3, "end": 0}, "entropy": 0,
    "gamma": 0.99, "max_grad_norm": 5.0, "reward": "raw",
}  # fmt: skip


class BCSpec(AgentSpec):
    """Its steps are samples of the replays. Its few envs only show how it is getting on."""

    implementation: ClassVar[str] = "levelfleet.algorithms.bc:BehaviourCloning"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "procgen": _CLONING, "atari": _CLONING, "gym": _CLONING, "expert": {},
    }  # fmt: skip

    replays: JobId
    batch: Samples = 256
    minibatches: Size = 32

    @property
    def cloning(self) -> CloningSpec:
        return CloningSpec(replays=self.replays, weight=Schedule(start=1, end=1), batch=self.batch)

    @property
    def steps_per_update(self) -> int:
        return self.minibatches * self.batch

    @model_validator(mode="after")
    def _check_parts(self) -> "BCSpec":
        if self.bc:
            raise FieldProblem("bc", "is how another agent clones; here, write replays and batch")
        return self


_ASYNC_SHAPE = {"envs": 64, "batch_envs": 32, "rollout": 32}


class APPOSpec(AsyncSpec, PPOSpec):
    implementation: ClassVar[str] = "levelfleet.algorithms.appo:APPO"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "procgen": _PPO_PROCGEN | {
            "batch_envs": 32, "minibatches": 8, "learning_rate": {"start": 5e-4, "end": 1e-4},
        },
        "atari": _ASYNC_SHAPE | {
            "epochs": 1, "minibatches": 1, "learning_rate": 1e-4, "entropy": 0.003, "gamma": 0.99,
            "clip_range": 0.1, "value_clip": 1.0, "max_grad_norm": 4.0, "reward": "normalize",
        },
        "gym": PPOSpec.presets["gym"] | {"envs": 16, "batch_envs": 8, "rollout": 64},
        "expert": PPOSpec.presets["expert"] | {"batch_envs": 16},
    }  # fmt: skip


_IMPALA_ADAM = _ASYNC_SHAPE | {
    "optimizer": "adam", "learning_rate": 5e-4, "entropy": 0.01, "gamma": 0.99,
    "max_grad_norm": 40.0, "reward": "normalize",
}  # fmt: skip


class ImpalaSpec(AsyncSpec):
    implementation: ClassVar[str] = "levelfleet.algorithms.impala:Impala"
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "procgen": _IMPALA_ADAM,
        "atari": _IMPALA_ADAM | {
            "rollout": 100, "optimizer": "rmsprop", "learning_rate": {"start": 4.8e-4, "end": 0},
            "entropy": 2.5e-4, "reward": "clip",
        },
        "gym": _IMPALA_ADAM | {"envs": 16, "batch_envs": 8, "learning_rate": 1e-3},
        "expert": _ONE_LEVEL | {"rollout": 32, "batch_envs": 16},
    }  # fmt: skip

    optimizer: Annotated[str, one_of("adam", "rmsprop")]
    rho_limit: Positive = 1.0
    trace_limit: Positive = 1.0


class SearchSpec(PPOSpec):
    """Finds a route, and distils it. The options of PPO are for robustifying."""

    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "procgen": _PPO_PROCGEN,
        "expert": {
            "envs": 32, "rollout": 32, "epochs": 3, "minibatches": 4, "learning_rate": 2e-4,
            "entropy": 0.01, "gamma": 0.9, "gae_lambda": 0.7, "reward": "raw",
            "reward_scale": 0.1,
        },
    }  # fmt: skip

    refine_steps: Annotated[Whole, Field(ge=0, le=10**15)] = 100_000
    robustify: bool = False
    noise: Fraction = 0.05
    target: Fraction = 0.97

    @property
    def stages(self) -> tuple[str, ...]:
        return ("search", "distil", "train") if self.robustify else ("search", "distil")


AGENTS: dict[str, type[AgentSpec]] = {
    "ppo": PPOSpec,
    "appo": APPOSpec,
    "impala": ImpalaSpec,
    "ppo_pse": PSESpec,
    "bc": BCSpec,
    "search": SearchSpec,
}


def resolve_agent(written: Any, env: EnvSpec, expert: bool) -> AgentSpec:
    if not isinstance(written, dict):
        written = {} if written is None else {"name": written}
    obstacle = _obstacle_to_search(env, expert)
    with blame("algorithm.name"):
        name = choose(written.get("name", "ppo" if obstacle else "search"), AGENTS, "agent")
        if obstacle and AGENTS[name] is SearchSpec:
            raise ValueError(f"search {obstacle}; use ppo")
    section = AGENTS[name]
    preset = section.preset(env, expert, written)
    return check(section, preset | written | {"name": name}, "algorithm")


def _obstacle_to_search(env: EnvSpec, expert: bool) -> str | None:
    if not expert:
        return "works on one level at a time, so it needs kind: experts"
    if not isinstance(env, ProcgenSpec):
        return "needs Procgen's saved states"
    if env.use_generated_assets:
        return "needs saved states, which Procgen cannot make with use_generated_assets"
    return None
