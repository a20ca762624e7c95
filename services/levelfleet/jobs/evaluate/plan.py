"""What a task that plays is told."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from levelfleet.core.episodes import PlaySettings, Start
from levelfleet.spec.playing import MAIN_SUITE


@dataclass(frozen=True)
class PlayPlan:
    env: dict[str, Any]
    policy: str
    """A path in the job's folder, or empty for random actions."""
    settings: PlaySettings
    starts: list[Start]
    held_out: Sequence[int] = ()
    """Those of its levels that the policy was never trained on."""
    suite: str = MAIN_SUITE
    expert: int | None = None
    output: str = ""
    """Where its replay goes, if it records one."""

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> "PlayPlan":
        fields = json.loads(text)
        starts = [Start(*start) for start in fields["starts"]]
        return cls(**fields | {"settings": PlaySettings(**fields["settings"]), "starts": starts})
