from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, model_validator

from levelfleet.spec.agents import NO_PLR, AgentSpec, AsyncSpec, KeptSteps, Size
from levelfleet.spec.networks import Heads
from levelfleet.spec.own_parts import ESTIMATES, FROM_ROLLOUTS
from levelfleet.spec.parts import BatchSize
from levelfleet.spec.references import ReplaysSource
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import (
    FieldProblem,
    Fraction,
    NonNegative,
    Section,
    Whole,
    one_of,
    switched,
)

Steps = Annotated[Whole, Field(ge=0, le=10**9)]
Macro = Annotated[tuple[Annotated[Whole, Field(ge=0)], ...], Field(min_length=2, max_length=64)]


class MacrosSpec(Section):
    """Runs of actions that count as one."""

    given: Annotated[tuple[Macro, ...], Field(max_length=64)] = ()
    """Macros written by hand, such as `[[1, 1, 2], [4, 4]]`. A bare list is short for this."""
    mined: Annotated[Whole, Field(ge=0, le=64)] = 0
    """How many more are mined from the ten best episodes; 2 if none is given or with `replays`."""
    replays: ReplaysSource | None = None
    """Mines once from this replays job or file, in place of the agent's own episodes."""
    longest: Annotated[Whole, Field(ge=2, le=64)] = 8
    """The most actions that a mined macro has."""
    every: Size = 1000
    """Optimiser steps between minings. A macro that is replaced loses its stored transitions."""

    @model_validator(mode="before")
    @classmethod
    def _mine_by_default(cls, data: Any) -> Any:
        if isinstance(data, list):
            return {"given": data}
        is_open = isinstance(data, dict) and (data.get("replays") or not data.get("given"))
        return {"mined": 2} | data if is_open else data

    @model_validator(mode="after")
    def _check_count(self) -> "MacrosSpec":
        if not (self.mined or (self.given and not self.replays)):
            raise FieldProblem("mined", "must be 1 or more, unless all macros are given")
        return self


# As in Rainbow, each step is drawn 8 times, and the target is copied every 8k steps. The batch is 4
# times as large, which suits a GPU, and the rate twice.
_ATARI = {
    "envs": 64, "batch_envs": 32, "rollout": 32, "minibatches": 64, "batch": 128,
    "learning_rate": 1.25e-4, "optimizer": "adam", "entropy": 0, "gamma": 0.99, "huber": 1.0,
    "max_grad_norm": 10.0, "reward": "sign", "capacity": 1_000_000, "warm_up": 20_000,
    "target_every": 500,
}  # fmt: skip
_SMALL_DQN = _ATARI | {
    "envs": 8, "batch_envs": 8, "minibatches": 8, "huber": 0, "max_grad_norm": 40.0,
    "learning_rate": {"start": 2e-3, "end": 0}, "reward": "raw", "reward_scale": 0.1,
    "capacity": 100_000, "warm_up": 1000, "target_every": 25,
    "epsilon": {"start": 1, "end": 0.01, "over": 0.2},
}  # fmt: skip


