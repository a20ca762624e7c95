from levelfleet.spec.parts import BonusSpec
from levelfleet.spec.schedules import Schedule


class RNDSpec(BonusSpec):
    """A bonus for frames on which a trained network fails to match a random one."""

    implementation = "levelfleet.algorithms.parts.rnd.part:RND"
    is_always_listed = True

    weight: Schedule = Schedule(start=0.5, end=0.5)
