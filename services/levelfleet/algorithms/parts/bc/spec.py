from levelfleet.spec.parts import BatchSize, PartSpec
from levelfleet.spec.references import ReplaysSource
from levelfleet.spec.schedules import Schedule


class CloningSpec(PartSpec):
    """The policy should choose as replays did."""

    implementation = "levelfleet.algorithms.parts.bc.part:Cloning"
    fixed = ("replays",)
    acts_on_single_frames = needs_many_levels = is_always_listed = True

    weight: Schedule = Schedule(start=1.0, end=0.0)
    replays: ReplaysSource
    """The episodes to imitate: the id of a replays job, or the path of a replay file."""
    batch: BatchSize = 256
    """How many recorded steps are drawn for each optimiser step."""
