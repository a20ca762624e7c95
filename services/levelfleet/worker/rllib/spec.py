"""RLlib's own algorithms. They take the options and presets of our agents of the same names."""

from typing import Any, ClassVar

from pydantic import model_validator

from levelfleet.algorithms.appo.spec import APPOSpec
from levelfleet.algorithms.impala.spec import ImpalaSpec
from levelfleet.algorithms.ppo.spec import PPOSpec
from levelfleet.spec.agents import AgentSpec
from levelfleet.spec.stages import Stage
from levelfleet.spec.values import FieldProblem

RLLIB_STAGE = "rllib"
_OURS = "RLlib's implementation has no such thing"


class RLlibSpec(AgentSpec):
    """What RLlib's algorithms cannot do."""

    needs: ClassVar = {
        "kind": ("train", "it trains one policy"),
        "network.core": (None, "its module has no memory"),
        "network.center": (False, _OURS),
        "network.normalize": (False, _OURS),
        "network.dropout": (0, _OURS),
        "sampler.name": ("uniform", "its env runners draw their own levels"),
        "precision": ("float32", "RLlib trains in that"),
        "resources.learners": (1, "RLlib's learner runs beside its algorithm"),
        "resources.actor_device": (("auto", "cpu"), "its env runners take no GPU"),
        "resources.inference": (("auto", "actor"), "its env runners act by themselves"),
    }
    refuses = dict.fromkeys(("parts", "epsilon", "novelty", "overlap"), _OURS)
    stages: ClassVar = {
        RLLIB_STAGE: Stage("levelfleet.worker.rllib.training:train", "device", True)
    }

    @property
    def unused(self) -> dict[str, str]:
        if self.envs == self.envs_per_update:
            return super().unused
        return super().unused | {"envs": "it plays batch_envs envs"}

    def check_job(self, job: Any) -> None:
        if job.env.has_several_games:
            raise FieldProblem("env.id", f"{self.name} takes one game")
        if job.phases:
            raise FieldProblem("phases", f"{self.name} keeps one env for the whole job")

    @model_validator(mode="after")
    def _check_clipping(self) -> "RLlibSpec":
        if isinstance(self, PPOSpec) and self.clip_range.start != self.clip_range.end:
            raise FieldProblem("clip_range", "RLlib takes a number, and no schedule")
        if isinstance(self, PPOSpec) and self.value_clip and self.clips_values:
            raise FieldProblem("value_clip", _OURS)
        return self


class RLlibPPOSpec(RLlibSpec, PPOSpec):
    """RLlib's PPO, with our envs and networks."""


class RLlibAPPOSpec(RLlibSpec, APPOSpec):
    """RLlib's APPO, with our envs and networks."""

    presets = APPOSpec.presets | {"atari": APPOSpec.presets["atari"] | {"value_clip": None}}
    never_uses: ClassVar = {"max_lag": _OURS, "gae_lambda": "its advantages are V-trace's"}


class RLlibImpalaSpec(RLlibSpec, ImpalaSpec):
    """RLlib's IMPALA, with our envs and networks."""

    presets = ImpalaSpec.presets | {"atari": ImpalaSpec.presets["atari"] | {"optimizer": "adam"}}
    never_uses: ClassVar = {"max_lag": _OURS}

    @model_validator(mode="after")
    def _check_options(self) -> "RLlibImpalaSpec":
        if self.optimizer != "adam":
            raise FieldProblem("optimizer", "RLlib's learner has only adam")
        if self.trace_limit != 1:
            raise FieldProblem("trace_limit", "RLlib fixes it at 1")
        return self
