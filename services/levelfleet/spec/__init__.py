"""Job specs: reading them, filling in presets and refusing what cannot run."""

from levelfleet.spec.base import JobSpec
from levelfleet.spec.job import SpecSource, load_spec, stored_spec
from levelfleet.spec.training import TrainingSpec

__all__ = ["JobSpec", "SpecSource", "TrainingSpec", "load_spec", "stored_spec"]
