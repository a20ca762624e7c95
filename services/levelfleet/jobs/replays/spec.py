"""The spec of a job that records episodes."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import model_validator

from levelfleet.core.levels import ALL_LEVELS
from levelfleet.jobs.evaluate.spec import PlaySpec
from levelfleet.spec.envs import A_JOB_FOR_EACH
from levelfleet.spec.training import TrainingSpec
from levelfleet.spec.values import FieldProblem


class ReplaysSpec(PlaySpec):
    """Records the episodes of a policy, or of each level's expert."""

    implementation: ClassVar[str] = "levelfleet.jobs.replays.kind:Record"
    status_keys: ClassVar[tuple[str, ...]] = ("replays", "results", "scores")

    @classmethod
    def in_pipeline(cls, written: dict[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
        """It records in the env of `$experts`, or of a train job if it names no game."""
        policy, own = str(written.get("policy")).strip().partition("@")[0], written.get("env", {})
        source = earlier.get(policy[1:]) if policy.startswith("$") else None
        own = {"id": own} if isinstance(own, str) else own
        if not (isinstance(source, TrainingSpec) and isinstance(own, dict)):
            return written
        its_names = (source.env.id, source.env.game) if source.is_per_level else ()
        if "id" in own and own["id"] not in its_names:
            return written
        fields = source.env.changed({name: value for name, value in own.items() if name != "id"})
        # A replay holds single frames, whatever the policy stacks.
        unwanted = {"frame_stack", "probed"} - own.keys()
        return written | {"env": {k: v for k, v in fields.items() if k not in unwanted}}

    @model_validator(mode="after")
    def _check_levels(self) -> "ReplaysSpec":
        if self.env.has_several_games:
            raise FieldProblem("env.id", f"a replays job takes one game; {A_JOB_FOR_EACH}")
        if self.env.has_levels and self.env.levels == ALL_LEVELS:
            raise FieldProblem("env.levels", "name the levels to record, as in 0-199")
        return self
