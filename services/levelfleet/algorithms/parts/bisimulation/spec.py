from levelfleet.spec.parts import PartSpec, SmallBatchSize


class BisimulationSpec(PartSpec):
    """Features should lie as far apart as their rewards and their futures do."""

    implementation = "levelfleet.algorithms.parts.bisimulation.part:Bisimulation"
    is_always_listed = True

    batch: SmallBatchSize = 128
    """How many transitions are drawn for each optimiser step."""
