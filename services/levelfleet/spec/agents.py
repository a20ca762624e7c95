"""The options that agents share, and what the rest of the system asks about an agent."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import ConfigDict, Field, model_validator

from levelfleet.code.names import is_code_name, split
from levelfleet.spec import registry
from levelfleet.spec.code import facts, unless_empty
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.networks import Heads, NetworkSpec
from levelfleet.spec.own_agents import (
    PLAIN_BASES,
    own_section,
    policy_of,
    probe_agent,
    with_own_case,
)
from levelfleet.spec.own_parts import ROLES, OwnParts, OwnPartSpec, resolve_own_parts
from levelfleet.spec.parts import Needs, PartSpec, part_section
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
    choose_built_in,
    one_of,
    suggest,
    switched,
    unknown_key,
    whole_number,
)

Size = Annotated[Whole, Field(ge=1, le=65_536)]
_LONGEST_LABEL = 160

# Tuned on maze, where the reward is rare: a raw reward stays small until it is found, and novelty
# leads there. The short horizon makes dawdling cost something, so the greedy policy does not loop.
ONE_LEVEL = {
    "envs": 16, "rollout": 64, "learning_rate": 5e-4, "gamma": 0.95, "novelty": 0.1,
    "reward": "raw", "reward_scale": 0.1,
}  # fmt: skip
OWN_OPTIMISER = {"value_coef": "its critic has an optimiser to itself"}
OWN_CRITIC: Needs = {"network.critic": ("separate", "its value has a network of its own")}
NO_PLR: Needs = {"sampler.name": (("uniform", "round_robin"), "plr scores levels by advantages")}
CHOOSES_LEVELS: Needs = {
    "kind": ("train", "it learns one policy from many levels"),
    "sampler.name": ("uniform", "it draws its own levels"),
}


class LevelBatch(NamedTuple):
    """All envs start afresh on so many levels, and stay on them for so many updates."""

    levels: int
    updates: int


class Robustification(NamedTuple):
    """An expert trains under random actions, until it completes its level often enough."""

    noise: float
    target: float


class KeptSteps(NamedTuple):
    """What an agent keeps of earlier batches."""

    option: str
    steps: int
    reserved_bytes: int = 0
    """Taken at the start, however few steps there will be."""
    frame_share: float = 1.0
    """How much of its frame a step keeps."""


class BaseAgentSpec(Section):
    """The options of any agent, however it learns."""

    implementation: ClassVar[str]
    """`module:Class` of its `BaseAgent`. It is imported only by workers."""
    policy: ClassVar[str]
    """`module:Class` of its `Policy`."""
    perturbation: ClassVar[str | None] = None
    """`module:function` that gives each shard weights of its own, if shards have such."""
    teacher: ClassVar[str | None] = None
    """`module:Class` of a `Teacher`, which adds columns from each shard's simulator."""
    presets: ClassVar[dict[str, dict[str, Any]]]
    """Defaults by env family. "expert" and "continuous" hold what changes for those cases."""
    job_defaults: ClassVar[dict[str, Any]] = {}
    """Its defaults for the job's other fields, written as in a spec."""
    needs: ClassVar[Needs] = NO_PLR | {"resources.learners": (1, "it cannot share out an update")}
    """Fields of the job, each with the value (or a tuple of those) that it must have, and why."""
    refuses: ClassVar[dict[str, str]] = {}
    """Options and parts that cannot work with it, and why. "parts" and "bonuses" stand for all."""
    takes_own: ClassVar[tuple[str, ...]] = ()
    """Users' own "losses" or "bonuses", where it takes them and yet refuses parts of that kind."""
    lacks: ClassVar[dict[str, str]] = {}
    """What a user's loss cannot ask for beside it, and why."""
    own_options: ClassVar[tuple[str, ...]] = ()
    """The fields that go to the `__init__` of a user's agent."""
    never_uses: ClassVar[dict[str, str]] = {}
    """Options that it inherits and does not read, and why. A new spec may not change them."""
    ignores: ClassVar[dict[str, str]] = {}
    """Likewise for the job's other fields."""
    fixed: ClassVar[tuple[str, ...]] = ("name", "envs", "rollout", "overlap")
    """Options that a resume cannot change. A subclass names only those that it adds."""
    policy_options: ClassVar[tuple[str, ...]] = ()
    """Options that shape a policy which is more than a network. A resume cannot change them, and
    `init_from` needs a job with the same kind of policy and the same values."""
    columns: ClassVar[dict[str, str]] = {}
    """What else its actors record at each step, by name, with a dtype such as "(15,)float32"."""
    has_network: ClassVar[bool] = False
    """Whether its jobs have a `network` section."""
    is_discrete_only: ClassVar[bool] = False
    """Whether an action must be one choice, as in Gymnasium's Discrete."""
    follows_masks: ClassVar[bool] = False
    """For an agent with no network: whether it reads action masks, which frames then hold."""
    acting_options: ClassVar[tuple[str, ...]] = ()
    """Options that decide how a saved policy plays, which an evaluation may change."""
    sends_frames: ClassVar[bool] = True
    sees_endings: ClassVar[bool] = False
    """Whether batches have `terminal_observations`, on which nothing acts."""
    learns_from_its_envs: ClassVar[bool] = True

    name: str
    """Which agent this is: one that `levelfleet list agents` shows, or your `module:Class`."""
    envs: Size
    """How many copies of the env are played side by side."""
    rollout: Size
    """How many steps each env plays before the learner gets them."""
    gamma: Fraction
    """The discount: what a reward is worth for each step that it lies ahead."""
    reward: Annotated[str, one_of("normalize", "sign", "clip", "raw")] = "raw"
    """What is learnt from: the rewards' `sign`, their `clip` to ±1, or `raw` rewards. `normalize`
    divides them by the running deviation of discounted returns, and clips to ±10."""
    reward_scale: Positive = 1.0
    """Multiplies the rewards, after `reward` has shaped them."""
    novelty: NonNegative = 0.0
    """The weight of a bonus for observations that are rare in a batch: 1/√count, less its mean."""
    bootstrap_time_limits: bool = True
    """At a time limit, the last observation's value stands in for the rest of the episode. It is
    off on Procgen without `max_episode_steps`, where published results take that as an ending."""
    epsilon: Schedule | None = None
    """The chance of a random action in training. Recorded probabilities take it into account."""
    overlap: bool = False
    """Plays the next rollout during the update, on weights that are one update old."""

    def __hash__(self) -> int:
        return hash(self.model_dump_json())  # users' options may be lists and mappings

    @classmethod
    def known_keys(cls) -> list[str]:
        return list(cls.model_fields)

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

    @classmethod
    def resolve(cls, fields: dict[str, Any]) -> "BaseAgentSpec":
        return check(cls, fields, "algorithm")

    def check_job(self, job: Any) -> None:
        """Raises `FieldProblem` for a field of the job's `TrainingSpec` that it cannot take."""

    def network_preset(self, family: str) -> dict[str, Any]:
        """Its defaults for the options of a built-in network that has them."""
        return {}

    def preset_beside(self, network: NetworkSpec, family: str) -> dict[str, Any]:
        """What that network's paper changes in its preset."""
        return {}

    def warnings(self, job: Any) -> list[str]:
        """What `validate` and `run` should say of a job that it can take, each after a field."""
        return []

    @property
    def parts(self) -> dict[str, PartSpec]:
        """Those that are on, by name, in the order in which they run."""
        return {name: part for name, part in (self.model_extra or {}).items() if part}

    @property
    def own_parts(self) -> list[tuple[str, str, OwnPartSpec]]:
        """Users' losses and bonuses, each after its role and its name."""
        return []

    @property
    def label(self) -> str:
        """What a comparison calls it."""
        return self.name

    @property
    def unused(self) -> dict[str, str]:
        """Options that have no effect beside its other ones, and why, with a dot for a part's."""
        theirs = (
            (name, *each) for name, part in self.parts.items() for each in part.unused.items()
        )
        return self.never_uses | {f"{name}.{option}": why for name, option, why in theirs}

    @property
    def fixed_options(self) -> list[str]:
        """Its own and its parts', as fields of the job. A part that has any cannot be switched."""
        own = [option for base in type(self).__mro__ for option in vars(base).get("fixed", ())]
        own += self.policy_options
        own += [f"{n}.{option}" for n in self.model_extra or () for option in part_section(n).fixed]
        return [f"algorithm.{option}" for option in own]

    @property
    def is_more_than_a_network(self) -> bool:
        """Of its policy. If so, it can start only from the same kind, and no other from it."""
        return bool(self.policy_options)

    @property
    def needs_many_levels(self) -> bool:
        """Whether its options make sense only for one policy on many levels."""
        return bool(self.heads.macros) or any(p.needs_many_levels for p in self.parts.values())

    @property
    def heads(self) -> Heads:
        return Heads(skills=sum(part.skill_count for part in self.parts.values()))

    def epsilons(self, progress: float) -> list[float]:
        """Each env's chance of a random action, once this share of the budget is spent."""
        return [self.epsilon.at(progress) if self.epsilon else 0.0] * self.envs

    @property
    def level_batch(self) -> LevelBatch | None:
        return None

    @property
    def robustification(self) -> Robustification | None:
        return None

    @property
    def stages(self) -> dict[str, Stage]:
        """What a task goes through, in order."""
        return TRAIN_STAGE

    @property
    def shard_size(self) -> int | None:
        """Where the agent depends on it."""
        return None

    @property
    def lag_limit(self) -> int:
        """How many updates old an unroll's weights may be. At 0, the agent is synchronous."""
        return 0

    @property
    def envs_per_update(self) -> int:
        return self.envs

    @property
    def steps_per_update(self) -> int:
        return self.envs_per_update * self.rollout

    @property
    def minibatch_size(self) -> int:
        return self.steps_per_update

    @property
    def steps_before_learning(self) -> int:
        return self.steps_per_update

    def budget(self, steps: int) -> int:
        """What a job's `steps` come to, in whole updates."""
        return -(-steps // self.steps_per_update) * self.steps_per_update

    def kept_steps(self, frame_stack: int) -> KeptSteps | None:
        return None

    def policy_bytes(self, job: Any) -> int:
        """What its policy holds beside a network, such as tables, for the estimate of memory."""
        return 0


class AgentSpec(BaseAgentSpec):
    """The options of an agent that trains a network by gradients. Parts stand beside them."""

    model_config = ConfigDict(extra="allow")

    policy = "levelfleet.policies.actor_critic:ActorCriticPolicy"
    needs: ClassVar[Needs] = {}
    has_network = True
    with_parts: ClassVar[dict[str, dict[str, Any]]] = {}
    """Parts that are on unless a spec switches them off, each with other defaults."""

    learning_rate: Schedule
    """The optimiser's step size."""
    entropy: Schedule
    """The weight of a bonus for the policy's entropy, which keeps it exploring."""
    value_coef: NonNegative = 0.5
    """The weight of the value loss, which is half the squared error."""
    max_grad_norm: Positive
    """A longer gradient is scaled down to this length."""
    losses: OwnParts = unless_empty({})
    """Your own losses: each one's `module:name`, with its `weight` and options."""
    bonuses: OwnParts = unless_empty({})
    """Your own additions to the rewards that it learns from, written like `losses`."""

    @classmethod
    def known_keys(cls) -> list[str]:
        return [*cls.model_fields, *registry.names("parts")]

    @classmethod
    def refuse_unknown_keys(cls, data: Any) -> None:
        for key in data if isinstance(data, Mapping) else ():
            if key not in cls.model_fields and key not in registry.names("parts", key):
                raise FieldProblem(key[:60], unknown_key(key, cls.known_keys()))

    @classmethod
    def resolve(cls, fields: dict[str, Any]) -> BaseAgentSpec:
        written, parts = cls.with_parts | fields, {}
        added = (
            n for n in written if n not in cls.model_fields and n in registry.names("parts", n)
        )
        # Their order decides the bits of training, so it must not be that of the spec's text.
        for name in dict.fromkeys([*registry.BUILT_IN["parts"], *sorted(added)]):
            with blame(path := f"algorithm.{name}"):
                section, options = part_section(name), switched(written.pop(name, None))
            if isinstance(options, dict):
                options = cls.with_parts.get(name, {}) | options
            if options is not None or section.is_always_listed or name in cls.with_parts:
                parts[name] = None if options is None else check(section, options, path)
        own = {role: resolve_own_parts(written.get(role), role) for role in ROLES}
        return super().resolve(written | parts | own)

    @property
    def own_parts(self) -> list[tuple[str, str, OwnPartSpec]]:
        return [(role, name, own) for role in ROLES for name, own in getattr(self, role).items()]

    @property
    def label(self) -> str:
        parts = (name for name in super().parts if name not in self.with_parts)
        return "+".join([self.name, *parts, *self.losses, *self.bonuses])[:_LONGEST_LABEL]


class AsyncSpec(BaseAgentSpec):
    """The options of an agent whose actors play on while it learns."""

    fixed: ClassVar[tuple[str, ...]] = ("batch_envs",)

    batch_envs: Size
    """How many envs' rollouts make one update."""
    max_lag: Size
    """A rollout whose weights are more than so many updates old is dropped, and its steps do not
    count. By default 8, or twice `envs` / `batch_envs` if that is more."""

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


class MinibatchSpec(AgentSpec):
    """The options of an agent that goes over each batch in shuffled minibatches."""

    epochs: Size
    """How many times an update goes over its batch."""
    minibatches: Size
    """How many minibatches an epoch is cut into. Each is one optimiser step."""
    gae_lambda: Fraction = 0.95
    """The λ of generalised advantage estimation: 0 trusts the values, and 1 the rewards."""

    @property
    def minibatch_size(self) -> int:
        return self.steps_per_update // self.minibatches

    def check_job(self, job: Any) -> None:
        if job.network.core and (self.minibatches > self.envs_per_update or self.rollout < 2):
            raise FieldProblem(
                "algorithm.minibatches",
                f"with a core, each holds whole rollouts of 2 steps or more, and an update has "
                f"{self.envs_per_update} rollouts of {self.rollout}",
            )

    @model_validator(mode="after")
    def _check_minibatches(self) -> "MinibatchSpec":
        if self.minibatch_size < 2:
            raise FieldProblem(
                "minibatches",
                f"an update of {self.steps_per_update} steps cannot fill {self.minibatches} "
                "minibatches with two steps each; lower it, or raise envs or rollout",
            )
        return self


def agent_names(wanted: object = None) -> list[str]:
    return registry.names("agents", wanted)


def agent_section(name: str) -> type[BaseAgentSpec]:
    return registry.section("agents", name, BaseAgentSpec)


def base_section(name: str) -> type[BaseAgentSpec]:
    """That which a user's agent rests on."""
    if name in PLAIN_BASES:
        return registry.implementation(PLAIN_BASES[name])
    return agent_section(choose(name, agent_names(name), "agent"))


def policy_path(options: Mapping[str, Any]) -> str:
    """For `registry.implementation`, from the `options` in a policy file's header."""
    if not is_code_name(name := options["name"]):
        return base_section(name).policy
    return policy_of(name, options["probed"], base_section(facts(options["probed"])["base"]))


def acting_with(options: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The `options` of a policy file's header, with changes to how it plays."""
    with blame("acting_options"):
        name = options["name"]
        section = base_section(facts(options["probed"])["base"] if is_code_name(name) else name)
        known = section.acting_options
        for key in (key for key in changes if key not in known):
            hint = suggest(str(key), known) if known else "it has no such options"
            raise ValueError(f"a policy of {name} cannot change {str(key)[:60]!r}; {hint}")
    fields = {key: value for key, value in options.items() if key in section.model_fields}
    changed = check(section, {**fields, **changes}, "acting_options")
    return {**options, **changed.model_dump(mode="json", include=set(changes))}


def resolve_agent(
    written: Any, env: EnvSpec, expert: bool, tuned: Mapping[str, Any] = {}
) -> BaseAgentSpec:
    """`tuned` stands between the preset and what is written."""
    if not isinstance(written, dict):
        written = {} if written is None else {"name": written}
    with blame("algorithm.name"):
        searches = expert and not agent_section(registry.EXPERT_AGENT).obstacle(env, expert)
        name = written.get("name", registry.EXPERT_AGENT if searches else registry.DEFAULT_AGENT)
        if is_code_name(name):
            probe = probe_agent(name := ":".join(split(name)), written.get("probed"))
            written = with_own_case(probe, written) | {"probed": probe}
            section = own_section(name, probe, base_section(facts(probe)["base"]), written)
        else:
            section = agent_section(name := choose_built_in(name, agent_names(name), "agent"))
            # It is left over where a user's agent is swapped for one of ours.
            written = {key: value for key, value in written.items() if key != "probed"}
        if obstacle := section.obstacle(env, expert):
            raise ValueError(f"{name} {obstacle}; use {registry.DEFAULT_AGENT}")
        if not section.presets.keys() & {env.family, env.preset_family}:
            raise ValueError(f"{name} has no preset for {env.family} envs")
    return section.resolve(
        {**section.preset(env, expert, written), **tuned, **written, "name": name}
    )
