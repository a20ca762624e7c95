from levelfleet.spec.parts import PartSpec, SmallBatchSize
from levelfleet.spec.values import Fraction


class CURLSpec(PartSpec):
    """Two crops of one frame should be told from the crops of others."""

    implementation = "levelfleet.algorithms.parts.curl.part:CURL"
    augments_images = is_always_listed = True

    batch: SmallBatchSize = 128
    """How many frames each optimiser step enlarges from 64 pixels to 84, and crops twice."""
    momentum: Fraction = 0.95
    """The share of its weights that the encoder's slow copy, which makes the keys, keeps a step."""
