"""The options of a Gymnasium env."""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, model_validator

from levelfleet.core.spaces import Spaces
from levelfleet.envs.gym import ids
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.values import (
    FieldProblem,
    as_list,
)


class GymSpec(EnvSpec):
    """Any registered Gymnasium env, MiniGrid included."""

    family: ClassVar[str] = "gym"
    libraries: ClassVar[tuple[str, ...]] = ("gymnasium",)
    reports_levels: ClassVar[bool] = True
    off_unless_stored: ClassVar[tuple[str, ...]] = ("fit_spaces",)

    options: ids.Options = Field({}, validate_default=True)
    info: Annotated[
        tuple[Annotated[str, Field(min_length=1, max_length=60)], ...],
        BeforeValidator(as_list),
        Field(max_length=32),
    ] = ()
    fit_spaces: bool = True
    """Whether the network follows the spaces' bounds, and finds images in any layout."""

    @property
    def spaces(self) -> Spaces:
        found = ids.probe(self.game, self.options).spaces
        return found if self.fit_spaces else replace(found, is_fitted=False, ranges=())

    @property
    def has_levels(self) -> bool:
        return ids.is_minigrid(self.game)

    @property
    def logged_info(self) -> tuple[str, ...]:
        return self.info

    @property
    def has_unseen_starts(self) -> bool:
        return ids.probe(self.game, self.options).has_unseen_starts

    @property
    def variant(self) -> object:
        return self.options

    @property
    def is_endless(self) -> bool:
        return not (self.max_episode_steps or ids.probe(self.game, self.options).time_limit)

    def warnings(self) -> list[str]:
        unseen = ", ".join(ids.probe(self.game, self.options).left_out)
        return [f"env.id: the policy does not see {unseen}, which has no fixed size"] * bool(unseen)

    def changed(self, changes: dict[str, Any]) -> dict[str, Any]:
        if isinstance(changes.get("options"), dict) and "id" not in changes:
            changes = changes | {"options": {**self.options, **changes["options"]}}
        return super().changed(changes)

    @classmethod
    def games(cls) -> Collection[str]:
        return ids.known_ids()

    @classmethod
    def find_game(cls, name: str) -> str:
        return ids.find_id(name)

    @model_validator(mode="after")
    def _check_can_be_made(self) -> "GymSpec":
        try:
            ids.probe(self.game, self.options)
        except ValueError as error:
            raise FieldProblem("options" if self.options else "id", str(error)) from None
        return self
