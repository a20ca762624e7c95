from typing import Annotated

from pydantic import BeforeValidator, Field

from levelfleet.spec.parts import BatchSize, PartSpec
from levelfleet.spec.values import as_list, one_of

_Names = Annotated[tuple[Annotated[str, one_of("crop", "color")], ...], BeforeValidator(as_list)]


class DrACSpec(PartSpec):
    """The policy and the value should not change when a frame is augmented."""

    implementation = "levelfleet.algorithms.parts.drac.part:DrAC"
    augments_images = acts_on_single_frames = is_always_listed = True

    augmentations: Annotated[_Names, Field(min_length=1, max_length=2)] = ("crop",)
    """`crop` shifts a frame by up to 12 pixels in 64, and `color` jitters its colours."""
    batch: BatchSize = 512
    """How many frames are augmented for each optimiser step."""
