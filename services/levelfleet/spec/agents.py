"""The options that all agents have, and what the rest of the system asks about an agent."""

import math
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field, model_validator

from levelfleet.spec import registry
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.networks import Heads
from levelfleet.spec.parts import (
    BisimulationSpec,
    CloningSpec,
    ClusteringSpec,
    CURLSpec,
    DIAYNSpec,
    DrACSpec,
    PSESpec,
    RNDSpec,
)
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.stages import TRAIN_STAGE, Stage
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
    switched,
    whole_number,
)

Size = Annotated[Whole, Field(ge=1, le=65_536)]
Presets = dict[str, dict[str, Any]]
Needs = dict[str, tuple[Any, str]]

BONUSES = ("rnd", "diayn")
PARTS = ("bc", "pse", *BONUSES, "curl", "drac", "clustering", "bisimulation")


class Focus(NamedTuple):
    """All envs start afresh on so many levels, and stay on them for so many updates."""

    levels: int
    updates: int


class Practice(NamedTuple):
    """An expert trains under random actions, until it completes its level often enough."""

    noise: float
    target: float


class KeptSteps(NamedTuple):
    """What an agent keeps of earlier batches."""

    option: str
    steps: int
    reserved_bytes: int = 0
    """Taken at the start, however few steps there will be."""


class AgentSpec(Section):
    implementation: ClassVar[str]
    """`module:Class` of the agent. It is imported only by workers."""
    policy: ClassVar[str] = "levelfleet.policies.actor_critic:ActorCriticPolicy"
    """`module:Class` of its acting step."""
    perturbation: ClassVar[str | None] = None
    """`module:function` that gives each shard weights of its own, if shards have such."""
    presets: ClassVar[Presets]
    """Defaults by env family. "expert" and "continuous" hold what changes for those cases."""
    needs: ClassVar[Needs] = {}
    """Fields of the job, each with the value (or a tuple of those) that it must have, and why."""
    refuses: ClassVar[dict[str, str]] = {}
    """Options below that cannot work with this agent, and why."""
    never_uses: ClassVar[dict[str, str]] = {}
    """Options below that it does not read, and why. A new spec may not change them."""
    is_discrete_only: ClassVar[bool] = False
    sends_frames: ClassVar[bool] = True
    learns_from_its_envs: ClassVar[bool] = True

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
    overlap: bool = False
    bc: CloningSpec | None = None
    pse: PSESpec | None = None
    epsilon: Schedule | None = None
    rnd: RNDSpec | None = None
    diayn: DIAYNSpec | None = None
    curl: CURLSpec | None = None
    drac: DrACSpec | None = None
    clustering: ClusteringSpec | None = None
    bisimulation: BisimulationSpec | None = None

    @property
    def unused(self) -> dict[str, str]:
        """Those that have no effect beside its other options too, with a dot for a part's."""
        found = dict(self.never_uses)
        if self.pse and not self.pse.experts:
            found["pse.epsilon"] = "only experts are played with it"
        if self.clustering and self.clustering.predict == "nothing":
            found["clustering.neighbours"] = "predict is nothing"
        return found

    def kept_steps(self, frame_stack: int) -> KeptSteps | None:
        return None

    @property
    def heads(self) -> Heads:
        return Heads(skills=self.diayn.skills if self.diayn else 0)

    @property
    def columns(self) -> dict[str, str]:
        """What else its actors record at each step, by name, with the dtype."""
        return {}

    def epsilons(self, progress: float) -> list[float]:
        """Each env's chance of a random action, once this share of the budget is spent."""
        return [self.epsilon.at(progress) if self.epsilon else 0.0] * self.envs

    @property
    def focus(self) -> Focus | None:
        return None

    @property
    def practice(self) -> Practice | None:
        return None

    @property
    def shard_size(self) -> int | None:
        """Where the agent depends on it."""
        return None

    @property
    def steps_before_learning(self) -> int:
        return self.steps_per_update

    @property
    def needs_many_levels(self) -> bool:
        """Whether its options make sense only for one policy on many levels."""
        return bool(self.cloning or self.pse or self.diayn or self.heads.macros)

    @property
    def cloning(self) -> CloningSpec | None:
        return self.bc

    @property
    def lag_limit(self) -> int:
        """How many updates old an unroll's weights may be. At 0, the agent is synchronous."""
        return 0

    @property
    def stages(self) -> dict[str, Stage]:
        """What a task goes through, in order."""
        return TRAIN_STAGE

    def budget(self, steps: int) -> int:
        """What a job's `steps` come to, in whole updates."""
        return -(-steps // self.steps_per_update) * self.steps_per_update

    def check_job(self, job: Any) -> None:
        """Raises `FieldProblem` for a field of the job's `TrainingSpec` that it cannot take."""

    @property
    def envs_per_update(self) -> int:
        return self.envs

    @property
    def steps_per_update(self) -> int:
        return self.envs_per_update * self.rollout

    @classmethod
    def preset(cls, env: EnvSpec, expert: bool, written: dict[str, Any]) -> dict[str, Any]:
        preset = cls.presets[env.family if env.family in cls.presets else env.preset_family]
        preset = preset | (cls.presets.get("expert", {}) if expert else {})
        preset |= cls.presets.get("continuous", {}) if env.is_continuous else {}
        return preset | ({"bootstrap_time_limits": False} if env.timeouts_are_endings else {})

    @classmethod
    def obstacle(cls, env: EnvSpec, expert: bool) -> str | None:
        """Why it cannot work on this env, or in this kind of job."""
        return None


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


# Tuned on maze, where the reward is rare: a raw reward stays small until it is found, and novelty
# leads there. The short horizon makes dawdling cost something, so the greedy policy does not loop.
ONE_LEVEL = {
    "envs": 16, "rollout": 64, "learning_rate": 5e-4, "gamma": 0.95, "novelty": 0.1,
    "reward": "raw", "reward_scale": 0.1,
}  # fmt: skip


class MinibatchSpec(AgentSpec):
    epochs: Size
    minibatches: Size
    gae_lambda: Fraction = 0.95

    @model_validator(mode="after")
    def _check_minibatches(self) -> "MinibatchSpec":
        if 2 * self.minibatches > self.steps_per_update:
            raise FieldProblem(
                "minibatches",
                f"an update of {self.steps_per_update} steps cannot fill {self.minibatches} "
                "minibatches with two steps each; lower it, or raise envs or rollout",
            )
        return self


OWN_OPTIMISER = {"value_coef": "its critic has an optimiser to itself"}

OWN_CRITIC: Needs = {"network.critic": ("separate", "its value has a network of its own")}


CHOOSES_LEVELS: Needs = {
    "kind": ("train", "it learns one policy from many levels"),
    "sampler.name": ("uniform", "it draws its own levels"),
}

_CLIPS = {"window": 10, "clips": 32}
WITH_PARTS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "ppo_pse": ("ppo", "pse", {}),
    "ppo_rnd": ("ppo", "rnd", {}),
    "ppo_diayn": ("ppo", "diayn", {}),
    "ppo_curl": ("ppo", "curl", {}),
    "ppo_ctrl": ("ppo", "clustering", _CLIPS | {"predict": "next_cluster", "iterations": 1}),
    "ppo_goal": ("ppo", "clustering", {"window": 2, "predict": "nearest"}),
    "ppo_bisimulation": ("ppo", "bisimulation", {}),
    "ppg_ssl": (
        "daac", "clustering", _CLIPS | {"mixing": "convolution", "weight": {"start": 0.1, "end": 0}}
    ),
    "ppg_cluster": ("daac", "clustering", {}),
    "drac": ("ppo", "drac", {}),
}  # fmt: skip
"""Names that stand for an agent, one of its parts, and that part's options."""


