"""What specs of every kind have in common."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from levelfleet.spec.references import Reference, references_in
from levelfleet.spec.values import Section, Whole

MAX_NAME_LENGTH = 200


def _label(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError("must be text; put it in quotes")
    text = str(value)
    if not 0 < len(text) <= MAX_NAME_LENGTH:
        raise ValueError(f"must have 1 to {MAX_NAME_LENGTH} characters, not {len(text)}")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError("must be one line of text, without control characters")
    return text


Label = Annotated[str, BeforeValidator(_label)]
Seed = Annotated[Whole, Field(ge=0, lt=2**63)]


class JobSpec(Section):
    """A resolved spec. Make one with `load_spec`; its class depends on its `kind`."""

    name: Label
    kind: str
    priority: Annotated[Whole, Field(ge=-(10**9), le=10**9)] = 0

    @property
    def env_id(self) -> str:
        return ""

    @property
    def stages(self) -> tuple[str, ...]:
        """Of its tasks. `train` takes a learner and actors; the others, one worker."""
        return ()

    @property
    def budget(self) -> int:
        """The most steps that one of its tasks trains on."""
        return 0

    @property
    def fixed_fields(self) -> tuple[str, ...]:
        """What its stored results depend on, and so what `resume` cannot change."""
        return tuple(name for name in type(self).model_fields if name not in ("name", "priority"))

    def references(self) -> list[Reference]:
        return references_in(self.to_dict())

    def warnings(self) -> list[str]:
        return []

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def amended(self, changes: Sequence[str] | Mapping[str, Any]) -> "JobSpec":
        """This spec with changes that a job can go on under."""
        from levelfleet.spec.job import amend

        return amend(self, changes)

    def first_difference(
        self, other: "JobSpec", paths: Sequence[str], ignored: Sequence[str] = ()
    ) -> tuple[str, Any, Any] | None:
        """A field at or under `paths`, with its value here and in the other spec."""
        ours, theirs = _flat(self.to_dict()), _flat(other.to_dict())
        prefixes = tuple(f"{path}." for path in paths)
        for path in ours | theirs:
            counts = path not in ignored and f"{path}.".startswith(prefixes)
            if counts and ours.get(path) != theirs.get(path):
                return path, ours.get(path), theirs.get(path)
        return None


def _flat(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """With the fields of each section under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in section.items():
        flat |= (
            _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
        )
    return flat
