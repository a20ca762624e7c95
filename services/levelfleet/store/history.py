"""The changes that a job's spec has gone through, and what they mean for its policies."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from levelfleet.core.files import write_atomically
from levelfleet.core.formats.changes import Change, dump_changes, load_changes
from levelfleet.core.formats.policy import POLICY_FORMAT
from levelfleet.core.layout import CHANGES_NAME
from levelfleet.spec.schedules import Schedule
from levelfleet.spec.training import TrainingSpec


class History:
    def __init__(self, job_folder: Path) -> None:
        self._path = job_folder / CHANGES_NAME
        self.changes: list[Change] = []
        with suppress(FileNotFoundError):
            self.changes = load_changes(self._path.read_bytes())

    def add(self, changes: Sequence[Change]) -> None:
        self._write([*self.changes, *changes])

    def rewind(self, steps: int) -> None:
        """Training goes on from `steps` under the newest spec."""
        self._write([replace(change, steps=min(change.steps, steps)) for change in self.changes])

    def _write(self, changes: list[Change]) -> None:
        if changes != self.changes:
            write_atomically(self._path, dump_changes(changes))
            self.changes = changes

    def felt(self, spec: TrainingSpec) -> list[Change]:
        """Those that made a difference to its training."""
        options = [value for _, value in spec.algorithm]
        options += [own.weight for _, _, own in spec.algorithm.own_parts]
        is_scheduled = any(isinstance(v, Schedule) and v.start != v.end for v in options)
        sections = ("algorithm", "sampler", "seed", *["steps"] * is_scheduled)
        return [c for c in self.changes if c.steps and c.field.split(".")[0] in sections]

    def recipe(self, spec: TrainingSpec) -> str:
        """A job that changed on its way did not train as one that always had its spec."""
        # Forks that take other seeds at one step are seeds of one recipe.
        felt = [replace(c, before=0, after=0) if c.field == "seed" else c for c in self.felt(spec)]
        text = spec.recipe + "".join(map(str, felt))
        return hashlib.sha256(text.encode()).hexdigest()[:12] if felt else spec.recipe

    def stamp(self, spec: TrainingSpec, policy: bytes) -> bytes:
        """A policy file travels alone, and its worker knows only the newest spec."""
        if not (policy and self.changes):
            return policy
        header, weights = POLICY_FORMAT.loads(policy)
        header |= {"changes": list(map(asdict, self.changes)), "recipe": self.recipe(spec)}
        return POLICY_FORMAT.dumps(header, weights)
