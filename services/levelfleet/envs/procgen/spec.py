"""Procgen's options."""

# Properties override class variables here, which mypy takes for writeable.
# mypy: disable-error-code="override"
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import model_validator

from levelfleet.core.levels import LevelSet
from levelfleet.core.spaces import Spaces
from levelfleet.envs.procgen import published as ppo
from levelfleet.envs.procgen.games import (
    EXPLORATION_LEVELS,
    PROCGEN_GAMES,
    PROCGEN_MODES,
    REPEATED_LAYOUTS,
    SCORE_RANGES,
    SPACES,
)
from levelfleet.spec.envs import EnvSpec, Published
from levelfleet.spec.registry import implementation
from levelfleet.spec.values import FieldProblem, one_of


class ProcgenSpec(EnvSpec):
    """Sixteen games with generated levels."""

    family = "procgen"
    spaces = SPACES
    has_levels = has_all = True
    libraries = ("procgen", "procgen-mirror")
    install_hint = (
        "apt-get install libgl1 libglib2.0-0; Procgen also needs x86-64 and NumPy below 2"
    )
    other_builds = "Python 3.10 installs procgen, and later ones procgen-mirror"
    slot_bytes = 50e3
    default_gamma = 0.999
    image_network = "impala"
    stock_simulator = f"{__package__}.simulator:Simulator"
    robustify_simulator = f"{__package__}.robustify:RobustifyEnv"

    mode: Annotated[str, one_of(*PROCGEN_MODES)] = "easy"
    """Every game has `easy` and `hard`. Chaser, dodgeball, leaper and starpilot have `extreme`.
    Caveflyer, dodgeball, heist, jumper, maze and miner have `memory`. Caveflyer, climber, coinrun,
    heist, jumper, leaper, maze and ninja have `exploration`: one level, so leave `levels` out."""
    center_agent: bool = True
    """Whether the view follows the agent, instead of showing the whole level."""
    use_backgrounds: bool = True
    """Whether backgrounds are pictures, instead of black."""
    use_monochrome_assets: bool = False
    """Draws objects as rectangles of one colour."""
    use_generated_assets: bool = False
    """Draws objects with random images. Such a game cannot be saved, so `search` cannot play it."""
    restrict_themes: bool = False
    """Uses one theme of images for all levels."""
    paint_vel_info: bool = False
    """Paints the agent's velocity in the top left corner, in the games that can."""

    @property
    def simulator(self) -> str:
        name = "GeneratedAssetsEnv" if self.use_generated_assets else "ProcgenEnv"
        return f"{__package__}.env:{name}"

    @property
    def score_mode(self) -> str:
        return self.mode

    @classmethod
    def score_range(cls, game: str, mode: str) -> tuple[float, float] | None:
        return SCORE_RANGES.get(mode, {}).get(game)

    @property
    def published(self) -> Published | None:
        free = {"id", "levels", "frame_stack"}  # a stack is a part of the method
        changed = self.model_dump(exclude_defaults=True, exclude=free)
        if changed or self.has_several_games or len(self.levels) != ppo.LEVELS:
            return None
        ranges = zip(ppo.EARLY_WINDOWS, ppo.EARLY_RETURNS.get(self.game, ()), strict=False)
        early = [(sum(window) // 2, low, high) for window, (low, high) in ranges]
        source = "Published PPO is three runs from the logs of OpenAI's train-procgen"
        return Published("published PPO", source, ppo.STEPS, *ppo.FINAL_RETURNS[self.game], early)

    @classmethod
    def to_frames(cls, spaces: Spaces, observations: Any) -> Any:
        is_keyed = isinstance(observations, Mapping) and "rgb" in observations
        return (
            observations["rgb"]
            if is_keyed and not (spaces.fields or spaces.frame_path)
            else super().to_frames(spaces, observations)
        )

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
        implementation(f"{__package__}.library:library_for")(self.game)

    @classmethod
    def held_out_note(cls, game: str, mode: str) -> str | None:
        if not (share := REPEATED_LAYOUTS.get((game, mode))):
            return None
        return (
            f"procgen/{game} repeats layouts in {mode} mode: about {share}% of held-out levels "
            "have the layout of one of 200 training levels"
        )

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
        if match := re.fullmatch(r"(?:gym/)?(coinrun|coinrun-platforms|random-mazes)", text):
            game = "maze" if match[1] == "random-mazes" else "coinrun"
            raise ValueError(
                f"the original CoinRun games cannot run here; did you mean 'procgen/{game}'? It "
                "succeeds this one, though their scores do not compare"
            )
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
        if self.has_fixed_level and self.levels != LevelSet.parse([EXPLORATION_LEVELS[self.game]]):
            raise FieldProblem("levels", "exploration mode is one fixed level; leave levels out")
        return self


def obstacle_to_rewinding(env: EnvSpec) -> str | None:
    """Why an agent that searches from saved states cannot take this env."""
    if not isinstance(env, ProcgenSpec):
        return "needs Procgen's saved states"
    if env.wrappers:
        return "rewinds the game, and cannot rewind env.wrappers with it"
    if env.use_generated_assets:
        return "needs saved states, which Procgen cannot make with use_generated_assets"
    return None
