"""Job specs: reading them, filling in presets and refusing what cannot run."""

from levelfleet.spec.job import JobSpec, SpecSource, load_spec

__all__ = ["JobSpec", "SpecSource", "load_spec"]
