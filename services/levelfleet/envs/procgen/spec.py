"""Procgen's options."""

import re
from collections.abc import Collection
from typing import Annotated, Any, ClassVar

from pydantic import model_validator

from levelfleet.core.levels import LevelSet
from levelfleet.core.spaces import Spaces
from levelfleet.envs.procgen.games import EXPLORATION_LEVELS, PROCGEN_GAMES, PROCGEN_MODES, SPACES
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.registry import implementation
from levelfleet.spec.values import (
    FieldProblem,
    one_of,
)


class ProcgenSpec(EnvSpec):
    """Sixteen games with generated levels."""

    family: ClassVar[str] = "procgen"
    libraries: ClassVar[tuple[str, ...]] = ("procgen", "procgen-mirror")
    other_builds: ClassVar[str] = "Python 3.10 installs procgen, and later ones procgen-mirror"
    slot_bytes: ClassVar[float] = 50e3
    default_gamma: ClassVar[float] = 0.999
    image_network: ClassVar[str] = "impala"

    mode: Annotated[str, one_of(*PROCGEN_MODES)] = "easy"
    center_agent: bool = True
    use_backgrounds: bool = True
    use_monochrome_assets: bool = False
    use_generated_assets: bool = False
    restrict_themes: bool = False
    paint_vel_info: bool = False

    @property
    def has_levels(self) -> bool:
        return True

    @property
    def spaces(self) -> Spaces:
        return SPACES

    @property
    def title(self) -> str:
        return f"{self.id} in {self.mode} mode"

    @property
    def default_steps(self) -> int:
        return 25_000_000 if self.mode == "easy" else 200_000_000

    @property
    def timeouts_are_endings(self) -> bool:
        return self.max_episode_steps is None

    @property
    def has_fixed_level(self) -> bool:
        return self.mode == "exploration"

    def preload(self) -> None:
        implementation("levelfleet.envs.procgen.library:library_for")(self.game)

    def changed(self, changes: dict[str, Any]) -> dict[str, Any]:
        explores = "exploration" in (self.mode, str(changes.get("mode")).strip().lower())
        return self.fields_but_levels() | changes if explores else super().changed(changes)

    @classmethod
    def games(cls) -> Collection[str]:
        return PROCGEN_GAMES

    @classmethod
    def read_foreign_id(cls, text: str) -> dict[str, Any] | None:
        if match := re.fullmatch(r"(?:gym/)?(?:procgen:)?procgen-(\w+)-v0", text):
            # Procgen's Gym ids take its constructor's defaults, which are not the benchmark's.
            return {"id": f"procgen/{cls.find_game(match[1])}", "mode": "hard", "levels": "all"}
        return None

    @classmethod
    def preset(cls, written: dict[str, Any]) -> dict[str, Any]:
        mode = str(written.get("mode", "easy")).strip().lower()
        if mode == "exploration":
            return {"levels": [EXPLORATION_LEVELS.get(written["id"].partition("/")[2], 0)]}
        return {"levels": "0-199" if mode == "easy" else "0-499"}

    @model_validator(mode="after")
    def _check_mode(self) -> "ProcgenSpec":
        if self.game not in PROCGEN_MODES[self.mode]:
            modes = ", ".join(mode for mode, games in PROCGEN_MODES.items() if self.game in games)
            raise FieldProblem("mode", f"{self.game} has no {self.mode} mode; choose from {modes}")
        if self.mode == "exploration" and self.levels != LevelSet.parse(
            [EXPLORATION_LEVELS[self.game]]
        ):
            raise FieldProblem("levels", "exploration mode is one fixed level; leave levels out")
        return self
