from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from levelfleet.spec.agents import BaseAgentSpec, KeptSteps, Size
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.parts import BatchSize
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import FieldProblem, Fraction, NonNegative, Real, Whole, one_of

Count = Annotated[Whole, Field(ge=0, le=10**8)]
Width = Annotated[Whole, Field(ge=1, le=4096)]

_MOST_CELLS_OF_A_SMALL_GRID = 64
_PUBLISHED = {
    "envs": 8, "rollout": 32, "gamma": 0.99, "epsilon": 1, "vae_share": 0.5, "encoder": "attention",
    "features": 128, "hidden": 256, "layers": 3, "learning_rate": 2.5e-4, "minibatches": 64,
    "batch": 64, "capacity": 1_000_000, "warm_up": 20_000, "target_every": 2000,
}  # fmt: skip
_SMALL = {
    "vae_share": 0.2, "encoder": "dense", "hidden": 128, "layers": 2, "learning_rate": 2e-3,
    "minibatches": 16, "batch": 128, "capacity": 100_000, "warm_up": 1000, "target_every": 50,
}  # fmt: skip


class LEAPSpec(BaseAgentSpec):
    """Plans over subgoals from a VAE (Nasiriany et al., 2019), on grids (Zhao et al., 2024)."""

    implementation = "levelfleet.algorithms.leap.agent:LEAP"
    policy = "levelfleet.algorithms.leap.policy:LEAPPolicy"
    presets: ClassVar = {"gym": _PUBLISHED, "small grid": _SMALL}
    job_defaults: ClassVar = {
        "steps": 3_000_000,
        "resources": {"device": "auto", "actor_device": "cpu", "inference": "actor"},
    }
    needs = BaseAgentSpec.needs | {
        "env.frame_stack": (1, "one frame shows the whole state"),
        "precision": ("float32", "its distances decide by small margins"),
    }
    never_uses: ClassVar = {
        **dict.fromkeys(("gamma", "reward", "reward_scale", "novelty"), "it uses no rewards"),
        "bootstrap_time_limits": "a time limit never ends a distance",
    }
    fixed = ("max_distance",)
    policy_options = ("bits", "encoder", "features", "hidden", "layers")
    acting_options = ("subgoals", "rounds", "candidates", "elites", "patience")
    is_discrete_only = sees_endings = True

    vae_share: Annotated[Real, Field(gt=0, le=1)]
    """The share of the steps that trains the VAE, which is frozen from then on."""
    bits: Annotated[Whole, Field(ge=2, le=10)] = 6
    """The length of the VAE's binary code. It can tell apart 2 to the power of so many cells."""
    kl_coef: NonNegative = 2.5e-4
    """The weight of the code's KL from uniform, at the top of its cycle."""
    kl_cycle: Annotated[Count, Field(ge=1)] = 5000
    """That weight rises from 0 over the first half of every so many steps."""
    encoder: Annotated[str, one_of("attention", "dense")]
    """What reads a grid: convolutions with attention to the top four cells, or dense layers."""
    features: Width = 128
    """How many the encoder gives for a state, and for a goal."""
    hidden: Width
    """The width of each head's layers."""
    layers: Annotated[Whole, Field(ge=1, le=16)]
    """How many hidden layers each head has."""
    max_distance: Annotated[Whole, Field(ge=2, le=256)] = 16
    """The last bin of the histogram of distances. It means both far and impossible."""
    relabels: Annotated[Whole, Field(ge=0, le=64)] = 4
    """How many states of its own episode become goals for each step, beside the env's goal."""
    delusion_coef: NonNegative = 0.25
    """The weight of the distance loss for goals that are decoded from random codes."""
    learning_rate: Schedule
    """Adam's step size, in both stages."""
    minibatches: Size
    """How many optimiser steps each batch of new steps is followed by."""
    batch: BatchSize
    """How many stored steps, each with a goal, an optimiser step learns from."""
    capacity: Annotated[Count, Field(ge=1)]
    """How many steps the buffer holds. The oldest give way."""
    warm_up: Count
    """How many steps the buffer must hold before distances are learnt. The VAE's count."""
    target_every: Size
    """Optimiser steps between copies of the distance network to the target network."""
    priority_exponent: Fraction = 0.6
    """Steps are drawn in proportion to their loss to this power; 0 is uniform."""
    importance_exponent: Fraction = 0.4
    """How fully the loss makes up for that uneven drawing."""
    subgoals: Annotated[Whole, Field(ge=0, le=16)] = 3
    """How many a plan has between the start and the goal. With 0 it heads straight for the goal."""
    rounds: Annotated[Whole, Field(ge=1, le=32)] = 5
    """Those of the cross-entropy method, which plans once an episode."""
    candidates: Annotated[Whole, Field(ge=1, le=1024)] = 128
    """How many plans a round draws."""
    elites: Annotated[Whole, Field(ge=1, le=1024)] = 16
    """How many of the best of them the next round's are drawn like."""
    patience: Size = 8
    """Steps toward one subgoal, after which it chooses anew."""

    @classmethod
    def preset(cls, env: EnvSpec, expert: bool, written: dict[str, Any]) -> dict[str, Any]:
        height, width, _ = env.spaces.fields[0].shape
        is_small = height * width <= _MOST_CELLS_OF_A_SMALL_GRID
        return _PUBLISHED | (_SMALL if is_small else {})

    @classmethod
    def obstacle(cls, env: EnvSpec, expert: bool) -> str | None:
        if expert:
            return "learns one policy from many levels, and makes no experts"
        fields = {field.name: field for field in env.spaces.fields}
        shapes = {field.shape for field in fields.values()}
        is_pair = fields.keys() == {"observation", "goal"} and len(shapes) == 1
        if is_pair and all(f.is_bytes and f.shape[2:] == (2,) for f in fields.values()):
            return None
        return (
            "needs a Dict of two uint8 grids of shape (height, width, 2), `observation` and "
            f"`goal`, as gym/MiniGrid-LavaMap-v0 gives and {env.id} does not"
        )

    def warnings(self, job: Any) -> list[str]:
        if self.vae_share == 1 or job.budget > self.warm_up:
            return []
        return [f"steps: distances are learnt only after the {self.warm_up:,} of algorithm.warm_up"]

    @property
    def unused(self) -> dict[str, str]:
        search = () if self.subgoals else ("rounds", "candidates", "elites", "patience")
        return super().unused | dict.fromkeys(search, "it has no subgoals")

    @property
    def minibatch_size(self) -> int:
        return self.batch

    def kept_steps(self, frame_stack: int) -> KeptSteps:
        """Of a frame's four float32 numbers for each cell, a step keeps one byte."""
        return KeptSteps("capacity", self.capacity, frame_share=1 / 16)

    @model_validator(mode="after")
    def _check_sizes(self) -> "LEAPSpec":
        if self.capacity < max(self.warm_up, self.steps_per_update):
            raise FieldProblem("capacity", "must hold warm_up, and the steps of an update")
        if self.elites > self.candidates:
            raise FieldProblem("elites", f"must be at most candidates, which is {self.candidates}")
        return self
