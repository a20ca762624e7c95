"""A level's best action sequence, as `solution.json` holds it."""

import json
from dataclasses import asdict, dataclass

from levelfleet.core.errors import TaskError

_VERSION = 1


@dataclass(frozen=True)
class Solution:
    level: int
    actions: bytes
    raw_return: float
    completed: bool
    steps: int
    cpu_seconds: float
    """Like `steps`, what searching and distilling had used when this was written."""
    env_build: str

    def dumps(self) -> bytes:
        fields = asdict(self)
        fields["return"], fields["actions"] = fields.pop("raw_return"), list(fields.pop("actions"))
        return json.dumps({"format_version": _VERSION} | fields).encode() + b"\n"

    @classmethod
    def loads(cls, data: bytes) -> "Solution":
        try:
            fields = json.loads(data)
            if fields.pop("format_version") > _VERSION:
                raise ValueError("it is from a newer release")
            actions, raw_return = bytes(list(fields.pop("actions"))), fields.pop("return")
            return cls(actions=actions, raw_return=raw_return, **fields)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise TaskError(f"cannot read the level's solution.json: {error}") from None