class DQNSpec(AsyncSpec, AgentSpec):
    """DQN with a prioritised buffer and n-step returns, as Ape-X (Horgan et al., 2018)."""

    implementation = "levelfleet.algorithms.dqn.agent:DQN"
    policy = "levelfleet.policies.q_learning:QPolicy"
    presets: ClassVar = {
        "procgen": _ATARI | {
            "minibatches": 16, "batch": 512, "learning_rate": 2.5e-4, "reward": "raw",
            "capacity": 500_000, "target_every": 250,
        },
        "atari": _ATARI,
        "gym": _SMALL_DQN | {"n_step": 10, "gamma": 0.995},
        "expert": _SMALL_DQN | {"n_step": 3, "gamma": 0.95, "learning_rate": 5e-4},
    }  # fmt: skip
    needs = {"network.core": (None, "it learns from single steps, which carry no memory")} | NO_PLR
    refuses: ClassVar = {
        "bonuses": "a bonus is added to advantages, which it does not use",
        **dict.fromkeys(("bc", "drac"), "its outputs are values, and not probabilities"),
    }
    takes_own = ("bonuses",)
    lacks: ClassVar = {
        **dict.fromkeys((*FROM_ROLLOUTS, *ESTIMATES, "levels"), "its buffer does not keep them"),
        **dict.fromkeys(("log_probs", "entropy"), "its outputs are values, and not probabilities"),
    }
    never_uses: ClassVar = {
        "entropy": "it explores by epsilon",
        "value_coef": "the error of Q is its whole loss",
    }
    fixed = ("optimizer", "macros", "dueling")
    columns: ClassVar = {"choices": "int32", "choice_values": "float32"}
    is_discrete_only = True

    epsilon: Schedule | None = None
    """The chance of a random action. By default, env i of M has 0.4^(1 + 7i / (M - 1))."""
    minibatches: Size
    """How many optimiser steps each batch of new steps is followed by."""
    batch: BatchSize
    """How many stored transitions each optimiser step learns from."""
    optimizer: Annotated[str, one_of("adam", "rmsprop")]
    """Adam, or centred RMSProp."""
    capacity: Annotated[Steps, Field(ge=1)]
    """How many transitions the buffer holds. The oldest give way."""
    warm_up: Steps
    """How many transitions are gathered before it begins to learn."""
    target_every: Size
    """Optimiser steps between copies of the network to the target network."""
    huber: NonNegative = 0.0
    """Beyond this size, an error counts linearly and not squared; 0 is no limit."""
    n_step: Annotated[Whole, Field(ge=1, le=64)] = 3
    """How many rewards a target sums before it bootstraps. It stops at the end of a rollout."""
    double: bool = True
    """Double Q-learning: the network picks the next action, and the target network values it."""
    dueling: bool = True
    """Makes Q the sum of the state's value and the action's advantage."""
    priority_exponent: Fraction = 0.6
    """Transitions are drawn in proportion to their error to this power; 0 is uniform."""
    importance_exponent: Schedule = Schedule(start=0.4, end=0.4)
    """How fully the loss makes up for that uneven drawing, from 0 to 1."""
    macros: Annotated[MacrosSpec | None, BeforeValidator(switched)] = None
    """Runs of actions that it can choose as if they were one action."""

    @property
    def unused(self) -> dict[str, str]:
        found = super().unused
        if self.macros and self.macros.replays:
            found["macros.every"] = "replays are mined once"
        if self.macros and not self.macros.mined:
            found |= dict.fromkeys(("macros.every", "macros.longest"), "no macro is mined")
        return found

    def kept_steps(self, frame_stack: int) -> KeptSteps:
        return KeptSteps("capacity", self.capacity, self.capacity * (16 * frame_stack + 24))

    def check_job(self, job: Any) -> None:
        if self.macros and job.env.spaces.mask:
            problem = f"a macro cannot know which actions {job.env.id} will allow; leave them out"
            raise FieldProblem("algorithm.macros", problem)
        given, count = self.macros.given if self.macros else (), job.env.spaces.actions
        if not job.env.is_continuous and any(max(macro) >= count for macro in given):
            problem = f"{job.env.id} has no action {count} or above"
            raise FieldProblem("algorithm.macros.given", problem)

    @property
    def minibatch_size(self) -> int:
        return self.batch

    @property
    def steps_before_learning(self) -> int:
        return max(self.warm_up, self.steps_per_update)

    @property
    def heads(self) -> Heads:
        if not (macros := self.macros):
            return Heads(is_greedy=True)
        longest = max([macros.longest, *map(len, macros.given)])
        return Heads(0, len(macros.given) + macros.mined, longest, is_greedy=True)

    def epsilons(self, progress: float) -> list[float]:
        if self.epsilon:
            return super().epsilons(progress)
        return [0.4 ** (1 + 7 * env / max(self.envs - 1, 1)) for env in range(self.envs)]

    @model_validator(mode="after")
    def _check_capacity(self) -> "DQNSpec":
        if self.capacity < max(self.warm_up, 2 * self.steps_per_update):
            raise FieldProblem("capacity", "must hold warm_up, and the steps of two updates")
        return self
