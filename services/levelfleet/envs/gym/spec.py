"""The options of a Gymnasium env. Gymnasium is imported only once a spec names one."""

# Properties override class variables here, which mypy takes for writeable.
# mypy: disable-error-code="override"

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from levelfleet.code.names import CodeError, is_code_name
from levelfleet.code.running import current
from levelfleet.core.spaces import Spaces
from levelfleet.spec.code import Options
from levelfleet.spec.envs import EnvSpec
from levelfleet.spec.registry import implementation
from levelfleet.spec.values import as_list
from levelfleet.spec.wrappers import Probe


def is_minigrid(gym_id: str) -> bool:
    return gym_id.rpartition(":")[2].lower().startswith(("minigrid-", "babyai-"))


class GymSpec(EnvSpec):
    """Any env of Gymnasium or of old `gym`, by its id or as `module:name`, MiniGrid included."""

    family = "gym"
    simulator = f"{__package__}.env:GymEnv"
    single_env = f"{__package__}.ids:single_env"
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
        return self.as_seen(self.probe.spaces)

    def as_seen(self, spaces: Spaces) -> Spaces:
        return spaces if self.fit_spaces else replace(spaces, is_fitted=False, ranges=())

    @property
    def has_levels(self) -> bool:
        return is_minigrid(self.game)

    @property
    def logged_info(self) -> tuple[str, ...]:
        return self.info

    @property
    def has_unseen_starts(self) -> bool:
        return self.probe.has_unseen_starts

    @property
    def variant(self) -> object:
        return self.options

    @property
    def is_endless(self) -> bool:
        return not (self.max_episode_steps or self.probe.time_limit)

    def warnings(self) -> list[str]:
        is_ignored = self.probe.has_masks and self.action_masks is None and not self.spaces.mask
        reason = "a wrapper hides them" if self.fit_spaces else "fit_spaces is false"
        ignored = f"env.action_masks: the env's are ignored, as {reason}"
        return self.probe.warnings() + [ignored] * is_ignored

    @property
    def seeks_masks(self) -> bool:
        """Jobs that were stored before spaces were fitted knew no masks either."""
        return self.fit_spaces if self.action_masks is None else self.action_masks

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

    @property
    def prober(self) -> str | None:
        """Any id may be one that a snapshot registers."""
        is_own = self.probed or current() or is_code_name(self.id)
        return f"{__package__}.probe:probe" if is_own else None

    @property
    def probe(self) -> Probe:
        if self.probed:
            return super().probe
        return implementation(f"{__package__}.probe:probe_once")(self)

    def tried(self) -> EnvSpec:
        if self.probed and not (self.wrappers or current() or is_code_name(self.id)):
            # It has inherited the probe of another env, unless that still fits.
            with suppress(CodeError):
                if (env := super().tried()) == self:
                    return env
            return self.model_copy(update={"probed": ""}).tried()
        _ = (env := super().tried()).probe
        return env
