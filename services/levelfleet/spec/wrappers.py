"""`env.wrappers`: how the list is written, and what it changes about an env's spec."""

import json
from dataclasses import asdict
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from levelfleet.code.names import is_code_name, split
from levelfleet.code.running import refuse_misspelt
from levelfleet.core.spaces import Spaces
from levelfleet.spec.code import Options, facts
from levelfleet.spec.values import as_list

_FORMS = '"idea:Shaping", {"idea:Shaping": {scale: 2}} or {name: "idea:Shaping", scale: 2}'
_STATISTICS = (
    "env.wrappers: a wrapper's statistics of observations are not saved with the policy, so "
    "evaluations and resumed jobs start without them; use network.normalize instead"
)
_PACKAGE = "levelfleet.envs.wrapped"


def _read_wrapper(written: Any) -> dict[str, Any]:
    """Its resolved form is `{name: options}`, which leaves it free to have an option `name`."""
    name, options = written, dict[str, Any]()
    if isinstance(written, dict) and "name" in written:
        name = (options := dict(written)).pop("name")
    elif isinstance(written, dict) and len(written) == 1:
        ((name, options),) = written.items()
    if not (is_code_name(name) and isinstance(options, dict | None)):
        refuse_misspelt(name)
        raise ValueError(f"write each wrapper as {_FORMS}")
    return {":".join(split(name)): options or {}}


Wrappers = Annotated[
    tuple[Annotated[Options, BeforeValidator(_read_wrapper, str | dict[str, Any])], ...],
    Field(max_length=32),
    BeforeValidator(as_list),
]


class Probe(NamedTuple):
    """What one trial of an env has shown. It describes the env with all its wrappers on."""

    spaces: Spaces
    left_out: tuple[str, ...] = ()
    time_limit: int | None = None
    has_unseen_starts: bool = True
    vector_wrappers: int = 0
    """How many of the last wrappers take the whole batch."""
    keeps_statistics: bool = False
    """Whether a wrapper normalises observations by what it has seen."""
    has_masks: bool = False
    """Whether it gives action masks, even if they are not used."""

    def warnings(self) -> list[str]:
        unseen = ", ".join(self.left_out)
        return [f"env.id: the policy does not see {unseen}, which has no fixed size"] * bool(unseen)

    def to_json(self, env_id: str) -> dict[str, Any]:
        return self._asdict() | {"id": env_id, "spaces": asdict(self.spaces)}


@lru_cache(maxsize=256)
def read_probe(probed: str) -> Probe:
    found = {name: value for name, value in facts(probed).items() if name in Probe._fields}
    found |= {"spaces": Spaces.from_json(found["spaces"]), "left_out": tuple(found["left_out"])}
    return Probe(**found)


def probed_id(probed: Any) -> str | None:
    try:
        return facts(probed)["id"]
    except (AttributeError, TypeError, LookupError, json.JSONDecodeError):
        return None


class WithWrappers:
    """Goes before a family's class in the bases of a spec that has wrappers.

    The class that is made of the two has the family's own as `family_spec`.
    """

    stock_simulator = robustify_simulator = None
    prober = f"{_PACKAGE}.probe:probe"

    @property
    def spaces(self: Any) -> Spaces:
        return self.as_seen(self.probe.spaces)

    @property
    def simulator(self: Any) -> str:
        is_batched = self.probe.vector_wrappers
        return f"{_PACKAGE}.{'vector:VectorWrappedEnv' if is_batched else 'env:WrappedEnv'}"

    @property
    def gives_stacks(self: Any) -> bool:
        return self.family_spec.gives_stacks and self.spaces.is_grey

    def warnings(self: Any) -> list[str]:
        found, probe = self.family_spec.warnings(self), self.probe
        if not self.single_env:
            found = found + probe.warnings()
        return found + [_STATISTICS] * probe.keeps_statistics

    def without_wrappers(self: Any) -> Any:
        fields = dict(self) | {"wrappers": None, "probed": ""}
        return self.family_spec.model_construct(**fields)
