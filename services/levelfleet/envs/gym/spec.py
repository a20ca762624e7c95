"""The options of a Gymnasium env. Gymnasium is imported only once a spec names one."""

# Properties override class variables here, which mypy takes for writeable.
# mypy: disable-error-code="override"

from collections.abc import Collection
from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from levelfleet.core.spaces import Spaces
from levelfleet.spec.code import Options
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.registry import implementation
from levelfleet.spec.values import FieldProblem, as_list


def is_minigrid(gym_id: str) -> bool:
    return gym_id.lower().startswith(("minigrid-", "babyai-"))


class GymSpec(EnvSpec):
    """Any registered Gymnasium env, MiniGrid included."""

    family = "gym"
    simulator = f"{__package__}.env:GymEnv"
    libraries = ("gymnasium",)
    accepts_unseeded = reports_levels = True
    off_unless_stored = ("fit_spaces",)
    unscored_fields = ("info", "fit_spaces")

    options: Options = Field({}, validate_default=True)
    """Keyword arguments for the env's constructor. A suite or a phase changes them one by one.
    Numbers and flags (`true`, `no`, `off`) are text only in quotes, and keys keep their case."""
    info: Annotated[
        tuple[Annotated[str, Field(min_length=1, max_length=60)], ...],
        BeforeValidator(as_list),
        Field(max_length=32),
    ] = ()
    """Numbers in the env's `info` to log. `info/NAME` is the mean over the steps that had one, and
    `final_info/NAME` over the last steps of episodes."""
    fit_spaces: bool = True
    """Whether the network follows the spaces' bounds, and finds images in any layout. If false,
    bytes are divided by 255, and an image must be (height, width, channels)."""

    @property
    def score_mode(self) -> str:
        return " ".join(f"{name}={value}" for name, value in sorted(self.options.items()))

    @classmethod
    def to_frames(cls, spaces: Spaces, observations: Any) -> Any:
        return implementation(f"{__package__}.frames:frames_from_user")(spaces, observations)

    @property
    def spaces(self) -> Spaces:
        found = self._probe().spaces
        return found if self.fit_spaces else replace(found, is_fitted=False, ranges=())

    @property
    def has_levels(self) -> bool:
        return is_minigrid(self.game)

    @property
    def logged_info(self) -> tuple[str, ...]:
        return self.info

    @property
    def has_unseen_starts(self) -> bool:
        return self._probe().has_unseen_starts

    @property
    def variant(self) -> object:
        return self.options

    @property
    def is_endless(self) -> bool:
        return not (self.max_episode_steps or self._probe().time_limit)

    def warnings(self) -> list[str]:
        unseen = ", ".join(self._probe().left_out)
        return [f"env.id: the policy does not see {unseen}, which has no fixed size"] * bool(unseen)

    def changed(self, changes: dict[str, Any]) -> dict[str, Any]:
        if isinstance(changes.get("options"), dict) and "id" not in changes:
            changes = changes | {"options": {**self.options, **changes["options"]}}
        return super().changed(changes)

    @classmethod
    def games(cls) -> Collection[str]:
        return implementation(f"{__package__}.ids:known_ids")(bool(find_spec("minigrid")))

    @classmethod
    def find_game(cls, name: str) -> str:
        return implementation(f"{__package__}.ids:find_id")(name)

    def _probe(self) -> Any:
        return implementation(f"{__package__}.probe:probe")(self.game, self.options)

    @model_validator(mode="after")
    def _check_can_be_made(self) -> "GymSpec":
        try:
            self._probe()
        except ValueError as error:
            raise FieldProblem("options" if self.options else "id", str(error)) from None
        return self
