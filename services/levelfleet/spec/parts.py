"""What the options of all parts share: auxiliary losses and bonuses beside an agent's own loss."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from levelfleet.spec import registry
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.values import Real, Section, Whole

Needs = dict[str, tuple[Any, str]]
BatchSize = Annotated[Whole, Field(ge=2, le=65_536)]
SmallBatchSize = Annotated[Whole, Field(ge=2, le=2048)]
"""For a loss that compares each sample with every other."""
Discount = Annotated[Real, Field(ge=0, lt=1)]


class PartSpec(Section):
    """The options of any part. A spec holds them under the part's name, beside the agent's own."""

    implementation: ClassVar[str]
    """`module:Class` of its `Part`. It is imported only by workers."""
    needs: ClassVar[Needs] = {}
    """Fields of the job, each with the value (or a tuple of those) that it must have, and why."""
    fixed: ClassVar[tuple[str, ...]] = ()
    """Options that a resume cannot change."""
    kinds: ClassVar[tuple[str, ...]] = ("parts",)
    """The words, beside its name, by which an agent's `refuses` can mean it."""
    is_discrete_only: ClassVar[bool] = False
    augments_images: ClassVar[bool] = False
    acts_on_single_frames: ClassVar[bool] = False
    """Whether it runs the policy head outside a rollout, with no memory and no skill."""
    needs_many_levels: ClassVar[bool] = False
    is_always_listed: ClassVar[bool] = False
    """Whether a resolved spec shows it while it is off. A new part that did would change the
    recipe of every job."""

    weight: Schedule = Schedule(start=0.1, end=0.1)
    """Multiplies its losses, and its advantage if it is a bonus. At 0 it has no effect."""

    @property
    def unused(self) -> dict[str, str]:
        """Options that have no effect beside its other ones, and why."""
        return {}

    @property
    def skill_count(self) -> int:
        """How many skills it gives the policy."""
        return 0

    def check_job(self, job: Any) -> None:
        """Raises `FieldProblem` for a field of the job's `TrainingSpec` that it cannot take."""


class BonusSpec(PartSpec):
    """The options of a part that rewards the policy, and has a value head for those rewards."""

    kinds = ("parts", "bonuses")

    gamma: Discount = 0.99
    """The discount of the bonus, whose returns run on across episodes."""
    batch: BatchSize = 512
    """How many steps its own layers learn from at each optimiser step."""


def part_section(name: str) -> type[PartSpec]:
    return registry.section("parts", name, PartSpec)