def agent_names(wanted: object = None) -> list[str]:
    return [*registry.names("agents", WITH_PARTS.get(str(wanted), [wanted])[0]), *WITH_PARTS]


def agent_section(name: str) -> type[AgentSpec]:
    name = WITH_PARTS[name][0] if name in WITH_PARTS else name
    return registry.section("agents", name, AgentSpec)


def resolve_agent(written: Any, env: EnvSpec, expert: bool) -> AgentSpec:
    if not isinstance(written, dict):
        written = {} if written is None else {"name": written}
    with blame("algorithm.name"):
        name = written.get(
            "name",
            "search" if expert and not agent_section("search").obstacle(env, expert) else "ppo",
        )
        name = choose(name, agent_names(name), "agent")
        section = agent_section(name)
        if obstacle := section.obstacle(env, expert):
            raise ValueError(f"{name} {obstacle}; use ppo")
        if not section.presets.keys() & {env.family, env.preset_family}:
            raise ValueError(f"{name} has no preset for {env.family} envs")
    fields = section.preset(env, expert, written) | written | {"name": name}
    for part in (*PARTS, "macros"):
        if part in fields:
            fields[part] = switched(fields[part])
    if name in WITH_PARTS:
        _, part, options = WITH_PARTS[name]
        if isinstance(changes := fields.get(part, {}), dict):
            fields[part] = options | changes
    return check(section, fields, "algorithm")
