"""The `network` section."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from levelfleet.spec import registry
from levelfleet.spec.values import Real, Section, Whole, blame, check, choose, one_of

Units = Annotated[Whole, Field(ge=1, le=4096)]


class Heads(NamedTuple):
    """What an agent asks of a network, beyond a policy and a value."""

    skills: int = 0
    macros: int = 0
    longest_macro: int = 0
    is_greedy: bool = False
    """It always takes the action that its outputs rank first."""


class NetworkSpec(Section):
    implementation: ClassVar[str]
    """`module:function`, from this spec and an input's shape to a module with `hidden` outputs."""
    needs_images: ClassVar[bool] = False

    name: str
    hidden: Units
    dropout: Annotated[Real, Field(ge=0, lt=1)] = 0.0
    center: bool = False
    normalize: bool = False
    pool: Annotated[Whole, Field(ge=1, le=8)] = 1
    core: Annotated[str, one_of("lstm", "gru")] | None = None
    critic: Annotated[str, one_of("shared", "separate")] = "shared"

    @property
    def memory_size(self) -> int:
        vectors = {None: 0, "gru": 1, "lstm": 2}[self.core]
        return self.hidden * vectors * (1 + (self.critic == "separate"))


class NatureSpec(NetworkSpec):
    """Three convolutions and a dense layer (Mnih et al., 2015)."""

    implementation: ClassVar[str] = "levelfleet.policies.networks.encoders:nature"
    needs_images: ClassVar[bool] = True

    hidden: Units = 512


class ImpalaNetworkSpec(NetworkSpec):
    """Fifteen convolutions in residual blocks (Espeholt et al., 2018)."""

    implementation: ClassVar[str] = "levelfleet.policies.networks.encoders:impala"
    needs_images: ClassVar[bool] = True

    hidden: Units = 256
    width: Annotated[Whole, Field(ge=1, le=16)] = 1


class MLPSpec(NetworkSpec):
    """Dense layers."""

    implementation: ClassVar[str] = "levelfleet.policies.networks.encoders:mlp"

    hidden: Units = 64
    layers: Annotated[Whole, Field(ge=1, le=8)] = 2
    activation: Annotated[str, one_of("tanh", "relu")] = "tanh"


def network_section(name: str) -> type[NetworkSpec]:
    return registry.section("networks", name, NetworkSpec)


def resolve_network(
    written: Any,
    default: str = "impala",
    preset: Mapping[str, Any] = {},
    presets: Mapping[str, Mapping[str, Any]] = {},
) -> NetworkSpec:
    """`preset` holds other defaults for any network, and `presets` by the network's name."""
    if not isinstance(written, dict):
        written = {} if written is None else {"name": written}
    with blame("network.name"):
        name = written.get("name", default)
        name = choose(name, registry.names("networks", name), "network")
        section = network_section(name)
    return check(section, {**preset, **presets.get(name, {}), **written, "name": name}, "network")
