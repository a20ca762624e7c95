"""Options and presets of search."""

from typing import Annotated, ClassVar

from pydantic import Field

from levelfleet.algorithms.ppo.spec import PPO_PROCGEN, PPOSpec
from levelfleet.envs.procgen.spec import obstacle_to_rewinding
from levelfleet.spec.agents import Robustification
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.stages import TRAIN_STAGE, Stage
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import FieldProblem, Fraction, Whole

SEARCH_FRAME_STACK = 4
_SOLVE = "levelfleet.jobs.experts.search.solver:solve"
_STAGES = {"search": Stage(_SOLVE), "distil": Stage(_SOLVE, "device")}


class SearchSpec(PPOSpec):
    """Finds a route, and distils it. The options of PPO are for robustifying."""

    presets: ClassVar = {
        "procgen": PPO_PROCGEN,
        "expert": {
            "envs": 32, "rollout": 32, "epochs": 3, "minibatches": 4, "learning_rate": 2e-4,
            "entropy": 0.01, "gamma": 0.9, "gae_lambda": 0.7, "reward": "raw",
            "reward_scale": 0.1,
        },
    }  # fmt: skip
    job_defaults: ClassVar = {
        "steps": 100_000_000,
        "time_limit": 120,
        "precision": "float32",  # telling steps apart by a few pixels takes its digits
        "env": {"frame_stack": SEARCH_FRAME_STACK},
        "network": {"name": "mlp", "pool": 4, "hidden": 128, "activation": "relu"},
    }
    ignores: ClassVar = {"stop_when_solved": "refine_steps says how long it goes on"}
    needs: ClassVar = {
        "network.core": (None, "a route is distilled step by step"),
        "network.normalize": (False, "a distilled policy's input must not move"),
    }
    refuses = dict.fromkeys(("parts", "epsilon"), "it learns one route; use ppo")

    refine_steps: Annotated[Whole, Field(ge=0, le=10**15)] = 100_000
    """Steps spent on a better route after the first completion. Where only completing pays, at
    most 100 for each step of the route."""
    robustify: bool = False
    """Then trains the expert by PPO to complete its level in spite of random actions."""
    noise: Fraction = 0.05
    """The chance of a random action while it is robustified."""
    target: Fraction = 0.97
    """Robustifying ends once it completes this share of such episodes."""

    @property
    def unused(self) -> dict[str, str]:
        options = () if self.robustify else (*PPOSpec.model_fields, "noise", "target")
        return {option: "robustify is off" for option in options if option != "name"}

    @property
    def robustification(self) -> Robustification | None:
        return Robustification(self.noise, self.target) if self.robustify else None

    @property
    def fixed_options(self) -> list[str]:
        """Scores of robustness hold for one level of noise."""
        return super().fixed_options + ["algorithm.noise"] * self.robustify

    @property
    def stages(self) -> dict[str, Stage]:
        return _STAGES | TRAIN_STAGE if self.robustify else _STAGES

    def budget(self, steps: int) -> int:
        return steps

    def check_job(self, job: TrainingSpec) -> None:
        if job.env.frame_stack > SEARCH_FRAME_STACK:
            most = f"a distilled expert sees at most {SEARCH_FRAME_STACK} frames"
            raise FieldProblem("env.frame_stack", most)
        if job.milestones:
            raise FieldProblem("milestones", "search has no policy until its end; leave it out")
        if job.init_from:
            raise FieldProblem("init_from", "search starts afresh; use ppo, or reuse")

    @classmethod
    def obstacle(cls, env: EnvSpec, expert: bool) -> str | None:
        if not expert:
            return "works on one level at a time, so it needs kind: experts"
        return obstacle_to_rewinding(env)
