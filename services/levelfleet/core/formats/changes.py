"""What `resume` has changed in a job's spec, as `changes.json` holds it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from levelfleet.core.errors import BadInput

_VERSION = 1


@dataclass(frozen=True)
class Change:
    steps: int
    """The new value holds from here on. For experts, these are summed over levels."""
    field: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = (json.dumps(v, ensure_ascii=False) for v in (self.before, self.after))
        return f"{self.field} from {before} to {after} at step {self.steps:,}"


def changes_between(before: Any, after: Any, steps: int, *path: str) -> Iterator[Change]:
    """Of two specs, as mappings."""
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            yield from changes_between(before.get(name), after.get(name), steps, *path, name)
    elif before != after:
        yield Change(steps, ".".join(path), before, after)


def dump_changes(changes: Sequence[Change]) -> bytes:
    document = {"format_version": _VERSION, "changes": list(map(asdict, changes))}
    return json.dumps(document, indent=2).encode() + b"\n"


def load_changes(data: bytes | str) -> list[Change]:
    if (document := json.loads(data))["format_version"] > _VERSION:
        raise BadInput("its changes are from a newer release; upgrade Levelfleet")
    return [Change(**change) for change in document["changes"]]
